//! The main stream, which operations go to, and three that run beside it: two for minor work, and one for exchanges between GPUs.

mod latches;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use omni_backend::{Error, Overlap, Result};

use self::latches::{Latches, Signal};
use crate::kernels::Kernels;
use crate::status::Status;

const DOING: &str = "ordering two streams";
/// The streams' numbers.
const MAIN: usize = 0;
const SIDE: usize = 1;
/// Takes the side stream's place in a [staggered](Overlap::Staggered) overlap.
const STAGGERED: usize = 2;
const EXCHANGES: usize = 3;
const STREAMS: usize = 4;

/// The end of an exchange, for [`Streams::follow`].
pub(crate) struct End {
    pub event: CudaEvent,
    signal: Option<Signal>,
}

pub(crate) struct Streams {
    all: [Arc<CudaStream>; STREAMS],
    /// Without these, the main stream waits for events as the others do.
    latches: OnceLock<Mutex<Latches>>,
    /// Whether operations go to a stream for minor work.
    is_off_main: AtomicBool,
    is_staggering: AtomicBool,
    /// Whether [minor](omni_backend::Backend::as_minor) work is being enqueued, on any stream.
    is_minor: AtomicBool,
    /// See [`Backend::expect_major_rows`](omni_backend::Backend::expect_major_rows).
    major_rows: AtomicUsize,
    /// Whether the main stream's operations have work beside them.
    has_side_work: AtomicBool,
    /// Orders one stream after another. A stream waits for an event as it stood at the call, so one is enough.
    event: CudaEvent,
    /// The end of an [open](Overlap::Open) overlap's minor work, and whether the next exchange has to wait for it.
    open_end: CudaEvent,
    is_open: AtomicBool,
}

impl Streams {
    pub fn new(context: &Arc<CudaContext>) -> std::result::Result<Self, DriverError> {
        // The main stream is one step above the usual priority, so that minor work waits for idle multiprocessors. Exchanges have
        // the highest, or the GEMM that one overlaps would take every multiprocessor first.
        let (_, highest) = result::stream::get_priority_range()?;
        let [main, side, staggered, exchanges] = [-1, 0, 0, highest].map(|own| context.new_stream_with_priority(own));
        Ok(Self {
            all: [main?, side?, staggered?, exchanges?],
            latches: OnceLock::new(),
            is_off_main: false.into(),
            is_staggering: false.into(),
            is_minor: false.into(),
            major_rows: 0.into(),
            has_side_work: false.into(),
            event: context.new_event(None)?,
            open_end: context.new_event(None)?,
            is_open: false.into(),
        })
    }

    /// Has the main stream wait at [latches] from now on. The `kernels` must be able to start early.
    pub fn use_latches(&self, kernels: Arc<Kernels>) -> Result<()> {
        let latches = Latches::new(kernels)?;
        self.latches.get_or_init(|| latches.into());
        Ok(())
    }

    pub fn is_staggering(&self) -> bool {
        self.is_staggering.load(Ordering::Relaxed)
    }

    pub fn is_minor(&self) -> bool {
        self.is_minor.load(Ordering::Relaxed)
    }

    pub fn expect_major_rows(&self, rows: usize) {
        self.major_rows.store(rows, Ordering::Relaxed);
    }

    /// The rows of the major work, while minor work is being enqueued.
    pub fn major_rows(&self) -> Option<usize> {
        self.is_minor().then(|| self.major_rows.load(Ordering::Relaxed))
    }

    pub fn has_side_work(&self) -> bool {
        self.has_side_work.load(Ordering::Relaxed)
    }

    /// The number of the [current](Self::current) stream, from 0 for the main one to 2.
    pub fn number(&self) -> usize {
        match (self.is_off_main.load(Ordering::Relaxed), self.is_staggering()) {
            (false, _) => MAIN,
            (true, false) => SIDE,
            (true, true) => STAGGERED,
        }
    }

    /// The main stream, for work that is enqueued at once. This first enqueues any latch that is due, so call it for each such piece of work.
    pub fn main(&self) -> Result<&Arc<CudaStream>> {
        self.with_latches(|latches| latches.enqueue(self.all[MAIN].cu_stream()))?;
        Ok(&self.all[MAIN])
    }

