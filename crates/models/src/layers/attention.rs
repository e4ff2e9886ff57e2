//! The attention sublayer, for one stream of tokens or for several that attend together.

use omni_backend::{Backend, Precision, RopePairs, Tensor, Unscaled};
use omni_parallel::{AttentionInput, HeadLayout, Heads, attend};

use super::{Normed, Projection};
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

pub(crate) struct SelfAttention<B: Backend> {
    /// `None` on a tensor-parallel rank that has no heads.
    share: Option<Share<B>>,
    has_output: bool,
}

/// One rank's heads.
struct Share<B: Backend> {
    qkv: Projection<B>,
    layout: HeadLayout<B::Tensor>,
    out: Option<Projection<B>>,
}

impl<B: Backend> SelfAttention<B> {
    pub fn new(weights: &Weights<'_, B>, spec: &AttentionSpec<'_>) -> Result<Self> {
        let (&AttentionSpec { width, head_size, eps, pairs, .. }, topology) = (spec, weights.policy.topology);
        let heads = if weights.role.is_spread() {
            Heads::spread(topology, spec.heads, head_size)
        } else {
            Heads::whole(topology, spec.heads, spec.kv_heads, head_size)
        };
        let has_output = spec.out.is_some();
        if heads.features().is_empty() {
            return Ok(Self { share: None, has_output });
        }
        let outputs = [spec.heads, spec.kv_heads, spec.kv_heads].map(|heads| heads * head_size);
        let slices = heads.weight_rows().flat_map(|rows| spec.qkv.into_iter().zip(outputs).zip(rows));
        let origins = slices.map(|((name, outputs), rows)| Origin { rows, ..weights.origin(name, outputs) });
        let qkv = Projection::stacked(weights, &origins.collect::<Vec<_>>(), width, spec.qkv_bias)?;
        let norms = spec.norms.map(|names| weights.norm_weights(&names, head_size)).transpose()?;
        let out = |name| Projection::input_share(weights, name, [width, outputs[0]], heads.features(), spec.out_bias);
        let out = spec.out.map(out).transpose()?;
        let layout =
            HeadLayout { heads, norms, eps, pairs, quantized: weights.policy.quantizes_attention(weights.role) };
        Ok(Self { share: Some(Share { qkv, layout, out }), has_output })
    }

    pub fn forward(&self, input: Normed<'_, '_, B>) -> Result<Unscaled<B::Tensor>> {
        Ok(Self::jointly([(self, input)])?.remove(0))
    }

    /// Attention over several streams as one sequence, each with its own weights. Returns the output of each stream that
    /// has one.
    pub fn jointly<const N: usize>(streams: [(&Self, Normed<'_, '_, B>); N]) -> Result<Vec<Unscaled<B::Tensor>>> {
        let mut read = Vec::with_capacity(N);
        for (layer, input) in streams {
            let precision =
                layer.share.as_ref().map_or(Precision::Model, |share| share.qkv.input_precision(input.context()));
            let (x, stream) = input.read(precision)?;
            read.push((layer, x, stream));
        }
        let inputs = read.iter().map(|(layer, x, stream)| {
            let Share { qkv, layout, .. } = layer.share.as_ref()?;
            let project = Box::new(move |outputs| qkv.unscaled(stream.context(), x, outputs));
            Some(AttentionInput { project, rotations: &stream.rotations, tokens: &stream.tokens, layout })
        });
        let (.., first) = read[0];
        let attended = match inputs.collect::<Option<Vec<_>>>() {
            Some(inputs) => attend(first.context().rank, &inputs, first.causal)?,
            None => Vec::new(),
        };
        let with_outputs = read.iter().enumerate().filter(|(_, (layer, ..))| layer.has_output);
        let outputs = with_outputs.map(|(index, (layer, x, stream))| {
            let out = layer.share.as_ref().and_then(|share| share.out.as_ref());
            Projection::summed(stream.context(), out.zip(attended.get(index)), x.cols())
        });
        outputs.collect()
    }
}
