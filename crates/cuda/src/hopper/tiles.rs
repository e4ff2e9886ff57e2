//! Dividing attention into tiles, for `kernels/hopper/tiles.cuh`.

use omni_backend::{Attention, Packing, Result, Tensor};

use super::segments::{Segments, SegmentsView};
use super::{Hopper, grid};
use crate::GpuTensor;
use crate::gpu::Gpu;
use crate::kernels::Grid;
use crate::tensor::{Starts, View};

/// The features of a head.
pub(super) const SIZE: usize = 128;
/// The queries of a warpgroup.
pub(super) const QUERIES: usize = 64;
const GROUPS: usize = 3;
/// The measured, relative times of a large tile, which keeps all three warpgroups busy, and of a small one for two. Two
/// warpgroups hide less of each other's softmax, so a small tile takes more than two thirds of the time.
const LARGE_TIME: usize = 100;
const SMALL_TIME: usize = 74;

/// What an attention kernel writes.
#[derive(Clone, Copy)]
pub(crate) struct Results<'a> {
    pub out: &'a GpuTensor,
    /// A row, and a matrix in FP8 that takes the place of `out` from that row on, for as many rows as it has.
    pub in_fp8: Option<(usize, &'a Segments)>,
    pub log_sum_exp: Option<&'a GpuTensor>,
}

/// Mirrors `Work` in the kernels.
#[repr(C)]
pub(super) struct Work {
    out: View,
    in_fp8: SegmentsView,
    first_in_fp8: i32,
    log_sum_exp: View,
    queries: Starts,
    keys: Starts,
    counter: u64,
    large_heads: i32,
    large_tiles: i32,
    tiles: i32,
}

impl Hopper {
    /// Divides checked operands with heads of 128 into tiles, which are counted as the kernels count them.
    pub(super) fn schedule(
        &self,
        gpu: &Gpu,
        op: &Attention<'_, GpuTensor>,
        Results { out, in_fp8, log_sum_exp }: Results<'_>,
    ) -> Result<(Work, Grid)> {
        // NCCL's multiprocessors are left free. This kernel starts sooner than an exchange does, and would keep it waiting.
        let free = gpu.free_multiprocessors();
        let Tiling { large_heads, large, small } = Tiling::best(op.queries, out.cols() / SIZE, free);
        let tiles = large + small;
        let work = Work {
            out: out.view()?,
            in_fp8: in_fp8.map(|(_, segments)| segments.view).unwrap_or_default(),
            first_in_fp8: in_fp8.map_or(0, |(first, _)| first as i32),
            log_sum_exp: log_sum_exp.map_or(View::default(), GpuTensor::unaligned_view),
            queries: Starts::new(op.queries, op.q.rows()),
            keys: Starts::new(op.keys, op.k.rows()),
            counter: self.counter.address,
            large_heads: large_heads as i32,
            large_tiles: large as i32,
            tiles: tiles as i32,
        };
        Ok((work, grid(tiles.min(free), GROUPS)))
    }
}

/// The heads that have large tiles, and the count of each kind of tile.
#[derive(Debug, PartialEq, Eq)]
struct Tiling {
    large_heads: usize,
    large: usize,
    small: usize,
}

impl Tiling {
    /// The tiling that ends soonest. Of equals, the one with the most large tiles.
    fn best(queries: &Packing, heads: usize, multiprocessors: usize) -> Self {
        let per_head =
            |groups: usize| queries.sequences().map(|rows| rows.len().div_ceil(groups * QUERIES)).sum::<usize>();
        let (large, small) = (per_head(GROUPS), per_head(GROUPS - 1));
        let options =
            (0..=heads).rev().map(|own| Self { large_heads: own, large: own * large, small: (heads - own) * small });
        options.min_by_key(|option| option.time(multiprocessors)).expect("there are options")
    }

    /// When the last tile ends, if each goes to the multiprocessor that is free first.
    fn time(&self, multiprocessors: usize) -> usize {
        let (waves, late) = (self.large / multiprocessors, self.large % multiprocessors);
        let mut classes = [(waves * LARGE_TIME, multiprocessors - late), ((waves + 1) * LARGE_TIME, late)];
        let (mut left, mut end) = (self.small, self.large.div_ceil(multiprocessors) * LARGE_TIME);
        while left > 0 {
            let (free, count) = classes.iter_mut().min().expect("there are two classes");
            *free += SMALL_TIME;
            if *count > 0 {
                (left, end) = (left.saturating_sub(*count), end.max(*free));
            }
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_shrink_only_where_that_ends_sooner() {
        let best = |lengths: &[usize], heads| Tiling::best(&Packing::new(lengths.iter().copied()), heads, 132);
        assert_eq!(best(&[4128], 30), Tiling { large_heads: 30, large: 660, small: 0 });
        assert_eq!(best(&[4128], 15), Tiling { large_heads: 12, large: 264, small: 99 });
        assert_eq!(best(&[4128], 8), Tiling { large_heads: 0, large: 0, small: 264 });
        assert_eq!(best(&[1, 0, 193], 1), Tiling { large_heads: 0, large: 0, small: 3 });
    }
}
