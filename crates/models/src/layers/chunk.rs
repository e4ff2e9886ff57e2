//! The chunks of a residual stream, and the work that waits for them.
//!
//! Between two attentions, every layer treats each token on its own. So a stream that is cut into
//! [chunks](omni_parallel::Tokens::chunks) can take one chunk through all those layers and send it on its way, before it
//! starts on the next. To allow that, a sublayer returns its [`Output`] as work to be done for each chunk. That work
//! waits until the stream is next read, even if the stream is one chunk, as most are. So its last GEMM knows which norm follows, and
//! a dual-stream block can run two streams side by side.

use omni_backend::{Backend, Gate, Linear, Modulation, Norm, NormingLinear, Precision, Residual, Tensor};
use omni_parallel::{EnclosedSum, Group};

use super::{Context, Projection};
use crate::Result;

const UNREAD: &str = "two outputs were added with no read between them";

/// What computes a sublayer's output for one chunk, and ends by [adding](Chunk::add) it.
type Work<B> = Box<dyn FnOnce(&mut Chunk<'_, B>, Weighting<<B as Backend>::Tensor>) -> Result<()>>;

/// A sublayer's output, which is computed once it has been [added](super::ResidualStream::add) to its stream.
#[must_use]
pub(crate) struct Output<B: Backend> {
    work: Vec<Work<B>>,
    weighting: Weighting<B::Tensor>,
}

impl<B: Backend> Output<B> {
    /// What `work` computes for each chunk, from that chunk's one of `operands`.
    pub(super) fn new<O: 'static>(
        operands: impl IntoIterator<Item = O>,
        work: impl Fn(&mut Chunk<'_, B>, Weighting<B::Tensor>, O) -> Result<()> + Clone + 'static,
    ) -> Self {
        let for_chunk = |operand: O| -> Work<B> {
            let work = work.clone();
            Box::new(move |chunk, weighting| work(chunk, weighting, operand))
        };
        Self {
            work: operands.into_iter().map(for_chunk).collect(),
            weighting: Weighting { norm: None, gate: None, next: None },
        }
    }

    /// `gate * norm(output)`, where either may be left out.
    pub fn scaled(self, norm: Option<Norm<B::Tensor>>, gate: Option<Gate<B::Tensor>>) -> Self {
        Self { weighting: Weighting { norm, gate, next: None }, ..self }
    }

    /// Puts each chunk's work in its queue.
    pub(super) fn enqueue(self, chunks: &mut [Chunk<'_, B>]) {
        assert_eq!(self.work.len(), chunks.len(), "the output is of another stream");
        chunks.iter_mut().zip(self.work).for_each(|(chunk, work)| chunk.queue.push((work, self.weighting.clone())));
    }
}

/// How a sublayer's output joins its stream: as `gate * norm(output)`.
#[derive(Clone)]
pub(super) struct Weighting<T> {
    norm: Option<Norm<T>>,
    gate: Option<Gate<T>>,
    /// The read that waits for this output, if there is one and it wants the model precision.
    next: Option<Reading<T>>,
}

/// How a sublayer reads its stream: `norm(x) * (1 + scale) + shift`.
#[derive(Clone)]
pub(super) struct Reading<T> {
    pub norm: Norm<T>,
    pub modulation: Option<Modulation<T>>,
}

/// Some consecutive rows of a residual stream.
///
/// Between two sublayers, adding the first one's output takes no pass over memory of its own. Its last GEMM does the add, and
/// perhaps the second one's norm too. Or else the add is put off and done with that norm, even across the boundary between two blocks.
pub(super) struct Chunk<'a, B: Backend> {
    pub cx: Context<'a, B>,
    x: B::Tensor,
    /// Whether something else may hold a view of `x`, which must then not be added to in place.
    is_shared: bool,
    /// The output that has been computed, and not yet added.
    pending: Option<Residual<B::Tensor>>,
    /// The sum that is still to fill in that output, if ranks each computed a term of it.
    enclosed_sum: Option<EnclosedSum<'a, B>>,
    /// The result of the read in progress, if a GEMM has computed it.
    normed: Option<B::Tensor>,
    /// The outputs that are still to be computed, in order. The work for any but the first starts by reading the chunk.
    queue: Vec<(Work<B>, Weighting<B::Tensor>)>,
}

impl<'a, B: Backend> Chunk<'a, B> {
    pub fn new(cx: Context<'a, B>, x: B::Tensor) -> Self {
        Self { cx, x, is_shared: true, pending: None, enclosed_sum: None, normed: None, queue: Vec::new() }
    }

    /// Does the work in the queue.
    pub fn catch_up(&mut self) -> Result<()> {
        self.catch_up_for(None)
    }

    /// The same for the `next` read, if that is known. This runs the newest work, which starts by reading the chunk and so runs the earlier.
    fn catch_up_for(&mut self, next: Option<&Reading<B::Tensor>>) -> Result<()> {
        let Some((work, weighting)) = self.queue.pop() else { return Ok(()) };
        work(self, Weighting { next: next.cloned(), ..weighting })?;
        assert!(self.queue.is_empty(), "{UNREAD}");
        Ok(())
    }

    /// Adds a sublayer's output, which is the [sum](Projection::summed) of these `shares` and those of other ranks.
    pub fn add<'s>(
        &mut self,
        weighting: Weighting<B::Tensor>,
        shares: impl IntoIterator<Item = (&'s Projection<B>, &'s B::Tensor)>,
    ) -> Result<()> {
        let shares: Vec<_> = shares.into_iter().collect();
        if let [(layer, input)] = shares[..] {
            return self.add_of_pieces(weighting, layer, std::slice::from_ref(input));
        }
        self.add_summed(weighting, &shares)
    }

    /// [`add`](Self::add) for one `layer`, whose input is these `pieces` side by side.
    pub fn add_of_pieces(
        &mut self,
        weighting: Weighting<B::Tensor>,
        layer: &Projection<B>,
        pieces: &[B::Tensor],
    ) -> Result<()> {
        let backend = self.cx.backend();
        if self.cx.rank.topology.tensor().size > 1 || layer.is_adapted(&self.cx) {
            return self.add_summed(weighting, &[(layer, &backend.side_by_side(pieces)?)]);
        }
        let layer = &layer.linear(backend)?;
        if self.is_shared || !self.try_adding_in_place(&weighting, layer, pieces)? {
            self.put_off(weighting, Residual::plain(backend.linear_of_pieces(pieces, layer)?));
        }
        Ok(())
    }

    /// Has the layer's GEMM do the add, and if possible the next read too. Does nothing and returns false if the backend will do neither.
    fn try_adding_in_place(
        &mut self,
        Weighting { norm: output_norm, gate, next }: &Weighting<B::Tensor>,
        layer: &Linear<B::Tensor>,
        pieces: &[B::Tensor],
    ) -> Result<bool> {
        assert!(self.pending.is_none(), "{UNREAD}");
        let (backend, packing, stream) = (self.cx.backend(), &self.cx.packing, &self.x);
        let (output_norm, gate) = (output_norm.as_ref(), gate.as_ref());
        if let (Some(Reading { norm, modulation }), 1) = (next, packing.sequences().len()) {
            let op = NormingLinear { stream, pieces, layer, output_norm, gate, norm, modulation: modulation.as_ref() };
            self.normed = backend.try_norming_linear(&op)?;
        }
        Ok(match (&self.normed, pieces, output_norm, gate) {
            (Some(_), ..) => true,
            (None, [input], None, Some(Gate { values, tanh: false })) => {
                backend.try_adding_linear(stream, input, layer, values, packing)?
            }
            _ => false,
        })
    }

    /// [`add`](Self::add) without any fused kernel.
    fn add_summed(&mut self, weighting: Weighting<B::Tensor>, shares: &[(&Projection<B>, &B::Tensor)]) -> Result<()> {
        self.put_off(weighting, Projection::summed(&self.cx, shares, self.x.cols())?);
        Ok(())
    }

    /// [`add`](Self::add) for an output that is the sum of a `term` from each member of `group`, and is not needed yet.
    pub fn add_enclosed(&mut self, weighting: Weighting<B::Tensor>, group: Group, term: &B::Tensor) -> Result<()> {
        let sum = self.cx.backend().empty(term.rows(), term.cols(), Precision::Model)?;
        self.enclosed_sum = Some(EnclosedSum::new(self.cx.rank, group, term, sum.clone())?);
        self.put_off(weighting, Residual::plain(sum.into()));
        Ok(())
    }

    /// Leaves `output` for the next read to add.
    fn put_off(&mut self, Weighting { norm, gate, .. }: Weighting<B::Tensor>, output: Residual<B::Tensor>) {
        assert!(self.pending.is_none(), "{UNREAD}");
        self.pending = Some(Residual { norm, gate, ..output });
    }

    /// Does all the work that waits for the `next` read, and returns the output that is still to be added.
    fn take_pending(&mut self, next: Option<&Reading<B::Tensor>>) -> Result<Option<Residual<B::Tensor>>> {
        self.catch_up_for(next)?;
        self.enclosed_sum.take().map(EnclosedSum::finish).transpose()?;
        Ok(self.pending.take())
    }

    /// The tokens, with everything added.
    pub fn values(&mut self) -> Result<B::Tensor> {
        if let Some(residual) = self.take_pending(None)? {
            self.x = self.cx.backend().add(&self.x, &residual, &self.cx.packing)?;
        }
        self.is_shared = true;
        Ok(self.x.clone())
    }

    /// Those tokens as a sublayer reads them, in `precision`.
    pub fn read(
        &mut self,
        reading @ Reading { norm, modulation }: &Reading<B::Tensor>,
        precision: Precision,
    ) -> Result<B::Tensor> {
        let pending = self.take_pending((precision == Precision::Model).then_some(reading))?;
        if let Some(normed) = self.normed.take() {
            return Ok(normed);
        }
        let (backend, packing, modulation) = (self.cx.backend(), &self.cx.packing, modulation.as_ref());
        let Some(residual) = pending else {
            return Ok(backend.norm(&self.x, norm, modulation, packing, precision)?);
        };
        let (sum, normed) = backend.add_norm(&self.x, &residual, norm, modulation, packing, precision)?;
        (self.x, self.is_shared) = (sum, false);
        Ok(normed)
    }
}

