//! The operations that models are written in.
//!
//! A model is written once, over [`Backend`]. Its operations are coarse on purpose: each is one library call or one
//! fused kernel on a GPU, so the forward pass that reads like the paper is also the fast one.
//!
//! Every tensor is a matrix with a token or a pixel in each row. An operation returns a new tensor, unless it takes a
//! view called `out` to write into. One that feeds a linear layer takes the `precision` of that layer's weight, and
//! rounds its result to it. On a GPU operations only enqueue work; the few that wait say so.

mod error;
pub mod fp8;
mod operands;
mod packing;
mod tensor;
mod transport;
mod weight;

use std::fmt;

pub use error::{Error, Result};
pub use operands::{
    Attention, Branch, Conv, Fade, FeatureMap, Gate, GroupNorm, Linear, Modulation, Norm, NormKind, Partial, Patches,
    QkNormRope, Rescale, RopePairs,
};
pub use packing::Packing;
pub use tensor::{Precision, Tensor};
pub use transport::{Message, Transport};
pub use weight::{Dtype, Element, Part, Weight};

/// A device, and the operations that it runs.
pub trait Backend: 'static {
    /// A matrix in the device's memory.
    type Tensor: Tensor;

    /// What the device is and how much it can hold.
    fn device(&self) -> Result<Device>;

    /// The most memory that the backend has held.
    fn peak_bytes(&self) -> usize;

    /// Converts `weights` to their precision and copies them in. `progress` hears how many more values arrived.
    fn load(&self, weights: &[Weight<'_>], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<Self::Tensor>>;

    /// Copies in a row-major matrix with `cols` columns.
    fn upload(&self, values: &[f32], cols: usize, precision: Precision) -> Result<Self::Tensor>;

    /// Copies `x` out, row by row. Waits for the device.
    fn download(&self, x: &Self::Tensor) -> Result<Vec<f32>>;

    /// A dense tensor to write into. Its values are undefined until then.
    fn blank(&self, rows: usize, cols: usize, precision: Precision) -> Result<Self::Tensor>;

    /// For each `(out, x)`, writes `x` into `out`, converting its precision.
    fn copy(&self, pairs: &[(Self::Tensor, Self::Tensor)]) -> Result<()>;

    /// Lays the rows of `parts` end to end. A part that is already the result is not copied.
    fn concat(&self, parts: &[Self::Tensor], precision: Precision) -> Result<Self::Tensor> {
        let packing = Packing::new(parts.iter().map(Tensor::rows));
        let is_result = |part: &&Self::Tensor| part.rows() == packing.rows() && part.precision() == precision;
        if let Some(whole) = parts.iter().find(is_result).filter(|part| part.is_dense()) {
            return Ok(whole.clone());
        }
        let out = self.blank(packing.rows(), parts[0].cols(), precision)?;
        let places = packing.sequences().map(|rows| out.slice_rows(rows));
        self.copy(&places.zip(parts.iter().cloned()).collect::<Vec<_>>())?;
        Ok(out)
    }

    /// Adds up, in order, the matrices shaped like `out` that lie end to end in `terms`.
    fn sum(&self, out: &Self::Tensor, terms: &Self::Tensor) -> Result<()>;

    /// `x Wᵀ + b`. If W is in FP8, this and the next three operations round `x` to FP8 too.
    fn linear(&self, x: &Self::Tensor, layer: &Linear<Self::Tensor>) -> Result<Self::Tensor>;

    /// [`linear`](Self::linear), for a result that will be read only as a [`Branch`] or by
    /// [`qk_norm_rope`](Self::qk_norm_rope). A backend may leave FP8's scales for those to apply, which saves a pass.
    fn product(&self, x: &Self::Tensor, layer: &Linear<Self::Tensor>) -> Result<Self::Tensor> {
        self.linear(x, layer)
    }

    /// `silu(x Gᵀ) * (x Uᵀ)`, where `gate_up` holds the rows of G and then those of U.
    fn swiglu(&self, x: &Self::Tensor, gate_up: &Self::Tensor, precision: Precision) -> Result<Self::Tensor>;

    /// `gelu(x Wᵀ + b)`, in its tanh approximation.
    fn gelu(&self, x: &Self::Tensor, layer: &Linear<Self::Tensor>, precision: Precision) -> Result<Self::Tensor>;

    /// `x * sigmoid(x)`.
    fn silu(&self, x: &Self::Tensor) -> Result<Self::Tensor>;

    /// `norm(x) * (1 + scale) + shift`, with a modulation for each sequence of `packing`.
    fn norm(
        &self,
        x: &Self::Tensor,
        norm: &Norm<Self::Tensor>,
        modulation: Option<&Modulation<Self::Tensor>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<Self::Tensor>;

    /// The residual stream `x` with `branch` added.
    fn add(&self, x: &Self::Tensor, branch: &Branch<Self::Tensor>, packing: &Packing) -> Result<Self::Tensor>;

    /// [`add`](Self::add) and then [`norm`](Self::norm) in one pass over memory. Returns the results of both.
    fn add_norm(
        &self,
        x: &Self::Tensor,
        branch: &Branch<Self::Tensor>,
        norm: &Norm<Self::Tensor>,
        modulation: Option<&Modulation<Self::Tensor>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<(Self::Tensor, Self::Tensor)> {
        let sum = self.add(x, branch, packing)?;
        let normed = self.norm(&sum, norm, modulation, packing, precision)?;
        Ok((sum, normed))
    }

    /// Normalises and rotates each query and key head of `qkv`, whose columns are `[queries | keys | values]`.
    ///
    /// `out` may be the [storage](Tensor::storage) of `qkv`. If it is not, the values are copied too, which packs them for an exchange.
    fn qk_norm_rope(&self, out: &Self::Tensor, qkv: &Self::Tensor, op: &QkNormRope<'_, Self::Tensor>) -> Result<()>;

    /// Scaled dot-product attention within each sequence.
    fn attention(&self, op: &Attention<'_, Self::Tensor>) -> Result<Self::Tensor>;

    /// Attention over some of the keys, to be [merged](Self::merge) with that over the others.
    fn partial_attention(&self, op: &Attention<'_, Self::Tensor>) -> Result<Partial<Self::Tensor>>;

    /// [`partial_attention`](Self::partial_attention) in 8 bits, which errs by a few percent. It has neither a mask nor
    /// grouped keys.
    ///
    /// With `rope`, whose pairs must be adjacent, it does the work of [`qk_norm_rope`](Self::qk_norm_rope) first, and its
    /// operands may be columns of a [product](Self::product).
    fn quantized_attention(
        &self,
        op: &Attention<'_, Self::Tensor>,
        rope: Option<&QkNormRope<'_, Self::Tensor>>,
    ) -> Result<Partial<Self::Tensor>>;

    /// Refuses heads of this size, or any, if [`quantized_attention`](Self::quantized_attention) would.
    fn check_quantized_attention(&self, head_size: usize) -> Result<()>;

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

    /// Spreads f32 tokens back into pixels, as `x * scale + shift` in the model precision.
    fn unpatchify(
        &self,
        x: &Self::Tensor,
        patches: Patches,
        scale: f32,
        shift: f32,
    ) -> Result<FeatureMap<Self::Tensor>>;

    /// A convolution with stride 1 and the zero padding that keeps the size, plus `residual`.
    fn conv(
        &self,
        x: &FeatureMap<Self::Tensor>,
        conv: &Conv<Self::Tensor>,
        residual: Option<&Self::Tensor>,
    ) -> Result<FeatureMap<Self::Tensor>>;

    /// Repeats every pixel twice in both directions.
    fn upsample(&self, x: &FeatureMap<Self::Tensor>) -> Result<FeatureMap<Self::Tensor>>;

    /// Each column's sum, and below it each column's sum of squares, divided by `pixels`, in f32. The moments of an
    /// image's parts add up to the whole's.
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

    /// Mixes `from` into `out`, so that it starts as `from` and passes linearly into its own values.
    fn fade(&self, out: &Self::Tensor, from: &Self::Tensor, fade: Fade) -> Result<()>;

    /// Rounds the first three columns from -1..1 to RGB bytes. Waits for the device.
    ///
    /// # Errors
    /// [`Error::NotFinite`] if any of them is NaN or infinite.
    fn pixels(&self, x: &Self::Tensor) -> Result<Vec<u8>>;

    /// Marks the work enqueued so far.
    fn fence(&self) -> Result<Fence>;

    /// The time of each kind of operation since the last call, if the backend is recording it. Waits for the device.
    fn take_profile(&self) -> Result<Vec<OpTime>>;
}

/// Facts about a device.
#[derive(Clone, Debug)]
pub struct Device {
    /// For messages.
    pub name: String,
    /// Bytes that could be allocated now, where the system tells.
    pub free_bytes: Option<usize>,
    /// Bytes that a value takes in the model precision.
    pub value_bytes: usize,
    /// Whether it takes [`Precision::Fp8`].
    pub has_fp8: bool,
    /// The threads that a GPU runs at once, which shape torch's CUDA noise.
    pub resident_threads: Option<usize>,
}

/// A point in a device's queue of work, which any thread can wait for.
pub struct Fence(Box<dyn FnOnce() -> Result<()> + Send>);

impl Fence {
    /// A fence that is passed when `wait` returns.
    pub fn new(wait: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self(Box::new(wait))
    }

    /// Blocks until the work before the fence is done.
    pub fn wait(self) -> Result<()> {
        (self.0)()
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fence")
    }
}

/// The device time of one kind of operation.
#[derive(Clone, Debug, serde::Serialize)]
pub struct OpTime {
    /// The operation and its shape.
    pub name: String,
    /// How often it ran.
    pub calls: u64,
    /// The total over all calls.
    pub seconds: f64,
    /// The total over all calls; zero for an operation that only moves memory.
    pub flops: f64,
}
