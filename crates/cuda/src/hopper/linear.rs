//! Launching the kernels of `kernels/hopper/linear.cuh`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Activation, Linear, Packing, Precision, QkNormRope, Result, Tensor, Update};

use super::segments::{Segments, SegmentsView};
use super::{Hopper, Multiprocessors, PANEL_BYTES, grid, result_map, tensor_map};
use crate::kernels::Argument;
use crate::tensor::{ScalesView, Starts, View, value_bytes};
use crate::{Cuda, GpuTensor};

/// The most updates that one launch takes.
pub(crate) const MOST_UPDATES: usize = 12;
const TILE: usize = 128;
/// The rows of W in a narrow tile, which a layer without an activation may have instead of twice [`TILE`].
const NARROW: usize = 240;
/// The rows of the result that a warp stores at a time.
const WARP_ROWS: usize = 16;
const GROUPS: usize = 2;
/// The thread blocks of a cluster.
const BLOCKS: usize = 2;
/// How much of the input is expected to stay in L2. The kernel works through the rows in bands of this size.
pub(super) const BAND_BYTES: usize = 17 << 20;

/// Mirrors `Maps` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Maps {
    x: CUtensorMap,
    w: CUtensorMap,
}

impl Maps {
    fn new(x: &GpuTensor, w: &GpuTensor) -> Result<Self> {
        [x, w].into_iter().try_for_each(|operand| operand.bf16_or_codes(operand.rows(), x.cols()).map(drop))?;
        Ok(Self { x: tensor_map(x, TILE / GROUPS)?, w: tensor_map(w, TILE)? })
    }
}

/// What follows a layer's scales and bias.
#[derive(Clone, Copy)]
pub(crate) enum Finish<'a> {
    Activation(Activation),
    /// For heads of 128, and adjacent pairs.
    Rope(&'a QkNormRope<'a, GpuTensor>),
    /// Multiplying by a row of the gate for each sequence, and adding that to the output. It takes no updates.
    Add(&'a GpuTensor, &'a Packing),
}

/// Mirrors `Output` in `epilogue.cuh`.
#[repr(C, align(128))]
struct Output {
    map: CUtensorMap,
    matrix: View,
    segments: SegmentsView,
    scales: ScalesView,
    rope: Rope,
    gate: Gate,
    /// Must be 0.
    zero: u32,
}

/// Mirrors `Gate` in `epilogue.cuh`.
#[derive(Default)]
#[repr(C)]
struct Gate {
    values: View,
    packing: Starts,
}

/// Mirrors `Rope` in `rope.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Rope {
    weights: View,
    rotations: View,
    first_key: i32,
    first_value: i32,
    eps: f32,
}

impl Rope {
    pub fn new(op: &QkNormRope<'_, GpuTensor>, out: &GpuTensor) -> Result<Self> {
        let (rotations, first_key, keys) = (op.rotations, op.heads * TILE, op.kv_heads * TILE);
        let found = (rotations.rows(), rotations.cols(), rotations.precision, first_key + 2 * keys);
        assert_eq!(found, (out.rows(), TILE, Precision::Full, out.cols()), "the heads do not fit");
        Ok(Self {
            weights: View::optional(op.weights, 2, TILE)?,
            rotations: rotations.view()?,
            first_key: first_key as i32,
            first_value: (first_key + keys) as i32,
            eps: op.eps,
        })
    }
}

/// Mirrors `Operands` in the kernel.
#[repr(C, align(128))]
struct LinearOperands {
    maps: Maps,
    out: Output,
    steps: i32,
    band: i32,
}

/// Mirrors `Updates` in the kernel.
#[repr(C, align(128))]
struct Updates {
    maps: [Maps; MOST_UPDATES],
    rectangles: [[i32; 5]; MOST_UPDATES],
    count: i32,
}

impl Argument for LinearOperands {}
impl Argument for Updates {}

impl Updates {
    fn new(updates: &[Update<GpuTensor>]) -> Result<Self> {
        let unused = CUtensorMap { opaque: [0; 16] };
        let (mut maps, mut rectangles) = ([Maps { x: unused, w: unused }; MOST_UPDATES], [[0; 5]; MOST_UPDATES]);
        for (index, update) in updates.iter().enumerate() {
            let (rows, outputs, bytes) = (update.rows(), update.outputs(), update.up.cols() * size_of::<u16>());
            maps[index] = Maps::new(&update.shrunk, &update.up)?;
            rectangles[index] = [rows.start, rows.end, outputs.start, outputs.end, bytes].map(|number| number as i32);
        }
        Ok(Self { maps, rectangles, count: updates.len() as i32 })
    }
}

