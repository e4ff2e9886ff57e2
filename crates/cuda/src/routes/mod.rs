//! The table of routes: which kernel runs an operation on which GPU, and what a GPU cannot run.
//!
//! It is plain data, so the launcher can consult it without opening a GPU, and tests can without having one.
//!
//! | Operation | Hopper | Ampere, Ada and GeForce Blackwell | B200 |
//! |---|---|---|---|
//! | A linear layer | cuBLASLt, with our own choice among its kernels | cuBLASLt | The same |
//! | The same in bf16 with up to 64 rows, also with SwiGLU | `hopper/short_linear.cu`, if it has the GPU to itself | As for more rows | The same |
//! | A linear layer in INT8, with any activation | `int8_gemm.cu` | The same | The same |
//! | One in bf16 with GELU | `hopper/linear.cu`, if its tiles fill the GPU | cuBLASLt | The same |
//! | SwiGLU | `hopper/linear.cu`, likewise | cuBLASLt, then `activate.cu` | The same |
//! | GELU or SwiGLU from FP8 to FP8 | `hopper/linear.cu`, likewise, then `hopper/unify_scales.cu` | cuBLASLt, then `activate.cu` | The same |
//! | A QKV projection with its norm and RoPE | `hopper/linear.cu`, likewise | The layer, then `qk_norm_rope.cu` | The same |
//! | That or SwiGLU in bf16, where those tiles do not fill the GPU | `hopper/transposed_linear.cu`, if its own do | As above | The same |
//! | A layer in bf16 whose input is in pieces | `hopper/transposed_linear.cu`, likewise | A copy, then the layer | The same |
//! | A feed-forward's last layer, and its gated add | `hopper/adding_linear.cu`, likewise | The layer, then `add_norm.cu` | The same |
//! | A sublayer's last layer in bf16, its add and the next norm | `hopper/norming_linear.cu`, if one wave of its tiles fills the GPU | As in the row above | The same |
//! | Shrinking an input for adapters | `hopper/shrink.cu` from 2,048 rows on | `shrink.cu` | The same |
//! | A layer with adapters, after that or `mix.cu` | `hopper/updated_linear.cu`, if its tiles fill the GPU | The layer, then `expand.cu` | The same |
//! | Unmasked attention with heads of 128 | `hopper/attention.cu` | `attention.cu` | cuDNN beyond 512 keys |
//! | The same in 8 bits | `hopper/quantized_attention.cu` | Refused | Refused |
//! | Rounding attention's output to FP8 | Either of those two from 2,048 adjacent rows on, then `hopper/unify_scales.cu` | `activate.cu` | The same |
//! | Other attention with heads of 32, 64 or 128 | `attention.cu` | The same | The same |
//! | T5's attention, with heads of 32 or 64 | `attention.cu` | The same | The same |
//! | A VAE's one wide head | Two GEMMs around `softmax.cu` | The same | The same |
//! | A convolution | `hopper/conv.cu` | `conv.cu` | cuDNN |
//! | The same after upsampling | Four of those, with folded filters | The same | `resample.cu`, then cuDNN |
//!
//! Two routes of one operation round differently. So [batch-invariant](Routes::batch_invariant) routes never depend on the
//! rows of a pass. Hopper's GEMM then takes SwiGLU and adapters at every size, and GELU, RoPE, adding and rounding to FP8
//! at none. The transposed, the norming and the short GEMM take nothing. Attention neither rounds nor divides keys.
//! cuBLASLt keeps to one order of its sums.

mod linear;

use std::ops::RangeInclusive;

