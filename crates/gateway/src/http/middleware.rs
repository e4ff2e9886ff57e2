//! What happens to a request before its route sees it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use constant_time_eq::constant_time_eq;
use tracing::Instrument;
use uuid::Uuid;

use super::App;
use super::error::ApiError;

/// Gives the request a UUID: in its extensions, on its log lines and in its reply.
pub async fn identify(mut request: Request, next: Next) -> impl IntoResponse {
    let id = Uuid::new_v4();
    request.extensions_mut().insert(id);
    let response = next.run(request).instrument(tracing::info_span!("request", %id)).await;
    ([("x-request-id", id.to_string())], response)
}

/// Demands one of the API keys, if there are any.
pub async fn authorize(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response, ApiError> {
    let keys = &app.settings.api_keys;
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let known = header.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && keys.iter().any(|key| constant_time_eq(key.as_ref(), given.as_ref()))
    });
    if !keys.is_empty() && !known {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
    }
    Ok(next.run(request).await)
}
