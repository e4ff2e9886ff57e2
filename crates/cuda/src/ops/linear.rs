//! Linear layers and their activations.
//!
//! cuBLASLt does the product, and in bf16 also the bias and GELU. Whatever remains is one pass of `kernels/activate.cu`.
//! Adapters' updates are one pass of `kernels/expand.cu` instead. A layer with an activation, RoPE, a residual or updates
//! that fills a Hopper has a GEMM of its own, as has one of very few rows, and INT8 on every GPU.

use omni_backend::{
    Activation, Backend, Epilogue, Linear, LinearShape, NormingLinear, Packing, Precision, QkNormRope, Result, Tensor,
    Update,
};

use super::expand::expand;
use super::{int8, transposed};
use crate::blas::Gemm;
use crate::hopper::{Finish, Multiprocessors};
use crate::kernels::Grid;
use crate::routes::{LinearRoute, UpdateRoute};
use crate::tensor::Scales;
use crate::{Cuda, GpuTensor};

pub(super) fn linear(cuda: &Cuda, x: &GpuTensor, layer: &Linear<GpuTensor>, epilogue: Epilogue) -> Result<GpuTensor> {
    let Epilogue { activation, precision } = epilogue;
    let shape = LinearShape::of(layer, epilogue);
    match cuda.gpu.routes.linear(&shape, x.rows(), cuda.gpu.has_company())? {
        LinearRoute::Short => {
            let out = cuda.empty(x.rows(), activation.width(shape.outputs), precision)?;
            cuda.hopper().short_linear(cuda, &out, x, layer, activation == Activation::Swiglu).map(|()| out)
        }
        LinearRoute::Hopper => on_hopper(cuda, x, layer, &[], epilogue),
        LinearRoute::HopperOrBlas if !cuda.gpu.is_exchanging() => on_hopper(cuda, x, layer, &[], epilogue),
        LinearRoute::Blas | LinearRoute::HopperOrBlas => {
            rounded(cuda, &with_blas(cuda, x, layer, activation == Activation::Gelu)?, precision)
        }
        LinearRoute::Int8 => {
            let product = int8::multiply(cuda, &rounded(cuda, x, Precision::Int8)?, layer, activation)?;
            rounded(cuda, &product, precision)
        }
        // `activate.cu` rounds only to FP8.
        LinearRoute::BlasThenActivate if precision == Precision::Int8 => {
            int8::quantize(cuda, &linear(cuda, x, layer, Epilogue { activation, ..Epilogue::NONE })?)
        }
        LinearRoute::BlasThenActivate => {
            let is_gated = epilogue == Epilogue { activation: Activation::Swiglu, ..Epilogue::NONE };
            if is_gated && let Some(out) = transposed::try_swiglu(cuda, x, layer)? {
                return Ok(out);
            }
            activate(cuda, &with_blas(cuda, x, layer, false)?, epilogue)
        }
    }
}

pub(super) fn updated(
    cuda: &Cuda,
    x: &GpuTensor,
    layer: &Linear<GpuTensor>,
    updates: &[Update<GpuTensor>],
    epilogue: Epilogue,
) -> Result<GpuTensor> {
    match cuda.gpu.routes.updated_linear(&LinearShape::of(layer, epilogue), x.rows(), updates.len()) {
        UpdateRoute::Hopper => on_hopper(cuda, x, layer, updates, epilogue),
        UpdateRoute::Expand => {
            let activated = expand(cuda, &unscaled(cuda, x, layer)?, updates, epilogue.activation)?;
            rounded(cuda, &activated, epilogue.precision)
        }
    }
}

pub(super) fn rotated(
    cuda: &Cuda,
    out: Option<&GpuTensor>,
    x: &GpuTensor,
    layer: &Linear<GpuTensor>,
    updates: &[Update<GpuTensor>],
    rope: &QkNormRope<'_, GpuTensor>,
) -> Result<GpuTensor> {
    let (shape, heads) = (LinearShape::of(layer, Epilogue::NONE), (rope.rotations.cols(), rope.pairs));
    let beside_exchange = cuda.gpu.is_exchanging().then(|| Multiprocessors::of(&cuda.gpu).paired);
    if !cuda.gpu.routes.fuses_rope(&shape, x.rows(), updates.len(), heads, beside_exchange) {
        if updates.is_empty()
            && let Some(out) = transposed::try_rotated(cuda, out, x, layer, rope)?
        {
            return Ok(out);
        }
        return cuda.qk_norm_rope(out, cuda.updated_unscaled(x, layer, updates)?, rope);
    }
    let out = out.cloned().map_or_else(|| cuda.empty(x.rows(), shape.outputs, Precision::Model), Ok)?;
    cuda.hopper().linear(cuda, &out, &rounded(cuda, x, shape.precision)?, layer, updates, Finish::Rope(rope))?;
    Ok(out)
}

pub(super) fn of_pieces(cuda: &Cuda, pieces: &[GpuTensor], layer: &Linear<GpuTensor>) -> Result<GpuTensor> {
    if let [whole] = pieces {
        return unscaled(cuda, whole, layer);
    }
    transposed::try_pieces(cuda, pieces, layer)?.map_or_else(|| unscaled(cuda, &cuda.side_by_side(pieces)?, layer), Ok)
}

pub(super) fn try_adding(
    cuda: &Cuda,
    stream: &GpuTensor,
    x: &GpuTensor,
    layer: &Linear<GpuTensor>,
    gate: &GpuTensor,
    packing: &Packing,
) -> Result<bool> {
    let shape = LinearShape::of(layer, Epilogue::NONE);
    let is_fused = cuda.gpu.routes.adds_in_gemm(&shape, x.rows()) && !cuda.gpu.is_exchanging();
    if is_fused {
        cuda.hopper().linear(
            cuda,
            stream,
            &rounded(cuda, x, shape.precision)?,
            layer,
            &[],
            Finish::Add(gate, packing),
        )?;
    }
    Ok(is_fused)
}

