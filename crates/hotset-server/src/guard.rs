//! Who may use the server.

use std::net::IpAddr;

use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use subtle::ConstantTimeEq;

use crate::error::{Refusal, Result};

/// Refuses web pages. With a key, `keyed` requests must also bear it.
pub(crate) fn check(headers: &HeaderMap, api_key: Option<&str>, keyed: bool) -> Result<()> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let forbidden = |message| Err(Refusal::new(StatusCode::FORBIDDEN, "forbidden", message));
    let host = text(header::HOST);
    if text(header::ORIGIN)
        .is_some_and(|origin| origin.split_once("://").is_none_or(|parts| Some(parts.1) != host))
    {
        return forbidden("web pages on other origins may not use this server");
    }
    let Some(key) = api_key else {
        // A page can point its own name at loopback, and is then of the same origin.
        return match host.is_none_or(is_loopback) {
            true => Ok(()),
            false => forbidden("without an API key, this server answers only to localhost"),
        };
    };
    let bearer = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let given =
        bearer.filter(|parts| parts.0.eq_ignore_ascii_case("bearer")).map_or("", |parts| parts.1);
    if keyed && !bool::from(given.as_bytes().ct_eq(key.as_bytes())) {
        let message = "the API key is missing or wrong; send `Authorization: Bearer KEY`";
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
    }
    Ok(())
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
        authority.host().eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.is_loopback())
    })
}
