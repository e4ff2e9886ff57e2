//! Launching `kernels/hopper/shrink.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Precision, Result, Tensor};

use super::{Hopper, PANEL_BYTES, WARP, WARPGROUP, tensor_map};
use crate::kernels::{Argument, Grid};
use crate::ops::{SHRINK_JOBS, ShrinkJob};
use crate::tensor::{CodesView, value_bytes};
use crate::{Cuda, GpuTensor};

/// The rows of a tile.
const ROWS: usize = 64;
/// The shared memory of a thread block, of which two fit a multiprocessor.
const BLOCK_BYTES: usize = 110 << 10;
/// The thread blocks of a cluster.
const BLOCKS: usize = 2;
/// The columns that a tile may have.
const WIDTHS: [usize; 4] = [32, 64, 96, 192];

/// Mirrors `Operands` in the kernel.
#[repr(C, align(128))]
struct ShrinkOperands {
    x: CUtensorMap,
    downs: [CUtensorMap; SHRINK_JOBS],
    jobs: [ShrinkJob; SHRINK_JOBS],
    codes: CodesView,
    steps: i32,
}

impl Argument for ShrinkOperands {}

impl Hopper {
    /// Runs checked `jobs`, each with its `down`, in one launch. No result has more than `rows` rows and `rank` columns.
    pub fn shrink(
        &self,
        cuda: &Cuda,
        x: &GpuTensor,
        jobs: &[(ShrinkJob, &GpuTensor)],
        [rows, rank]: [usize; 2],
    ) -> Result<()> {
        let width = WIDTHS.into_iter().find(|&width| width >= rank).unwrap_or(WIDTHS[WIDTHS.len() - 1]);
        let mut operands = ShrinkOperands {
            x: tensor_map(x, ROWS)?,
            downs: [CUtensorMap { opaque: [0; 16] }; SHRINK_JOBS],
            jobs: Default::default(),
            codes: x.bf16_or_codes(x.rows(), x.cols())?.1,
            steps: (x.cols() * value_bytes(x.precision)).div_ceil(PANEL_BYTES) as i32,
        };
        for (index, (job, down)) in jobs.iter().enumerate() {
            (operands.jobs[index], operands.downs[index]) = (*job, tensor_map(down, width)?);
        }
        let grid = Grid {
            blocks: [BLOCKS * rows.div_ceil(ROWS), rank.div_ceil(width), jobs.len()],
            shared_bytes: BLOCK_BYTES,
            ..Grid::new(0, WARPGROUP + WARP).early()
        };
        let kernel = format!("hopper_shrink_{width}{}", if x.precision == Precision::Fp8 { "_fp8" } else { "" });
        // SAFETY: every shape was checked when the jobs were made.
        unsafe { cuda.launch_untimed(&kernel, grid, &[&operands]) }
    }
}
