//! Transports between GPUs. They work on a stream of their own, so that an exchange overlaps the work enqueued after it.

mod emulated;
mod nccl;
mod settings;

use std::cell::RefCell;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaEvent, CudaStream, result};
use omni_backend::{InFlight, Message, Result, Tensor};

use crate::GpuTensor;
use crate::gpu::Gpu;
use crate::status::Status;
pub use emulated::EmulatedLinks;
pub use nccl::Nccl;
pub(crate) use settings::exchange_multiprocessors;
pub use settings::nccl_settings;

const DOING: &str = "exchanging tensors";

/// The stream that exchanges run on, and its ordering against those of the operations.
struct ExchangeStream {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    /// The end of each exchange, and its tensors. Memory is reused in the order of the operations, so they are kept
    /// alive until those have waited.
    in_flight: InFlight<(CudaEvent, Vec<Message<GpuTensor>>)>,
    spare_events: RefCell<Vec<CudaEvent>>,
}

impl ExchangeStream {
    fn new(gpu: &Gpu) -> Result<Self> {
        // The highest priority, or the GEMM that an exchange overlaps would take every multiprocessor first.
        let (_, highest) = result::stream::get_priority_range().or_fail(DOING)?;
        let stream = gpu.context.new_stream_with_priority(highest).or_fail(DOING)?;
        Ok(Self { gpu: gpu.clone(), stream, in_flight: InFlight::default(), spare_events: RefCell::default() })
    }

    /// Runs an exchange of `messages`, which `enqueue` puts on the stream that it is given, after the work so far.
    fn run(&self, messages: [&[Message<GpuTensor>]; 2], enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        let spare = self.spare_events.borrow_mut().pop();
        let event = spare.map_or_else(|| self.gpu.context.new_event(None), Ok).or_fail(DOING)?;
        self.gpu.streams.precede(&self.stream)?;
        let (started, marked) = (enqueue(self.stream.cu_stream()), event.record(&self.stream).or_fail(DOING));
        self.in_flight.push((event, messages.concat()));
        self.gpu.set_exchanging(true);
        started.and(marked)
    }

    fn wait_for_all_but(&self, latest: usize) -> Result<()> {
        let streams = &self.gpu.streams;
        self.in_flight.with_last_but(latest, |(end, _)| streams.current().wait(end)).transpose().or_fail(DOING)?;
        // Minor work may be on another stream, and then the main one has not waited. The exchanges stay in flight either way,
        // so that the same kernels are chosen.
        if !streams.is_minor() {
            let awaited = self.in_flight.take_all_but(latest);
            self.spare_events.borrow_mut().extend(awaited.into_iter().map(|(event, _)| event));
            self.gpu.set_exchanging(!self.in_flight.is_empty());
        }
        Ok(())
    }
}

/// `messages` as runs of bytes. An 8-bit matrix is two: its codes, and the scales of its rows.
fn runs(messages: Vec<Message<GpuTensor>>) -> Vec<Message<GpuTensor>> {
    let of_one = |(peer, x): Message<GpuTensor>| {
        assert!(x.is_dense(), "a message is not dense");
        let scales = x.row_scales().cloned();
        [Some(x), scales].into_iter().flatten().map(move |run| (peer, run))
    };
    messages.into_iter().flat_map(of_one).collect()
}
