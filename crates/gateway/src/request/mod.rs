//! From what a client asked for to jobs that leave nothing open.
//!
//! [`RequestFields`] collects the fields and checks each alone. [`Offer::validate`] checks them against each other and
//! the model, applies the model's defaults and picks the seeds. Neither needs a worker, so a bad request is refused at
//! once whatever the load. An explicit 0 is a value like any other.

mod adapters;
mod delivery;
mod fields;
mod guidance;
pub(crate) mod inputs;
pub(crate) mod json;
pub(crate) mod openai_names;
mod size;
pub(crate) mod sources;
mod step_cache;
mod unsupported;
mod warnings;

use std::time::Duration;

use omni_core::request::{
    ImageRequest, Integer, MAX_SEQUENCE_LENGTH, OutputFormat, Sampler, SigmaSpacing, Sigmas, Switch, Text,
};
use omni_core::{Device, DiffusionParallelConfig, Generator, GuidanceKind, Job, ModelInfo, Size};
use omni_orchestrator::Hints;
use serde_json::{Map, Value};
use uuid::Uuid;

pub use self::adapters::WantedAdapter;
pub(crate) use self::adapters::WantedBy;
pub use self::delivery::Delivery;
use self::delivery::DeliveryFields;
use self::fields::Feedback;
pub use self::fields::RequestFields;
pub(crate) use self::fields::{CONTAINERS, is_container, lookup_key};
use self::guidance::GuidanceFields;
use self::inputs::Inputs;
use self::size::SizeFields;
pub use self::warnings::Warning;
use crate::parameters::Parameters;
use crate::{Adapters, Error, Format};

/// What a server can be asked for.
#[derive(Clone, Debug)]
pub struct Offer {
    /// The names that the model answers to, besides `default` and those of OpenAI's models.
    pub names: Vec<String>,
    /// The model's limits and defaults.
    pub model: ModelInfo,
    /// Where it runs.
    pub device: Device,
    /// How it is spread over ranks.
    pub parallel: DiffusionParallelConfig,
    /// The largest area of one image.
    pub max_pixels: u64,
    /// Its adapters, if any flag offers some.
    pub adapters: Option<Adapters>,
    /// The flags that change every picture, under their keys in a file's settings. No value is a path.
    pub launch_settings: Vec<(&'static str, String)>,
}

/// A request that can be served, with nothing left to decide.
#[derive(Clone, Debug, PartialEq)]
pub struct ValidRequest {
    /// One job for each image, with its seed as the client would write it.
    pub jobs: Vec<(Job, i128)>,
    /// The adapters of all the jobs, which [`Offer::find_adapters`] has yet to look up.
    pub adapters: Vec<WantedAdapter>,
    /// The files of all the jobs, which [`Self::prepare_images`] has yet to decode.
    pub(crate) inputs: Inputs,
    /// The size to deliver. The jobs' size is this, rounded up to what the model can draw.
    pub size: Size,
    /// What draws them, whether the request or the checkpoint chose it.
    pub(crate) sampling: (Sampler, SigmaSpacing),
    /// How to compress the images.
    pub format: Format,
    /// What their files say of how they were drawn, if that was asked for.
    pub(crate) parameters: Option<Parameters>,
    /// How to send them.
    pub delivery: Delivery,
    /// When to run the jobs, and what to show meanwhile.
    pub hints: Hints,
    /// One for each field that has no effect.
    pub warnings: Vec<Warning>,
}

impl ValidRequest {
    /// The first job. The others differ from it only in their seeds.
    pub fn job(&self) -> &Job {
        &self.jobs[0].0
    }

    /// The warnings as a reply lists them.
    pub fn warning_texts(&self) -> Vec<String> {
        self.warnings.iter().map(Warning::to_string).collect()
    }
}

impl RequestFields {
    /// The job that these fields ask of `model`, apart from its prompt, pictures and adapters. A layout can be chosen for it
    /// before there is an [`Offer`].
    pub fn foreseen_job(&self, model: &ModelInfo, max_pixels: u64) -> Result<Job, Error> {
        let offer = Offer {
            names: Vec::new(),
            model: model.clone(),
            device: Device::Cuda,
            parallel: DiffusionParallelConfig::SINGLE,
            max_pixels,
            adapters: None,
            launch_settings: Vec::new(),
        };
        Ok(offer.validate_defaults(&self.clone().without_adapters())?.jobs.remove(0).0)
    }
}

impl Offer {
    /// Checks a request and settles all that it left open.
    pub fn validate(&self, id: Uuid, fields: RequestFields) -> Result<ValidRequest, Error> {
        if self.model.images.is_required() && fields.files.images.is_empty() {
            let family = self.model.family;
            let problem = format!("is required, since {family} edits pictures; use POST /v1/images/edits, or --image");
            return Err(Error::invalid("image", problem));
        }
        self.settle(id, fields)
    }

