//! The DiT's block. Image and text each have an attention and an MLP of their own, and meet only inside attention.

use omni_backend::{Backend, Branch, Gate, Modulation, Norm, NormKind, Precision, RopePairs, Tensor};
use omni_parallel::Rank;

use super::config::{DitConfig, EPS, MLP_RATIO};
use crate::Result;
use crate::checkpoint::Weights;
use crate::layers::{AttentionSpec, Context, GeluMlp, SelfAttention};
use crate::stream::Stream;

/// A stream's modulation in a block is this many vectors: shift, scale and gate for attention, and again for the MLP.
pub(super) const MODULATIONS: usize = 6;

pub(super) struct Block<T> {
    image_attention: SelfAttention<T>,
    text_attention: SelfAttention<T>,
    image_mlp: GeluMlp<T>,
    /// `None` in the last block, after whose attention nothing reads the text.
    text_mlp: Option<GeluMlp<T>>,
}

/// One of the two streams, on its way through the blocks.
pub(super) struct Lane<'a, B: Backend> {
    stream: Stream<'a, B>,
    context: &'a Context<B::Tensor>,
    /// `[sequences, vectors * width]`: the modulation that is still to come, in the order of its use.
    modulation: B::Tensor,
    width: usize,
}

impl<T> Block<T> {
    pub fn new(config: &DitConfig, weights: &Weights<'_, '_, T>, last: bool) -> Result<Self> {
        let width = config.width();
        // The text stream has too few tokens to gain from FP8.
        let (image, text) = (&weights.quantizable(true), weights);
        let attention = |weights: &Weights<'_, '_, T>, qkv, norms, out| {
            let spec = AttentionSpec {
                width,
                heads: config.num_attention_heads,
                kv_heads: config.num_attention_heads,
                head_size: config.attention_head_dim,
                spread: true,
                qkv,
                qkv_bias: true,
                norms: Some(norms),
                eps: EPS,
                pairs: RopePairs::Adjacent,
                out,
                out_bias: true,
            };
            SelfAttention::new(&spec, &weights.at("attn"))
        };
        let mlp = |weights: &Weights<'_, '_, T>, name| {
            GeluMlp::new(["net.0.proj", "net.2"], width, MLP_RATIO * width, &weights.at(name))
        };
        Ok(Self {
            image_attention: attention(image, ["to_q", "to_k", "to_v"], ["norm_q", "norm_k"], Some("to_out.0"))?,
            text_attention: attention(
                text,
                ["add_q_proj", "add_k_proj", "add_v_proj"],
                ["norm_added_q", "norm_added_k"],
                (!last).then_some("to_add_out"),
            )?,
            image_mlp: mlp(image, "img_mlp")?,
            text_mlp: (!last).then(|| mlp(text, "txt_mlp")).transpose()?,
        })
    }
}

impl<T: Tensor> Block<T> {
    pub fn forward<'a, B: Backend<Tensor = T>>(
        &self,
        rank: &Rank<B>,
        image: &mut Lane<'a, B>,
        text: &mut Lane<'a, B>,
    ) -> Result<()> {
        let outputs = SelfAttention::jointly(
            rank,
            &[
                (&self.image_attention, &image.read(self.image_attention.input())?, image.context),
                (&self.text_attention, &text.read(self.text_attention.input())?, text.context),
            ],
        )?;
        let mlps = std::iter::once(&self.image_mlp).chain(&self.text_mlp);
        for ((lane, output), mlp) in [image, text].into_iter().zip(outputs).zip(mlps) {
            lane.add(output);
            let output = mlp.forward(rank, &lane.read(mlp.input())?)?;
            lane.add(output);
        }
        Ok(())
    }
}

impl<'a, B: Backend> Lane<'a, B> {
    pub fn new(backend: &'a B, x: B::Tensor, context: &'a Context<B::Tensor>, modulation: B::Tensor) -> Self {
        Self { width: x.cols(), stream: Stream::new(backend, x, &context.tokens.packing), context, modulation }
    }

    /// The output layer's input. Its modulation has the scale before the shift.
    pub fn finish(mut self) -> Result<B::Tensor> {
        let (scale, shift) = (self.next_vector(), self.next_vector());
        self.modulated(scale, shift, Precision::Model)
    }

    fn read(&mut self, precision: Precision) -> Result<B::Tensor> {
        let (shift, scale) = (self.next_vector(), self.next_vector());
        self.modulated(scale, shift, precision)
    }

    fn add(&mut self, output: B::Tensor) {
        let gate = Gate { values: self.next_vector(), tanh: false };
        self.stream.add(Branch { output, norm: None, gate: Some(gate) });
    }

    fn modulated(&mut self, scale: B::Tensor, shift: B::Tensor, precision: Precision) -> Result<B::Tensor> {
        let norm = Norm { kind: NormKind::Layer, weight: None, eps: EPS };
        Ok(self.stream.read(&norm, Some(&Modulation { scale, shift: Some(shift) }), precision)?)
    }

    fn next_vector(&mut self) -> B::Tensor {
        let vector = self.modulation.slice_cols(0..self.width);
        self.modulation = self.modulation.slice_cols(self.width..self.modulation.cols());
        vector
    }
}
