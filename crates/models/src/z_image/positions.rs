//! Rotary positions on three axes: sequence, row and column.
//!
//! With `L` the padded caption length, caption token `i` is at `(i + 1, 0, 0)`, a patch at `(L + 1, row, column)`
//! and an image pad at the origin. A prompt and its negative prompt can therefore place the same image differently.

use std::ops::Range;

use omni_backend::Patches;

use super::config::{DitConfig, SEQUENCE_MULTIPLE};
use crate::{Error, Result};

pub(super) struct Positions {
    /// For each axis and position, the cosine and sine of each of the axis's angles.
    axes: [Vec<Vec<f32>>; 3],
}

impl Positions {
    pub fn new(config: &DitConfig) -> Self {
        let axis = |axis: usize| {
            let size = config.axes_dims[axis];
            let rate = |i: u16| config.rope_theta.powf(f64::from(i) / f64::from(size)).recip();
            let rates: Vec<f64> = (0..size).step_by(2).map(rate).collect();
            let rotations = |position: u16| {
                let angles = rates.iter().map(|rate| (f64::from(position) * rate) as f32);
                angles.flat_map(|angle| [angle.cos(), angle.sin()]).collect()
            };
            (0..config.axes_lens[axis]).map(rotations).collect()
        };
        Self { axes: std::array::from_fn(axis) }
    }

    /// Refuses a caption that, once padded, would put the image beyond the last position.
    pub fn check_caption(&self, length: usize) -> Result<()> {
        if length.next_multiple_of(SEQUENCE_MULTIPLE) + 1 < self.axes[0].len() {
            return Ok(());
        }
        Err(Error::InvalidJob(format!("the model has no positions for a prompt of {length} tokens: shorten it")))
    }

    /// The rotations of some of the padded image's tokens, after a caption padded to `caption` tokens.
    pub fn image(&self, tokens: Range<usize>, patches: Patches, caption: usize) -> Vec<f32> {
        let position = |index| [caption + 1, index / patches.cols, index % patches.cols];
        self.rotations(tokens.map(|index| if index < patches.count() { position(index) } else { [0; 3] }))
    }

    /// The rotations of some of the padded caption's tokens.
    pub fn caption(&self, tokens: Range<usize>) -> Vec<f32> {
        self.rotations(tokens.map(|index| [index + 1, 0, 0]))
    }

    fn rotations(&self, positions: impl ExactSizeIterator<Item = [usize; 3]>) -> Vec<f32> {
        let mut rotations =
            Vec::with_capacity(positions.len() * self.axes.iter().map(|axis| axis[0].len()).sum::<usize>());
        for position in positions {
            self.axes.iter().zip(position).for_each(|(axis, index)| rotations.extend_from_slice(&axis[index]));
        }
        rotations
    }
}
