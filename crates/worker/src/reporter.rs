//! The thread that waits for the device, so that the engine's thread need not.
//!
//! Reports leave in the order in which they were queued. Work is timed from when it was enqueued or when the work
//! before it finished, whichever is later, so no time is counted twice however far ahead the engine runs.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use omni_backend::Fence;
use omni_core::Report;
use tokio::sync::mpsc::UnboundedSender;

enum Entry {
    Ready(Report),
    Pending { enqueued: Instant, fence: Fence, report: Box<dyn FnOnce(Duration) -> Report + Send> },
}

/// The engine's end of the reporting thread.
pub struct Reporter {
    entries: mpsc::Sender<Entry>,
    reports: UnboundedSender<Report>,
}

impl Reporter {
    /// Starts the thread, which writes to `reports`.
    pub fn spawn(reports: UnboundedSender<Report>) -> Self {
        let (entries, queue) = mpsc::channel();
        let reporter = Self { entries, reports: reports.clone() };
        thread::spawn(move || {
            let mut idle_since = Instant::now();
            for entry in queue {
                let report = match entry {
                    Entry::Ready(report) => report,
                    Entry::Pending { enqueued, fence, report } => match fence.wait() {
                        Ok(()) => {
                            let began = enqueued.max(idle_since);
                            idle_since = Instant::now();
                            report(idle_since - began)
                        }
                        Err(error) => Report::Fatal { message: error.to_string() },
                    },
                };
                if reports.send(report).is_err() {
                    break;
                }
            }
        });
        reporter
    }

    /// Reports something after all that was queued before it.
    pub fn send(&self, report: Report) {
        self.queue(Entry::Ready(report));
    }

    /// Reports work that was `enqueued` on the device once `fence` has passed, with the time that it took.
    pub fn send_after(
        &self,
        enqueued: Instant,
        fence: Fence,
        report: impl FnOnce(Duration) -> Report + Send + 'static,
    ) {
        self.queue(Entry::Pending { enqueued, fence, report: Box::new(report) });
    }

    /// Reports that the rank cannot go on. This jumps the queue, where a fence may be waiting on a peer for ever.
    pub fn abort(&self, message: String) {
        self.send_at_once(Report::Fatal { message });
    }

    /// Reports something ahead of all that is queued.
    pub fn send_at_once(&self, report: Report) {
        self.reports.send(report).ok();
    }

    fn queue(&self, entry: Entry) {
        // The thread is gone only when the link is, and then the process is about to exit.
        self.entries.send(entry).ok();
    }
}
