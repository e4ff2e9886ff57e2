//! Rotary positions. A picture's token is at (picture, row, column), counted from the top left, and the image that is drawn
//! is picture 0. Text is at 0 on those axes, and counts its tokens on a fourth if the model has one.

use crate::family::{Positions, Rotations};

const PICTURE_AXES: usize = 3;

#[derive(Clone)]
pub(super) struct Rope {
    /// For each axis, the angle that each of its pairs turns from one position to the next.
    rates: Vec<Vec<f64>>,
    /// Reference `k`, counting from 1, is at `k` times this on the first axis.
    reference_step: usize,
}

impl Rope {
    /// `axes` are the features of a head that each axis rotates.
    pub fn new(axes: &[u16], theta: f64, reference_step: usize) -> Self {
        let rates =
            |&size: &u16| (0..size).step_by(2).map(|i| theta.powf(f64::from(i) / f64::from(size)).recip()).collect();
        Self { rates: axes.iter().map(rates).collect(), reference_step }
    }

    /// See [`Denoiser::rotations`](crate::family::Denoiser::rotations).
    pub fn sequence(&self, Positions { references, patches, image, text_length }: &Positions) -> Rotations {
        let head_size = 2 * self.rates.iter().map(Vec::len).sum::<usize>();
        let mut values = Vec::with_capacity((image.len() + text_length) * head_size);
        let on_text_axis = |position| (PICTURE_AXES..self.rates.len()).flat_map(move |axis| self.along(axis, position));
        let (mut first_token, not_text): (_, Vec<_>) = (0, on_text_axis(0).collect());
        for (grid, number) in references.iter().zip(1..).chain([(patches, 0)]) {
            let table = |axis, count: usize| (0..count).map(|index| self.along(axis, index)).collect::<Vec<_>>();
            let (picture, rows, cols) =
                (self.along(0, number * self.reference_step), table(1, grid.rows), table(2, grid.cols));
            for token in (0..grid.count()).filter(|token| image.contains(&(first_token + token))) {
                for axis in [&picture, &rows[token / grid.cols], &cols[token % grid.cols], &not_text] {
                    values.extend_from_slice(axis);
                }
            }
            first_token += grid.count();
        }
        let in_no_picture: Vec<_> = (0..PICTURE_AXES).flat_map(|axis| self.along(axis, 0)).collect();
        for token in 0..*text_length {
            values.extend_from_slice(&in_no_picture);
            values.extend(on_text_axis(token));
        }
        Rotations { values, head_size }
    }

    /// The cosine and sine of each of an axis's angles at `position`. The angles are in f64, as in diffusers.
    fn along(&self, axis: usize, position: usize) -> Vec<f32> {
        let angles = self.rates[axis].iter().map(|rate| position as f64 * rate);
        angles.flat_map(|angle| [angle.cos() as f32, angle.sin() as f32]).collect()
    }
}
