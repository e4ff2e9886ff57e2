//! Attention, by whichever of four routes suits the shape, or in 8 bits on Hopper.
//!
//! | Shape | Route |
//! |---|---|
//! | heads of 128 on Hopper, unless causal or with grouped keys | `kernels/hopper/attention.cu` |
//! | prompts: short, causal or with grouped keys | `kernels/attention.cu`, which needs no plan |
//! | images on other GPUs: long, with heads of 128 | cuDNN's fused attention, a call for each sequence |
//! | a VAE's one wide head, where cuDNN is slow | two GEMMs with `kernels/softmax.cu` between them |

use std::ops::Range;

use omni_backend::{Attention, Error, Packing, Partial, Precision, QkNormRope, Result, Tensor};

use super::elementwise::eight_each;
use super::linear::multiply;
use crate::blas::Product;
use crate::cudnn::Graph;
use crate::hopper::Hopper;
use crate::kernels::{Argument, Grid};
use crate::tensor::{Starts, View};
use crate::{Cuda, GpuTensor};

/// Up to this length, a plan of cuDNN's costs more than it saves. Every prompt is this short.
const SHORT: usize = 512;
/// The scores that are held at once for a wide head.
const SCORES: usize = 64 << 20;

type Op<'a> = Attention<'a, GpuTensor>;

/// The rows of the queries and of the keys of each sequence that has queries.
fn sequences<'a>(op: &'a Op<'_>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + 'a {
    op.queries.sequences().zip(op.keys.sequences()).filter(|(queries, _)| !queries.is_empty())
}

fn timed(cuda: &Cuda, name: &str, op: &Op<'_>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
    let (rows, width, size) = (op.q.rows(), op.q.cols(), op.head_size);
    let flops = sequences(op).map(|(queries, keys)| 4 * queries.len() * keys.len() * width).sum();
    cuda.timed(format_args!("{name} {rows} x {} heads of {size}", width / size), flops, enqueue)
}

/// Room for the log-sum-exp.
pub(super) fn blank_sums(cuda: &Cuda, op: &Op<'_>) -> Result<GpuTensor> {
    // cuDNN's plans are tied to the stride, which should therefore not change with every job that joins a batch.
    let (heads, rows) = (op.q.cols() / op.head_size, op.q.rows());
    Ok(cuda.empty(heads, rows.next_power_of_two(), Precision::Full)?.slice_cols(0..rows))
}

/// Fills in `sums`, the log-sum-exp, if it is given.
pub(super) fn attend(cuda: &Cuda, op: &Op<'_>, sums: Option<&GpuTensor>) -> Result<GpuTensor> {
    let (rows, width, size) = (op.queries.rows(), op.q.cols(), op.head_size);
    let out = cuda.empty(rows, width, Precision::Model)?;
    op.q.bf16(rows, width)?;
    [&op.k, &op.v].into_iter().try_for_each(|x| x.bf16(op.keys.rows(), op.k.cols()).map(drop))?;
    assert!(op.k.cols().is_multiple_of(size) && width.is_multiple_of(op.k.cols()), "the heads do not divide");
    assert_eq!(op.queries.sequences().len(), op.keys.sequences().len(), "the sequences do not pair up");

    let long = sequences(op).any(|(_, keys)| keys.len() > SHORT);
    let unmasked = !op.causal && op.k.cols() == width;
    let plain = unmasked && sequences(op).all(|(_, keys)| !keys.is_empty());
    let timed = |enqueue: &dyn Fn() -> Result<()>| timed(cuda, "attention", op, enqueue);
    match (size, &cuda.hopper) {
        (128, Some(hopper)) if unmasked && rows.min(op.keys.rows()) > 0 => {
            timed(&|| hopper.attend(cuda, op, &out, sums))?
        }
        (128, None) if plain && long => timed(&|| with_cudnn(cuda, op, &out, sums))?,
        (32 | 64 | 128, _) => timed(&|| with_kernel(cuda, op, &out, sums))?,
        _ if plain && width == size && sums.is_none() => {
            for tokens in cuda.rehearsals.of_wide_head(size) {
                let qkv = cuda.empty(tokens, 3 * size, Precision::Model)?;
                let packing = Packing::new([tokens]);
                cuda.blas()?
                    .rehearse(|| attend(cuda, &Attention::over(&qkv, 1, size, &packing, false), None).map(drop))?;
            }
            with_gemms(cuda, op, &out)?;
        }
        _ => {
            let problem =
                format!("the model has heads of {size}, and the GPU takes 32, 64 or 128: pass `--device cpu`");
            return Err(Error::Unsupported(problem));
        }
    }
    Ok(out)
}

/// What attends in 8 bits to heads of `size`, if anything does.
pub(super) fn quantizer(cuda: &Cuda, size: usize) -> Result<&Hopper> {
    let problem = match (&cuda.hopper, size) {
        (Some(hopper), 128) => return Ok(hopper),
        (Some(_), _) => format!("8-bit attention on a GPU needs heads of 128, and the model's are {size}"),
        (None, _) => format!("8-bit attention needs a Hopper GPU, and {} is none", cuda.gpu.name),
    };
    Err(Error::Unsupported(format!("{problem}: remove --quantize-attention")))
}

