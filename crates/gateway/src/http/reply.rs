//! The two shapes of a successful reply. Both move megabytes, so they stay off the async threads.

use std::io::{self, Cursor, Write};

use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use uuid::Uuid;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::unix_time;
use crate::{Generation, Picture};

#[derive(Serialize)]
struct Reply<'a> {
    created: u64,
    data: Vec<Datum<'a>>,
    output_format: &'static str,
    size: String,
    metrics: Metrics,
}

#[derive(Serialize)]
struct Datum<'a> {
    #[serde(serialize_with = "as_bytes")]
    b64_json: &'a [u8],
    seed: i128,
    prompt_truncated: bool,
    /// Always null, like the next. Clients written for OpenAI or vLLM-Omni index them.
    url: (),
    revised_prompt: (),
}

#[derive(Serialize)]
struct Metrics {
    stage_durations: Option<StageDurations>,
}

/// In seconds.
#[derive(Serialize)]
struct StageDurations {
    queue: f64,
    encode: f64,
    denoise: f64,
    decode: f64,
    compress: f64,
}

impl StageDurations {
    fn of(Picture { timings, compress, .. }: &Picture) -> Self {
        Self {
            queue: timings.queue.as_secs_f64(),
            encode: timings.encode.as_secs_f64(),
            denoise: timings.denoise.as_secs_f64(),
            decode: timings.decode.as_secs_f64(),
            compress: compress.as_secs_f64(),
        }
    }

    fn total(&self) -> f64 {
        self.queue + self.encode + self.denoise + self.decode + self.compress
    }
}

/// OpenAI's JSON, with the times of the picture that finished last.
pub fn json(Generation { pictures, size, format }: &Generation) -> io::Result<Response> {
    let data = pictures.iter().map(|Picture { bytes, seed, prompt_truncated, .. }| Datum {
        b64_json: bytes,
        seed: *seed,
        prompt_truncated: *prompt_truncated,
        url: (),
        revised_prompt: (),
    });
    let stage_durations = pictures.iter().map(StageDurations::of).max_by(|a, b| a.total().total_cmp(&b.total()));
    let reply = Reply {
        created: unix_time(),
        data: data.collect(),
        output_format: format.name(),
        size: size.to_string(),
        metrics: Metrics { stage_durations },
    };
    let mut body = Vec::with_capacity(pictures.iter().map(|picture| picture.bytes.len() / 3 * 4 + 512).sum());
    reply.serialize(&mut serde_json::Serializer::with_formatter(&mut body, BytesAsBase64))?;
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

/// The image file itself, or a zip of several.
pub fn file(request: Uuid, Generation { mut pictures, format, .. }: Generation) -> io::Result<Response> {
    let (tag, extension) = (request.as_fields().0, format.name());
    let (name, media_type, body) = if pictures.len() == 1 {
        (format!("image_{tag:08x}.{extension}"), format!("image/{extension}"), pictures.remove(0).bytes)
    } else {
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        for (index, picture) in pictures.iter().enumerate() {
            archive.start_file(format!("image_{index}.{extension}"), stored)?;
            archive.write_all(&picture.bytes)?;
        }
        (format!("images_{tag:08x}.zip"), "application/zip".into(), archive.finish()?.into_inner())
    };
    let disposition = format!("attachment; filename=\"{name}\"");
    Ok(([(CONTENT_TYPE, media_type), (CONTENT_DISPOSITION, disposition)], body).into_response())
}

fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// Writes bytes straight into the document as base64. As a string, they would be searched for characters to escape.
struct BytesAsBase64;

impl serde_json::ser::Formatter for BytesAsBase64 {
    fn write_byte_array<W: Write + ?Sized>(&mut self, writer: &mut W, bytes: &[u8]) -> io::Result<()> {
        let mut buffer = [0; 4 << 12];
        writer.write_all(b"\"")?;
        for chunk in bytes.chunks(3 << 12) {
            writer.write_all(base64_simd::STANDARD.encode(chunk, base64_simd::Out::from_slice(&mut buffer)))?;
        }
        writer.write_all(b"\"")
    }
}
