//! Attention and an MLP that read the same input, and whose features leave through one output layer (Dehghani et al.,
//! "Scaling Vision Transformers to 22 Billion Parameters", 2023).
//!
//! The features are never joined. The output layer is cut into the columns for each, and the two products are added when
//! the stream is next read. So each half takes the same routes, shares and precisions as it does in any other block.

use omni_backend::{Activation, Backend, Precision};

use super::attending::{Attended, Attending, attend};
use super::{AttentionSpec, FeedForward, Normed, Output, SelfAttention};
use crate::Result;
use crate::weights::Weights;

pub(crate) struct SideBySide<B: Backend> {
    attention: SelfAttention<B>,
    mlp: FeedForward<B>,
}

impl<B: Backend> SideBySide<B> {
    /// The MLP has `hidden` features, which come from the layers `ups`, and biases if attention has. Those layers and
    /// attention's may be [fused](Weights::origins).
    pub fn new(
        weights: &Weights<'_, B>,
        attention: &AttentionSpec<'_>,
        activation: Activation,
        ups: &[&str],
        hidden: usize,
    ) -> Result<Self> {
        let origins = weights.origins(attention.projections().chain(ups.iter().map(|&up| (up, hidden))));
        let (qkv, ups) = origins.split_at(3);
        let (out, shape) = (attention.out.expect("both halves need it"), [attention.width, qkv[0].rows.len() + hidden]);
        Ok(Self {
            attention: SelfAttention::from_origins(weights, attention, qkv, shape[1])?,
            mlp: FeedForward::from_origins(weights, activation, ups, (out, shape), attention.qkv_bias)?,
        })
    }

    pub fn forward(&self, input: Normed<'_, '_, B>) -> Result<Output<B>> {
        let cx = input.stream().context();
        let precision = match [self.attention.input_precision(cx), self.mlp.input_precision(cx)] {
            [Some(one), Some(other)] if one != other => Precision::Model,
            [one, other] => one.or(other).unwrap_or(Precision::Model),
        };
        let (share, mlp) = (self.attention.share.clone(), self.mlp.clone());
        let is_chunked = input.stream().tokens.are_chunked();
        let chunks = attend([Attending { share: share.as_deref(), input, precision }])?.remove(0);
        Ok(Output::new(chunks, move |chunk, weighting, Attended { input, heads }| {
            // The MLP can hide the transfer of attention's heads, but then has fewer multiprocessors from start to end. That
            // pays only on links that are slow enough for chunks.
            if !is_chunked {
                chunk.cx.rank.wait()?;
            }
            let hidden = mlp.hidden(&chunk.cx, &input)?;
            let heads = heads.map(|heads| heads.wait(chunk.cx.rank)).transpose()?;
            let out = share.as_ref().and_then(|share| share.out.as_ref()).zip(heads.as_ref());
            let down = hidden.as_ref().map(|(down, hidden)| (*down, hidden));
            chunk.add(weighting, out.into_iter().chain(down))
        }))
    }
}
