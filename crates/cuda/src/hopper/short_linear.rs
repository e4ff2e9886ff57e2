//! Launching `kernels/hopper/short_linear.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Linear, Result, Tensor};

use super::{Hopper, PANEL_BYTES, WARP, WARPGROUP, tensor_map};
use crate::kernels::{Argument, Grid};
use crate::tensor::View;
use crate::{Cuda, GpuTensor};

const GROUPS: usize = 2;
const GROUP_FEATURES: usize = 64;
const STAGES: usize = 3;
/// The kernel's `TOKENS`. With twice as many, it is slower than cuBLASLt.
pub(crate) const MOST_SHORT_ROWS: usize = 64;
/// The largest cluster that every Hopper can run.
const MOST_CLUSTER_BLOCKS: usize = 8;
/// The thread blocks that a launch aims for on each multiprocessor, which keep the memory busy.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// The shared memory beside the stages.
const RING_BYTES: usize = 1024;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct ShortOperands {
    x: CUtensorMap,
    w: CUtensorMap,
    out: View,
    bias: u64,
    steps: i32,
    is_gated: i32,
}

impl Argument for ShortOperands {}

impl Hopper {
    /// `out` is `x` through the `layer`, and through SwiGLU if that `is_gated`. All are in bf16 and not empty, and `x` has at most
    /// [`MOST_SHORT_ROWS`] rows.
    pub fn short_linear(
        &self,
        cuda: &Cuda,
        out: &GpuTensor,
        x: &GpuTensor,
        Linear { weight, bias }: &Linear<GpuTensor>,
        is_gated: bool,
    ) -> Result<()> {
        let (rows, inputs, outputs) = (x.rows(), x.cols(), weight.rows());
        assert!(rows <= MOST_SHORT_ROWS, "the rows do not fit a tile");
        x.bf16(rows, inputs).and(weight.bf16(outputs, inputs))?;
        let (steps, tiles) = ((2 * inputs).div_ceil(PANEL_BYTES), outputs.div_ceil(GROUPS * GROUP_FEATURES));
        let blocks =
            (BLOCKS_PER_MULTIPROCESSOR * self.multiprocessors / tiles).clamp(1, MOST_CLUSTER_BLOCKS).min(steps);
        let operands = ShortOperands {
            x: tensor_map(x, MOST_SHORT_ROWS)?,
            w: tensor_map(weight, GROUP_FEATURES)?,
            out: out.bf16(rows, if is_gated { outputs / 2 } else { outputs })?,
            bias: bias.as_ref().map_or(Ok(0), |bias| bias.reshape(outputs).bf16(1, outputs).map(|_| bias.address))?,
            steps: steps as i32,
            is_gated: is_gated.into(),
        };
        let grid = Grid {
            blocks: [blocks, tiles, 1],
            shared_bytes: STAGES * (GROUPS * GROUP_FEATURES + MOST_SHORT_ROWS) * PANEL_BYTES + RING_BYTES,
            cluster: blocks,
            ..Grid::new(0, GROUPS * WARPGROUP + WARP).early()
        };
        cuda.timed(format_args!("short gemm {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
            // SAFETY: every shape was checked above.
            unsafe { cuda.launch_untimed("hopper_short_linear", grid, &[&operands]) }
        })
    }
}
