//! The dual-stream block of FLUX and Qwen-Image (Esser et al., "Scaling Rectified Flow Transformers", 2024). Image and text
//! each have an attention and an MLP of their own, and meet only inside attention.

use omni_backend::{Backend, RopePairs};

use super::{AttentionSpec, FeedForward, Normed, Output, Projection, ResidualStream, SelfAttention, Slot};
use crate::Result;
use crate::weights::Weights;

/// Where each sublayer's shift, scale and gate start among a stream's six modulation vectors.
const ATTENTION: usize = 0;
const MLP: usize = 3;

/// The names of one stream's layers in diffusers' attention module.
struct Names {
    qkv: [&'static str; 3],
    norms: [&'static str; 2],
    out: &'static str,
}

const IMAGE: Names = Names { qkv: ["to_q", "to_k", "to_v"], norms: ["norm_q", "norm_k"], out: "to_out.0" };
const TEXT: Names = Names {
    qkv: ["add_q_proj", "add_k_proj", "add_v_proj"],
    norms: ["norm_added_q", "norm_added_k"],
    out: "to_add_out",
};

/// What differs between the dual-stream blocks of two models. Each pair is the image's and then the text's.
pub(crate) struct DualStreamSpec<'a, B: Backend> {
    pub heads: usize,
    pub head_size: usize,
    /// The epsilon of every norm.
    pub eps: f32,
    /// Whether attention's layers have biases.
    pub bias: bool,
    pub modulations: [Slot; 2],
    pub mlp_names: [&'a str; 2],
    /// Builds an MLP from the weights under its name.
    pub mlp: &'a dyn Fn(&Weights<'_, B>) -> Result<FeedForward<B>>,
    /// Whether nothing reads the text after this block's attention, so that the rest of its layers are left out.
    pub text_ends: bool,
}

pub(crate) struct DualStreamBlock<B: Backend> {
    image: StreamLayers<B>,
    text: StreamLayers<B>,
    /// Whether the two streams' layers after attention can run [concurrently](Backend::concurrently).
    may_overlap: bool,
}

impl<B: Backend> DualStreamBlock<B> {
    pub fn new(weights: &Weights<'_, B>, spec: &DualStreamSpec<'_, B>) -> Result<Self> {
        let stream = |index: usize, weights: &Weights<'_, B>, names: &Names, ends: bool| -> Result<_> {
            let attention = AttentionSpec {
                width: spec.heads * spec.head_size,
                heads: spec.heads,
                kv_heads: spec.heads,
                head_size: spec.head_size,
                qkv: names.qkv,
                qkv_bias: spec.bias,
                norms: Some(names.norms),
                eps: spec.eps,
                pairs: RopePairs::Adjacent,
                out: (!ends).then_some(names.out),
                out_bias: spec.bias,
            };
            if ends {
                weights.at("attn").skip(names.out);
                weights.skip(spec.mlp_names[index]);
            }
            Ok(StreamLayers {
                modulation: spec.modulations[index],
                eps: spec.eps,
                attention: SelfAttention::new(&weights.at("attn"), &attention)?,
                mlp: (!ends).then(|| (spec.mlp)(&weights.at(spec.mlp_names[index]))).transpose()?,
            })
        };
        let image = stream(0, weights, &IMAGE, false)?;
        let text = stream(1, &weights.text_stream(), &TEXT, spec.text_ends)?;
        let has_sums = weights.policy.topology.tensor().size > 1;
        let may_overlap = !has_sums && !spec.text_ends && image.are_resident() && text.are_resident();
        Ok(Self { image, text, may_overlap })
    }

    /// What attention reads from the `image` stream.
    pub fn image_input<'s, 'a>(&self, image: &'s mut ResidualStream<'a, B>) -> Normed<'s, 'a, B> {
        self.image.normed(image, ATTENTION)
    }

    pub fn forward(&self, [image, text]: [&mut ResidualStream<'_, B>; 2]) -> Result<()> {
        let mut outputs = SelfAttention::jointly([
            (&self.image.attention, self.image_input(image)),
            (&self.text.attention, self.text.normed(text, ATTENTION)),
        ])?;
        // The text's few tokens fit into the gaps of the image's layers, up to the next block's norm. Failing that they come
        // first, and so hide the transfer of the image's heads between ranks.
        let may_overlap = self.may_overlap && !image.tokens.are_chunked() && !text.tokens.are_chunked();
        (text.postpones, image.postpones) = (may_overlap, may_overlap);
        self.text.finish(text, outputs.remove(1))?;
        self.image.finish(image, outputs.remove(0))
    }
}

/// One stream's half of a block.
struct StreamLayers<B: Backend> {
    modulation: Slot,
    eps: f32,
    attention: SelfAttention<B>,
    /// `None` if the stream ends in this block's attention.
    mlp: Option<FeedForward<B>>,
}

impl<B: Backend> StreamLayers<B> {
    fn normed<'s, 'a>(&self, stream: &'s mut ResidualStream<'a, B>, sublayer: usize) -> Normed<'s, 'a, B> {
        stream.modulated(self.eps, self.modulation, [sublayer, sublayer + 1])
    }

    /// Adds attention's `output` to the stream, and then the MLP's.
    fn finish(&self, stream: &mut ResidualStream<'_, B>, output: Output<B>) -> Result<()> {
        let Some(mlp) = &self.mlp else { return Ok(()) };
        stream.add_gated(output, self.modulation, ATTENTION + 2)?;
        let output = mlp.forward(self.normed(stream, MLP));
        stream.add_gated(output, self.modulation, MLP + 2)
    }

    /// Whether the weights that [`finish`](Self::finish) uses are [resident](Projection::is_resident).
    fn are_resident(&self) -> bool {
        let out = self.attention.share.iter().flat_map(|share| &share.out);
        out.chain(self.mlp.iter().flat_map(FeedForward::projections)).all(Projection::is_resident)
    }
}
