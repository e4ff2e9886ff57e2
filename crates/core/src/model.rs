//! What the front end needs to know about a model.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::request::{Sampler, SigmaSpacing};
use crate::{ImageUse, ModelShape, Size};

/// Where a model's weights come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoadFormat {
    /// The checkpoint's shards.
    Safetensors,
    /// Random values, of the shapes that its configs imply.
    Dummy,
}

/// What replaces some of a model's parts, by the name of each part's folder, such as `text_encoder`.
pub type Parts<T> = BTreeMap<String, T>;

/// The flag that replaces the part in this `folder`.
pub fn part_flag(folder: &str) -> String {
    format!("--{}", folder.replace('_', "-"))
}

/// A checkpoint's limits and recommended settings.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelInfo {
    /// The family's name, such as `Z-Image`.
    pub family: &'static str,
    /// Generated sides are multiples of this many pixels.
    pub size_multiple: u32,
    /// The longest sides that the model has positions for.
    pub max_size: Size,
    /// Longer prompts are cut to this many tokens, template included.
    pub max_prompt_tokens: usize,
    /// How a request asks for guidance.
    pub guidance: GuidanceKind,
    /// Whether guidance can be truncated and normalized, by `cfg_truncation` and `cfg_normalization`.
    pub takes_cfg_options: bool,
    /// What it does with the pictures in a request.
    pub images: ImageUse,
    /// What a request gets for the fields that it omits.
    pub defaults: Defaults,
    /// The checkpoint's sampler, which is never [`Sampler::Default`].
    pub sampler: Sampler,
    /// The checkpoint's spacing.
    pub sigma_spacing: SigmaSpacing,
    /// The dimensions that its work is predicted from.
    pub shape: ModelShape,
}

impl ModelInfo {
    /// Whether a request that does not mention guidance gets it.
    pub fn guided_by_default(&self) -> bool {
        self.defaults.guidance_scale > self.guidance.neutral_scale()
    }
}

/// The request field that sets a model's classifier-free guidance, and the convention of its scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuidanceKind {
    /// `guidance_scale`, as in `pos + scale * (pos - neg)`.
    GuidanceScale,
    /// `true_cfg_scale`, as in `neg + scale * (pos - neg)`.
    TrueCfgScale,
    /// `guidance_scale`, with the formula of `true_cfg_scale`.
    GuidanceScaleAboveOne,
    /// The model was distilled to draw without guidance, and ignores both fields.
    Distilled,
}

impl GuidanceKind {
    /// The field's name in the API.
    pub fn field(self) -> &'static str {
        match self {
            Self::GuidanceScale | Self::GuidanceScaleAboveOne | Self::Distilled => "guidance_scale",
            Self::TrueCfgScale => "true_cfg_scale",
        }
    }

    /// Guidance is on at scales above this one, at which the formula gives `pos`.
    pub fn neutral_scale(self) -> f32 {
        match self {
            Self::GuidanceScale => 0.0,
            Self::TrueCfgScale | Self::GuidanceScaleAboveOne | Self::Distilled => 1.0,
        }
    }
}

/// A model's recommended sampling settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Defaults {
    /// The image size.
    pub size: Size,
    /// Denoising steps.
    pub steps: u32,
    /// The value of whichever field [`ModelInfo::guidance`] names.
    pub guidance_scale: f32,
    /// The value of `guidance_scale`, if the denoiser takes that as an input and so imitates guidance in a single pass.
    pub embedded_guidance: Option<f32>,
    /// The negative prompt, when guidance is on.
    pub negative_prompt: &'static str,
}
