//! Fields of other image APIs that would change the picture, and that Omni does not have.
//!
//! Such a field is refused by name, since ignoring it would give another picture than the one asked for. It gets only a
//! warning if its value asks for nothing (`false`, an empty string, array or object, or one of the field's `harmless`
//! values), or for what the request draws anyway. Clients that serve several APIs send each setting under all its names.

use std::collections::HashMap;
use std::sync::LazyLock;

use omni_core::Size;
use omni_core::request::{CacheBackend, SigmaSpacing};
use serde_json::Value;
use serde_json::value::RawValue;

use super::fields::lookup_key;
use super::inputs::Inputs;
use crate::{Error, Format, ValidRequest};

/// Whether a field's [`plain_text`] describes what a request draws without that field.
type Agrees = fn(&str, &ValidRequest) -> bool;

#[derive(Debug)]
pub struct Unsupported {
    /// Separated by spaces. A final `*` stands for any ending.
    names: &'static str,
    /// The values that ask for what Omni does anyway, in lower case.
    harmless: &'static [&'static str],
    /// Set for another program's name for a setting that Omni has.
    pub agrees: Option<Agrees>,
    /// Whether `false` asks for something, since it may turn off a server's default.
    is_switch: bool,
    remedy: &'static str,
}

const fn refuse(names: &'static str, harmless: &'static [&'static str], remedy: &'static str) -> Unsupported {
    Unsupported { names, harmless, agrees: None, is_switch: false, remedy }
}

const USE_CACHE: &str = "set `cache_backend` to `tea_cache`, `cache_dit` or `none`";
const USE_EDITS: &str = "pictures go to POST /v1/images/edits, as `image` and `mask`";
const USE_LORA: &str = r#"use `lora`, as in {"lora": {"name": "style", "scale": 0.8}}"#;
const NO_SUCH_SETTING: &str = "Omni has no such setting, so remove it";

const FIELDS: &[Unsupported] = &[
    refuse(
        "image images image_url* image_path* image_b64 image_base64 image_data image_prompt init_image* input_image* \
         input_reference url reference_image* reference_url source_image* mask* file_id* \
         encrypted_edit_state previous_request_id",
        &[],
        USE_EDITS,
    ),
    refuse("markup control_image* controlnet* ip_adapter*", &[], NO_SUCH_SETTING),
    refuse("mask_blur", &["0"], NO_SUCH_SETTING),
    refuse("padding_mask_crop inpaint_full_res inpainting_mask_invert resize_mode", &["0"], NO_SUCH_SETTING)
        .unless(|_, request| request.inputs == Inputs::None),
    refuse("inpainting_fill", &["1"], NO_SUCH_SETTING).unless(|_, request| request.inputs == Inputs::None),
    refuse("denoise denoising_strength image_strength prompt_strength", &[], "use `strength`, with an `image`")
        .unless(|text, request| text.parse() == Ok(request.inputs.strength())),
    refuse("task_type", &[], "the request's images decide the task, so remove it")
        .unless(|text, request| if request.inputs == Inputs::None { text == "t2i" } else { text.ends_with("i2i") }),
    refuse("lora* adapter adapters adapter_name*", &[], USE_LORA),
    refuse("lora_scale", &[], USE_LORA)
        .unless(|text, request| request.adapters.iter().all(|adapter| text.parse() == Ok(adapter.scale))),
    refuse(
        "sampler_name sampler_index sample_method sampling_method sample_solver scheduler scheduler_name",
        &["default"],
        "use `sampler` and `sigma_spacing`",
    )
    .unless(is_sampler_or_spacing),
    refuse("eta guidance_rescale subseed_strength restore_faces tiling", &["0"], NO_SUCH_SETTING),
    refuse("clip_skip", &["-1", "0", "1"], NO_SUCH_SETTING),
    refuse("shift sample_shift", &[], "use `flow_shift`")
        .unless(|text, request| request.job().options.flow_shift.is_some_and(|shift| text.parse() == Ok(shift.0))),
    refuse("mu", &[], "use `flow_shift`"),
    refuse("timesteps", &[], "use `sigmas`"),
    refuse("enable_teacache", &[], USE_CACHE).switch(|text, request| switches(CacheBackend::TeaCache, text, request)),
    refuse("enable_cache_dit", &[], USE_CACHE).switch(|text, request| switches(CacheBackend::CacheDit, text, request)),
    refuse("progressive_mode", &["fullres"], "every step is computed at the full size"),
    refuse("background", &["auto", "opaque"], "pictures are opaque, so remove it"),
    refuse("frame_count num_frames", &["1"], "each picture is one still image; for several, use `n`"),
    refuse("frame_duration_ms svg", &[], "`output_format` has only still raster formats, so remove it"),
    refuse("enable_upscaling enable_hr upscale", &["0"], "ask for the `size` that you want"),
    refuse(
        "enhance_prompt prompt_extend prompt_upsampling prompt_rewriter",
        &["0"],
        "the prompt is used as it is written",
    ),
    refuse("prompt_2 prompt_3 prompts prompt_embeds", &[], "put all the text in `prompt`"),
    refuse("negative negative_prompt_2 negative_prompts negative_prompt_embeds", &[], "use `negative_prompt`"),
    refuse("seeds noise_seed generator latents", &[], "use `seed`"),
    refuse("aspect_ratio", &["auto"], "use `size`").unless(is_aspect_ratio),
    refuse("image_size resolution", &["auto"], "use `size`").unless(|text, request| text == request.size.to_string()),
    refuse("num_steps inference_steps infer_steps sample_steps sampling_steps", &[], "use `num_inference_steps`")
        .unless(|text, request| text.parse() == Ok(request.job().steps + request.inputs.skipped_steps())),
    refuse("cfg guidance", &[], "use `guidance_scale` for Z-Image and FLUX, or `true_cfg_scale` for Qwen-Image")
        .unless(is_guidance_scale),
    refuse("batch_size n_iter num_images num_outputs", &["1"], "use `n`")
        .unless(|text, request| text.parse() == Ok(request.jobs.len())),
    refuse("parameters sampling_params sampling_params_list", &[], "move its fields to the top level"),
    refuse("output_quality", &["default"], "use `output_compression`")
        .unless(|_, request| request.format == Format::Png),
];

/// The entry for a field, given its [`lookup_key`].
pub fn find(key: &str) -> Option<&'static Unsupported> {
    type Index = (HashMap<String, &'static Unsupported>, Vec<(String, &'static Unsupported)>);
    static INDEX: LazyLock<Index> = LazyLock::new(|| {
        let names = FIELDS.iter().flat_map(|field| field.names.split(' ').map(move |name| (lookup_key(name), field)));
        let prefixes = names.clone().filter_map(|(name, field)| Some((name.strip_suffix('*')?.into(), field)));
        (names.collect(), prefixes.collect())
    });
    let (whole, prefixes) = &*INDEX;
    let by_prefix = || prefixes.iter().find(|(prefix, _)| key.starts_with(prefix)).map(|(_, field)| *field);
    whole.get(key).copied().or_else(by_prefix)
}

