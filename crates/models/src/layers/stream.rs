//! A transformer's residual stream.

use std::cell::OnceCell;

use omni_backend::{Backend, Gate, Modulation, Norm, NormKind, Packing, Precision, Tensor};
use omni_parallel::{Tokens, gather_rotations};

use super::chunk::{Chunk, Reading, Weighting};
use super::{Context, Output, Projection, Slot};
use crate::Result;
use crate::family::Rotations;

/// The residual stream of a packed batch, with what its layers need to know about each token.
pub(crate) struct ResidualStream<'a, B: Backend> {
    cx: Context<'a, B>,
    /// Which rank holds which tokens.
    pub(super) tokens: Tokens,
    /// The rotary table of this rank's tokens. It has no rows if they are [unrotated](Self::unrotated).
    pub(super) rotations: B::Tensor,
    /// See [`group_rotations`](Self::group_rotations).
    group_rotations: OnceCell<Vec<B::Tensor>>,
    pub(super) causal: bool,
    /// A row for each sequence of `cx`. `None` outside the denoiser's passes, where there is no timestep.
    modulation: Option<B::Tensor>,
    width: usize,
    chunks: Vec<Chunk<'a, B>>,
    /// Whether the work that waits for the next read may run [concurrently](Backend::concurrently) with that of another such stream.
    pub(super) may_overlap: bool,
}

impl<'a, B: Backend> ResidualStream<'a, B> {
    fn new(cx: Context<'a, B>, x: B::Tensor, tokens: Tokens, rotations: B::Tensor, causal: bool) -> Self {
        let chunks = tokens.chunks().map(|rows| Chunk::new(cx.slice_rows(rows.clone()), x.slice_rows(rows))).collect();
        let (group_rotations, width) = (OnceCell::new(), x.cols());
        Self { cx, tokens, rotations, group_rotations, causal, modulation: None, width, chunks, may_overlap: false }
    }

    /// This rank's tokens `x` of a pass of the denoiser.
    pub fn packed(
        cx: Context<'a, B>,
        x: B::Tensor,
        tokens: Tokens,
        rotations: B::Tensor,
        modulation: B::Tensor,
    ) -> Self {
        Self { modulation: Some(modulation), ..Self::new(cx, x, tokens, rotations, false) }
    }

    /// One sequence that every rank has whole, such as a prompt.
    pub fn whole(cx: &Context<'a, B>, x: B::Tensor, rotations: &Rotations, causal: bool) -> Result<Self> {
        let rotations = cx.backend().upload(&rotations.values, rotations.head_size, Precision::Full)?;
        let (cx, tokens) = (cx.repacked(Packing::new([x.rows()])), Tokens::whole(x.rows()));
        Ok(Self::new(cx, x, tokens, rotations, causal))
    }

    /// [`whole`](Self::whole), for a network without RoPE. Its attention must run
    /// [`forward_by`](super::SelfAttention::forward_by).
    pub fn unrotated(cx: Context<'a, B>, x: B::Tensor, causal: bool) -> Self {
        let (tokens, rotations) = (Tokens::whole(x.rows()), x.slice_rows(0..0));
        Self::new(cx, x, tokens, rotations, causal)
    }

    /// From now on, a token attends only within its own sequence of `tokens`, which cover the same rows as before.
    pub fn attend_within(&mut self, tokens: &Tokens) {
        self.tokens.clone_from(tokens);
    }

