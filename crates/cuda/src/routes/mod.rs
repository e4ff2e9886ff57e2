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
//! at none. The transposed and the short GEMM take nothing. Attention neither rounds nor divides keys. cuBLASLt
//! keeps to one order of its sums.

use std::ops::RangeInclusive;

use omni_backend::{Activation, AttentionShape, Error, LinearShape, Operation, Precision, Result, RopePairs};
use serde::{Deserialize, Serialize};

use crate::hopper::{self, Multiprocessors, TransposedKind, TransposedTiling};

/// Kernels read and write this many values at a time.
pub(crate) const VECTOR: usize = 8;
/// Up to this many keys, one launch for the whole batch beats cuDNN's call for each sequence. Every prompt is this short.
const FEW_KEYS: usize = 512;
/// Below these shares of useful work in Hopper's GEMM, cuBLASLt and any further pass over the product are quicker. The
/// small gains are those of GELU and of RoPE in bf16. Judge a change by whole requests: at the power limit, a kernel that is
/// quicker alone can lower the clock for all the others.
const LEAST_USE_FOR_SMALL_GAIN: f64 = 0.95;
const LEAST_SWIGLU_USE: f64 = 0.92;
const LEAST_ROPE_USE: f64 = 0.9;
const LEAST_ADDING_USE: f64 = 0.93;
const LEAST_ROUNDING_USE: f64 = 0.88;
/// Beside an exchange cuBLASLt runs without clusters of thread blocks and is slower, so our GEMM wins at a lower use.
const LEAST_ROPE_USE_BESIDE_EXCHANGE: f64 = 0.85;
const LEAST_UPDATED_USE: f64 = 0.85;
/// The same for the transposed GEMM. Its gain is large beside an exchange, and where it saves a copy of its input.
const LEAST_TRANSPOSED_USE: f64 = 0.92;
const LEAST_TRANSPOSED_USE_FOR_LARGE_GAIN: f64 = 0.82;
/// With more rows, a GEMM whose thread blocks start at different times loses more than it gains: they no longer read the same
/// weights at the same time.
const MOST_STAGGERED_ROWS: usize = 2100;
/// Fewer rows than these would leave most of the GPU idle in `hopper/shrink.cu`.
const LEAST_SHRUNK_ROWS: usize = 2048;
/// With fewer rows, a pass of `activate.cu` over attention's output is too short to be worth looser scales.
const LEAST_ROUNDED_ROWS: usize = 2048;
/// With fewer scores, a second launch of `hopper/attention.cu` costs about as much as it could hide.
const LEAST_HIDING_SCORES: usize = 15 << 20;
/// The scores that that kernel computes during the latency of an exchange over NVLink.
const SCORES_PER_EXCHANGE: usize = 21 << 20;
/// Those that it computes while one head of one token travels at 200 GB/s.
const SCORES_PER_HEAD_SENT: usize = 1400;
/// With more rows, a layer on the side stream takes longer over its arithmetic than over its weights, and needs the whole GPU.
const MOST_SQUEEZED_ROWS: usize = 128;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinearRoute {
    /// cuBLASLt, which also adds the bias and applies GELU in bf16.
    Blas,
    /// cuBLASLt, and then a pass of `activate.cu` for FP8's scales, the activation and the rounding.
    BlasThenActivate,
    /// `hopper/linear.cu`, for SwiGLU, or for an activation that it also [rounds](Routes::rounds_in_gemm).
    Hopper,
    /// For GELU in bf16: `hopper/linear.cu`, unless an exchange holds some multiprocessors, and then cuBLASLt.
    HopperOrBlas,
    /// `int8_gemm.cu`, which applies the scales, the bias and the activation itself.
    Int8,
}

/// Which of cuBLASLt's kernels a product may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlasRoute {
    /// The best for its shape, or for a small product the best that a rehearsal has loaded.
    Quickest,
    /// As `Quickest`, for the few multiprocessors that the main stream's work leaves to the side stream.
    Squeezed,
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
pub(crate) enum ShrinkRoute {
    Hopper,
    /// `shrink.cu`, which runs on every GPU.
    Portable,
    /// `shrink.cu` with one tile at every size, since its tiles differ in the order of their sums.
    PortableOneTile,
}

