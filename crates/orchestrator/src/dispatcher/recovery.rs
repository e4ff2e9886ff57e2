//! Notices failed replicas, restarts them, and knows when to give up.
//!
//! Nothing here touches a process. Supervisors follow the published epochs, and the ranks of a new one attach afresh.

use omni_core::Round;

use super::Dispatcher;
use crate::replica::Phase;
use crate::{Error, RankId, Seconds, Stop};

/// The wait before a restart. It doubles with each failure in a row.
const FIRST_BACK_OFF: Seconds = 0.25;
/// The failure in a row that stops the orchestrator.
const MAX_FAILURES: i32 = 6;
/// A replica that has been ready for this long has recovered, even if it had nothing to do.
const RECOVERED_AFTER: Seconds = 60.0;

/// A replica's history.
#[derive(Clone, Default)]
pub struct Record {
    was_ever_ready: bool,
    ready_since: Option<Seconds>,
    failures_in_a_row: i32,
}

impl Record {
    pub fn forgive(&mut self) {
        self.failures_in_a_row = 0;
    }

    /// Counts a failure, and returns the wait before the restart if there is to be one.
    fn back_off(&mut self, now: Seconds) -> Option<Seconds> {
        if self.ready_since.take().is_some_and(|since| now - since >= RECOVERED_AFTER) {
            self.forgive();
        }
        self.failures_in_a_row += 1;
        (self.failures_in_a_row < MAX_FAILURES).then(|| FIRST_BACK_OFF * 2_f64.powi(self.failures_in_a_row - 1))
    }
}

/// A spell in which failures have left no replica ready.
pub struct Outage {
    since: Seconds,
    /// The latest.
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
        let record = &mut self.records[index];
        if record.was_ever_ready {
            tracing::info!(replica = index, "the replica is serving again");
        }
        (record.was_ever_ready, record.ready_since) = (true, Some(now));
        self.replicas[index].become_ready(now);
        self.outage = None;
    }

    pub(super) fn replica_failed(&mut self, index: usize, cause: &str, now: Seconds) {
        if !self.records[index].was_ever_ready {
            return self.stop(Stop::Fault(cause.into()));
        }
        if let Some(culprit) = self.scheduler.evacuate(index, &self.replicas[index].jobs_in_flight()) {
            let message = format!("this image brought the workers down twice, so it was given up: {cause}");
            self.fail(culprit, Error::Failed(message));
            // The fault was the job's. Counting it would let a few such requests stop the server.
            self.records[index].forgive();
        }
        let Some(wait) = self.records[index].back_off(now) else {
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

    /// Acts on whatever has lasted too long.
    pub(super) fn enforce_time_limits(&mut self, now: Seconds) {
        for index in 0..self.replicas.len() {
            let replica = &mut self.replicas[index];
            match replica.phase() {
                _ if now < replica.expires_at() => {}
                Phase::Down { .. } => replica.restart(now),
                // An empty round finds a frozen rank before a client's job does.
                Phase::Ready if replica.is_idle() => replica.send(Round::default().into(), now),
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
