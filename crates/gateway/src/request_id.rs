//! Gives each request a UUID: in its extensions, on its log lines in every process, and in its reply.

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::IntoResponse;
use tracing::Instrument;
use uuid::Uuid;

/// Middleware for both HTTP and gRPC.
pub async fn identify(mut request: Request, next: Next) -> impl IntoResponse {
    let id = Uuid::new_v4();
    request.extensions_mut().insert(id);
    // At the level of errors, so that the id is on whichever lines the filter lets through.
    let response = next.run(request).instrument(tracing::error_span!("request", %id)).await;
    ([("x-request-id", id.to_string())], response)
}
