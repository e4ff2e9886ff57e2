//! Rotary positions on three axes: sequence, row and column.
//!
//! With `L` the padded caption length, caption token `i` is at `(i + 1, 0, 0)`, a patch at `(L + 1, row, column)`
//! and an image pad at the origin. A prompt and its negative prompt can therefore place the same image differently.

use super::config::{DitConfig, SEQUENCE_MULTIPLE};
use crate::family::{Positions, Rotations};
use crate::{Error, Result};

pub(super) struct Rope {
    /// For each axis and position, the cosine and sine of each of the axis's angles.
    axes: [Vec<Vec<f32>>; 3],
}

impl Rope {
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

    /// The table for a whole padded caption of `length` tokens.
    pub fn caption(&self, length: usize) -> Rotations {
        self.table((0..length).map(caption_position))
    }

    /// See [`Denoiser::rotations`](crate::family::Denoiser::rotations).
    pub fn sequence(&self, Positions { patches, text_length, image, .. }: &Positions) -> Rotations {
        let patch_position = |index| [text_length + 1, index / patches.cols, index % patches.cols];
        let image = image.clone().map(|index| if index < patches.count() { patch_position(index) } else { [0; 3] });
        self.table(image.chain((0..*text_length).map(caption_position)))
    }

    fn table(&self, positions: impl Iterator<Item = [usize; 3]>) -> Rotations {
        let head_size = self.axes.iter().map(|axis| axis[0].len()).sum::<usize>();
        let mut values = Vec::with_capacity(positions.size_hint().0 * head_size);
        for position in positions {
            self.axes.iter().zip(position).for_each(|(axis, index)| values.extend_from_slice(&axis[index]));
        }
        Rotations { values, head_size }
    }
}

fn caption_position(index: usize) -> [usize; 3] {
    [index + 1, 0, 0]
}
