//! Turns jobs into rounds for a replica's ranks, and their reports into exactly one outcome a job.
//!
//! - `scheduler` decides what each round holds.
//! - `replica` tracks the ranks, and how far behind they are.
//! - `dispatcher` joins those two to the waiting clients.
//! - `link` is the gRPC service that ranks dial.
//!
//! All but the last are synchronous and sit behind one lock, which is never held across an `await`. Whichever thread
//! brings an event sends the rounds that follow from it, so there is no loop to wake.

mod config;
mod dispatcher;
mod error;
mod link;
mod replica;
mod scheduler;
mod stats;
mod ticket;

use std::sync::Arc;

use omni_core::{Job, Report, Round};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

pub use crate::config::{Budget, Config, Hints, Policy};
use crate::dispatcher::Dispatcher;
pub use crate::error::{Error, Stop};
pub use crate::stats::{Histogram, Stats, Status};
pub use crate::ticket::{Event, Finished, Ticket, Timings};

/// One run of one rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RankId {
    /// Its replica.
    pub replica: usize,
    /// Its place in the replica.
    pub rank: usize,
    /// How often the replica had been restarted when the process was started.
    pub epoch: u64,
}

/// A handle on the queue. Clones share it.
#[derive(Clone)]
pub struct Orchestrator(Arc<Mutex<Dispatcher>>);

impl Orchestrator {
    /// Starts to accept the ranks' connections on `listener`. Jobs may be submitted at once, and wait for the ranks.
    pub fn start(config: Config, listener: TcpListener) -> Self {
        let token = config.token.clone();
        let orchestrator = Self(Arc::new(Mutex::new(Dispatcher::new(config))));
        tokio::spawn(link::serve(orchestrator.clone(), token, listener));
        orchestrator
    }

    /// Queues all of a request's jobs, or none.
    pub fn submit(&self, jobs: Vec<Job>, _hints: Hints) -> Result<Vec<Ticket>, Error> {
        let queued = self.0.lock().submit(jobs)?;
        Ok(queued.into_iter().map(|(id, updates)| Ticket::new(id, updates, self.clone())).collect())
    }

    /// Follows the replica's status.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.0.lock().status()
    }

    /// A snapshot for monitoring.
    pub fn stats(&self) -> Stats {
        self.0.lock().stats()
    }

    /// What supervisors obey. For each replica, the epoch whose processes should be running, or `None` if none should.
    ///
    /// A watcher may miss the `None` between two epochs, so any change means that the old processes must go.
    pub fn epochs(&self) -> watch::Receiver<Vec<Option<u64>>> {
        self.0.lock().epochs()
    }

    /// Gives a rank its rounds, which end with its epoch. There are none for a rank that is unknown, stale or taken.
    pub fn attach(&self, id: RankId) -> Option<UnboundedReceiver<Round>> {
        self.0.lock().attach(id.rank)
    }

    /// Takes a report from an attached rank. Those of a past epoch are ignored.
    pub fn report(&self, id: RankId, report: Report) {
        self.0.lock().report(id.rank, report);
    }

    /// Fails a rank's replica, unless the epoch is past. `cause` is shown as it is, so it should name the rank.
    pub fn rank_failed(&self, _id: RankId, cause: String) {
        self.stop(Stop::Fault(cause));
    }

    /// Answers every unfinished job with `reason` and hangs up on the ranks. Only the first reason counts.
    pub fn stop(&self, reason: Stop) {
        self.0.lock().stop(reason);
    }

    /// Waits until the orchestrator has stopped.
    pub async fn stopped(&self) -> Stop {
        match self.status().wait_for(|status| matches!(status, Status::Stopped(_))).await.as_deref() {
            Ok(Status::Stopped(reason)) => reason.clone(),
            _ => Stop::Shutdown,
        }
    }
}
