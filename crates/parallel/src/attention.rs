//! Attention over tokens that are spread across ranks (Jacobs et al., "DeepSpeed Ulysses", 2023).
//!
//! A rank starts with some tokens and all heads, and trades them for all tokens and some heads:
//!
//! 1. It projects the other members' heads first. The kernel that normalises and rotates them also packs them, and
//!    queries, keys and values leave in one message.
//! 2. While those travel, it projects its own heads. Everything lands in one matrix, each sequence's tokens together.
//! 3. It attends, round the [`ring`](crate::ring) if there is one, and sends each member its tokens' outputs.

use std::ops::Range;

use omni_backend::{Attention, Backend, Linear, Packing, Precision, QkNormRope, Result, RopePairs, Tensor};

use crate::{Heads, Rank, Tokens, ring};

/// What turns tokens into queries, keys and values.
pub struct Qkv<T> {
    /// This rank's heads, of which it has at least one.
    pub heads: Heads,
    /// Its rows are [`Heads::weight_rows`].
    pub projection: Linear<T>,
    /// See [`QkNormRope::weights`].
    pub norms: Option<T>,
    /// See [`QkNormRope::eps`].
    pub eps: f32,
    /// See [`QkNormRope::pairs`].
    pub pairs: RopePairs,
    /// Whether they are attended to [in 8 bits](Backend::quantized_attention).
    pub quantized: bool,
}

impl<T> Qkv<T> {
    /// For the heads of a member of the Ulysses group.
    fn rope<'a>(&'a self, member: usize, rotations: &'a T) -> QkNormRope<'a, T> {
        let (&Self { eps, pairs, .. }, kv_heads) = (self, self.heads.dealt(member).len());
        let (heads, weights) = (kv_heads * self.heads.queries_per_key, self.norms.as_ref());
        QkNormRope { heads, kv_heads, weights, eps, rotations, pairs }
    }
}

/// One stream of tokens entering attention. A dual-stream model has two, which attend together.
pub struct Source<'a, T> {
    /// This rank's tokens.
    pub x: &'a T,
    /// Their rotations.
    pub rotations: &'a T,
    /// Who holds the others.
    pub tokens: &'a Tokens,
    /// The stream's weights.
    pub qkv: &'a Qkv<T>,
}

/// Each source's attention output: its rows, and [`Heads::features`] columns.
pub fn attend<B: Backend>(rank: &Rank<B>, sources: &[Source<'_, B::Tensor>], causal: bool) -> Result<Vec<B::Tensor>> {
    let Source { x, rotations, tokens, qkv: layer } = sources[0];
    if layer.quantized && [sources.len(), tokens.ulysses.size, tokens.ring.size] == [1; 3] {
        // With nothing to gather or send, the projection is rotated and rounded in one pass.
        let (qkv, rope) = (rank.backend.product(x, &layer.projection)?, layer.rope(0, rotations));
        let op = Attention::over(&qkv, rope.heads, layer.heads.size, &tokens.packing, causal);
        return Ok(vec![rank.backend.quantized_attention(&op, Some(&rope))?.output]);
    }
    let trade = Trade::new(rank, sources);
    let qkv = trade.project()?;
    let heads = &layer.heads;
    let own = heads.dealt(tokens.ulysses.me).len() * heads.queries_per_key;
    let mixed = if own == 0 {
        qkv
    } else {
        let packings: Vec<Packing> = (0..tokens.ring.size).map(|member| trade.packing(member)).collect();
        let op = Attention::over(&qkv, own, heads.size, &packings[tokens.ring.me], causal);
        ring::attend(rank, tokens.ring, op, &packings, layer.quantized)?
    };
    trade.hand_back(&mixed)
}

/// Where a source lies among the `count` of a sequence, and equally which source lies at a place.
fn alternate(sequence: usize, source: usize, count: usize) -> usize {
    if sequence.is_multiple_of(2) { count - 1 - source } else { source }
}

struct Trade<'a, B: Backend> {
    rank: &'a Rank<B>,
    sources: &'a [Source<'a, B::Tensor>],
    heads: &'a Heads,
    tokens: &'a Tokens,
    /// The rows of the traded matrix, by sequence, then source, then member. Every other sequence has its sources in
    /// reverse, so that the images of two guidance branches are neighbours and need no gathering.
    pieces: Packing,
}

