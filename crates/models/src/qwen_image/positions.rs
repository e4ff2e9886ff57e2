//! Rotary positions on three axes: frame, row and column.
//!
//! The image is centred on the origin, so half its positions are negative. The text runs along the diagonal, from just
//! beyond the image's longer side.

use std::ops::Range;

use omni_backend::Patches;

use super::config::{DitConfig, MAX_TEXT_TOKENS};

/// The most tokens along a side that leave the longest text within diffusers' 4096 positions.
pub(super) const MAX_SIDE: usize = 2 * (4096 - MAX_TEXT_TOKENS);
const THETA: f32 = 10_000.0;

pub(super) struct Positions {
    /// For each axis, the angle that each of its pairs turns from one position to the next.
    rates: [Vec<f32>; 3],
}

impl Positions {
    pub fn new(config: &DitConfig) -> Self {
        let rates =
            |size: u16| (0..size).step_by(2).map(|i| THETA.powf(f32::from(i) / f32::from(size)).recip()).collect();
        Self { rates: config.axes_dims_rope.map(rates) }
    }

    /// The rotations of some of the image's tokens.
    pub fn image(&self, tokens: Range<usize>, patches: Patches) -> Vec<f32> {
        let centred = |axis, count: usize| -> Vec<Vec<f32>> {
            (0..count).map(|index| self.along(axis, index as f32 - count.div_ceil(2) as f32).collect()).collect()
        };
        let (frame, rows, cols) = (self.along(0, 0.0).collect(), centred(1, patches.rows), centred(2, patches.cols));
        let mut rotations = Vec::with_capacity(tokens.len() * 2 * self.rates.iter().map(Vec::len).sum::<usize>());
        for token in tokens {
            for axis in [&frame, &rows[token / patches.cols], &cols[token % patches.cols]] {
                rotations.extend_from_slice(axis);
            }
        }
        rotations
    }

    /// The rotations of some of the text's tokens.
    pub fn text(&self, tokens: Range<usize>, patches: Patches) -> Vec<f32> {
        let first = patches.rows.max(patches.cols) / 2;
        tokens.flat_map(|token| (0..3).flat_map(move |axis| self.along(axis, (first + token) as f32))).collect()
    }

    fn along(&self, axis: usize, position: f32) -> impl Iterator<Item = f32> {
        self.rates[axis].iter().map(move |rate| position * rate).flat_map(|angle| [angle.cos(), angle.sin()])
    }
}
