//! The HTTP transport: OpenAI's image and chat routes, and what describes the server.
//!
//! When a client leaves, its handler or its reply's body is dropped, and its jobs with it.

mod body;
mod chat;
mod connections;
mod document;
mod error;
mod events;
mod images;
mod info;
mod playground;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use tokio::net::TcpListener;

pub use self::connections::serve_routes;
use crate::{Error, Gateway, request_id};

/// Serves until `shutdown` completes and the requests under way have been answered.
pub async fn serve(gateway: Arc<Gateway>, listener: TcpListener, shutdown: impl Future<Output = ()>) {
    let router = Router::new()
        .route("/v1/images/generations", post(images::generate))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/models", get(info::models))
        .route("/v1/status", get(info::status))
        .route_layer(from_fn_with_state(gateway.clone(), authorize))
        .route("/health", get(info::health))
        .route("/live", get(info::live))
        .route("/metrics", get(info::metrics))
        .route("/openapi.json", get(info::openapi))
        .merge(playground::routes())
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn(request_id::identify))
        .with_state(gateway);
    serve_routes(router, listener, shutdown).await;
}

async fn authorize(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Result<Response, Error> {
    gateway.authorize(request.headers().get(header::AUTHORIZATION).map(HeaderValue::as_bytes))?;
    Ok(next.run(request).await)
}

async fn no_route(uri: Uri) -> Response {
    let message = format!("there is no route {}; images come from POST /v1/images/generations", uri.path());
    error::reply(StatusCode::NOT_FOUND, &message)
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("{} does not take {method}; the Allow header lists what it takes", uri.path());
    error::reply(StatusCode::METHOD_NOT_ALLOWED, &message)
}

fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests;
