//! The first half of adapters' work on a layer: launching `kernels/shrink.cu` and `kernels/mix.cu`.

use omni_backend::{Backend, Down, Precision, Result, Shrink, Tensor};

use super::elementwise::eight_each;
use crate::kernels::{Argument, Grid};
use crate::routes::ShrinkRoute;
use crate::tensor::{CodesView, View};
use crate::{Cuda, GpuTensor};

/// The most jobs in one launch.
pub(crate) const SHRINK_JOBS: usize = 16;
const THREADS: usize = 512;

/// Mirrors `Job` in `kernels/shrink.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ShrinkJob {
    out: View,
    down: View,
    first_row: i32,
    scale: f32,
}

/// Mirrors `Operands` in the kernel.
#[repr(C)]
struct ShrinkOperands {
    x: View,
    codes: CodesView,
    jobs: [ShrinkJob; SHRINK_JOBS],
}

impl Argument for ShrinkOperands {}

/// One of the kernel's variants, with the rows and columns of its tile.
#[derive(Clone, Copy)]
struct Tile(&'static str, usize, usize);

const SMALL: Tile = Tile("small", 16, 8);
const NARROW: Tile = Tile("narrow", 32, 32);
const WIDE: Tile = Tile("wide", 32, 64);

impl Tile {
    /// The tiles across and down that cover any of `shapes`.
    fn counts(self, shapes: &[[usize; 2]]) -> [usize; 2] {
        let [rows, cols] = largest(shapes);
        [cols.div_ceil(self.2), rows.div_ceil(self.1)]
    }

    /// The tile with which the busiest multiprocessor reads least, for results of these `shapes`.
    fn choose(shapes: &[[usize; 2]], multiprocessors: usize) -> Self {
        let rows_read = |&Self(_, rows, cols): &Self| {
            let tiles: usize = shapes.iter().map(|shape| shape[0].div_ceil(rows) * shape[1].div_ceil(cols)).sum();
            tiles.div_ceil(multiprocessors) * (rows + cols)
        };
        [NARROW, WIDE, SMALL].into_iter().min_by_key(rows_read).unwrap_or(NARROW)
    }
}

pub(super) fn shrink(cuda: &Cuda, x: &GpuTensor, shrinks: &[Shrink<GpuTensor>]) -> Result<Vec<GpuTensor>> {
    let (mut outs, mut jobs) = (Vec::with_capacity(shrinks.len()), Vec::new());
    for &Shrink { ref rows, ref down, scale } in shrinks {
        let (own, out) = (x.slice_rows(rows.clone()), cuda.empty(rows.len(), down.width(), Precision::Model)?);
        match down {
            Down::Matrix(down) => {
                let (view, first_row) = (down.bf16(down.rows(), x.cols())?, rows.start as i32);
                jobs.push((ShrinkJob { out: out.view()?, down: view, first_row, scale }, down));
            }
            Down::Mix { weights, run, first_input } => {
                let [to, from, weights] = [out.view()?, own.bf16(own.rows(), own.cols())?, weights.unaligned_view()];
                let arguments: [&dyn Argument; 6] =
                    [&to, &from, &weights, &(*run as i32), &(*first_input as i32), &scale];
                // SAFETY: the kernel stays within the shapes that the views state.
                unsafe { cuda.launch("mix", eight_each(&out), &arguments) }?;
            }
        }
        outs.push(out);
    }
    jobs.chunks(SHRINK_JOBS).try_for_each(|jobs| multiply(cuda, x, jobs))?;
    Ok(outs)
}

/// Runs `jobs`, each with its `down`, in one launch.
fn multiply(cuda: &Cuda, x: &GpuTensor, jobs: &[(ShrinkJob, &GpuTensor)]) -> Result<()> {
    assert_ne!(x.precision, Precision::Int8, "an adapter cannot read INT8's rotated columns");
    let shapes: Vec<_> = jobs.iter().map(|(job, _)| [job.out.rows, job.out.cols].map(|side| side as usize)).collect();
    let flops = shapes.iter().map(|[rows, rank]| 2 * rows * rank * x.cols()).sum();
    cuda.timed(format_args!("shrink {} x {} -> {}", x.rows(), x.cols(), shapes[0][1]), flops, || {
        match cuda.gpu.routes.shrink(shapes.iter().map(|[rows, _]| rows).sum()) {
            ShrinkRoute::Hopper => cuda.hopper().shrink(cuda, x, jobs, largest(&shapes)),
            ShrinkRoute::Portable => launch(cuda, x, jobs, &shapes, Tile::choose(&shapes, cuda.gpu.multiprocessors)),
            ShrinkRoute::PortableOneTile => launch(cuda, x, jobs, &shapes, NARROW),
        }
    })
}

fn launch(
    cuda: &Cuda,
    x: &GpuTensor,
    jobs: &[(ShrinkJob, &GpuTensor)],
    shapes: &[[usize; 2]],
    tile: Tile,
) -> Result<()> {
    let (in_bf16, codes) = x.bf16_or_codes(x.rows(), x.cols())?;
    let mut operands = ShrinkOperands { x: in_bf16, codes, jobs: Default::default() };
    operands.jobs.iter_mut().zip(jobs).for_each(|(place, (job, _))| *place = *job);
    let [across, down] = tile.counts(shapes);
    let grid = Grid { blocks: [across, down, jobs.len()], ..Grid::new(0, THREADS).early() };
    let kernel = format!("shrink_{}{}", tile.0, if x.precision == Precision::Fp8 { "_fp8" } else { "" });
    // SAFETY: every shape was checked when the jobs were made.
    unsafe { cuda.launch_untimed(&kernel, grid, &[&operands]) }
}

/// The most rows and the most columns among `shapes`.
fn largest(shapes: &[[usize; 2]]) -> [usize; 2] {
    [0, 1].map(|side| shapes.iter().map(|shape| shape[side]).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompts_few_rows_are_spread_over_small_tiles() {
        let chosen = |rows, rank| Tile::choose(&[[rows, rank]], 132).0;
        assert_eq!([chosen(20, 64), chosen(4128, 32), chosen(4096, 192)], ["small", "narrow", "wide"]);
    }
}
