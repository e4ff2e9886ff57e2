//! The decoder of diffusers' `AutoencoderKLQwenImage`, a video VAE of Wan's design, as it acts on a single frame.
//!
//! With one frame every convolution acts as a 2-D one, and those that upsample in time are never reached.

use std::path::Path;

use omni_backend::Backend;
use omni_parallel::Tiling;
use serde::Deserialize;

use super::layers::{CHANNEL_ALIGNMENT, Layer, MapNorm, causal_conv, conv};
use super::{LatentScale, Vae, names};
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::layers::Projection;
use crate::weights::{Part, Weights};
use crate::{Error, Result};

/// The side of a tile and the step to the next, in image pixels.
const TILE: [usize; 2] = [256, 192];

/// `vae/config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(crate) struct VaeConfig {
    base_dim: usize,
    dim_mult: Vec<usize>,
    num_res_blocks: usize,
    temperal_downsample: Vec<bool>,
    input_channels: usize,
    pub z_dim: usize,
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
}

/// What diffusers assumes for a key that is absent.
impl Default for VaeConfig {
    fn default() -> Self {
        Self {
            base_dim: 96,
            dim_mult: vec![1, 2, 4, 4],
            num_res_blocks: 2,
            temperal_downsample: vec![false, true, true],
            input_channels: 3,
            z_dim: 16,
            latents_mean: vec![
                -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
                -0.1922, -0.9497, 0.2503, -0.2921,
            ],
            latents_std: vec![
                2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579, 1.6382,
                1.1253, 2.8251, 1.9160,
            ],
        }
    }
}

impl VaeConfig {
    pub fn read(folder: &Folder, index: &mut ModelIndex) -> Result<Self> {
        index.class("vae", &["AutoencoderKLQwenImage"])?;
        folder.config(Component::VAE)
    }

    /// Image pixels along the side of a latent pixel.
    pub fn upscale(&self) -> usize {
        1 << self.temperal_downsample.len()
    }

    fn tiling(&self) -> Tiling {
        let [side, stride] = TILE.map(|pixels| pixels / self.upscale());
        Tiling { side, stride, upscale: self.upscale(), channels: CHANNEL_ALIGNMENT }
    }

    pub fn into_part<B: Backend>(self) -> Part<B, Vae<B>> {
        Part::new(Component::VAE, move |weights| load(weights, &self).map(Box::new)).with_aliases(names::wan)
    }
}

impl Config for VaeConfig {
    /// diffusers' decoder has no use for `attn_scales`.
    const INERT: &str = "attn_scales dropout";
    const FIXED: &[(&str, &str)] = &[("_class_name", r#""AutoencoderKLQwenImage""#)];

    fn check(&self) -> Verdict {
        let levels = self.dim_mult.len();
        require(self.input_channels == 3, "`input_channels` must be 3")?;
        require((1..=7).contains(&levels), "`dim_mult` must have 1 to 7 entries")?;
        require(
            self.base_dim > 1 && !self.dim_mult.contains(&0),
            "`base_dim` must be above 1 and `dim_mult` positive",
        )?;
        require(
            self.temperal_downsample.len() + 1 == levels,
            "`temperal_downsample` must be one shorter than `dim_mult`",
        )?;
        require(
            [self.latents_mean.len(), self.latents_std.len()] == [self.z_dim; 2],
            "`latents_mean` and `latents_std` must have `z_dim` entries",
        )
    }
}

fn load<B: Backend>(weights: &Weights<'_, B>, config: &VaeConfig) -> Result<Vae<B>> {
    let (latent, levels, decoder) = (config.z_dim, &config.dim_mult, weights.at("decoder"));
    if decoder.at("up_blocks.0.resnets").at(config.num_res_blocks + 1).contains("conv1.weight") {
        let problem = "the weights have more blocks than `num_res_blocks` says; use the config that belongs to them";
        return Err(Error::file(Path::new("vae/config.json"), problem));
    }
    let mut width = config.base_dim * levels[levels.len() - 1];
    let mut layers = vec![
        Layer::Conv(causal_conv(&weights.at("post_quant_conv"), latent, latent, 1)?),
        Layer::Conv(causal_conv(&decoder.at("conv_in"), width, latent, 3)?),
        resnet(&decoder.at("mid_block.resnets.0"), width, width)?,
        attention(&decoder.at("mid_block.attentions.0"), width)?,
        resnet(&decoder.at("mid_block.resnets.1"), width, width)?,
    ];
    for (level, multiple) in levels.iter().rev().enumerate() {
        let (block, channels) = (decoder.at("up_blocks").at(level), config.base_dim * multiple);
        for index in 0..=config.num_res_blocks {
            layers.push(resnet(&block.at("resnets").at(index), channels, width)?);
            width = channels;
        }
        if level + 1 < levels.len() {
            let halving = conv(&block.at("upsamplers.0.resample.1"), width / 2, width, 3)?;
            layers.extend([Layer::Upsample, Layer::Conv(halving)]);
            width /= 2;
        }
    }
    layers.push(Layer::Norm(norm_and_silu(&decoder.at("norm_out"), width)?));
    layers.push(Layer::Conv(causal_conv(&decoder.at("conv_out"), config.input_channels, width, 3)?));

    let latent_scale =
        LatentScale::PerChannel { scales: config.latents_std.clone(), shifts: config.latents_mean.clone() };
    Ok(Vae { latent_scale, decoder: layers, tiling: config.tiling() })
}

fn resnet<B: Backend>(weights: &Weights<'_, B>, outputs: usize, inputs: usize) -> Result<Layer<B>> {
    Ok(Layer::Resnet {
        norm1: norm_and_silu(&weights.at("norm1"), inputs)?,
        conv1: causal_conv(&weights.at("conv1"), outputs, inputs, 3)?,
        norm2: norm_and_silu(&weights.at("norm2"), outputs)?,
        conv2: causal_conv(&weights.at("conv2"), outputs, outputs, 3)?,
        shortcut: (inputs != outputs)
            .then(|| causal_conv(&weights.at("conv_shortcut"), outputs, inputs, 1))
            .transpose()?,
    })
}

fn attention<B: Backend>(weights: &Weights<'_, B>, width: usize) -> Result<Layer<B>> {
    Ok(Layer::Attention {
        norm: MapNorm::Pixel { weight: weights.stack([weights.stored("norm.gamma", &[width, 1, 1])?]), silu: false },
        qkv: Projection::from_conv(weights, "to_qkv", [3 * width, width])?,
        out: Projection::from_conv(weights, "proj", [width, width])?,
    })
}

fn norm_and_silu<B: Backend>(weights: &Weights<'_, B>, channels: usize) -> Result<MapNorm<B::Tensor>> {
    Ok(MapNorm::Pixel { weight: weights.stack([weights.stored("gamma", &[channels, 1, 1, 1])?]), silu: true })
}
