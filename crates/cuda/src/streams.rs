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
    /// Whether [minor](omni_backend::Backend::as_minor) work is being enqueued, on either stream.
    is_minor: AtomicBool,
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
        let [is_on_side, is_minor, has_side_work] = [false; 3].map(AtomicBool::new);
        Ok(Self { main, side, is_on_side, is_minor, has_side_work, event })
    }

    pub fn is_on_side(&self) -> bool {
        self.is_on_side.load(Ordering::Relaxed)
    }

    pub fn is_minor(&self) -> bool {
        self.is_minor.load(Ordering::Relaxed)
    }

    pub fn has_side_work(&self) -> bool {
        self.has_side_work.load(Ordering::Relaxed)
    }

    /// The stream that an operation is to be enqueued on.
    pub fn current(&self) -> &CudaStream {
        if self.is_on_side() { &self.side } else { &self.main }
    }

    /// Waits for all the work so far.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        self.side.synchronize().and_then(|()| self.main.synchronize())
    }

    pub fn as_minor<R>(&self, work: impl FnOnce() -> R) -> R {
        with_flag(&self.is_minor, work)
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
        let outcome = with_flag(&self.is_on_side, || self.as_minor(minor));
        let outcome = outcome.and_then(|()| with_flag(&self.has_side_work, major));
        order(&self.side, &self.main)?;
        outcome
    }
}

/// Runs `work` with `flag` set.
fn with_flag<R>(flag: &AtomicBool, work: impl FnOnce() -> R) -> R {
    flag.store(true, Ordering::Relaxed);
    let result = work();
    flag.store(false, Ordering::Relaxed);
    result
}
