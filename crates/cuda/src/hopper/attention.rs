//! Launching `kernels/hopper/attention.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Attention, Result};

use super::tiles::{QUERIES, Results, Work};
use super::{Hopper, tensor_map};
use crate::kernels::Argument;
use crate::{Cuda, GpuTensor};

/// The keys of a block.
const KEYS: usize = 64;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct AttentionOperands {
    q: CUtensorMap,
    k: CUtensorMap,
    v: CUtensorMap,
    v_row: CUtensorMap,
    work: Work,
}

impl Argument for AttentionOperands {}

impl Hopper {
    /// For checked operands with heads of 128, no mask, a key head for each query head, and some queries and keys.
    pub fn attend(&self, cuda: &Cuda, op: &Attention<'_, GpuTensor>, results: Results<'_>) -> Result<()> {
        let (work, grid) = self.schedule(&cuda.gpu, op, results)?;
        let operands = AttentionOperands {
            q: tensor_map(&op.q, QUERIES)?,
            k: tensor_map(&op.k, KEYS)?,
            v: tensor_map(&op.v, KEYS)?,
            v_row: tensor_map(&op.v, 1)?,
            work,
        };
        // SAFETY: the caller checked every shape.
        unsafe { cuda.kernels()?.launch("hopper_attention", grid, &[&operands]) }
    }
}
