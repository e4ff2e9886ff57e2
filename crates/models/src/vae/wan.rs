//! Diffusers' `AutoencoderKLQwenImage`, a video VAE of Wan's design, as it acts on a single frame.
//!
//! With one frame every convolution acts as a 2-D one, and those that resample in time are never reached.

use omni_backend::Backend;
use omni_parallel::Tiling;
use serde::Deserialize;

use super::layers::{Layer, MapNorm, causal_conv, conv, picture_conv};
use super::{Encoder, LatentScale, Vae, names, require_of_config};
use crate::Result;
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::layers::Projection;
use crate::weights::{Part, Weights};

/// The side of a tile and the step to the next, in image pixels.
const TILE: [usize; 2] = [256, 192];

/// `vae/config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(crate) struct VaeConfig {
    base_dim: usize,
    dim_mult: Vec<usize>,
    num_res_blocks: usize,
    attn_scales: Vec<f32>,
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
            attn_scales: Vec::new(),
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
        Tiling { side, stride }
    }

    pub fn into_part<B: Backend>(self) -> Part<B, Vae<B>> {
        Part::new(Component::VAE, move |weights| load(weights, &self).map(Box::new)).with_aliases(names::wan)
    }
}

impl Config for VaeConfig {
    const INERT: &str = "dropout";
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
    Ok(Vae {
        decoder: decoder(weights, config)?,
        encoder: Encoder::new(weights, encoder(weights, config)),
        latent_scale: LatentScale::PerChannel {
            scales: config.latents_std.clone(),
            shifts: config.latents_mean.clone(),
        },
        latent_channels: config.z_dim,
        upscale: config.upscale(),
        tiling: config.tiling(),
    })
}

fn encoder<B: Backend>(weights: &Weights<'_, B>, config: &VaeConfig) -> Result<Vec<Layer<B>>> {
    require_of_config(config.attn_scales.is_empty(), "`attn_scales` must be empty")?;
    let (outputs, levels, encoder) = (2 * config.z_dim, &config.dim_mult, weights.at("encoder"));
    // One list holds the residual blocks and the downsamplers of all levels.
    let block = |level: usize, place: usize| encoder.at("down_blocks").at(level * (config.num_res_blocks + 1) + place);
    let mut width = config.base_dim;
    let mut layers = vec![Layer::Conv(picture_conv(&encoder.at("conv_in"), &[width, config.input_channels, 3, 3, 3])?)];
    for (level, multiple) in levels.iter().enumerate() {
        for place in 0..config.num_res_blocks {
            layers.push(resnet(&block(level, place), config.base_dim * multiple, width)?);
            width = config.base_dim * multiple;
        }
        if level + 1 < levels.len() {
            let downsampler = block(level, config.num_res_blocks).at("resample.1");
            layers.push(Layer::Downsample(conv(&downsampler, width, width, 3)?));
        }
    }
    layers.extend(mid_block(&encoder.at("mid_block"), width)?);
    layers.push(Layer::Norm(norm_and_silu(&encoder.at("norm_out"), width)?));
    layers.push(Layer::Conv(causal_conv(&encoder.at("conv_out"), outputs, width, 3)?));
    layers.push(Layer::Conv(causal_conv(&weights.at("quant_conv"), outputs, outputs, 1)?));
    Ok(layers)
}

fn decoder<B: Backend>(weights: &Weights<'_, B>, config: &VaeConfig) -> Result<Vec<Layer<B>>> {
    let (latent, levels, decoder) = (config.z_dim, &config.dim_mult, weights.at("decoder"));
    require_of_config(
        !decoder.at("up_blocks.0.resnets").at(config.num_res_blocks + 1).contains("conv1.weight"),
        "the weights have more blocks than `num_res_blocks` says; use the config that belongs to them",
    )?;
    let mut width = config.base_dim * levels[levels.len() - 1];
    let mut layers = vec![
        Layer::Conv(causal_conv(&weights.at("post_quant_conv"), latent, latent, 1)?),
        Layer::Conv(causal_conv(&decoder.at("conv_in"), width, latent, 3)?),
    ];
    layers.extend(mid_block(&decoder.at("mid_block"), width)?);
    for (level, multiple) in levels.iter().rev().enumerate() {
        let (block, channels) = (decoder.at("up_blocks").at(level), config.base_dim * multiple);
        for index in 0..=config.num_res_blocks {
            layers.push(resnet(&block.at("resnets").at(index), channels, width)?);
            width = channels;
        }
        if level + 1 < levels.len() {
            let halving = conv(&block.at("upsamplers.0.resample.1"), width / 2, width, 3)?;
            layers.push(Layer::Upsample(halving));
            width /= 2;
        }
    }
    layers.push(Layer::Norm(norm_and_silu(&decoder.at("norm_out"), width)?));
    layers.push(Layer::Conv(causal_conv(&decoder.at("conv_out"), config.input_channels, width, 3)?));
    Ok(layers)
}

fn mid_block<B: Backend>(weights: &Weights<'_, B>, width: usize) -> Result<[Layer<B>; 3]> {
    Ok([
        resnet(&weights.at("resnets.0"), width, width)?,
        attention(&weights.at("attentions.0"), width)?,
        resnet(&weights.at("resnets.1"), width, width)?,
    ])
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
