//! Predicts in which order the jobs would run, on which replicas and until when, if no more arrived.
//!
//! The forecast is made afresh for every round. So a short new job pre-empts a long one at the next step, and a waiting
//! job moves to whichever replica has become the best for it.

use omni_core::JobId;

use super::{Entry, Scheduler};
use crate::cost::Work;
use crate::{Policy, Seconds};

/// Each second since a job's arrival counts as this many seconds less work. A job can therefore be overtaken only by
/// those that arrive within 20 times its own length after it. With a larger value, long jobs would hold up short ones
/// at ordinary loads.
const AGEING: f64 = 0.05;

/// The state of the replicas, as far as the scheduler needs it.
pub struct Outlook {
    pub now: Seconds,
    /// By replica, the time that its rounds in flight still need, or `None` if it cannot serve.
    pub backlogs: Vec<Option<Seconds>>,
    /// The memory of the rank that has least.
    pub memory_bytes: u64,
}

/// Orders jobs before the policy does, lowest first. Only jobs of equal urgency share a pass, so that none is slowed
/// by a less urgent one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Urgency {
    priority: i32,
    /// False once the job's deadline is close.
    can_wait: bool,
}

/// A job's place in the forecast.
pub(super) struct Slot<'a> {
    pub id: JobId,
    pub entry: &'a Entry,
    pub urgency: Urgency,
    pub replica: usize,
    /// The time that the job still needs if it runs alone.
    work: Seconds,
    /// The time from now until it is done.
    finish: Seconds,
}

/// The work that the forecast has given to one replica so far.
struct ReplicaLoad {
    replica: usize,
    /// The time of that work.
    work_ahead: Seconds,
    /// The replica's started jobs that come later in the order. A waiting job that is placed here delays each of them.
    jobs_behind: usize,
}

impl Scheduler {
    /// How long from now until all of `jobs` are done, counting each job ahead of them as if it ran alone.
    pub fn time_to_finish(&self, jobs: &[JobId], outlook: &Outlook) -> Seconds {
        self.forecast(outlook).iter().filter(|slot| jobs.contains(&slot.id)).map(|slot| slot.finish).fold(0.0, f64::max)
    }

    /// How long from now until the next job is done.
    pub fn time_to_vacancy(&self, outlook: &Outlook) -> Seconds {
        self.forecast(outlook).iter().map(|slot| slot.finish).reduce(f64::min).unwrap_or(0.0)
    }

    /// Lists the jobs that have steps to send, first to last. A waiting job goes to the replica where it adds the least
    /// to the sum of all latencies: its own wait, for work ahead or for its adapters, plus its work once for each job
    /// that it pushes back.
    pub(super) fn forecast(&self, outlook: &Outlook) -> Vec<Slot<'_>> {
        let mut slots = self.in_order(outlook.now);
        let load = |(replica, backlog): (usize, &Option<Seconds>)| {
            let jobs_behind = slots.iter().filter(|slot| slot.entry.replica == Some(replica)).count();
            Some(ReplicaLoad { replica, work_ahead: (*backlog)?, jobs_behind })
        };
        let mut loads: Vec<_> = outlook.backlogs.iter().enumerate().filter_map(load).collect();
        slots.retain_mut(|slot| {
            let added_latency = |load: &ReplicaLoad| {
                let loading = self.caches[load.replica].time_to_load(&slot.entry.adapters);
                load.work_ahead + loading + slot.work * load.jobs_behind as f64
            };
            let load = match slot.entry.replica {
                Some(replica) => loads.iter_mut().find(|load| load.replica == replica),
                None => loads.iter_mut().min_by(|a, b| added_latency(a).total_cmp(&added_latency(b))),
            };
            let Some(load) = load else { return false };
            load.work_ahead += slot.work;
            load.jobs_behind -= usize::from(slot.entry.replica.is_some());
            (slot.replica, slot.finish) = (load.replica, load.work_ahead);
            true
        });
        slots
    }

    fn in_order(&self, now: Seconds) -> Vec<Slot<'_>> {
        let runnable = || self.jobs.iter().filter(|(_, entry)| entry.steps_left() > 0 && !self.is_held_back(entry));
        let longest_pass = runnable().map(|(_, entry)| self.pass_alone(entry)).fold(0.0, f64::max);
        let slot = |(&id, entry)| {
            let work = self.work_left(entry);
            // Waiting can cost a whole pass of another job. The work is doubled because its prediction may be wrong.
            let can_wait = entry.deadline.is_none_or(|deadline| deadline - now > longest_pass + 2.0 * work);
            Slot { id, entry, urgency: Urgency { priority: entry.priority, can_wait }, replica: 0, work, finish: work }
        };
        let score = |slot: &Slot| match self.policy {
            Policy::Srpt => slot.work - AGEING * (now - slot.entry.arrived),
            Policy::Fifo => slot.entry.arrived,
        };
        let mut slots: Vec<_> = runnable().map(slot).collect();
        // The sort is stable, and ids count up, so ties go by arrival.
        slots.sort_by(|a, b| a.urgency.cmp(&b.urgency).then(score(a).total_cmp(&score(b))));
        slots
    }

    /// Whether a suspect must let other jobs finish before its next try. Priority still comes first.
    fn is_held_back(&self, entry: &Entry) -> bool {
        entry.suspicion.is_some_and(|suspicion| {
            self.jobs
                .iter()
                .any(|(&id, other)| other.priority <= entry.priority && suspicion.waits_for(id, other.suspicion))
        })
    }

    fn pass_alone(&self, entry: &Entry) -> Seconds {
        self.costs.predict(Work::pass([entry.size]))
    }

    fn work_left(&self, entry: &Entry) -> Seconds {
        let encode = if entry.replica.is_none() { self.costs.predict(Work::encode(entry.size)) } else { 0.0 };
        let decodes = f64::from(1 + entry.previews.left_after(entry.steps_sent));
        encode
            + f64::from(entry.steps_left()) * self.pass_alone(entry)
            + decodes * self.costs.predict(Work::decode(entry.size))
    }
}