impl<'a, B: Backend> Trade<'a, B> {
    fn new(rank: &'a Rank<B>, sources: &'a [Source<'a, B::Tensor>]) -> Self {
        let (heads, tokens) = (&sources[0].qkv.heads, sources[0].tokens);
        assert_eq!(heads.ulysses.size, tokens.ulysses.size, "the heads and the tokens are shared differently");
        let sequences = 0..tokens.sequences();
        let pieces = Packing::new(sequences.flat_map(|sequence| Self::lengths(sources, sequence, tokens.ring.me)));
        Self { rank, sources, heads, tokens, pieces }
    }

    /// The pieces of one sequence in the traded matrix of a member of the ring.
    fn lengths(sources: &'a [Source<'a, B::Tensor>], sequence: usize, ring: usize) -> impl Iterator<Item = usize> {
        (0..sources.len()).flat_map(move |place| {
            let tokens = sources[alternate(sequence, place, sources.len())].tokens;
            (0..tokens.ulysses.size).map(move |member| tokens.held(sequence, ring, member))
        })
    }

    /// The sequences in the traded matrix of a member of the ring.
    fn packing(&self, ring: usize) -> Packing {
        Packing::new((0..self.tokens.sequences()).map(|sequence| Self::lengths(self.sources, sequence, ring).sum()))
    }

    /// The rows of `traded` that belong to a member's tokens of one source, for each sequence.
    fn pieces(&self, traded: &B::Tensor, source: usize, member: usize) -> Vec<B::Tensor> {
        self.rows(source, member).map(|rows| traded.slice_rows(rows)).collect()
    }

    /// Where those lie.
    fn rows(&self, source: usize, member: usize) -> impl Iterator<Item = Range<usize>> {
        let (sources, members) = (self.sources.len(), self.tokens.ulysses.size);
        let index = move |sequence| (sequence * sources + alternate(sequence, source, sources)) * members + member;
        (0..self.tokens.sequences()).map(move |sequence| self.pieces.sequence(index(sequence)))
    }

    /// This rank's heads of every member's tokens, normalised and rotated.
    fn project(&self) -> Result<B::Tensor> {
        let (backend, group) = (&self.rank.backend, self.tokens.ulysses);
        if let ([source], 1) = (self.sources, group.size) {
            let qkv = backend.product(source.x, &source.qkv.projection)?;
            let rotated = qkv.storage();
            self.rotate(source, group.me, &rotated, &qkv, 0..qkv.rows())?;
            return Ok(rotated);
        }

        let traded = backend.blank(self.pieces.rows(), self.heads.qkv_width(group.me), Precision::Model)?;
        // The projection's columns for the member one step on, two steps on, and so on round to this one.
        let columns = Packing::new((1..=group.size).map(|steps| self.heads.qkv_width(group.after(steps))));
        // Two GEMMs for the others: one would leave the links idle for long, and more would be too small.
        let middle = 1 + group.size / 2;
        for wave in [1..middle, middle..group.size].into_iter().filter(|wave| !wave.is_empty()) {
            let (mut sends, mut receives) = (Vec::new(), Vec::new());
            for (index, source) in self.sources.iter().enumerate() {
                for (steps, qkv) in self.project_for(source, wave.clone(), &columns)? {
                    let (to, packed) = (group.after(steps), backend.blank(qkv.rows(), qkv.cols(), Precision::Model)?);
                    self.rotate(source, to, &packed, &qkv, 0..qkv.rows())?;
                    sends.extend(source.tokens.packing.sequences().map(|rows| (to, packed.slice_rows(rows))));
                }
                for from in wave.clone().map(|steps| group.before(steps)) {
                    receives.extend(self.pieces(&traded, index, from).into_iter().map(|piece| (from, piece)));
                }
            }
            self.rank.exchange(group, sends, receives)?;
        }
        for (index, source) in self.sources.iter().enumerate() {
            for (_, qkv) in self.project_for(source, group.size..group.size + 1, &columns)? {
                for (piece, rows) in self.pieces(&traded, index, group.me).iter().zip(source.tokens.packing.sequences())
                {
                    self.rotate(source, group.me, piece, &qkv.slice_rows(rows.clone()), rows)?;
                }
            }
        }
        self.rank.wait()?;
        Ok(traded)
    }

