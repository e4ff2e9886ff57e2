//! The layers that VAEs are made of. They run on a [`Strip`], so any encoder or decoder can be shared among ranks.

use omni_backend::{Backend, Conv, FeatureMap, GroupNorm, PIXEL_CHANNELS, Packing, Residual, StoredRows, Tensor};
use omni_parallel::Strip;

use crate::Result;
use crate::layers::{Context, Projection};
use crate::weights::Weights;

pub(super) enum Layer<B: Backend> {
    Conv(Conv<B::Tensor>),
    Norm(MapNorm<B::Tensor>),
    Resnet {
        norm1: MapNorm<B::Tensor>,
        conv1: Conv<B::Tensor>,
        norm2: MapNorm<B::Tensor>,
        conv2: Conv<B::Tensor>,
        shortcut: Option<Conv<B::Tensor>>,
    },
    Attention {
        norm: MapNorm<B::Tensor>,
        qkv: Projection<B>,
        out: Projection<B>,
    },
    /// Nearest-neighbour doubling, and then a convolution.
    Upsample(Conv<B::Tensor>),
    /// A convolution with stride 2.
    Downsample(Conv<B::Tensor>),
}

/// A feature map's normalisation, and the SiLU that may follow it.
pub(super) enum MapNorm<T> {
    Group(GroupNorm<T>),
    /// Over each pixel's channels.
    Pixel {
        weight: T,
        silu: bool,
    },
}

impl<B: Backend> Layer<B> {
    pub fn forward(&self, strip: &Strip<'_, B>, x: FeatureMap<B::Tensor>) -> Result<FeatureMap<B::Tensor>> {
        Ok(match self {
            Self::Conv(conv) => strip.conv(&x, conv, None)?,
            Self::Norm(norm) => norm.forward(strip, &x)?,
            Self::Upsample(conv) => strip.upsample(x, conv)?,
            Self::Downsample(conv) => strip.downsample(x, conv)?,
            Self::Resnet { norm1, conv1, norm2, conv2, shortcut } => {
                // Each map is freed as soon as it has been read: these are the largest tensors of a request.
                let mut hidden = strip.conv(&norm1.forward(strip, &x)?, conv1, None)?;
                hidden = norm2.forward(strip, &hidden)?;
                let skip = match shortcut {
                    Some(shortcut) => strip.conv(&{ x }, shortcut, None)?,
                    None => x,
                };
                strip.conv(&hidden, conv2, Some(&skip.values))?
            }
            Self::Attention { norm, qkv, out } => {
                let pixels = x.values.rows();
                let cx = Context::single(strip.rank()?, pixels);
                let qkv = x.with(qkv.forward(&cx, &norm.forward(strip, &x)?.values)?);
                let output = Residual::plain(out.forward(&cx, &strip.attention(&qkv)?)?.into());
                x.with(cx.backend().add(&x.values, &output, &Packing::new([pixels]))?)
            }
        })
    }
}

impl<T: Tensor> MapNorm<T> {
    fn forward<B: Backend<Tensor = T>>(&self, strip: &Strip<'_, B>, x: &FeatureMap<T>) -> Result<FeatureMap<T>> {
        Ok(match self {
            Self::Group(norm) => strip.group_norm(x, norm)?,
            Self::Pixel { weight, silu } => {
                x.with(strip.rank()?.backend.pixel_norm(&x.values, &weight.reshape(x.values.cols()), *silu)?)
            }
        })
    }
}

/// A 2-D convolution.
pub(super) fn conv<B: Backend>(
    weights: &Weights<'_, B>,
    outputs: usize,
    inputs: usize,
    side: usize,
) -> Result<Conv<B::Tensor>> {
    with_bias(weights, kernel(weights, &[outputs, inputs, side, side])?, outputs, side)
}

/// A causal 3-D convolution as it acts on a single frame.
pub(super) fn causal_conv<B: Backend>(
    weights: &Weights<'_, B>,
    outputs: usize,
    inputs: usize,
    side: usize,
) -> Result<Conv<B::Tensor>> {
    with_bias(weights, kernel(weights, &[outputs, inputs, side, side, side])?, outputs, side)
}

/// An encoder's first convolution, 2-D or causal, with zero weights for the channels that follow RGB on a device.
pub(super) fn picture_conv<B: Backend>(weights: &Weights<'_, B>, shape: &[usize]) -> Result<Conv<B::Tensor>> {
    with_bias(weights, kernel(weights, shape)?.pad_channels(PIXEL_CHANNELS), shape[0], shape[2])
}

/// A kernel that torch stores in `shape`, with its channels last. A single frame meets only a 3-D one's last slice in time.
fn kernel<'a, B: Backend>(weights: &Weights<'a, B>, shape: &[usize]) -> Result<StoredRows<'a>> {
    let taps: usize = shape[2..].iter().product();
    Ok(weights.stored("weight", shape)?.channels_last(taps).slice_taps(taps - shape[2].pow(2)..taps))
}

fn with_bias<'a, B: Backend>(
    weights: &Weights<'a, B>,
    kernel: StoredRows<'a>,
    outputs: usize,
    side: usize,
) -> Result<Conv<B::Tensor>> {
    let bias = weights.stored("bias", &[outputs])?.column();
    // A decoder's last convolution also fills the channels that follow RGB on a device, which nothing reads.
    let filler = if outputs == 3 { PIXEL_CHANNELS - outputs } else { 0 };
    let [weight, bias] = [kernel, bias].map(|part| weights.stack([part, part.repeated(filler)]));
    Ok(Conv { weight, bias, side })
}
