//! Loading cuBLASLt's kernels before a request needs them.
//!
//! cuBLASLt picks a kernel by the number of rows, and takes about 5 ms to load one. A new size or prompt length needs
//! several, which is a fifth of a small image's time. So before a server loads its weights, each kind of layer is run on
//! uninitialised memory with many numbers of rows. A small product with any other number then keeps to those kernels.

use std::rc::Rc;

use omni_backend::{Activation, LinearShape, Operation, Precision, Result, Tensor};

use crate::blas::Gemm;
use crate::memory::Allocation;
use crate::ops::WideHeadTile;
use crate::routes::{AttentionRoute, LinearRoute};
use crate::tensor::value_bytes;
use crate::{Cuda, GpuTensor};

/// Beyond this many rows, an image takes so long that loading a kernel does not show.
const MOST_ROWS: usize = 1 << 14;
/// The most values in a made-up input or output.
const MOST_VALUES: usize = 100 << 20;

pub(crate) fn rehearse(cuda: &Cuda, operations: &[Operation]) -> Result<()> {
    operations.iter().try_for_each(|operation| match operation {
        // INT8's GEMM is our own, and was loaded with the other kernels.
        Operation::Linear { shape, beside_exchange, is_minor } if shape.precision != Precision::Int8 => {
            cuda.gpu.set_exchanging(*beside_exchange);
            let outcome = linear(cuda, shape, *is_minor);
            cuda.gpu.set_exchanging(false);
            outcome
        }
        Operation::Attention(shape) if cuda.gpu.routes.attention(shape, 1..=1)? == AttentionRoute::Gemms => {
            wide_head(cuda, shape.head_size)
        }
        _ => Ok(()),
    })
}

fn linear(cuda: &Cuda, shape: &LinearShape, is_minor: bool) -> Result<()> {
    let &LinearShape { inputs, outputs, precision, bias, epilogue } = shape;
    let most_rows = MOST_ROWS.min(MOST_VALUES / inputs.max(outputs));
    let (w, biases) = (scratch(cuda, outputs, inputs, precision)?, scratch(cuda, outputs, 1, Precision::Model)?);
    let (x, out) = (scratch(cuda, most_rows, inputs, precision)?, scratch(cuda, most_rows, outputs, Precision::Model)?);
    // In FP8, the bias and the activation wait for the scales.
    let in_bf16 = precision == Precision::Model;
    let (bias, gelu) = ((in_bf16 && bias).then_some(&biases), in_bf16 && epilogue.activation == Activation::Gelu);
    // Z-Image's sequences are multiples of 32, so for its small images the plans are ready too.
    let steps = [(8..64, 8), (64..2592, 32), (2592..4608, 64), (4608..MOST_ROWS, 512)];
    let lengths = steps.into_iter().flat_map(|(rows, step)| rows.step_by(step)).filter(|&rows| rows <= most_rows);
    let (routes, has_company) = (&cuda.gpu.routes, is_minor || cuda.gpu.is_exchanging());
    let is_short = |rows| matches!(routes.linear(shape, rows, has_company), Ok(LinearRoute::Short));
    lengths.filter(|&rows| !is_short(rows)).try_for_each(|rows| {
        let (x, out) = (&x.slice_rows(0..rows), &out.slice_rows(0..rows));
        // Minor work may have one kernel beside a small image, and another beside a large one.
        [1, MOST_ROWS].into_iter().try_for_each(|major_rows| {
            let route = routes.layer_product(shape, rows, is_minor.then_some(major_rows));
            cuda.blas()?.rehearse(&Gemm { out, x, w: &w, transpose_w: true, bias, gelu, route }, cuda.workspace()?)
        })
    })
}

/// Attention with one head of `size`, for square images. Every other one has a length that is no multiple of 8, and so
/// needs kernels of another kind.
fn wide_head(cuda: &Cuda, size: usize) -> Result<()> {
    let lengths = (4..=MOST_ROWS.isqrt()).step_by(2).map(|side| side * side).filter(|&keys| keys <= MOST_VALUES / size);
    let Some(most_keys) = lengths.clone().max() else { return Ok(()) };
    let qkv = scratch(cuda, most_keys, 3 * size, Precision::Model)?;
    let out = scratch(cuda, most_keys, size, Precision::Model)?;
    let tiles = |keys| WideHeadTile::queries(0..keys, keys).map(move |queries| (queries, keys));
    let most_scores =
        lengths.clone().flat_map(tiles).map(|(queries, keys)| queries.len() * keys.next_multiple_of(8)).max();
    let room = |precision| scratch(cuda, most_scores.unwrap_or(0), 1, precision);
    let (scores, weights) = (room(Precision::Full)?, room(Precision::Model)?);
    lengths.flat_map(tiles).try_for_each(|(queries, keys)| {
        let operand = |index: usize| qkv.slice_cols(index * size..(index + 1) * size);
        let padded = keys.next_multiple_of(8);
        let [scores, weights] =
            [&scores, &weights].map(|room| room.slice_rows(0..queries.len() * padded).reshape(padded));
        let (k, v) = (operand(1).slice_rows(0..keys), operand(2).slice_rows(0..keys));
        let (q, out) = (operand(0).slice_rows(queries.clone()), out.slice_rows(queries));
        let tile = WideHeadTile { q, k, v, scores, weights, out, route: cuda.gpu.routes.wide_head_product() };
        tile.score(|gemm| cuda.blas()?.rehearse(gemm, cuda.workspace()?))?;
        tile.mix(|gemm| cuda.blas()?.rehearse(gemm, cuda.workspace()?))
    })
}

/// A matrix outside the arena, which never gives memory back.
fn scratch(cuda: &Cuda, rows: usize, cols: usize, precision: Precision) -> Result<GpuTensor> {
    let allocation = Allocation::separate(&cuda.gpu, rows * cols * value_bytes(precision))?;
    Ok(GpuTensor::new(Rc::new(allocation), 0, [rows, cols], precision))
}
