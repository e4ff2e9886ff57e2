//! Attention, by the [route](crate::routes) that suits its shape.

use std::ops::Range;

use omni_backend::{
    Attention, AttentionOutput, AttentionShape, Backend, Packing, Partial, Precision, QkNormRope, Result, Tensor,
};

use super::elementwise::eight_each;
use super::wide_head;
use crate::hopper::{Results, Segments};
use crate::kernels::Argument;
use crate::routes::{AttentionRoute, check_biased_attention};
use crate::{Cuda, GpuTensor, cudnn, portable};

type Op<'a> = Attention<'a, GpuTensor>;

/// The rows of the queries and of the keys of each sequence that has queries.
fn sequences<'a>(op: &'a Op<'_>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + 'a {
    op.queries.sequences().zip(op.keys.sequences()).filter(|(queries, _)| !queries.is_empty())
}

fn timed(cuda: &Cuda, name: &str, op: &Op<'_>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
    let (rows, width, size) = (op.q.rows(), op.q.cols(), op.head_size);
    cuda.timed(format_args!("{name} {rows} x {} heads of {size}", width / size), op.flops(), enqueue)
}

/// Room for the log-sum-exp.
pub(super) fn empty_log_sum_exp(cuda: &Cuda, op: &Op<'_>) -> Result<GpuTensor> {
    cuda.empty(op.q.cols() / op.head_size, op.q.rows(), Precision::Full)
}

/// Room for the output, once the operands' shapes have been checked.
fn checked_output(cuda: &Cuda, op: &Op<'_>) -> Result<GpuTensor> {
    let out = cuda.empty(op.q.rows(), op.q.cols(), Precision::Model)?;
    check_shapes(op, &out).map(|()| out)
}

fn check_shapes(op: &Op<'_>, out: &GpuTensor) -> Result<()> {
    let (rows, width, size) = (op.queries.rows(), op.q.cols(), op.head_size);
    op.q.bf16(rows, width).and(out.bf16(rows, width))?;
    [&op.k, &op.v].into_iter().try_for_each(|x| x.bf16(op.keys.rows(), op.k.cols()).map(drop))?;
    assert!(op.k.cols().is_multiple_of(size) && width.is_multiple_of(op.k.cols()), "the heads do not divide");
    assert_eq!(op.queries.sequences().len(), op.keys.sequences().len(), "the sequences do not pair up");
    Ok(())
}

/// Returns the output, and also fills in `log_sum_exp` if it is given.
pub(super) fn attend(cuda: &Cuda, op: &Op<'_>, log_sum_exp: Option<&GpuTensor>) -> Result<GpuTensor> {
    let out = checked_output(cuda, op)?;
    attend_into(cuda, op, &out, log_sum_exp).map(|()| out)
}

/// The same with the output in `out`.
pub(super) fn attend_into(cuda: &Cuda, op: &Op<'_>, out: &GpuTensor, log_sum_exp: Option<&GpuTensor>) -> Result<()> {
    check_shapes(op, out)?;
    if !cuda.gpu.routes.routes_each_sequence() {
        return on_one_route(cuda, op, out, log_sum_exp);
    }
    for (own, seen) in sequences(op) {
        let [queries, keys] = [&own, &seen].map(|rows| Packing::new([rows.len()]));
        let (q, k, v) = (op.q.slice_rows(own.clone()), op.k.slice_rows(seen.clone()), op.v.slice_rows(seen));
        let alone = Attention { q, k, v, queries: &queries, keys: &keys, head_size: op.head_size, causal: op.causal };
        let log_sum_exp = log_sum_exp.map(|all| all.slice_cols(own.clone()));
        on_one_route(cuda, &alone, &out.slice_rows(own), log_sum_exp.as_ref())?;
    }
    Ok(())
}

/// Runs checked operands on one route.
fn on_one_route(cuda: &Cuda, op: &Op<'_>, out: &GpuTensor, log_sum_exp: Option<&GpuTensor>) -> Result<()> {
    let timed = |enqueue: &dyn Fn() -> Result<()>| timed(cuda, "attention", op, enqueue);
    match route(cuda, op, AttentionShape { partial: log_sum_exp.is_some(), ..AttentionShape::of(op) })? {
        AttentionRoute::Hopper => on_hopper(cuda, op, Results { out, in_fp8: None, log_sum_exp }),
        AttentionRoute::Cudnn => {
            timed(&|| sequences(op).try_for_each(|rows| cudnn::attend(cuda, op, rows, out, log_sum_exp)))
        }
        AttentionRoute::Portable => timed(&|| portable::attend(cuda, op, out, log_sum_exp)),
        AttentionRoute::Gemms => sequences(op).try_for_each(|(queries, keys)| {
            let qkv = [op.q.slice_rows(queries.clone()), op.k.slice_rows(keys.clone()), op.v.slice_rows(keys)];
            wide_head::attend(cuda, qkv, &out.slice_rows(queries))
        }),
        AttentionRoute::HopperQuantized => unreachable!("only 8-bit attention takes this route"),
    }
}

