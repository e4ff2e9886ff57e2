//! The DiT's block: attention and a SwiGLU feed-forward, each between two RMS norms.

use omni_backend::{Attention, Backend, Branch, Gate, Linear, Norm, QkNormRope, RopePairs, Tensor};

use super::config::DitConfig;
use crate::Result;
use crate::checkpoint::Weights;
use crate::stream::Stream;

/// A block's modulation is this many vectors: attention scale and gate, feed-forward scale and gate.
pub(super) const MODULATIONS: usize = 4;

pub(super) struct Block<T> {
    heads: usize,
    attention_norms: [Norm<T>; 2],
    qkv: Linear<T>,
    head_norms: Option<T>,
    out: Linear<T>,
    feed_forward_norms: [Norm<T>; 2],
    gate_up: T,
    down: Linear<T>,
}

impl<T> Block<T> {
    pub fn new(config: &DitConfig, weights: &Weights<'_, '_, T>) -> Result<Self> {
        let (dim, inner) = (config.dim, config.feed_forward_width());
        let (attention, feed_forward) = (weights.at("attention"), weights.at("feed_forward"));
        let norm = |name| weights.rms_norm(name, dim, config.norm_eps);
        let head_norms = || attention.head_norms(["norm_q", "norm_k"], config.head_size());
        Ok(Self {
            heads: config.n_heads,
            attention_norms: [norm("attention_norm1")?, norm("attention_norm2")?],
            qkv: attention.merged(&["to_q", "to_k", "to_v"].map(|name| (name, dim)), dim, false)?,
            head_norms: config.qk_norm.then(head_norms).transpose()?,
            out: attention.linear("to_out.0", dim, dim, false)?,
            feed_forward_norms: [norm("ffn_norm1")?, norm("ffn_norm2")?],
            gate_up: feed_forward.merged(&[("w1", inner), ("w3", inner)], dim, false)?.weight,
            down: feed_forward.linear("w2", dim, inner, false)?,
        })
    }
}

impl<T: Tensor> Block<T> {
    /// `modulation` is `[sequences, MODULATIONS * dim]`. The caption's refiner has none.
    pub fn forward<B: Backend<Tensor = T>>(
        &self,
        backend: &B,
        stream: &mut Stream<'_, B>,
        rotations: &T,
        modulation: Option<T>,
    ) -> Result<()> {
        let dim = self.out.weight.rows();
        let [attention_scale, attention_gate, feed_forward_scale, feed_forward_gate] =
            std::array::from_fn(|i| modulation.as_ref().map(|all| all.slice_cols(i * dim..(i + 1) * dim)));
        let branch = |output, norm: &Norm<T>, gate: Option<T>| Branch {
            output,
            norm: Some(norm.clone()),
            gate: gate.map(|values| Gate { values, tanh: true }),
        };

        let [before, after] = &self.attention_norms;
        let x = stream.read(before, attention_scale.as_ref())?;
        let mixed = self.attend(backend, &x, rotations, stream)?;
        stream.add(branch(backend.linear(&mixed, &self.out)?, after, attention_gate));

        let [before, after] = &self.feed_forward_norms;
        let hidden = backend.swiglu(&stream.read(before, feed_forward_scale.as_ref())?, &self.gate_up)?;
        stream.add(branch(backend.linear(&hidden, &self.down)?, after, feed_forward_gate));
        Ok(())
    }

    fn attend<B: Backend<Tensor = T>>(&self, backend: &B, x: &T, rotations: &T, stream: &Stream<'_, B>) -> Result<T> {
        let (heads, weights) = (self.heads, self.head_norms.as_ref());
        let rope = QkNormRope { heads, kv_heads: heads, weights, eps: 1e-5, rotations, pairs: RopePairs::Adjacent };
        let qkv = backend.qk_norm_rope(backend.linear(x, &self.qkv)?, &rope)?;
        Ok(backend.attention(&Attention::over(&qkv, heads, rotations.cols(), stream.packing, false))?)
    }
}