pub(super) fn attend_quantized(
    cuda: &Cuda,
    op: &Op<'_>,
    rope: Option<&QkNormRope<'_, GpuTensor>>,
) -> Result<Partial<GpuTensor>> {
    let hopper = quantizer(cuda, op.head_size)?;
    assert!(!op.causal && op.q.cols().is_multiple_of(128), "8-bit attention has no mask, and takes whole heads");
    assert_eq!(op.queries.sequences().len(), op.keys.sequences().len(), "the sequences do not pair up");
    let (output, log_sum_exp) = (cuda.empty(op.queries.rows(), op.q.cols(), Precision::Model)?, blank_sums(cuda, op)?);
    if output.rows() > 0 {
        let heads = hopper.quantize_heads(cuda, op, rope)?;
        timed(cuda, "8-bit attention", op, || hopper.attend_quantized(cuda, op, &heads, &output, &log_sum_exp))?;
    }
    Ok(Partial { output, log_sum_exp })
}

pub(super) fn merge(
    cuda: &Cuda,
    a: &Partial<GpuTensor>,
    b: &Partial<GpuTensor>,
    precision: Precision,
) -> Result<Partial<GpuTensor>> {
    let shape = |x: &Partial<GpuTensor>| [x.output.rows(), x.output.cols(), x.log_sum_exp.rows(), x.log_sum_exp.cols()];
    let [rows, width, heads, _] = shape(a);
    assert!(shape(a) == shape(b) && shape(a)[3] == rows && width.is_multiple_of(8 * heads), "the parts do not fit");
    let both =
        Partial { output: cuda.empty(rows, width, precision)?, log_sum_exp: cuda.empty(heads, rows, Precision::Full)? };
    let [sums, a_sums, b_sums] = [&both, a, b].map(|x| x.log_sum_exp.unaligned_view());
    let arguments: [&dyn Argument; 6] =
        [&both.output.view()?, &sums, &a.output.view()?, &a_sums, &b.output.view()?, &b_sums];
    // SAFETY: the shapes were checked above.
    unsafe { cuda.launch("merge", eight_each(&both.output), &arguments) }?;
    Ok(both)
}

fn with_kernel(cuda: &Cuda, op: &Op<'_>, out: &GpuTensor, sums: Option<&GpuTensor>) -> Result<()> {
    let longest = sequences(op).map(|(queries, _)| queries.len()).max().unwrap_or(0);
    let blocks = [longest.div_ceil(64), out.cols() / op.head_size, op.queries.sequences().len()];
    let arguments: [&dyn Argument; 8] = [
        &out.view()?,
        &sums.map_or(View::default(), GpuTensor::unaligned_view),
        &op.q.view()?,
        &op.k.view()?,
        &op.v.view()?,
        &Starts::new(op.queries, op.q.rows()),
        &Starts::new(op.keys, op.k.rows()),
        &i32::from(op.causal),
    ];
    let (name, grid) = (format!("attention_{}", op.head_size), Grid { blocks, ..Grid::new(0, 128) });
    // SAFETY: `attend` checked every shape.
    unsafe { cuda.kernels()?.launch(&name, grid, &arguments) }
}

fn with_cudnn(cuda: &Cuda, op: &Op<'_>, out: &GpuTensor, sums: Option<&GpuTensor>) -> Result<()> {
    let (head_size, scale) = (op.head_size, (op.head_size as f32).sqrt().recip());
    let (heads, strides) = (out.cols() / head_size, [&op.q, &op.k, &op.v, out].map(|x| x.stride));
    for (queries, keys) in sequences(op) {
        let operands = [(&op.q, &queries), (&op.k, &keys), (&op.v, &keys), (out, &queries)];
        let mut addresses = operands.map(|(x, rows)| x.slice_rows(rows.clone()).address).to_vec();
        addresses.push(&raw const scale as u64);
        addresses.extend(sums.map(|sums| sums.slice_cols(queries.clone()).address));
        let (queries, keys, sums) = (queries.len(), keys.len(), sums.map(|sums| sums.stride));
        // SAFETY: the graph was made from these operands, and cuDNN reads the scale before the call returns.
        unsafe { cuda.run_cudnn(Graph::Attention { queries, keys, heads, head_size, strides, sums }, &addresses) }?;
    }
    Ok(())
}

fn with_gemms(cuda: &Cuda, op: &Op<'_>, out: &GpuTensor) -> Result<()> {
    let scale = (op.head_size as f32).sqrt().recip();
    for (rows, keys) in sequences(op) {
        let (k, v, keys) = (op.k.slice_rows(keys.clone()), op.v.slice_rows(keys.clone()), keys.len());
        let block = (SCORES / keys).next_multiple_of(256).max(256);
        for queries in rows.clone().step_by(block).map(|first| first..rows.end.min(first + block)) {
            let padded = |precision| cuda.empty(queries.len(), keys.next_multiple_of(8), precision);
            let (scores, weights) = (padded(Precision::Full)?, padded(Precision::Model)?);
            let (q, out) = (op.q.slice_rows(queries.clone()), out.slice_rows(queries.clone()));
            multiply(
                cuda,
                &Product { out: &scores.slice_cols(0..keys), x: &q, w: &k, transpose_w: true, bias: None, gelu: false },
            )?;
            let arguments: [&dyn Argument; 4] = [&weights.view()?, &scores.view()?, &(keys as i32), &scale];
            // SAFETY: the two have one shape, with at least `keys` columns.
            unsafe { cuda.launch("softmax", Grid::new(queries.len(), 512), &arguments) }?;
            multiply(
                cuda,
                &Product {
                    out: &out,
                    x: &weights.slice_cols(0..keys),
                    w: &v,
                    transpose_w: false,
                    bias: None,
                    gelu: false,
                },
            )?;
        }
    }
    Ok(())
}
