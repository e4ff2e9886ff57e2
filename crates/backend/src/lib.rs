//! The operations that models are written in.
//!
//! A model is written once, over [`Backend`]. Its operations are coarse on purpose: each is one library call or one
//! fused kernel on a GPU, so the forward pass that reads like the paper is also the fast one.
//!
//! Every tensor is a matrix with a token or a pixel in each row. An operation returns a new tensor, unless it takes a
//! view called `out` to write into. An operation that feeds a linear layer takes the `precision` of that layer's weight,
//! and rounds its result to it. On a GPU, operations only enqueue work; the few that wait for the device say so.

mod adapter;
mod device;
mod dry_run;
mod dtype;
mod error;
pub mod fp8;
pub mod int8;
mod operands;
mod operation;
mod overlap;
mod packed;
mod packing;
mod precision;
mod stored;
mod streaming;
mod tensor;
mod transport;
mod weight;
mod withheld;

use std::ops::Range;

pub use adapter::{Down, RANK_ALIGNMENT, Shrink, Update};
pub use candle_core::quantized::GgmlDType;
pub use device::{DeviceInfo, Fence, OpTime, free_host_bytes};
pub use dry_run::{Cost, DryRun, DryTensor};
pub use dtype::Dtype;
pub use error::{Error, Result};
pub use operands::{
    Activation, Attention, AttentionOutput, Conv, Epilogue, Fade, FeatureMap, Gate, GroupNorm, Linear, Modulation,
    Norm, NormKind, NormingLinear, PIXEL_CHANNELS, Partial, Patches, Posterior, QkNormRope, Rescale, Residual, RopeJob,
    RopePairs, RotatedJob,
};
pub use operation::{AttentionShape, LinearShape, Operation, WIDE_HEAD_SCORES};
pub use overlap::Overlap;
pub use packed::{Packed, PackedRun, RowFormat};
pub use packing::Packing;
pub use precision::Precision;
pub use stored::{Element, StoredRows, StoredScales};
pub use streaming::{BUFFER_ALIGNMENT, HostWeight, WeightBuffer};
pub use tensor::{Tensor, Unscaled};
pub use transport::{InFlight, Message, Transport};
pub use weight::Weight;
pub use withheld::Withheld;

/// The width of the result of [`Backend::distances`]. It is the narrowest matrix that a GPU's operations take.
pub const DISTANCE_COLUMNS: usize = 8;

