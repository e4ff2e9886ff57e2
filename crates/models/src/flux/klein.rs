//! FLUX.2 klein, distilled and base, after diffusers' `Flux2KleinPipeline` and `Flux2KleinInpaintPipeline`: three layers'
//! outputs of Qwen3, and a VAE with a batch norm.

use omni_backend::Backend;
use omni_core::{Fitting, GuidanceKind, MaskGrid};
use serde::Deserialize;

use super::dit::{Design, Version};
use super::{PATCH, Published, TEXT_TOKENS, references};
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::family::Family;
use crate::sampling::{LatentSpace, Schedule};
use crate::text::{PromptFormat, QwenConfig, TokenizerConfig};
use crate::vae::flux2::Flux2VaeConfig;
use crate::{Error, Result};

const DISTILLED: Published = Published {
    origin: "the distilled FLUX.2 klein's, since model_index.json has `is_distilled`",
    steps: 4,
    guidance: GuidanceKind::Distilled,
    guidance_scale: 1.0,
    embedded_guidance: None,
};
const BASE: Published = Published {
    origin: "FLUX.2 klein base's, since model_index.json does not have `is_distilled: true`",
    steps: 50,
    guidance: GuidanceKind::GuidanceScaleAboveOne,
    guidance_scale: 4.0,
    embedded_guidance: None,
};

/// The text encoder's layers whose outputs are joined, counting from 1.
const TEXT_LAYERS: &[usize] = &[9, 18, 27];
const MAX_REFERENCES: usize = 4;
const FITTING: Fitting = Fitting::ShrinkAndCrop { min_side: 64, max_aspect_ratio: 8 };

pub(crate) fn configure_klein<B: Backend>(folder: &Folder, index: &mut ModelIndex) -> Result<Family<B>> {
    let text = QwenConfig::read(folder, index)?;
    index.class("transformer", &["Flux2Transformer2DModel"])?;
    let dit = folder.config::<DitConfig>(Component::TRANSFORMER)?;
    let vae = Flux2VaeConfig::read(folder, index)?;
    let schedule = Schedule::read(folder, index)?.with_dynamic_shift(log_shift).with_samplers_levels();
    let latents =
        LatentSpace { channels: vae.latent_channels, patch: PATCH, upscale: vae.upscale(), noise_is_packed: true };
    if [dit.joint_attention_dim, dit.in_channels] != [TEXT_LAYERS.len() * text.hidden_size, latents.token_width()] {
        let problem = "the transformer's `joint_attention_dim` and `in_channels` must equal 3 times the text encoder's \
                       `hidden_size` and 4 times the VAE's `latent_channels`; use the parts of one checkpoint";
        return Err(Error::file(&folder.path, problem));
    }

    let tokenizer = TokenizerConfig::read(folder, index)?;
    let template = tokenizer.chat_template(folder, false, published_template)?;
    let prompts = PromptFormat { is_padded: true, ..PromptFormat::new(tokenizer, template, TEXT_TOKENS) };
    let published = if index.switch("is_distilled")? { DISTILLED } else { BASE };
    let images = references(MAX_REFERENCES, FITTING, MaskGrid::TokenCentres, latents);
    Ok(Family {
        spec: published.spec("FLUX.2 klein", prompts, latents, schedule, images),
        conditioner: text.into_joined_part(folder, TEXT_LAYERS)?,
        pooler: None,
        denoiser: dit.design().into_part(),
        vae: vae.into_part(),
    })
}

/// Qwen3's chat template with thinking off, which adds an empty think block.
fn published_template(prompt: &str) -> String {
    format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
}

/// The logarithm of the schedule's shift. Its authors fitted a line in the tokens for 10 steps, and one for 200. Large
/// images take the second whatever their steps, so the shift jumps there.
fn log_shift(tokens: f64, steps: f64) -> f64 {
    let (for_10, for_200) = (8.738_095_24e-5 * tokens + 1.898_333_33, 0.000_169_27 * tokens + 0.456_666_66);
    if tokens > 4300.0 { for_200 } else { for_200 + (for_200 - for_10) * (steps - 200.0) / 190.0 }
}

/// `transformer/config.json`.
#[derive(Deserialize)]
#[serde(default)]
struct DitConfig {
    in_channels: usize,
    out_channels: Option<usize>,
    num_layers: usize,
    num_single_layers: usize,
    attention_head_dim: usize,
    num_attention_heads: usize,
    joint_attention_dim: usize,
    mlp_ratio: f64,
    axes_dims_rope: [u16; 4],
    rope_theta: f64,
    eps: f32,
}

/// What diffusers assumes for a key that is absent.
impl Default for DitConfig {
    fn default() -> Self {
        Self {
            in_channels: 128,
            out_channels: None,
            num_layers: 8,
            num_single_layers: 48,
            attention_head_dim: 128,
            num_attention_heads: 48,
            joint_attention_dim: 15360,
            mlp_ratio: 3.0,
            axes_dims_rope: [32; 4],
            rope_theta: 2000.0,
            eps: 1e-6,
        }
    }
}

impl DitConfig {
    fn design(&self) -> Design {
        Design {
            version: Version::Two,
            heads: self.num_attention_heads,
            head_size: self.attention_head_dim,
            mlp_ratio: self.mlp_ratio,
            dual_blocks: self.num_layers,
            single_blocks: self.num_single_layers,
            patch_width: self.in_channels,
            text_width: self.joint_attention_dim,
            embeds_guidance: false,
            eps: self.eps,
            axes: self.axes_dims_rope.into(),
            theta: self.rope_theta,
            reference_step: 10,
        }
    }
}

impl Config for DitConfig {
    /// klein's pipeline gives the DiT no guidance to embed.
    const INERT: &str = "guidance_embeds";
    /// The pipeline cuts the patches, and not the DiT.
    const FIXED: &[(&str, &str)] =
        &[("_class_name", r#""Flux2Transformer2DModel""#), ("patch_size", "1"), ("timestep_guidance_channels", "256")];

    fn check(&self) -> Verdict {
        require((1.0..=16.0).contains(&self.mlp_ratio), "`mlp_ratio` must be from 1 to 16")?;
        require(self.rope_theta > 0.0 && self.eps > 0.0, "`rope_theta` and `eps` must be positive")?;
        self.design().check(self.out_channels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shift_depends_on_the_steps_up_to_a_size() {
        let rounded = |tokens, steps| (log_shift(tokens, steps) * 1e6).round();
        assert_eq!(rounded(4096.0, 4.0), 2_291_180.0);
        assert_eq!([rounded(4301.0, 4.0), rounded(4301.0, 50.0)], [1_184_697.0; 2]);
    }
}