use omni_backend::{AttentionShape, Error, Operation, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::linear::{LinearRoute, ShrinkRoute, UpdateRoute};
use crate::hopper;

/// Kernels read and write this many values at a time.
pub(crate) const VECTOR: usize = 8;
/// Up to this many keys, one launch for the whole batch beats cuDNN's call for each sequence. Every prompt is this short.
const FEW_KEYS: usize = 512;
/// With fewer rows, a pass of `activate.cu` over attention's output is too short to be worth looser scales.
const LEAST_ROUNDED_ROWS: usize = 2048;
/// With fewer scores, a second launch of `hopper/attention.cu` costs about as much as it could hide.
const LEAST_HIDING_SCORES: usize = 15 << 20;
/// The scores that that kernel computes during the latency of an exchange over NVLink.
const SCORES_PER_EXCHANGE: usize = 21 << 20;
/// Those that it computes while one head of one token travels at 200 GB/s.
const SCORES_PER_HEAD_SENT: usize = 1400;
/// The widest rows that one block of threads can hold: in `activate.cu` and `quantize_int8.cu`, in `add_norm.cu`, and in
/// `group_norm.cu`.
const WIDEST_ACTIVATION: usize = 32_768;
const WIDEST_NORM: usize = 16_384;
const WIDEST_GROUP_NORM: usize = 2048;

/// The generations of GPU that take different routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Generation {
    /// A100, A10 and RTX 30.
    Ampere,
    /// L4, L40S and RTX 40.
    Ada,
    /// H100 and H200.
    Hopper,
    /// B200 and B300.
    Blackwell,
    /// RTX 50, RTX PRO, and whatever follows.
    GeforceBlackwell,
}

impl Generation {
    /// The generation of a compute capability, unless it is older than Ampere.
    fn of(capability: (i32, i32)) -> Option<Self> {
        match capability {
            (..8, _) => None,
            (8, ..9) => Some(Self::Ampere),
            (8, _) => Some(Self::Ada),
            (9, _) => Some(Self::Hopper),
            (10 | 11, _) => Some(Self::Blackwell),
            _ => Some(Self::GeforceBlackwell),
        }
    }

    fn has_fp8(self) -> bool {
        self != Self::Ampere
    }

    fn has_hopper_kernels(self) -> bool {
        self == Self::Hopper
    }

    /// Whether the tensor cores need instructions of their own for their full rate. Elsewhere `mma.sync` reaches it.
    fn has_asynchronous_mma(self) -> bool {
        matches!(self, Self::Hopper | Self::Blackwell)
    }

    fn has_early_launch(self) -> bool {
        !matches!(self, Self::Ampere | Self::Ada)
    }
}

/// One GPU's routes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Routes {
    /// The GPU's name, for messages.
    name: String,
    /// `None` if it is older than Ampere.
    own: Option<Generation>,
    /// Limits the GPU to what that generation has too.
    forced: Option<Generation>,
    batch_invariant: bool,
    multiprocessors: usize,
}

/// Which of cuBLASLt's kernels a product may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlasRoute {
    /// The best for its shape, or for a small product the best that a rehearsal has loaded.
    Quickest,
    /// As `Quickest`, for so many multiprocessors, since the main stream's work leaves few to the side stream.
    Squeezed(usize),
    /// The best for its shape, whatever is loaded.
    ByShape,
    /// As `Quickest` if that kernel adds up in the order of the layer's pinned kernel, and otherwise the pinned one.
    PinnedOrder,
    /// The layer's pinned kernel. `blas/order.rs` says which that is.
    Pinned,
}

