//! Choosing among cuBLASLt's kernels on Hopper.
//!
//! Its first suggestion is the quickest of several hundred for most shapes. The two exceptions here come from timing them
//! all briefly, and the best few for long enough that the power limit sets the clock. Timing them at run time would take
//! seconds for each shape, and could choose differently from one launch to the next.

use cudarc::cublaslt::sys::{
    self, cublasLtClusterShape_t as Cluster, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulAlgoConfigAttributes_t as Attribute, cublasLtMatmulTile_t as TileId,
};
use omni_backend::Result;

use super::description::{ALL, Description};

/// The part of the result that one thread block computes: cuBLASLt's name for it, its outputs, and its rows.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Tile(TileId, usize, usize);

/// The tile that cuBLASLt suggests when none of its usual ones divides the rows well.
const SQUARE: Tile = Tile(TileId::CUBLASLT_MATMUL_TILE_192x192, 192, 192);
/// cuBLASLt has these tiles too, and never suggests them. The tokens of a 512x512 image and a short prompt just fill four.
const SNUG: [Tile; 2] =
    [Tile(TileId::CUBLASLT_MATMUL_TILE_128x264, 128, 264), Tile(TileId::CUBLASLT_MATMUL_TILE_128x272, 128, 272)];
/// A snug tile must save this share of the work.
const LEAST_SAVING: f64 = 0.05;
/// The largest tile whose kernel writes one result while it multiplies the next. That gains about 6% in a layer with
/// many rows and outputs and few inputs, unless a bias is added.
const OVERLAPPING: TileId = TileId::CUBLASLT_MATMUL_TILE_176x128;
/// A kernel's variants are numbered, and each tile has only some.
const VARIANTS: u32 = 8;

/// A product's dimensions, and the multiprocessors that it may use.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// Whether it has neither a bias nor an activation.
    pub plain: bool,
    pub multiprocessors: usize,
}

impl Problem {
    pub fn choose(self, description: &Description) -> Result<Algorithm> {
        // Each further suggestion takes time.
        let suggested = description.suggestions(if self.is_wide_and_shallow() { ALL } else { 1 })?;
        let first = suggested[0];
        let overlapping = suggested.into_iter().find(|other| has_tile(other, OVERLAPPING));
        let snug = || {
            let Tile(id, ..) = self.snug_tile().filter(|_| has_tile(&first, SQUARE.0))?;
            let shaped = with(first, Attribute::CUBLASLT_ALGO_CONFIG_TILE_ID, id as u32)?;
            allowed_variant(description, in_clusters(shaped, Cluster::CUBLASLT_CLUSTER_SHAPE_2x1x1)?)
        };
        Ok(overlapping.or_else(snug).unwrap_or(first))
    }

    fn is_wide_and_shallow(self) -> bool {
        self.plain && self.rows >= 4096 && self.inputs <= 4096 && self.outputs >= 2 * self.inputs
    }

    fn snug_tile(self) -> Option<Tile> {
        let snug = SNUG.into_iter().min_by_key(|&tile| self.work(tile))?;
        ((self.work(snug) as f64) < (1.0 - LEAST_SAVING) * self.work(SQUARE) as f64).then_some(snug)
    }

    /// The results that the busiest multiprocessor computes, including those in tiles that overhang the matrix.
    fn work(self, Tile(_, outputs, rows): Tile) -> usize {
        (self.outputs.div_ceil(outputs) * self.rows.div_ceil(rows)).div_ceil(self.multiprocessors) * outputs * rows
    }
}

/// The same kernel without clusters of thread blocks, if it has such a variant.
pub(super) fn without_clusters(description: &Description, algorithm: Algorithm) -> Algorithm {
    let alone = in_clusters(algorithm, Cluster::CUBLASLT_CLUSTER_SHAPE_1x1x1);
    alone
        .filter(|alone| description.allows(alone))
        .or_else(|| allowed_variant(description, alone?))
        .unwrap_or(algorithm)
}

fn in_clusters(algorithm: Algorithm, shape: Cluster) -> Option<Algorithm> {
    with(algorithm, Attribute::CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, shape as u16)
}

/// The first of a kernel's variants that can run the product.
fn allowed_variant(description: &Description, algorithm: Algorithm) -> Option<Algorithm> {
    let variant = |number| with(algorithm, Attribute::CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, number);
    (0..VARIANTS).filter_map(variant).find(|variant| description.allows(variant))
}

fn has_tile(algorithm: &Algorithm, tile: TileId) -> bool {
    attribute(algorithm, Attribute::CUBLASLT_ALGO_CONFIG_TILE_ID) == tile as u32
}

/// The value of one of a kernel's attributes that have 32 bits.
pub(super) fn attribute(algorithm: &Algorithm, attribute: Attribute) -> u32 {
    let (mut value, mut written) = (0u32, 0);
    // SAFETY: cuBLASLt checks the size against the attribute's.
    unsafe {
        sys::cublasLtMatmulAlgoConfigGetAttribute(
            algorithm,
            attribute,
            (&raw mut value).cast(),
            size_of_val(&value),
            &mut written,
        )
    };
    value
}

fn with<T>(mut algorithm: Algorithm, attribute: Attribute, value: T) -> Option<Algorithm> {
    // SAFETY: cuBLASLt checks the size against the attribute's, and copies the value.
    let status = unsafe {
        sys::cublasLtMatmulAlgoConfigSetAttribute(&mut algorithm, attribute, (&raw const value).cast(), size_of::<T>())
    };
    status.result().is_ok().then_some(algorithm)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snug_tile_is_taken_only_where_it_saves_work() {
        let snug =
            |rows, outputs| Problem { rows, inputs: 3840, outputs, plain: true, multiprocessors: 132 }.snug_tile();
        assert_eq!([snug(1056, 20480), snug(1088, 3840)], SNUG.map(Some));
        assert_eq!([snug(1120, 3840), snug(4224, 11520)], [None, None]);
    }

    #[test]
    fn results_are_overlapped_in_wide_layers_without_a_bias() {
        let overlaps = |rows, inputs, outputs, plain| {
            Problem { rows, inputs, outputs, plain, multiprocessors: 132 }.is_wide_and_shallow()
        };
        assert!(overlaps(8192, 3072, 9216, true) && overlaps(4096, 3072, 12288, true));
        assert!(
            !overlaps(8192, 3072, 9216, false)
                && !overlaps(1056, 3840, 20480, true)
                && !overlaps(8192, 12288, 3072, true)
        );
    }
}
