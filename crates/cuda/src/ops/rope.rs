//! The norm and RoPE of queries and keys: `kernels/qk_norm_rope.cu`.

use std::array;

use omni_backend::{Precision, Result, RopeJob, RopePairs, Tensor};

use crate::kernels::{Argument, Grid};
use crate::routes::{VECTOR, check_rope};
use crate::tensor::{ScalesView, View};
use crate::{Cuda, GpuTensor};

/// The threads of a block, and the rows and the heads that each works on.
const THREADS: usize = 128;
const ROWS: usize = 2;
const HEADS: usize = 2;
/// The most jobs that one launch takes.
const JOBS: usize = 8;

/// Mirrors `Job` in the kernel.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Job {
    out: View,
    qkv: View,
    scales: ScalesView,
    weights: View,
    rotations: View,
    heads: i32,
    kv_heads: i32,
    eps: f32,
}

impl Argument for [Job; JOBS] {}

impl Job {
    fn new(job @ RopeJob { out, qkv, op, .. }: &RopeJob<'_, GpuTensor>) -> Result<Self> {
        let (qkv, rotations) = (qkv.raw(), job.rotations());
        let (rows, size) = (qkv.rows(), rotations.cols());
        assert_eq!((rotations.rows(), rotations.precision), (rows, Precision::Full), "the rotations do not fit");
        check_rope(size)?;
        let width = (op.heads + 2 * op.kv_heads) * size;
        assert_eq!(qkv.cols(), width, "the heads do not fit");
        let values_stay = out.address == qkv.address && qkv.is_finished();
        let cols = if values_stay { width - op.kv_heads * size } else { width };
        let (qkv, scales) = qkv.slice_cols(0..cols).unscaled(rows, cols)?;
        Ok(Self {
            out: out.bf16(rows, width)?,
            qkv,
            scales,
            weights: View::optional(op.weights, 2, size)?,
            rotations: rotations.view()?,
            heads: op.heads as i32,
            kv_heads: op.kv_heads as i32,
            eps: op.eps,
        })
    }

    fn blocks(&self) -> usize {
        (self.qkv.cols as usize).div_ceil(VECTOR * THREADS * HEADS) * (self.qkv.rows as usize).div_ceil(ROWS)
    }
}

pub(super) fn norm_and_rotate(cuda: &Cuda, jobs: &[RopeJob<'_, GpuTensor>]) -> Result<()> {
    jobs.chunk_by(|a, b| a.op.pairs == b.op.pairs).flat_map(|alike| alike.chunks(JOBS)).try_for_each(|jobs| {
        let kernel = if jobs[0].op.pairs == RopePairs::Halves { "qk_norm_rope_halves" } else { "qk_norm_rope" };
        let jobs = jobs.iter().map(Job::new).collect::<Result<Vec<_>>>()?;
        let blocks = [jobs.iter().map(Job::blocks).max().unwrap_or(0), jobs.len(), 1];
        let argument: [Job; JOBS] = array::from_fn(|index| jobs.get(index).copied().unwrap_or_default());
        // SAFETY: `Job::new` checked every shape.
        unsafe { cuda.launch(kernel, Grid { blocks, ..Grid::new(0, THREADS).early() }, &[&argument]) }
    })
}
