//! A picture's prompt, seed and settings as AUTOMATIC1111's `parameters` text. docs/image-settings.md has the format, and
//! the playground's `parameters.js` reads it.

use std::fmt::Display;

use omni_core::request::{Sampler, SamplingOptions, SigmaSpacing};
use omni_core::{AdapterSource, Generator, GuidanceKind, Job, ScaledAdapter, Size};
use serde::Serialize;
use serde_json::{Value, json};

use crate::Offer;
use crate::request::inputs::Inputs;

/// Goes up when a key changes its meaning. A new key does not change it.
const VERSION: u32 = 1;
/// The characters of each prompt that [`Text::short`] keeps.
const SHORT_PROMPT_CHARS: usize = 2000;
/// A reader takes a line that starts with one of these and a colon as the end of the prompt.
const LABELS: [&str; 2] = ["Negative prompt", "Steps"];

/// All that decides a request's pictures, but for their seeds.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    prompt: String,
    negative_prompt: String,
    /// The whole schedule, with the steps that img2img skips.
    steps: u32,
    /// The keys that follow the steps and the seed.
    settings: Vec<(&'static str, String)>,
}

/// The text for one picture.
pub struct Text {
    pub whole: String,
    /// The same with only the start of each prompt, for a place that is too small for the whole.
    pub short: String,
}

impl Parameters {
    /// `size` is the size to deliver.
    pub(crate) fn new(offer: &Offer, job: &Job, size: Size, inputs: &Inputs) -> Self {
        let Job { prompt, steps, guidance, embedded_guidance, generator, options, .. } = job;
        // Every option is named here, so that a new one does not compile until it is written.
        let SamplingOptions {
            cache_backend,
            cache_config,
            flow_shift,
            sampler,
            sigma_spacing,
            sigmas,
            max_sequence_length,
        } = options;
        let negative_prompt = guidance.as_ref().map_or_else(String::new, |guidance| guidance.negative_prompt.clone());
        let steps = steps + inputs.skipped_steps();
        let mut this = Self { prompt: prompt.clone(), negative_prompt, steps, settings: Vec::new() };

        this.add("Sampler", sampler.and_then(sampler_name));
        this.add("Schedule type", sigma_spacing.map(spacing_name));
        // AUTOMATIC1111's scale is off at 1, and Z-Image's at 0. The sum is rounded, so Z-Image's own is written too.
        let (kind, scale) = (offer.model.guidance, guidance.as_ref().map(|guidance| guidance.scale));
        let own_scale = scale.filter(|_| kind == GuidanceKind::GuidanceScale);
        this.add("CFG scale", own_scale.map(|scale| scale + 1.0).or(scale).or(Some(1.0)));
        this.add("Guidance scale", own_scale);
        this.add("Distilled CFG Scale", *embedded_guidance);
        this.add("CFG truncation", guidance.as_ref().map(|guidance| guidance.truncation).filter(|time| *time < 1.0));
        this.add("CFG normalization", guidance.as_ref().and_then(|guidance| guidance.normalization));
        this.add("Size", Some(size));
        this.add("RNG", Some(if *generator == Generator::Cpu { "CPU" } else { "GPU" }));
        this.add("Flow shift", flow_shift.as_ref().map(field_text));
        this.add("Sigmas", sigmas.as_ref().map(field_text));
        this.add("Max sequence length", max_sequence_length.as_ref().map(field_text));
        if options.cache_rule().is_some() {
            this.add("Cache backend", cache_backend.as_ref().map(field_text));
            this.add("Cache config", cache_config.as_ref().map(field_text));
        }
        match inputs {
            Inputs::None => {}
            Inputs::Start { mask, strength, .. } => {
                this.add("Denoising strength", Some(strength));
                this.add("Input images", Some(inputs.images().count()));
                this.add("Mask", mask.as_ref().map(|_| true));
            }
            Inputs::References(references) => this.add("Input images", Some(references.images.len())),
        }
        this.settings.extend(offer.launch_settings.iter().cloned());
        this
    }

