//! The stream that operations go to, and a second one for small work that can run beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};
use omni_backend::Error;

use crate::status::Status;

#[derive(Debug)]
pub(crate) struct Streams {
    pub main: Arc<CudaStream>,
    side: Arc<CudaStream>,
    is_on_side: AtomicBool,
    /// Whether the main stream's operations have work beside them.
    has_side_work: AtomicBool,
    /// Orders one stream after the other. A stream waits for an event as it stood at the call, so one is enough.
    event: CudaEvent,
}

impl Streams {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        // The main stream is one step above the usual priority, so that the side stream's work waits for idle multiprocessors.
        let (main, side, event) =
            (context.new_stream_with_priority(-1)?, context.new_stream()?, context.new_event(None)?);
        Ok(Self { main, side, is_on_side: AtomicBool::new(false), has_side_work: AtomicBool::new(false), event })
    }

    pub fn is_on_side(&self) -> bool {
        self.is_on_side.load(Ordering::Relaxed)
    }

    pub fn has_side_work(&self) -> bool {
        self.has_side_work.load(Ordering::Relaxed)
    }

    /// The stream that an operation is to be enqueued on.
    pub fn current(&self) -> &CudaStream {
        if self.is_on_side() { &self.side } else { &self.main }
    }

    /// Makes all later work wait for `event`.
    pub fn wait(&self, event: &CudaEvent) -> Result<(), DriverError> {
        self.main.wait(event)?;
        if self.is_on_side() { self.side.wait(event) } else { Ok(()) }
    }

    /// Waits for all the work so far.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        self.side.synchronize().and_then(|()| self.main.synchronize())
    }

    /// Enqueues `minor` on the side stream and `major` on the main one. Both follow all earlier work, and all later work
    /// follows both, even if one fails.
    pub fn concurrently<E: From<Error>>(
        &self,
        minor: impl FnOnce() -> Result<(), E>,
        major: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let order = |first: &CudaStream, second: &CudaStream| {
            self.event.record(first).and_then(|()| second.wait(&self.event)).or_fail("ordering two streams")
        };
        order(&self.main, &self.side)?;
        self.is_on_side.store(true, Ordering::Relaxed);
        let outcome = minor();
        self.is_on_side.store(false, Ordering::Relaxed);
        self.has_side_work.store(true, Ordering::Relaxed);
        let outcome = outcome.and_then(|()| major());
        self.has_side_work.store(false, Ordering::Relaxed);
        order(&self.side, &self.main)?;
        outcome
    }
}
