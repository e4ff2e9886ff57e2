//! VAEs, which any family can use. Each kind only lists its [layers](layers); decoding and its parallelism are shared.

pub(crate) mod autoencoder_kl;
mod layers;
mod names;
pub(crate) mod wan;

use omni_backend::{Backend, Epilogue, FeatureMap, Linear, Patches, Precision};
use omni_parallel::{Rank, Strip, Tiling, decode_tiles};

use self::layers::Layer;
use crate::Result;

pub(crate) struct Vae<B: Backend> {
    latent_scale: LatentScale,
    decoder: Vec<Layer<B>>,
    /// The tiles that diffusers decodes this VAE in.
    pub tiling: Tiling,
}

/// The map from latents as the denoiser has them to the decoder's input: `x * scale + shift`.
enum LatentScale {
    Uniform { scale: f32, shift: f32 },
    PerChannel { scales: Vec<f32>, shifts: Vec<f32> },
}

impl<B: Backend> Vae<B> {
    /// Rank 0 gets the picture for `latents`, with RGB from -1 to 1 in its first three channels. Other ranks get `None`.
    pub fn decode(
        &self,
        rank: &Rank<B>,
        latents: &B::Tensor,
        patches: Patches,
    ) -> Result<Option<FeatureMap<B::Tensor>>> {
        let Some(group) = rank.topology.vae() else { return Ok(None) };
        let latents = self.unpatchify(&rank.backend, latents, patches)?;
        let decoder = |strip: &Strip<'_, B>, x| self.decoder.iter().try_fold(x, |x, layer| layer.forward(strip, x));
        if rank.topology.config.vae_use_tiling {
            return decode_tiles(rank, group, self.tiling, &latents, decoder);
        }
        Strip::decode(rank, group, &latents, decoder)
    }

    fn unpatchify(&self, backend: &B, latents: &B::Tensor, patches: Patches) -> Result<FeatureMap<B::Tensor>> {
        let (scales, shifts) = match &self.latent_scale {
            LatentScale::Uniform { scale, shift } => return Ok(backend.unpatchify(latents, patches, *scale, *shift)?),
            LatentScale::PerChannel { scales, shifts } => (scales, shifts),
        };
        // A product with a diagonal matrix scales each channel, and needs no kernel of its own.
        let mut diagonal = vec![0.0; scales.len().pow(2)];
        diagonal.iter_mut().step_by(scales.len() + 1).zip(scales).for_each(|(entry, scale)| *entry = *scale);
        let weight = backend.upload(&diagonal, scales.len(), Precision::Model)?;
        let affine = Linear { weight, bias: Some(backend.upload(shifts, 1, Precision::Model)?) };
        let map = backend.unpatchify(latents, patches, 1.0, 0.0)?;
        Ok(map.with(backend.linear(&map.values, &affine, Epilogue::NONE)?))
    }
}