    /// All of [`Self::validate`] that holds for the server's defaults too, which have no image.
    fn settle(&self, id: Uuid, fields: RequestFields) -> Result<ValidRequest, Error> {
        let (request, files, mut feedback) = fields.into_parts()?;
        // Every field is named here, so that a new one does not compile until it has a use.
        let ImageRequest {
            prompt,
            mut model,
            n,
            size,
            width,
            height,
            num_inference_steps,
            guidance_scale,
            true_cfg_scale,
            negative_prompt,
            cfg_truncation,
            cfg_normalization,
            strength,
            seed,
            generator_device,
            lora,
            options,
            output_format,
            output_compression,
            embed_settings,
            response_format,
            stream,
            partial_images,
            priority,
            deadline_ms,
        } = request;

        // Open WebUI's edits have a blank `model` until its user sets one.
        if model.take_if(|name| name.0.is_empty()).is_some() {
            feedback.ignore("model", "it is empty");
        }
        let is_dall_e = model.as_ref().is_some_and(|name| openai_names::is_dall_e(&name.0));
        let adapters = adapters::wanted(self, model.map(|name| name.0), lora, &feedback)?;
        let Some(Text(prompt)) = prompt.filter(|Text(prompt)| !prompt.trim().is_empty()) else {
            return Err(feedback.refuse("prompt", "is required and must not be blank"));
        };
        adapters::check_for_tag("prompt", &prompt, &mut feedback);
        adapters::check_for_tag("negative_prompt", negative_prompt.as_ref().map_or("", |text| &text.0), &mut feedback);
        let format = format(output_format, output_compression.map(|quality| quality.0 as u8), &mut feedback);
        let steps = self.steps(num_inference_steps.map(|steps| steps.0 as u32), options.sigmas.as_ref(), &mut feedback);
        let inputs = files.resolve(&self.model, strength.map(|strength| strength.0), steps, &mut feedback)?;
        inputs.warn_if_lost(steps, options.sigmas.as_ref(), &mut feedback);
        let size = SizeFields { size, width, height }.resolve(&inputs, self, format, &feedback)?;
        let guidance = GuidanceFields {
            guidance_scale: guidance_scale.map(|scale| scale.0),
            true_cfg_scale: true_cfg_scale.map(|scale| scale.0),
            negative_prompt: negative_prompt.map(|prompt| prompt.0),
            cfg_truncation: cfg_truncation.map(|time| time.0),
            cfg_normalization: cfg_normalization.map(|factor| factor.0),
        };
        let mut job = Job {
            request: id,
            prompt,
            size: size::round_up(size, self.model.size_multiple),
            steps: steps - inputs.skipped_steps(),
            embedded_guidance: guidance.embedded(&self.model),
            guidance: guidance.resolve(&self.model, &mut feedback)?,
            seed: 0,
            generator: self.generator(generator_device, &feedback)?,
            options,
            adapters: Vec::new(),
            start: None,
            references: Vec::new(),
        };
        bound_sequence_length(&mut job, self.model.shape.pads_text, &feedback)?;
        step_cache::check(&job.options, &self.model, &mut feedback)?;
        let parameters = (embed_settings == Some(Switch(true))).then(|| Parameters::new(self, &job, size, &inputs));
        // A seed that we pick has 32 bits, so that it survives JavaScript's numbers.
        let first_seed = seed.map_or_else(|| rand::random::<u32>().into(), |Integer(seed)| seed);
        let seeds = (0..n.map_or(1, |Integer(n)| n)).map(|index| (first_seed + index) % (1 << 64));
        let jobs: Vec<_> = seeds.map(|seed| (Job { seed: seed as u64, ..job.clone() }, seed)).collect();

        let delivery = DeliveryFields { response_format, stream: stream == Some(Switch(true)), is_dall_e };
        let delivery = delivery.resolve(jobs.len() as u64 * size.pixels(), &feedback)?;
        let mut previews = partial_images.map_or(0, |count| count.0 as u32);
        if previews > 0 && delivery != Delivery::Stream {
            feedback.ignore("partial_images", "only a stream has previews");
            previews = 0;
        }
        let priority = priority.map_or(0, |priority| priority.0 as i32);
        let deadline = deadline_ms.map(|millis| Duration::from_millis(millis.0 as u64));
        let hints = Hints { priority, deadline, previews };
        feedback.finish(ValidRequest {
            jobs,
            sampling: (
                job.options.sampler_or(self.model.sampler),
                job.options.sigma_spacing.unwrap_or(self.model.sigma_spacing),
            ),
            adapters,
            inputs,
            size,
            format,
            parameters,
            delivery,
            hints,
            warnings: Vec::new(),
        })
    }

