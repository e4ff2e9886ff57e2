//! From what a client asked for to jobs that leave nothing open.
//!
//! This is the only place that validates, applies defaults or picks seeds. It needs no worker, so a bad request is
//! refused at once whatever the load. An explicit 0 is a value like any other.

pub(crate) mod integer;
mod size;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use omni_core::{Device, DiffusionParallelConfig, Generator, Guidance, GuidanceKind, Job, ModelInfo, Size};
use omni_orchestrator::Hints;
use serde::Deserialize;
use serde::de::IgnoredAny;
use uuid::Uuid;

use crate::{Error, Format};

const IMAGES: RangeInclusive<i128> = 1..=10;
const STEPS: RangeInclusive<i128> = 1..=200;
const GUIDANCE_SCALE: RangeInclusive<f32> = 0.0..=20.0;
const PREVIEWS: RangeInclusive<i128> = 0..=3;
const PRIORITIES: RangeInclusive<i128> = i32::MIN as i128..=i32::MAX as i128;
const DEADLINE_MS: RangeInclusive<i128> = 1..=u32::MAX as i128;
/// What `torch.manual_seed` takes.
const SEEDS: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;
/// OpenAI's limit. It bounds the tokenizer's time, which is spent on the thread that feeds the device.
const MAX_PROMPT_CHARS: usize = 32_000;

/// A request for images, as the client wrote it. The fields have their names in the API.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ImageRequest {
    /// What to draw. Required.
    pub prompt: Option<String>,
    /// `default`, or a served name.
    pub model: Option<String>,
    /// How many images.
    #[serde(default, deserialize_with = "integer::read")]
    pub n: Option<i128>,
    /// `WIDTHxHEIGHT` or `auto`.
    pub size: Option<String>,
    /// Replaces the width of `size`. Only the chat route has it.
    #[serde(skip)]
    pub width: Option<i128>,
    /// Replaces the height of `size`. Only the chat route has it.
    #[serde(skip)]
    pub height: Option<i128>,
    /// Denoising steps.
    #[serde(default, deserialize_with = "integer::read")]
    pub num_inference_steps: Option<i128>,
    /// Z-Image's guidance, which is on above 0.
    pub guidance_scale: Option<f32>,
    /// Qwen-Image's guidance, which is on above 1.
    pub true_cfg_scale: Option<f32>,
    /// What guidance steers away from.
    pub negative_prompt: Option<String>,
    /// The first image's seed. The others count up from it.
    #[serde(default, deserialize_with = "integer::read")]
    pub seed: Option<i128>,
    /// `cpu` or `cuda`: which of torch's generators the noise follows.
    pub generator_device: Option<String>,
    /// `png`, `jpeg` or `webp`.
    pub output_format: Option<String>,
    /// The quality of a JPEG or WebP, from 0 to 100.
    #[serde(default, deserialize_with = "integer::read")]
    pub output_compression: Option<i128>,
    /// Finer control of guidance.
    pub extra_params: Option<ExtraParams>,
    /// How many previews of each image to send, at most.
    #[serde(default, deserialize_with = "integer::read")]
    pub partial_images: Option<i128>,
    /// Lower runs first.
    #[serde(default, deserialize_with = "integer::read")]
    pub priority: Option<i128>,
    /// The request is refused if it is expected to take longer than this.
    #[serde(default, deserialize_with = "integer::read")]
    pub deadline_ms: Option<i128>,
    /// Refused if present, since ignoring it would give another picture than the one asked for.
    pub lora: Option<IgnoredAny>,
}

impl ImageRequest {
    /// For a reply that has no place for previews. A count that is out of range stays, to be refused.
    pub(crate) fn forgo_previews(&mut self) {
        self.partial_images.take_if(|count| PREVIEWS.contains(count));
    }
}

/// Finer control of guidance.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct ExtraParams {
    /// Guidance stops once `1 - sigma` exceeds this.
    pub cfg_truncation: Option<f64>,
    /// Caps the guided velocity's norm.
    pub cfg_normalization: Option<Normalization>,
}

/// A multiple of the unguided velocity's norm, as diffusers takes it.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a boolean or a number")]
pub enum Normalization {
    /// `true` is 1, and `false` is off.
    Switch(bool),
    /// 0 is off.
    Factor(f32),
}

/// What a server can be asked for.
#[derive(Clone, Debug)]
pub struct Offer {
    /// The names that the model answers to, besides `default`.
    pub names: Vec<String>,
    /// The model's limits and defaults.
    pub model: ModelInfo,
    /// Where it runs.
    pub device: Device,
    /// How it is spread over ranks.
    pub parallel: DiffusionParallelConfig,
    /// The largest area of one image.
    pub max_pixels: u64,
}

/// A valid request, with nothing left to decide.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// One job an image, each with its seed as the client would write it.
    pub jobs: Vec<(Job, i128)>,
    /// The size to deliver. The jobs' size is this, rounded up to what the model can draw.
    pub size: Size,
    /// How to compress the images.
    pub format: Format,
    /// When to run the jobs, and what to show meanwhile.
    pub hints: Hints,
}

