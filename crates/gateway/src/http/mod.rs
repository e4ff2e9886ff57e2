//! The HTTP transport: OpenAI's image API, and probes.
//!
//! It answers from the moment the port is bound. Until there is a [`Service`], the probes say so and requests wait.

mod error;
mod images;
mod middleware;
mod reply;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use omni_orchestrator::Status;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use self::error::ApiError;
use crate::{Gateway as App, Settings};

/// Room for both prompts at their longest, with every character escaped.
const MAX_BODY_BYTES: usize = 1 << 20;

/// Serves until `shutdown` completes and the requests under way have been answered.
pub async fn serve(
    app: Arc<App>,
    listener: TcpListener,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let router = Router::new()
        .route("/v1/images/generations", post(images::generate))
        .route("/v1/models", get(models))
        .route_layer(from_fn_with_state(app.clone(), middleware::authorize))
        .route("/health", get(health))
        .route("/live", get(async || Json(json!({"status": "alive"}))))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn(middleware::identify))
        .with_state(app);
    // Without this, the tail of a reply can wait 40 ms for a delayed acknowledgement.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    axum::serve(listener, router).with_graceful_shutdown(shutdown).await
}

async fn health(State(app): State<Arc<App>>) -> (StatusCode, Json<Value>) {
    let status = app.service.borrow().as_ref().map(|service| service.orchestrator.status().borrow().clone());
    let reason = match status {
        Some(Status::Ready) => return (StatusCode::OK, Json(json!({"status": "healthy"}))),
        None => "fetching the model",
        Some(Status::Loading { .. }) => "loading the model",
        Some(Status::WarmingUp) => "warming up",
        Some(Status::Restarting) => "restarting",
        Some(Status::Stopped(_)) => "stopping",
    };
    (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "unhealthy", "reason": reason})))
}

async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let Settings { names, root, .. } = &app.settings;
    let card = |name| json!({"id": name, "object": "model", "created": app.started, "owned_by": "omni", "root": root});
    Json(json!({"object": "list", "data": names.iter().map(card).collect::<Vec<_>>()}))
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!("there is no route {}; images come from POST /v1/images/generations", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header lists what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
