//! Cutting a rank's tokens into chunks, so that one chunk travels while the next is computed.
//!
//! Smaller products are less efficient, so chunks pay only where traffic is heavy. The [planner](crate::plan) weighs the two,
//! and its answer is one number, [`chunk_tokens`](Config::chunk_tokens), from which every rank derives the same chunks.

use std::ops::Range;

use omni_core::DiffusionParallelConfig as Config;

/// With more, the products lose more than the exchanges gain.
const MOST_CHUNKS: usize = 3;
/// A sequence [splits its heads](splits_heads) once a rank holds this many times `chunk_tokens` of it. A shorter one's attention
/// hides too little, and the first chunk's output would wait behind the other chunks'.
const LONG_SEQUENCE: usize = 16;
/// The rows of a GEMM's tile. Chunks that are long enough end on a multiple.
const TILE_ROWS: usize = 128;

/// How many chunks so many `rows` make.
pub(crate) fn count(config: &Config, rows: usize) -> usize {
    config.chunk_tokens.and_then(|each| rows.checked_div(each)).unwrap_or(1).clamp(1, MOST_CHUNKS)
}

/// [`count`] for the `rows` of the busiest member of a Ulysses group.
pub(crate) fn ulysses_count(config: &Config, rows: usize) -> usize {
    if config.gathers_chunks() { count(config, rows) } else { 1 }
}

/// Whether a sequence attends with half its heads at a time, so that the first half's output travels while the second attends.
/// The busiest member of a Ulysses group has so many `rows` of it. A ring needs the links for its keys during attention.
pub(crate) fn splits_heads(config: &Config, rows: usize) -> bool {
    let is_long = config.chunk_tokens.is_some_and(|each| rows / LONG_SEQUENCE >= each);
    is_long && ulysses_count(config, rows) > 1 && config.ring_degree == 1
}

/// The rows of each of `count` chunks.
pub(crate) fn cut(rows: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let unit = if rows >= count * TILE_ROWS { TILE_ROWS } else { 1 };
    let start = move |chunk: usize| (rows * chunk / count + unit / 2) / unit * unit;
    (0..count).map(move |chunk| start(chunk)..if chunk + 1 == count { rows } else { start(chunk + 1) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_cover_the_rows_in_order_and_end_on_tiles() {
        for (rows, count) in (0..700).flat_map(|rows| (1..=MOST_CHUNKS).map(move |count| (rows, count))) {
            assert!(cut(rows, count).count() == count && cut(rows, count).flatten().eq(0..rows));
        }
        assert_eq!(cut(2064, 3).collect::<Vec<_>>(), [0..640, 640..1408, 1408..2064]);
    }

    #[test]
    fn there_are_chunks_only_where_they_are_asked_for_and_filled() {
        let config = |chunk_tokens, ulysses_degree| Config { chunk_tokens, ulysses_degree, ..Config::SINGLE };
        assert_eq!([0, 199, 200, 300, 9000].map(|rows| count(&config(Some(100), 1), rows)), [1, 1, 2, 3, 3]);
        assert_eq!([None, Some(0)].map(|least| count(&config(least, 1), 9000)), [1, 1]);
        assert_eq!([1, 2, 4, 5].map(|members| ulysses_count(&config(Some(100), members), 200)), [1, 2, 2, 1]);
    }

    #[test]
    fn only_a_long_sequence_in_chunks_splits_its_heads() {
        let slow = Config { chunk_tokens: Some(256), ulysses_degree: 2, ..Config::SINGLE };
        assert_eq!([4095, 4096].map(|rows| splits_heads(&slow, rows)), [false, true]);
        let others = [
            Config { chunk_tokens: Some(0), ..slow },
            Config { ring_degree: 2, ..slow },
            Config { ulysses_degree: 5, ..slow },
        ];
        assert!(others.iter().all(|config| !splits_heads(config, 9000)));
    }
}
