//! From a request's bytes to its fields, with errors in JSON's terms.

use std::time::Duration;

use axum::body::Body;
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_path_to_error::{Path, Segment};
use tokio::time::timeout;

use crate::Error;
use crate::error::excerpt;
use crate::gateway::MAX_REQUEST_BYTES;

/// An oversized body is read and discarded up to here, since most clients see no reply until they have sent it all.
const MAX_DISCARDED_BYTES: usize = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub type Object = Map<String, Value>;

/// Reads the body as JSON whatever its content type, since `curl -d` calls it a form.
pub async fn read(body: Body) -> Result<Object, Error> {
    let late = |_| Error::Malformed(format!("the body did not arrive within {PATIENCE:?}; check its Content-Length"));
    parse(&timeout(PATIENCE, receive(body)).await.map_err(late)??)
}

async fn receive(body: Body) -> Result<Vec<u8>, Error> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    let broken = |error| Error::Malformed(format!("the body broke off ({error}); send it again"));
    while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
        length += chunk.len();
        if length <= MAX_REQUEST_BYTES {
            bytes.extend_from_slice(&chunk);
        } else if length > MAX_DISCARDED_BYTES {
            break;
        }
    }
    if length > MAX_REQUEST_BYTES { Err(Error::Oversized(MAX_REQUEST_BYTES)) } else { Ok(bytes) }
}

pub fn parse(body: &[u8]) -> Result<Object, Error> {
    let problem = match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)) {
        Ok(Value::Object(object)) => return Ok(object),
        Ok(_) => String::new(),
        Err(error) => format!(" ({})", error.to_string().replace("recursion limit exceeded", "nested too deeply")),
    };
    Err(Error::Malformed(format!(r#"the body must be a JSON object such as {{"prompt": "a red kettle"}}{problem}"#)))
}

/// Takes the fields that `T` has, and ignores the others.
pub fn fields<T: DeserializeOwned>(object: &Object) -> Result<T, Error> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let cause = error.inner().to_string();
        let expected = match cause.rsplit("expected ").next().unwrap_or_default() {
            "f32" | "f64" => "a number",
            "a sequence" => "an array",
            "fewer elements in array" => "an object",
            other => other,
        };
        let given = value_at(object, error.path()).map(|value| format!(", not {}", describe(value)));
        Error::invalid(excerpt(&error.path().to_string()), format!("must be {expected}{}", given.unwrap_or_default()))
    })
}

fn value_at<'a>(object: &'a Object, path: &Path) -> Option<&'a Value> {
    let mut segments = path.iter();
    let field = object.get(&segments.next()?.to_string())?;
    segments.try_fold(field, |value, segment| match segment {
        Segment::Seq { index } => value.get(index),
        key => value.get(key.to_string()),
    })
}

fn describe(value: &Value) -> String {
    match value {
        Value::String(_) => "a string".into(),
        Value::Array(_) => "an array".into(),
        Value::Object(_) => "an object".into(),
        short => short.to_string(),
    }
}
