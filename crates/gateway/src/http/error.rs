//! Every failure, in OpenAI's envelope.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use omni_orchestrator::Error as JobError;
use serde_json::json;

use crate::Error;

pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, param) = match &error {
            Error::Invalid { field, .. } => (StatusCode::BAD_REQUEST, Some(field.clone())),
            Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, Some("model".into())),
            Error::Job(JobError::QueueFull { .. } | JobError::Deadline { .. }) => (StatusCode::TOO_MANY_REQUESTS, None),
            Error::Job(JobError::TooLarge { .. }) => (StatusCode::BAD_REQUEST, Some("size".into())),
            Error::Job(JobError::Stopped(_) | JobError::Unavailable(_)) => (StatusCode::SERVICE_UNAVAILABLE, None),
            Error::Job(JobError::Failed(_)) | Error::Encoding(_) => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self { status, message: error.to_string(), param }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self { status, message, param } = self;
        if status.is_server_error() {
            tracing::warn!(status = status.as_u16(), "{message}");
        } else {
            tracing::debug!(status = status.as_u16(), "{message}");
        }
        let error =
            json!({"message": message, "type": status.canonical_reason(), "param": param, "code": status.as_u16()});
        let mut response = (status, Json(json!({"error": error}))).into_response();
        let advice = match status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(advice);
        response
    }
}
