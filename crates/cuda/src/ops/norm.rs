//! The norms between a transformer's GEMMs: `kernels/add_norm.cu`.

use omni_backend::{Modulation, Norm, NormKind, Packing, Precision, Residual, Result, Tensor};

use crate::kernels::{Argument, Grid};
use crate::routes::check_norm;
use crate::tensor::{Starts, View};
use crate::{Cuda, GpuTensor};

/// Mirrors `Norm` in `kernels/norm.cuh`. The default is no norm.
#[derive(Default)]
#[repr(C)]
pub(crate) struct NormArgs {
    weight: View,
    kind: i32,
    eps: f32,
}

impl Argument for NormArgs {}

impl NormArgs {
    pub fn new(norm: Option<&Norm<GpuTensor>>, width: usize) -> Result<Self> {
        let Some(norm) = norm else { return Ok(Self::default()) };
        let kind = match norm.kind {
            NormKind::Rms => 1,
            NormKind::Layer => 2,
        };
        Ok(Self { weight: View::optional(norm.weight.as_ref(), 1, width)?, kind, eps: norm.eps })
    }
}

/// Where the sum goes, and the residual to add.
type Add<'a> = (&'a GpuTensor, &'a Residual<GpuTensor>);
/// Where the normed rows go, the norm, and the sequences' modulation.
type Normalize<'a> = (&'a GpuTensor, &'a Norm<GpuTensor>, Option<&'a Modulation<GpuTensor>>);

pub(super) fn add_norm(
    cuda: &Cuda,
    x: &GpuTensor,
    add: Option<Add<'_>>,
    normalize: Option<Normalize<'_>>,
    packing: &Packing,
) -> Result<()> {
    let (rows, width, sequences) = (x.rows(), x.cols(), packing.sequences().len());
    check_norm(width)?;
    let (sum, residual) = add.unzip();
    let gate = residual.and_then(|residual| residual.gate.as_ref());
    let modulation = normalize.and_then(|(.., modulation)| modulation);
    let (normed, quantized) =
        normalize.map(|(normed, ..)| normed.bf16_or_codes(rows, width)).transpose()?.unwrap_or_default();
    let (output, scales) =
        residual.map(|residual| residual.output.raw().unscaled(rows, width)).transpose()?.unwrap_or_default();
    let second = residual.and_then(|residual| residual.second_output.as_ref());
    let (second_output, second_scales) =
        second.map(|second| second.raw().unscaled(rows, width)).transpose()?.unwrap_or_default();
    let arguments: [&dyn Argument; 15] = [
        &View::optional(sum, rows, width)?,
        &normed,
        &quantized,
        &x.bf16(rows, width)?,
        &output,
        &scales,
        &NormArgs::new(residual.and_then(|residual| residual.norm.as_ref()), width)?,
        &View::optional(gate.map(|gate| &gate.values), sequences, width)?,
        &i32::from(gate.is_some_and(|gate| gate.tanh)),
        &NormArgs::new(normalize.map(|(_, norm, _)| norm), width)?,
        &View::optional(modulation.map(|by| &by.scale), sequences, width)?,
        &View::optional(modulation.and_then(|by| by.shift.as_ref()), sequences, width)?,
        &Starts::new(packing, rows),
        &second_output,
        &second_scales,
    ];
    let terms = ["norm_alone", "add_norm", "add_two_norm"][usize::from(add.is_some()) + usize::from(second.is_some())];
    let in_int8 = normalize.is_some_and(|(normed, ..)| normed.precision == Precision::Int8);
    // A neighbour's step cache can part a sequence's add from its norm, so with batch invariance that must change nothing.
    let is_rounded = add.is_some() && cuda.gpu.routes.is_batch_invariant();
    let kernel = [terms, if in_int8 { "_int8" } else { "" }, if is_rounded { "_rounded" } else { "" }].concat();
    let has_scales = residual.is_some_and(|residual| !residual.output.raw().is_finished());
    let kernel = if kernel == "add_norm" && !has_scales { "add_norm_plain" } else { &kernel };
    // SAFETY: every shape was checked above.
    unsafe { cuda.launch(kernel, Grid::of_rows(rows, width), &arguments) }
}
