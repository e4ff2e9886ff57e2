//! Operations described by their shapes alone, so that a backend can judge a model before it is loaded.

use crate::{Epilogue, Linear, Precision, Tensor};

/// The most scores that a GPU holds at once for a VAE's attention, whose single head is too wide for a fused kernel.
pub const WIDE_HEAD_SCORES: usize = 64 << 20;

/// One kind of work in a model. It leaves out the number of tokens or pixels, which changes with every request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A linear layer.
    Linear {
        /// The layer.
        shape: LinearShape,
        /// Whether it runs while an exchange with other ranks is in flight.
        beside_exchange: bool,
        /// Whether it is [minor](crate::Backend::as_minor) work.
        is_minor: bool,
    },
    /// A norm over rows, a residual add, or both.
    Norm {
        /// The length of a row.
        width: usize,
    },
    /// The norm and rotation of queries and keys.
    QkNormRope {
        /// The features in a head.
        head_size: usize,
    },
    /// Attention of any kind but the next.
    Attention(AttentionShape),
    /// [Attention with a bias](crate::Backend::biased_attention).
    BiasedAttention {
        /// The features in a head.
        head_size: usize,
    },
    /// A convolution.
    Conv {
        /// Input channels.
        inputs: usize,
        /// Output channels.
        outputs: usize,
    },
    /// Group normalisation.
    GroupNorm {
        /// The channels of all groups.
        channels: usize,
    },
}

/// A linear layer without its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinearShape {
    /// The weight's columns.
    pub inputs: usize,
    /// The weight's rows.
    pub outputs: usize,
    /// The weight's precision.
    pub precision: Precision,
    /// Whether there is a bias.
    pub bias: bool,
    /// What follows the product.
    pub epilogue: Epilogue,
}

impl LinearShape {
    /// The shape of `layer`.
    pub fn of<T: Tensor>(layer: &Linear<T>, epilogue: Epilogue) -> Self {
        let Linear { weight, bias } = layer;
        Self {
            inputs: weight.cols(),
            outputs: weight.rows(),
            precision: weight.precision(),
            bias: bias.is_some(),
            epilogue,
        }
    }
}

/// Attention without its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    /// Query heads.
    pub heads: usize,
    /// Key heads, and value heads.
    pub kv_heads: usize,
    /// The features in a head.
    pub head_size: usize,
    /// Whether a query sees no later key.
    pub causal: bool,
    /// Whether the log-sum-exp is wanted too.
    pub partial: bool,
    /// Whether it runs in 8 bits.
    pub quantized: bool,
}

impl AttentionShape {
    /// The shape of `op`, for a plain [`attention`](crate::Backend::attention).
    pub fn of<T: Tensor>(op: &crate::Attention<'_, T>) -> Self {
        let [heads, kv_heads] = [&op.q, &op.k].map(|x| x.cols() / op.head_size);
        Self { heads, kv_heads, head_size: op.head_size, causal: op.causal, partial: false, quantized: false }
    }
}
