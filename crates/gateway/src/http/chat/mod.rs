//! `POST /v1/chat/completions`, as vLLM-Omni has it: the user's messages are the prompt, and the answer is images.

mod request;

use std::sync::Arc;
use std::time::SystemTime;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use uuid::Uuid;

pub use self::request::Chat;
use super::document::Document;
use super::images::stage_durations;
use super::{body, events, unix_time};
use crate::generation::Update;
use crate::run::Run;
use crate::{Error, Format, Gateway, Generation, Picture};

pub async fn complete(
    State(gateway): State<Arc<Gateway>>,
    Extension(id): Extension<Uuid>,
    body: Body,
) -> Result<Response, Error> {
    let chat = body::read(body).await.and_then(Chat::parse).map_err(|error| gateway.refuse(error))?;
    let words = chat.request.prompt.as_deref().map_or(0, |prompt| prompt.split_whitespace().count());
    let run = gateway.submit(id, chat.request).await.map_err(|error| chat.spellings.restore(error))?;
    let mut reply = json!({
        "id": format!("chatcmpl-{}", id.simple()),
        "created": unix_time(SystemTime::now()),
        "model": gateway.settings.name(),
    });
    if chat.stream {
        return Ok(as_chunks(run, reply));
    }

    let Generation { pictures, format, .. } = run.finish().await?;
    let mut document = Document::new();
    let content = pictures.into_iter().map(|picture| {
        let mut part = part(picture, format, &mut document);
        part["peak_memory_mb"] = gateway.peak_memory_mb().into();
        part
    });
    let message = json!({"role": "assistant", "content": content.collect::<Value>()});
    reply["object"] = "chat.completion".into();
    reply["choices"] =
        json!([{"index": 0, "message": message, "finish_reason": "stop", "logprobs": null, "stop_reason": null}]);
    reply["metrics"] = Value::Null;
    reply["usage"] = json!({"prompt_tokens": words, "completion_tokens": 1, "total_tokens": words + 1});
    Ok(document.into_reply(&reply))
}

/// A chunk for each image, as it is finished.
fn as_chunks(run: Run, head: Value) -> Response {
    let chunk = move |delta: Value, finish_reason: Option<&str>| {
        let mut chunk = head.clone();
        chunk["object"] = "chat.completion.chunk".into();
        chunk["choices"] = json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]);
        format!("data: {chunk}\n\n")
    };
    let (format, ending) = (run.format, chunk(json!({}), Some("stop")) + "data: [DONE]\n\n");
    let render = move |update, document: &mut Document| match update {
        Update::Stepped { index, step, steps } => events::progress(index, step, steps),
        Update::Preview { .. } => String::new(),
        Update::Picture(picture) => {
            chunk(json!({"role": "assistant", "content": [part(picture, format, document)]}), None)
        }
    };
    events::reply(run, render, ending)
}

fn part(picture: Picture, format: Format, document: &mut Document) -> Value {
    json!({
        "type": "image_url",
        "seed": picture.seed,
        "prompt_truncated": picture.prompt_truncated,
        "stage_durations": stage_durations(&picture),
        "image_url": {"url": format!("data:image/{};base64,{}", format.name(), document.embed(picture.bytes))},
    })
}
