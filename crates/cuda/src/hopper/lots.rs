//! Dividing attention's last tiles along their keys, for `kernels/hopper/lots.cuh`.

use std::{array, iter};

use omni_backend::Packing;

use super::tiles::{GROUPS, QUERIES, TILE_QUERIES, TILE_TIMES};

/// The keys of a key block.
pub(super) const KEYS: usize = 64;
const MOST_LOTS: usize = 144;
/// The room for every lot's `Handover`s, of which each warp that computes has one.
pub(super) const HANDOVER_BYTES: usize = MOST_LOTS * 4 * GROUPS * 4608;
/// With fewer key blocks in a tile, handing its sums over takes longer than evening out the work gains.
const LEAST_TILE_BLOCKS: usize = 16;
/// A shorter piece at a tile's edge goes to the lot that has the rest of the tile.
const LEAST_PIECE_BLOCKS: usize = 2;
/// One thread block adds up all of a tile's pieces, so there are not many more than these.
const LOTS_PER_TILE: usize = 4;
/// The key blocks, of 32 KiB each, that are expected to stay in L2.
const MOST_CACHED_BLOCKS: usize = 640;
/// Lots are put in step only if that keeps so many percent of them.
const LEAST_IN_STEP: usize = 85;
/// What starting a further piece and handing it over add to a lot's time, in key blocks. Adding up a piece takes one more.
const HANDOVER_BLOCKS: usize = 3;

/// Mirrors `Cut` in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
struct Cut {
    tile: u16,
    block: u16,
}

/// Mirrors `Lots` in the kernel.
#[repr(C)]
pub(super) struct Lots {
    handovers: u64,
    duets: i32,
    first_tile: i32,
    count: i32,
    cuts: [Cut; MOST_LOTS + 1],
}

/// Which of attention's tiles are claimed whole, and the lots of the others.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Division {
    /// The [duets](Self::with_duets), which are claimed before the rest.
    pub duets: usize,
    whole_tiles: usize,
    /// Where each lot starts, and then where the last one ends.
    cuts: Vec<Cut>,
}

/// A large tile.
#[derive(Clone, Copy)]
struct Tile {
    blocks: usize,
    /// One of [`TILE_TIMES`], since a sequence's last tile may leave warpgroups idle.
    time: usize,
}

impl Division {
    /// So many `tiles`, all claimed whole.
    pub fn none(tiles: usize) -> Self {
        Self { duets: 0, whole_tiles: tiles, cuts: vec![Cut::default()] }
    }

    /// One sequence whose last few rows are in *duets*: tiles of two heads, each with a warpgroup. That halves the count of those
    /// short tiles, and so may save a wave. Also returns the rows before them, which are in whole large tiles.
    ///
    /// `None` if one warpgroup cannot take those last rows, or the `heads` are odd.
    pub fn with_duets(queries: &Packing, heads: usize) -> Option<(Self, Packing)> {
        let (tiles, left) = (queries.rows() / TILE_QUERIES, queries.rows() % TILE_QUERIES);
        let suits = queries.sequences().len() == 1 && (1..=QUERIES).contains(&left) && heads.is_multiple_of(2);
        suits.then(|| (Self { duets: heads / 2, ..Self::none(heads * tiles) }, Packing::new([tiles * TILE_QUERIES])))
    }

    /// The large tiles of so many `heads`, with the last wave and perhaps the whole one before it in lots. Also returns when the last
    /// lot ends, in the unit of [`TILE_TIMES`].
    ///
    /// `None` if the sequences are too short, or so unlike that the thread blocks would not come to the lots together.
    pub fn new(queries: &Packing, keys: &Packing, heads: usize, multiprocessors: usize) -> Option<(Self, usize)> {
        let lengths = queries.sequences().zip(keys.sequences()).filter(|(queries, _)| !queries.is_empty());
        let sequences: Vec<_> = lengths.map(|(queries, keys)| (queries.len(), keys.len().div_ceil(KEYS))).collect();
        let most = sequences.iter().map(|&(_, blocks)| blocks).max().filter(|&most| most <= u16::MAX.into())?;
        if sequences.iter().any(|&(_, blocks)| blocks < LEAST_TILE_BLOCKS.max(most - most / 8)) {
            return None;
        }
        let of_head = |(rows, blocks): (usize, usize)| {
            let groups = rows.div_ceil(QUERIES);
            (0..groups)
                .step_by(GROUPS)
                .map(move |first| Tile { blocks, time: TILE_TIMES[(groups - first).min(GROUPS)] })
        };
        let all: Vec<_> = sequences.iter().flat_map(|&own| iter::repeat_n(own, heads)).flat_map(of_head).collect();
        let multiprocessors = multiprocessors.min(MOST_LOTS);
        // Lots start at different keys, so L2 must hold all the keys of their heads. Otherwise each lot reads them from memory.
        let fit_l2 = |tiles: usize| tiles * heads * sequences.len() * most <= MOST_CACHED_BLOCKS * all.len();
        let whole_waves = all.len().div_ceil(multiprocessors) - 1;
        let one_fewer = (all.len() / multiprocessors).saturating_sub(1);
        let waves = if fit_l2(all.len() - one_fewer * multiprocessors) { one_fewer } else { whole_waves };
        let tiles = &all[waves * multiprocessors..];
        let most_lots = multiprocessors.min(LOTS_PER_TILE * tiles.len());
        // With equally many lots in each tile, those of one head read the same keys at the same time.
        let in_step = most_lots - most_lots % tiles.len();
        let lots = if fit_l2(tiles.len()) || 100 * in_step < LEAST_IN_STEP * most_lots { most_lots } else { in_step };
        let work: usize = tiles.iter().map(Tile::work).sum();
        let handing_over = (HANDOVER_BLOCKS + lots.div_ceil(tiles.len())) * TILE_TIMES[GROUPS];
        let time = waves * TILE_TIMES[GROUPS] + (work / lots + handing_over) / most;
        let cuts = cuts(tiles, (0..=lots).map(|lot| work * lot / lots));
        Some((Self { duets: 0, whole_tiles: all.len() - tiles.len(), cuts }, time))
    }

