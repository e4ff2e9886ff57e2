//! The layers that VAE decoders are made of. They run on a [`Strip`], so any decoder can be shared among ranks.

use omni_backend::{Backend, Branch, Conv, FeatureMap, GroupNorm, Linear, Packing, Part, Tensor};
use omni_parallel::Strip;

use crate::Result;
use crate::checkpoint::Weights;

/// Tensor cores want a multiple of this many channels, so the last convolution computes a few that are ignored.
pub(crate) const CHANNEL_ALIGNMENT: usize = 8;

pub(crate) struct Decoder<T>(pub Vec<Layer<T>>);

pub(crate) enum Layer<T> {
    Conv(Conv<T>),
    Norm(MapNorm<T>),
    Resnet { norm1: MapNorm<T>, conv1: Conv<T>, norm2: MapNorm<T>, conv2: Conv<T>, shortcut: Option<Conv<T>> },
    Attention { norm: MapNorm<T>, qkv: Linear<T>, out: Linear<T> },
    Upsample,
}

/// A feature map's normalisation, and the SiLU that may follow it.
pub(crate) enum MapNorm<T> {
    Group(GroupNorm<T>),
    /// Over each pixel's channels.
    Pixel {
        weight: T,
        silu: bool,
    },
}

impl<T: Tensor> Decoder<T> {
    pub fn forward<B: Backend<Tensor = T>>(
        &self,
        strip: &Strip<'_, B>,
        latents: FeatureMap<T>,
    ) -> Result<FeatureMap<T>> {
        self.0.iter().try_fold(latents, |x, layer| layer.forward(strip, x))
    }
}

impl<T: Tensor> Layer<T> {
    fn forward<B: Backend<Tensor = T>>(&self, strip: &Strip<'_, B>, x: FeatureMap<T>) -> Result<FeatureMap<T>> {
        Ok(match self {
            Self::Conv(conv) => strip.conv(&x, conv, None)?,
            Self::Norm(norm) => norm.forward(strip, &x)?,
            Self::Upsample => strip.upsample(&x)?,
            Self::Resnet { norm1, conv1, norm2, conv2, shortcut } => {
                // Each map is freed as soon as it is spent: these are the largest tensors of a request.
                let mut hidden = strip.conv(&norm1.forward(strip, &x)?, conv1, None)?;
                hidden = norm2.forward(strip, &hidden)?;
                let skip = match shortcut {
                    Some(shortcut) => strip.conv(&{ x }, shortcut, None)?,
                    None => x,
                };
                strip.conv(&hidden, conv2, Some(&skip.values))?
            }
            Self::Attention { norm, qkv, out } => {
                let backend = strip.backend();
                let qkv = x.with(backend.linear(&norm.forward(strip, &x)?.values, qkv)?);
                let output = backend.linear(&strip.attention(&qkv)?, out)?;
                x.with(backend.add(&x.values, &Branch::plain(output), &Packing::new([x.values.rows()]))?)
            }
        })
    }
}

impl<T: Tensor> MapNorm<T> {
    fn forward<B: Backend<Tensor = T>>(&self, strip: &Strip<'_, B>, x: &FeatureMap<T>) -> Result<FeatureMap<T>> {
        Ok(match self {
            Self::Group(norm) => strip.group_norm(x, norm)?,
            Self::Pixel { weight, silu } => {
                x.with(strip.backend().pixel_norm(&x.values, &weight.reshape(x.values.cols()), *silu)?)
            }
        })
    }
}

/// A 2-D convolution.
pub(crate) fn conv<T>(weights: &Weights<'_, '_, T>, outputs: usize, inputs: usize, side: usize) -> Result<Conv<T>> {
    let kernel = weights.part("weight", &[outputs, inputs, side, side])?.channels_last(side * side);
    with_bias(weights, kernel, outputs, side)
}

/// A causal 3-D convolution as it acts on a single frame, which meets only the kernel's last slice in time.
pub(crate) fn causal_conv<T>(
    weights: &Weights<'_, '_, T>,
    outputs: usize,
    inputs: usize,
    side: usize,
) -> Result<Conv<T>> {
    let taps = side * side * side;
    let kernel = weights.part("weight", &[outputs, inputs, side, side, side])?.channels_last(taps);
    with_bias(weights, kernel.slice_taps(taps - side * side..taps), outputs, side)
}

fn with_bias<'a, T>(weights: &Weights<'a, '_, T>, kernel: Part<'a>, outputs: usize, side: usize) -> Result<Conv<T>> {
    let bias = weights.part("bias", &[outputs])?.column();
    let filler = if outputs == 3 { CHANNEL_ALIGNMENT - outputs } else { 0 };
    let [weight, bias] = [kernel, bias].map(|part| weights.stack([part, part.repeated(filler)]));
    Ok(Conv { weight, bias, side })
}
