//! Convolutions, by their [route](crate::routes).

use std::ops::Range;

use omni_backend::{Backend, Conv, FeatureMap, Precision, Result, Tensor};

use super::elementwise::eight_each;
use crate::cudnn::Graph;
use crate::routes::ConvRoute;
use crate::tensor::View;
use crate::{Cuda, GpuTensor, portable};

type Map = FeatureMap<GpuTensor>;

/// The operands of one launch of `kernels/conv.cu` or `kernels/hopper/conv.cu`. Only this module makes one, and sees that its
/// shapes fit.
pub(crate) struct Convolution {
    pub out: GpuTensor,
    pub x: GpuTensor,
    pub weight: GpuTensor,
    /// The filter's, from 1 to 3.
    pub side: usize,
    pub bias: View,
    pub residual: View,
    pub sweep: Sweep,
}

/// Mirrors `Sweep` in `kernels/sweep.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Sweep {
    pub height: i32,
    pub width: i32,
    above: i32,
    before: i32,
    pitch: i32,
}

impl Convolution {
    /// `conv` of `x` with the padding that keeps the size, and without a residual. `out` is not checked.
    fn new(out: &GpuTensor, x: &Map, conv: &Conv<GpuTensor>) -> Result<Self> {
        let (inputs, outputs, side) = (x.values.cols(), conv.weight.rows(), conv.side);
        x.values.bf16(x.height * x.width, inputs)?;
        conv.weight.bf16(outputs, side * side * inputs)?;
        assert!(
            x.values.stride == inputs && matches!(side, 1 | 3),
            "a convolution is 1x1 or 3x3 and reads a dense map"
        );
        let [height, width, padding] = [x.height, x.width, side / 2].map(|number| number as i32);
        Ok(Self {
            out: out.clone(),
            x: x.values.clone(),
            weight: conv.weight.clone(),
            side,
            bias: conv.bias.reshape(outputs).bf16(1, outputs)?,
            residual: View::default(),
            sweep: Sweep { height, width, above: padding, before: padding, pitch: width },
        })
    }

    fn run(&self, cuda: &Cuda, route: ConvRoute) -> Result<()> {
        let (&Self { ref out, side, .. }, inputs, outputs) = (self, self.x.cols(), self.weight.rows());
        let (height, width) = (self.sweep.height as usize, self.sweep.width as usize);
        let name = format_args!("conv {side}x{side} {width}x{height} x {inputs} -> {outputs}");
        cuda.timed(name, 2 * height * width * outputs * self.weight.cols(), || match route {
            ConvRoute::Hopper => cuda.hopper().convolve(cuda, self),
            ConvRoute::Portable => portable::convolve(cuda, self),
            // SAFETY: a `Convolution`'s shapes fit.
            ConvRoute::Cudnn => unsafe {
                let graph = Graph::Convolution { height, width, inputs, outputs, side };
                cuda.run_cudnn(graph, &[self.x.address, self.weight.address, out.address])?;
                cuda.launch_untimed("add_bias", eight_each(out), &[&out.view()?, &self.bias, &self.residual])
            },
        })
    }
}

/// Hopper's kernel makes only these `rows` of pixels, since a strip's halo would often add a wave of tiles. The others make all.
pub(super) fn conv(
    cuda: &Cuda,
    x: &Map,
    conv: &Conv<GpuTensor>,
    residual: Option<&GpuTensor>,
    rows: Range<usize>,
) -> Result<Map> {
    let outputs = conv.weight.rows();
    let route = cuda.gpu.routes.conv(x.values.cols(), outputs)?;
    let rows = if route == ConvRoute::Hopper { rows } else { 0..x.height };
    let (out, pixels) =
        (cuda.empty(x.height * x.width, outputs, Precision::Model)?, rows.start * x.width..rows.end * x.width);
    let residual = View::optional(residual.map(|all| all.slice_rows(pixels.clone())).as_ref(), pixels.len(), outputs)?;
    let plain = Convolution::new(&out.slice_rows(pixels), x, conv)?;
    let sweep = Sweep { height: rows.len() as i32, above: plain.sweep.above - rows.start as i32, ..plain.sweep };
    Convolution { residual, sweep, ..plain }.run(cuda, route)?;
    Ok(x.with(out))
}

/// Our own kernels never see the upsampled map. They make each of its four *phases* with a 2x2 filter of `x`, which is
/// four ninths of the arithmetic. See `fold_filters` in `kernels/resample.cu`.
pub(super) fn upsampled_conv(cuda: &Cuda, x: Map, conv: &Conv<GpuTensor>) -> Result<Map> {
    let (inputs, outputs) = (x.values.cols(), conv.weight.rows());
    let route = cuda.gpu.routes.conv(inputs, outputs)?;
    if route == ConvRoute::Cudnn {
        let upsampled = cuda.upsample(&x)?;
        drop(x);
        return cuda.conv(&upsampled, conv, None);
    }
    let (folded, whole) =
        (cuda.empty(4 * outputs, 4 * inputs, Precision::Model)?, conv.weight.bf16(outputs, 9 * inputs)?);
    // SAFETY: both shapes were just checked.
    unsafe { cuda.launch("fold_filters", eight_each(&folded), &[&folded.view()?, &whole]) }?;

    let (height, width) = (2 * x.height, 2 * x.width);
    let values = cuda.empty(height * width, outputs, Precision::Model)?;
    let pairs = values.reshape(2 * outputs);
    for (phase, [down, across]) in [[0, 0], [0, 1], [1, 0], [1, 1]].into_iter().enumerate() {
        let out = pairs.slice_rows(down * x.width..pairs.rows()).slice_cols(across * outputs..(across + 1) * outputs);
        let plain = Convolution::new(&out, &x, conv)?;
        let sweep = Sweep { above: 1 - down as i32, before: 1 - across as i32, pitch: width as i32, ..plain.sweep };
        let weight = folded.slice_rows(phase * outputs..(phase + 1) * outputs);
        Convolution { weight, side: 2, sweep, ..plain }.run(cuda, route)?;
    }
    Ok(FeatureMap { values, height, width })
}
