//! Every failure, in OpenAI's envelope.

use axum::Json;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use omni_orchestrator::Error as JobError;
use serde_json::{Value, json};

use crate::Error;
use crate::error::Reason;

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = (status(&self), Json(describe(&self))).into_response();
        response.headers_mut().extend(match self {
            Self::Job(JobError::QueueFull { retry_after, .. }) => {
                Some((header::RETRY_AFTER, retry_after.as_secs().into()))
            }
            // OpenAI's clients would otherwise spend the time that is lacking on waiting to try again.
            Self::Job(JobError::Deadline { .. }) => {
                Some((HeaderName::from_static("x-should-retry"), HeaderValue::from_static("false")))
            }
            Self::Unauthorized => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}

pub fn describe(error: &Error) -> Value {
    envelope(status(error), &error.to_string(), error.field())
}

/// For failures that are not a request's for images.
pub fn reply(status: StatusCode, message: &str) -> Response {
    (status, Json(envelope(status, message, None))).into_response()
}

fn status(error: &Error) -> StatusCode {
    match (error, error.reason()) {
        (Error::Oversized(_), _) => StatusCode::PAYLOAD_TOO_LARGE,
        (Error::UnknownModel { .. }, _) => StatusCode::NOT_FOUND,
        (_, Reason::Invalid) => StatusCode::BAD_REQUEST,
        (_, Reason::Unauthorized) => StatusCode::UNAUTHORIZED,
        (_, Reason::QueueFull | Reason::Deadline) => StatusCode::TOO_MANY_REQUESTS,
        (_, Reason::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
        (_, Reason::Internal) => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn envelope(status: StatusCode, message: &str, param: Option<&str>) -> Value {
    json!({"error": {"message": message, "type": status.canonical_reason(), "param": param, "code": status.as_u16()}})
}
