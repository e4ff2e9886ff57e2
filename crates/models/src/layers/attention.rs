//! The attention sublayer, for one stream of tokens or for several that attend together.

use std::ops::Range;
use std::rc::Rc;

use omni_backend::{Attention, Backend, Precision, RopePairs, Tensor};
use omni_parallel::{Arriving, HeadLayout, Heads};

use super::attending::{Attended, Attending, attend};
use super::projection::Widening;
use super::{Context, Normed, Output, Projection};
use crate::Result;
use crate::weights::{Origin, Weights};

/// An attention sublayer's dimensions, and the names of its layers in the checkpoint.
pub(crate) struct AttentionSpec<'a> {
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub qkv: [&'a str; 3],
    pub qkv_bias: bool,
    /// The norms of the queries and of the keys.
    pub norms: Option<[&'a str; 2]>,
    pub eps: f32,
    pub pairs: RopePairs,
    /// `None` for a stream that is attended to and then dropped.
    pub out: Option<&'a str>,
    pub out_bias: bool,
}

impl<'a> AttentionSpec<'a> {
    /// The name and the outputs of the queries' layer, the keys' and the values'.
    pub(super) fn projections(&self) -> impl Iterator<Item = (&'a str, usize)> {
        self.qkv.into_iter().zip([self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size))
    }
}

/// The size that [`SelfAttention::padded`] gives a head of `size`. A GPU's kernels take powers of two from 32.
pub(crate) fn padded_head_size(size: usize) -> usize {
    size.next_power_of_two().max(32)
}

pub(crate) struct SelfAttention<B: Backend> {
    /// `None` on a tensor-parallel rank that has no heads.
    pub(super) share: Option<Rc<Share<B>>>,
}

/// One rank's heads.
pub(super) struct Share<B: Backend> {
    pub qkv: Projection<B>,
    pub layout: HeadLayout<B::Tensor>,
    pub out: Option<Projection<B>>,
}

impl<B: Backend> SelfAttention<B> {
    pub fn new(weights: &Weights<'_, B>, spec: &AttentionSpec<'_>) -> Result<Self> {
        Self::from_origins(weights, spec, &weights.origins(spec.projections()), spec.heads * spec.head_size)
    }

    /// `qkv` are the rows of the spec's projections. Attention's features are the first of the output layer's `out_inputs`.
    pub(super) fn from_origins(
        weights: &Weights<'_, B>,
        spec: &AttentionSpec<'_>,
        qkv: &[Origin],
        out_inputs: usize,
    ) -> Result<Self> {
        let (&AttentionSpec { width, head_size, eps, pairs, .. }, topology) = (spec, weights.policy.topology);
        let heads = if weights.role.is_spread() {
            Heads::spread(topology, spec.heads, head_size)
        } else {
            Heads::whole(topology, spec.heads, spec.kv_heads, head_size)
        };
        if heads.features().is_empty() {
            return Ok(Self { share: None });
        }
        let origins =
            heads.weight_rows().flat_map(|rows| qkv.iter().zip(rows)).map(|(origin, rows)| origin.slice(rows));
        let qkv = Projection::stacked(weights, &origins.collect::<Vec<_>>(), width, spec.qkv_bias)?;
        let norms = spec.norms.map(|names| weights.norm_weights(&names, head_size)).transpose()?;
        let out = |name| Projection::input_share(weights, name, [width, out_inputs], heads.features(), spec.out_bias);
        let out = spec.out.map(out).transpose()?;
        let layout =
            HeadLayout { heads, norms, eps, pairs, quantized: weights.policy.quantizes_attention(weights.role) };
        Ok(Self { share: Some(Rc::new(Share { qkv, layout, out })) })
    }

    /// Attention with biases and one fused layer `qkv`, over tokens that every rank has whole, for heads of any even size.
    ///
    /// RoPE pairs the two halves of a head, so each half is followed by zeros, up to half the [`padded_head_size`]. The
    /// stream's rotary table must be as wide, and must make up for the scores being divided by the root of that size.
    pub fn padded(weights: &Weights<'_, B>, [qkv, out]: [&str; 2], width: usize, heads: usize) -> Result<Self> {
        let (half, size) = (width / heads / 2, padded_head_size(width / heads));
        let heads = Heads::whole(weights.policy.topology, heads, heads, size);
        let (own, widening) = (heads.features(), Widening { run: half, to: size / 2 });
        if own.is_empty() {
            return Ok(Self { share: None });
        }
        let own = own.start / widening.to * half..own.end / widening.to * half;
        let halves = (0..3).flat_map(|third| own.clone().step_by(half).map(move |row| third * width + row));
        let origins: Vec<_> =
            halves.map(|row| Origin { rows: row..row + half, ..weights.origin(qkv, 3 * width) }).collect();
        let share = Share {
            qkv: Projection::with_wider_outputs(weights, &origins, width, widening)?,
            out: Some(Projection::with_wider_inputs(weights, out, [width, width], own, widening)?),
            layout: HeadLayout { heads, norms: None, eps: 0.0, pairs: RopePairs::Halves, quantized: false },
        };
        Ok(Self { share: Some(Rc::new(share)) })
    }

    pub fn forward(&self, input: Normed<'_, '_, B>) -> Result<Output<B>> {
        Ok(Self::jointly([(self, input)])?.remove(0))
    }

    /// [`forward`](Self::forward) for a text encoder that attends in a way of its own. `attend` is given the operands of
    /// this rank's heads, and which heads those are.
    pub fn forward_by(
        &self,
        input: Normed<'_, '_, B>,
        attend: impl FnOnce(Attention<'_, B::Tensor>, Range<usize>) -> omni_backend::Result<B::Tensor>,
    ) -> Result<Output<B>> {
        let Some(Share { qkv, layout, .. }) = self.share.as_deref() else { return self.forward(input) };
        let precision = qkv.input_precision(input.stream().context());
        let (mut chunks, stream) = input.read(precision, |_, cx, x| qkv.forward(cx, &x))?;
        let (cx, size, features) = (stream.context(), layout.heads.size, layout.heads.features());
        // A text encoder's tokens are not spread over ranks, so they are one chunk.
        let mut projected = chunks.remove(0);
        if stream.rotations.rows() > 0 {
            projected = cx.backend().qk_norm_rope(None, projected.into(), &layout.rope(0, &stream.rotations))?;
        }
        let heads = features.start / size..features.end / size;
        let attended =
            attend(Attention::over(&projected, heads.len(), size, &stream.tokens.packing, stream.causal), heads)?;
        Ok(self.output([Some(attended.into())]))
    }

    /// Attention over several streams as one sequence, each with its own weights. Returns each stream's output, which must
    /// not be added if the stream has [no output layer](AttentionSpec::out).
    pub fn jointly<const N: usize>(streams: [(&Self, Normed<'_, '_, B>); N]) -> Result<Vec<Output<B>>> {
        let layers = streams.each_ref().map(|(layer, _)| *layer);
        let attended = attend(streams.map(|(layer, input)| {
            let precision = layer.input_precision(input.stream().context()).unwrap_or(Precision::Model);
            Attending { share: layer.share.as_deref(), input, precision }
        }))?;
        let output = |(layer, chunks): (&Self, Vec<Attended<B::Tensor>>)| {
            layer.output(chunks.into_iter().map(|chunk| chunk.heads))
        };
        Ok(layers.into_iter().zip(attended).map(output).collect())
    }

    /// The output layer's result for the `heads` of each chunk.
    fn output(&self, heads: impl IntoIterator<Item = Option<Arriving<B::Tensor>>>) -> Output<B> {
        let share = self.share.clone();
        Output::new(heads, move |chunk, weighting, heads| {
            let pieces = heads.map(|heads| heads.wait_for_pieces(chunk.cx.rank)).transpose()?;
            match share.as_ref().and_then(|share| share.out.as_ref()).zip(pieces) {
                Some((out, pieces)) => chunk.add_of_pieces(weighting, out, &pieces),
                None => chunk.add(weighting, None),
            }
        })
    }

    /// The precision that the input is wanted in, if this rank has heads.
    pub(super) fn input_precision(&self, cx: &Context<'_, B>) -> Option<Precision> {
        self.share.as_ref().map(|share| share.qkv.input_precision(cx))
    }
}
