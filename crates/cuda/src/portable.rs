//! Launching `kernels/attention.cu` and `kernels/conv.cu`, which use the tensor cores of any GPU from Ampere on.

use omni_backend::{Attention, Result, Tensor};

use crate::kernels::{Argument, Grid};
use crate::ops::{Convolution, Sweep};
use crate::tensor::{Starts, View};
use crate::{Cuda, GpuTensor};

/// The most shared memory that a block can have on Ada and on every GeForce. Other GPUs hold the kernels to it too.
pub(crate) const SHARED_BYTES: usize = 99 << 10;
const THREADS: usize = 128;

/// The queries of a thread block, the keys of a key block, and a query's values in registers, as in `attention.cu`.
const QUERIES: usize = 128;
const KEYS: usize = 32;
const HELD_VALUES: usize = 64;

/// A tile's side in pixels, its output channels, and the input channels of a slice, as in `conv.cu`.
const TILE_SIDE: usize = 16;
const OUTPUTS: usize = 64;
const SLICE: usize = 32;

/// Two stages, each with a block of K and one of V, and then the parked values of the queries, in bf16.
const fn attention_shared_bytes(head_size: usize) -> usize {
    (2 * (2 * KEYS * head_size) + QUERIES * head_size.saturating_sub(HELD_VALUES)) * 2
}

/// Two stages, each with a patch and a column of the filter, in bf16.
const fn conv_shared_bytes(side: usize) -> usize {
    2 * ((TILE_SIDE + side - 1).pow(2) + side * OUTPUTS) * SLICE * 2
}

const _: () = assert!(attention_shared_bytes(128) <= SHARED_BYTES && conv_shared_bytes(3) <= SHARED_BYTES);

/// For checked operands with heads of 32, 64 or 128.
pub(crate) fn attend(
    cuda: &Cuda,
    op: &Attention<'_, GpuTensor>,
    out: &GpuTensor,
    log_sum_exp: Option<&GpuTensor>,
) -> Result<()> {
    launch_attention(cuda, "attention", op, out, log_sum_exp)
}

/// For checked operands with heads of 32 or 64.
pub(crate) fn attend_with_bias(
    cuda: &Cuda,
    op: &Attention<'_, GpuTensor>,
    out: &GpuTensor,
    bias: &GpuTensor,
) -> Result<()> {
    launch_attention(cuda, "biased_attention", op, out, Some(bias))
}

/// The two kinds of kernel differ in one argument, which has a row for each head: the log-sum-exp, or the bias.
fn launch_attention(
    cuda: &Cuda,
    kind: &str,
    op: &Attention<'_, GpuTensor>,
    out: &GpuTensor,
    by_head: Option<&GpuTensor>,
) -> Result<()> {
    let longest = op.queries.sequences().map(|queries| queries.len()).max().unwrap_or(0);
    let blocks = [longest.div_ceil(QUERIES), out.cols() / op.head_size, op.queries.sequences().len()];
    let grid = Grid { blocks, shared_bytes: attention_shared_bytes(op.head_size), ..Grid::new(0, THREADS).early() };
    let arguments: [&dyn Argument; 8] = [
        &out.view()?,
        &by_head.map_or(View::default(), GpuTensor::unaligned_view),
        &op.q.view()?,
        &op.k.view()?,
        &op.v.view()?,
        &Starts::new(op.queries, op.q.rows()),
        &Starts::new(op.keys, op.k.rows()),
        &i32::from(op.causal),
    ];
    // SAFETY: the caller checked every shape.
    unsafe { cuda.launch_untimed(&format!("portable_{kind}_{}", op.head_size), grid, &arguments) }
}

/// Mirrors `Operands` in `conv.cu`.
#[repr(C)]
struct ConvOperands {
    out: View,
    x: View,
    w: View,
    bias: View,
    residual: View,
    sweep: Sweep,
}

impl Argument for ConvOperands {}

pub(crate) fn convolve(cuda: &Cuda, op: &Convolution) -> Result<()> {
    let &Convolution { side, bias, residual, sweep, .. } = op;
    let [across, down] = [sweep.width, sweep.height].map(|pixels| (pixels as usize).div_ceil(TILE_SIDE));
    let blocks = [op.out.cols().div_ceil(OUTPUTS), across, down];
    let grid = Grid { blocks, shared_bytes: conv_shared_bytes(side), ..Grid::new(0, THREADS) };
    let operands = ConvOperands { out: op.out.view()?, x: op.x.view()?, w: op.weight.view()?, bias, residual, sweep };
    // SAFETY: a `Convolution`'s shapes fit.
    unsafe { cuda.launch_untimed(&format!("portable_conv_{side}"), grid, &[&operands]) }
}