/// How the kernel would divide a layer.
pub(crate) struct Tiling {
    /// The rows of W in a tile.
    width: usize,
    /// The share of the kernel's work that is useful, since its last wave may leave many multiprocessors idle. It is zero for
    /// a layer that the kernel cannot run.
    pub used: f64,
}

/// The tiling that wastes least on a layer with so many `rows` and `outputs`.
/// Only one that is `plain`, with nothing but a bias, may have narrow tiles.
pub(crate) fn linear_tiling(rows: usize, outputs: usize, plain: bool, multiprocessors: usize) -> Tiling {
    let clusters = multiprocessors / BLOCKS;
    let tiling = |width: usize| {
        let waves = (rows.div_ceil(TILE) * outputs.div_ceil(BLOCKS * width)).div_ceil(clusters);
        let used = (rows * outputs) as f64 / (waves * clusters * BLOCKS * TILE * width) as f64;
        Tiling { width, used: if rows > 0 && outputs.is_multiple_of(width) { used } else { 0.0 } }
    };
    let (wide, narrow) = (tiling(2 * TILE), tiling(NARROW));
    if plain && narrow.used > wide.used { narrow } else { wide }
}

/// The height of a band, in tiles, for the input `x`. With fewer `outputs` than inputs, a wave of tiles covers whole rows of the
/// result, so the lowest band best keeps together the tiles that read the same rows.
fn band(x: &GpuTensor, outputs: usize) -> usize {
    let bands = (x.rows() * x.cols() * value_bytes(x.precision)).div_ceil(BAND_BYTES);
    if outputs < x.cols() { BLOCKS } else { x.rows().div_ceil(TILE).div_ceil(bands).next_multiple_of(BLOCKS) }
}

impl Hopper {
    /// `out = finish(x Wᵀ + b + updates)`, from `x` and W both in bf16 or both in FP8, for a layer that the
    /// [routes](crate::routes) send here. `out` is in bf16, or in FP8 if they [allow](crate::Routes::rounds_in_gemm) that.
    pub fn linear(
        &self,
        cuda: &Cuda,
        out: &GpuTensor,
        x: &GpuTensor,
        layer: &Linear<GpuTensor>,
        updates: &[Update<GpuTensor>],
        finish: Finish<'_>,
    ) -> Result<()> {
        let (rows, inputs, outputs) = (x.rows(), x.cols(), layer.weight.rows());
        let is_narrow = || linear_tiling(rows, outputs, true, self.multiprocessors).width == NARROW;
        let (mut width, mut rope, mut gate) = (outputs, Rope::default(), Gate::default());
        let name = match finish {
            Finish::Activation(Activation::None) if is_narrow() => "narrow",
            Finish::Activation(Activation::None) => "none",
            Finish::Activation(Activation::Gelu) => "gelu",
            Finish::Activation(swiglu @ Activation::Swiglu) => {
                width = swiglu.width(outputs);
                "swiglu"
            }
            Finish::Rope(op) => {
                rope = Rope::new(op, out)?;
                "rope"
            }
            Finish::Add(values, packing) => {
                assert!(updates.is_empty(), "no kernel has both updates and an add");
                let values = values.bf16(packing.sequences().len(), outputs)?;
                gate = Gate { values, packing: Starts::new(packing, rows) };
                "add"
            }
        };
        let scales = ScalesView::of([x.row_scales(), layer.weight.row_scales(), layer.bias.as_ref()]);
        out.bf16_or_codes(rows, width)?;
        let in_fp8 = (out.precision == Precision::Fp8).then(|| Segments::new(cuda, out)).transpose()?;
        let segments = in_fp8.as_ref().map(|segments| segments.view).unwrap_or_default();
        let (map, matrix) = (result_map(out, WARP_ROWS)?, out.storage().view()?);
        let operands = LinearOperands {
            maps: Maps::new(x, &layer.weight)?,
            out: Output { map, matrix, segments, scales, rope, gate, zero: 0 },
            steps: (inputs * value_bytes(x.precision)).div_ceil(PANEL_BYTES) as i32,
            band: band(x, outputs) as i32,
        };
        let updates = (!updates.is_empty()).then(|| Updates::new(updates)).transpose()?;
        let mut arguments: Vec<&dyn Argument> = vec![&operands];
        arguments.extend(updates.iter().map(|updates| updates as &dyn Argument));
        let kind = if updates.is_some() { "updated_" } else { "" };
        let kernel = format!("hopper_{kind}{name}{}", if x.precision == Precision::Fp8 { "_fp8" } else { "" });
        let grid = grid(Multiprocessors::of(&cuda.gpu).paired, GROUPS);
        cuda.timed(format_args!("{kind}{name} {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
            // SAFETY: every shape was checked above.
            unsafe { cuda.launch_untimed(&kernel, grid, &arguments) }
        })?;
        in_fp8.map_or(Ok(()), |segments| segments.unify_scales(cuda))
    }
}