    /// The stream that an operation is to be enqueued on, at once.
    pub fn current(&self) -> Result<&CudaStream> {
        match self.number() {
            MAIN => Ok(self.main()?),
            other => Ok(&self.all[other]),
        }
    }

    /// Waits for all the operations so far.
    pub fn synchronize(&self) -> Result<()> {
        let streams = [&self.all[STAGGERED], &self.all[SIDE], self.main()?];
        streams.iter().try_for_each(|stream| stream.synchronize()).or_fail("running the model")
    }

    /// The stream of exchanges, after making it wait for all the work that the next one may read.
    pub fn begin_exchange(&self) -> Result<&CudaStream> {
        let exchanges = &self.all[EXCHANGES];
        if self.is_open.swap(false, Ordering::Relaxed) {
            exchanges.wait(&self.open_end).or_fail(DOING)?;
        }
        self.order(self.current()?, exchanges).map(|()| &**exchanges)
    }

    /// Marks the end of the exchanges so far, with an `event` that is not in use.
    pub fn end_exchange(&self, event: CudaEvent) -> Result<End> {
        let signal = self.signal(EXCHANGES)?;
        event.record(&self.all[EXCHANGES]).or_fail(DOING)?;
        Ok(End { event, signal })
    }

    /// Makes the current stream's later work wait for the `end` of an exchange.
    pub fn follow(&self, end: &End) -> Result<()> {
        match end.signal.filter(|_| self.number() == MAIN) {
            Some(signal) => self.expect(signal),
            None => self.current()?.wait(&end.event).or_fail(DOING),
        }
    }

    pub fn as_minor<R>(&self, work: impl FnOnce() -> R) -> R {
        with_flag(&self.is_minor, true, work)
    }

    /// Enqueues `minor` on another stream and `major` on the main one. Later work follows them as their `kind` says, even if one fails.
    pub fn overlap<E: From<Error>>(
        &self,
        kind: Overlap,
        minor: impl FnOnce() -> std::result::Result<(), E>,
        major: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let is_staggered = kind == Overlap::Staggered;
        let other = if is_staggered { STAGGERED } else { SIDE };
        self.order(self.main()?, &self.all[other])?;
        let outcome = with_flag(&self.is_staggering, is_staggered, || {
            with_flag(&self.is_off_main, true, || self.as_minor(minor))?;
            with_flag(&self.has_side_work, true, major)
        });
        if kind == Overlap::Open {
            self.is_open.store(true, Ordering::Relaxed);
            self.open_end.record(&self.all[other]).or_fail(DOING)?;
        } else if let Some(signal) = self.signal(other)? {
            self.expect(signal)?;
        } else {
            self.order(&self.all[other], self.main()?)?;
        }
        outcome
    }

    fn order(&self, first: &CudaStream, second: &CudaStream) -> Result<()> {
        self.event.record(first).and_then(|()| second.wait(&self.event)).or_fail(DOING)
    }

    /// A signal after the work so far in the stream that has this `number`, if there are latches.
    fn signal(&self, number: usize) -> Result<Option<Signal>> {
        self.with_latches(|latches| latches.send(number, self.all[number].cu_stream()))
    }

    /// Makes the main stream's later work wait for `signal`.
    fn expect(&self, signal: Signal) -> Result<()> {
        self.with_latches(|latches| {
            latches.expect(signal);
            Ok(())
        })
        .map(drop)
    }

    fn with_latches<R>(&self, work: impl FnOnce(&mut Latches) -> Result<R>) -> Result<Option<R>> {
        self.latches.get().map(|latches| work(&mut latches.lock().expect("latches do not panic"))).transpose()
    }
}

/// Runs `work` with `flag` set to `value`.
fn with_flag<R>(flag: &AtomicBool, value: bool, work: impl FnOnce() -> R) -> R {
    let before = flag.swap(value, Ordering::Relaxed);
    let result = work();
    flag.store(before, Ordering::Relaxed);
    result
}