    /// One GEMM for the members that are `wave` steps on. Gives the steps and the columns of each that has heads.
    fn project_for(
        &self,
        source: &Source<'_, B::Tensor>,
        wave: Range<usize>,
        columns: &Packing,
    ) -> Result<Vec<(usize, B::Tensor)>> {
        let all = columns.sequence(wave.start - 1).start..columns.sequence(wave.end - 2).end;
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let projected = self.rank.backend.product(source.x, &source.qkv.projection.outputs(all.clone()))?;
        let own = wave.map(|steps| (steps, columns.sequence(steps - 1))).filter(|(_, own)| !own.is_empty());
        Ok(own.map(|(steps, own)| (steps, projected.slice_cols(own.start - all.start..own.end - all.start))).collect())
    }

    /// Normalises and rotates a member's heads of these `rows` of a source.
    fn rotate(
        &self,
        source: &Source<'_, B::Tensor>,
        member: usize,
        out: &B::Tensor,
        qkv: &B::Tensor,
        rows: Range<usize>,
    ) -> Result<()> {
        self.rank.backend.qk_norm_rope(out, qkv, &source.qkv.rope(member, &source.rotations.slice_rows(rows)))
    }

    /// Trades `mixed`, this rank's heads of every member's tokens, back for every head of its own tokens.
    fn hand_back(&self, mixed: &B::Tensor) -> Result<Vec<B::Tensor>> {
        let (backend, group) = (&self.rank.backend, self.tokens.ulysses);
        if group.size == 1 {
            let gather = |index| {
                let touching = |a: &Range<usize>, b: &Range<usize>| a.end == b.start;
                let rows: Vec<_> = self.rows(index, 0).collect();
                let runs = rows.chunk_by(touching).map(|run| mixed.slice_rows(run[0].start..run[run.len() - 1].end));
                backend.concat(&runs.collect::<Vec<_>>(), Precision::Model)
            };
            return (0..self.sources.len()).map(gather).collect();
        }

        let (mut outputs, mut sends, mut receives, mut copies) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut own = Vec::new();
        for (index, Source { tokens: Tokens { packing, .. }, .. }) in self.sources.iter().enumerate() {
            let output = backend.blank(packing.rows(), self.heads.features().len(), Precision::Model)?;
            let columns = |member| output.slice_cols(self.heads.query_features(self.heads.dealt(member)));
            for member in group.others() {
                sends.extend(self.pieces(mixed, index, member).into_iter().map(|piece| (member, piece)));
                if columns(member).cols() > 0 {
                    let arriving = backend.blank(packing.rows(), columns(member).cols(), Precision::Model)?;
                    receives.extend(packing.sequences().map(|rows| (member, arriving.slice_rows(rows))));
                    copies.push((columns(member), arriving));
                }
            }
            let places = packing.sequences().map(|rows| columns(group.me).slice_rows(rows));
            own.extend(places.zip(self.pieces(mixed, index, group.me)));
            outputs.push(output);
        }
        self.rank.exchange(group, sends, receives)?;
        backend.copy(&own)?;
        self.rank.wait()?;
        backend.copy(&copies)?;
        Ok(outputs)
    }
}
