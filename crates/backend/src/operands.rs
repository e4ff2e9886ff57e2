//! The parameters of the operations, generic over the tensor type `T`.

use std::ops::Range;

use crate::{Packing, Precision, Tensor, Unscaled};

/// The channels of a picture on a device. Tensor cores want a multiple of 8, so five that are not used follow RGB.
pub const PIXEL_CHANNELS: usize = 8;

/// A linear layer's weight and bias.
#[derive(Clone, Debug)]
pub struct Linear<T> {
    /// `[outputs, inputs]`.
    pub weight: T,
    /// `[outputs, 1]`.
    pub bias: Option<T>,
}

impl<T: Tensor> Linear<T> {
    /// The layer that gives only these outputs.
    pub fn outputs(&self, outputs: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.slice_rows(outputs.clone()));
        Self { weight: self.weight.slice_rows(outputs), bias }
    }
}

/// What a linear layer does to its result before writing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// Applied after the bias.
    pub activation: Activation,
    /// The precision of the result.
    pub precision: Precision,
}

impl Epilogue {
    /// No activation, and the model precision.
    pub const NONE: Self = Self { activation: Activation::None, precision: Precision::Model };
}

/// The activations that can be fused into a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// The identity.
    None,
    /// GELU in its tanh approximation.
    Gelu,
    /// `silu(gate) * up`, where the layer's outputs are `[gate | up]`.
    Swiglu,
}

impl Activation {
    /// The width of the result, for a layer with so many outputs.
    pub fn width(self, outputs: usize) -> usize {
        if self == Self::Swiglu { outputs / 2 } else { outputs }
    }
}

/// A normalisation of each row.
#[derive(Clone, Debug)]
pub struct Norm<T> {
    /// Whether the mean is removed first.
    pub kind: NormKind,
    /// `[1, width]`, multiplied in afterwards.
    pub weight: Option<T>,
    /// Added to the variance.
    pub eps: f32,
}

/// The two row normalisations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Divides by the root mean square.
    Rms,
    /// Subtracts the mean, then divides by the standard deviation.
    Layer,
}

/// The scale and shift that the timestep applies to a norm's output (adaLN).
#[derive(Clone, Debug)]
pub struct Modulation<T> {
    /// `[sequences, width]`. The factor is one plus this.
    pub scale: T,
    /// `[sequences, width]`.
    pub shift: Option<T>,
}

/// What a sublayer adds to the residual stream: `gate * norm(output)`.
#[derive(Clone, Debug)]
pub struct Residual<T> {
    /// The sublayer's result.
    pub output: Unscaled<T>,
    /// The second term of a result that is the sum of two products, such as those of attention and an MLP side by side.
    pub second_output: Option<Unscaled<T>>,
    /// A norm after the sublayer, as in Z-Image's sandwich norm.
    pub norm: Option<Norm<T>>,
    /// The weight that the timestep gives the sublayer.
    pub gate: Option<Gate<T>>,
}

impl<T> Residual<T> {
    /// An output that is added as it is.
    pub fn plain(output: Unscaled<T>) -> Self {
        Self { output, second_output: None, norm: None, gate: None }
    }
}

/// A sublayer's last linear layer, and all that follows it up to the next sublayer's input. The tokens are those of one sequence.
#[derive(Debug)]
pub struct NormingLinear<'a, T> {
    /// The residual stream, which gets `gate * output_norm(x Wᵀ + b)` added in place.
    pub stream: &'a T,
    /// The layer's input `x`, in pieces that lie side by side.
    pub pieces: &'a [T],
    /// W and b.
    pub layer: &'a Linear<T>,
    /// See [`Residual::norm`].
    pub output_norm: Option<&'a Norm<T>>,
    /// See [`Residual::gate`].
    pub gate: Option<&'a Gate<T>>,
    /// The norm by which the next sublayer reads the stream.
    pub norm: &'a Norm<T>,
    /// What follows that norm.
    pub modulation: Option<&'a Modulation<T>>,
}

/// A factor for each feature of each sequence.
#[derive(Clone, Debug)]
pub struct Gate<T> {
    /// `[sequences, width]`.
    pub values: T,
    /// Whether the factor is `tanh(values)`.
    pub tanh: bool,
}

/// Per-head RMS normalisation and rotary position embedding.
#[derive(Debug)]
pub struct QkNormRope<'a, T> {
    /// Query heads.
    pub heads: usize,
    /// Key heads, and value heads.
    pub kv_heads: usize,
    /// `[2, head size]`: the queries' weights, then the keys'. `None` skips the normalisation.
    pub weights: Option<&'a T>,
    /// Added to the mean square.
    pub eps: f32,
    /// `[rows, head size]` in f32: the cosine and sine of each pair's angle, side by side.
    pub rotations: &'a T,
    /// Which features rotate together.
    pub pairs: RopePairs,
}

/// The arguments of one [`qk_norm_rope`](crate::Backend::qk_norm_rope) among [several](crate::Backend::qk_norm_ropes).
pub struct RopeJob<'a, T> {
    /// Where the result goes.
    pub out: T,
    /// The projection.
    pub qkv: Unscaled<T>,
    /// The rows of `op`'s rotations that go with those of `qkv`.
    pub rows: Range<usize>,
    /// The norm and the rotation.
    pub op: QkNormRope<'a, T>,
}

impl<T: Tensor> RopeJob<'_, T> {
    /// The rotations of the job's own tokens.
    pub fn rotations(&self) -> T {
        self.op.rotations.slice_rows(self.rows.clone())
    }
}

