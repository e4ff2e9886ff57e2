//! The linear layers that Hopper's transposed GEMM may run. Each function does nothing unless the [routes](crate::routes) send its
//! layer there.

use omni_backend::{Backend, Linear, Packing, Precision, QkNormRope, Result, RotatedJob, Tensor};

use crate::hopper::{Multiprocessors, TransposedJob, TransposedKind, TransposedTiling};
use crate::{Cuda, GpuTensor};

type Layer = Linear<GpuTensor>;
type Rope<'a> = QkNormRope<'a, GpuTensor>;

/// `x` through the `layer` and SwiGLU, in bf16.
pub(super) fn try_swiglu(cuda: &Cuda, x: &GpuTensor, layer: &Layer) -> Result<Option<GpuTensor>> {
    let Some(tiling) = tiling(cuda, TransposedKind::Swiglu, [(x, layer, None)]) else { return Ok(None) };
    let out = cuda.empty(x.rows(), layer.weight.rows() / 2, Precision::Model)?;
    cuda.hopper().transposed_linear(cuda, &[TransposedJob { out: &out, x, layer, rope: None }], tiling)?;
    Ok(Some(out))
}

/// [`Backend::rotated_linear`] without updates.
pub(super) fn try_rotated(
    cuda: &Cuda,
    out: Option<&GpuTensor>,
    x: &GpuTensor,
    layer: &Layer,
    rope: &Rope<'_>,
) -> Result<Option<GpuTensor>> {
    let Some(tiling) = tiling(cuda, TransposedKind::Rope, [(x, layer, Some(rope))]) else { return Ok(None) };
    let out = out.cloned().map_or_else(|| cuda.empty(x.rows(), layer.weight.rows(), Precision::Model), Ok)?;
    cuda.hopper().transposed_linear(cuda, &[TransposedJob { out: &out, x, layer, rope: Some(rope) }], tiling)?;
    Ok(Some(out))
}

/// [`Backend::try_rotated_linears`].
pub(super) fn try_all_rotated(cuda: &Cuda, jobs: &[RotatedJob<'_, GpuTensor>]) -> Result<bool> {
    let layers = jobs.iter().map(|job| (&job.x, &job.layer, Some(&job.rope)));
    let Some(tiling) = tiling(cuda, TransposedKind::Rope, layers) else { return Ok(false) };
    let jobs = jobs.iter().map(|RotatedJob { out, x, layer, rope }| TransposedJob { out, x, layer, rope: Some(rope) });
    cuda.hopper().transposed_linear(cuda, &jobs.collect::<Vec<_>>(), tiling).map(|()| true)
}

/// [`Backend::linear_of_pieces`].
pub(super) fn try_pieces(cuda: &Cuda, pieces: &[GpuTensor], layer: &Layer) -> Result<Option<GpuTensor>> {
    let Some(tiling) = tiling(cuda, TransposedKind::Terms, pieces.iter().map(|x| (x, layer, None))) else {
        return Ok(None);
    };
    let inputs = Packing::new(pieces.iter().map(Tensor::cols));
    assert_eq!(inputs.rows(), layer.weight.cols(), "the pieces do not fit");
    let term = |own| Linear { weight: layer.weight.slice_cols(own), bias: layer.bias.clone() };
    let terms: Vec<_> = inputs.sequences().map(term).collect();
    let out = cuda.empty(pieces[0].rows(), layer.weight.rows(), Precision::Model)?;
    let jobs = pieces.iter().zip(&terms).map(|(x, layer)| TransposedJob { out: &out, x, layer, rope: None });
    cuda.hopper().transposed_linear(cuda, &jobs.collect::<Vec<_>>(), tiling)?;
    Ok(Some(out))
}

/// The GEMM's tiling, if it is to run `jobs`. Each is an input, a layer, and any RoPE that follows it.
fn tiling<'a>(
    cuda: &Cuda,
    kind: TransposedKind,
    jobs: impl IntoIterator<Item = (&'a GpuTensor, &'a Layer, Option<&'a Rope<'a>>)>,
) -> Option<TransposedTiling> {
    let shapes =
        jobs.into_iter().map(|(x, layer, rope)| kind.can_run(layer, rope).then(|| [x.rows(), layer.weight.rows()]));
    let (shapes, routes, usual) =
        (shapes.collect::<Option<Vec<_>>>()?, &cuda.gpu.routes, Multiprocessors::of(&cuda.gpu));
    match cuda.gpu.streams.is_staggering() {
        true => routes.staggered_tiling(&shapes, kind, usual),
        false => routes.transposed_tiling(&shapes, kind, usual),
    }
}
