//! Diffusers' `AutoencoderKL`, which FLUX.1 and Z-Image share.

use omni_backend::{Backend, GroupNorm};
use omni_parallel::Tiling;
use serde::Deserialize;

use super::layers::{Layer, MapNorm, conv, picture_conv};
use super::{Encoder, LatentScale, Vae, names, require_of_config};
use crate::Result;
use crate::checkpoint::{Component, Config, Folder, ModelIndex, Verdict, require};
use crate::layers::Projection;
use crate::weights::{Part, Weights};

pub(super) const DOWN_BLOCK: &str = "DownEncoderBlock2D";
pub(super) const UP_BLOCK: &str = "UpDecoderBlock2D";

/// `vae/config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(crate) struct VaeConfig {
    pub(super) block_out_channels: Vec<usize>,
    pub(super) down_block_types: Vec<String>,
    pub(super) up_block_types: Vec<String>,
    pub(super) layers_per_block: usize,
    pub latent_channels: usize,
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
    pub(super) norm_num_groups: usize,
    pub(super) mid_block_add_attention: bool,
    pub(super) use_quant_conv: bool,
    pub(super) use_post_quant_conv: bool,
    /// The side of a tile, in image pixels.
    pub(super) sample_size: u32,
    pub(super) scaling_factor: f32,
    pub(super) shift_factor: f32,
}

/// What diffusers assumes for a key that is absent. It cannot decode without a `shift_factor`.
impl Default for VaeConfig {
    fn default() -> Self {
        Self {
            block_out_channels: vec![64],
            down_block_types: vec![DOWN_BLOCK.into()],
            up_block_types: vec![UP_BLOCK.into()],
            layers_per_block: 1,
            latent_channels: 4,
            in_channels: 3,
            out_channels: 3,
            norm_num_groups: 32,
            mid_block_add_attention: true,
            use_quant_conv: true,
            use_post_quant_conv: true,
            sample_size: 32,
            scaling_factor: 0.18215,
            shift_factor: f32::NAN,
        }
    }
}

impl VaeConfig {
    pub fn read(folder: &Folder, index: &mut ModelIndex) -> Result<Self> {
        index.class("vae", &["AutoencoderKL"])?;
        folder.config(Component::VAE)
    }