/// A device, and the operations that it runs.
pub trait Backend: 'static {
    /// A matrix in the device's memory.
    type Tensor: Tensor;

    /// What the device is and how much it can hold.
    fn device(&self) -> Result<DeviceInfo>;

    /// Refuses the first of `operations` that the backend has no implementation for.
    fn check(&self, operations: &[Operation]) -> Result<()>;

    /// Whether a sequence's bits must not depend on what shares its pass, which is what `--batch-invariant` asks for.
    ///
    /// The backend then gives a row the same result among any other rows, as long as all have the same adapters. Callers must
    /// not let the size of a batch, or a sequence's place in it, change the order of a sum or where a value is rounded.
    fn is_batch_invariant(&self) -> bool {
        false
    }

    /// Does ahead of time whatever the first use of each of `operations` would have to, such as loading kernels.
    fn rehearse(&self, _operations: &[Operation]) -> Result<()> {
        Ok(())
    }

    /// The most memory that the backend has held.
    fn peak_bytes(&self) -> usize;

    /// Converts `weights` to their precision and copies them to the device. Their memory is freed when the last of them
    /// is dropped. `progress` is called with the number of values in each piece that arrives.
    fn load(&self, weights: &[Weight<'_>], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<Self::Tensor>>;

    /// Converts a weight that is to be streamed into `out`, which is as long as [`DryRun::bytes`] says.
    fn convert(weight: &Weight<'_>, out: &mut [u8]);

    /// Sets aside so many `bytes` of the device's memory, for `weights` to be streamed through.
    fn weight_buffer(&self, weights: Vec<HostWeight>, bytes: usize) -> Result<Box<dyn WeightBuffer<Self::Tensor>>>;

    /// The weight that `words` hold in `packed` form. It is meant for one operation, and then to be dropped.
    fn unpack(&self, words: &Self::Tensor, packed: &Packed) -> Result<Self::Tensor>;

    /// Copies a row-major matrix with `cols` columns to the device.
    fn upload(&self, values: &[f32], cols: usize, precision: Precision) -> Result<Self::Tensor>;

    /// Copies `x` to the host, row by row. Waits for the device.
    fn download(&self, x: &Self::Tensor) -> Result<Vec<f32>>;

    /// A dense tensor to write into. Its values are undefined until then.
    fn empty(&self, rows: usize, cols: usize, precision: Precision) -> Result<Self::Tensor>;

    /// For each `(out, x)`, writes `x` into `out`, converting its precision.
    fn copy(&self, pairs: &[(Self::Tensor, Self::Tensor)]) -> Result<()>;

    /// Lays the rows of `parts` end to end. Nothing is copied if one dense part has all the rows, in `precision`.
    fn concat(&self, parts: &[Self::Tensor], precision: Precision) -> Result<Self::Tensor> {
        let packing = Packing::new(parts.iter().map(Tensor::rows));
        let is_result = |part: &&Self::Tensor| part.rows() == packing.rows() && part.precision() == precision;
        if let Some(whole) = parts.iter().find(is_result).filter(|part| part.is_dense()) {
            return Ok(whole.clone());
        }
        let out = self.empty(packing.rows(), parts[0].cols(), precision)?;
        let places = packing.sequences().map(|rows| out.slice_rows(rows));
        self.copy(&places.zip(parts.iter().cloned()).collect::<Vec<_>>())?;
        Ok(out)
    }

    /// Lays the columns of `pieces` side by side. Nothing is copied if there is only one.
    fn side_by_side(&self, pieces: &[Self::Tensor]) -> Result<Self::Tensor> {
        if let [whole] = pieces {
            return Ok(whole.clone());
        }
        let columns = Packing::new(pieces.iter().map(Tensor::cols));
        let out = self.empty(pieces[0].rows(), columns.rows(), pieces[0].precision())?;
        let places = columns.sequences().map(|cols| out.slice_cols(cols));
        self.copy(&places.zip(pieces.iter().cloned()).collect::<Vec<_>>())?;
        Ok(out)
    }

    /// Adds up, in order, the matrices shaped like `out` that lie end to end in `terms`.
    fn sum(&self, out: &Self::Tensor, terms: &Self::Tensor) -> Result<()>;

    /// `activation(x Wᵀ + b)`. If W is in 8 bits, `x` is rounded to its precision first.
    fn linear(&self, x: &Self::Tensor, layer: &Linear<Self::Tensor>, epilogue: Epilogue) -> Result<Self::Tensor>;

    /// `x Wᵀ + b`, with FP8's scales left for the next operation to apply, which saves a pass over memory.
    fn linear_unscaled(&self, x: &Self::Tensor, layer: &Linear<Self::Tensor>) -> Result<Unscaled<Self::Tensor>> {
        self.linear(x, layer, Epilogue::NONE).map(Unscaled::from)
    }

    /// [`linear_unscaled`](Self::linear_unscaled) of `pieces` [side by side](Self::side_by_side), which a GPU may read where they are.
    fn linear_of_pieces(
        &self,
        pieces: &[Self::Tensor],
        layer: &Linear<Self::Tensor>,
    ) -> Result<Unscaled<Self::Tensor>> {
        self.linear_unscaled(&self.side_by_side(pieces)?, layer)
    }

    /// The result of each of `shrinks` on `x`, which is a layer's input as the layer is given it.
    fn shrink(&self, x: &Self::Tensor, shrinks: &[Shrink<Self::Tensor>]) -> Result<Vec<Self::Tensor>>;

    /// [`linear`](Self::linear), with `updates` added before the activation. They are never rounded to 8 bits.
    fn updated_linear(
        &self,
        x: &Self::Tensor,
        layer: &Linear<Self::Tensor>,
        updates: &[Update<Self::Tensor>],
        epilogue: Epilogue,
    ) -> Result<Self::Tensor>;

    /// [`linear_unscaled`](Self::linear_unscaled), with any `updates` added.
    fn updated_unscaled(
        &self,
        x: &Self::Tensor,
        layer: &Linear<Self::Tensor>,
        updates: &[Update<Self::Tensor>],
    ) -> Result<Unscaled<Self::Tensor>> {
        if updates.is_empty() {
            return self.linear_unscaled(x, layer);
        }
        self.updated_linear(x, layer, updates, Epilogue::NONE).map(Unscaled::from)
    }

    /// A QKV projection with any `updates`, and then [`qk_norm_rope`](Self::qk_norm_rope), as one kernel where that is quicker.
    fn rotated_linear(
        &self,
        out: Option<&Self::Tensor>,
        x: &Self::Tensor,
        layer: &Linear<Self::Tensor>,
        updates: &[Update<Self::Tensor>],
        rope: &QkNormRope<'_, Self::Tensor>,
    ) -> Result<Self::Tensor> {
        self.qk_norm_rope(out, self.updated_unscaled(x, layer, updates)?, rope)
    }

    /// [`rotated_linear`](Self::rotated_linear) for all of `jobs` in one kernel. They have equally many inputs. Does nothing and returns
    /// false where separate products are quicker.
    fn try_rotated_linears(&self, _jobs: &[RotatedJob<'_, Self::Tensor>]) -> Result<bool> {
        Ok(false)
    }

    /// Whether the second of two calls of [`try_rotated_linears`](Self::try_rotated_linears) beside an exchange gains by being
    /// the minor work of a [`Staggered`](Overlap::Staggered) overlap. Its thread blocks then start as multiprocessors come free.
    /// Each call is given as the rows and the outputs of its jobs, which have weights in the model precision.
    fn staggers_projections(&self, _calls: [&[[usize; 2]]; 2]) -> bool {
        false
    }

    /// Adds `gate * (x Wᵀ + b)` to the residual `stream` in place, with a row of `gate` for each sequence of `packing`. Every
    /// view of `stream` sees the change. Does nothing and returns false where the backend leaves the adding to
    /// [`add_norm`](Self::add_norm).
    fn try_adding_linear(
        &self,
        _stream: &Self::Tensor,
        _x: &Self::Tensor,
        _layer: &Linear<Self::Tensor>,
        _gate: &Self::Tensor,
        _packing: &Packing,
    ) -> Result<bool> {
        Ok(false)
    }

    /// [`linear_of_pieces`](Self::linear_of_pieces) and then [`add_norm`](Self::add_norm) in one kernel. Every view of the stream sees
    /// the sum, and the result is its norm in the model precision. Does nothing and returns `None` where separate kernels are quicker.
    fn try_norming_linear(&self, _op: &NormingLinear<'_, Self::Tensor>) -> Result<Option<Self::Tensor>> {
        Ok(None)
    }

    /// `x * sigmoid(x)`.
    fn silu(&self, x: &Self::Tensor) -> Result<Self::Tensor>;

    /// The exact GELU, by the error function. [`Activation::Gelu`] is its tanh approximation.
    fn gelu(&self, x: &Self::Tensor) -> Result<Self::Tensor>;

    /// `x * sigmoid(1.702 x)`, which is CLIP's approximation of GELU.
    fn quick_gelu(&self, x: &Self::Tensor) -> Result<Self::Tensor>;

    /// `gelu(gate) * up` with the tanh approximation, where the columns of `x` are `[gate | up]`.
    fn gated_gelu(&self, x: &Self::Tensor) -> Result<Self::Tensor>;

    /// `norm(x) * (1 + scale) + shift`, with a modulation for each sequence of `packing`.
    fn norm(
        &self,
        x: &Self::Tensor,
        norm: &Norm<Self::Tensor>,
        modulation: Option<&Modulation<Self::Tensor>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// The residual stream `x` with `residual` added.
    fn add(&self, x: &Self::Tensor, residual: &Residual<Self::Tensor>, packing: &Packing) -> Result<Self::Tensor>;

    /// [`add`](Self::add) and then [`norm`](Self::norm) in one pass over memory. Returns the results of both.
    fn add_norm(
        &self,
        x: &Self::Tensor,
        residual: &Residual<Self::Tensor>,
        norm: &Norm<Self::Tensor>,
        modulation: Option<&Modulation<Self::Tensor>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<(Self::Tensor, Self::Tensor)> {
        let sum = self.add(x, residual, packing)?;
        let normed = self.norm(&sum, norm, modulation, packing, precision)?;
        Ok((sum, normed))
    }

    /// Normalises and rotates each query and key head of `qkv`, whose columns are `[queries | keys | values]`.
    ///
    /// The result is written to `out`, values included, which packs it for an exchange. Without `out`, it overwrites `qkv`.
    fn qk_norm_rope(
        &self,
        out: Option<&Self::Tensor>,
        qkv: Unscaled<Self::Tensor>,
        op: &QkNormRope<'_, Self::Tensor>,
    ) -> Result<Self::Tensor>;

    /// [`qk_norm_rope`](Self::qk_norm_rope) for each of `jobs`, none of which reads what another writes. A GPU does several in
    /// one launch.
    fn qk_norm_ropes(&self, jobs: &[RopeJob<'_, Self::Tensor>]) -> Result<()> {
        jobs.iter().try_for_each(|job| {
            let op = QkNormRope { rotations: &job.rotations(), ..job.op };
            self.qk_norm_rope(Some(&job.out), job.qkv.clone(), &op).map(drop)
        })
    }

    /// Scaled dot-product attention within each sequence.
    fn attention(&self, op: &Attention<'_, Self::Tensor>) -> Result<Self::Tensor>;

    /// The same, written to `out`.
    fn attention_into(&self, out: &Self::Tensor, op: &Attention<'_, Self::Tensor>) -> Result<()> {
        self.copy(&[(out.clone(), self.attention(op)?)])
    }

    /// How many queries of an [`attention`](Self::attention), up to the `most`, to leave for a second call that hides the exchange of
    /// the first's output. That exchange sends so many heads of one token each, and a query has so many `scores`, or keys × heads.
    ///
    /// Zero if two smaller calls would leave much of the device idle.
    fn queries_to_hide(&self, _heads_sent: usize, _scores: usize, _most: usize) -> usize {
        0
    }

    /// T5's attention: scores are not scaled, and each gets a bias by how far its key lies after its query.
    ///
    /// `bias` is `[heads, 2 * reach + 1]` in f32, for offsets from `-reach` to `reach`. Those beyond take the nearest column.
    fn biased_attention(&self, op: &Attention<'_, Self::Tensor>, bias: &Self::Tensor) -> Result<Self::Tensor>;

    /// Attention over some of the keys, to be [merged](Self::merge) with that over the others.
    fn partial_attention(&self, op: &Attention<'_, Self::Tensor>) -> Result<Partial<Self::Tensor>>;

    /// [`partial_attention`](Self::partial_attention) in 8 bits, with an error of a few percent. It takes neither a causal
    /// mask nor grouped keys.
    fn quantized_attention(&self, op: &Attention<'_, Self::Tensor>) -> Result<Partial<Self::Tensor>>;

    /// [`attention`](Self::attention), or the same [in 8 bits](Self::quantized_attention) if `quantized`. A layer in FP8 will
    /// read the rows `for_fp8`, which may be none. A backend that rounds them as it attends saves a pass over memory.
    fn rounding_attention(
        &self,
        op: &Attention<'_, Self::Tensor>,
        quantized: bool,
        _for_fp8: Range<usize>,
    ) -> Result<AttentionOutput<Self::Tensor>> {
        Ok(if quantized { self.quantized_attention(op)?.output } else { self.attention(op)? }.into())
    }

    /// [`qk_norm_rope`](Self::qk_norm_rope) and then [`rounding_attention`](Self::rounding_attention) in 8 bits within each
    /// sequence of `packing`, with one pass over memory fewer. The rotated pairs must be adjacent.
    fn rope_quantized_attention(
        &self,
        qkv: Unscaled<Self::Tensor>,
        rope: &QkNormRope<'_, Self::Tensor>,
        packing: &Packing,
        for_fp8: Range<usize>,
    ) -> Result<AttentionOutput<Self::Tensor>> {
        let (qkv, head_size) = (self.qk_norm_rope(None, qkv, rope)?, rope.rotations.cols());
        self.rounding_attention(&Attention::over(&qkv, rope.heads, head_size, packing, false), true, for_fp8)
    }

    /// Attention over the keys of both `a` and `b`, with its output in `precision`.
    fn merge(
        &self,
        a: &Partial<Self::Tensor>,
        b: &Partial<Self::Tensor>,
        precision: Precision,
    ) -> Result<Partial<Self::Tensor>>;

    /// Guidance in f32: `positive + scale * (positive - negative)`, rescaled.
    fn guide(
        &self,
        positive: &Self::Tensor,
        negative: &Self::Tensor,
        scale: f32,
        rescale: Rescale,
    ) -> Result<Self::Tensor>;

    /// `x + factor * y` in f32.
    fn add_scaled(&self, x: &Self::Tensor, y: &Self::Tensor, factor: f32) -> Result<Self::Tensor>;

    /// `x * factor + addend` in f32, value by value. `factor` and `addend` are shaped like `x`, or each is one row that
    /// serves for all.
    fn multiply_add(&self, x: &Self::Tensor, factor: &Self::Tensor, addend: &Self::Tensor) -> Result<Self::Tensor>;

    /// `[rows, DISTANCE_COLUMNS]` in f32. For each row: the sum of `|x - from|`, the sum of `|from|`, and then zeros.
    fn distances(&self, x: &Self::Tensor, from: &Self::Tensor) -> Result<Self::Tensor>;

    /// Spreads f32 tokens back into pixels, as `x * scale + shift` in the model precision.
    fn unpatchify(
        &self,
        x: &Self::Tensor,
        patches: Patches,
        scale: f32,
        shift: f32,
    ) -> Result<FeatureMap<Self::Tensor>>;

    /// Gathers a VAE encoder's output into tokens. A pixel of `x` has a mean for each channel, and then a log-variance for
    /// each, which is clamped to -30..20. `affine` is `[2, channels]` in f32, and undoes `latents * affine[0] + affine[1]`.
    fn posterior(&self, x: &Self::Tensor, patches: Patches, affine: &Self::Tensor) -> Result<Posterior<Self::Tensor>>;

    /// A convolution with stride 1 and the zero padding that keeps the size, plus `residual`.
    fn conv(
        &self,
        x: &FeatureMap<Self::Tensor>,
        conv: &Conv<Self::Tensor>,
        residual: Option<&Self::Tensor>,
    ) -> Result<FeatureMap<Self::Tensor>>;

    /// [`conv`](Self::conv), of which only these `rows` of pixels are needed. The others may be left undefined.
    fn conv_for_rows(
        &self,
        x: &FeatureMap<Self::Tensor>,
        conv: &Conv<Self::Tensor>,
        residual: Option<&Self::Tensor>,
        _rows: Range<usize>,
    ) -> Result<FeatureMap<Self::Tensor>> {
        self.conv(x, conv, residual)
    }

    /// Repeats every pixel twice in both directions.
    fn upsample(&self, x: &FeatureMap<Self::Tensor>) -> Result<FeatureMap<Self::Tensor>>;

    /// [`upsample`](Self::upsample), and then a 3x3 [`conv`](Self::conv). It takes `x`, so that it can be freed early.
    fn upsampled_conv(
        &self,
        x: FeatureMap<Self::Tensor>,
        conv: &Conv<Self::Tensor>,
    ) -> Result<FeatureMap<Self::Tensor>> {
        let upsampled = self.upsample(&x)?;
        drop(x);
        self.conv(&upsampled, conv, None)
    }

    /// `[2, columns]` in f32: each column's sum and its sum of squares, both divided by `pixels`. So the moments of an
    /// image's strips add up to those of the whole image.
    fn moments(&self, x: &Self::Tensor, pixels: usize) -> Result<Self::Tensor>;

    /// Group normalisation with the given [`moments`](Self::moments).
    fn group_norm(
        &self,
        x: &Self::Tensor,
        moments: &Self::Tensor,
        norm: &GroupNorm<Self::Tensor>,
    ) -> Result<Self::Tensor>;

    /// Scales each pixel's channels to a root mean square of one, multiplies by `weight`, and perhaps applies SiLU.
    fn pixel_norm(&self, x: &Self::Tensor, weight: &Self::Tensor, silu: bool) -> Result<Self::Tensor>;

    /// Cross-fades linearly from the values of `from`, at one edge, to those already in `out`, at the other.
    fn fade(&self, out: &Self::Tensor, from: &Self::Tensor, fade: Fade) -> Result<()>;

    /// Copies RGB bytes to the device, as a row of [`PIXEL_CHANNELS`] for each pixel: its colours from -1 to 1, then zeros.
    fn upload_pixels(&self, rgb: &[u8]) -> Result<Self::Tensor>;

    /// Rounds the first three columns from -1..1 to the bytes of `rgb`, which has three for each row. Waits for the device.
    ///
    /// # Errors
    /// [`Error::NotFinite`] if any of them is NaN or infinite.
    fn pixels(&self, x: &Self::Tensor, rgb: &mut [u8]) -> Result<()>;

    /// Lets the device write [`pixels`](Self::pixels) to `memory` more quickly, if it can. The memory must stay mapped for
    /// as long as any backend is used.
    fn pin(&self, _memory: &mut [u8]) {}

    /// Does `minor` and then `major`. A GPU lets `minor` run on the multiprocessors that `major` leaves idle, and
    /// [withholds](Withheld) the memory that it may use until later work has to follow both.
    ///
    /// Neither may read what the other writes, or call this again unless [`Overlap`] says so. `minor` must not attend, upload, start an exchange or use
    /// streamed weights. It may wait for an exchange, which does not hold up `major`.
    fn overlap<E: From<Error>>(
        &self,
        _kind: Overlap,
        minor: impl FnOnce() -> std::result::Result<(), E>,
        major: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        minor().and_then(|()| major())
    }

    /// The usual [`overlap`](Self::overlap), which is [`Closed`](Overlap::Closed).
    fn concurrently<E: From<Error>>(
        &self,
        minor: impl FnOnce() -> std::result::Result<(), E>,
        major: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.overlap(Overlap::Closed, minor, major)
    }

    /// Does `work` in turn, but with the kernels that it would have as the minor part of [concurrent](Self::concurrently) work.
    /// Its bits then do not depend on whether its weights are streamed.
    fn as_minor<R>(&self, work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Says that the major work has so many `rows` from now on. A GPU chooses the kernels of minor work by that.
    fn expect_major_rows(&self, _rows: usize) {}

    /// [`concurrently`](Self::concurrently) if the two `may_overlap`, and otherwise one after the other. Either way `minor` is
    /// enqueued first, so weights are used in one order, which streaming relies on.
    fn concurrently_if<E: From<Error>>(
        &self,
        may_overlap: bool,
        minor: impl FnOnce() -> std::result::Result<(), E>,
        major: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        if may_overlap { self.concurrently(minor, major) } else { self.as_minor(minor).and_then(|()| major()) }
    }

    /// Marks the work enqueued so far.
    fn fence(&self) -> Result<Fence>;

    /// The time of each kind of operation since the last call, if the backend is profiling. Waits for the device.
    fn take_profile(&self) -> Result<Vec<OpTime>>;
}
