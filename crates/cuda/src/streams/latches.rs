//! How the main stream waits for the others on Hopper, with the two kernels of `kernels/latch.cu`.
//!
//! After a wait for events, the next kernel starts 4 to 7 µs later than the awaited work ends, and more streams make that longer.
//! So the other stream instead runs a kernel that sends a *signal* through memory, and the main stream a *latch* that watches for it. The next
//! kernel [starts early](Grid::early) behind the latch, after about 2 µs.
//!
//! A signal is enqueued before its latch, so the two cannot deadlock even if the GPU runs all streams' work in turn.

use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::CUstream;
use omni_backend::Result;

use super::{DOING, STREAMS};
use crate::kernels::{Argument, Grid, Kernels};
use crate::status::Status;

const SEND_SIGNAL: &str = "send_signal";
const LATCH: &str = "latch";

/// A number for each stream. Mirrors `Counts` in the kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
struct Counts([u64; STREAMS]);

impl Argument for Counts {}

/// The `count`-th signal in a stream. Once it has run, all earlier work there has ended.
#[derive(Clone, Copy)]
pub(super) struct Signal {
    stream: usize,
    count: u64,
}

pub(super) struct Latches {
    kernels: Arc<Kernels>,
    /// The address of the [`Counts`] of signals that have run.
    counters: u64,
    /// The signals that have been enqueued, those that the main stream is to wait for, and those that it has a latch for.
    sent: Counts,
    awaited: Counts,
    latched: Counts,
}

impl Latches {
    pub fn new(kernels: Arc<Kernels>) -> Result<Self> {
        // Otherwise a multiprocessor that holds one of these could not also take a thread block of NCCL's.
        [SEND_SIGNAL, LATCH].into_iter().try_for_each(|name| kernels.prefer_shared(name))?;
        // SAFETY: the memory is only handed to the GPU.
        let counters = unsafe { result::malloc_sync(size_of::<Counts>()) }.or_fail(DOING)?;
        let [sent, awaited, latched] = Default::default();
        let latches = Self { kernels, counters, sent, awaited, latched };
        // SAFETY: the allocation has that many bytes, and the null stream is the one that clears them.
        unsafe {
            result::memset_d8_sync(counters, 0, size_of::<Counts>()).or_fail(DOING)?;
            result::stream::synchronize(result::stream::null()).or_fail(DOING)?;
        }
        Ok(latches)
    }

    /// Enqueues a signal in `stream`, which has this `number`.
    pub fn send(&mut self, number: usize, stream: CUstream) -> Result<Signal> {
        let (counter, count) = (self.counters + (number * size_of::<u64>()) as u64, self.sent.0[number] + 1);
        // SAFETY: the counter is one of ours.
        unsafe { self.kernels.launch(stream, SEND_SIGNAL, Grid::new(1, 1).early(), &[&counter, &count]) }?;
        self.sent.0[number] = count;
        Ok(Signal { stream: number, count })
    }

    /// Has the next latch wait for `signal` too. One latch for several signals is quicker than a latch for each.
    pub fn expect(&mut self, Signal { stream, count }: Signal) {
        self.awaited.0[stream] = self.awaited.0[stream].max(count);
    }

    /// Enqueues a latch in the `main` stream, if any signal is expected that has none yet.
    pub fn enqueue(&mut self, main: CUstream) -> Result<()> {
        if self.latched != self.awaited {
            // SAFETY: there is a thread for each counter, and every awaited signal has been enqueued.
            unsafe {
                self.kernels.launch(main, LATCH, Grid::new(1, STREAMS).early(), &[&self.counters, &self.awaited])
            }?;
            self.latched = self.awaited;
        }
        Ok(())
    }
}

impl Drop for Latches {
    fn drop(&mut self) {
        self.kernels.wait_until_idle();
        // SAFETY: no kernel is running. A failure means that the context is lost anyway.
        let _ = unsafe { result::free_sync(self.counters) };
    }
}
