//! Loading weights: many threads convert pieces of the mapped files into pinned memory, and copy them in as they go.

use std::num::NonZero;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use half::bf16;
use omni_backend::{Precision, Result, Tensor, Weight};

use super::{ALIGNMENT, Allocation, Staging};
use crate::gpu::Gpu;
use crate::status::Status;
use crate::tensor::{GpuTensor, value_bytes};

/// The converted size of a piece, unless a single row is larger.
const PIECE_BYTES: usize = 4 << 20;
/// More threads than this only queue for the bus.
const MOST_THREADS: usize = 16;
/// Pinning a thread's staging memory is slow, so each thread gets about this much to send, or more.
const LEAST_BYTES_EACH: usize = 64 << 20;

struct Piece<'a> {
    weight: &'a Weight<'a>,
    rows: Range<usize>,
    address: u64,
    /// Where the rows' scales go, in 8 bits.
    scales: Option<u64>,
}

impl Piece<'_> {
    fn send(&self, staging: &mut Staging) -> Result<()> {
        let (Self { weight, rows, address, .. }, values) = (self, self.rows.len() * self.weight.cols());
        if weight.is_packed() {
            let bytes = values * value_bytes(weight.precision);
            // SAFETY: the rows lie within the weight's tensor.
            return unsafe { staging.send(*address, bytes, |out| weight.read_words(rows.clone(), out)) };
        }
        let Some(scales_address) = self.scales else {
            // SAFETY: the rows lie within the weight's tensor.
            return unsafe { staging.send::<bf16>(*address, values, |out| weight.read(rows.clone(), out)) };
        };
        let mut scales = vec![0.0; rows.len()];
        // SAFETY: the rows lie within the weight's tensor, and each has a scale.
        unsafe {
            staging.send(*address, values, |codes| weight.read_quantized(rows.clone(), codes, &mut scales))?;
            staging.send(scales_address, scales.len(), |out| out.copy_from_slice(&scales))
        }
    }
}

/// Loads `weights` into one allocation, so that none of them is rounded up to a page.
pub(crate) fn load_weights(
    gpu: &Gpu,
    weights: &[Weight<'_>],
    progress: &(dyn Fn(usize) + Sync),
) -> Result<Vec<GpuTensor>> {
    let scales = |weight: &Weight<'_>| if weight.precision.is_8_bit() { weight.rows() } else { 0 };
    let rooms = |weight: &Weight<'_>| {
        [weight.values() * value_bytes(weight.precision), scales(weight) * size_of::<f32>()]
            .map(|bytes| bytes.next_multiple_of(ALIGNMENT))
    };
    let allocation = Rc::new(Allocation::separate(gpu, weights.iter().flat_map(rooms).sum())?);
    let (mut tensors, mut pieces, mut offset, mut largest) = (Vec::new(), Vec::new(), 0, PIECE_BYTES);
    for weight in weights {
        let [room, scales_room] = rooms(weight);
        let mut tensor = GpuTensor::new(allocation.clone(), offset, [weight.rows(), weight.cols()], weight.precision);
        if weight.precision.is_8_bit() {
            tensor = tensor.with_row_scales(GpuTensor::new(
                allocation.clone(),
                offset + room,
                [weight.rows(), 1],
                Precision::Full,
            ));
        }
        let row_bytes = weight.cols() * value_bytes(weight.precision);
        let step = (PIECE_BYTES / row_bytes).max(1);
        pieces.extend((0..weight.rows()).step_by(step).map(|first| {
            let rows = first..weight.rows().min(first + step);
            let place = tensor.slice_rows(rows.clone());
            Piece { weight, rows, address: place.address, scales: place.row_scales().map(|scales| scales.address) }
        }));
        tensors.push(tensor);
        offset += room + scales_room;
        largest = largest.max(row_bytes.next_multiple_of(ALIGNMENT));
    }

    let next = AtomicUsize::new(0);
    let work = || {
        gpu.bind()?;
        let stream = gpu.context.new_stream().or_fail("loading weights")?;
        let mut staging = Staging::new(stream.clone(), largest)?;
        while let Some(piece) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            piece.send(&mut staging)?;
            progress(piece.rows.len() * piece.weight.cols());
        }
        stream.synchronize().or_fail("loading weights")
    };
    let threads = thread::available_parallelism()
        .map_or(1, NonZero::get)
        .min(MOST_THREADS)
        .min(offset.div_ceil(LEAST_BYTES_EACH));
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("converting weights does not panic"))
    })?;
    Ok(tensors)
}