impl Offer {
    /// Checks a request and settles all that it left open.
    pub fn plan(&self, id: Uuid, request: ImageRequest) -> Result<Plan, Error> {
        if let Some(asked) = request.model.as_ref().filter(|name| *name != "default" && !self.names.contains(name)) {
            return Err(Error::UnknownModel { asked: asked.clone(), served: self.names.clone() });
        }
        if request.lora.is_some() {
            return Err(Error::invalid("lora", "is not supported; serve a checkpoint with the adapter merged in"));
        }
        let prompt = request.prompt.as_deref().filter(|prompt| !prompt.trim().is_empty());
        let prompt = prompt.ok_or_else(|| Error::invalid("prompt", "is required and must not be blank"))?;
        let quality = within("output_compression", request.output_compression.unwrap_or(100), 0..=100)?;
        let format = Format::named(request.output_format.as_deref().unwrap_or("png"), quality as u8)?;
        let size = size::of(&request, self.model.defaults.size)?;
        size::check(size, self, format)?;

        let steps = request.num_inference_steps.unwrap_or(self.model.defaults.steps.into());
        let job = Job {
            request: id,
            prompt: bounded_text("prompt", prompt)?,
            size: size::round_up(size, self.model.size_multiple),
            steps: within("num_inference_steps", steps, STEPS)? as u32,
            guidance: self.guidance(&request)?,
            seed: 0,
            generator: self.generator(request.generator_device.as_deref())?,
        };
        // A seed that we pick has 32 bits, so that it survives JavaScript's numbers.
        let first_seed = within("seed", request.seed.unwrap_or_else(|| rand::random::<u32>().into()), SEEDS)?;
        let jobs = (0..within("n", request.n.unwrap_or(1), IMAGES)?)
            .map(|index| (first_seed + index) % (SEEDS.end() + 1))
            .map(|seed| (Job { seed: seed as u64, ..job.clone() }, seed))
            .collect();
        Ok(Plan { jobs, size, format, hints: hints(&request)? })
    }

    fn guidance(&self, request: &ImageRequest) -> Result<Option<Guidance>, Error> {
        let ModelInfo { family, guidance: kind, takes_cfg_options, ref defaults, .. } = self.model;
        let checked = |field, scale: Option<f32>| scale.map(|scale| within(field, scale, GUIDANCE_SCALE)).transpose();
        let guidance_scale = checked("guidance_scale", request.guidance_scale)?;
        let true_cfg_scale = checked("true_cfg_scale", request.true_cfg_scale)?;
        let scale = match kind {
            GuidanceKind::GuidanceScale => guidance_scale,
            GuidanceKind::TrueCfgScale => true_cfg_scale,
        };
        let extra = request.extra_params.clone().unwrap_or_default();
        let normalization = match extra.cfg_normalization {
            None | Some(Normalization::Switch(false)) => 0.0,
            Some(Normalization::Switch(true)) => 1.0,
            Some(Normalization::Factor(factor)) => within("extra_params.cfg_normalization", factor, 0.0..=100.0)?,
        };
        let negative_prompt = request.negative_prompt.as_deref().unwrap_or(defaults.negative_prompt);
        let guidance = Guidance {
            scale: scale.unwrap_or(defaults.guidance_scale),
            negative_prompt: bounded_text("negative_prompt", negative_prompt)?,
            truncation: within("extra_params.cfg_truncation", extra.cfg_truncation.unwrap_or(1.0), 0.0..=100.0)?,
            normalization: (normalization > 0.0).then_some(normalization),
        };
        if !takes_cfg_options && (guidance.truncation < 1.0 || guidance.normalization.is_some()) {
            let option = if guidance.truncation < 1.0 { "cfg_truncation" } else { "cfg_normalization" };
            return Err(Error::invalid(
                format!("extra_params.{option}"),
                format!("is not an option of {family}; omit it"),
            ));
        }
        Ok((guidance.scale > kind.neutral_scale()).then_some(guidance))
    }

    fn generator(&self, name: Option<&str>) -> Result<Generator, Error> {
        let problem = match (name, self.device) {
            (None | Some("cpu"), _) => return Ok(Generator::Cpu),
            (Some("cuda"), Device::Cuda) => return Ok(Generator::Cuda),
            (Some("cuda"), Device::Cpu) => "cannot be `cuda`, since the model runs on the CPU; use `cpu`",
            (Some(_), _) => "must be `cpu` or `cuda`",
        };
        Err(Error::invalid("generator_device", problem))
    }
}

fn hints(request: &ImageRequest) -> Result<Hints, Error> {
    let deadline = request.deadline_ms.map(|millis| within("deadline_ms", millis, DEADLINE_MS)).transpose()?;
    Ok(Hints {
        priority: within("priority", request.priority.unwrap_or(0), PRIORITIES)? as i32,
        deadline: deadline.map(|millis| Duration::from_millis(millis as u64)),
        previews: within("partial_images", request.partial_images.unwrap_or(0), PREVIEWS)? as u32,
    })
}

fn within<T: PartialOrd + Display>(field: &str, value: T, range: RangeInclusive<T>) -> Result<T, Error> {
    if !range.contains(&value) {
        // A longer number has lost digits on its way here.
        let given = Some(value.to_string()).filter(|given| given.len() <= SEEDS.end().to_string().len());
        let given = given.map(|given| format!(", not {given}")).unwrap_or_default();
        return Err(Error::invalid(field, format!("must be from {} to {}{given}", range.start(), range.end())));
    }
    Ok(value)
}

fn bounded_text(field: &str, text: &str) -> Result<String, Error> {
    match text.chars().count() {
        ..=MAX_PROMPT_CHARS => Ok(text.into()),
        chars => Err(Error::invalid(field, format!("must have at most {MAX_PROMPT_CHARS} characters, not {chars}"))),
    }
}

#[cfg(test)]
pub(crate) mod tests;
