//! The stream that operations go to, and two more for minor work that can run beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};
use omni_backend::{Error, Overlap};

use crate::status::Status;

const DOING: &str = "ordering two streams";

#[derive(Debug)]
pub(crate) struct Streams {
    pub main: Arc<CudaStream>,
    side: Arc<CudaStream>,
    /// Takes the side stream's place in a [staggered](Overlap::Staggered) overlap.
    staggered: Arc<CudaStream>,
    /// Whether operations go to one of those two.
    is_off_main: AtomicBool,
    is_staggering: AtomicBool,
    /// Whether [minor](omni_backend::Backend::as_minor) work is being enqueued, on any stream.
    is_minor: AtomicBool,
    /// Whether the main stream's operations have work beside them.
    has_side_work: AtomicBool,
    /// Orders one stream after another. A stream waits for an event as it stood at the call, so one is enough.
    event: CudaEvent,
    /// The end of an [open](Overlap::Open) overlap's minor work, and whether the next exchange has to wait for it.
    open_end: CudaEvent,
    is_open: AtomicBool,
}

impl Streams {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        Ok(Self {
            // One step above the usual priority, so that the other streams' work waits for idle multiprocessors.
            main: context.new_stream_with_priority(-1)?,
            side: context.new_stream()?,
            staggered: context.new_stream()?,
            is_off_main: false.into(),
            is_staggering: false.into(),
            is_minor: false.into(),
            has_side_work: false.into(),
            event: context.new_event(None)?,
            open_end: context.new_event(None)?,
            is_open: false.into(),
        })
    }

    pub fn is_staggering(&self) -> bool {
        self.is_staggering.load(Ordering::Relaxed)
    }

    pub fn is_minor(&self) -> bool {
        self.is_minor.load(Ordering::Relaxed)
    }

    pub fn has_side_work(&self) -> bool {
        self.has_side_work.load(Ordering::Relaxed)
    }

    /// The number of the [current](Self::current) stream, from 0 for the main one to 2.
    pub fn number(&self) -> usize {
        if self.is_off_main.load(Ordering::Relaxed) { 1 + usize::from(self.is_staggering()) } else { 0 }
    }

    /// The stream that an operation is to be enqueued on.
    pub fn current(&self) -> &CudaStream {
        [&self.main, &self.side, &self.staggered][self.number()]
    }

    /// Waits for all the work so far.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        [&self.staggered, &self.side, &self.main].iter().try_for_each(|stream| stream.synchronize())
    }

    /// Makes the stream of the `exchanges` wait for all the work that the next one may read.
    pub fn precede(&self, exchanges: &CudaStream) -> omni_backend::Result<()> {
        if self.is_open.swap(false, Ordering::Relaxed) {
            exchanges.wait(&self.open_end).or_fail(DOING)?;
        }
        self.order(self.current(), exchanges)
    }

    pub fn as_minor<R>(&self, work: impl FnOnce() -> R) -> R {
        with_flag(&self.is_minor, true, work)
    }

    /// Enqueues `minor` on another stream and `major` on the main one. Later work follows them as their `kind` says, even if one fails.
    pub fn overlap<E: From<Error>>(
        &self,
        kind: Overlap,
        minor: impl FnOnce() -> Result<(), E>,
        major: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let is_staggered = kind == Overlap::Staggered;
        let other = if is_staggered { &self.staggered } else { &self.side };
        self.order(&self.main, other)?;
        let outcome = with_flag(&self.is_staggering, is_staggered, || {
            with_flag(&self.is_off_main, true, || self.as_minor(minor))?;
            with_flag(&self.has_side_work, true, major)
        });
        if kind == Overlap::Open {
            self.is_open.store(true, Ordering::Relaxed);
            self.open_end.record(other).or_fail(DOING)?;
        } else {
            self.order(other, &self.main)?;
        }
        outcome
    }

    fn order(&self, first: &CudaStream, second: &CudaStream) -> omni_backend::Result<()> {
        self.event.record(first).and_then(|()| second.wait(&self.event)).or_fail(DOING)
    }
}

/// Runs `work` with `flag` set to `value`.
fn with_flag<R>(flag: &AtomicBool, value: bool, work: impl FnOnce() -> R) -> R {
    let before = flag.swap(value, Ordering::Relaxed);
    let result = work();
    flag.store(before, Ordering::Relaxed);
    result
}
