//! Linear layers.

use omni_backend::{Precision, Result, Tensor};

use crate::blas::Product;
use crate::{Cuda, GpuTensor};

pub(super) fn linear(
    cuda: &Cuda,
    x: &GpuTensor,
    w: &GpuTensor,
    bias: Option<&GpuTensor>,
    gelu: bool,
) -> Result<GpuTensor> {
    let out = cuda.empty(x.rows(), w.rows(), Precision::Model)?;
    [x, w, &out].into_iter().try_for_each(|operand| operand.view().map(drop))?;
    multiply(cuda, &Product { out: &out, x, w, transpose_w: true, bias, gelu })?;
    Ok(out)
}

pub(super) fn multiply(cuda: &Cuda, product: &Product<'_>) -> Result<()> {
    let (blas, rows, inputs, outputs) = (cuda.blas()?, product.x.rows(), product.x.cols(), product.out.cols());
    cuda.timed(format_args!("gemm {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
        blas.multiply(product, &cuda.blas_workspace)
    })
}
