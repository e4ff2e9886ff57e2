//! Transports between GPUs. They work on a stream of their own, so that an exchange overlaps the work enqueued after it.

mod emulated;
mod nccl;
mod settings;

use std::cell::RefCell;

use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUstream;
use omni_backend::{InFlight, Message, Result, Tensor};

use crate::GpuTensor;
use crate::gpu::Gpu;
use crate::status::Status;
use crate::streams::End;
pub use emulated::EmulatedLinks;
pub use nccl::Nccl;
pub(crate) use settings::exchange_multiprocessors;
pub use settings::nccl_settings;

const DOING: &str = "exchanging tensors";

/// The exchanges of a transport, and their ordering against the operations.
struct Exchanges {
    gpu: Gpu,
    /// The end of each exchange, and its tensors. Memory is reused in the order of the operations, so they are kept
    /// alive until those have waited.
    in_flight: InFlight<(End, Vec<Message<GpuTensor>>)>,
    spare_events: RefCell<Vec<CudaEvent>>,
}

impl Exchanges {
    fn new(gpu: &Gpu) -> Self {
        Self { gpu: gpu.clone(), in_flight: InFlight::default(), spare_events: RefCell::default() }
    }

    /// Runs an exchange of `messages`, which `enqueue` puts on the stream that it is given, after the work so far.
    fn run(&self, messages: [&[Message<GpuTensor>]; 2], enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        let (streams, spare) = (&self.gpu.streams, self.spare_events.borrow_mut().pop());
        let event = spare.map_or_else(|| self.gpu.context.new_event(None), Ok).or_fail(DOING)?;
        let started = enqueue(streams.begin_exchange()?.cu_stream());
        self.in_flight.push((streams.end_exchange(event)?, messages.concat()));
        self.gpu.set_exchanging(true);
        started
    }

    fn wait_for_all_but(&self, latest: usize) -> Result<()> {
        let streams = &self.gpu.streams;
        self.in_flight.with_last_but(latest, |(end, _)| streams.follow(end)).transpose()?;
        // Minor work may be on another stream, and then the main one has not waited. The exchanges stay in flight either way,
        // so that the same kernels are chosen.
        if !streams.is_minor() {
            let awaited = self.in_flight.take_all_but(latest);
            self.spare_events.borrow_mut().extend(awaited.into_iter().map(|(end, _)| end.event));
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
