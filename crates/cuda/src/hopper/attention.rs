//! Launching `kernels/hopper/attention.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Attention, Packing, Result, Tensor};

use super::lots::{Division, KEYS, Lots};
use super::tiles::{GROUPS, QUERIES, Results, SIZE, TILE_TIMES, Tiling, Work};
use super::{Hopper, tensor_map};
use crate::kernels::Argument;
use crate::{Cuda, GpuTensor};

/// Duets and lots are used only if that is predicted to save more than so many percent of the time.
const LEAST_SAVING: usize = 2;

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct AttentionOperands {
    q: CUtensorMap,
    k: CUtensorMap,
    v: CUtensorMap,
    v_row: CUtensorMap,
    work: Work,
    lots: Lots,
}

impl Argument for AttentionOperands {}

impl Hopper {
    /// For checked operands with heads of 128, no mask, a key head for each query head, and some queries and keys.
    pub fn attend(&self, cuda: &Cuda, op: &Attention<'_, GpuTensor>, results: Results<'_>) -> Result<()> {
        let gpu = &cuda.gpu;
        let (tiling, division, queries) =
            quickest(op.queries, op.keys, op.q.cols() / SIZE, gpu.free_multiprocessors(), gpu.routes.divides_keys());
        let [q, k, v] = [op.q.slice_rows(0..queries.rows()), op.k.clone(), op.v.clone()];
        let tiled = Attention { q, k, v, queries: &queries, ..*op };
        let (work, grid) = self.schedule(gpu, &tiled, results, &tiling, division.claims())?;
        let operands = AttentionOperands {
            q: tensor_map(&op.q, QUERIES)?,
            k: tensor_map(&op.k, KEYS)?,
            v: tensor_map(&op.v, KEYS)?,
            v_row: tensor_map(&op.v, 1)?,
            work,
            lots: division.lots(self.handovers.address),
        };
        // SAFETY: the caller checked every shape.
        unsafe { cuda.launch_untimed("hopper_attention", grid, &[&operands]) }
    }
}

/// Whole tiles of both sizes. If the kernel `may_divide` keys and that is quicker, large tiles instead, with duets or with the last
/// ones in lots. Also returns the queries that are not in duets.
fn quickest(
    queries: &Packing,
    keys: &Packing,
    heads: usize,
    multiprocessors: usize,
    may_divide: bool,
) -> (Tiling, Division, Packing) {
    let whole = Tiling::best(queries, heads, multiprocessors);
    let (whole_time, undivided) = (whole.time(multiprocessors), Division::none(whole.tiles()));
    if !may_divide {
        return (whole, undivided, queries.clone());
    }
    let in_duets = Division::with_duets(queries, heads).map(|(division, rest)| {
        let time = division.claims().div_ceil(multiprocessors) * TILE_TIMES[GROUPS];
        (time, (Tiling::large(&rest, heads), division, rest))
    });
    let divided = Division::new(queries, keys, heads, multiprocessors);
    let divided = divided.map(|(division, time)| (time, (Tiling::large(queries, heads), division, queries.clone())));
    let best = in_duets.into_iter().chain(divided).min_by_key(|&(time, _)| time);
    let best = best.filter(|&(time, _)| 100 * time < (100 - LEAST_SAVING) * whole_time);
    best.map_or_else(|| (whole, undivided, queries.clone()), |(_, choice)| choice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_lots(queries: &[usize], keys: &[usize], heads: usize, may_divide: bool) -> bool {
        let [queries, keys] = [queries, keys].map(|lengths| Packing::new(lengths.iter().copied()));
        let (tiling, division, _) = quickest(&queries, &keys, heads, 132, may_divide);
        division.duets == 0 && division != Division::none(tiling.tiles())
    }

    #[test]
    fn only_uneven_waves_are_divided() {
        // These are the cases of `long_keys_are_divided_among_thread_blocks`, which runs them on a GPU.
        let uneven: [(&[usize], &[usize], usize); 5] = [
            (&[200, 0, 7], &[1100, 9, 1025], 2),
            (&[1032], &[4128], 8),
            (&[3140], &[2049], 8),
            (&[1500], &[1500], 36),
            (&[384], &[2100], 21),
        ];
        for (queries, keys, heads) in uneven {
            assert_eq!([true, false].map(|may| has_lots(queries, keys, heads, may)), [true, false], "{queries:?}");
        }
        assert!(!has_lots(&[4128], &[4128], 30, true) && !has_lots(&[4120, 4102], &[4120, 4102], 24, true));
    }

    #[test]
    fn last_rows_are_in_duets_where_that_saves_a_wave() {
        let duets = |queries: &[usize], keys, heads| {
            let keys = Packing::new(queries.iter().map(|_| keys));
            let (_, division, rest) = quickest(&Packing::new(queries.iter().copied()), &keys, heads, 132, true);
            (division.duets, rest.rows())
        };
        let invariant = quickest(&Packing::new([3096]), &Packing::new([4128]), 8, 132, false);
        assert_eq!(invariant.1.duets, 0);
        // The first three are the cases of `the_last_rows_of_two_heads_share_a_tile`, which runs them on a GPU.
        assert_eq!(
            [duets(&[3096], 4128, 8), duets(&[3136], 40, 8), duets(&[769], 200, 58)],
            [(4, 3072), (4, 3072), (29, 768)]
        );
        assert_eq!(
            [duets(&[3137], 4128, 8), duets(&[3096], 4128, 7), duets(&[3096, 0], 4128, 8)],
            [(0, 3137), (0, 3096), (0, 3096)]
        );
    }
}
