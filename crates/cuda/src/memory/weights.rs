//! Loading weights: many threads convert pieces of the mapped files into pinned memory, and copy them in as they go.

use std::num::NonZero;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use half::bf16;
use omni_backend::{Precision, Result, Weight};

use super::{ALIGNMENT, Block, Staging};
use crate::gpu::Gpu;
use crate::status::Status;
use crate::tensor::GpuTensor;

/// The converted size of a piece, unless a single row is larger.
const PIECE_BYTES: usize = 4 << 20;
/// More threads than this only queue for the bus.
const MOST_THREADS: usize = 16;

struct Piece<'a> {
    weight: &'a Weight<'a>,
    rows: Range<usize>,
    address: u64,
}

/// All weights share one allocation, so none is rounded up to a page.
pub(crate) fn load_weights(
    gpu: &Gpu,
    weights: &[Weight<'_>],
    progress: &(dyn Fn(usize) + Sync),
) -> Result<Vec<GpuTensor>> {
    let room = |weight: &Weight<'_>| (weight.values() * size_of::<bf16>()).next_multiple_of(ALIGNMENT);
    let block = Rc::new(Block::separate(gpu, weights.iter().map(room).sum())?);
    let (mut tensors, mut pieces, mut offset, mut largest) = (Vec::new(), Vec::new(), 0, PIECE_BYTES);
    for weight in weights {
        let tensor = GpuTensor::new(block.clone(), offset, [weight.rows(), weight.cols()], Precision::Model);
        let row_bytes = weight.cols() * size_of::<bf16>();
        let step = (PIECE_BYTES / row_bytes).max(1);
        pieces.extend((0..weight.rows()).step_by(step).map(|first| Piece {
            weight,
            rows: first..weight.rows().min(first + step),
            address: tensor.address + (first * row_bytes) as u64,
        }));
        tensors.push(tensor);
        offset += room(weight);
        largest = largest.max(row_bytes.next_multiple_of(ALIGNMENT));
    }

    let next = AtomicUsize::new(0);
    let work = || {
        gpu.bind()?;
        let stream = gpu.context.new_stream().or_fail("loading weights")?;
        let mut staging = Staging::new(stream.clone(), largest)?;
        while let Some(Piece { weight, rows, address }) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            let values = rows.len() * weight.cols();
            // SAFETY: the rows lie within the weight's tensor.
            unsafe { staging.send::<bf16>(*address, values, |out| weight.read(rows.clone(), out)) }?;
            progress(values);
        }
        stream.synchronize().or_fail("loading weights")
    };
    let threads =
        thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS).min(offset.div_ceil(PIECE_BYTES));
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("converting weights does not panic"))
    })?;
    Ok(tensors)
}
