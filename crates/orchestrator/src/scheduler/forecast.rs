//! The order in which jobs would run, where, and until when, if no more came.
//!
//! It is made afresh for every round. So a short newcomer pre-empts a long job at the next step, and a waiting job
//! moves to whichever replica has become the best for it.

use omni_core::JobId;

use super::{Entry, Scheduler};
use crate::cost::Work;
use crate::{Policy, Seconds};

/// The seconds of work that a second in the system makes up for. A job can therefore be overtaken only by those that
/// arrive within 20 times its own work after it. More would let a long job hold up short ones at ordinary loads.
const AGEING: f64 = 0.05;

/// What the scheduler must know of the replicas.
pub struct Outlook {
    pub now: Seconds,
    /// By replica, the time that its rounds in flight still need, or `None` if it cannot serve.
    pub backlogs: Vec<Option<Seconds>>,
    /// The most that a pass may hold.
    pub max_pixels: u64,
}

/// What comes before the policy. Lower runs first, and a pass holds one class: no job is slowed for a lesser one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    priority: i32,
    /// False once a promised deadline is close.
    can_wait: bool,
}

/// A job's place in the forecast.
pub(super) struct Slot<'a> {
    pub id: JobId,
    pub entry: &'a Entry,
    pub class: Class,
    pub replica: usize,
    work: Seconds,
    /// From now.
    finish: Seconds,
}

/// One replica, as the forecast fills it.
struct Lane {
    replica: usize,
    /// The work placed so far.
    ahead: Seconds,
    /// Its started jobs that are not placed yet, each of which a newcomer would delay.
    behind: usize,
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

    /// Lists the jobs with steps to issue, first to last. A waiting one goes to the replica where it adds the least
    /// to the sum of all latencies: its own wait, and its work once for each job that it pushes back.
    pub(super) fn forecast(&self, outlook: &Outlook) -> Vec<Slot<'_>> {
        let mut slots = self.in_order(outlook.now);
        let lane = |(replica, backlog): (usize, &Option<Seconds>)| {
            let behind = slots.iter().filter(|slot| slot.entry.replica == Some(replica)).count();
            Some(Lane { replica, ahead: (*backlog)?, behind })
        };
        let mut lanes: Vec<_> = outlook.backlogs.iter().enumerate().filter_map(lane).collect();
        slots.retain_mut(|slot| {
            let harm = |lane: &Lane| lane.ahead + slot.work * lane.behind as f64;
            let lane = match slot.entry.replica {
                Some(replica) => lanes.iter_mut().find(|lane| lane.replica == replica),
                None => lanes.iter_mut().min_by(|a, b| harm(a).total_cmp(&harm(b))),
            };
            let Some(lane) = lane else { return false };
            lane.ahead += slot.work;
            lane.behind -= usize::from(slot.entry.replica.is_some());
            (slot.replica, slot.finish) = (lane.replica, lane.ahead);
            true
        });
        slots
    }

    fn in_order(&self, now: Seconds) -> Vec<Slot<'_>> {
        let unissued = || self.jobs.iter().filter(|(_, entry)| entry.steps_left() > 0);
        let longest_pass = unissued().map(|(_, entry)| self.pass_alone(entry)).fold(0.0, f64::max);
        let slot = |(&id, entry)| {
            let work = self.work_left(entry);
            // Waiting may mean another's whole pass, and the prediction may be off.
            let can_wait = entry.due.is_none_or(|due| due - now > longest_pass + 2.0 * work);
            Slot { id, entry, class: Class { priority: entry.priority, can_wait }, replica: 0, work, finish: work }
        };
        let score = |slot: &Slot| match self.policy {
            Policy::Srpt => slot.work - AGEING * (now - slot.entry.arrived),
            Policy::Fifo => slot.entry.arrived,
        };
        let mut slots: Vec<_> = unissued().map(slot).collect();
        // The sort is stable, and ids count up, so ties go by arrival.
        slots.sort_by(|a, b| a.class.cmp(&b.class).then(score(a).total_cmp(&score(b))));
        slots
    }

    fn pass_alone(&self, entry: &Entry) -> Seconds {
        self.costs.predict(Work::pass([entry.shape]))
    }

    fn work_left(&self, entry: &Entry) -> Seconds {
        let encode = if entry.replica.is_none() { self.costs.predict(Work::encode(entry.shape)) } else { 0.0 };
        encode + f64::from(entry.steps_left()) * self.pass_alone(entry) + self.costs.predict(Work::decode(entry.shape))
    }
}
