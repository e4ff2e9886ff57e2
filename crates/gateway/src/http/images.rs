//! `POST /v1/images/generations`, and the three shapes of its reply: JSON, a file, and events.

use std::io::{self, Cursor, Write};
use std::sync::Arc;
use std::time::SystemTime;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use omni_core::Size;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use uuid::Uuid;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::body::{self, Object};
use super::document::Document;
use super::{events, unix_time};
use crate::generation::Update;
use crate::run::Run;
use crate::{Error, Gateway, Generation, ImageRequest, Picture};

/// The fields that concern the reply rather than the pictures.
#[derive(Deserialize)]
struct Delivery {
    response_format: Option<String>,
    stream: Option<bool>,
}

#[derive(PartialEq)]
pub enum Shape {
    Json,
    File,
    Events,
}

pub async fn generate(
    State(gateway): State<Arc<Gateway>>,
    Extension(id): Extension<Uuid>,
    body: Body,
) -> Result<Response, Error> {
    let (request, shape) = body::read(body).await.and_then(parse).map_err(|error| gateway.refuse(error))?;
    let run = gateway.submit(id, request).await?;
    match shape {
        Shape::Json => Ok(as_json(run.finish().await?, gateway.peak_memory_mb())),
        Shape::Events => Ok(as_events(run)),
        Shape::File => {
            let generation = run.finish().await?;
            let file = spawn_blocking(move || as_file(id, generation)).await.map_err(io::Error::from).flatten();
            file.map_err(|error| Error::Encoding(error.to_string()))
        }
    }
}

pub fn parse(body: Object) -> Result<(ImageRequest, Shape), Error> {
    let (mut request, Delivery { response_format, stream }): (ImageRequest, _) =
        (body::fields(&body)?, body::fields(&body)?);
    let shape = match (response_format.as_deref().unwrap_or("b64_json"), stream.unwrap_or(false)) {
        ("b64_json", false) => Shape::Json,
        ("b64_json", true) => Shape::Events,
        ("file", false) => Shape::File,
        ("file", true) => return Err(Error::invalid("response_format", "must be `b64_json` with `stream`")),
        _ => return Err(Error::invalid("response_format", "must be `b64_json` or `file`; no images are hosted here")),
    };
    if shape != Shape::Events {
        request.forgo_previews();
    }
    Ok((request, shape))
}

pub fn stage_durations(picture: &Picture) -> Value {
    picture.stages().into_iter().collect()
}

/// The picture whose times a reply gives.
fn finished_last(pictures: &[Picture]) -> Option<&Picture> {
    let total = |picture: &Picture| picture.stages().iter().map(|(_, seconds)| seconds).sum::<f64>();
    pictures.iter().max_by(|a, b| total(a).total_cmp(&total(b)))
}

/// OpenAI's JSON.
fn as_json(Generation { pictures, size, format }: Generation, peak_memory_mb: f64) -> Response {
    let stages = finished_last(&pictures).map(stage_durations);
    let mut document = Document::new();
    let data = pictures.into_iter().map(|picture| {
        json!({
            "b64_json": document.embed(picture.bytes),
            "seed": picture.seed,
            "prompt_truncated": picture.prompt_truncated,
            // Clients written for OpenAI or vLLM-Omni index these.
            "url": null,
            "revised_prompt": null,
        })
    });
    let reply = json!({
        "created": unix_time(SystemTime::now()),
        "data": data.collect::<Value>(),
        "output_format": format.name(),
        "size": size.to_string(),
        "cot_output": null,
        "metrics": {"stage_durations": stages, "peak_memory_mb": peak_memory_mb},
    });
    document.into_reply(&reply)
}

/// The image file itself, or a zip of several. What the JSON would have said is in headers.
fn as_file(request: Uuid, Generation { mut pictures, format, .. }: Generation) -> io::Result<Response> {
    let stages = finished_last(&pictures).into_iter().flat_map(Picture::stages);
    let facts = [
        ("server-timing", stages.map(|(name, seconds)| format!("{name};dur={:.3}", seconds * 1e3)).collect()),
        ("x-seed", pictures.iter().map(|picture| picture.seed.to_string()).collect()),
        ("x-prompt-truncated", vec![pictures.iter().any(|picture| picture.prompt_truncated).to_string()]),
    ];
    let (tag, extension) = (request.as_fields().0, format.name());
    let (name, media_type, body) = if pictures.len() == 1 {
        (format!("image_{tag:08x}.{extension}"), format!("image/{extension}"), pictures.remove(0).bytes)
    } else {
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        for picture in &pictures {
            archive.start_file(format!("image_{}.{extension}", picture.index), stored)?;
            archive.write_all(&picture.bytes)?;
        }
        (format!("images_{tag:08x}.zip"), "application/zip".into(), archive.finish()?.into_inner())
    };
    let disposition = format!("attachment; filename=\"{name}\"");
    let facts = facts.map(|(name, values): (_, Vec<String>)| (name, values.join(", ")));
    Ok(([(CONTENT_TYPE, media_type), (CONTENT_DISPOSITION, disposition)], facts, body).into_response())
}

fn as_events(run: Run) -> Response {
    let (size, format) = (run.size, run.format);
    let image = move |index: u32, size: Size, file: String| {
        json!({
            "index": index,
            "b64_json": file,
            "created_at": unix_time(SystemTime::now()),
            "size": size.to_string(),
            "output_format": format.name(),
            "quality": "auto",
            "background": "opaque",
        })
    };
    let render = move |update, document: &mut Document| match update {
        Update::Stepped { index, step, steps } => events::progress(index, step, steps),
        Update::Preview { index, number, size, bytes } => {
            let mut event = image(index, size, document.embed(bytes));
            event["partial_image_index"] = number.into();
            events::event("image_generation.partial_image", event)
        }
        Update::Picture(picture) => {
            let stages = stage_durations(&picture);
            let mut event = image(picture.index, size, document.embed(picture.bytes));
            event["seed"] = json!(picture.seed);
            event["prompt_truncated"] = picture.prompt_truncated.into();
            event["metrics"] = json!({"stage_durations": stages});
            // OpenAI's clients expect this. Nothing here is billed.
            event["usage"] = json!({
                "input_tokens": 0,
                "output_tokens": 0,
                "total_tokens": 0,
                "input_tokens_details": {"text_tokens": 0, "image_tokens": 0},
            });
            events::event("image_generation.completed", event)
        }
    };
    events::reply(run, render, String::new())
}