    /// The duets, the whole tiles and the lots.
    pub fn claims(&self) -> usize {
        self.duets + self.whole_tiles + self.cuts.len() - 1
    }

    /// The kernel's operand. `handovers` is the address of [`HANDOVER_BYTES`] that had every bit set at first.
    pub fn lots(&self, handovers: u64) -> Lots {
        let cuts = array::from_fn(|index| self.cuts.get(index).copied().unwrap_or_default());
        let [duets, first_tile, count] =
            [self.duets, self.whole_tiles, self.cuts.len() - 1].map(|number| number as i32);
        Lots { handovers, duets, first_tile, count, cuts }
    }
}

impl Tile {
    fn work(&self) -> usize {
        self.blocks * self.time
    }
}

/// The cuts that are nearest to these rising `amounts` of the work of `tiles`. No two are the same.
fn cuts(tiles: &[Tile], amounts: impl Iterator<Item = usize>) -> Vec<Cut> {
    let (mut tile, mut before) = (0, 0);
    let nearest = |amount: usize| {
        while amount > before + tiles[tile].work() {
            (tile, before) = (tile + 1, before + tiles[tile].work());
        }
        let Tile { blocks, time } = tiles[tile];
        match (amount - before + time / 2) / time {
            block if block + LEAST_PIECE_BLOCKS > blocks => Cut { tile: tile as u16 + 1, block: 0 },
            block => Cut { tile: tile as u16, block: if block < LEAST_PIECE_BLOCKS { 0 } else { block as u16 } },
        }
    };
    let mut cuts: Vec<_> = amounts.map(nearest).collect();
    cuts.dedup();
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divided(queries: &[usize], keys: &[usize], heads: usize, multiprocessors: usize) -> Option<(Division, usize)> {
        let [queries, keys] = [queries, keys].map(|lengths| Packing::new(lengths.iter().copied()));
        Division::new(&queries, &keys, heads, multiprocessors)
    }

    #[test]
    fn lots_follow_each_other_from_the_last_whole_tile_to_the_end() {
        for (rows, keys) in (1..9000).step_by(317).flat_map(|rows| [961, 4128, 16400].map(|keys| (rows, keys))) {
            for (heads, multiprocessors) in [(1, 132), (7, 116), (30, 132), (5, 1), (24, 160)] {
                let (Division { whole_tiles, cuts, .. }, _) =
                    divided(&[0, rows], &[5, keys], heads, multiprocessors).unwrap();
                let end = Cut { tile: (heads * rows.div_ceil(GROUPS * QUERIES) - whole_tiles) as u16, block: 0 };
                assert_eq!([cuts[0], cuts[cuts.len() - 1]], [Cut::default(), end]);
                assert!(cuts.is_sorted_by(|a, b| a < b) && cuts.len() - 1 <= multiprocessors.min(MOST_LOTS));
                assert!(cuts.iter().all(|cut| usize::from(cut.block) + LEAST_PIECE_BLOCKS <= keys.div_ceil(KEYS)));
            }
        }
    }

    #[test]
    fn lots_are_equal_in_time_rather_than_in_keys() {
        let (Division { whole_tiles, cuts, .. }, _) = divided(&[192 + 128], &[6400], 1, 2).unwrap();
        assert_eq!((whole_tiles, cuts[1]), (0, Cut { tile: 0, block: 87 }));
    }

    #[test]
    fn lots_keep_to_few_heads_or_in_step_if_all_their_keys_would_not_fit_l2() {
        let whole_and_lots = |rows, keys, multiprocessors| {
            let (Division { whole_tiles, cuts, .. }, _) = divided(&[rows], &[keys], 6, multiprocessors).unwrap();
            (whole_tiles, cuts.len() - 1)
        };
        assert_eq!([4128, 16_400].map(|keys| whole_and_lots(15_168, keys, 132)), [(264, 132), (396, 132)]);
        assert_eq!([4128, 16_400].map(|keys| whole_and_lots(1152, keys, 116)), [(0, 116), (0, 108)]);
    }

    #[test]
    fn short_or_unlike_sequences_are_not_divided() {
        let is_divided = |keys: [usize; 2]| divided(&[500; 2], &keys, 8, 132).is_some();
        assert_eq!([[4100, 4200], [960, 960], [4100, 1100], [4100, 0]].map(is_divided), [true, false, false, false]);
    }
}