#[cfg(test)]
mod tests {
    use omni_core::{DiffusionParallelConfig as Config, Quantization};
    use omni_cpu::CPU;
    use omni_parallel::Rank;

    use super::*;
    use crate::adapters::Adapters;
    use crate::checkpoint::Dummy;
    use crate::layers::{FeedForward, ResidualStream, layer_norm};
    use crate::weights::{Policy, Weights};

    #[test]
    fn adding_in_place_changes_no_tensor_that_a_caller_holds() {
        let (rank, source) = (Rank::alone(CPU, Config::SINGLE), Dummy::new());
        let weights = Weights::loose(&source, Policy::new(rank.topology, &Quantization::default()).unwrap(), &CPU);
        let layer = FeedForward::swiglu(&weights.block(0), ["gate", "up", "down"], 8, 16).unwrap();
        let row = || CPU.upload(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0], 8, Precision::Model).unwrap();
        let cx = Context::new(&rank, omni_backend::Packing::new([1]), [&Adapters::NONE]);
        let mut held = row();
        let mut stream = ResidualStream::unrotated(cx, held.clone(), false);
        for _ in 0..2 {
            let before = CPU.download(&held).unwrap();
            for _ in 0..3 {
                let output = layer.forward(stream.normed(&layer_norm(0.0), None));
                stream.add(output.scaled(None, Some(Gate { values: row(), tanh: false })));
            }
            assert_eq!(CPU.download(&held).unwrap(), before);
            held = stream.values().unwrap();
            assert_ne!(CPU.download(&held).unwrap(), before);
        }
    }
}
