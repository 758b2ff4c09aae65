//! Refusals, in OpenAI's shape.

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    status: StatusCode,
    code: Option<&'static str>,
    parameter: Option<String>,
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code: Some(code), parameter: None, message: message.into() }
    }

    /// `problem` completes a sentence that starts with the parameter's name.
    pub fn of_parameter(name: &str, problem: impl std::fmt::Display) -> Self {
        let (parameter, message) =
            (Some(format!("{name:.80}")), format!("`{name:.80}` {:.300}", problem.to_string()));
        Self { status: StatusCode::BAD_REQUEST, code: None, parameter, message }
    }

    pub fn too_large(message: String) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
    }
}

impl From<hotset::Error> for Refusal {
    fn from(error: hotset::Error) -> Self {
        let status = if error.is_bad_input() {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        Self {
            status,
            code: error.is_too_long().then_some("context_length_exceeded"),
            parameter: None,
            message: error.to_string(),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
