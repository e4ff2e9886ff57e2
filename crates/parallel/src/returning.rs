//! Attending over a filled [`HeadMatrix`], and returning the output to the ranks that hold its tokens.

use std::ops::Range;

use omni_backend::{Backend, Precision, Result, Tensor};

use crate::head_matrix::HeadMatrix;
use crate::{ExchangeId, Rank, chunks, split};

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
        let (heads, tokens) = (&self.layout.heads, self.inputs[0]);
        if tokens.ulysses.size == 1 {
            return self.attend_in_place(&qkv, causal, wanted);
        }
        let parts = if self.splits_heads() { 2 } else { 1 };
        let mut parcels = Vec::new();
        for part in 0..parts {
            let heads_of = |member: usize| split(heads.attended_by(member).len(), parts, part);
            let attended = self.attend_with(&qkv, heads_of(tokens.ulysses.me), causal, 0..0)?.values;
            if part == 0 {
                parcels = self.empty_parcels()?;
            }
            // The last heads leave a parcel at a time, so that the layers can start on the first.
            let together = if part + 1 == parts { 1 } else { parcels.len() };
            parcels.chunks_mut(together).try_for_each(|parcels| self.send_back(&attended, &heads_of, parcels))?;
        }
        let mut outputs: Vec<_> = self.inputs.iter().map(|_| Vec::new()).collect();
        parcels.into_iter().for_each(|parcel| outputs[parcel.input].push(parcel.arriving));
        Ok(outputs)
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
    /// layers hide the image's transfer.
    fn empty_parcels(&self) -> Result<Vec<Parcel<B::Tensor>>> {
        let (mut parcels, width) = (Vec::new(), self.layout.heads.features().len());
        for (input, tokens) in self.inputs.iter().enumerate().rev() {
            for (chunk, rows) in tokens.chunks().enumerate() {
                let output = self.rank.backend.empty(rows.len(), width, Precision::Model)?;
                parcels.push(Parcel { input, chunk, arriving: output.into() });
            }
        }
        Ok(parcels)
    }

    /// Starts one exchange for all of `parcels`, which trades this rank's `attended` heads of the others' tokens for their
    /// heads of its own. `heads_of` says which of its heads each member has attended with.
    fn send_back(
        &self,
        attended: &B::Tensor,
        heads_of: &impl Fn(usize) -> Range<usize>,
        parcels: &mut [Parcel<B::Tensor>],
    ) -> Result<()> {
        let (backend, heads, group) = (&self.rank.backend, &self.layout.heads, self.inputs[0].ulysses);
        let (mut sends, mut receives, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        for &mut Parcel { input, chunk, arriving: Arriving { ref output, ref mut missing, .. } } in &mut *parcels {
            let rows_of = |member| self.inputs[input].chunk_of(member, chunk);
            let pieces = |member| self.pieces(attended, input, member, rows_of(member));
            let columns = |member| {
                let (first, part) = (heads.attended_by(member).start, heads_of(member));
                output.slice_cols(heads.query_features(first + part.start..first + part.end))
            };
            let own = self.rows(input, group.me, rows_of(group.me));
            for member in group.others() {
                sends.extend(pieces(member).into_iter().map(|piece| (member, piece)));
                if columns(member).cols() > 0 {
                    let message = backend.empty(output.rows(), columns(member).cols(), Precision::Model)?;
                    receives.extend(own.iter().map(|[_, rows]| (member, message.slice_rows(rows.clone()))));
                    missing.push((columns(member), message));
                }
            }
            copies.extend(own.into_iter().map(|[_, rows]| columns(group.me).slice_rows(rows)).zip(pieces(group.me)));
        }
        // An exchange of nothing has the default id, which must not replace that of an earlier part.
        let exchange = self.rank.exchange(group, sends, receives)?;
        parcels.iter_mut().for_each(|Parcel { arriving, .. }| arriving.exchange = arriving.exchange.max(exchange));
        backend.copy(&copies)
    }
}