pub(super) fn try_norming(cuda: &Cuda, op: &NormingLinear<'_, GpuTensor>) -> Result<Option<GpuTensor>> {
    let (shape, rows) = (LinearShape::of(op.layer, Epilogue::NONE), op.stream.rows());
    let (pieces, norms_output) = (op.pieces.len(), op.output_norm.is_some());
    let kernel = cuda.gpu.routes.norming_kernel(&shape, rows, pieces, norms_output, cuda.gpu.has_company());
    let Some(kernel) = kernel else { return Ok(None) };
    let normed = cuda.empty(rows, shape.outputs, Precision::Model)?;
    cuda.hopper().norming_linear(cuda, &normed, op, kernel).map(|()| Some(normed))
}

fn on_hopper(
    cuda: &Cuda,
    x: &GpuTensor,
    layer: &Linear<GpuTensor>,
    updates: &[Update<GpuTensor>],
    epilogue @ Epilogue { activation, precision }: Epilogue,
) -> Result<GpuTensor> {
    let shape = LinearShape::of(layer, epilogue);
    let written = if cuda.gpu.routes.rounds_in_gemm(&shape) { precision } else { Precision::Model };
    let (x, finish) = (rounded(cuda, x, shape.precision)?, Finish::Activation(activation));
    let out = cuda.empty(x.rows(), activation.width(shape.outputs), written)?;
    cuda.hopper().linear(cuda, &out, &x, layer, updates, finish)?;
    drop(x);
    rounded(cuda, &out, precision)
}

/// The activation as `Activation` in `kernels/matrix.cuh` numbers it.
pub(super) fn number_of(activation: Activation) -> i32 {
    match activation {
        Activation::None => 0,
        Activation::Gelu => 1,
        Activation::Swiglu => 2,
    }
}

pub(super) fn unscaled(cuda: &Cuda, x: &GpuTensor, layer: &Linear<GpuTensor>) -> Result<GpuTensor> {
    let shape = LinearShape::of(layer, Epilogue::NONE);
    if shape.precision != Precision::Fp8 {
        return linear(cuda, x, layer, Epilogue::NONE);
    }
    cuda.gpu.routes.check_linear(&shape)?;
    with_blas(cuda, x, layer, false)
}

/// In FP8, the result carries the scales and the bias that are still to be applied, and `gelu` must be false.
fn with_blas(cuda: &Cuda, x: &GpuTensor, layer: &Linear<GpuTensor>, gelu: bool) -> Result<GpuTensor> {
    let (x, w) = (&rounded(cuda, x, layer.weight.precision)?, &layer.weight);
    let (out, scales) = (cuda.empty(x.rows(), w.rows(), Precision::Model)?, scales(x, layer));
    [x, w, &out].into_iter().try_for_each(|operand| operand.bf16_or_codes(operand.rows(), operand.cols()).map(drop))?;
    let bias = layer.bias.as_ref().filter(|_| scales.is_none());
    let shape = LinearShape::of(layer, Epilogue::NONE);
    let route = cuda.gpu.routes.layer_product(&shape, x.rows(), cuda.gpu.streams.major_rows());
    multiply(cuda, &Gemm { out: &out, x, w, transpose_w: true, bias, gelu, route })?;
    Ok(out.with_scales(scales))
}

/// What the product of `x` and the layer's weight still needs, if the two are in FP8.
fn scales(x: &GpuTensor, layer: &Linear<GpuTensor>) -> Option<Scales> {
    assert_eq!(x.precision, layer.weight.precision, "the input is in FP8 and the weight is not");
    Some(Scales { rows: x.row_scales()?.clone(), cols: layer.weight.row_scales().cloned(), bias: layer.bias.clone() })
}

/// `x`, rounded to `precision` if that has 8 bits.
fn rounded(cuda: &Cuda, x: &GpuTensor, precision: Precision) -> Result<GpuTensor> {
    match (x.precision, precision) {
        (Precision::Model, Precision::Fp8) => activate(cuda, x, Epilogue { precision, ..Epilogue::NONE }),
        (Precision::Model, Precision::Int8) => int8::quantize(cuda, x),
        _ => Ok(x.clone()),
    }
}

fn activate(cuda: &Cuda, product: &GpuTensor, Epilogue { activation, precision }: Epilogue) -> Result<GpuTensor> {
    let (rows, width) = (product.rows(), activation.width(product.cols()));
    let out = cuda.empty(rows, width, precision)?;
    let ((in_bf16, in_fp8), (product, scales)) =
        (out.bf16_or_codes(rows, width)?, product.unscaled(rows, product.cols())?);
    let kernel = match activation {
        Activation::None => "activate_none",
        Activation::Gelu => "activate_gelu",
        Activation::Swiglu => "activate_swiglu",
    };
    let grid = Grid::of_rows(rows, width);
    cuda.timed(format_args!("{kernel} x {width}"), 0, || {
        // SAFETY: every shape was checked above.
        unsafe { cuda.launch_untimed(kernel, grid, &[&in_bf16, &in_fp8, &product, &scales]) }
    })?;
    Ok(out)
}

pub(super) fn multiply(cuda: &Cuda, gemm: &Gemm<'_>) -> Result<()> {
    let (blas, rows, inputs, outputs) = (cuda.blas()?, gemm.x.rows(), gemm.x.cols(), gemm.out.cols());
    cuda.timed(format_args!("gemm {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
        blas.multiply(gemm, cuda.workspace()?)
    })
}
