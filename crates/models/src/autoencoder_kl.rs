//! The decoder of diffusers' `AutoencoderKL`, which FLUX and Z-Image share.

use omni_backend::{Backend, FeatureMap, GroupNorm, Patches, Tensor};
use omni_parallel::Tiling;
use serde::Deserialize;

use crate::Result;
use crate::checkpoint::{Config, Weights, require};
use crate::decoder::{CHANNEL_ALIGNMENT, Decoder, Layer, MapNorm, conv};

/// `vae/config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(crate) struct VaeConfig {
    #[serde(rename = "_class_name")]
    class: String,
    act_fn: String,
    block_out_channels: Vec<usize>,
    up_block_types: Vec<String>,
    layers_per_block: usize,
    pub latent_channels: usize,
    out_channels: usize,
    norm_num_groups: usize,
    mid_block_add_attention: bool,
    use_post_quant_conv: bool,
    /// The side of the pictures that the model was made for.
    pub sample_size: u32,
    scaling_factor: f32,
    shift_factor: f32,
}

/// What diffusers assumes for a key that is absent. It cannot decode without a `shift_factor`.
impl Default for VaeConfig {
    fn default() -> Self {
        Self {
            class: "AutoencoderKL".into(),
            act_fn: "silu".into(),
            block_out_channels: vec![64],
            up_block_types: Vec::new(),
            layers_per_block: 1,
            latent_channels: 4,
            out_channels: 3,
            norm_num_groups: 32,
            mid_block_add_attention: true,
            use_post_quant_conv: true,
            sample_size: 32,
            scaling_factor: 0.18215,
            shift_factor: f32::NAN,
        }
    }
}

impl VaeConfig {
    /// Image pixels along the side of a latent pixel.
    pub fn upscale(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    /// Tiles of the model's own size, which overlap by a quarter.
    pub fn tiling(&self) -> Tiling {
        let side = (self.sample_size as usize / self.upscale()).max(2);
        Tiling { side, stride: side * 3 / 4, upscale: self.upscale(), channels: CHANNEL_ALIGNMENT }
    }

    /// The convolutions' arithmetic, and the most activations held at once, for each pixel of the picture.
    pub fn cost_per_pixel(&self) -> (f64, f64) {
        let (levels, resnets) = (&self.block_out_channels, self.layers_per_block + 1);
        let cost = |level: usize| {
            let (width, coarser, pixels) =
                (levels[level], levels[(level + 1).min(levels.len() - 1)], 0.25f64.powi(level as i32));
            let weights = coarser * coarser + coarser * width + (2 * resnets - 1) * width * width;
            ((18 * weights) as f64 * pixels, (2 * coarser + width).max(3 * width) as f64 * pixels)
        };
        (0..levels.len()).map(cost).fold((0.0, 0.0), |(flops, held), level| (flops + level.0, level.1.max(held)))
    }
}

impl Config for VaeConfig {
    fn check(&self) -> std::result::Result<(), String> {
        let grouped = |&channels: &usize| channels > 0 && channels.is_multiple_of(self.norm_num_groups);
        require(self.class == "AutoencoderKL", "the class must be AutoencoderKL")?;
        require(self.act_fn == "silu", "`act_fn` must be silu")?;
        require(self.out_channels == 3, "`out_channels` must be 3")?;
        require(self.shift_factor.is_finite(), "`shift_factor` must be given")?;
        require(self.sample_size >= 16, "`sample_size` must be at least 16")?;
        require(
            self.up_block_types.iter().all(|kind| kind == "UpDecoderBlock2D"),
            "up blocks must be UpDecoderBlock2D",
        )?;
        require((1..=8).contains(&self.block_out_channels.len()), "`block_out_channels` must have 1 to 8 entries")?;
        require(self.block_out_channels.iter().all(grouped), "`norm_num_groups` must divide `block_out_channels`")
    }
}

pub(crate) struct Vae<T> {
    scaling_factor: f32,
    shift_factor: f32,
    pub decoder: Decoder<T>,
}

impl<T> Vae<T> {
    pub fn new(config: &VaeConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let (latent, groups, levels) = (config.latent_channels, config.norm_num_groups, &config.block_out_channels);
        let (decoder, mut width) = (weights.at("decoder"), levels[levels.len() - 1]);
        let mut layers = Vec::new();
        if config.use_post_quant_conv {
            layers.push(Layer::Conv(conv(&weights.at("post_quant_conv"), latent, latent, 1)?));
        }
        layers.push(Layer::Conv(conv(&decoder.at("conv_in"), width, latent, 3)?));
        layers.push(resnet(&decoder.at("mid_block.resnets.0"), width, width, groups)?);
        if config.mid_block_add_attention {
            layers.push(attention(&decoder.at("mid_block.attentions.0"), width, groups)?);
        }
        layers.push(resnet(&decoder.at("mid_block.resnets.1"), width, width, groups)?);
        for (level, &channels) in levels.iter().rev().enumerate() {
            let block = decoder.at("up_blocks").at(level);
            for index in 0..=config.layers_per_block {
                layers.push(resnet(&block.at("resnets").at(index), channels, width, groups)?);
                width = channels;
            }
            if level + 1 < levels.len() {
                layers.extend([Layer::Upsample, Layer::Conv(conv(&block.at("upsamplers.0.conv"), width, width, 3)?)]);
            }
        }
        layers.push(Layer::Norm(group_norm(&decoder.at("conv_norm_out"), width, groups, true)?));
        layers.push(Layer::Conv(conv(&decoder.at("conv_out"), config.out_channels, width, 3)?));
        Ok(Self { scaling_factor: config.scaling_factor, shift_factor: config.shift_factor, decoder: Decoder(layers) })
    }
}

impl<T: Tensor> Vae<T> {
    /// Turns latents that are in patches and scaled as the DiT has them into the decoder's input.
    pub fn unpatchify<B: Backend<Tensor = T>>(
        &self,
        backend: &B,
        latents: &T,
        patches: Patches,
    ) -> Result<FeatureMap<T>> {
        Ok(backend.unpatchify(latents, patches, self.scaling_factor.recip(), self.shift_factor)?)
    }
}

fn resnet<T>(weights: &Weights<'_, '_, T>, outputs: usize, inputs: usize, groups: usize) -> Result<Layer<T>> {
    Ok(Layer::Resnet {
        norm1: group_norm(&weights.at("norm1"), inputs, groups, true)?,
        conv1: conv(&weights.at("conv1"), outputs, inputs, 3)?,
        norm2: group_norm(&weights.at("norm2"), outputs, groups, true)?,
        conv2: conv(&weights.at("conv2"), outputs, outputs, 3)?,
        shortcut: (inputs != outputs).then(|| conv(&weights.at("conv_shortcut"), outputs, inputs, 1)).transpose()?,
    })
}

fn attention<T>(weights: &Weights<'_, '_, T>, width: usize, groups: usize) -> Result<Layer<T>> {
    Ok(Layer::Attention {
        norm: group_norm(&weights.at("group_norm"), width, groups, false)?,
        qkv: weights.merged(&["to_q", "to_k", "to_v"].map(|name| (name, width)), width, true)?,
        out: weights.linear("to_out.0", width, width, true)?,
    })
}

fn group_norm<T>(weights: &Weights<'_, '_, T>, channels: usize, groups: usize, silu: bool) -> Result<MapNorm<T>> {
    let (weight, bias) = (weights.vector("weight", channels)?, weights.vector("bias", channels)?);
    Ok(MapNorm::Group(GroupNorm { groups, weight, bias, eps: 1e-6, silu }))
}
