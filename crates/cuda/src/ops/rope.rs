//! The norm and RoPE of queries and keys: `kernels/qk_norm_rope.cu`.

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
    end: u32,
}

impl Argument for [Job; JOBS] {}

impl Job {
    /// A job whose blocks start at `first` in the grid.
    fn new(job @ RopeJob { out, qkv, op, .. }: &RopeJob<'_, GpuTensor>, first: u32) -> Result<Self> {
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
            end: first + (cols.div_ceil(VECTOR * THREADS * HEADS) * rows.div_ceil(ROWS)) as u32,
        })
    }
}

pub(super) fn norm_and_rotate(cuda: &Cuda, jobs: &[RopeJob<'_, GpuTensor>]) -> Result<()> {
    jobs.chunk_by(|a, b| a.op.pairs == b.op.pairs).flat_map(|alike| alike.chunks(JOBS)).try_for_each(|jobs| {
        let kernel = if jobs[0].op.pairs == RopePairs::Halves { "qk_norm_rope_halves" } else { "qk_norm_rope" };
        let (mut argument, mut blocks) = ([Job::default(); JOBS], 0);
        for (place, job) in argument.iter_mut().zip(jobs) {
            *place = Job::new(job, blocks)?;
            blocks = place.end;
        }
        // SAFETY: `Job::new` checked every shape.
        unsafe { cuda.launch(kernel, Grid::new(blocks as usize, THREADS).early(), &[&argument]) }
    })
}
