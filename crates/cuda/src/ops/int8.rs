//! Launching INT8's kernels: `kernels/quantize_int8.cu` and `kernels/int8_gemm.cu`.

use omni_backend::{Activation, Backend, Linear, Precision, Result, Tensor};

use crate::kernels::{Argument, Grid};
use crate::tensor::{CodesView, View};
use crate::{Cuda, GpuTensor};

/// The bytes of a row in one stage of shared memory.
const STEP: usize = 64;
/// The most tiles down a band.
const BAND: usize = 16;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct Int8Operands {
    out: View,
    x: CodesView,
    w: CodesView,
    bias: u64,
    inputs: i32,
    activation: i32,
}

impl Argument for Int8Operands {}

/// Mirrors `Tile` in the kernel.
struct Tile {
    kernel: &'static str,
    x_rows: usize,
    w_rows: usize,
    threads: usize,
    stages: usize,
}

const LARGE: Tile = Tile { kernel: "portable_int8_large", x_rows: 128, w_rows: 256, threads: 256, stages: 4 };
const SMALL: Tile = Tile { kernel: "portable_int8_small", x_rows: 64, w_rows: 64, threads: 128, stages: 8 };

impl Tile {
    /// Large tiles, unless they would leave two thirds of the GPU idle.
    fn choose(rows: usize, outputs: usize, multiprocessors: usize) -> Self {
        let large = rows.div_ceil(LARGE.x_rows) * outputs.div_ceil(LARGE.w_rows);
        if 3 * large > multiprocessors { LARGE } else { SMALL }
    }

    fn grid(&self, rows: usize, outputs: usize) -> Grid {
        let down = rows.div_ceil(self.x_rows);
        let bands = down.div_ceil(BAND).max(1);
        Grid {
            blocks: [down.div_ceil(bands), outputs.div_ceil(self.w_rows), bands],
            shared_bytes: self.stages * (self.x_rows + self.w_rows) * STEP,
            ..Grid::new(0, self.threads).early()
        }
    }
}

/// `x`, rotated and rounded to INT8.
pub(super) fn quantize(cuda: &Cuda, x: &GpuTensor) -> Result<GpuTensor> {
    let (rows, width) = (x.rows(), x.cols());
    let out = cuda.empty(rows, width, Precision::Int8)?;
    let arguments: [&dyn Argument; 2] = [&codes(&out, width)?, &x.bf16(rows, width)?];
    cuda.timed(format_args!("quantize_int8 x {width}"), 0, || {
        // SAFETY: both shapes were checked above.
        unsafe { cuda.launch_untimed("quantize_int8", Grid::of_rows(rows, width), &arguments) }
    })?;
    Ok(out)
}

/// `activation(x Wᵀ + b)` in bf16, from `x` and W in INT8.
pub(super) fn multiply(
    cuda: &Cuda,
    x: &GpuTensor,
    layer: &Linear<GpuTensor>,
    activation: Activation,
) -> Result<GpuTensor> {
    let (rows, inputs, outputs) = (x.rows(), x.cols(), layer.weight.rows());
    let out = cuda.empty(rows, activation.width(outputs), Precision::Model)?;
    let operands = Int8Operands {
        out: out.view()?,
        x: codes(x, inputs)?,
        w: codes(&layer.weight, inputs)?,
        bias: layer.bias.as_ref().map_or(0, |bias| bias.address),
        inputs: inputs as i32,
        activation: super::linear::number_of(activation),
    };
    let tile = Tile::choose(rows, outputs, cuda.gpu.multiprocessors);
    cuda.timed(format_args!("int8 gemm {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
        // SAFETY: every shape was checked above.
        unsafe { cuda.launch_untimed(tile.kernel, tile.grid(rows, outputs), &[&operands]) }
    })?;
    Ok(out)
}

/// The view of `x`, which must be in INT8 and `width` wide.
fn codes(x: &GpuTensor, width: usize) -> Result<CodesView> {
    let aligned = width.is_multiple_of(Precision::ALIGNMENT_IN_8_BITS);
    assert!(x.precision == Precision::Int8 && aligned, "an operand is misshapen");
    Ok(x.bf16_or_codes(x.rows(), width)?.1)
}
