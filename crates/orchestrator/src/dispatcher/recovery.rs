//! Notices failed replicas, restarts them, and knows when to give up.
//!
//! Nothing here touches a process. Each host's supervisor follows the published epochs, and kills and starts workers.

use super::Dispatcher;
use crate::replica::Phase;
use crate::scheduler::Verdict;
use crate::{Error, RankId, Seconds, Stop};

/// The wait before a restart. It doubles with each failure in a row.
const FIRST_BACK_OFF: Seconds = 0.25;
/// This many failures in a row stop the orchestrator.
const MAX_FAILURES: i32 = 6;
/// A replica that has been ready for this long has recovered, even if it had nothing to do.
const RECOVERED_AFTER: Seconds = 60.0;

/// What decides whether, and how soon, a failed replica is restarted.
#[derive(Clone, Default)]
pub struct FailureHistory {
    was_ever_ready: bool,
    ready_since: Option<Seconds>,
    failures_in_a_row: i32,
}

impl FailureHistory {
    pub fn was_ever_ready(&self) -> bool {
        self.was_ever_ready
    }

    pub fn mark_recovered(&mut self) {
        self.failures_in_a_row = 0;
    }

    /// Records a failure, and returns the wait before the restart if there is to be one.
    ///
    /// A failure with a job in flight, or its adapter being read, is not counted: the job may be its cause, and requests
    /// must not be able to stop the server. The scheduler bounds the failures that each job can cause.
    fn back_off(&mut self, had_jobs: bool, now: Seconds) -> Option<Seconds> {
        if self.ready_since.take().is_some_and(|since| now - since >= RECOVERED_AFTER) {
            self.mark_recovered();
        }
        if had_jobs {
            return Some(FIRST_BACK_OFF);
        }
        self.failures_in_a_row += 1;
        (self.failures_in_a_row < MAX_FAILURES).then(|| FIRST_BACK_OFF * 2_f64.powi(self.failures_in_a_row - 1))
    }
}

/// A period in which failures have left no replica ready.
pub struct Outage {
    since: Seconds,
    /// The cause of the latest failure.
    cause: String,
}

impl Dispatcher {
    pub fn rank_failed(&mut self, id: RankId, cause: &str, now: Seconds) {
        if self.is_current(id) {
            self.replica_failed(id.replica, cause, now);
            self.advance(now);
        }
    }

    pub(super) fn replica_ready(&mut self, index: usize, now: Seconds) {
        let history = &mut self.histories[index];
        if history.was_ever_ready {
            tracing::info!(replica = index, "the replica is serving again");
        }
        (history.was_ever_ready, history.ready_since) = (true, Some(now));
        self.replicas[index].become_ready(now);
        self.outage = None;
    }

    pub(super) fn replica_failed(&mut self, index: usize, cause: &str, now: Seconds) {
        if !self.histories[index].was_ever_ready {
            return self.stop(Stop::Fault(cause.into()));
        }
        let in_flight = self.replicas[index].jobs_in_flight();
        let was_reading = self.interrupt_loads(index, cause);
        if let Some((job, verdict)) = self.scheduler.requeue(index, &in_flight) {
            self.fail(job, explain(verdict, cause));
        }
        let Some(wait) = self.histories[index].back_off(was_reading || !in_flight.is_empty(), now) else {
            return self.stop(Stop::Fault(format!("giving up after {MAX_FAILURES} failures in a row: {cause}")));
        };
        tracing::warn!(replica = index, "restarting the replica in {wait} s: {cause}");
        self.totals.restarts += 1;
        self.replicas[index].go_down(now + wait);
        if self.replicas_in(Phase::Ready) == 0 {
            let since = self.outage.as_ref().map_or(now, |outage| outage.since);
            self.outage = Some(Outage { since, cause: cause.into() });
        }
    }

    /// Restarts replicas whose back-off is over, fails those that have timed out, and answers jobs that have waited too
    /// long for a restart.
    pub(super) fn enforce_time_limits(&mut self, now: Seconds) {
        for index in 0..self.replicas.len() {
            let replica = &mut self.replicas[index];
            match replica.phase() {
                _ if now < replica.expires_at() => {}
                Phase::Down { .. } => replica.restart(now),
                // A probe finds a stuck rank before a client's job does.
                Phase::Ready if replica.is_idle() => replica.probe(now),
                _ => {
                    let delay = replica.describe_delay();
                    let cause = if self.replicas.len() > 1 { format!("in replica {index}, {delay}") } else { delay };
                    self.replica_failed(index, &cause, now);
                }
            }
        }
        while self.next_give_up() <= now
            && let (Some(&oldest), Some(Outage { cause, .. })) = (self.clients.keys().next(), &self.outage)
        {
            let message = format!("the workers are still restarting ({cause}); try again later");
            self.fail(oldest, Error::Unavailable(message));
        }
    }

    /// When the oldest job will have waited too long for a restart.
    pub(super) fn next_give_up(&self) -> Seconds {
        match (&self.outage, self.clients.values().next()) {
            (Some(outage), Some(oldest)) => {
                outage.since.max(oldest.submitted()) + self.config.init_timeout.as_secs_f64()
            }
            _ => Seconds::INFINITY,
        }
    }
}

/// The error for a job that is not run again. `cause` is that of the replica's latest failure.
fn explain(verdict: Verdict, cause: &str) -> Error {
    match verdict {
        Verdict::Culprit { step, failures } => Error::Failed(format!(
            "this image brought the workers down {failures} times in a row at step {step}, so it was given up: {cause}"
        )),
        Verdict::Inconclusive { failures } => Error::Unavailable(format!(
            "the workers failed {failures} times while drawing this image ({cause}); try again later, or ask for less"
        )),
    }
}
