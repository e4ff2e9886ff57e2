//! Attending over a filled [`HeadMatrix`], and returning the output to the ranks that hold its tokens.
//!
//! The output for this rank's own tokens stays where it is. So attention for some of them is left until the rest has been
//! sent, and hides that exchange.

use std::ops::Range;

use omni_backend::{Backend, Precision, Result, Tensor};

use crate::head_matrix::HeadMatrix;
use crate::{Arriving, Rank, chunks, split};

/// The output for one chunk of one input.
struct Parcel<T> {
    input: usize,
    chunk: usize,
    arriving: Arriving<T>,
}

impl<B: Backend> HeadMatrix<'_, B> {
    /// Attends over the filled matrix `qkv`. Returns every head of this rank's tokens, for each chunk of each input. Those
    /// of the first input may come in FP8, if that is `wanted`.
    pub fn attend(&self, qkv: B::Tensor, causal: bool, wanted: Precision) -> Result<Vec<Vec<Arriving<B::Tensor>>>> {
        if self.inputs[0].ulysses.size == 1 {
            return self.attend_in_place(&qkv, causal, wanted);
        }
        assert!(!causal, "Ulysses does not keep the tokens in order");
        let parcels = match self.late_rows() {
            0 => self.attend_by_heads(&qkv)?,
            late => self.attend_late(&qkv, qkv.rows() - late)?,
        };
        let mut outputs: Vec<_> = self.inputs.iter().map(|_| Vec::new()).collect();
        parcels.into_iter().for_each(|parcel| outputs[parcel.input].push(parcel.arriving));
        Ok(outputs)
    }

    /// Attends with all this rank's heads at once, or with [half at a time](Self::splits_heads).
    fn attend_by_heads(&self, qkv: &B::Tensor) -> Result<Vec<Parcel<B::Tensor>>> {
        let (heads, parts) = (&self.layout.heads, if self.splits_heads() { 2 } else { 1 });
        let mut parcels = self.empty_parcels();
        for part in 0..parts {
            let heads_of = |member: usize| split(heads.attended_by(member).len(), parts, part);
            let attended = self.attend_with(qkv, heads_of(heads.ulysses.me), false, 0..0)?.values;
            self.send_back(&attended, &heads_of, &mut parcels, part + 1 == parts)?;
            self.keep_own(&attended, &heads_of, &mut parcels);
        }
        Ok(parcels)
    }

    /// Attends for the rows before `first_late`, and for the [others](Self::late_rows) while that output travels.
    fn attend_late(&self, qkv: &B::Tensor, first_late: usize) -> Result<Vec<Parcel<B::Tensor>>> {
        let heads_of = |member: usize| 0..self.layout.heads.attended_by(member).len();
        let width = self.own_heads() * self.layout.heads.size;
        let (attended, mut parcels) =
            (self.rank.backend.empty(qkv.rows(), width, Precision::Model)?, self.empty_parcels());
        self.attend_for(&attended, qkv, 0..first_late)?;
        self.send_back(&attended, &heads_of, &mut parcels, true)?;
        self.attend_for(&attended, qkv, first_late..qkv.rows())?;
        self.keep_own(&attended, &heads_of, &mut parcels);
        Ok(parcels)
    }

    /// How many of the matrix's last rows, which are this rank's own, wait until the others' output has left. They are enough to
    /// hide that exchange and no more, since NCCL's multiprocessors are left free meanwhile. Chunks hide it in another way.
    fn late_rows(&self) -> usize {
        let (backend, tokens, heads) = (&self.rank.backend, self.inputs[0], self.own_heads());
        let is_plain = tokens.ring.size == 1 && !self.layout.quantized && !backend.is_batch_invariant();
        let (last, sequences) = (tokens.sequences() - 1, self.sequences(0));
        let heads_sent = (sequences.rows() - tokens.packing.rows()) * heads;
        let suits = is_plain && heads_sent > 0 && !self.inputs.iter().any(|input| input.are_chunked());
        let scores = (heads * sequences.sequence(last).len()).max(1);
        if suits { backend.queries_to_hide(heads_sent, scores, tokens.packing.sequence(last).len()) } else { 0 }
    }

    /// Whether any sequence is long enough to [split its heads](chunks::splits_heads). With batch invariance none does, since
    /// cuDNN's kernel can depend on the number of heads, which a longer neighbour must then not change.
    fn splits_heads(&self) -> bool {
        let (Rank { backend, topology, .. }, tokens) = (self.rank, self.inputs[0]);
        let is_long = |sequence| chunks::splits_heads(&topology.config, tokens.held(sequence, 0, 0));
        !backend.is_batch_invariant() && (0..tokens.sequences()).any(is_long)
    }

    /// [`attend`](Self::attend) on a rank that has all the heads of its own tokens.
    fn attend_in_place(
        &self,
        qkv: &B::Tensor,
        causal: bool,
        wanted: Precision,
    ) -> Result<Vec<Vec<Arriving<B::Tensor>>>> {
        // Attention can round the first input's rows only if they lie together.
        let for_fp8 = match &self.runs(0)[..] {
            [rows] if wanted == Precision::Fp8 => rows.clone(),
            _ => 0..0,
        };
        let attended = self.attend_with(qkv, self.layout.heads.attended_by(0), causal, for_fp8)?;
        let output = |input: usize| {
            let rounded = attended.in_fp8.clone().filter(|_| input == 0);
            Ok(vec![rounded.map_or_else(|| self.picked_out(&attended.values, input), Ok)?.into()])
        };
        (0..self.inputs.len()).map(output).collect()
    }

    /// One input's rows of `attended`. Nothing is copied if they lie together.
    fn picked_out(&self, attended: &B::Tensor, input: usize) -> Result<B::Tensor> {
        // A rank of a ring may hold no tokens of an input, so the list ends with an empty range.
        let runs = self.runs(input).into_iter().chain(std::iter::once(0..0));
        let runs: Vec<_> = runs.map(|rows| attended.slice_rows(rows)).collect();
        self.rank.backend.concat(&runs, Precision::Model)
    }

    /// Every parcel, in the order of sending. The last input is the text, if there is one. It is short and goes first, so its
    /// layers can hide the image's transfer.
    fn empty_parcels(&self) -> Vec<Parcel<B::Tensor>> {
        let width = self.layout.heads.features().len();
        let of_input = |input: usize| {
            let parcel = move |(chunk, rows): (usize, Range<usize>)| Parcel {
                input,
                chunk,
                arriving: Arriving::new([rows.len(), width]),
            };
            self.inputs[input].chunks().enumerate().map(parcel)
        };
        (0..self.inputs.len()).rev().flat_map(of_input).collect()
    }

    /// Trades this rank's `attended` heads of the others' tokens for their heads of its own. `heads_of` says which of its heads
    /// each member has attended with.
    ///
    /// The `last` heads leave a parcel at a time, so that the layers can start on the first. A common text's layers are too
    /// short to hide anything, so its parcel leaves with the image's.
    fn send_back(
        &self,
        attended: &B::Tensor,
        heads_of: &impl Fn(usize) -> Range<usize>,
        parcels: &mut [Parcel<B::Tensor>],
        last: bool,
    ) -> Result<()> {
        let together = if last && !self.inputs.iter().any(|input| input.are_common) { 1 } else { parcels.len() };
        parcels.chunks_mut(together).try_for_each(|parcels| self.send_together(attended, heads_of, parcels))
    }

    /// [`send_back`](Self::send_back) in one exchange.
    fn send_together(
        &self,
        attended: &B::Tensor,
        heads_of: &impl Fn(usize) -> Range<usize>,
        parcels: &mut [Parcel<B::Tensor>],
    ) -> Result<()> {
        let (backend, group) = (&self.rank.backend, self.inputs[0].ulysses);
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for &mut Parcel { input, chunk, ref mut arriving } in &mut *parcels {
            let tokens = self.inputs[input];
            let rows = tokens.chunk_of(group.me, chunk);
            let own = self.rows(input, group.me, rows.clone());
            for member in group.others() {
                let holder = if tokens.are_common { group.me } else { member };
                let pieces = self.pieces(attended, input, holder, tokens.chunk_of(holder, chunk));
                sends.extend(pieces.into_iter().map(|piece| (member, piece)));
                let columns = self.columns(member, heads_of(member));
                if !columns.is_empty() {
                    let message = backend.empty(rows.len(), columns.len(), Precision::Model)?;
                    receives.extend(own.iter().map(|[_, rows]| (member, message.slice_rows(rows.clone()))));
                    arriving.pieces.push(([0, columns.start], message));
                }
            }
        }
        // An exchange of nothing has the default id, which must not replace that of an earlier part.
        let exchange = self.rank.exchange(group, sends, receives)?;
        parcels.iter_mut().for_each(|Parcel { arriving, .. }| arriving.exchange = arriving.exchange.max(exchange));
        Ok(())
    }

    /// Gives `parcels` this rank's own tokens in `attended`.
    fn keep_own(
        &self,
        attended: &B::Tensor,
        heads_of: &impl Fn(usize) -> Range<usize>,
        parcels: &mut [Parcel<B::Tensor>],
    ) {
        let me = self.inputs[0].ulysses.me;
        let columns = self.columns(me, heads_of(me));
        for &mut Parcel { input, chunk, ref mut arriving } in parcels.iter_mut().filter(|_| !columns.is_empty()) {
            let own = self.rows(input, me, self.inputs[input].chunk_of(me, chunk)).into_iter();
            arriving.pieces.extend(own.map(|[rows, among]| ([among.start, columns.start], attended.slice_rows(rows))));
        }
    }

    /// The columns of a parcel for some of the `heads` that a `member` attends with.
    fn columns(&self, member: usize, heads: Range<usize>) -> Range<usize> {
        let first = self.layout.heads.attended_by(member).start;
        self.layout.heads.query_features(first + heads.start..first + heads.end)
    }
}