    pub(super) fn context(&self) -> &Context<'a, B> {
        &self.cx
    }

    /// The context of other ranks' tokens of this stream. `packing` has each rank's rows of every sequence, rank after rank.
    pub(super) fn context_of(&self, packing: Packing) -> Context<'a, B> {
        // References may count as a sequence of their own, which has the same adapters.
        let parts = self.cx.adapters.len() / self.tokens.packing.sequences().len();
        let adapters = self.cx.adapters.iter().step_by(parts).cycle().take(packing.sequences().len());
        Context::new(self.cx.rank, packing, adapters)
    }

    /// The rotary table of each member of the Ulysses group. The first call gathers them.
    pub(super) fn group_rotations(&self) -> Result<&[B::Tensor]> {
        if let Some(tables) = self.group_rotations.get() {
            return Ok(tables);
        }
        let tables = gather_rotations(self.cx.rank, &self.tokens, &self.rotations)?;
        Ok(self.group_rotations.get_or_init(|| tables))
    }

    /// Whether the other ranks hold the same tokens. See [`Tokens::common`].
    pub fn is_common(&self) -> bool {
        self.tokens.common_to().is_some()
    }

    /// The rows of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.tokens.packing.sequences()
    }

    /// `[sequences, width]`: the vector `index` of a modulation layer, at each sequence's timestep.
    pub fn vector(&self, slot: Slot, index: usize) -> B::Tensor {
        slot.vector(self.modulation.as_ref().expect("only a pass has a timestep"), index, self.width)
    }

    /// A sublayer's input: `norm(x) * (1 + scale) + shift`.
    pub fn normed(&mut self, norm: &Norm<B::Tensor>, modulation: Option<Modulation<B::Tensor>>) -> Normed<'_, 'a, B> {
        Normed { stream: self, reading: Reading { norm: norm.clone(), modulation } }
    }

    /// [`normed`](Self::normed) by a LayerNorm without weights, with these vectors of `slot` as the shift and the scale.
    pub fn modulated(&mut self, eps: f32, slot: Slot, shift_and_scale: [usize; 2]) -> Normed<'_, 'a, B> {
        let [shift, scale] = shift_and_scale.map(|index| self.vector(slot, index));
        self.normed(&layer_norm(eps), Some(Modulation { scale, shift: Some(shift) }))
    }

    /// [`add`](Self::add), with the vector `gate` of `slot` as the gate.
    pub fn add_gated(&mut self, output: Output<B>, slot: Slot, gate: usize) {
        self.add(output.scaled(None, Some(Gate { values: self.vector(slot, gate), tanh: false })));
    }

    /// Adds the output of the sublayer that last read the stream. It is computed when the stream is next read.
    pub fn add(&mut self, output: Output<B>) {
        output.enqueue(&mut self.chunks);
    }

    /// Does the work that waits, short of the last add and the norm.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        self.chunks.iter_mut().try_for_each(Chunk::catch_up)
    }

    /// Has this stream and the `text`'s [catch up](Self::catch_up) side by side, where no attention is going to read them. Does nothing
    /// unless they may overlap.
    pub fn catch_up_with(&mut self, text: &mut Self) -> Result<()> {
        if !self.may_overlap {
            return Ok(());
        }
        self.cx.backend().concurrently(|| text.catch_up(), || self.catch_up())
    }

    /// The tokens, with everything added.
    pub fn values(&mut self) -> Result<B::Tensor> {
        let chunks = self.chunks.iter_mut().map(Chunk::values).collect::<Result<Vec<_>>>()?;
        self.join(&chunks)
    }

    /// A matrix for each chunk, as one.
    fn join(&self, chunks: &[B::Tensor]) -> Result<B::Tensor> {
        Ok(self.cx.backend().concat(chunks, Precision::Model)?)
    }
}

/// A stream's norm that is still to be computed. The layer that reads it chooses the precision to round it to.
pub(crate) struct Normed<'s, 'a, B: Backend> {
    stream: &'s mut ResidualStream<'a, B>,
    reading: Reading<B::Tensor>,
}

impl<'s, 'a, B: Backend> Normed<'s, 'a, B> {
    pub(super) fn stream(&self) -> &ResidualStream<'a, B> {
        self.stream
    }

    /// See [`ResidualStream::catch_up`].
    pub(super) fn catch_up(&mut self) -> Result<()> {
        self.stream.catch_up()
    }

    /// Reads the chunks in turn. `take` is given each one's index, context and tokens, before the next is computed.
    pub(super) fn read<R>(
        self,
        precision: Precision,
        take: impl Fn(usize, &Context<'a, B>, B::Tensor) -> Result<R>,
    ) -> Result<(Vec<R>, &'s ResidualStream<'a, B>)> {
        let Self { stream, reading } = self;
        let read = |(index, chunk): (usize, &mut Chunk<'a, B>)| {
            let x = chunk.read(&reading, precision)?;
            take(index, &chunk.cx, x)
        };
        Ok((stream.chunks.iter_mut().enumerate().map(read).collect::<Result<_>>()?, stream))
    }

    /// The output of a sublayer that treats each token on its own. When a chunk's turn comes, `layer` is given its tokens
    /// in `precision`, and [adds](Chunk::add) to it.
    pub(super) fn through(
        self,
        precision: Precision,
        layer: impl Fn(&mut Chunk<'_, B>, Weighting<B::Tensor>, &B::Tensor) -> Result<()> + Clone + 'static,
    ) -> Output<B> {
        Output::new(vec![self.reading; self.stream.chunks.len()], move |chunk, weighting, reading| {
            let x = chunk.read(&reading, precision)?;
            layer(chunk, weighting, &x)
        })
    }

    /// The normed tokens themselves.
    pub fn values(self) -> Result<B::Tensor> {
        let (chunks, stream) = self.read(Precision::Model, |_, _, x| Ok(x))?;
        stream.join(&chunks)
    }

    /// The normed tokens, through `projection`.
    pub fn project(self, projection: &Projection<B>) -> Result<B::Tensor> {
        let precision = projection.input_precision(&self.stream.cx);
        let (chunks, stream) = self.read(precision, |_, cx, x| projection.forward(cx, &x))?;
        stream.join(&chunks)
    }
}

/// A LayerNorm without weights.
pub(crate) fn layer_norm<T>(eps: f32) -> Norm<T> {
    Norm { kind: NormKind::Layer, weight: None, eps }
}
