//! `POST /v1/images/generations`. When the client leaves, the handler is dropped, and its jobs with it.

use std::sync::Arc;
use std::time::Instant;

use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::error::ApiError;
use super::{App, MAX_BODY_BYTES, reply};
use crate::{Error, ImageRequest};

/// The fields that concern the reply rather than the pictures.
#[derive(Deserialize)]
struct Delivery {
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ResponseFormat {
    B64Json,
    File,
}

pub async fn generate(
    State(app): State<Arc<App>>,
    Extension(id): Extension<Uuid>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let body = json_object(body)?;
    let (request, delivery): (ImageRequest, Delivery) = (fields(&body)?, fields(&body)?);
    if delivery.stream == Some(true) {
        return Err(Error::invalid("stream", "is not supported; omit it to get the finished images").into());
    }

    let service = app.service().await?;
    let plan = service.offer.plan(id, request)?;
    let generation = crate::generate(&service.orchestrator, plan, || ()).await?;
    let (images, size) = (generation.pictures.len(), generation.size);

    let response = spawn_blocking(move || match delivery.response_format {
        None | Some(ResponseFormat::B64Json) => reply::json(&generation),
        Some(ResponseFormat::File) => reply::file(id, generation),
    });
    let response = response.await.map_err(std::io::Error::from).flatten();
    let response = response.map_err(|error| Error::Encoding(error.to_string()))?;
    tracing::info!(images, %size, took = format_args!("{:.3?}", arrived.elapsed()), "served");
    Ok(response)
}

/// Reads the body as JSON whatever its content type, since `curl -d` calls it a form.
fn json_object(body: Result<Bytes, BytesRejection>) -> Result<Value, ApiError> {
    let body = body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            ApiError::new(status, format!("the body must have at most {MAX_BODY_BYTES} bytes"))
        }
        status => ApiError::new(status, rejection.body_text()),
    })?;
    let problem = match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body)) {
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => String::new(),
        Err(error) => format!(" ({error})"),
    };
    let message = format!(r#"the body must be a JSON object such as {{"prompt": "a red kettle"}}{problem}"#);
    Err(ApiError::new(StatusCode::BAD_REQUEST, message))
}

fn fields<'a, T: Deserialize<'a>>(body: &'a Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        let cause = error.inner().to_string();
        let in_json_terms = [("i64", "an integer"), ("i128", "an integer"), ("f32", "a number"), ("f64", "a number")]
            .into_iter()
            .find_map(|(rust, json)| Some(format!("{}{json}", cause.strip_suffix(rust)?)));
        Error::invalid(error.path().to_string(), format!("cannot be read: {}", in_json_terms.unwrap_or(cause)))
    })
}
