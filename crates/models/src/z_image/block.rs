//! The DiT's block: attention and a SwiGLU feed-forward, each between two RMS norms.

use omni_backend::{Backend, Gate, Modulation, Norm, RopePairs};

use super::config::DitConfig;
use crate::Result;
use crate::layers::{
    AttentionSpec, FeedForward, ModulationLayers, ModulationSpec, Normed, Output, ResidualStream, SelfAttention, Slot,
};
use crate::weights::Weights;

/// A scale and a gate for attention, and then for the feed-forward.
const MODULATION: ModulationSpec = ModulationSpec { vectors: 4, used: 4, silu: false };

pub(super) struct Block<B: Backend> {
    attention: SelfAttention<B>,
    feed_forward: FeedForward<B>,
    /// For each of the two sublayers, the norms before and after it.
    norms: [[Norm<B::Tensor>; 2]; 2],
    /// `None` in the caption's refiner, which does not see the timestep.
    modulation: Option<Slot>,
}

impl<B: Backend> Block<B> {
    pub fn new(
        weights: &Weights<'_, B>,
        config: &DitConfig,
        modulation: Option<&mut ModulationLayers>,
    ) -> Result<Self> {
        let attention = AttentionSpec {
            width: config.dim,
            heads: config.n_heads,
            kv_heads: config.n_heads,
            head_size: config.head_size(),
            qkv: ["to_q", "to_k", "to_v"],
            qkv_bias: false,
            norms: config.qk_norm.then_some(["norm_q", "norm_k"]),
            eps: 1e-5,
            pairs: RopePairs::Adjacent,
            out: Some("to_out.0"),
            out_bias: false,
        };
        let (norm, hidden) = (|name| weights.rms_norm(name, config.dim, config.norm_eps), config.feed_forward_width());
        Ok(Self {
            attention: SelfAttention::new(&weights.at("attention"), &attention)?,
            feed_forward: FeedForward::swiglu(&weights.at("feed_forward"), ["w1", "w3", "w2"], config.dim, hidden)?,
            norms: [[norm("attention_norm1")?, norm("attention_norm2")?], [norm("ffn_norm1")?, norm("ffn_norm2")?]],
            modulation: modulation.map(|layers| layers.add(weights, "adaLN_modulation.0", MODULATION)),
        })
    }

    pub fn forward(&self, stream: &mut ResidualStream<'_, B>) -> Result<()> {
        self.sublayer(0, stream, |x| self.attention.forward(x))?;
        self.sublayer(1, stream, |x| Ok(self.feed_forward.forward(x)))
    }

    /// `norm(x) * (1 + scale)`: the input of sublayer `index`.
    pub fn input<'s, 'a>(&self, index: usize, stream: &'s mut ResidualStream<'a, B>) -> Normed<'s, 'a, B> {
        let [before, _] = &self.norms[index];
        let scale = self.modulation.map(|slot| Modulation { scale: stream.vector(slot, 2 * index), shift: None });
        stream.normed(before, scale)
    }

    /// `x += tanh(gate) * norm(layer(norm(x) * (1 + scale)))`, with the norms and modulation of sublayer `index`.
    fn sublayer(
        &self,
        index: usize,
        stream: &mut ResidualStream<'_, B>,
        layer: impl FnOnce(Normed<'_, '_, B>) -> Result<Output<B>>,
    ) -> Result<()> {
        let [_, after] = &self.norms[index];
        let gate = self.modulation.map(|slot| Gate { values: stream.vector(slot, 2 * index + 1), tanh: true });
        let output = layer(self.input(index, stream))?;
        stream.add(output.scaled(Some(after.clone()), gate));
        Ok(())
    }
}