/// The arguments of one [`rotated_linear`](crate::Backend::rotated_linear) among [several](crate::Backend::try_rotated_linears).
pub struct RotatedJob<'a, T> {
    /// Where the result goes.
    pub out: T,
    /// The projection's input.
    pub x: T,
    /// The projection.
    pub layer: Linear<T>,
    /// The norm and the rotation.
    pub rope: QkNormRope<'a, T>,
}

/// The two conventions for pairing a head's features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// `(2k, 2k + 1)`, as DiTs do.
    Adjacent,
    /// `(k, k + size / 2)`, as language models do.
    Halves,
}

/// The operands of attention. Heads lie side by side in the columns.
#[derive(Debug)]
pub struct Attention<'a, T> {
    /// `[rows, heads * head size]`.
    pub q: T,
    /// `[rows, key heads * head size]`. With fewer heads than `q`, consecutive query heads share a key head.
    pub k: T,
    /// Shaped like `k`.
    pub v: T,
    /// The features in a head.
    pub head_size: usize,
    /// The sequences in `q`. A query sees the keys of its own sequence only.
    pub queries: &'a Packing,
    /// The same sequences in `k` and `v`.
    pub keys: &'a Packing,
    /// Whether a query sees no key later in the sequence than itself. Queries beyond the last key see all the keys.
    pub causal: bool,
}

impl<'a, T: Tensor> Attention<'a, T> {
    /// Attention over a matrix whose columns are `[queries | keys | values]`, with `heads` query heads.
    pub fn over(qkv: &T, heads: usize, head_size: usize, packing: &'a Packing, causal: bool) -> Self {
        let keys = heads * head_size;
        let values = keys + (qkv.cols() - keys) / 2;
        let [q, k, v] = [0..keys, keys..values, values..qkv.cols()].map(|cols| qkv.slice_cols(cols));
        Self { q, k, v, head_size, queries: packing, keys: packing, causal }
    }

    /// The arithmetic of its two products, with nothing taken off for a causal mask.
    pub fn flops(&self) -> usize {
        let pairs = self.queries.sequences().zip(self.keys.sequences()).map(|(own, seen)| own.len() * seen.len());
        4 * pairs.sum::<usize>() * self.q.cols()
    }
}

/// Attention's output, of which a layer in FP8 will read some rows.
#[derive(Clone, Debug)]
pub struct AttentionOutput<T> {
    /// `[rows, heads * head size]`. The rows that are `in_fp8` are undefined here.
    pub values: T,
    /// The rows that the layer will read, if the backend has rounded them already.
    pub in_fp8: Option<T>,
}

impl<T> From<T> for AttentionOutput<T> {
    fn from(values: T) -> Self {
        Self { values, in_fp8: None }
    }
}

/// Attention over part of the keys.
#[derive(Clone, Debug)]
pub struct Partial<T> {
    /// `[rows, heads * head size]`. Zero for a query that saw no key.
    pub output: T,
    /// `[heads, rows]` in f32: the natural logarithm of the sum of each query's exponentiated scores.
    pub log_sum_exp: T,
}

/// The direction of a cross-fade, in an image whose every row of pixels is one row of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fade {
    /// From the top row to the bottom one.
    Down,
    /// From the left pixel to the right one.
    Across {
        /// The columns that a pixel takes.
        channels: usize,
    },
}

/// How a guided prediction's L2 norm is corrected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rescale {
    /// The prediction is left as it is.
    None,
    /// The whole prediction is scaled down, if needed, to this multiple of the unguided prediction's norm.
    AtMost(f32),
    /// Each row gets the norm of its unguided row.
    EachRow,
}

/// An image with its channels last.
#[derive(Clone, Debug)]
pub struct FeatureMap<T> {
    /// `[height * width, channels]`.
    pub values: T,
    /// In pixels.
    pub height: usize,
    /// In pixels.
    pub width: usize,
}

impl<T> FeatureMap<T> {
    /// A map of the same size that holds `values`.
    pub fn with(&self, values: T) -> Self {
        Self { values, height: self.height, width: self.width }
    }
}

/// A grid of square patches, one token each. A token's values run (row, column, channel), with the channel fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patches {
    /// Patches from top to bottom.
    pub rows: usize,
    /// Patches from left to right.
    pub cols: usize,
    /// A patch's side, in pixels.
    pub side: usize,
}

impl Patches {
    /// The number of tokens.
    pub fn count(self) -> usize {
        self.rows * self.cols
    }
}

/// A normal distribution over latents, in f32 tokens. A sample of it is `mean + deviation * noise`.
#[derive(Clone, Debug)]
pub struct Posterior<T> {
    /// `[tokens, token width]`.
    pub mean: T,
    /// Shaped like `mean`.
    pub deviation: T,
}

/// A square convolution.
#[derive(Clone, Debug)]
pub struct Conv<T> {
    /// `[outputs, side * side * inputs]`, with the input channel fastest.
    pub weight: T,
    /// `[outputs, 1]`.
    pub bias: T,
    /// The kernel's side: 1 or 3.
    pub side: usize,
}

/// Normalisation over groups of channels and all pixels.
#[derive(Clone, Debug)]
pub struct GroupNorm<T> {
    /// The number of groups. Each is a range of channels that share their statistics.
    pub groups: usize,
    /// `[1, channels]`.
    pub weight: T,
    /// `[1, channels]`.
    pub bias: T,
    /// Added to the variance.
    pub eps: f32,
    /// Whether SiLU follows.
    pub silu: bool,
}
