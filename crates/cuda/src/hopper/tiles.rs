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
pub(crate) const QUERIES: usize = 64;
pub(super) const GROUPS: usize = 3;
/// The queries of a large tile.
pub(crate) const TILE_QUERIES: usize = GROUPS * QUERIES;
/// The relative time of a tile, by the warpgroups that it keeps busy. Fewer hide less of each other's softmax.
pub(super) const TILE_TIMES: [usize; GROUPS + 1] = [0, 62, 74, 100];
/// Those of a large tile, for all three warpgroups, and of a small one for two.
const LARGE_TIME: usize = TILE_TIMES[GROUPS];
const SMALL_TIME: usize = TILE_TIMES[GROUPS - 1];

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
    claims: i32,
}

impl Hopper {
    /// The launch for checked operands with heads of 128, in which so many `claims` bring work.
    pub(super) fn schedule(
        &self,
        gpu: &Gpu,
        op: &Attention<'_, GpuTensor>,
        Results { out, in_fp8, log_sum_exp }: Results<'_>,
        &Tiling { large_heads, large, .. }: &Tiling,
        claims: usize,
    ) -> Result<(Work, Grid)> {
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
            claims: claims as i32,
        };
        // NCCL's multiprocessors are left free. This kernel starts sooner than an exchange does, and would keep it waiting.
        Ok((work, grid(claims.min(gpu.free_multiprocessors()), GROUPS)))
    }
}

/// The heads that have large tiles, and the count of each kind of tile.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    large_heads: usize,
    large: usize,
    small: usize,
}

impl Tiling {
    /// Large tiles for all of so many `heads`.
    pub fn large(queries: &Packing, heads: usize) -> Self {
        Self { large_heads: heads, large: heads * tiles_of_a_head(queries, GROUPS), small: 0 }
    }

    /// The tiling that ends soonest. Of equals, the one with the most large tiles.
    pub fn best(queries: &Packing, heads: usize, multiprocessors: usize) -> Self {
        let [large, small] = [GROUPS, GROUPS - 1].map(|groups| tiles_of_a_head(queries, groups));
        let option =
            |large_heads| Self { large_heads, large: large_heads * large, small: (heads - large_heads) * small };
        (0..=heads).rev().map(option).min_by_key(|option| option.time(multiprocessors)).expect("there are options")
    }

    pub fn tiles(&self) -> usize {
        self.large + self.small
    }

    /// When the last tile ends, if each goes to the multiprocessor that is free first.
    pub fn time(&self, multiprocessors: usize) -> usize {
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

/// The tiles of one head, if each has so many warpgroups.
fn tiles_of_a_head(queries: &Packing, groups: usize) -> usize {
    queries.sequences().map(|rows| rows.len().div_ceil(groups * QUERIES)).sum()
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