impl BlasRoute {
    /// Whether the order of the sums is the same at every number of rows.
    pub fn fixes_order(self) -> bool {
        matches!(self, Self::PinnedOrder | Self::Pinned)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttentionRoute {
    Hopper,
    HopperQuantized,
    Cudnn,
    /// `attention.cu`, which runs on every GPU.
    Portable,
    /// For one head of any size. cuDNN is slow at a VAE's.
    Gemms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConvRoute {
    Hopper,
    Cudnn,
    /// `conv.cu`, which runs on every GPU.
    Portable,
}

impl Routes {
    pub(crate) fn new(name: String, capability: (i32, i32), multiprocessors: usize) -> Self {
        Self { name, own: Generation::of(capability), forced: None, batch_invariant: false, multiprocessors }
    }

    /// The routes that the GPU has in common with the `forced` generation, which is what `--gpu-routes` asks for.
    pub fn limited_to(self, forced: Option<Generation>) -> Self {
        Self { forced, ..self }
    }

    /// The generation that the routes are [limited to](Self::limited_to), if any.
    pub fn forced(&self) -> Option<Generation> {
        self.forced
    }

    /// If `batch_invariant`, only routes that give a row the same bits whatever rows share its operation.
    pub(crate) fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    pub(crate) fn is_batch_invariant(&self) -> bool {
        self.batch_invariant
    }

    fn has(&self, feature: fn(Generation) -> bool) -> bool {
        self.own.is_some_and(feature) && self.forced.is_none_or(feature)
    }

    /// Whether the kernels in `kernels/hopper` are used, and with them our own choice among cuBLASLt's kernels.
    pub(crate) fn uses_hopper_kernels(&self) -> bool {
        self.has(Generation::has_hopper_kernels)
    }

    /// Whether any route goes through cuDNN, which is otherwise neither needed nor loaded.
    pub fn uses_cudnn(&self) -> bool {
        self.has(Generation::has_asynchronous_mma) && !self.uses_hopper_kernels()
    }

    /// Whether a kernel may start while the one before it is still ending (programmatic dependent launch).
    pub(crate) fn launches_early(&self) -> bool {
        self.has(Generation::has_early_launch)
    }

    /// Whether the main stream waits for the others at latches. Other GPUs that launch early may run under WSL, whose driver can hold one
    /// stream's work back until it knows that another waits for it.
    pub(crate) fn uses_latches(&self) -> bool {
        self.uses_hopper_kernels()
    }

    /// Refuses a GPU that is too old for any route, or else the first of `operations` that has none.
    pub fn check(&self, operations: &[Operation]) -> Result<()> {
        if self.own.is_none() {
            let problem = "has no bf16 arithmetic: use an Ampere or later GPU, or pass `--device cpu`";
            return Err(Error::Device(format!("{} {problem}", self.name)));
        }
        operations.iter().try_for_each(|operation| match *operation {
            Operation::Linear { shape, .. } => self.check_linear(&shape),
            Operation::Attention(shape) => self.attention(&shape, 1..=1).map(drop),
            Operation::BiasedAttention { head_size } => check_biased_attention(head_size),
            Operation::Conv { inputs, outputs } => self.conv(inputs, outputs).map(drop),
            Operation::Norm { width } => check_norm(width),
            Operation::QkNormRope { head_size } => check_rope(head_size),
            Operation::GroupNorm { channels } => check_group_norm(channels),
        })
    }

    /// Whether Hopper's attention rounds so many `rows` of its output to FP8, in the way that the GEMM does.
    pub(crate) fn rounds_in_attention(&self, rows: usize) -> bool {
        rows >= LEAST_ROUNDED_ROWS && !self.batch_invariant
    }

    /// Whether Hopper's attention may have lots and duets. Which rows are in those depends on the whole pass.
    pub(crate) fn divides_keys(&self) -> bool {
        self.uses_hopper_kernels() && !self.batch_invariant
    }

    /// See [`Backend::queries_to_hide`](omni_backend::Backend::queries_to_hide). They are whole tiles, or whole warpgroups where
    /// the `most` is the limit. So the two launches have little more work than one would.
    pub(crate) fn queries_to_hide(&self, heads_sent: usize, scores: usize, most: usize) -> usize {
        let enough = (SCORES_PER_EXCHANGE + heads_sent * SCORES_PER_HEAD_SENT) / scores;
        let unit = if enough < most { hopper::TILE_QUERIES } else { hopper::GROUP_QUERIES };
        let queries = enough.min(most) / unit * unit;
        if self.divides_keys() && queries * scores >= LEAST_HIDING_SCORES { queries } else { 0 }
    }

    /// For the two products of [`AttentionRoute::Gemms`], whose shapes are one picture's own.
    pub(crate) fn wide_head_product(&self) -> BlasRoute {
        if self.batch_invariant { BlasRoute::ByShape } else { BlasRoute::Quickest }
    }

    /// Whether each sequence takes the [route](Self::attention) that it would alone. Only cuDNN's depends on the lengths.
    pub(crate) fn routes_each_sequence(&self) -> bool {
        self.batch_invariant && self.uses_cudnn()
    }

    /// `keys` runs from the fewest keys of a sequence to the most, among the sequences that have queries.
    pub(crate) fn attention(&self, shape: &AttentionShape, keys: RangeInclusive<usize>) -> Result<AttentionRoute> {
        let &AttentionShape { heads, kv_heads, head_size, causal, partial, quantized } = shape;
        let (unmasked, hopper) = (!causal && heads == kv_heads, self.uses_hopper_kernels());
        let plain = unmasked && *keys.start() > 0;
        match head_size {
            _ if quantized && !hopper => Err(self.lacks(
                Generation::has_hopper_kernels,
                "8-bit attention",
                "a Hopper",
                "remove --quantize-attention",
            )),
            128 if quantized => Ok(AttentionRoute::HopperQuantized),
            _ if quantized => Err(Error::Unsupported(format!(
                "8-bit attention on a GPU needs heads of 128, and the model's are {head_size}: remove --quantize-attention"
            ))),
            128 if hopper && unmasked && *keys.end() > 0 => Ok(AttentionRoute::Hopper),
            128 if self.uses_cudnn() && plain && *keys.end() > FEW_KEYS => Ok(AttentionRoute::Cudnn),
            32 | 64 | 128 => Ok(AttentionRoute::Portable),
            _ if plain && heads == 1 && !partial => check_alignment(head_size).map(|()| AttentionRoute::Gemms),
            _ => Err(unsupported_heads(head_size)),
        }
    }

    pub(crate) fn conv(&self, inputs: usize, outputs: usize) -> Result<ConvRoute> {
        [inputs, outputs].into_iter().try_for_each(check_alignment)?;
        Ok(if self.uses_hopper_kernels() {
            ConvRoute::Hopper
        } else if self.uses_cudnn() {
            ConvRoute::Cudnn
        } else {
            ConvRoute::Portable
        })
    }

    /// The refusal of `what`, which needs a `feature` that these routes lack.
    fn lacks(&self, feature: fn(Generation) -> bool, what: &str, gpus: &str, remedy: &str) -> Error {
        Error::Unsupported(if self.own.is_some_and(feature) {
            format!("the generation that --gpu-routes names has no {what}: {remedy}, or remove --gpu-routes")
        } else {
            format!("{} has no {what}: {remedy}, or use {gpus} GPU", self.name)
        })
    }
}

pub(crate) fn check_norm(width: usize) -> Result<()> {
    check_alignment(width).and_then(|()| check_width(width, WIDEST_NORM))
}

pub(crate) fn check_group_norm(channels: usize) -> Result<()> {
    check_alignment(channels).and_then(|()| check_width(channels, WIDEST_GROUP_NORM))
}

pub(crate) fn check_rope(head_size: usize) -> Result<()> {
    if head_size.is_power_of_two() && (16..=256).contains(&head_size) {
        Ok(())
    } else {
        Err(unsupported_heads(head_size))
    }
}

pub(crate) fn check_biased_attention(head_size: usize) -> Result<()> {
    if matches!(head_size, 32 | 64) {
        return Ok(());
    }
    Err(needs_cpu(format!("a T5 with heads of {head_size}, and the GPU takes 32 or 64")))
}

fn check_alignment(width: usize) -> Result<()> {
    if width.is_multiple_of(VECTOR) { Ok(()) } else { Err(misaligned(width)) }
}

fn check_width(width: usize, widest: usize) -> Result<()> {
    if width <= widest {
        return Ok(());
    }
    Err(needs_cpu(format!("a layer {width} wide, and the GPU takes {widest} at most")))
}

pub(crate) fn misaligned(width: usize) -> Error {
    needs_cpu(format!("a layer {width} wide, and the GPU needs multiples of {VECTOR}"))
}

fn unsupported_heads(head_size: usize) -> Error {
    needs_cpu(format!("heads of {head_size}, and the GPU takes 32, 64 or 128"))
}

fn needs_cpu(problem: String) -> Error {
    Error::Unsupported(format!("the model has {problem}: pass `--device cpu`"))
}

#[cfg(test)]
mod tests;
