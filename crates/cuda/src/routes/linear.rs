//! The routes of linear layers, with whatever is fused into them.

use omni_backend::{Activation, LinearShape, Precision, Result, RopePairs};

use super::{BlasRoute, Generation, Routes, WIDEST_ACTIVATION, check_alignment, check_width};
use crate::hopper::{self, Multiprocessors, NormingKernel, TransposedKind, TransposedTiling};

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
/// The least share of useful work in the norming GEMM.
const LEAST_NORMING_USE: f64 = 0.86;
/// The multiprocessors that the norming GEMM leaves idle in attention's output layer, which is the one with no more inputs than outputs.
/// A dual-stream block's text needs them for its own output layer.
const LEFT_TO_TEXT: usize = 12;
/// With more rows, a GEMM whose thread blocks start at different times loses more than it gains: they no longer read the same
/// weights at the same time.
const MOST_STAGGERED_ROWS: usize = 2100;
/// Fewer rows than these would leave most of the GPU idle in `hopper/shrink.cu`.
const LEAST_SHRUNK_ROWS: usize = 2048;
/// With more rows, a layer on the side stream takes longer over its arithmetic than over its weights, and needs the whole GPU.
const MOST_SQUEEZED_ROWS: usize = 128;
/// The multiprocessors that a [squeezed](BlasRoute::Squeezed) product is planned for. The last wave of a large GEMM leaves 24 to 96 idle.
const SPARE_MULTIPROCESSORS: usize = 48;
/// The multiprocessors that a *light* one is planned for beside a small image, whose GEMMs leave fewer idle, and for less time.
/// Any other product is slower with this plan.
const FEWER_SPARE_MULTIPROCESSORS: usize = 24;
/// A light product is in bf16 and has at most so many weights, as a text's output layer has, or a rank's share of its other layers.
const MOST_LIGHT_WEIGHTS: usize = 3072 * 3072;
/// A small image has at most so many tokens on a rank, with all the sequences of a pass counted.
const MOST_SMALL_IMAGE_ROWS: usize = 4096;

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
    /// `hopper/short_linear.cu`, which also adds the bias and applies SwiGLU.
    Short,
    /// `int8_gemm.cu`, which applies the scales, the bias and the activation itself.
    Int8,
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

impl Routes {
    /// Refuses a layer that has no route. That depends neither on its rows nor on its company.
    pub(crate) fn check_linear(&self, shape: &LinearShape) -> Result<()> {
        self.linear(shape, 1, true).map(drop)
    }

    /// See [`Gpu::has_company`](crate::gpu::Gpu::has_company).
    pub(crate) fn linear(&self, shape: &LinearShape, rows: usize, has_company: bool) -> Result<LinearRoute> {
        let &LinearShape { inputs, outputs, precision, bias, epilogue } = shape;
        let (activation, width) = (epilogue.activation, epilogue.activation.width(outputs));
        [inputs, width].into_iter().try_for_each(check_alignment)?;
        if self.is_short(shape, rows) && !has_company {
            return Ok(LinearRoute::Short);
        }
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

    /// The variant of Hopper's norming GEMM for a layer whose input is in so many `pieces`, if one wave of its tiles fills the GPU. Its
    /// thread blocks wait for each other, so it takes no layer that [has company](crate::gpu::Gpu::has_company).
    pub(crate) fn norming_kernel(
        &self,
        shape: &LinearShape,
        rows: usize,
        pieces: usize,
        norms_output: bool,
        has_company: bool,
    ) -> Option<NormingKernel> {
        let &LinearShape { inputs, outputs, precision, .. } = shape;
        let suits = precision == Precision::Model && inputs > 0 && pieces <= hopper::MOST_NORMING_PIECES;
        let room = self.multiprocessors.saturating_sub(if inputs > outputs { 0 } else { LEFT_TO_TEXT });
        let fills = |kernel: &NormingKernel| {
            let used = (rows * outputs) as f64 / (self.multiprocessors * kernel.area()) as f64;
            used > LEAST_NORMING_USE && kernel.blocks(rows, outputs).is_some_and(|blocks| blocks <= room)
        };
        // A norm of the output makes the thread blocks wait twice. That leaves a gain only where cuBLASLt could not read the input.
        let gains = !norms_output || pieces > 1;
        let may = suits && gains && self.uses_hopper_kernels() && !has_company && !self.batch_invariant;
        NormingKernel::ALL.into_iter().find(fills).filter(|_| may)
    }

    /// Whether Hopper's short GEMM suits a layer that has the GPU to itself. cuBLASLt can do with fewer multiprocessors, and without
    /// clusters.
    fn is_short(&self, shape: &LinearShape, rows: usize) -> bool {
        let &LinearShape { inputs, outputs, precision, epilogue, .. } = shape;
        let suits = [precision, epilogue.precision] == [Precision::Model; 2] && epilogue.activation != Activation::Gelu;
        let is_short = (1..=hopper::MOST_SHORT_ROWS).contains(&rows) && inputs * outputs > 0;
        suits && is_short && self.uses_hopper_kernels() && !self.batch_invariant
    }

    /// For a linear layer, whose `rows` may belong to several sequences. If it is minor work, the major work has so many `major_rows`.
    pub(crate) fn layer_product(&self, shape: &LinearShape, rows: usize, major_rows: Option<usize>) -> BlasRoute {
        let is_light = shape.precision == Precision::Model && shape.inputs * shape.outputs <= MOST_LIGHT_WEIGHTS;
        match (self.batch_invariant, self.uses_hopper_kernels(), major_rows.filter(|_| rows <= MOST_SQUEEZED_ROWS)) {
            (false, true, Some(..=MOST_SMALL_IMAGE_ROWS)) if is_light => {
                BlasRoute::Squeezed(FEWER_SPARE_MULTIPROCESSORS)
            }
            (false, true, Some(_)) => BlasRoute::Squeezed(SPARE_MULTIPROCESSORS),
            (false, ..) => BlasRoute::Quickest,
            (true, true, _) => BlasRoute::PinnedOrder,
            (true, false, _) => BlasRoute::Pinned,
        }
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
}
