//! Attention through cuDNN, without a plan for each length.
//!
//! cuDNN compiles a kernel for each plan of attention. So a plan is made for a *capacity*, which many lengths share, and
//! the tensors are declared ragged: the kernel reads the sequence's true extent from a table in GPU memory, and touches
//! nothing beyond it.

use std::ops::Range;

use cudarc::driver::sys;
use omni_backend::{Attention, Backend, Precision, Result, Tensor};

use super::Graph;
use crate::status::Status;
use crate::{Cuda, GpuTensor};

/// This one capacity holds every image up to about 1400x1400. Each larger one is twice the one before.
pub(super) const LEAST_CAPACITY: usize = 8192;

/// Attention within one sequence of `op`, which has checked operands, no mask, and some queries and keys.
pub(crate) fn attend(
    cuda: &Cuda,
    op: &Attention<'_, GpuTensor>,
    (queries, keys): (Range<usize>, Range<usize>),
    out: &GpuTensor,
    log_sum_exp: Option<&GpuTensor>,
) -> Result<()> {
    let (head_size, heads, scale) = (op.head_size, out.cols() / op.head_size, (op.head_size as f32).sqrt().recip());
    let capacity = queries.len().max(keys.len()).next_power_of_two().max(LEAST_CAPACITY);
    let matrices = [(&op.q, &queries), (&op.k, &keys), (&op.v, &keys), (out, &queries)]
        .map(|(matrix, rows)| matrix.slice_rows(rows.clone()));

    // A row of the table is one of the graph's operands: two i64, or an i32 and its padding.
    let extents = matrices.iter().map(|matrix| [0, (matrix.rows() * matrix.stride) as i64]);
    let rows: Vec<[i64; 2]> = extents.chain([queries.len(), keys.len()].map(|length| [length as i64, 0])).collect();
    let table = cuda.empty(rows.len(), 4, Precision::Full)?;
    // SAFETY: the table has 16 bytes for each row.
    unsafe { cuda.staging()?.send(table.address, rows.len(), |room| room.copy_from_slice(&rows)) }?;
    let padded = log_sum_exp.map(|_| cuda.empty(heads, capacity, Precision::Full)).transpose()?;

    let mut addresses: Vec<_> = matrices.iter().map(|matrix| matrix.address).collect();
    addresses.extend((0..rows.len()).map(|row| table.slice_rows(row..row + 1).address));
    addresses.push(&raw const scale as u64);
    addresses.extend(padded.as_ref().map(|padded| padded.address));
    let strides = matrices.map(|matrix| matrix.stride);
    let graph = Graph::Attention { capacity, heads, head_size, strides, log_sum_exp: padded.is_some() };
    // SAFETY: the graph was made from these operands, and cuDNN reads the scale before the call returns.
    unsafe { cuda.run_cudnn(graph, &addresses) }?;
    log_sum_exp.zip(padded).map_or(Ok(()), |(all, padded)| copy_columns(cuda, &all.slice_cols(queries), &padded))
}

/// Fills `to` from the first columns of `from`. Both are f32, and unlike `Backend::copy`'s operands need no alignment.
fn copy_columns(cuda: &Cuda, to: &GpuTensor, from: &GpuTensor) -> Result<()> {
    let device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: device,
        srcHost: std::ptr::null(),
        srcDevice: from.address,
        srcArray: std::ptr::null_mut(),
        srcPitch: from.stride * size_of::<f32>(),
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: device,
        dstHost: std::ptr::null_mut(),
        dstDevice: to.address,
        dstArray: std::ptr::null_mut(),
        dstPitch: to.stride * size_of::<f32>(),
        WidthInBytes: to.cols() * size_of::<f32>(),
        Height: to.rows(),
    };
    // SAFETY: `from` has as many rows as `to`, and at least as many columns.
    unsafe { sys::cuMemcpy2DAsync_v2(&copy, cuda.gpu.raw_stream()?) }.or_fail("copying the log-sum-exp")
}
