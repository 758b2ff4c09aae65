//! The endpoints, and the bounds on what a request may take.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    App,
    answer::{Answer, Order},
    chat, completions,
    error::{Refusal, Result},
    guard,
    parameters::Parameters,
};

const LARGEST_BODY: usize = 8 << 20;
const SLOWEST_BODY: Duration = Duration::from_secs(30);
/// Up to here, a request is read sooner than it could be handed to another thread.
const SMALL_BODY: usize = 16 << 10;

type Shared = State<Arc<App>>;

pub(crate) fn router(app: Arc<App>) -> Router {
    let missing = |status, code, message| async move || Refusal::new(status, code, message);
    Router::new()
        .route(
            "/v1/completions",
            post(async |State(app), body| generate(app, body, completions::order).await),
        )
        .route(
            "/v1/chat/completions",
            post(async |State(app), body| generate(app, body, chat::order).await),
        )
        .route(
            "/v1/models",
            get(async |State(app): Shared| Json(json!({"object": "list", "data": [card(&app)]}))),
        )
        .route("/v1/models/{*name}", get(async |State(app): Shared| Json(card(&app))))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(missing(
            StatusCode::NOT_FOUND,
            "unknown_url",
            "no such path; try /v1/completions or /v1/chat/completions",
        ))
        .method_not_allowed_fallback(missing(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this path takes another method",
        ))
        .layer(middleware::from_fn_with_state(app.clone(), admit))
        .with_state(app)
}

async fn admit(State(app): Shared, request: Request, next: Next) -> Response {
    let (start, path) = (Instant::now(), request.uri().path());
    let is_counted = !matches!(path, "/health" | "/metrics");
    let response =
        match guard::check(request.headers(), app.config.api_key.as_deref(), path != "/health") {
            Ok(()) => next.run(request).await,
            Err(refusal) => refusal.into_response(),
        };
    if is_counted {
        app.metrics.count_request(response.status(), start.elapsed());
    }
    response
}

fn card(app: &App) -> Value {
    json!({
        "id": app.config.name, "object": "model", "created": app.started, "owned_by": "hotset",
        "max_model_len": app.model.info().plan.context,
    })
}

async fn metrics(State(app): Shared) -> impl IntoResponse {
    let kind = (header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8");
    (
        [kind],
        app.metrics.render(app.model.activity()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR),
    )
}

async fn generate(
    app: Arc<App>,
    body: Body,
    read: fn(&App, &mut Parameters) -> Result<Order>,
) -> Result<Response> {
    // Before the body, so that the queue bounds those too.
    let first = take_places(&app, 1);
    let body = read_body(body, first.is_ok()).await?;
    let (mut places, is_small) = (first?, body.len() <= SMALL_BODY);
    let mut parameters = Parameters::new(&body)?;
    let is_quick = is_small && !parameters.has_grammar();
    let start = move || {
        let order = read(&app, &mut parameters)?;
        parameters.refuse_the_rest()?;
        places.merge(take_places(&app, order.sequences() - 1)?);
        Answer::start(app, order, places)
    };
    let answer = match is_quick {
        true => start(),
        false => tokio::task::spawn_blocking(start).await.map_err(|panic| {
            Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", panic.to_string())
        })?,
    };
    answer?.respond().await
}

fn take_places(app: &App, count: usize) -> Result<OwnedSemaphorePermit> {
    app.queue.clone().try_acquire_many_owned(count as u32).map_err(|_| {
        let message =
            format!("the queue of {} sequences is full; try again shortly", app.config.max_queue);
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
    })
}

/// A body that is refused is still read, within reason, and dropped: a client that is cut off while
/// it writes never sees the answer.
async fn read_body(body: Body, is_wanted: bool) -> Result<Bytes> {
    let too_large =
        || Refusal::too_large(format!("the body is past the limit of {} MiB", LARGEST_BODY >> 20));
    let declared = body.size_hint().lower() as usize;
    let read = async {
        let (mut body, mut bytes, mut total) =
            (Limited::new(body, 8 * LARGEST_BODY), Vec::new(), 0);
        while declared <= 8 * LARGEST_BODY
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|error| match error.is::<LengthLimitError>() {
                true => too_large(),
                false => Refusal::new(
                    StatusCode::BAD_REQUEST,
                    "invalid_body",
                    format!("cannot read the body: {error}"),
                ),
            })?;
            let data = frame.into_data().unwrap_or_default();
            total += data.len();
            if is_wanted && total.max(declared) <= LARGEST_BODY {
                bytes.extend_from_slice(&data);
            }
        }
        if total.max(declared) > LARGEST_BODY { Err(too_large()) } else { Ok(bytes.into()) }
    };
    let late = |_| {
        Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            "timeout",
            format!("the body took over {SLOWEST_BODY:?}"),
        )
    };
    tokio::time::timeout(SLOWEST_BODY, read).await.map_err(late)?
}
