//! A transformer's two sublayers, as a rank holds them. This is where tensor and sequence parallelism meet the weights,
//! so that no model has to know about either.
//!
//! Under tensor parallelism a rank reads only its own heads and hidden features from disk (Shoeybi et al.,
//! "Megatron-LM", 2019). Its last layer then gives a partial sum, and the ranks add theirs up.

use std::ops::Range;

use omni_backend::{Backend, Linear, Precision, RopePairs, Tensor};
use omni_parallel::{Heads, Qkv, Rank, Source, Tokens, attend};

use crate::Result;
use crate::checkpoint::Weights;

/// An attention sublayer's tensors in a checkpoint, and its dimensions.
pub(crate) struct AttentionSpec<'a> {
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Whether its tokens are [spread](Tokens::spread) over the ranks.
    pub spread: bool,
    pub qkv: [&'a str; 3],
    pub qkv_bias: bool,
    /// The norms of the queries and of the keys.
    pub norms: Option<[&'a str; 2]>,
    pub eps: f32,
    pub pairs: RopePairs,
    pub out: &'a str,
    pub out_bias: bool,
}

pub(crate) struct SelfAttention<T> {
    /// `None` on a rank that has no heads.
    share: Option<(Qkv<T>, Linear<T>)>,
}

impl<T> SelfAttention<T> {
    pub fn new(spec: &AttentionSpec<'_>, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let AttentionSpec { width, head_size, .. } = *spec;
        let heads = if spec.spread {
            Heads::spread(weights.topology, spec.heads, head_size)
        } else {
            Heads::whole(weights.topology, spec.heads, spec.kv_heads, head_size)
        };
        if heads.features().is_empty() {
            return Ok(Self { share: None });
        }
        let outputs = [spec.heads, spec.kv_heads, spec.kv_heads].map(|heads| heads * head_size);
        let slices = heads.weight_rows().flat_map(|rows| spec.qkv.into_iter().zip(outputs).zip(rows));
        let slices: Vec<_> = slices.map(|((name, outputs), rows)| (name, outputs, rows)).collect();
        let projection = weights.some_outputs(&slices, width, spec.qkv_bias)?;
        let norms = spec.norms.map(|names| weights.head_norms(names, head_size)).transpose()?;
        let out = weights.some_inputs(spec.out, [width, outputs[0]], heads.features(), spec.out_bias)?;
        Ok(Self { share: Some((Qkv { heads, projection, norms, eps: spec.eps, pairs: spec.pairs }, out)) })
    }
}

impl<T: Tensor> SelfAttention<T> {
    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, x: &T, context: &Context<T>) -> Result<T> {
        let Context { tokens, rotations, causal } = context;
        let partial = self.share.as_ref().map(|(qkv, out)| {
            let mixed = attend(rank, &[Source { x, rotations, tokens, qkv }], *causal)?;
            rank.backend.linear(&mixed[0], out)
        });
        add_up(rank, partial.transpose()?, x)
    }
}

/// What every attention layer of a forward pass needs to know about the tokens.
pub(crate) struct Context<T> {
    pub tokens: Tokens,
    /// Those of this rank's rows.
    pub rotations: T,
    pub causal: bool,
}

/// `down(silu(gate(x)) * up(x))`.
pub(crate) struct SwiGlu<T> {
    /// `None` on a rank that has no features.
    share: Option<(T, Linear<T>)>,
}

impl<T> SwiGlu<T> {
    pub fn new([gate, up, down]: [&str; 3], width: usize, inner: usize, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let own: Range<usize> = weights.topology.features(inner);
        if own.is_empty() {
            return Ok(Self { share: None });
        }
        let gate_up = weights.some_outputs(&[gate, up].map(|name| (name, inner, own.clone())), width, false)?.weight;
        Ok(Self { share: Some((gate_up, weights.some_inputs(down, [width, inner], own, false)?)) })
    }
}

impl<T: Tensor> SwiGlu<T> {
    pub fn forward<B: Backend<Tensor = T>>(&self, rank: &Rank<B>, x: &T) -> Result<T> {
        let backend = &rank.backend;
        let partial = self.share.as_ref().map(|(gate_up, down)| backend.linear(&backend.swiglu(x, gate_up)?, down));
        add_up(rank, partial.transpose()?, x)
    }
}

/// The sum of the ranks' partial outputs, which are shaped like `x`.
fn add_up<B: Backend>(rank: &Rank<B>, partial: Option<B::Tensor>, x: &B::Tensor) -> Result<B::Tensor> {
    let zeros = || rank.backend.upload(&vec![0.0; x.rows() * x.cols()], x.cols(), Precision::Model);
    Ok(rank.all_reduce(rank.topology.tensor(), partial.map_or_else(zeros, Ok)?)?)
}
