//! What the front end needs to know about a model.

use crate::Size;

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
    /// What a request gets for the fields that it omits.
    pub defaults: Defaults,
}

/// A model's recommended sampling settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Defaults {
    /// The image size.
    pub size: Size,
    /// Denoising steps.
    pub steps: u32,
    /// The guidance scale; 0 is none.
    pub guidance_scale: f32,
    /// The negative prompt, when guidance is on.
    pub negative_prompt: &'static str,
}
