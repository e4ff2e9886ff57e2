//! The operands with which adapters change a linear layer, each for some rows of a packed batch.
//!
//! An adapter's change to a weight is never added to it. The layer's input is first [shrunk](Shrink) to a few columns, and
//! those are then expanded into an [`Update`] of the layer's product (Chen et al., "Punica", 2023).

use std::ops::Range;

use crate::Tensor;

/// An adapter's ranks are padded with zeros to a multiple of this.
pub const RANK_ALIGNMENT: usize = 8;

/// The first half of an adapter's work on a layer: `scale * down(x)`, for some rows of the layer's input `x`.
#[derive(Clone, Debug)]
pub struct Shrink<T> {
    /// The rows of `x`.
    pub rows: Range<usize>,
    /// What each row is multiplied by.
    pub down: Down<T>,
    /// The adapter's strength.
    pub scale: f32,
}

/// A linear map from a layer's input to the columns that an adapter's [`Update`]s read.
#[derive(Clone, Debug)]
pub enum Down<T> {
    /// `[rank, inputs]`: LoRA's A. The input may be in FP8.
    Matrix(T),
    /// The first factor of a Kronecker product. The input is cut into runs of columns, and each run of the result is a
    /// weighted sum of them, padded with zeros to a multiple of [`RANK_ALIGNMENT`].
    Mix {
        /// `[runs of the result, runs of the input]`.
        weights: T,
        /// The columns in a run of the input.
        run: usize,
        /// Where a tensor-parallel rank's share starts among the layer's inputs. Those outside it count as zero.
        first_input: usize,
    },
}

impl<T> Down<T> {
    /// The same map, with its matrix converted.
    pub fn map<U>(&self, convert: impl FnOnce(&T) -> U) -> Down<U> {
        match self {
            Self::Matrix(matrix) => Down::Matrix(convert(matrix)),
            &Self::Mix { ref weights, run, first_input } => Down::Mix { weights: convert(weights), run, first_input },
        }
    }

    /// The columns of the result, given a function that counts the `rows` of the matrix.
    pub fn width_by(&self, rows: impl FnOnce(&T) -> usize) -> usize {
        match self {
            Self::Matrix(matrix) => rows(matrix),
            Self::Mix { weights, run, .. } => rows(weights) * run.next_multiple_of(RANK_ALIGNMENT),
        }
    }
}

impl<T: Tensor> Down<T> {
    /// The columns of the result.
    pub fn width(&self) -> usize {
        self.width_by(Tensor::rows)
    }

    /// The map of only these `inputs`, with the others counted as zero.
    pub fn slice_inputs(&self, inputs: Range<usize>) -> Self {
        match self {
            Self::Matrix(matrix) => Self::Matrix(matrix.slice_cols(inputs)),
            &Self::Mix { ref weights, run, first_input } => {
                Self::Mix { weights: weights.clone(), run, first_input: first_input + inputs.start }
            }
        }
    }
}

/// The second half: `shrunk upᵀ`, which is added to a rectangle of the layer's product before any activation.
#[derive(Clone, Debug)]
pub struct Update<T> {
    /// The rectangle's first row.
    pub first_row: usize,
    /// The rectangle's first column.
    pub first_output: usize,
    /// `[rows, rank]`: columns of a [`Shrink`]'s result.
    pub shrunk: T,
    /// `[outputs, rank]`: LoRA's B.
    pub up: T,
}

impl<T: Tensor> Update<T> {
    /// The rectangle's rows.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.shrunk.rows()
    }

    /// The rectangle's columns.
    pub fn outputs(&self) -> Range<usize> {
        self.first_output..self.first_output + self.up.rows()
    }

    /// The update of the layer that gives only these `outputs`, if it touches any of them.
    pub fn within(&self, outputs: &Range<usize>) -> Option<Self> {
        let (start, end) = (outputs.start.max(self.first_output), outputs.end.min(self.outputs().end));
        (start < end).then(|| Self {
            first_output: start - outputs.start,
            up: self.up.slice_rows(start - self.first_output..end - self.first_output),
            ..self.clone()
        })
    }
}
