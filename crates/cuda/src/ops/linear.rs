//! Linear layers and their activations.
//!
//! The product is cuBLASLt's, which can also add a bias and apply GELU in bf16. Whatever remains is one pass of
//! `kernels/activate.cu`. On Hopper, a SwiGLU that fills the GPU has a GEMM of its own.

use omni_backend::{Error, Linear, Precision, Result, Tensor};

use crate::blas::Product;
use crate::kernels::Grid;
use crate::tensor::Factors;
use crate::{Cuda, GpuTensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activation {
    None,
    Gelu,
    Swiglu,
}

pub(super) fn linear(
    cuda: &Cuda,
    x: &GpuTensor,
    layer: &Linear<GpuTensor>,
    activation: Activation,
    precision: Precision,
) -> Result<GpuTensor> {
    let (w, in_bf16) = (&layer.weight, layer.weight.precision == Precision::Model);
    let fused = cuda.hopper.as_ref().filter(|hopper| activation == Activation::Swiglu && hopper.suits_swiglu(x, w));
    if let Some(hopper) = fused {
        // With other numbers of tokens, the layer will need cuBLASLt.
        rehearse(cuda, layer, false)?;
        let x = rounded(cuda, x, w.precision)?;
        return rounded(cuda, &hopper.swiglu(cuda, &x, w, factors(&x, layer))?, precision);
    }
    if in_bf16 && activation != Activation::Swiglu {
        return rounded(cuda, &product(cuda, x, layer, activation == Activation::Gelu)?, precision);
    }
    activate(cuda, &product(cuda, x, layer, false)?, activation, precision)
}

/// In FP8, the result still has its factors to come, and cannot have had `gelu`.
pub(super) fn product(cuda: &Cuda, x: &GpuTensor, layer: &Linear<GpuTensor>, gelu: bool) -> Result<GpuTensor> {
    rehearse(cuda, layer, gelu)?;
    with_blas(cuda, x, layer, gelu)
}

fn rehearse(cuda: &Cuda, layer: &Linear<GpuTensor>, gelu: bool) -> Result<()> {
    let w = &layer.weight;
    let run = |rows| with_blas(cuda, &cuda.empty(rows, w.cols(), w.precision)?, layer, gelu).map(drop);
    let due = cuda.rehearsals.of_layer(layer, gelu, cuda.gpu.is_exchanging());
    cuda.blas()?.rehearse(|| due.into_iter().try_for_each(run))
}

fn with_blas(cuda: &Cuda, x: &GpuTensor, layer: &Linear<GpuTensor>, gelu: bool) -> Result<GpuTensor> {
    let (x, w) = (&rounded(cuda, x, layer.weight.precision)?, &layer.weight);
    let (out, factors) = (cuda.empty(x.rows(), w.rows(), Precision::Model)?, factors(x, layer));
    [x, w, &out].into_iter().try_for_each(|operand| operand.output(operand.rows(), operand.cols()).map(drop))?;
    let bias = layer.bias.as_ref().filter(|_| factors.is_none());
    multiply(cuda, &Product { out: &out, x, w, transpose_w: true, bias, gelu })?;
    Ok(out.with_factors(factors))
}

fn factors(x: &GpuTensor, layer: &Linear<GpuTensor>) -> Option<Factors> {
    assert_eq!(x.precision, layer.weight.precision, "the input is in FP8 and the weight is not");
    Some(Factors { rows: x.scales()?.clone(), cols: layer.weight.scales().cloned(), bias: layer.bias.clone() })
}

/// `x`, in FP8 if that is the `precision`.
fn rounded(cuda: &Cuda, x: &GpuTensor, precision: Precision) -> Result<GpuTensor> {
    match (x.precision, precision) {
        (Precision::Model, Precision::Fp8) => activate(cuda, x, Activation::None, precision),
        _ => Ok(x.clone()),
    }
}

fn activate(cuda: &Cuda, sums: &GpuTensor, activation: Activation, precision: Precision) -> Result<GpuTensor> {
    let (rows, width) = (sums.rows(), sums.cols() / if activation == Activation::Swiglu { 2 } else { 1 });
    let threads = width.div_ceil(32).next_multiple_of(32);
    if threads > 1024 {
        let problem =
            format!("the model has a layer {width} wide, and the GPU takes 32768 at most: pass `--device cpu`");
        return Err(Error::Unsupported(problem));
    }
    let out = cuda.empty(rows, width, precision)?;
    let ((in_bf16, in_fp8), (sums, factors)) = (out.output(rows, width)?, sums.product(rows, sums.cols())?);
    let kernel = match activation {
        Activation::None => "activate_none",
        Activation::Gelu => "activate_gelu",
        Activation::Swiglu => "activate_swiglu",
    };
    cuda.timed(format_args!("{kernel} x {width}"), 0, || {
        // SAFETY: every shape was checked above.
        unsafe {
            cuda.kernels()?.launch(kernel, Grid::new(rows, threads).early(), &[&in_bf16, &in_fp8, &sums, &factors])
        }
    })?;
    Ok(out)
}

pub(super) fn multiply(cuda: &Cuda, product: &Product<'_>) -> Result<()> {
    let (blas, rows, inputs, outputs) = (cuda.blas()?, product.x.rows(), product.x.cols(), product.out.cols());
    cuda.timed(format_args!("gemm {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
        blas.multiply(product, &cuda.blas_workspace)
    })
}
