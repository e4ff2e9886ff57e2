//! The norms between a transformer's GEMMs: `kernels/add_norm.cu` and `kernels/qk_norm_rope.cu`.

use omni_backend::{
    Branch, Error, Modulation, Norm, NormKind, Packing, Precision, QkNormRope, Result, RopePairs, Tensor,
};

use crate::kernels::{Argument, Grid};
use crate::tensor::{Starts, View};
use crate::{Cuda, GpuTensor};

/// Mirrors `Norm` in `kernels/add_norm.cu`. The default is no norm.
#[derive(Default)]
#[repr(C)]
struct NormArgs {
    weight: View,
    kind: i32,
    eps: f32,
}

impl Argument for NormArgs {}

impl NormArgs {
    fn new(norm: Option<&Norm<GpuTensor>>, width: usize) -> Result<Self> {
        let Some(norm) = norm else { return Ok(Self::default()) };
        let kind = match norm.kind {
            NormKind::Rms => 1,
            NormKind::Layer => 2,
        };
        Ok(Self { weight: View::optional(norm.weight.as_ref(), 1, width)?, kind, eps: norm.eps })
    }
}

/// Where the sum goes, and the branch to add.
type Add<'a> = (&'a GpuTensor, &'a Branch<GpuTensor>);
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
    let threads = width.div_ceil(32).next_multiple_of(32);
    if threads > 512 {
        let problem = format!("the model is {width} wide, and the GPU's norm takes 16384 at most: pass `--device cpu`");
        return Err(Error::Unsupported(problem));
    }
    let (sum, branch) = add.unzip();
    let gate = branch.and_then(|branch| branch.gate.as_ref());
    let modulation = normalize.and_then(|(.., modulation)| modulation);
    let (normed, quantized) = normalize.map(|(normed, ..)| normed.output(rows, width)).transpose()?.unwrap_or_default();
    let (output, factors) = branch.map(|branch| branch.output.product(rows, width)).transpose()?.unwrap_or_default();
    let arguments: [&dyn Argument; 13] = [
        &View::optional(sum, rows, width)?,
        &normed,
        &quantized,
        &x.bf16(rows, width)?,
        &output,
        &factors,
        &NormArgs::new(branch.and_then(|branch| branch.norm.as_ref()), width)?,
        &View::optional(gate.map(|gate| &gate.values), sequences, width)?,
        &i32::from(gate.is_some_and(|gate| gate.tanh)),
        &NormArgs::new(normalize.map(|(_, norm, _)| norm), width)?,
        &View::optional(modulation.map(|by| &by.scale), sequences, width)?,
        &View::optional(modulation.and_then(|by| by.shift.as_ref()), sequences, width)?,
        &Starts::new(packing, rows),
    ];
    // SAFETY: every shape was checked above.
    unsafe { cuda.launch("add_norm", Grid::new(rows, threads).early(), &arguments) }
}

pub(super) fn qk_norm_rope(
    cuda: &Cuda,
    out: &GpuTensor,
    qkv: &GpuTensor,
    op: &QkNormRope<'_, GpuTensor>,
) -> Result<()> {
    let (rows, size) = (qkv.rows(), op.rotations.cols());
    assert_eq!((op.rotations.rows(), op.rotations.precision), (rows, Precision::Full), "the rotations do not fit");
    if !size.is_power_of_two() || !(16..=256).contains(&size) {
        let problem = format!("the model has heads of {size}, and the GPU takes 32, 64 or 128: pass `--device cpu`");
        return Err(Error::Unsupported(problem));
    }
    let (sums, factors) = qkv.product(rows, (op.heads + 2 * op.kv_heads) * size)?;
    let arguments: [&dyn Argument; 9] = [
        &out.bf16(rows, qkv.cols())?,
        &sums,
        &factors,
        &View::optional(op.weights, 2, size)?,
        &op.rotations.view()?,
        &(op.heads as i32),
        &(op.kv_heads as i32),
        &op.eps,
        &i32::from(op.pairs == RopePairs::Halves),
    ];
    let values_stay = out.address == qkv.address && qkv.is_finished();
    let cols = if values_stay { (op.heads + op.kv_heads) * size } else { qkv.cols() };
    // Long runs of rows save instructions, once there are blocks enough to fill the GPU.
    let run = if rows * cols > 16 << 20 { 8 } else { 4 };
    let blocks = [cols.div_ceil(8 * 128), rows.div_ceil(run).min(u16::MAX.into()), 1];
    // SAFETY: every shape was checked above.
    unsafe { cuda.launch("qk_norm_rope", Grid { blocks, ..Grid::new(0, 128).early() }, &arguments) }
}
