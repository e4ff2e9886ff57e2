//! The matrix that a rank attends over, and the return of attention's output to the ranks that hold its tokens.

use std::ops::Range;

use omni_backend::{Attention, AttentionOutput, Backend, Packing, Precision, Result, RopeJob, Tensor, Unscaled};

use crate::{ExchangeId, HeadLayout, Rank, Tokens, ring};

/// Where each token lies in the matrix that has this rank's heads of the tokens of all members of its Ulysses group.
///
/// An *input* is one of the streams that attend together, by its index.
pub(crate) struct HeadMatrix<'a, B: Backend> {
    pub rank: &'a Rank<B>,
    /// That of any input, since all have the same heads.
    layout: &'a HeadLayout<B::Tensor>,
    inputs: Vec<&'a Tokens>,
    /// The rows: a piece for each sequence, within that for each input, and within that for each member.
    pieces: Packing,
}

/// Attention's output for some of this rank's tokens, of which other ranks' heads may still be on their way.
pub struct Arriving<T> {
    output: T,
    exchange: ExchangeId,
    /// The columns of `output` that are missing, each with the message that has them.
    missing: Vec<(T, T)>,
}

impl<T> From<T> for Arriving<T> {
    fn from(output: T) -> Self {
        Self { output, exchange: ExchangeId::default(), missing: Vec::new() }
    }
}

impl<T: Tensor> Arriving<T> {
    /// The whole output. Work that is enqueued before this call hides the exchange.
    pub fn wait(self, rank: &Rank<impl Backend<Tensor = T>>) -> Result<T> {
        rank.wait_for(self.exchange)?;
        rank.backend.copy(&self.missing)?;
        Ok(self.output)
    }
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
    fn rows(&self, input: usize, member: usize, rows: Range<usize>) -> Vec<[Range<usize>; 2]> {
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

    /// Attends over the filled matrix `qkv`. Returns every head of this rank's tokens, for each chunk of each input. Those
    /// of the first input may come in FP8, if that is `wanted`.
    pub fn attend(&self, qkv: B::Tensor, causal: bool, wanted: Precision) -> Result<Vec<Vec<Arriving<B::Tensor>>>> {
        let (HeadLayout { heads, quantized, .. }, tokens) = (self.layout, self.inputs[0]);
        let own_heads = heads.attended_by(tokens.ulysses.me).len() * heads.queries_per_key;
        let AttentionOutput { values: attended, in_fp8 } = if own_heads == 0 {
            qkv.into()
        } else {
            let packing = |ring| Packing::new((0..tokens.sequences()).map(|own| self.lengths(own, ring).sum()));
            let packings: Vec<_> = (0..tokens.ring.size).map(packing).collect();
            let op = Attention::over(&qkv, own_heads, heads.size, &packings[tokens.ring.me], causal);
            match tokens.ring.size {
                1 => ring::attend_alone(&self.rank.backend, &op, *quantized, self.rows_for_fp8(wanted))?,
                _ => ring::attend(self.rank, tokens.ring, op, &packings, *quantized)?.into(),
            }
        };
        let output = |input: usize| -> Result<Vec<_>> {
            if tokens.ulysses.size == 1 {
                let rounded = in_fp8.clone().filter(|_| input == 0);
                return Ok(vec![rounded.map_or_else(|| self.picked_out(&attended, input), Ok)?.into()]);
            }
            (0..self.inputs[input].chunks().count()).map(|chunk| self.send_back(&attended, input, chunk)).collect()
        };
        // The last input is the text, if there is one. It is short and goes first, so its layers hide the image's transfer.
        let mut outputs = (0..self.inputs.len()).rev().map(output).collect::<Result<Vec<_>>>()?;
        outputs.reverse();
        Ok(outputs)
    }

    /// The rows that attention may round to FP8: those of the first input, if they lie together and are not sent back.
    fn rows_for_fp8(&self, wanted: Precision) -> Range<usize> {
        if wanted != Precision::Fp8 || self.inputs[0].ulysses.size > 1 {
            return 0..0;
        }
        if let [rows] = &self.runs(0)[..] { rows.clone() } else { 0..0 }
    }

    /// One input's rows of `attended`, on a rank that has all the heads. Nothing is copied if they lie together.
    fn picked_out(&self, attended: &B::Tensor, input: usize) -> Result<B::Tensor> {
        // A rank of a ring may hold no tokens of an input, so the list ends with an empty range.
        let runs = self.runs(input).into_iter().chain(std::iter::once(0..0));
        let runs: Vec<_> = runs.map(|rows| attended.slice_rows(rows)).collect();
        self.rank.backend.concat(&runs, Precision::Model)
    }

    /// Starts to trade this rank's heads of the others' tokens for their heads of its own, for one chunk of one input.
    fn send_back(&self, attended: &B::Tensor, input: usize, chunk: usize) -> Result<Arriving<B::Tensor>> {
        let (backend, heads, tokens) = (&self.rank.backend, &self.layout.heads, self.inputs[input]);
        let (group, pieces) =
            (tokens.ulysses, |member| self.pieces(attended, input, member, tokens.chunk_of(member, chunk)));
        let own = self.rows(input, group.me, tokens.chunk_of(group.me, chunk));
        let output = backend.empty(tokens.chunk_of(group.me, chunk).len(), heads.features().len(), Precision::Model)?;
        let columns = |member| output.slice_cols(heads.query_features(heads.attended_by(member)));

        let (mut sends, mut receives, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for member in group.others() {
            sends.extend(pieces(member).into_iter().map(|piece| (member, piece)));
            if columns(member).cols() > 0 {
                let message = backend.empty(output.rows(), columns(member).cols(), Precision::Model)?;
                receives.extend(own.iter().map(|[_, rows]| (member, message.slice_rows(rows.clone()))));
                missing.push((columns(member), message));
            }
        }
        let exchange = self.rank.exchange(group, sends, receives)?;
        let places = own.into_iter().map(|[_, rows]| columns(group.me).slice_rows(rows));
        backend.copy(&places.zip(pieces(group.me)).collect::<Vec<_>>())?;
        Ok(Arriving { output, exchange, missing })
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
