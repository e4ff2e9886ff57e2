//! Attention with a short text that is *common*: every member of the Ulysses group holds all its tokens.
//!
//! A short text's layers take as long as reading their weights, however its tokens are divided. So the members divide the weights
//! instead, as tensor-parallel ranks do:
//!
//! - Each projects only its own heads, which need no all-to-all. Their output goes to all the others.
//! - Each computes some of the feed-forward layer's hidden features, if they can be divided. The
//!   [terms of its output](crate::EnclosedSum) travel with the image's next heads, so the text enters attention only after those
//!   have left.

use std::slice;

use omni_backend::{Backend, Precision, Result};

use crate::head_matrix::HeadMatrix;
use crate::{Arriving, AttentionInput, Rank, Tokens, all_to_all};

/// An image's heads on their way between the members, before those of a [common](Tokens::common) text are known.
pub struct Scattering<'a, B: Backend> {
    matrix: HeadMatrix<'a, B>,
    filled: B::Tensor,
}

impl<'a, B: Backend> Scattering<'a, B> {
    /// Projects the other members' heads of the `image`, and sends them.
    pub fn start(rank: &'a Rank<B>, image: &AttentionInput<'a, B::Tensor>, text: &'a Tokens) -> Result<Self> {
        let matrix = HeadMatrix::new(rank, image.layout, vec![image.tokens, text]);
        let filled = matrix.empty()?;
        all_to_all::send_halves(&matrix, &filled, slice::from_ref(image))?;
        Ok(Self { matrix, filled })
    }

    /// Projects this rank's own heads of the image or of the text. The two may be done [concurrently](Backend::concurrently).
    pub fn fill(&self, input: &AttentionInput<'_, B::Tensor>) -> Result<()> {
        all_to_all::fill_one(&self.matrix, &self.filled, usize::from(input.tokens.are_common), input)
    }

    /// What [`attend`](crate::attend) would return, once both have been [filled](Self::fill) in.
    pub fn attend(self) -> Result<Vec<Arriving<B::Tensor>>> {
        let Self { matrix, filled } = self;
        matrix.rank.wait()?;
        Ok(matrix.attend(filled, false, Precision::Model)?.into_iter().flatten().collect())
    }
}
