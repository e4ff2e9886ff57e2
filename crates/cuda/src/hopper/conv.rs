//! Launching `kernels/hopper/conv.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Result, Tensor};

use super::{BYTE, Hopper, grid, map_of, tensor_map};
use crate::Cuda;
use crate::kernels::Argument;
use crate::ops::{Convolution, Sweep};
use crate::tensor::View;

/// A tile's width in pixels, its usual and its low height, and its outputs.
const WIDTH: usize = 16;
const HEIGHT: usize = 16;
const LOW_HEIGHT: usize = 8;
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
        let tiles = |rows| height.div_ceil(rows) * width.div_ceil(WIDTH) * op.out.cols().div_ceil(OUTPUTS);
        let fits_one_wave = tiles(LOW_HEIGHT) <= self.multiprocessors;
        let (kernel, rows) = if fits_one_wave { ("hopper_conv_low", LOW_HEIGHT) } else { ("hopper_conv", HEIGHT) };
        let operands = ConvOperands {
            x: map_of(&op.x, BYTE, &[(width, WIDTH), (op.x.rows() / width, rows + 2)])?,
            w: tensor_map(&op.weight, OUTPUTS)?,
            out: op.out.view()?,
            bias,
            residual,
            sweep,
            side: side as i32,
            pixel_bytes: 2 * op.x.cols() as i32,
        };
        // SAFETY: a `Convolution`'s shapes fit.
        unsafe { cuda.launch_untimed(kernel, grid(tiles(rows).min(self.multiprocessors), GROUPS), &[&operands]) }
    }
}
