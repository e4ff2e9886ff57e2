//! The host's side of `kernels/hopper/segments.cuh`, by which the GEMM and attention write FP8, and of `unify_scales.cu`.

use omni_backend::{Backend, Precision, Result, Tensor};

use super::WARP;
use crate::kernels::{Argument, Grid};
use crate::tensor::CodesView;
use crate::{Cuda, GpuTensor};

/// The columns of a segment.
const SEGMENT: usize = 64;

/// Mirrors `Segments` in the kernels. The default stands for a result in bf16.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct SegmentsView {
    codes: CodesView,
    peaks: u64,
    rows: i32,
    count: i32,
}

impl Argument for SegmentsView {}

/// An FP8 matrix whose segments each have a scale of their own.
pub(crate) struct Segments {
    pub(super) view: SegmentsView,
    _peaks: GpuTensor,
}

impl Segments {
    /// For a kernel that is to write `out`.
    pub fn new(cuda: &Cuda, out: &GpuTensor) -> Result<Self> {
        let (rows, count) = (out.rows(), out.cols() / SEGMENT);
        let (_, codes) = out.bf16_or_codes(rows, count * SEGMENT)?;
        let peaks = cuda.empty(rows, count, Precision::Model)?;
        let view = SegmentsView { codes, peaks: peaks.address, rows: rows as i32, count: count as i32 };
        Ok(Self { view, _peaks: peaks })
    }

    /// Turns what the kernel wrote into an ordinary FP8 matrix, in place.
    pub fn unify_scales(self, cuda: &Cuda) -> Result<()> {
        // Blocks that start early would wait on the very multiprocessors that the previous kernel's last wave leaves to the side stream.
        let grid = Grid { early: !cuda.gpu.streams.has_side_work(), ..Grid::covering(self.view.rows as usize * WARP) };
        // SAFETY: `new` checked the shape, and there is a warp for each row.
        unsafe { cuda.launch("unify_scales", grid, &[&self.view]) }
    }
}
