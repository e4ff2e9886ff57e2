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

use std::ops::Range;

use omni_backend::{Backend, Precision, QkNormRope, Result, RopePairs, Tensor, Unscaled};

use crate::head_matrix::HeadMatrix;
use crate::{Arriving, Heads, Rank, Tokens, all_to_all, solo};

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

/// Computes a range of the columns of a QKV projection, for this rank's tokens. The columns are in the order of
/// [`Heads::weight_rows`].
pub type Project<'a, T> = Box<dyn Fn(Range<usize>) -> Result<Unscaled<T>> + 'a>;

/// Computes one member's columns of a QKV projection, normalised and rotated, as [`Backend::rotated_linear`] does.
pub type ProjectRotated<'a, T> = Box<dyn Fn(Option<&T>, Range<usize>, &QkNormRope<'_, T>) -> Result<T> + 'a>;

/// One stream of tokens entering attention. A dual-stream model has two, which attend together.
pub struct AttentionInput<'a, T> {
    /// The stream's projection.
    pub project: Project<'a, T>,
    /// The same together with its norm and rotation, if the two can be fused.
    pub project_rotated: Option<ProjectRotated<'a, T>>,
    /// Whether the projection may run [concurrently](Backend::concurrently) with another stream's.
    pub may_overlap: bool,
    /// The precision that the stream's output layer reads. The output comes in that or in the model's.
    pub wanted: Precision,
    /// The rotations of this rank's tokens.
    pub rotations: &'a T,
    /// Which rank holds which tokens.
    pub tokens: &'a Tokens,
    /// The stream's heads.
    pub layout: &'a HeadLayout<T>,
}

impl<'a, T: Tensor> AttentionInput<'a, T> {
    /// The same stream, whose projection is `qkv` and has been computed already.
    pub(crate) fn projected(&self, qkv: Unscaled<T>) -> Self {
        let project = Box::new(move |columns| Ok(qkv.slice_cols(columns)));
        Self { project, project_rotated: None, may_overlap: false, wanted: Precision::Model, ..*self }
    }

    /// The stream's queries, keys and values for the member that is so many `steps` on. They go to `out`, if that is given.
    pub(crate) fn rotated(&self, backend: &impl Backend<Tensor = T>, out: Option<&T>, steps: usize) -> Result<T> {
        let rope = self.layout.rope(self.tokens.ulysses.after(steps), self.rotations);
        let columns = self.layout.heads.qkv_columns(steps..steps + 1);
        match &self.project_rotated {
            Some(project) => project(out, columns, &rope),
            None => backend.qk_norm_rope(out, (self.project)(columns)?, &rope),
        }
    }

    /// The same for this rank's own heads, which are a whole round of steps on.
    pub(crate) fn own_rotated(&self, backend: &impl Backend<Tensor = T>, out: Option<&T>) -> Result<T> {
        self.rotated(backend, out, self.tokens.ulysses.size)
    }
}

/// Each input's attention output, with this rank's tokens in the rows and [`Heads::features`] in the columns. The tokens
/// must be neither [in chunks](Tokens::are_chunked) nor [common](Tokens::common).
pub fn attend<B: Backend>(
    rank: &Rank<B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
    causal: bool,
) -> Result<Vec<Arriving<B::Tensor>>> {
    let AttentionInput { ref project, wanted, rotations, tokens, layout, .. } = inputs[0];
    let heads = &layout.heads;
    if heads.ulysses.size > tokens.ulysses.size {
        return Ok(solo::attend_by_block(rank, inputs, causal)?.into_iter().map(Arriving::from).collect());
    }
    if layout.quantized && [inputs.len(), tokens.ulysses.size, tokens.ring.size] == [1; 3] {
        // With nothing to gather or send, one kernel can both rotate and quantise the projection.
        let (qkv, rope) = (project(0..heads.qkv_width(0))?, layout.rope(0, rotations));
        let for_fp8 = if wanted == Precision::Fp8 { 0..tokens.packing.rows() } else { 0..0 };
        let output = rank.backend.rope_quantized_attention(qkv, &rope, &tokens.packing, for_fp8)?;
        return Ok(vec![output.in_fp8.unwrap_or(output.values).into()]);
    }
    let matrix = HeadMatrix::new(rank, layout, inputs.iter().map(|input| input.tokens).collect());
    let qkv = all_to_all::scatter_heads(&matrix, inputs)?;
    Ok(matrix.attend(qkv, causal, wanted)?.into_iter().flatten().collect())
}
