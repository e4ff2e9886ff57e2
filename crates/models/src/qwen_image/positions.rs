//! Rotary positions on three axes: frame, row and column.
//!
//! The image is frame 0, and references are the frames after it. Each is centred on the origin, so half its positions are
//! negative. The text runs along the diagonal, from just beyond the longest side of them all.

use super::config::{DitConfig, MAX_TEXT_TOKENS};
use crate::family::{Positions, Rotations};

/// The most tokens along a side that leave the longest text within diffusers' 4096 positions.
pub(super) const MAX_SIDE: usize = 2 * (4096 - MAX_TEXT_TOKENS);
const THETA: f32 = 10_000.0;

pub(super) struct Rope {
    /// For each axis, the angle that each of its pairs turns from one position to the next.
    rates: [Vec<f32>; 3],
}

impl Rope {
    pub fn new(config: &DitConfig) -> Self {
        let rates =
            |size: u16| (0..size).step_by(2).map(|i| THETA.powf(f32::from(i) / f32::from(size)).recip()).collect();
        Self { rates: config.axes_dims_rope.map(rates) }
    }

    /// See [`Denoiser::rotations`](crate::family::Denoiser::rotations).
    pub fn sequence(&self, Positions { references, patches, image, text_length }: &Positions) -> Rotations {
        let head_size = 2 * self.rates.iter().map(Vec::len).sum::<usize>();
        let mut values = Vec::with_capacity((image.len() + text_length) * head_size);
        let (mut first_token, mut first_text) = (0, 0);
        for (grid, frame) in references.iter().zip(1..).chain([(patches, 0u16)]) {
            let frame = self.along(0, frame.into()).collect();
            let (rows, cols) = (self.centred(1, grid.rows), self.centred(2, grid.cols));
            for token in (0..grid.count()).filter(|token| image.contains(&(first_token + token))) {
                for axis in [&frame, &rows[token / grid.cols], &cols[token % grid.cols]] {
                    values.extend_from_slice(axis);
                }
            }
            first_token += grid.count();
            first_text = first_text.max(grid.rows.max(grid.cols) / 2);
        }
        for token in 0..*text_length {
            values.extend((0..3).flat_map(|axis| self.along(axis, (first_text + token) as f32)));
        }
        Rotations { values, head_size }
    }

    /// The rotations of `count` positions along an axis, with 0 in their middle.
    fn centred(&self, axis: usize, count: usize) -> Vec<Vec<f32>> {
        (0..count).map(|index| self.along(axis, index as f32 - count.div_ceil(2) as f32).collect()).collect()
    }

    /// The cosine and sine of each of an axis's angles at `position`.
    fn along(&self, axis: usize, position: f32) -> impl Iterator<Item = f32> {
        self.rates[axis].iter().map(move |rate| position * rate).flat_map(|angle| [angle.cos(), angle.sin()])
    }
}
