//! Attention's output on its way back to the rank that holds its tokens.

use omni_backend::{Backend, Precision, Result, Tensor};

use crate::{ExchangeId, Rank};

/// Attention's output for some of this rank's tokens, of which other ranks' heads may still be on their way.
pub struct Arriving<T> {
    /// Its rows and columns.
    shape: [usize; 2],
    /// The rectangles that it is made of, each with its first row and column.
    pub(crate) pieces: Vec<([usize; 2], T)>,
    pub(crate) exchange: ExchangeId,
}

impl<T: Tensor> From<T> for Arriving<T> {
    fn from(output: T) -> Self {
        let shape = [output.rows(), output.cols()];
        Self { pieces: vec![([0, 0], output)], ..Self::new(shape) }
    }
}

impl<T: Tensor> Arriving<T> {
    /// An output of this `shape` that has no pieces yet.
    pub(crate) fn new(shape: [usize; 2]) -> Self {
        Self { shape, pieces: Vec::new(), exchange: ExchangeId::default() }
    }

    /// The whole output. Work that is enqueued before this call hides the exchange.
    pub fn wait(self, rank: &Rank<impl Backend<Tensor = T>>) -> Result<T> {
        rank.backend.side_by_side(&self.wait_for_pieces(rank)?)
    }

    /// The same in pieces that have all its rows, from left to right. A layer that [reads those](Backend::linear_of_pieces) may save a copy.
    pub fn wait_for_pieces(self, rank: &Rank<impl Backend<Tensor = T>>) -> Result<Vec<T>> {
        let Self { shape: [rows, cols], mut pieces, exchange } = self;
        rank.wait_for(exchange)?;
        if rows * cols > 0 && pieces.iter().all(|(_, piece)| piece.rows() == rows) {
            pieces.sort_by_key(|&([_, left], _)| left);
            return Ok(pieces.into_iter().map(|(_, piece)| piece).collect());
        }
        let whole = rank.backend.empty(rows, cols, Precision::Model)?;
        let place = |([top, left], piece): ([usize; 2], T)| {
            (whole.slice_rows(top..top + piece.rows()).slice_cols(left..left + piece.cols()), piece)
        };
        rank.backend.copy(&pieces.into_iter().map(place).collect::<Vec<_>>())?;
        Ok(vec![whole])
    }
}
