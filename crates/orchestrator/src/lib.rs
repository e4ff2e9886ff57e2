//! Turns jobs into rounds for the replicas' ranks, and their reports into exactly one outcome for each job.
//!
//! - `cost` predicts how long work takes.
//! - `scheduler` orders the jobs, gives each a `lane` of ranks, and decides what each round holds.
//! - `adapter_cache` tracks the adapters that one replica holds.
//! - `replica` tracks one replica's ranks and rounds, from its start to its failure and its next start.
//! - `client` sends a job's events to its ticket.
//! - `dispatcher` joins those: admission, reports and recovery.
//! - `link` is the gRPC service that ranks dial.
//!
//! All but `link` are synchronous and take the time as an argument, so `simulation` can run them on a simulated clock.
//! Here they sit behind one lock, which is never held across an `await`. The thread that delivers an event also sends
//! the rounds that follow from it, and one task wakes the dispatcher for its time-outs.

mod adapter_cache;
mod client;
mod config;
mod cost;
mod dispatcher;
mod error;
mod lane;
mod link;
mod replica;
mod scheduler;
#[cfg(test)]
mod simulation;
mod skipping;
mod stats;
mod ticket;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use omni_core::RankId;
use omni_core::{Job, Report, Round, ScaledAdapter};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

pub use crate::config::{Budget, Config, Hints, Policy, SoloBudget};
use crate::dispatcher::Dispatcher;
pub use crate::error::{Error, Stop};
pub use crate::link::Roster;
pub use crate::stats::{Histogram, Stats, Status};
pub use crate::ticket::{Event, Finished, Ticket, Timings};

/// A length of time, or a moment as the time since the orchestrator's start. Infinity is never.
type Seconds = f64;

/// A negative time becomes zero, and infinity the longest `Duration`.
fn duration(seconds: Seconds) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// A handle on the queue. Clones share it.
#[derive(Clone)]
pub struct Orchestrator {
    dispatcher: Arc<Mutex<Dispatcher>>,
    started: Instant,
}

impl Orchestrator {
    /// Starts to accept the ranks' connections on `listener`. Jobs may be submitted at once, and wait for the ranks.
    pub fn start(config: Config, listener: TcpListener) -> Self {
        let dispatcher = Arc::new(Mutex::new(Dispatcher::new(config.clone())));
        let orchestrator = Self { dispatcher, started: Instant::now() };
        tokio::spawn(orchestrator.clone().keep_time());
        tokio::spawn(link::serve(orchestrator.clone(), config, listener));
        orchestrator
    }

    /// Queues all of a request's jobs, or none. Each is drawn with `adapters`, which are all different.
    pub fn submit(&self, jobs: Vec<Job>, adapters: &[ScaledAdapter], hints: Hints) -> Result<Vec<Ticket>, Error> {
        let queued = self.with_clock(|dispatcher, now| dispatcher.submit(jobs, adapters, hints, now))?;
        Ok(queued.into_iter().map(|(id, updates)| Ticket::new(id, updates, self.clone())).collect())
    }

    /// Follows the status.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.dispatcher.lock().status()
    }

    /// A snapshot for monitoring.
    pub fn stats(&self) -> Stats {
        self.dispatcher.lock().stats()
    }

    /// Tells supervisors what to run: for each replica, the epoch whose processes should be running, or `None` if none
    /// should.
    ///
    /// A watcher may miss the `None` between two epochs, so any change means that the old processes must go.
    pub fn epochs(&self) -> watch::Receiver<Vec<Option<u64>>> {
        self.dispatcher.lock().epochs()
    }

    /// Gives a rank its rounds, which end with its epoch. There are none for a rank that is unknown, stale or attached
    /// already.
    pub fn attach(&self, id: RankId) -> Option<UnboundedReceiver<Round>> {
        self.dispatcher.lock().attach(id)
    }

    /// Takes a report from an attached rank. Those of a past epoch are ignored.
    pub fn report(&self, id: RankId, report: Report) {
        self.with_clock(|dispatcher, now| dispatcher.report(id, report, now));
    }

    /// Fails a rank's replica, unless the epoch is past. `cause` is shown as it is, so it should name the rank.
    pub fn rank_failed(&self, id: RankId, cause: String) {
        self.with_clock(|dispatcher, now| dispatcher.rank_failed(id, &cause, now));
    }

    /// Answers every unfinished job with `reason` and hangs up on the ranks. Only the first reason counts.
    pub fn stop(&self, reason: Stop) {
        self.dispatcher.lock().stop(reason);
    }

    /// Waits until the orchestrator has stopped.
    pub async fn stopped(&self) -> Stop {
        match self.status().wait_for(|status| matches!(status, Status::Stopped(_))).await.as_deref() {
            Ok(Status::Stopped(reason)) => reason.clone(),
            _ => Stop::Shutdown,
        }
    }

    /// Gives the dispatcher an event. The clock is read under the lock, so time never goes backwards for it.
    fn with_clock<T>(&self, event: impl FnOnce(&mut Dispatcher, Seconds) -> T) -> T {
        let mut dispatcher = self.dispatcher.lock();
        event(&mut dispatcher, self.started.elapsed().as_secs_f64())
    }

    /// Wakes the dispatcher whenever it asks to be, until it stops.
    async fn keep_time(self) {
        let mut alarm = self.dispatcher.lock().alarm();
        loop {
            let wait = duration(*alarm.borrow_and_update()).saturating_sub(self.started.elapsed());
            tokio::select! {
                () = tokio::time::sleep(wait) => self.with_clock(Dispatcher::advance),
                _ = alarm.changed() => {}
                _ = self.stopped() => return,
            }
        }
    }
}