/// [`attend`], which rounds the rows `for_fp8` if its route can.
pub(super) fn attend_and_round(cuda: &Cuda, op: &Op<'_>, for_fp8: Range<usize>) -> Result<AttentionOutput<GpuTensor>> {
    if for_fp8.is_empty() || route(cuda, op, AttentionShape::of(op))? != AttentionRoute::Hopper {
        return Ok(attend(cuda, op, None)?.into());
    }
    with_rounding(cuda, checked_output(cuda, op)?, None, for_fp8, |results| on_hopper(cuda, op, results))
}

fn on_hopper(cuda: &Cuda, op: &Op<'_>, results: Results<'_>) -> Result<()> {
    timed(cuda, "attention", op, || cuda.hopper().attend(cuda, op, results))
}

/// Has `launch` run one of Hopper's kernels into `values`, and into FP8 for the rows `for_fp8` if the routes say so.
fn with_rounding(
    cuda: &Cuda,
    values: GpuTensor,
    log_sum_exp: Option<&GpuTensor>,
    for_fp8: Range<usize>,
    launch: impl FnOnce(Results<'_>) -> Result<()>,
) -> Result<AttentionOutput<GpuTensor>> {
    let results = Results { out: &values, in_fp8: None, log_sum_exp };
    if !cuda.gpu.routes.rounds_in_attention(for_fp8.len()) {
        return launch(results).map(|()| values.into());
    }
    assert!(for_fp8.end <= values.rows(), "the rows to round lie outside the output");
    let in_fp8 = cuda.empty(for_fp8.len(), values.cols(), Precision::Fp8)?;
    let segments = Segments::new(cuda, &in_fp8)?;
    launch(Results { in_fp8: Some((for_fp8.start, &segments)), ..results })?;
    segments.unify_scales(cuda)?;
    Ok(AttentionOutput { values, in_fp8: Some(in_fp8) })
}

pub(super) fn attend_with_bias(cuda: &Cuda, op: &Op<'_>, bias: &GpuTensor) -> Result<GpuTensor> {
    check_biased_attention(op.head_size)?;
    let (out, heads) = (checked_output(cuda, op)?, op.q.cols() / op.head_size);
    assert_eq!((bias.precision(), bias.rows(), bias.cols() % 2), (Precision::Full, heads, 1), "the bias is misshapen");
    timed(cuda, "biased attention", op, || portable::attend_with_bias(cuda, op, &out, bias))?;
    Ok(out)
}

fn route(cuda: &Cuda, op: &Op<'_>, shape: AttentionShape) -> Result<AttentionRoute> {
    let keys = || sequences(op).map(|(_, keys)| keys.len());
    cuda.gpu.routes.attention(&shape, keys().min().unwrap_or(1)..=keys().max().unwrap_or(0))
}

/// [`attend`] or [`attend_and_round`] in 8 bits. With `rope`, the operands may still carry their scales.
pub(super) fn attend_quantized(
    cuda: &Cuda,
    op: &Op<'_>,
    rope: Option<&QkNormRope<'_, GpuTensor>>,
    log_sum_exp: Option<&GpuTensor>,
    for_fp8: Range<usize>,
) -> Result<AttentionOutput<GpuTensor>> {
    route(cuda, op, AttentionShape { partial: true, quantized: true, ..AttentionShape::of(op) })?;
    let hopper = cuda.hopper();
    assert!(!op.causal && op.q.cols().is_multiple_of(128), "8-bit attention has no mask, and takes whole heads");
    assert_eq!(op.queries.sequences().len(), op.keys.sequences().len(), "the sequences do not pair up");
    let values = cuda.empty(op.queries.rows(), op.q.cols(), Precision::Model)?;
    if values.rows() == 0 {
        return Ok(values.into());
    }
    let heads = hopper.quantize_heads(cuda, op, rope, log_sum_exp.is_some())?;
    with_rounding(cuda, values, log_sum_exp, for_fp8, |results| {
        timed(cuda, "8-bit attention", op, || hopper.attend_quantized(cuda, op, &heads, results))
    })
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
    let [log_sum_exp, a_lse, b_lse] = [&both, a, b].map(|x| x.log_sum_exp.unaligned_view());
    let arguments: [&dyn Argument; 6] =
        [&both.output.view()?, &log_sum_exp, &a.output.view()?, &a_lse, &b.output.view()?, &b_lse];
    // SAFETY: the shapes were checked above.
    unsafe { cuda.launch("merge", eight_each(&both.output), &arguments) }?;
    Ok(both)
}
