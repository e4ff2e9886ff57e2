//! The matrix that a rank attends over.

use std::ops::Range;

use omni_backend::{Attention, AttentionOutput, Backend, Packing, Precision, QkNormRope, Result, Tensor};

use crate::qkv::Part;
use crate::{HeadLayout, Rank, Tokens, ring};

/// Where each token lies in the matrix that has this rank's heads of the tokens of all members of its Ulysses group.
///
/// An *input* is one of the streams that attend together, by its index.
pub(crate) struct HeadMatrix<'a, B: Backend> {
    pub rank: &'a Rank<B>,
    /// That of any input, since all have the same heads.
    pub layout: &'a HeadLayout<B::Tensor>,
    pub inputs: Vec<&'a Tokens>,
    /// The rows: a piece for each sequence, within that for each input, and within that for each member. Members start
    /// with the one after this rank, so each rank has an order of its own, in which it comes last.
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

    /// The place of an input in a sequence. The text comes first, so that with Ulysses the matrix ends with this rank's own image
    /// tokens, which may attend late.
    ///
    /// Without Ulysses, every other sequence has its inputs in reverse, so that the images of two guidance branches are neighbours
    /// and need no gathering. That changes the order of attention's sums, so with batch invariance all sequences are laid out like
    /// the first. The mapping is its own inverse.
    fn place_of(&self, sequence: usize, input: usize) -> usize {
        let may_reverse = self.inputs[0].ulysses.size == 1 && !self.rank.backend.is_batch_invariant();
        let like_first = sequence.is_multiple_of(2) || !may_reverse;
        if like_first { self.inputs.len() - 1 - input } else { input }
    }

    /// The lengths of one sequence's pieces, in the matrix of member `ring` of the ring.
    fn lengths(&self, sequence: usize, ring: usize) -> impl Iterator<Item = usize> {
        (0..self.inputs.len()).flat_map(move |place| {
            let tokens = self.inputs[self.place_of(sequence, place)];
            (1..=tokens.ulysses.size).map(move |steps| tokens.held(sequence, ring, tokens.ulysses.after(steps)))
        })
    }

    /// The rows of the matrix that hold `rows` of a member's tokens of one input: a range for each sequence, with the same
    /// tokens' place among `rows`.
    pub fn rows(&self, input: usize, member: usize, rows: Range<usize>) -> Vec<[Range<usize>; 2]> {
        let (tokens, inputs) = (self.inputs[input], self.inputs.len());
        let (all, members) = (tokens.packing_of(member), tokens.ulysses.size);
        let turn = (member + members - 1 - tokens.ulysses.me) % members;
        let of_sequence = |(sequence, among): (usize, Range<usize>)| {
            let piece = self.pieces.sequence((sequence * inputs + self.place_of(sequence, input)) * members + turn);
            let first = piece.start + rows.start.saturating_sub(all.sequence(sequence).start);
            [first..first + among.len(), among]
        };
        let sliced = all.slice_rows(rows.clone());
        sliced.sequences().enumerate().filter(|(_, among)| !among.is_empty()).map(of_sequence).collect()
    }

    /// [`rows`](Self::rows), in as few ranges as possible.
    fn joined_rows(&self, input: usize, member: usize, rows: Range<usize>) -> Vec<[Range<usize>; 2]> {
        let join = |run: &[[Range<usize>; 2]]| [0, 1].map(|side| run[0][side].start..run[run.len() - 1][side].end);
        self.rows(input, member, rows).chunk_by(|[a, _], [b, _]| a.end == b.start).map(join).collect()
    }

    /// The rows that hold this rank's tokens of one input, in as few ranges as possible.
    pub fn runs(&self, input: usize) -> Vec<Range<usize>> {
        let tokens = self.inputs[input];
        self.joined_rows(input, tokens.ulysses.me, 0..tokens.packing.rows()).into_iter().map(|[rows, _]| rows).collect()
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

    /// The parts that put this rank's heads of `rows` of a member's tokens of one input into `matrix`. Their projection has them
    /// from its `corner` on, and `rope` has the rotations of all the member's tokens.
    pub fn parts<'r>(
        &self,
        matrix: &B::Tensor,
        input: usize,
        member: usize,
        rows: Range<usize>,
        [top, left]: [usize; 2],
        rope: &QkNormRope<'r, B::Tensor>,
    ) -> Vec<Part<'r, B::Tensor>> {
        let part = |[place, among]: [Range<usize>; 2]| Part {
            out: matrix.slice_rows(place),
            corner: [top + among.start, left],
            first_rotation: rows.start + among.start,
            rope: QkNormRope { ..*rope },
        };
        self.joined_rows(input, member, rows.clone()).into_iter().filter(|_| matrix.cols() > 0).map(part).collect()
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
        let (HeadLayout { heads, quantized, .. }, ring) = (self.layout, self.inputs[0].ring);
        let packings: Vec<_> = (0..ring.size).map(|member| self.sequences(member)).collect();
        let all = self.operands(qkv, &packings[ring.me], causal);
        let [k, v] = [&all.k, &all.v].map(|x| x.slice_cols(key_heads.start * heads.size..key_heads.end * heads.size));
        let op = Attention { q: all.q.slice_cols(heads.query_features(key_heads)), k, v, ..all };
        match ring.size {
            1 => ring::attend_alone(&self.rank.backend, &op, *quantized, for_fp8),
            _ => Ok(ring::attend(self.rank, ring, op, &packings, *quantized)?.into()),
        }
    }

    /// Writes these `rows` of `out` with attention over the filled matrix `qkv`, without a ring or a mask, and not in 8 bits.
    pub fn attend_for(&self, out: &B::Tensor, qkv: &B::Tensor, rows: Range<usize>) -> Result<()> {
        let keys = self.sequences(0);
        let (all, queries) = (self.operands(qkv, &keys, false), &keys.slice_rows(rows.clone()));
        let op = Attention { q: all.q.slice_rows(rows.clone()), queries, ..all };
        self.rank.backend.attention_into(&out.slice_rows(rows), &op)
    }

    /// The rows of each sequence, in the matrix of member `ring` of the ring.
    pub fn sequences(&self, ring: usize) -> Packing {
        Packing::new((0..self.inputs[0].sequences()).map(|own| self.lengths(own, ring).sum()))
    }

    /// The query heads that this rank attends with.
    pub fn own_heads(&self) -> usize {
        let heads = &self.layout.heads;
        heads.attended_by(heads.ulysses.me).len() * heads.queries_per_key
    }

    fn operands<'p>(&self, qkv: &B::Tensor, sequences: &'p Packing, causal: bool) -> Attention<'p, B::Tensor> {
        Attention::over(qkv, self.own_heads(), self.layout.heads.size, sequences, causal)
    }
}
