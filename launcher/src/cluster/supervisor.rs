//! Keeps this host's worker processes in step with the orchestrator's epochs.
//!
//! The orchestrator decides when a replica restarts; this only kills, reaps and spawns. An epoch's processes are
//! spawned once, and only after those before them have been reaped, so that their memory is free.

use std::collections::HashMap;
use std::process::Child;
use std::time::Duration;

use anyhow::Result;
use omni_core::RankId;
use tokio::runtime::Handle;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::host::death;
use super::spawner::Spawner;

/// How long to wait at the end for killed processes, which a stuck driver can keep alive.
const REAP_GRACE: Duration = Duration::from_secs(10);

/// For each replica, the epoch whose workers should be running, or `None` if none should.
pub type Epochs = watch::Receiver<Vec<Option<u64>>>;

/// The supervising thread. Dropping this kills the workers too.
pub struct Supervisor {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Supervisor {
    /// `failed` is called for each worker that dies or cannot be spawned, with the cause.
    pub fn start(spawner: Spawner, epochs: Epochs, failed: impl Fn(RankId, String) + Send + 'static) -> Result<Self> {
        let exits = unix::signal(SignalKind::child())?;
        let (stop, stopped) = oneshot::channel();
        let processes = Processes { spawner, failed: Box::new(failed), workers: Vec::new(), spawned: HashMap::new() };
        // The kernel kills a worker when the thread that spawned it ends, so one thread does all the spawning.
        let thread = spawn_blocking(|| Handle::current().block_on(processes.follow(epochs, exits, stopped)));
        Ok(Self { stop, thread })
    }

    /// Kills the workers, and returns once they are gone.
    pub async fn stop(self) {
        drop(self.stop);
        timeout(REAP_GRACE, self.thread).await.ok();
    }
}

struct Processes {
    spawner: Spawner,
    failed: Box<dyn Fn(RankId, String) + Send>,
    /// Spawned and not yet reaped.
    workers: Vec<(RankId, Child)>,
    /// The last epoch spawned, by replica.
    spawned: HashMap<usize, u64>,
}

impl Processes {
    async fn follow(mut self, mut epochs: Epochs, mut exits: unix::Signal, mut stopped: oneshot::Receiver<()>) {
        loop {
            let wanted = epochs.borrow_and_update().clone();
            self.reap(&wanted);
            self.spawn(&wanted);
            tokio::select! {
                Ok(()) = epochs.changed() => {}
                _ = exits.recv() => {}
                _ = &mut stopped => break,
            }
        }
        self.reap(&[]);
        while !self.workers.is_empty() {
            exits.recv().await;
            self.reap(&[]);
        }
    }

    /// Kills the workers that are not wanted, and collects all that have ended.
    fn reap(&mut self, wanted: &[Option<u64>]) {
        self.workers.retain_mut(|(id, child)| {
            let is_wanted = wanted.get(id.replica) == Some(&Some(id.epoch));
            if !is_wanted {
                child.kill().ok();
            }
            let Ok(Some(status)) = child.try_wait() else { return true };
            // A worker exits cleanly only when the orchestrator has hung up on it.
            if is_wanted && !status.success() {
                (self.failed)(*id, format!("the worker of {id} {}", death(status, "lower --max-generated-image-size")));
            }
            false
        });
    }

    fn spawn(&mut self, wanted: &[Option<u64>]) {
        for (replica, &epoch) in wanted.iter().enumerate() {
            let is_vacant = self.workers.iter().all(|(id, _)| id.replica != replica);
            let Some(epoch) = epoch.filter(|_| is_vacant) else { continue };
            if self.spawned.insert(replica, epoch) == Some(epoch) {
                continue;
            }
            for id in self.spawner.ranks_of(replica).into_iter().map(|rank| RankId { replica, rank, epoch }) {
                match self.spawner.spawn(id) {
                    Ok(child) => self.workers.push((id, child)),
                    Err(error) => (self.failed)(id, format!("cannot start the worker of {id}: {error:#}")),
                }
            }
        }
    }
}
