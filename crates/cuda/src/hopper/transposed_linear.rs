//! Launching `kernels/hopper/transposed_linear.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Linear, Precision, QkNormRope, Result, RopePairs, Tensor};

use super::linear::{BAND_BYTES, Rope};
use super::{Hopper, Multiprocessors, PANEL_BYTES, grid, tensor_map};
use crate::kernels::Argument;
use crate::tensor::View;
use crate::{Cuda, GpuTensor};

const GROUPS: usize = 2;
/// The rows of W that one warpgroup multiplies.
pub(super) const GROUP_FEATURES: usize = 64;
/// Those of a tile.
const FEATURES: usize = GROUPS * GROUP_FEATURES;
/// The most jobs that one launch takes.
const JOBS: usize = 8;
/// The variants for layers without SwiGLU. Those without clusters can use every multiprocessor that NCCL leaves.
const KERNELS: [Kernel; 7] = [
    Kernel::new(176, 2, Narrow::Tokens(168)),
    Kernel::new(208, 2, Narrow::Halves),
    Kernel::new(256, 2, Narrow::None),
    Kernel::new(264, 2, Narrow::Tokens(256)),
    Kernel::new(208, 1, Narrow::None),
    Kernel::new(216, 1, Narrow::None),
    Kernel::new(256, 1, Narrow::None),
];
const SWIGLU_KERNELS: [Kernel; 2] =
    [Kernel::new(264, 2, Narrow::Tokens(256)), Kernel::new(272, 2, Narrow::Tokens(256))];
/// An estimate of what reading one row from L2 costs a thread block, relative to multiplying one token.
const READ_COST: f64 = 0.07;

/// One of the kernel's variants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    /// The tokens of a tile that is not narrow.
    pub tokens: usize,
    pub cluster_blocks: usize,
    narrow: Narrow,
}

/// The narrow tiles that a variant has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Narrow {
    None,
    Tokens(usize),
    Halves,
}

impl Kernel {
    const fn new(tokens: usize, cluster_blocks: usize, narrow: Narrow) -> Self {
        Self { tokens, cluster_blocks, narrow }
    }

    /// The tiles of a product with so many `rows` and `outputs`, with a cluster's counted as one.
    fn tiles(self, [rows, outputs]: [usize; 2]) -> usize {
        rows.div_ceil(self.tokens) * outputs.div_ceil(self.cluster_blocks * FEATURES)
    }

    /// How many of the tiles that cover so many `rows` are narrow, and how many are not.
    fn narrow_and_wide(self, rows: usize) -> [usize; 2] {
        let all = rows.div_ceil(self.tokens);
        let Narrow::Tokens(fewer) = self.narrow else { return [0, all] };
        let narrow = ((all * self.tokens - rows) / (self.tokens - fewer)).min(all);
        [narrow, all - narrow]
    }
}

/// `out` is to be `x` through the `layer`, and then through any `rope`.
pub(crate) struct TransposedJob<'a> {
    pub out: &'a GpuTensor,
    pub x: &'a GpuTensor,
    pub layer: &'a Linear<GpuTensor>,
    pub rope: Option<&'a QkNormRope<'a, GpuTensor>>,
}

/// What a launch makes of its jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransposedKind {
    /// Each is a QKV projection, with its norm and RoPE.
    Rope,
    /// Each ends in SwiGLU.
    Swiglu,
    /// They are the terms of one product, and have the same `out` and bias.
    Terms,
}

impl TransposedKind {
    /// Whether a job of this kind may have this `layer` and `rope`.
    pub fn can_run(self, layer: &Linear<GpuTensor>, rope: Option<&QkNormRope<'_, GpuTensor>>) -> bool {
        let can_finish = match self {
            Self::Rope => rope.is_some_and(|op| {
                (op.rotations.cols(), op.pairs) == (FEATURES, RopePairs::Adjacent) && op.weights.is_some()
            }),
            Self::Swiglu => rope.is_none() && layer.bias.is_none(),
            Self::Terms => rope.is_none(),
        };
        can_finish && layer.weight.precision == Precision::Model
    }
}

/// How the kernel would divide some jobs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TransposedTiling {
    kind: TransposedKind,
    pub kernel: Kernel,
    /// The fewest clusters that need no further wave.
    clusters: usize,
    /// How many tiles are cut into halves. They are the extra ones of clusters with a head start, which is shorter than a whole tile.
    pub halved: usize,
    /// The share of the free multiprocessors' time that is useful. A tile that reads more from L2 for its size counts for less.
    pub used: f64,
}

impl TransposedTiling {
    /// The tiling that wastes least on `jobs` with so many rows and outputs each, if the kernel can run them.
    pub fn best(jobs: &[[usize; 2]], kind: TransposedKind, multiprocessors: Multiprocessors) -> Option<Self> {
        let suits = |&[rows, outputs]: &[usize; 2]| rows * outputs > 0 && outputs.is_multiple_of(FEATURES);
        if !(1..=JOBS).contains(&jobs.len()) || !jobs.iter().all(suits) {
            return None;
        }
        let products = if kind == TransposedKind::Terms { &jobs[..1] } else { jobs };
        let results: usize = products.iter().map(|[rows, outputs]| rows * outputs).sum();
        let Multiprocessors { free, paired, with_head_start } = multiprocessors;
        let tiling = |&kernel @ Kernel { tokens, cluster_blocks, narrow }: &Kernel| {
            let room = if cluster_blocks == 1 { free } else { paired / cluster_blocks };
            let tiles: usize = products.iter().map(|&product| kernel.tiles(product)).sum();
            // A cluster with a head start has time for one more tile, unless the GEMMs are so short that they have only two waves.
            let extra_tiles = if tiles > 2 * room { (with_head_start / cluster_blocks).min(room) } else { 0 };
            let waves = (tiles - extra_tiles).div_ceil(room);
            let reads = (FEATURES + tokens / cluster_blocks) as f64;
            let tile_time = (tokens as f64 + READ_COST * reads) / (1.0 + READ_COST);
            let used = (results / FEATURES) as f64 / ((waves * free) as f64 * tile_time);
            let left = tiles.saturating_sub(waves * room);
            let halved = if narrow == Narrow::Halves && 2 * left <= extra_tiles { left } else { 0 };
            Self { kind, kernel, clusters: tiles.div_ceil(waves).min(room), halved, used }
        };
        let kernels = if kind == TransposedKind::Swiglu { &SWIGLU_KERNELS[..] } else { &KERNELS[..] };
        kernels.iter().map(tiling).max_by(|a, b| a.used.total_cmp(&b.used))
    }
}

