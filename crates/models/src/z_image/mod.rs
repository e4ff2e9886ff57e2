//! Z-Image and Z-Image-Turbo, after diffusers' `ZImagePipeline`: Qwen3, a single-stream DiT and the FLUX VAE.

mod block;
mod config;
mod dit;
mod positions;

use std::path::Path;

use omni_backend::{Backend, FeatureMap, Patches, Rescale};
use omni_core::{Defaults, Guidance, GuidanceKind, ModelInfo, ModelShape, Size};
use omni_parallel::{Rank, Strip, Tiling};

use crate::autoencoder_kl::{Vae, VaeConfig};
use crate::checkpoint::{Components, read_config};
use crate::family::{Family, Pass};
use crate::sampling::{LatentSpace, Schedule};
use crate::text::{HiddenState, Qwen, QwenConfig};
use crate::{Error, Result};
use config::{DitConfig, MAX_PROMPT_TOKENS, PATCH};
use dit::{Condition, Dit};

/// Turbo's shift. The base model's is 6, and nothing else in the two checkpoints tells them apart.
const TURBO_SHIFT: f32 = 3.0;

pub(crate) struct ZImage {
    text: QwenConfig,
    dit: DitConfig,
    vae: VaeConfig,
    schedule: Schedule,
}

pub(crate) struct Networks<T> {
    text: Qwen<T>,
    dit: Dit<T>,
    vae: Vae<T>,
}

impl Family for ZImage {
    type Networks<T> = Networks<T>;
    type Condition<T> = Condition<T>;

    /// The model's time runs from noise to picture, against sigma.
    const VELOCITY_SIGN: f32 = -1.0;

    fn configure(folder: &Path) -> Result<Self> {
        let model = Self {
            text: QwenConfig::read(folder)?,
            dit: read_config(&folder.join("transformer/config.json"))?,
            vae: read_config(&folder.join("vae/config.json"))?,
            schedule: read_config(&folder.join("scheduler/scheduler_config.json"))?,
        };
        if model.dit.cap_feat_dim != model.text.hidden_size || model.dit.in_channels != model.vae.latent_channels {
            let problem = "the transformer's `cap_feat_dim` and `in_channels` must equal the text encoder's \
                           `hidden_size` and the VAE's `latent_channels`; use the parts of one checkpoint";
            return Err(Error::file(folder, problem));
        }
        Ok(model)
    }

    fn info(&self) -> ModelInfo {
        let token = self.latent_space().token_side() as u32;
        let (steps, guidance_scale) = if self.schedule.shift <= TURBO_SHIFT { (8, 0.0) } else { (50, 4.0) };
        let size = Size { width: self.vae.sample_size, height: self.vae.sample_size };
        let [_, rows, cols] = self.dit.axes_lens.map(u32::from);
        let (width, inner) = (self.dit.dim, self.dit.feed_forward_width());
        let (decode_flops_per_pixel, decode_values_per_pixel) = self.vae.cost_per_pixel();
        let shape = ModelShape {
            heads: self.dit.n_heads,
            width,
            layers: self.dit.n_refiner_layers + self.dit.n_layers,
            layer_flops_per_token: (2 * width * (4 * width + 3 * inner)) as f64,
            step_values_per_pixel: (4 * width + 3 * inner) as f64 / f64::from(token * token),
            decode_flops_per_pixel,
            decode_values_per_pixel,
            ..ModelShape::default()
        };
        ModelInfo {
            shape,
            family: "Z-Image",
            size_multiple: token,
            max_size: Size { width: cols * token, height: rows * token },
            max_prompt_tokens: MAX_PROMPT_TOKENS,
            guidance: GuidanceKind::GuidanceScale,
            takes_cfg_options: true,
            defaults: Defaults { size, steps, guidance_scale, negative_prompt: "" },
        }
    }

    fn latent_space(&self) -> LatentSpace {
        LatentSpace { channels: self.dit.in_channels, patch: PATCH, upscale: self.vae.upscale() }
    }

    fn tiling(&self) -> Tiling {
        self.vae.tiling()
    }

    fn networks<T>(&self, weights: &Components<'_, '_, T>) -> Result<Networks<T>> {
        Ok(Networks {
            text: Qwen::new(&self.text, &weights.text_encoder, HiddenState::SecondToLast)?,
            dit: Dit::new(&self.dit, &weights.transformer)?,
            vae: Vae::new(&self.vae, &weights.vae)?,
        })
    }

    /// Qwen3's chat template with thinking on, which adds no think block.
    fn template(prompt: &str) -> String {
        format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    }

    fn sigmas(&self, steps: usize, patches: Patches) -> Vec<f32> {
        self.schedule.sigmas(steps, patches.count())
    }

    fn timestep_width(&self) -> usize {
        ((self.dit.n_refiner_layers + self.dit.n_layers) * block::MODULATIONS + 1) * self.dit.dim
    }

    fn check_tokens<T>(networks: &Networks<T>, tokens: &[u32]) -> Result<()> {
        networks.text.check_tokens(tokens)?;
        networks.dit.check_caption(tokens.len())
    }

    fn embed<B: Backend>(networks: &Networks<B::Tensor>, rank: &Rank<B>, tokens: &[u32]) -> Result<B::Tensor> {
        networks.text.forward(rank, tokens)
    }

    fn condition<B: Backend>(
        networks: &Networks<B::Tensor>,
        rank: &Rank<B>,
        embedding: &B::Tensor,
        patches: Patches,
    ) -> Result<Condition<B::Tensor>> {
        networks.dit.condition(rank, embedding, patches)
    }

    fn timesteps<B: Backend>(networks: &Networks<B::Tensor>, rank: &Rank<B>, sigmas: &[f32]) -> Result<Vec<B::Tensor>> {
        networks.dit.timesteps(&rank.backend, sigmas)
    }

    fn predict<B: Backend>(
        networks: &Networks<B::Tensor>,
        rank: &Rank<B>,
        passes: &[Pass<'_, B::Tensor, Condition<B::Tensor>>],
        timesteps: &B::Tensor,
    ) -> Result<Vec<B::Tensor>> {
        networks.dit.forward(rank, passes, timesteps)
    }

    /// The scale here is the usual one minus 1.
    fn guide<B: Backend>(
        backend: &B,
        positive: &B::Tensor,
        negative: &B::Tensor,
        guidance: &Guidance,
    ) -> Result<B::Tensor> {
        Ok(backend.guide(
            positive,
            negative,
            guidance.scale,
            guidance.normalization.map_or(Rescale::None, Rescale::AtMost),
        )?)
    }

    fn unpatchify<B: Backend>(
        networks: &Networks<B::Tensor>,
        backend: &B,
        latents: &B::Tensor,
        patches: Patches,
    ) -> Result<FeatureMap<B::Tensor>> {
        networks.vae.unpatchify(backend, latents, patches)
    }

    fn decode<B: Backend>(
        networks: &Networks<B::Tensor>,
        strip: &Strip<'_, B>,
        latents: FeatureMap<B::Tensor>,
    ) -> Result<FeatureMap<B::Tensor>> {
        networks.vae.decoder.forward(strip, latents)
    }
}
