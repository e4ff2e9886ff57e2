//! Attention, by whichever of three routes suits the shape.
//!
//! | Shape | Route |
//! |---|---|
//! | prompts: short, causal or with grouped keys | `kernels/attention.cu`, which needs no plan |
//! | images: long, with heads of 128 | cuDNN's fused attention, a call for each sequence |
//! | a VAE's one wide head, where cuDNN is slow | two GEMMs with `kernels/softmax.cu` between them |

use omni_backend::{Attention, Error, Precision, Result, Tensor};

use super::linear::multiply;
use crate::blas::Product;
use crate::cudnn::Graph;
use crate::kernels::{Argument, Grid};
use crate::tensor::Starts;
use crate::{Cuda, GpuTensor};

/// Up to this length, a plan of cuDNN's costs more than it saves. Every prompt is this short.
const SHORT: usize = 512;
/// The scores that are held at once for a wide head.
const SCORES: usize = 64 << 20;

pub(super) fn attend(cuda: &Cuda, op: &Attention<'_, GpuTensor>) -> Result<GpuTensor> {
    let (rows, width, size) = (op.q.rows(), op.q.cols(), op.head_size);
    let out = cuda.empty(rows, width, Precision::Model)?;
    let views = [out.view()?, op.q.bf16(rows, width)?, op.k.bf16(rows, op.k.cols())?, op.v.bf16(rows, op.k.cols())?];
    let starts = Starts::new(op.packing, rows);
    assert!(op.k.cols().is_multiple_of(size) && width.is_multiple_of(op.k.cols()), "the heads do not divide");

    let longest = op.packing.sequences().map(|rows| rows.len()).max().unwrap_or(0);
    let plain = !op.causal && op.k.cols() == width;
    let flops = op.packing.sequences().map(|rows| 4 * rows.len().pow(2) * width).sum();
    let timed = |enqueue: &dyn Fn() -> Result<()>| {
        cuda.timed(format_args!("attention {rows} x {} heads of {size}", width / size), flops, enqueue)
    };
    match size {
        128 if plain && longest > SHORT => timed(&|| with_cudnn(cuda, op, &out))?,
        32 | 64 | 128 => {
            let blocks = [longest.div_ceil(64), width / size, op.packing.sequences().len()];
            let (kernels, grid) = (cuda.kernels()?, Grid { blocks, ..Grid::new(0, 128) });
            let arguments: [&dyn Argument; 6] =
                [&views[0], &views[1], &views[2], &views[3], &starts, &i32::from(op.causal)];
            // SAFETY: every shape was checked above.
            timed(&|| unsafe { kernels.launch(&format!("attention_{size}"), grid, &arguments) })?;
        }
        _ if plain && width == size => with_gemms(cuda, op, &out)?,
        _ => {
            let problem =
                format!("the model has heads of {size}, and the GPU takes 32, 64 or 128: pass `--device cpu`");
            return Err(Error::Unsupported(problem));
        }
    }
    Ok(out)
}

fn with_cudnn(cuda: &Cuda, op: &Attention<'_, GpuTensor>, out: &GpuTensor) -> Result<()> {
    let (head_size, scale) = (op.head_size, (op.head_size as f32).sqrt().recip());
    let (operands, heads) = ([&op.q, &op.k, &op.v, out], out.cols() / head_size);
    for rows in op.packing.sequences().filter(|rows| !rows.is_empty()) {
        let graph = Graph::Attention { length: rows.len(), heads, head_size, strides: operands.map(|x| x.stride) };
        let [q, k, v, out] = operands.map(|x| x.slice_rows(rows.clone()).address);
        // SAFETY: the graph was made from these operands, and cuDNN reads the scale before the call returns.
        unsafe { cuda.run_cudnn(graph, &[q, k, v, out, &raw const scale as u64]) }?;
    }
    Ok(())
}

fn with_gemms(cuda: &Cuda, op: &Attention<'_, GpuTensor>, out: &GpuTensor) -> Result<()> {
    let scale = (op.head_size as f32).sqrt().recip();
    for rows in op.packing.sequences().filter(|rows| !rows.is_empty()) {
        let (k, v, keys) = (op.k.slice_rows(rows.clone()), op.v.slice_rows(rows.clone()), rows.len());
        let block = (SCORES / keys).next_multiple_of(256).max(256);
        for queries in rows.clone().step_by(block).map(|first| first..rows.end.min(first + block)) {
            let padded = |precision| cuda.empty(queries.len(), keys.next_multiple_of(8), precision);
            let (scores, weights) = (padded(Precision::Full)?, padded(Precision::Model)?);
            let (q, out) = (op.q.slice_rows(queries.clone()), out.slice_rows(queries.clone()));
            multiply(cuda, &Product { out: &scores.slice_cols(0..keys), x: &q, w: &k, transpose_w: true, bias: None })?;
            let arguments: [&dyn Argument; 4] = [&weights.view()?, &scores.view()?, &(keys as i32), &scale];
            // SAFETY: the two have one shape, with at least `keys` columns.
            unsafe { cuda.launch("softmax", Grid::new(queries.len(), 512), &arguments) }?;
            multiply(
                cuda,
                &Product { out: &out, x: &weights.slice_cols(0..keys), w: &v, transpose_w: false, bias: None },
            )?;
        }
    }
    Ok(())
}
