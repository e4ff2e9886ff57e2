//! Launching `kernels/hopper/conv.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Conv, FeatureMap, Result, Tensor};

use super::{Hopper, grid, map_of, tensor_map};
use crate::kernels::Argument;
use crate::tensor::View;
use crate::{Cuda, GpuTensor};

/// A tile's side in pixels, and its outputs.
const SIDE: usize = 16;
const OUTPUTS: usize = 128;
const GROUPS: usize = 2;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct ConvOperands {
    x: CUtensorMap,
    w: CUtensorMap,
    out: View,
    bias: View,
    residual: View,
    height: i32,
    width: i32,
    side: i32,
    pixel_bytes: i32,
}

impl Argument for ConvOperands {}

impl Hopper {
    /// For checked operands, with a side of 1 or 3 and an image that is not empty.
    pub fn convolve(
        &self,
        cuda: &Cuda,
        out: &GpuTensor,
        x: &FeatureMap<GpuTensor>,
        conv: &Conv<GpuTensor>,
        [bias, residual]: [View; 2],
    ) -> Result<()> {
        let (&FeatureMap { height, width, .. }, pixel_bytes) = (x, 2 * x.values.cols());
        let operands = ConvOperands {
            x: map_of(&x.values, &[(width, SIDE), (height, SIDE + 2)])?,
            w: tensor_map(&conv.weight, OUTPUTS)?,
            out: out.view()?,
            bias,
            residual,
            height: height as i32,
            width: width as i32,
            side: conv.side as i32,
            pixel_bytes: pixel_bytes as i32,
        };
        let tiles = height.div_ceil(SIDE) * width.div_ceil(SIDE) * out.cols().div_ceil(OUTPUTS);
        // SAFETY: the caller checked every shape.
        unsafe { cuda.kernels()?.launch("hopper_conv", grid(tiles.min(self.multiprocessors), GROUPS), &[&operands]) }
    }
}
