//! Attention with a short text that is *common*: every member of the Ulysses group holds all its tokens.
//!
//! A short text's layers take as long as reading their weights, however its tokens are divided. So the members divide the weights
//! instead, as tensor-parallel ranks do:
//!
//! - Each projects only its own heads, which need no all-to-all. Their output goes to all the others.
//! - Each computes some of the feed-forward layer's hidden features, if they can be divided. The
//!   [terms of its output](crate::EnclosedSum) travel with the image's next exchange, so the text enters attention only after that
//!   has started.

use std::slice;

use omni_backend::{Backend, Error, Precision};

use crate::head_matrix::HeadMatrix;
use crate::{Arriving, AttentionInput, Rank, Tokens, all_to_all};

/// A [common](Tokens::common) text that cannot be read until the image's first exchange has started.
pub struct CommonText<'a, F> {
    /// Its tokens.
    pub tokens: &'a Tokens,
    /// Whether reading and projecting it may run [concurrently](Backend::concurrently) with the image's projection.
    pub may_overlap: bool,
    /// Reads it, and passes it to the function that this is given.
    pub enter: F,
}

/// Projects a text into the matrix that attention reads.
pub type FillText<'f, T> = &'f dyn Fn(&AttentionInput<'_, T>) -> omni_backend::Result<()>;

/// As [`attend`](crate::attend), for an `image` and a common `text`.
pub fn attend_with_common_text<B: Backend, E: From<Error>>(
    rank: &Rank<B>,
    image: &AttentionInput<'_, B::Tensor>,
    text: CommonText<'_, impl FnOnce(FillText<'_, B::Tensor>) -> Result<(), E>>,
) -> Result<Vec<Arriving<B::Tensor>>, E> {
    let matrix = HeadMatrix::new(rank, image.layout, vec![image.tokens, text.tokens]);
    let filled = matrix.empty()?;
    let fill_text = || (text.enter)(&|input| all_to_all::fill_own(&matrix, &filled, 1, input, &[]));
    all_to_all::scatter(&matrix, &filled, slice::from_ref(image), fill_text, text.may_overlap)?;
    rank.wait()?;
    Ok(matrix.attend(filled, false, Precision::Model)?.into_iter().flatten().collect())
}
