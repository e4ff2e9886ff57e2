//! Launching `kernels/hopper/conv.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Result, Tensor};

use super::{BYTE, Hopper, grid, map_of, tensor_map};
use crate::Cuda;
use crate::kernels::Argument;
use crate::ops::{Convolution, Sweep};
use crate::tensor::View;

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
    sweep: Sweep,
    side: i32,
    pixel_bytes: i32,
}

impl Argument for ConvOperands {}

impl Hopper {
    /// For an image that is not empty.
    pub fn convolve(&self, cuda: &Cuda, op: &Convolution) -> Result<()> {
        let &Convolution { side, bias, residual, sweep, .. } = op;
        let (height, width) = (sweep.height as usize, sweep.width as usize);
        let operands = ConvOperands {
            x: map_of(&op.x, BYTE, &[(width, SIDE), (op.x.rows() / width, SIDE + 2)])?,
            w: tensor_map(&op.weight, OUTPUTS)?,
            out: op.out.view()?,
            bias,
            residual,
            sweep,
            side: side as i32,
            pixel_bytes: 2 * op.x.cols() as i32,
        };
        let tiles = height.div_ceil(SIDE) * width.div_ceil(SIDE) * op.out.cols().div_ceil(OUTPUTS);
        // SAFETY: a `Convolution`'s shapes fit.
        unsafe { cuda.kernels()?.launch("hopper_conv", grid(tiles.min(self.multiprocessors), GROUPS), &[&operands]) }
    }
}
