//! Rotary positions on three axes: sequence, row and column.
//!
//! With `L` the padded caption length, caption token `i` is at `(i + 1, 0, 0)`, a patch at `(L + 1, row, column)`
//! and an image pad at the origin. A prompt and its negative prompt can therefore place the same image differently.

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

    /// The rotations of the padded image and then of a caption padded to `caption` tokens, a head's worth each.
    pub fn rotations(&self, patches: Patches, caption: usize) -> Result<Vec<f32>> {
        if caption + 1 >= self.axes[0].len() {
            let problem = format!("the model has no positions for a prompt of {caption} tokens: shorten it");
            return Err(Error::InvalidJob(problem));
        }
        let image = (0..patches.count()).map(|index| [caption + 1, index / patches.cols, index % patches.cols]);
        let pads = std::iter::repeat_n([0; 3], padding(patches.count()));
        let mut rotations = Vec::new();
        for position in image.chain(pads).chain((1..=caption).map(|index| [index, 0, 0])) {
            self.axes.iter().zip(position).for_each(|(axis, index)| rotations.extend_from_slice(&axis[index]));
        }
        Ok(rotations)
    }
}

/// The pad tokens that follow `length` real ones.
pub(super) fn padding(length: usize) -> usize {
    length.next_multiple_of(SEQUENCE_MULTIPLE) - length
}