    /// Adds the adapters that the request was found to use. Those of `--lora-path` are apart, since no request names them.
    pub(crate) fn with_adapters(mut self, adapters: &[ScaledAdapter]) -> Self {
        #[derive(Serialize)]
        struct Entry<'a> {
            name: &'a str,
            scale: f32,
        }
        for (key, are_fixed) in [("Adapters", false), ("Fixed adapters", true)] {
            let entries: Vec<_> = adapters
                .iter()
                .filter(|scaled| matches!(scaled.adapter.source, AdapterSource::Fixed(_)) == are_fixed)
                .map(|ScaledAdapter { adapter, scale }| Entry { name: &adapter.name, scale: *scale })
                .collect();
            // Unlike `json!`, this does not widen a scale of 0.8 to 0.800000011920929.
            self.add(key, serde_json::to_string(&entries).ok().filter(|_| !entries.is_empty()));
        }
        self
    }

    /// The text for the picture of `seed`.
    pub(crate) fn text(&self, seed: u64) -> Text {
        let prompts = [("Exact prompt", &self.prompt), ("Exact negative prompt", &self.negative_prompt)];
        let shown = prompts.map(|(_, prompt)| readable(prompt));
        let mut line = format!("Steps: {}, Seed: {seed}", self.steps);
        line.extend(self.settings.iter().map(|(key, value)| format!(", {key}: {}", quoted(value))));
        line += &format!(", Version: Omni {}, Omni format: {VERSION}", env!("CARGO_PKG_VERSION"));

        // ComfyUI reads the text only if it has a negative prompt's line, so an empty one is written too.
        let join = |[prompt, negative]: &[String; 2]| format!("{prompt}\nNegative prompt: {negative}\n{line}");
        let mut whole = join(&shown);
        for ((key, prompt), shown) in prompts.into_iter().zip(&shown) {
            if prompt != shown {
                whole += &format!(", {key}: {}", json!(prompt));
            }
        }
        let starts = shown.map(|prompt| prompt.chars().take(SHORT_PROMPT_CHARS).collect());
        Text { whole, short: join(&starts) + ", Shortened: true" }
    }

    fn add(&mut self, key: &'static str, value: Option<impl Display>) {
        self.settings.extend(value.map(|value| (key, value.to_string())));
    }
}

/// A prompt that every reader gives back as it is: no control character but a line feed, no space around a line, and no
/// line that starts with one of the [`LABELS`].
fn readable(prompt: &str) -> String {
    let prompt = prompt.replace(|letter: char| letter != '\n' && (letter.is_control() || letter == '\u{feff}'), " ");
    let lines = prompt.trim().split('\n').map(str::trim).map(|line| match line.split_once(':') {
        Some((label, rest)) if LABELS.contains(&label) => format!("{label} :{rest}"),
        _ => line.into(),
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// A value as it stands in the last line: a JSON string, unless it cannot be taken for anything else.
fn quoted(value: &str) -> String {
    let is_plain =
        value.trim() == value && !value.contains(|letter: char| letter.is_control() || ",:\"".contains(letter));
    if is_plain { value.into() } else { json!(value).to_string() }
}

/// The value of a request's field, as a flag or a form takes it.
fn field_text(value: &impl Serialize) -> String {
    match json!(value) {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// AUTOMATIC1111's name for a sampler that a request has chosen.
fn sampler_name(sampler: Sampler) -> Option<&'static str> {
    match sampler {
        Sampler::Default => None,
        Sampler::Euler => Some("Euler"),
        Sampler::Unipc => Some("UniPC"),
        Sampler::Dpmpp2m => Some("DPM++ 2M"),
    }
}

fn spacing_name(spacing: SigmaSpacing) -> &'static str {
    match spacing {
        SigmaSpacing::Shifted => "Shifted",
        SigmaSpacing::Karras => "Karras",
        SigmaSpacing::Exponential => "Exponential",
        SigmaSpacing::Beta => "Beta",
    }
}
