//! Operations on single values: `kernels/elementwise.cu` and `kernels/guide.cu`.

use omni_backend::{Backend, DISTANCE_COLUMNS, Fade, Precision, Rescale, Result, Tensor};

use crate::kernels::{Argument, Grid};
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

/// Mirrors `Copies` in `kernels/elementwise.cu`.
#[derive(Default)]
#[repr(C)]
struct Copies([[View; 2]; 16]);

impl Argument for Copies {}

pub(super) fn copy(cuda: &Cuda, pairs: &[(GpuTensor, GpuTensor)]) -> Result<()> {
    let filled: Vec<_> = pairs.iter().filter(|(out, _)| out.rows() * out.cols() > 0).collect();
    for pairs in filled.chunks(16) {
        let (mut copies, mut blocks) = (Copies::default(), [0, pairs.len(), 1]);
        for (views, (out, x)) in copies.0.iter_mut().zip(pairs) {
            assert_eq!((out.rows(), out.cols()), (x.rows(), x.cols()), "the operands differ in shape");
            *views = [out.view()?, x.view()?];
            blocks[0] = blocks[0].max(eight_each(out).blocks[0]);
        }
        // SAFETY: the two of each pair have one shape.
        unsafe { cuda.launch("copy", Grid { blocks, ..Grid::covering(0).early() }, &[&copies]) }?;
    }
    Ok(())
}

pub(super) fn sum(cuda: &Cuda, out: &GpuTensor, terms: &GpuTensor) -> Result<()> {
    assert!(terms.cols() == out.cols() && terms.rows().is_multiple_of(out.rows()), "the terms do not fit");
    // SAFETY: the shapes were checked above.
    unsafe { cuda.launch("sum", eight_each(out).early(), &[&out.view()?, &terms.view()?]) }
}

pub(super) fn fade(cuda: &Cuda, out: &GpuTensor, from: &GpuTensor, fade: Fade) -> Result<()> {
    let channels = match fade {
        Fade::Down => 0,
        Fade::Across { channels } => channels as i32,
    };
    let [to, from] = [out, from].map(|x| x.bf16(out.rows(), out.cols()));
    // SAFETY: the two have one shape.
    unsafe { cuda.launch("fade", eight_each(out), &[&to?, &from?, &channels]) }
}

/// `kernel` is `apply_silu`, `apply_exact_gelu` or `apply_quick_gelu`.
pub(super) fn apply(cuda: &Cuda, kernel: &str, x: &GpuTensor) -> Result<GpuTensor> {
    let out = cuda.empty(x.rows(), x.cols(), Precision::Model)?;
    // SAFETY: the two have one shape.
    unsafe { cuda.launch(kernel, eight_each(&out), &[&out.view()?, &x.bf16(x.rows(), x.cols())?]) }?;
    Ok(out)
}

pub(super) fn gated_gelu(cuda: &Cuda, x: &GpuTensor) -> Result<GpuTensor> {
    let out = cuda.empty(x.rows(), x.cols() / 2, Precision::Model)?;
    // SAFETY: `x` is twice as wide as `out`.
    unsafe { cuda.launch("apply_gated_gelu", eight_each(&out), &[&out.view()?, &x.bf16(x.rows(), 2 * out.cols())?]) }?;
    Ok(out)
}

pub(super) fn add_scaled(cuda: &Cuda, x: &GpuTensor, y: &GpuTensor, factor: f32) -> Result<GpuTensor> {
    let out = like_both(cuda, x, y)?;
    // SAFETY: the three have one shape.
    unsafe { cuda.launch("add_scaled", eight_each(&out), &[&out.view()?, &x.view()?, &y.view()?, &factor]) }?;
    Ok(out)
}

pub(super) fn multiply_add(cuda: &Cuda, x: &GpuTensor, factor: &GpuTensor, addend: &GpuTensor) -> Result<GpuTensor> {
    let out = cuda.empty(x.rows(), x.cols(), Precision::Full)?;
    let [factor, addend] = [factor, addend].map(|operand| operand.broadcast(x.rows(), x.cols()));
    let arguments: [&dyn Argument; 4] = [&out.view()?, &x.view()?, &factor?, &addend?];
    // SAFETY: the four views have one shape.
    unsafe { cuda.launch("multiply_add", eight_each(&out), &arguments) }?;
    Ok(out)
}

pub(super) fn distances(cuda: &Cuda, x: &GpuTensor, from: &GpuTensor) -> Result<GpuTensor> {
    assert_eq!((x.rows(), x.cols()), (from.rows(), from.cols()), "the operands differ in shape");
    let out = cuda.empty(x.rows(), DISTANCE_COLUMNS, Precision::Full)?;
    // SAFETY: the operands have one shape, and `out` has eight values for each of their rows.
    unsafe { cuda.launch("distances", Grid::covering(32 * x.rows()), &[&out.view()?, &x.view()?, &from.view()?]) }?;
    Ok(out)
}

pub(super) fn guide(
    cuda: &Cuda,
    positive: &GpuTensor,
    negative: &GpuTensor,
    scale: f32,
    rescale: Rescale,
) -> Result<GpuTensor> {
    let out = like_both(cuda, positive, negative)?;
    let [to, positive, negative] = [out.view()?, positive.view()?, negative.view()?];
    let (kernel, grid, last): (_, _, &dyn Argument) = match &rescale {
        Rescale::AtMost(ratio) => ("guide_whole", Grid::new(1, 1024), ratio),
        Rescale::EachRow => ("guide_rows", Grid::covering(32 * out.rows()), &1),
        Rescale::None => ("guide_rows", Grid::covering(32 * out.rows()), &0),
    };
    // SAFETY: the three have one shape.
    unsafe { cuda.launch(kernel, grid, &[&to, &positive, &negative, &scale, last]) }?;
    Ok(out)
}
