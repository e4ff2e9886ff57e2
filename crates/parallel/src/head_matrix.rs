//! The matrix that a rank attends over.

use std::ops::Range;

use omni_backend::{Attention, AttentionOutput, Backend, Packing, Precision, Result, RopeJob, Tensor, Unscaled};

use crate::{HeadLayout, Rank, Tokens, ring};

/// Where each token lies in the matrix that has this rank's heads of the tokens of all members of its Ulysses group.
///
/// An *input* is one of the streams that attend together, by its index.
pub(crate) struct HeadMatrix<'a, B: Backend> {
    pub rank: &'a Rank<B>,
    /// That of any input, since all have the same heads.
    pub layout: &'a HeadLayout<B::Tensor>,
    pub inputs: Vec<&'a Tokens>,
    /// The rows: a piece for each sequence, within that for each input, and within that for each member.
    pieces: Packing,
}

impl<'a, B: Backend> HeadMatrix<'a, B> {
    pub fn new(rank: &'a Rank<B>, layout: &'a HeadLayout<B::Tensor>, inputs: Vec<&'a Tokens>) -> Self {
        let tokens = inputs[0];
        assert_eq!(layout.heads.ulysses.size, tokens.ulysses.size, "the heads and the tokens are shared differently");
        let mut matrix = Self { rank, layout, inputs, pieces: Packing::new([]) };
        matrix.pieces = Packing::new((0..tokens.sequences()).flat_map(|own| matrix.lengths(own, tokens.ring.me)));
        matrix
    }

    /// The place of an input in a sequence. Every other sequence has its inputs in reverse, so that the images of two
    /// guidance branches are neighbours and need no gathering. That changes the order of attention's sums, so with batch
    /// invariance all sequences are laid out like the first. The mapping is its own inverse.
    fn place_of(&self, sequence: usize, input: usize) -> usize {
        let like_first = sequence.is_multiple_of(2) || self.rank.backend.is_batch_invariant();
        if like_first { self.inputs.len() - 1 - input } else { input }
    }

    /// The lengths of one sequence's pieces, in the matrix of member `ring` of the ring.
    fn lengths(&self, sequence: usize, ring: usize) -> impl Iterator<Item = usize> {
        (0..self.inputs.len()).flat_map(move |place| {
            let tokens = self.inputs[self.place_of(sequence, place)];
            (0..tokens.ulysses.size).map(move |member| tokens.held(sequence, ring, member))
        })
    }

    /// The rows of the matrix that hold `rows` of a member's tokens of one input: a range for each sequence, with the same
    /// tokens' place among `rows`.
    pub fn rows(&self, input: usize, member: usize, rows: Range<usize>) -> Vec<[Range<usize>; 2]> {
        let (tokens, inputs) = (self.inputs[input], self.inputs.len());
        let (all, members) = (tokens.packing_of(member), tokens.ulysses.size);
        let of_sequence = |(sequence, among): (usize, Range<usize>)| {
            let piece = self.pieces.sequence((sequence * inputs + self.place_of(sequence, input)) * members + member);
            let first = piece.start + rows.start.saturating_sub(all.sequence(sequence).start);
            [first..first + among.len(), among]
        };
        let sliced = all.slice_rows(rows.clone());
        sliced.sequences().enumerate().filter(|(_, among)| !among.is_empty()).map(of_sequence).collect()
    }

    /// The rows that hold this rank's tokens of one input, in as few ranges as possible.
    pub fn runs(&self, input: usize) -> Vec<Range<usize>> {
        let tokens = self.inputs[input];
        let rows = self.rows(input, tokens.ulysses.me, 0..tokens.packing.rows());
        rows.chunk_by(|[a, _], [b, _]| a.end == b.start).map(|run| run[0][0].start..run[run.len() - 1][0].end).collect()
    }

    /// The views of `matrix` that hold `rows` of a member's tokens of one input.
    pub fn pieces(&self, matrix: &B::Tensor, input: usize, member: usize, rows: Range<usize>) -> Vec<B::Tensor> {
        self.rows(input, member, rows).into_iter().map(|[rows, _]| matrix.slice_rows(rows)).collect()
    }

    /// Room for the queries, keys and values.
    pub fn empty(&self) -> Result<B::Tensor> {
        let heads = &self.layout.heads;
        self.rank.backend.empty(self.pieces.rows(), heads.qkv_width(heads.ulysses.me), Precision::Model)
    }

    /// Normalises and rotates this rank's heads of some tokens into their places in `matrix`.
    pub fn fill(&self, matrix: &B::Tensor, projections: &[Projected<'_, B::Tensor>]) -> Result<()> {
        let mut jobs = Vec::new();
        for Projected { input, member, rows, qkv, rotations, layout } in projections {
            jobs.extend(self.rows(*input, *member, rows.clone()).into_iter().map(|[place, among]| RopeJob {
                out: matrix.slice_rows(place),
                rows: rows.start + among.start..rows.start + among.end,
                qkv: qkv.slice_rows(among),
                op: layout.rope(layout.heads.ulysses.me, rotations),
            }));
        }
        self.rank.backend.qk_norm_ropes(&jobs)
    }

    /// Attention over the filled matrix `qkv`, with some of this rank's `key_heads`. It may round the rows `for_fp8`.
    pub fn attend_with(
        &self,
        qkv: &B::Tensor,
        key_heads: Range<usize>,
        causal: bool,
        for_fp8: Range<usize>,
    ) -> Result<AttentionOutput<B::Tensor>> {
        if key_heads.is_empty() {
            return Ok(qkv.slice_cols(0..0).into());
        }
        let (HeadLayout { heads, quantized, .. }, tokens) = (self.layout, self.inputs[0]);
        let packing = |ring| Packing::new((0..tokens.sequences()).map(|own| self.lengths(own, ring).sum()));
        let packings: Vec<_> = (0..tokens.ring.size).map(packing).collect();
        let own_heads = heads.attended_by(tokens.ulysses.me).len() * heads.queries_per_key;
        let all = Attention::over(qkv, own_heads, heads.size, &packings[tokens.ring.me], causal);
        let [k, v] = [&all.k, &all.v].map(|x| x.slice_cols(key_heads.start * heads.size..key_heads.end * heads.size));
        let op = Attention { q: all.q.slice_cols(heads.query_features(key_heads)), k, v, ..all };
        match tokens.ring.size {
            1 => ring::attend_alone(&self.rank.backend, &op, *quantized, for_fp8),
            _ => Ok(ring::attend(self.rank, tokens.ring, op, &packings, *quantized)?.into()),
        }
    }
}

/// This rank's heads of some `rows` of a `member`'s tokens of one `input`, as they leave the projection.
pub(crate) struct Projected<'a, T> {
    pub input: usize,
    pub member: usize,
    pub rows: Range<usize>,
    pub qkv: Unscaled<T>,
    /// Those of all the member's tokens.
    pub rotations: &'a T,
    pub layout: &'a HeadLayout<T>,
}