/// The reason in the warning for a field that has no entry, given its [`lookup_key`].
pub fn why_ignored(key: &str) -> &'static str {
    match key {
        // These switches of diffusers' schedulers are not refused, since released clients may rely on their being served.
        "usekarrassigmas" | "useexponentialsigmas" | "usebetasigmas" => "the spacing is set by `sigma_spacing`",
        _ => "Omni does not use this field",
    }
}

impl Unsupported {
    const fn unless(self, agrees: Agrees) -> Self {
        Self { agrees: Some(agrees), ..self }
    }

    const fn switch(self, agrees: Agrees) -> Self {
        Self { is_switch: true, ..self.unless(agrees) }
    }

    pub fn is_harmless(&self, text: &str) -> bool {
        (asks_for_nothing(text) && !(self.is_switch && text == "false")) || self.harmless.contains(&text)
    }

    pub fn refusal(&self, spelling: &str) -> Error {
        Error::invalid(spelling, format!("is not supported; {}", self.remedy))
    }

    /// The refusal of a value that does not [agree](Self::agrees).
    pub fn disagreement(&self, spelling: &str) -> Error {
        Error::invalid(spelling, format!("is not supported unless it agrees with what is drawn; {}", self.remedy))
    }
}

/// A value as the table writes it: in lower case, without quotes, and with `1.0` as `1`. A long value gives `None`,
/// since every harmless one is short.
pub fn plain_text(value: &RawValue) -> Option<String> {
    let short = Some(value.get()).filter(|text| text.len() <= 64)?;
    let text = match serde_json::from_str(short).ok()? {
        Value::String(text) => text.trim().to_lowercase(),
        other => other.to_string(),
    };
    Some(text.parse().map_or(text, |number: f64| number.to_string()))
}

/// Whether a [`plain_text`] is `false` or empty.
pub fn asks_for_nothing(text: &str) -> bool {
    ["false", "", "[]", "{}"].contains(&text)
}

/// Whether `text` turns a step cache on or off as the request has it anyway.
fn switches(cache: CacheBackend, text: &str, request: &ValidRequest) -> bool {
    let is_on = request.job().options.cache_backend == Some(cache);
    if is_on { ["true", "1"].contains(&text) } else { ["false", "0", "none"].contains(&text) }
}

/// Programs differ on whether a "scheduler" is the sampler or the spacing. ComfyUI's `simple` leaves the levels alone.
fn is_sampler_or_spacing(text: &str, request: &ValidRequest) -> bool {
    let (sampler, spacing) = request.sampling;
    text.parse() == Ok(sampler) || text.parse() == Ok(spacing) || (text, spacing) == ("simple", SigmaSpacing::Shifted)
}

/// Sizes only approximate the ratios that they are listed under: 1792x1024 is 1.6% from 16:9.
fn is_aspect_ratio(text: &str, request: &ValidRequest) -> bool {
    let Size { width, height } = request.size;
    let sides = text.split_once(':').and_then(|(across, down)| across.parse().ok().zip(down.parse().ok()));
    sides.is_some_and(|(across, down): (f64, f64)| {
        (across / down * f64::from(height) / f64::from(width) - 1.0).abs() < 0.02
    })
}

/// Programs differ on whether 0 or 1 turns guidance off.
fn is_guidance_scale(text: &str, request: &ValidRequest) -> bool {
    let job = request.job();
    let is_embedded = job.embedded_guidance.is_some_and(|scale| text.parse() == Ok(scale));
    is_embedded || job.guidance.as_ref().map_or(["0", "1"].contains(&text), |own| text.parse() == Ok(own.scale))
}
