//! Operations on single values: `kernels/elementwise.cu` and `kernels/guide.cu`.

use omni_backend::{Precision, Result, Tensor};

use crate::kernels::Grid;
use crate::tensor::View;
use crate::{Cuda, GpuTensor};

/// A thread for every eight values of `x`.
pub(super) fn eight_each(x: &GpuTensor) -> Grid {
    Grid::covering(x.rows() * x.cols() / 8)
}

/// An f32 tensor shaped like both `x` and `y`.
fn like_both(cuda: &Cuda, x: &GpuTensor, y: &GpuTensor) -> Result<GpuTensor> {
    assert_eq!((x.rows(), x.cols()), (y.rows(), y.cols()), "the operands differ in shape");
    cuda.empty(x.rows(), x.cols(), Precision::Full)
}

pub(super) fn concat(cuda: &Cuda, parts: &[GpuTensor], precision: Precision) -> Result<GpuTensor> {
    let cols = parts[0].cols();
    assert!(parts.iter().all(|part| part.cols() == cols), "the parts differ in width");
    let filled: Vec<_> = parts.iter().filter(|part| part.rows() > 0).collect();
    if let [only] = filled[..]
        && (only.precision, only.stride) == (precision, cols)
    {
        return Ok(only.clone());
    }
    let (out, mut first) = (cuda.empty(parts.iter().map(Tensor::rows).sum(), cols, precision)?, 0);
    for part in filled {
        let place = out.slice_rows(first..first + part.rows());
        // SAFETY: the two have one shape.
        unsafe { cuda.launch("copy", eight_each(part), &[&place.view()?, &part.view()?]) }?;
        first += part.rows();
    }
    Ok(out)
}

pub(super) fn gated_silu(cuda: &Cuda, gate: &GpuTensor, up: Option<&GpuTensor>) -> Result<GpuTensor> {
    let (rows, cols) = (gate.rows(), gate.cols());
    let out = cuda.empty(rows, cols, Precision::Model)?;
    let (gate, up) = (gate.bf16(rows, cols)?, View::optional(up, rows, cols)?);
    // SAFETY: the three have one shape.
    unsafe { cuda.launch("gated_silu", eight_each(&out), &[&out.view()?, &gate, &up]) }?;
    Ok(out)
}

pub(super) fn add_scaled(cuda: &Cuda, x: &GpuTensor, y: &GpuTensor, factor: f32) -> Result<GpuTensor> {
    let out = like_both(cuda, x, y)?;
    // SAFETY: the three have one shape.
    unsafe { cuda.launch("add_scaled", eight_each(&out), &[&out.view()?, &x.view()?, &y.view()?, &factor]) }?;
    Ok(out)
}

pub(super) fn guide(
    cuda: &Cuda,
    positive: &GpuTensor,
    negative: &GpuTensor,
    scale: f32,
    max_ratio: Option<f32>,
) -> Result<GpuTensor> {
    let (out, max_ratio) = (like_both(cuda, positive, negative)?, max_ratio.unwrap_or(0.0));
    let [to, positive, negative] = [out.view()?, positive.view()?, negative.view()?];
    // SAFETY: the three have one shape.
    unsafe { cuda.launch("guide", Grid::new(1, 1024), &[&to, &positive, &negative, &scale, &max_ratio]) }?;
    Ok(out)
}