    /// Image pixels along the side of a latent pixel.
    pub fn upscale(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    /// Tiles of the model's own size, which overlap by a quarter.
    fn tiling(&self) -> Tiling {
        let side = (self.sample_size as usize / self.upscale()).max(2);
        Tiling { side, stride: side * 3 / 4 }
    }

    pub fn into_part<B: Backend>(self) -> Part<B, Vae<B>> {
        let (scale, shift) = (self.scaling_factor.recip(), self.shift_factor);
        Part::new(Component::VAE, move |weights| {
            load(weights, [&self; 2], LatentScale::Uniform { scale, shift }).map(Box::new)
        })
        .with_aliases(names::autoencoder_kl)
    }
}

impl Config for VaeConfig {
    /// The keys that only other pipelines read.
    const INERT: &str = "force_upcast latents_mean latents_std";
    const FIXED: &[(&str, &str)] = &[("_class_name", r#""AutoencoderKL""#), ("act_fn", r#""silu""#)];

    fn check(&self) -> Verdict {
        let grouped = |&channels: &usize| channels > 0 && channels.is_multiple_of(self.norm_num_groups);
        require(self.out_channels == 3, "`out_channels` must be 3")?;
        require(self.shift_factor.is_finite(), "`shift_factor` must be given")?;
        require(self.sample_size >= 16, "`sample_size` must be at least 16")?;
        require(self.scaling_factor.is_normal(), "`scaling_factor` must not be 0")?;
        require(
            self.up_block_types == vec![UP_BLOCK; self.block_out_channels.len()],
            "`up_block_types` must have one UpDecoderBlock2D for each of `block_out_channels`",
        )?;
        require((1..=8).contains(&self.block_out_channels.len()), "`block_out_channels` must have 1 to 8 entries")?;
        require(self.block_out_channels.iter().all(grouped), "`norm_num_groups` must divide `block_out_channels`")
    }
}

/// The encoder of the first config, with the decoder of the second.
pub(super) fn load<B: Backend>(
    weights: &Weights<'_, B>,
    [of_encoder, config]: [&VaeConfig; 2],
    latent_scale: LatentScale,
) -> Result<Vae<B>> {
    Ok(Vae {
        decoder: decoder(weights, config)?,
        encoder: Encoder::new(weights, encoder(weights, of_encoder)),
        latent_scale,
        latent_channels: config.latent_channels,
        upscale: config.upscale(),
        tiling: config.tiling(),
    })
}

fn encoder<B: Backend>(weights: &Weights<'_, B>, config: &VaeConfig) -> Result<Vec<Layer<B>>> {
    let (outputs, groups, levels) = (2 * config.latent_channels, config.norm_num_groups, &config.block_out_channels);
    require_of_config(config.in_channels == 3, "`in_channels` must be 3")?;
    require_of_config(
        config.down_block_types == vec![DOWN_BLOCK; levels.len()],
        "`down_block_types` must have one DownEncoderBlock2D for each of `block_out_channels`",
    )?;
    let (encoder, mut width) = (weights.at("encoder"), levels[0]);
    let mut layers = vec![Layer::Conv(picture_conv(&encoder.at("conv_in"), &[width, config.in_channels, 3, 3])?)];
    for (level, &channels) in levels.iter().enumerate() {
        let block = encoder.at("down_blocks").at(level);
        for index in 0..config.layers_per_block {
            layers.push(resnet(&block.at("resnets").at(index), channels, width, groups)?);
            width = channels;
        }
        if level + 1 < levels.len() {
            layers.push(Layer::Downsample(conv(&block.at("downsamplers.0.conv"), width, width, 3)?));
        }
    }
    layers.extend(mid_block(&encoder.at("mid_block"), width, config)?);
    layers.push(Layer::Norm(group_norm(&encoder.at("conv_norm_out"), width, groups, true)?));
    layers.push(Layer::Conv(conv(&encoder.at("conv_out"), outputs, width, 3)?));
    if config.use_quant_conv {
        layers.push(Layer::Conv(conv(&weights.at("quant_conv"), outputs, outputs, 1)?));
    }
    Ok(layers)
}

fn decoder<B: Backend>(weights: &Weights<'_, B>, config: &VaeConfig) -> Result<Vec<Layer<B>>> {
    let (latent, groups, levels) = (config.latent_channels, config.norm_num_groups, &config.block_out_channels);
    let (decoder, mut width) = (weights.at("decoder"), levels[levels.len() - 1]);
    let mut layers = Vec::new();
    if config.use_post_quant_conv {
        layers.push(Layer::Conv(conv(&weights.at("post_quant_conv"), latent, latent, 1)?));
    }
    layers.push(Layer::Conv(conv(&decoder.at("conv_in"), width, latent, 3)?));
    layers.extend(mid_block(&decoder.at("mid_block"), width, config)?);
    for (level, &channels) in levels.iter().rev().enumerate() {
        let block = decoder.at("up_blocks").at(level);
        for index in 0..=config.layers_per_block {
            layers.push(resnet(&block.at("resnets").at(index), channels, width, groups)?);
            width = channels;
        }
        if level + 1 < levels.len() {
            layers.push(Layer::Upsample(conv(&block.at("upsamplers.0.conv"), width, width, 3)?));
        }
    }
    layers.push(Layer::Norm(group_norm(&decoder.at("conv_norm_out"), width, groups, true)?));
    layers.push(Layer::Conv(conv(&decoder.at("conv_out"), config.out_channels, width, 3)?));
    Ok(layers)
}

fn mid_block<B: Backend>(weights: &Weights<'_, B>, width: usize, config: &VaeConfig) -> Result<Vec<Layer<B>>> {
    let groups = config.norm_num_groups;
    let mut layers = vec![resnet(&weights.at("resnets.0"), width, width, groups)?];
    if config.mid_block_add_attention {
        layers.push(attention(&weights.at("attentions.0"), width, groups)?);
    }
    layers.push(resnet(&weights.at("resnets.1"), width, width, groups)?);
    Ok(layers)
}

fn resnet<B: Backend>(weights: &Weights<'_, B>, outputs: usize, inputs: usize, groups: usize) -> Result<Layer<B>> {
    Ok(Layer::Resnet {
        norm1: group_norm(&weights.at("norm1"), inputs, groups, true)?,
        conv1: conv(&weights.at("conv1"), outputs, inputs, 3)?,
        norm2: group_norm(&weights.at("norm2"), outputs, groups, true)?,
        conv2: conv(&weights.at("conv2"), outputs, outputs, 3)?,
        shortcut: (inputs != outputs).then(|| conv(&weights.at("conv_shortcut"), outputs, inputs, 1)).transpose()?,
    })
}

fn attention<B: Backend>(weights: &Weights<'_, B>, width: usize, groups: usize) -> Result<Layer<B>> {
    Ok(Layer::Attention {
        norm: group_norm(&weights.at("group_norm"), width, groups, false)?,
        qkv: Projection::merged(weights, &["to_q", "to_k", "to_v"], [width, width], true)?,
        out: Projection::new(weights, "to_out.0", [width, width], true)?,
    })
}

fn group_norm<B: Backend>(
    weights: &Weights<'_, B>,
    channels: usize,
    groups: usize,
    silu: bool,
) -> Result<MapNorm<B::Tensor>> {
    let (weight, bias) = (weights.vector("weight", channels)?, weights.vector("bias", channels)?);
    Ok(MapNorm::Group(GroupNorm { groups, weight, bias, eps: 1e-6, silu }))
}
