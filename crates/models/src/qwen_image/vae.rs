//! The decoder of diffusers' `AutoencoderKLQwenImage`, a video VAE of Wan's design, as it acts on a single frame.
//!
//! Every convolution is then 2-D, and those that upsample in time are never reached.

use omni_backend::{Backend, FeatureMap, Linear, Patches, Precision, Tensor};
use omni_parallel::Tiling;
use serde::Deserialize;

use crate::Result;
use crate::checkpoint::{Config, Weights, require};
use crate::decoder::{CHANNEL_ALIGNMENT, Decoder, Layer, MapNorm, causal_conv, conv};

/// The side of a tile and the step to the next, in image pixels.
const TILE: [usize; 2] = [256, 192];

/// `vae/config.json`. Like diffusers' decoder, we ignore `attn_scales`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(super) struct VaeConfig {
    #[serde(rename = "_class_name")]
    class: String,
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
            class: "AutoencoderKLQwenImage".into(),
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
    /// Image pixels along the side of a latent pixel.
    pub fn upscale(&self) -> usize {
        1 << self.temperal_downsample.len()
    }

    pub fn tiling(&self) -> Tiling {
        let [side, stride] = TILE.map(|pixels| pixels / self.upscale());
        Tiling { side, stride, upscale: self.upscale(), channels: CHANNEL_ALIGNMENT }
    }

    /// The convolutions' arithmetic, and the most activations held at once, for each pixel of the picture.
    pub fn cost_per_pixel(&self) -> (f64, f64) {
        let cost = |level: usize| {
            let width = self.base_dim * self.dim_mult[level];
            let coarser = self.dim_mult.get(level + 1).map_or(0, |multiple| self.base_dim * multiple);
            let weights = coarser * coarser / 2 + coarser / 2 * width + (2 * self.num_res_blocks + 1) * width * width;
            let pixels = 0.25f64.powi(level as i32);
            ((18 * weights) as f64 * pixels, (3 * coarser / 2).max(3 * width) as f64 * pixels)
        };
        (0..self.dim_mult.len()).map(cost).fold((0.0, 0.0), |(flops, held), level| (flops + level.0, level.1.max(held)))
    }
}

impl Config for VaeConfig {
    fn check(&self) -> std::result::Result<(), String> {
        let levels = self.dim_mult.len();
        require(self.class == "AutoencoderKLQwenImage", "the class must be AutoencoderKLQwenImage")?;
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

pub(super) struct Vae<T> {
    /// The matrix with `latents_std` on its diagonal.
    spread: Vec<f32>,
    mean: Vec<f32>,
    pub decoder: Decoder<T>,
}

impl<T> Vae<T> {
    pub fn new(config: &VaeConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let (latent, levels, decoder) = (config.z_dim, &config.dim_mult, weights.at("decoder"));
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

        let mut spread = vec![0.0; latent * latent];
        spread.iter_mut().step_by(latent + 1).zip(&config.latents_std).for_each(|(entry, std)| *entry = *std);
        Ok(Self { spread, mean: config.latents_mean.clone(), decoder: Decoder(layers) })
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
        let weight = backend.upload(&self.spread, self.mean.len(), Precision::Model)?;
        let bias = backend.upload(&self.mean, 1, Precision::Model)?;
        let map = backend.unpatchify(latents, patches, 1.0, 0.0)?;
        Ok(map.with(backend.linear(&map.values, &Linear { weight, bias: Some(bias) })?))
    }
}

fn resnet<T>(weights: &Weights<'_, '_, T>, outputs: usize, inputs: usize) -> Result<Layer<T>> {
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

fn attention<T>(weights: &Weights<'_, '_, T>, width: usize) -> Result<Layer<T>> {
    let linear = |name, outputs| {
        conv(&weights.at(name), outputs, width, 1).map(|conv| Linear { weight: conv.weight, bias: Some(conv.bias) })
    };
    Ok(Layer::Attention {
        norm: MapNorm::Pixel { weight: weights.stack([weights.part("norm.gamma", &[width, 1, 1])?]), silu: false },
        qkv: linear("to_qkv", 3 * width)?,
        out: linear("proj", width)?,
    })
}

fn norm_and_silu<T>(weights: &Weights<'_, '_, T>, channels: usize) -> Result<MapNorm<T>> {
    Ok(MapNorm::Pixel { weight: weights.stack([weights.part("gamma", &[channels, 1, 1, 1])?]), silu: true })
}