/// Mirrors `Job` in the kernel.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
struct Job {
    x: CUtensorMap,
    w: CUtensorMap,
    out: View,
    bias: u64,
    rope: Rope,
    steps: i32,
    band: i32,
    narrow_and_wide: [i32; 2],
    end: i32,
}

impl Job {
    /// A job whose tiles follow so many `earlier` ones.
    fn new(job: &TransposedJob<'_>, tiling: TransposedTiling, earlier: i32) -> Result<Self> {
        let (&TransposedJob { out, x, layer, rope }, TransposedTiling { kind, kernel, .. }) = (job, tiling);
        let Kernel { tokens, cluster_blocks, .. } = kernel;
        let (rows, inputs, outputs) = (x.rows(), x.cols(), layer.weight.rows());
        assert!(kind.can_run(layer, rope), "no kernel runs this layer");
        x.bf16(rows, inputs).and(layer.weight.bf16(outputs, inputs))?;
        let row_bytes = inputs * size_of::<u16>();
        Ok(Self {
            x: tensor_map(x, tokens.div_ceil(cluster_blocks).next_multiple_of(8))?,
            w: tensor_map(&layer.weight, GROUP_FEATURES)?,
            out: out.bf16(rows, if kind == TransposedKind::Swiglu { outputs / 2 } else { outputs })?,
            bias: layer.bias.as_ref().map_or(0, |bias| bias.address),
            rope: rope.map(|op| Rope::new(op, out)).transpose()?.unwrap_or_default(),
            steps: row_bytes.div_ceil(PANEL_BYTES) as i32,
            band: rows.div_ceil(tokens).div_ceil((rows * row_bytes).div_ceil(BAND_BYTES)) as i32,
            narrow_and_wide: kernel.narrow_and_wide(rows).map(|tiles| tiles as i32),
            end: earlier + kernel.tiles([rows, outputs]) as i32,
        })
    }
}

/// Mirrors `Operands` in the kernel.
#[repr(C, align(128))]
struct TransposedOperands {
    jobs: [Job; JOBS],
    terms: i32,
    steps: i32,
    halved: i32,
}

impl Argument for TransposedOperands {}

impl Hopper {
    /// Runs `jobs` in the `tiling` that the [routes](crate::routes) gave for them. Unless they are terms, they have equally many inputs.
    pub fn transposed_linear(&self, cuda: &Cuda, jobs: &[TransposedJob<'_>], tiling: TransposedTiling) -> Result<()> {
        let TransposedTiling { kind, kernel: Kernel { tokens, cluster_blocks, .. }, clusters, halved, .. } = tiling;
        let terms = if kind == TransposedKind::Terms { jobs.len() } else { 1 };
        assert!(terms > 1 || jobs.iter().all(|job| job.x.cols() == jobs[0].x.cols()), "the jobs are unlike");
        let mut mirrored = [Job::new(&jobs[0], tiling, 0)?; JOBS];
        for index in 1..JOBS {
            let before = mirrored[index - 1];
            let earlier = if index < terms { 0 } else { before.end };
            mirrored[index] = jobs.get(index).map_or(Ok(before), |job| Job::new(job, tiling, earlier))?;
        }
        let steps = mirrored[..terms].iter().map(|job| job.steps).sum();
        let operands = TransposedOperands { jobs: mirrored, terms: terms as i32, steps, halved: halved as i32 };
        let gated = if kind == TransposedKind::Swiglu { "_swiglu" } else { "" };
        let kernel = format!("hopper_transposed{gated}_{tokens}_{cluster_blocks}");
        let flops = jobs.iter().map(|job| 2 * job.x.rows() * job.x.cols() * job.layer.weight.rows()).sum();
        let (rows, inputs, outputs) = (jobs[0].x.rows(), jobs[0].x.cols(), jobs[0].layer.weight.rows());
        cuda.timed(format_args!("transposed {kind:?} {} of {rows} x {inputs} -> {outputs}", jobs.len()), flops, || {
            // SAFETY: `Job::new` checked every shape.
            unsafe { cuda.launch_untimed(&kernel, grid(clusters * cluster_blocks, GROUPS), &[&operands]) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_are_narrow_as_long_as_they_cover_the_tokens() {
        let [of_176, of_208, _, of_264, ..] = KERNELS;
        let cases = [(of_264, 1032), (of_264, 1033), (of_264, 1056), (of_264, 800), (of_176, 1024), (of_208, 1000)];
        assert_eq!(
            cases.map(|(kernel, rows)| kernel.narrow_and_wide(rows)),
            [[3, 1], [2, 2], [0, 4], [4, 0], [4, 2], [0, 5]]
        );
    }
}