    /// Validates the request that the server's `defaults` make of a bare prompt.
    pub fn validate_defaults(&self, defaults: &RequestFields) -> Result<ValidRequest, Error> {
        let mut fields = defaults.clone();
        fields.set("prompt", "a prompt");
        fields.mark_as_default("strength");
        self.settle(Uuid::nil(), fields)
    }

    /// What a request gets for the fields that it omits: the server's `defaults` over the model's.
    pub(crate) fn describe_defaults(&self, defaults: &RequestFields) -> Result<Map<String, Value>, Error> {
        let (request, model) = (self.validate_defaults(defaults)?, &self.model);
        let mut fields = defaults.values().clone();
        let guided = (model.guidance != GuidanceKind::Distilled).then_some(model.defaults.guidance_scale);
        let scales = [(model.guidance.field(), guided), ("guidance_scale", model.defaults.embedded_guidance)];
        let scales: Vec<_> = scales.into_iter().filter_map(|(name, scale)| Some((name, scale?))).collect();
        // `size` covers the sides, and clients tell the kind of guidance by which of the two scales are listed.
        fields.retain(|name, _| match name.as_str() {
            "width" | "height" => false,
            "guidance_scale" | "true_cfg_scale" => scales.iter().any(|(read, _)| name == read),
            _ => true,
        });
        fields.insert("size".into(), request.size.to_string().into());
        fields.insert("num_inference_steps".into(), request.job().steps.into());
        for (name, scale) in scales {
            fields.entry(name).or_insert(scale.into());
        }
        fields.entry("negative_prompt").or_insert(model.defaults.negative_prompt.into());
        Ok(fields)
    }

    /// As in diffusers, `sigmas` overrule `num_inference_steps`.
    fn steps(&self, asked: Option<u32>, sigmas: Option<&Sigmas>, feedback: &mut Feedback) -> u32 {
        let Some(Sigmas(levels)) = sigmas else { return asked.unwrap_or(self.model.defaults.steps) };
        let steps = levels.len() as u32;
        if asked != Some(steps) {
            feedback.ignore("num_inference_steps", &format!("there is a step for each of the {steps} `sigmas`"));
        }
        steps
    }

    fn generator(&self, asked: Option<Generator>, feedback: &Feedback) -> Result<Generator, Error> {
        if (asked, self.device) == (Some(Generator::Cuda), Device::Cpu) {
            let problem = "cannot be `cuda`, since the model runs on the CPU; use `cpu`";
            return Err(feedback.refuse("generator_device", problem));
        }
        Ok(asked.unwrap_or_default())
    }
}

/// Ranks have room for no more than [`MAX_SEQUENCE_LENGTH`] tokens. A higher limit is the same for prompts within that,
/// unless they are padded to it.
fn bound_sequence_length(job: &mut Job, is_padded: bool, feedback: &Feedback) -> Result<(), Error> {
    let may_be_longer = is_padded || job.uncut_text_tokens() > MAX_SEQUENCE_LENGTH as u64;
    if let Some(Integer(limit)) = &mut job.options.max_sequence_length {
        if may_be_longer && *limit > MAX_SEQUENCE_LENGTH as i128 {
            let reason = if is_padded { "for a model that pads prompts to it" } else { "with so long a prompt" };
            let problem = format!("must be at most {MAX_SEQUENCE_LENGTH} {reason}");
            return Err(feedback.refuse("max_sequence_length", problem));
        }
        *limit = (*limit).min(MAX_SEQUENCE_LENGTH as i128);
    }
    Ok(())
}

fn format(format: Option<OutputFormat>, quality: Option<u8>, feedback: &mut Feedback) -> Format {
    match (format.unwrap_or(OutputFormat::Png), quality.unwrap_or(100)) {
        (OutputFormat::Jpeg, quality) => Format::Jpeg(quality),
        (OutputFormat::Webp, quality) => Format::Webp(quality),
        (OutputFormat::Png, 100) => Format::Png,
        (OutputFormat::Png, _) => {
            feedback.ignore("output_compression", "a PNG is lossless; set `output_format` to `jpeg` or `webp`");
            Format::Png
        }
    }
}

#[cfg(test)]
pub(crate) mod tests;
