//! Attention over tokens that are spread across ranks (Jacobs et al., "DeepSpeed Ulysses", 2023).
//!
//! A rank starts with some tokens and all heads, and attends with all tokens and some heads:
//!
//! 1. It fills a [`HeadMatrix`] with its heads of every member's tokens: by an [all-to-all](crate::all_to_all), or in
//!    chunks by [gathering](crate::gathered) the tokens themselves.
//! 2. It attends, round the [`ring`](crate::ring) if there is one.
//! 3. It sends each member its tokens' outputs, which are [`Arriving`] until they are needed.
//!
//! A short text may be [common](crate::common_text) to the members instead.

use omni_backend::{Backend, Linear, Precision, QkNormRope, Result, RopePairs, Tensor, Unscaled, Update};

use crate::head_matrix::HeadMatrix;
use crate::{Arriving, Heads, QkvLayer, Rank, Tokens, all_to_all, solo};

/// An attention layer's heads, and what is done to them between the projection and the attention.
#[derive(Clone)]
pub struct HeadLayout<T> {
    /// This rank's heads, of which it has at least one.
    pub heads: Heads,
    /// See [`QkNormRope::weights`].
    pub norms: Option<T>,
    /// See [`QkNormRope::eps`].
    pub eps: f32,
    /// See [`QkNormRope::pairs`].
    pub pairs: RopePairs,
    /// Whether attention runs [in 8 bits](Backend::quantized_attention).
    pub quantized: bool,
}

impl<T> HeadLayout<T> {
    /// The norm and rotation of the heads that a member of the Ulysses group attends with.
    pub fn rope<'a>(&'a self, member: usize, rotations: &'a T) -> QkNormRope<'a, T> {
        let (&Self { eps, pairs, .. }, kv_heads) = (self, self.heads.attended_by(member).len());
        let (heads, weights) = (kv_heads * self.heads.queries_per_key, self.norms.as_ref());
        QkNormRope { heads, kv_heads, weights, eps, rotations, pairs }
    }
}

/// One stream of tokens entering attention. A dual-stream model has two, which attend together.
pub struct AttentionInput<'a, T> {
    /// This rank's tokens, as the projection reads them.
    pub x: &'a T,
    /// The stream's projection.
    pub layer: Box<dyn QkvLayer<T> + 'a>,
    /// Whether the projection may run [concurrently](Backend::concurrently) with another stream's.
    pub may_overlap: bool,
    /// The precision that the stream's output layer reads. The output comes in that or in the model's.
    pub wanted: Precision,
    /// The rotations of this rank's tokens.
    pub rotations: &'a T,
    /// From [`gather_rotations`](crate::gather_rotations). It is read only of the first input, and only if members are
    /// [gathered](Tokens::gathered_members).
    pub group_rotations: &'a [T],
    /// Which rank holds which tokens.
    pub tokens: &'a Tokens,
    /// The stream's heads.
    pub layout: &'a HeadLayout<T>,
}

impl<T: Tensor> AttentionInput<'_, T> {
    /// The whole projection of this rank's tokens.
    pub(crate) fn projected(&self, backend: &impl Backend<Tensor = T>) -> Result<Unscaled<T>> {
        let (updates, layer) = self.operands()?;
        backend.updated_unscaled(self.x, &layer, &updates)
    }

    /// The same, normalised and rotated, on a rank that attends with all the heads that it projects.
    pub(crate) fn rotated(&self, backend: &impl Backend<Tensor = T>) -> Result<T> {
        let (updates, layer) = self.operands()?;
        backend.rotated_linear(None, self.x, &layer, &updates, &self.layout.rope(0, self.rotations))
    }

    fn operands(&self) -> Result<(Vec<Update<T>>, Linear<T>)> {
        let columns = self.layout.heads.qkv_columns(1..self.layout.heads.ulysses.size + 1);
        Ok((self.layer.updates(self.x, None, &columns)?, self.layer.columns(columns)?))
    }
}

/// Each input's attention output, with this rank's tokens in the rows and [`Heads::features`] in the columns. The tokens
/// must be neither [in chunks](Tokens::are_chunked) nor [common](Tokens::common).
pub fn attend<B: Backend>(
    rank: &Rank<B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
    causal: bool,
) -> Result<Vec<Arriving<B::Tensor>>> {
    let AttentionInput { wanted, rotations, tokens, layout, .. } = inputs[0];
    if layout.heads.ulysses.size > tokens.ulysses.size {
        return Ok(solo::attend_by_block(rank, inputs, causal)?.into_iter().map(Arriving::from).collect());
    }
    if layout.quantized && [inputs.len(), tokens.ulysses.size, tokens.ring.size] == [1; 3] {
        // With nothing to gather or send, one kernel can both rotate and quantise the projection.
        let (qkv, rope) = (inputs[0].projected(&rank.backend)?, layout.rope(0, rotations));
        let for_fp8 = if wanted == Precision::Fp8 { 0..tokens.packing.rows() } else { 0..0 };
        let output = rank.backend.rope_quantized_attention(qkv, &rope, &tokens.packing, for_fp8)?;
        return Ok(vec![output.in_fp8.unwrap_or(output.values).into()]);
    }
    let matrix = HeadMatrix::new(rank, layout, inputs.iter().map(|input| input.tokens).collect());
    let qkv = all_to_all::scatter_heads(&matrix, inputs)?;
    Ok(matrix.attend(qkv, causal, wanted)?.into_iter().flatten().collect())
}
