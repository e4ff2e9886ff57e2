//! Launching `kernels/hopper/attention.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Attention, Packing, Result, Tensor};

use super::{Hopper, grid, tensor_map};
use crate::kernels::Argument;
use crate::tensor::{Starts, View};
use crate::{Cuda, GpuTensor};

/// The queries of a warpgroup, and the keys of a block.
const ROWS: usize = 64;
const GROUPS: usize = 3;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct AttentionOperands {
    q: CUtensorMap,
    k: CUtensorMap,
    v: CUtensorMap,
    v_row: CUtensorMap,
    out: View,
    log_sum_exp: View,
    queries: Starts,
    keys: Starts,
    counter: u64,
    groups: i32,
    tiles: i32,
}

impl Argument for AttentionOperands {}

impl Hopper {
    /// For checked operands with heads of 128, no mask, a key head for each query head, and some queries and keys.
    pub fn attend(
        &self,
        cuda: &Cuda,
        op: &Attention<'_, GpuTensor>,
        out: &GpuTensor,
        sums: Option<&GpuTensor>,
    ) -> Result<()> {
        let (groups, tiles) = tiling(op.queries, out.cols() / op.head_size, self.multiprocessors);
        let operands = AttentionOperands {
            q: tensor_map(&op.q, ROWS)?,
            k: tensor_map(&op.k, ROWS)?,
            v: tensor_map(&op.v, ROWS)?,
            v_row: tensor_map(&op.v, 1)?,
            out: out.view()?,
            log_sum_exp: sums.map_or(View::default(), GpuTensor::unaligned_view),
            queries: Starts::new(op.queries, op.q.rows()),
            keys: Starts::new(op.keys, op.k.rows()),
            counter: self.counter.address,
            groups: groups as i32,
            tiles: tiles as i32,
        };
        // SAFETY: the caller checked every shape, and `tiles` is counted as the kernel counts.
        unsafe {
            cuda.kernels()?.launch("hopper_attention", grid(tiles.min(self.multiprocessors), GROUPS), &[&operands])
        }
    }
}

/// How many warpgroups get queries, and the tiles that this makes.
fn tiling(queries: &Packing, heads: usize, multiprocessors: usize) -> (usize, usize) {
    // The measured time of a tile, in hundredths of a full one's: two warpgroups hide less of each other's softmax.
    let options = [(GROUPS, 100), (2, 74)].map(|(groups, time)| {
        let tiles = heads * queries.sequences().map(|rows| rows.len().div_ceil(groups * ROWS)).sum::<usize>();
        (tiles.div_ceil(multiprocessors) * time, (groups, tiles))
    });
    options.into_iter().min_by_key(|(time, _)| *time).expect("there are options").1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_shrink_only_where_that_ends_sooner() {
        assert_eq!(tiling(&Packing::new([4128]), 30, 132), (3, 660));
        assert_eq!(tiling(&Packing::new([4128]), 8, 132), (2, 264));
        assert_eq!(tiling(&Packing::new([1, 0, 193]), 1, 132), (2, 3));
    }
}
