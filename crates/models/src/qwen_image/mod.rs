//! Qwen-Image, after diffusers' `QwenImagePipeline`: Qwen2.5-VL's text tower, a dual-stream DiT and a Wan-style VAE.

mod block;
mod config;
mod dit;
mod positions;
mod vae;

use std::path::Path;

use omni_backend::{Backend, FeatureMap, Patches, Rescale, Tensor};
use omni_core::{Defaults, Guidance, GuidanceKind, ModelInfo, ModelShape};
use omni_parallel::{Rank, Strip, Tiling};

use crate::checkpoint::{Components, read_config};
use crate::family::{Family, Pass};
use crate::sampling::{LatentSpace, Schedule};
use crate::text::{HiddenState, Qwen, QwenConfig};
use crate::{Error, Result};
use config::{DitConfig, MAX_TEXT_TOKENS, MLP_RATIO, PATCH, PREAMBLE_TOKENS};
use dit::{Condition, Dit};
use vae::{Vae, VaeConfig};

/// The side of diffusers' default picture, in latent pixels.
const DEFAULT_SIDE: usize = 128;

pub(crate) struct QwenImage {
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

impl Family for QwenImage {
    type Networks<T> = Networks<T>;
    type Condition<T> = Condition<T>;

    const VELOCITY_SIGN: f32 = 1.0;

    fn configure(folder: &Path) -> Result<Self> {
        let model = Self {
            text: QwenConfig::read(folder)?,
            dit: read_config(&folder.join("transformer/config.json"))?,
            vae: read_config(&folder.join("vae/config.json"))?,
            schedule: read_config(&folder.join("scheduler/scheduler_config.json"))?,
        };
        if model.dit.joint_attention_dim != model.text.hidden_size || model.dit.out_channels != model.vae.z_dim {
            let problem = "the transformer's `joint_attention_dim` and `out_channels` must equal the text encoder's \
                           `hidden_size` and the VAE's `z_dim`; use the parts of one checkpoint";
            return Err(Error::file(folder, problem));
        }
        Ok(model)
    }

    fn info(&self) -> ModelInfo {
        let (space, width) = (self.latent_space(), self.dit.width());
        let (token, longest) = (space.token_side(), positions::MAX_SIDE * PATCH);
        let (decode_flops_per_pixel, decode_values_per_pixel) = self.vae.cost_per_pixel();
        let shape = ModelShape {
            heads: self.dit.num_attention_heads,
            width,
            layers: self.dit.num_layers,
            layer_flops_per_token: (2 * width * width * (4 + 2 * MLP_RATIO)) as f64,
            // In attention: the stream, its norm, and the queries, keys and values as projected and as packed.
            step_values_per_pixel: (9 * width) as f64 / (token * token) as f64,
            decode_flops_per_pixel,
            decode_values_per_pixel,
            ..ModelShape::default()
        };
        let size = space.size(DEFAULT_SIDE, DEFAULT_SIDE);
        ModelInfo {
            shape,
            family: "Qwen-Image",
            size_multiple: token as u32,
            max_size: space.size(longest, longest),
            max_prompt_tokens: PREAMBLE_TOKENS + MAX_TEXT_TOKENS,
            guidance: GuidanceKind::TrueCfgScale,
            takes_cfg_options: false,
            defaults: Defaults { size, steps: 50, guidance_scale: 4.0, negative_prompt: " " },
        }
    }

    fn latent_space(&self) -> LatentSpace {
        LatentSpace { channels: self.vae.z_dim, patch: PATCH, upscale: self.vae.upscale() }
    }

    fn tiling(&self) -> Tiling {
        self.vae.tiling()
    }

    fn networks<T>(&self, weights: &Components<'_, '_, T>) -> Result<Networks<T>> {
        Ok(Networks {
            text: Qwen::new(&self.text, &weights.text_encoder, HiddenState::Last)?,
            dit: Dit::new(&self.dit, &weights.transformer)?,
            vae: Vae::new(&self.vae, &weights.vae)?,
        })
    }

    /// The pipeline's own template, not the tokenizer's.
    fn template(prompt: &str) -> String {
        format!(
            "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, \
             spatial relationships of the objects and background:<|im_end|>\n\
             <|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        )
    }

    fn sigmas(&self, steps: usize, patches: Patches) -> Vec<f32> {
        self.schedule.sigmas(steps, patches.count())
    }

    fn timestep_width(&self) -> usize {
        dit::modulation_vectors(&self.dit).iter().sum::<usize>() * self.dit.width()
    }

    fn check_tokens<T>(networks: &Networks<T>, tokens: &[u32]) -> Result<()> {
        if tokens.len() <= PREAMBLE_TOKENS {
            let problem = "the tokenizer makes too few tokens of the template: use the one that belongs to the model";
            return Err(Error::InvalidJob(problem.into()));
        }
        networks.text.check_tokens(tokens)
    }

    fn embed<B: Backend>(networks: &Networks<B::Tensor>, rank: &Rank<B>, tokens: &[u32]) -> Result<B::Tensor> {
        Ok(networks.text.forward(rank, tokens)?.slice_rows(PREAMBLE_TOKENS..tokens.len()))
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
        networks.dit.timesteps(rank, sigmas)
    }

    fn predict<B: Backend>(
        networks: &Networks<B::Tensor>,
        rank: &Rank<B>,
        passes: &[Pass<'_, B::Tensor, Condition<B::Tensor>>],
        timesteps: &B::Tensor,
    ) -> Result<Vec<B::Tensor>> {
        networks.dit.forward(rank, passes, timesteps)
    }

    /// `negative + scale * (positive - negative)`, with each token brought back to the norm that it has in `positive`.
    fn guide<B: Backend>(
        backend: &B,
        positive: &B::Tensor,
        negative: &B::Tensor,
        guidance: &Guidance,
    ) -> Result<B::Tensor> {
        Ok(backend.guide(positive, negative, guidance.scale - 1.0, Rescale::EachRow)?)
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
