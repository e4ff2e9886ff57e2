//! Turns jobs into rounds for a replica's ranks, and their reports into exactly one outcome a job.
//!
//! - `scheduler` decides what each round holds.
//! - `replica` tracks the ranks, and how far behind they are.
//! - `dispatcher` joins those two to the waiting clients.
//! - `link` is the gRPC service that ranks dial.
//!
//! All but the last are synchronous and sit behind one lock, which is never held across an `await`. Whichever thread
//! brings an event sends the rounds that follow from it, so there is no loop to wake.

mod dispatcher;
mod link;
mod replica;
mod scheduler;
mod ticket;

use std::sync::Arc;

use omni_core::Job;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::dispatcher::Dispatcher;
pub use crate::scheduler::Budget;
pub use crate::ticket::{Finished, Ticket, Timings};

/// How an orchestrator runs.
#[derive(Clone, Debug)]
pub struct Config {
    /// The ranks in the replica.
    pub ranks: usize,
    /// The secret that a rank must present.
    pub token: String,
    /// How much one pass may hold.
    pub budget: Budget,
    /// Submissions are refused while this many jobs wait for their first step.
    pub max_queue: usize,
    /// A job of one step that must succeed before any other starts.
    pub warm_up: Option<Job>,
}

/// Where the replica is in its life. It only moves down this list.
#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    /// The ranks are starting, or reading weights.
    Loading {
        /// Bytes so far, over all ranks.
        done: u64,
        /// Bytes in all, or 0 while that is unknown.
        total: u64,
    },
    /// The warm-up job is running.
    WarmingUp,
    /// Jobs are being served.
    Ready,
    /// Every job has been answered, and the ranks told to exit.
    Stopped(Stop),
}

/// Why an orchestrator stopped.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Stop {
    /// It was asked to.
    #[error("the server is shutting down")]
    Shutdown,
    /// A rank went away without a word.
    #[error("the worker of rank {0} died")]
    RankLost(usize),
    /// A rank, or the warm-up, failed and said why.
    #[error("{0}")]
    Fault(String),
}

/// Why a job has no image.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The queue is full.
    #[error("the queue is full, with {0} images waiting; try again shortly")]
    QueueFull(usize),
    /// This job failed. Others may succeed.
    #[error("{0}")]
    Failed(String),
    /// No job can succeed any more.
    #[error(transparent)]
    Stopped(#[from] Stop),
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
    pub fn submit(&self, jobs: Vec<Job>) -> Result<Vec<Ticket>, Error> {
        let queued = self.0.lock().submit(jobs)?;
        Ok(queued.into_iter().map(|(id, updates)| Ticket::new(id, updates, self.clone())).collect())
    }

    /// Follows the replica's status.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.0.lock().status()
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
