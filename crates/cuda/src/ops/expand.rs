//! The second half of adapters' work on a layer, on any GPU: launching `kernels/expand.cu`.

use omni_backend::{Activation, Backend, Precision, Result, Tensor, Update};

use crate::kernels::{Argument, Grid};
use crate::tensor::{ScalesView, View};
use crate::{Cuda, GpuTensor};

const UPDATES: usize = 24;
/// The rows and the columns of the product that a thread block takes.
const TILE: [usize; 2] = [64, 128];
const THREADS: usize = 128;

/// Mirrors `Update` in the kernel.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct UpdateView {
    shrunk: View,
    up: View,
    first_row: i32,
    first_output: i32,
}

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct ExpandOperands {
    out: View,
    product: View,
    scales: ScalesView,
    activation: i32,
    count: i32,
    updates: [UpdateView; UPDATES],
}

impl Argument for ExpandOperands {}

/// `activation(product + updates)` in bf16. It overwrites `product`, whose FP8 scales may be pending.
pub(super) fn expand(
    cuda: &Cuda,
    product: &GpuTensor,
    updates: &[Update<GpuTensor>],
    activation: Activation,
) -> Result<GpuTensor> {
    let (earlier, last) = updates.split_at(updates.len().saturating_sub(UPDATES));
    let add = |product, updates| launch(cuda, &product, updates, Activation::None);
    launch(cuda, &earlier.chunks(UPDATES).try_fold(product.clone(), add)?, last, activation)
}

fn launch(
    cuda: &Cuda,
    product: &GpuTensor,
    updates: &[Update<GpuTensor>],
    activation: Activation,
) -> Result<GpuTensor> {
    let (rows, outputs) = (product.rows(), product.cols());
    let out = match activation {
        Activation::Swiglu => cuda.empty(rows, activation.width(outputs), Precision::Model)?,
        Activation::None | Activation::Gelu => product.storage(),
    };
    let ((product, scales), mut views) = (product.unscaled(rows, outputs)?, [UpdateView::default(); UPDATES]);
    for (view, Update { first_row, first_output, shrunk, up }) in views.iter_mut().zip(updates) {
        let [shrunk, up] = [shrunk, up].map(|matrix| matrix.bf16(matrix.rows(), up.cols()));
        *view =
            UpdateView { shrunk: shrunk?, up: up?, first_row: *first_row as i32, first_output: *first_output as i32 };
    }
    let (activation, count) = (super::linear::number_of(activation), updates.len() as i32);
    let operands = ExpandOperands { out: out.view()?, product, scales, activation, count, updates: views };
    let grid = Grid { blocks: [outputs.div_ceil(TILE[1]), rows.div_ceil(TILE[0]), 1], ..Grid::new(0, THREADS).early() };
    cuda.timed(format_args!("expand {rows} x {outputs}"), 0, || {
        // SAFETY: every shape was checked above.
        unsafe { cuda.launch_untimed("expand", grid, &[&operands]) }
    })?;
    Ok(out)
}