/// The routes of a linear layer that adapters update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UpdateRoute {
    /// `hopper/updated_linear.cu`, which adds the updates as it multiplies.
    Hopper,
    /// The layer's own route without its activation, and then `expand.cu`.
    Expand,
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
            Operation::Linear { shape, .. } => self.linear(&shape, 1).map(drop),
            Operation::Attention(shape) => self.attention(&shape, 1..=1).map(drop),
            Operation::BiasedAttention { head_size } => check_biased_attention(head_size),
            Operation::Conv { inputs, outputs } => self.conv(inputs, outputs).map(drop),
            Operation::Norm { width } => check_norm(width),
            Operation::QkNormRope { head_size } => check_rope(head_size),
            Operation::GroupNorm { channels } => check_group_norm(channels),
        })
    }

    pub(crate) fn linear(&self, shape: &LinearShape, rows: usize) -> Result<LinearRoute> {
        let &LinearShape { inputs, outputs, precision, bias, epilogue } = shape;
        let (activation, width) = (epilogue.activation, epilogue.activation.width(outputs));
        [inputs, width].into_iter().try_for_each(check_alignment)?;
        if precision == Precision::Int8 {
            return check_width(inputs, WIDEST_ACTIVATION).map(|()| LinearRoute::Int8);
        }
        if precision == Precision::Fp8 {
            if !self.has(Generation::has_fp8) {
                let remedy = "replace --quantization fp8 with --quantization int8";
                return Err(self.lacks(Generation::has_fp8, "FP8", "an Ada or later", remedy));
            }
            // `activate.cu` rounds an input that does not come in FP8.
            check_width(inputs, WIDEST_ACTIVATION)?;
        } else if activation != Activation::Swiglu {
            let is_quicker = activation == Activation::Gelu
                && !self.batch_invariant
                && self.takes_hopper_gemm(shape, rows, false, LEAST_USE_FOR_SMALL_GAIN);
            return Ok(if is_quicker { LinearRoute::HopperOrBlas } else { LinearRoute::Blas });
        }
        check_width(width, WIDEST_ACTIVATION)?;
        let rounds = self.rounds_in_gemm(shape);
        let suits = if activation == Activation::Swiglu { !bias } else { rounds };
        let least_use = if rounds { LEAST_ROUNDING_USE } else { LEAST_SWIGLU_USE };
        let fused = suits && self.takes_hopper_gemm(shape, rows, false, least_use);
        Ok(if fused { LinearRoute::Hopper } else { LinearRoute::BlasThenActivate })
    }

    /// Whether Hopper's GEMM, if it runs the layer, also rounds the result to FP8. It picks other scales than `activate.cu`.
    pub(crate) fn rounds_in_gemm(&self, &LinearShape { precision, epilogue, .. }: &LinearShape) -> bool {
        [precision, epilogue.precision] == [Precision::Fp8; 2]
            && epilogue.activation != Activation::None
            && !self.batch_invariant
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

    /// Whether Hopper's GEMM can run the layer, with more than `least_use` of its work useful. Batch-invariant routes
    /// accept any share. Only a `plain` layer, with neither an activation nor RoPE, may have narrow tiles.
    fn takes_hopper_gemm(&self, shape: &LinearShape, rows: usize, plain: bool, least_use: f64) -> bool {
        let used = || hopper::linear_tiling(rows, shape.outputs, plain, self.multiprocessors).used;
        self.uses_hopper_kernels() && used() > if self.batch_invariant { 0.0 } else { least_use }
    }

    /// Whether Hopper's GEMM normalises and rotates a QKV projection's `heads`, given their size and their pairs.
    pub(crate) fn fuses_rope(
        &self,
        shape: &LinearShape,
        rows: usize,
        updates: usize,
        heads: (usize, RopePairs),
        multiprocessors_beside_exchange: Option<usize>,
    ) -> bool {
        let suits = heads == (128, RopePairs::Adjacent)
            && shape.precision != Precision::Int8
            && updates <= hopper::MOST_UPDATES
            && !self.batch_invariant;
        if let Some(multiprocessors) = multiprocessors_beside_exchange {
            let used = || hopper::linear_tiling(rows, shape.outputs, false, multiprocessors).used;
            return suits && self.uses_hopper_kernels() && used() > LEAST_ROPE_USE_BESIDE_EXCHANGE;
        }
        let is_small_gain = shape.precision == Precision::Model && updates == 0;
        let least_use = if is_small_gain { LEAST_USE_FOR_SMALL_GAIN } else { LEAST_ROPE_USE };
        suits && self.takes_hopper_gemm(shape, rows, false, least_use)
    }

    /// The tiling in which Hopper's transposed GEMM runs layers in bf16, if it is the quickest. Those have so many rows and outputs
    /// each.
    pub(crate) fn transposed_tiling(
        &self,
        layers: &[[usize; 2]],
        kind: TransposedKind,
        multiprocessors: Multiprocessors,
    ) -> Option<TransposedTiling> {
        let is_beside_exchange = multiprocessors.free < self.multiprocessors;
        let least_use = if is_beside_exchange || kind == TransposedKind::Terms {
            LEAST_TRANSPOSED_USE_FOR_LARGE_GAIN
        } else {
            LEAST_TRANSPOSED_USE
        };
        let best = || TransposedTiling::best(layers, kind, multiprocessors);
        (self.uses_hopper_kernels() && !self.batch_invariant).then(best)?.filter(|tiling| tiling.used > least_use)
    }

    /// The same within a staggered overlap, where clusters may take [all](Multiprocessors::all_paired) the free multiprocessors. That
    /// changes the tiles and never the route, since streamed weights are not staggered and must give the same bits.
    pub(crate) fn staggered_tiling(
        &self,
        layers: &[[usize; 2]],
        kind: TransposedKind,
        multiprocessors: Multiprocessors,
    ) -> Option<TransposedTiling> {
        self.transposed_tiling(layers, kind, multiprocessors)?;
        TransposedTiling::best(layers, kind, multiprocessors.all_paired())
    }

    /// See [`Backend::staggers_projections`](omni_backend::Backend::staggers_projections). The exchange leaves so many
    /// multiprocessors `free`. Both calls must be one kernel, or a pass for RoPE would wait behind the other's GEMM.
    pub(crate) fn staggers_projections(&self, [first, second]: [&[[usize; 2]]; 2], free: usize) -> bool {
        let is_one_kernel = |layers, is_staggered| {
            let multiprocessors = Multiprocessors::new(self.multiprocessors, free, is_staggered);
            self.transposed_tiling(layers, TransposedKind::Rope, multiprocessors).is_some()
        };
        first.iter().all(|&[rows, _]| rows <= MOST_STAGGERED_ROWS)
            && is_one_kernel(first, false)
            && is_one_kernel(second, true)
    }

    /// Whether Hopper's GEMM adds a layer's gated result to the residual stream. That saves nothing in attention's output layer,
    /// which has no more inputs than outputs.
    pub(crate) fn adds_in_gemm(&self, shape: &LinearShape, rows: usize) -> bool {
        let suits = shape.inputs > shape.outputs && shape.precision != Precision::Int8 && !self.batch_invariant;
        suits && self.takes_hopper_gemm(shape, rows, false, LEAST_ADDING_USE)
    }

    /// Whether Hopper's short GEMM runs a layer. One that `has_company`, as minor work or beside an exchange, keeps to cuBLASLt, which can do
    /// with fewer multiprocessors and without clusters.
    pub(crate) fn is_short(&self, shape: &LinearShape, rows: usize, has_company: bool) -> bool {
        let &LinearShape { inputs, outputs, precision, epilogue, .. } = shape;
        let suits = [precision, epilogue.precision] == [Precision::Model; 2] && epilogue.activation != Activation::Gelu;
        let is_short = (1..=hopper::MOST_SHORT_ROWS).contains(&rows) && inputs * outputs > 0;
        suits && is_short && self.uses_hopper_kernels() && !has_company && !self.batch_invariant
    }

    /// For a linear layer, whose `rows` may belong to several sequences. Minor work usually runs on the side stream.
    pub(crate) fn layer_product(&self, rows: usize, is_minor: bool) -> BlasRoute {
        match (self.batch_invariant, self.uses_hopper_kernels()) {
            (false, true) if is_minor && rows <= MOST_SQUEEZED_ROWS => BlasRoute::Squeezed,
            (false, _) => BlasRoute::Quickest,
            (true, true) => BlasRoute::PinnedOrder,
            (true, false) => BlasRoute::Pinned,
        }
    }

    /// For the two products of [`AttentionRoute::Gemms`], whose shapes are one picture's own.
    pub(crate) fn wide_head_product(&self) -> BlasRoute {
        if self.batch_invariant { BlasRoute::ByShape } else { BlasRoute::Quickest }
    }

    /// `rows` are those of all the adapters together.
    pub(crate) fn shrink(&self, rows: usize) -> ShrinkRoute {
        if self.uses_hopper_kernels() && (rows >= LEAST_SHRUNK_ROWS || self.batch_invariant) {
            ShrinkRoute::Hopper
        } else if self.batch_invariant {
            ShrinkRoute::PortableOneTile
        } else {
            ShrinkRoute::Portable
        }
    }

    pub(crate) fn updated_linear(&self, shape: &LinearShape, rows: usize, updates: usize) -> UpdateRoute {
        let gated_with_bias = shape.epilogue.activation == Activation::Swiglu && shape.bias;
        let suits =
            shape.precision != Precision::Int8 && !gated_with_bias && (1..=hopper::MOST_UPDATES).contains(&updates);
        let plain = shape.epilogue.activation == Activation::None;
        let fused = suits && self.takes_hopper_gemm(shape, rows, plain, LEAST_UPDATED_USE);
        if fused { UpdateRoute::Hopper } else { UpdateRoute::Expand }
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
