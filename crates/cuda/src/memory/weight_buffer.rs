//! Streaming weights from pinned host memory, on a stream of their own.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaEvent, CudaStream, result, sys};
use omni_backend::{HostWeight, Precision, Result, Weight, WeightBuffer};

use super::{ALIGNMENT, Allocation};
use crate::gpu::Gpu;
use crate::status::Status;
use crate::tensor::{GpuTensor, value_bytes};

const DOING: &str = "streaming weights";

/// Writes a weight's values in its precision, followed by the scale of each row if it is in 8 bits. A packed weight's
/// values are its words.
pub(crate) fn convert(weight: &Weight<'_>, out: &mut [u8]) {
    let (rows, (values, scales)) =
        (0..weight.rows(), out.split_at_mut(weight.values() * value_bytes(weight.precision)));
    if weight.is_packed() {
        weight.read_words(rows, values);
    } else if scales.is_empty() {
        weight.read::<half::bf16>(rows, bytemuck::cast_slice_mut(values));
    } else {
        weight.read_quantized(rows, values, bytemuck::cast_slice_mut(scales));
    }
}

pub(crate) struct Buffer {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    /// The buffer itself, followed by the scales.
    memory: Rc<Allocation>,
    capacity: usize,
    weights: Vec<Streamed>,
    /// Marks the compute stream's work before a copy.
    computed: CudaEvent,
    bytes_per_second: f64,
    /// How many times each byte is copied, which is more than once only to emulate a slower link.
    copies: f64,
}

struct Streamed {
    host: HostWeight,
    pinned: bool,
    scales: Option<GpuTensor>,
    /// Marks the end of the weight's last copy.
    copied: CudaEvent,
}

/// The values and the scales that [`convert`] wrote.
fn parts(host: &HostWeight) -> (&[u8], &[u8]) {
    (*host.bytes).as_ref().split_at(host.shape[0] * host.shape[1] * value_bytes(host.precision))
}

impl Buffer {
    /// A buffer of `capacity` bytes, whose link is slowed to `emulated_speed` if it is quicker.
    pub fn new(gpu: &Gpu, weights: Vec<HostWeight>, capacity: usize, emulated_speed: Option<f64>) -> Result<Self> {
        let scales_room = |host: &HostWeight| parts(host).1.len().next_multiple_of(ALIGNMENT);
        let memory = Rc::new(Allocation::separate(gpu, capacity + weights.iter().map(scales_room).sum::<usize>())?);
        let event = || gpu.context.new_event(None).or_fail(DOING);
        let mut buffer = Self {
            gpu: gpu.clone(),
            stream: gpu.context.new_stream().or_fail(DOING)?,
            memory,
            capacity,
            weights: Vec::with_capacity(weights.len()),
            computed: event()?,
            bytes_per_second: 0.0,
            copies: 1.0,
        };
        let mut offset = capacity;
        for host in weights {
            let (copied, room) = (event()?, scales_room(&host));
            let shape = [host.shape[0], 1];
            let scales = (room > 0).then(|| GpuTensor::new(buffer.memory.clone(), offset, shape, Precision::Full));
            buffer.copy(parts(&host).1, offset)?;
            buffer.weights.push(Streamed { pinned: pin((*host.bytes).as_ref()), host, scales, copied });
            offset += room;
        }
        let unpinned = buffer.weights.iter().filter(|weight| !weight.pinned);
        if let mebibytes @ 1.. = unpinned.map(|weight| parts(&weight.host).0.len()).sum::<usize>() >> 20 {
            tracing::warn!("the system would not pin {mebibytes} MiB of the streamed weights, so they copy slowly");
        }
        let measured = buffer.measure()?;
        buffer.bytes_per_second = emulated_speed.map_or(measured, |speed| speed.min(measured));
        buffer.copies = measured / buffer.bytes_per_second;
        Ok(buffer)
    }

    /// The GPU memory that it holds.
    pub fn bytes(&self) -> usize {
        self.memory.bytes
    }

    /// The link's speed, from the quickest of a few copies of the largest weight.
    fn measure(&self) -> Result<f64> {
        let values = self.weights.iter().map(|weight| parts(&weight.host).0).max_by_key(|values| values.len());
        let values = values.expect("a buffer is made only for some weights");
        (0..3).try_fold(0.0, |best: f64, _| {
            let start = Instant::now();
            self.copy(values, 0)?;
            self.stream.synchronize().or_fail(DOING)?;
            Ok(best.max(values.len() as f64 / start.elapsed().as_secs_f64()))
        })
    }

    /// Enqueues a copy of `bytes`, which belong to one of the buffer's weights.
    fn copy(&self, bytes: &[u8], offset: usize) -> Result<()> {
        assert!(offset + bytes.len() <= self.memory.bytes, "a weight overruns the buffer");
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the range lies in the allocation, and both ends live until `drop` has waited for the stream.
        unsafe { result::memcpy_htod_async(self.memory.address + offset as u64, bytes, self.stream.cu_stream()) }
            .or_fail(DOING)
    }
}

/// Whether the system agreed to pin `bytes`. WSL, for one, pins only so much. A copy from or to other memory still works.
pub(crate) fn pin(bytes: &[u8]) -> bool {
    // SAFETY: the memory is writable, and stays mapped until it is unpinned or the GPU is no longer used.
    unsafe { sys::cuMemHostRegister_v2(bytes.as_ptr().cast_mut().cast(), bytes.len(), 0) }.result().is_ok()
}

impl WeightBuffer<GpuTensor> for Buffer {
    fn fetch(&self, weight: usize, offset: usize) -> Result<()> {
        let Streamed { host, copied, .. } = &self.weights[weight];
        let values = parts(host).0;
        assert!(offset + values.len() <= self.capacity, "a weight overruns the buffer");
        self.computed
            .record(self.gpu.streams.main()?)
            .and_then(|()| self.stream.wait(&self.computed))
            .or_fail(DOING)?;
        let bytes = (values.len() as f64 * self.copies) as usize;
        for done in (0..bytes).step_by(values.len()) {
            self.copy(&values[..values.len().min(bytes - done)], offset)?;
        }
        copied.record(&self.stream).or_fail(DOING)
    }

    fn get(&self, weight: usize, offset: usize) -> Result<GpuTensor> {
        let Streamed { host, scales, copied, .. } = &self.weights[weight];
        self.gpu.streams.main()?.wait(copied).or_fail(DOING)?;
        let values = GpuTensor::new(self.memory.clone(), offset, host.shape, host.precision);
        Ok(scales.iter().cloned().fold(values, GpuTensor::with_row_scales))
    }

    fn bytes_per_second(&self) -> Option<f64> {
        Some(self.bytes_per_second)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // A failure here means that the context is lost, and its copies and pins with it.
        let _ = self.stream.synchronize();
        for weight in self.weights.iter().filter(|weight| weight.pinned) {
            // SAFETY: `pin` pinned this memory, and no copy reads it any more.
            unsafe { sys::cuMemHostUnregister((*weight.host.bytes).as_ref().as_ptr().cast_mut().cast()) };
        }
    }
}
