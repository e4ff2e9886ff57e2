//! The DiT's block: attention and a SwiGLU feed-forward, each between two RMS norms.

use omni_backend::{Backend, Branch, Gate, Modulation, Norm, RopePairs, Tensor};
use omni_parallel::Rank;

use super::config::DitConfig;
use crate::Result;
use crate::checkpoint::Weights;
use crate::layers::{AttentionSpec, Context, SelfAttention, SwiGlu};
use crate::stream::Stream;

/// A block's modulation is this many vectors: attention scale and gate, feed-forward scale and gate.
pub(super) const MODULATIONS: usize = 4;

pub(super) struct Block<T> {
    attention: SelfAttention<T>,
    attention_norms: [Norm<T>; 2],
    feed_forward: SwiGlu<T>,
    feed_forward_norms: [Norm<T>; 2],
}

impl<T> Block<T> {
    /// `spread` tells whether the block's tokens are spread over the ranks.
    pub fn new(config: &DitConfig, weights: &Weights<'_, '_, T>, spread: bool) -> Result<Self> {
        let attention = AttentionSpec {
            width: config.dim,
            heads: config.n_heads,
            kv_heads: config.n_heads,
            head_size: config.head_size(),
            spread,
            qkv: ["to_q", "to_k", "to_v"],
            qkv_bias: false,
            norms: config.qk_norm.then_some(["norm_q", "norm_k"]),
            eps: 1e-5,
            pairs: RopePairs::Adjacent,
            out: Some("to_out.0"),
            out_bias: false,
        };
        let (norm, inner) = (|name| weights.rms_norm(name, config.dim, config.norm_eps), config.feed_forward_width());
        Ok(Self {
            attention: SelfAttention::new(&attention, &weights.at("attention"))?,
            attention_norms: [norm("attention_norm1")?, norm("attention_norm2")?],
            feed_forward: SwiGlu::new(["w1", "w3", "w2"], config.dim, inner, &weights.at("feed_forward"))?,
            feed_forward_norms: [norm("ffn_norm1")?, norm("ffn_norm2")?],
        })
    }
}

impl<T: Tensor> Block<T> {
    /// `modulation` is `[sequences, MODULATIONS * dim]`. The caption's refiner has none.
    pub fn forward<B: Backend<Tensor = T>>(
        &self,
        rank: &Rank<B>,
        stream: &mut Stream<'_, B>,
        context: &Context<T>,
        modulation: Option<T>,
    ) -> Result<()> {
        let vector =
            |all: &T, i: usize| all.slice_cols(i * all.cols() / MODULATIONS..(i + 1) * all.cols() / MODULATIONS);
        let [attention_scale, attention_gate, feed_forward_scale, feed_forward_gate] =
            std::array::from_fn(|i| modulation.as_ref().map(|all| vector(all, i)));
        let [attention_scale, feed_forward_scale] =
            [attention_scale, feed_forward_scale].map(|scale| Some(Modulation { scale: scale?, shift: None }));
        let branch = |output, norm: &Norm<T>, gate: Option<T>| Branch {
            output,
            norm: Some(norm.clone()),
            gate: gate.map(|values| Gate { values, tanh: true }),
        };

        let [before, after] = &self.attention_norms;
        let x = stream.read(before, attention_scale.as_ref(), self.attention.input())?;
        stream.add(branch(self.attention.forward(rank, &x, context)?, after, attention_gate));

        let [before, after] = &self.feed_forward_norms;
        let x = stream.read(before, feed_forward_scale.as_ref(), self.feed_forward.input())?;
        stream.add(branch(self.feed_forward.forward(rank, &x)?, after, feed_forward_gate));
        Ok(())
    }
}
