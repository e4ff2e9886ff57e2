//! Predicts in which order the jobs would run, on which lanes and until when, if no more arrived.
//!
//! The forecast is made afresh for every round. So a short new job pre-empts a long one at the next step, and a waiting
//! job moves to whichever lane has become the best for it.

use omni_core::JobId;

use super::adaptive::Choice;
use super::{Entry, Scheduler};
use crate::cost::Work;
use crate::lane::Lane;
use crate::{Policy, Seconds};

/// Each second since a job's arrival counts as this many seconds less work. A job can therefore be overtaken only by
/// those that arrive within 20 times its own length after it. With a larger value, long jobs would hold up short ones
/// at ordinary loads.
const AGEING: f64 = 0.05;

/// The state of the replicas, as far as the scheduler needs it.
pub struct Outlook {
    pub now: Seconds,
    /// For each of [`Scheduler::lanes`], the time that the rounds in flight on its ranks still need, or `None` if it
    /// cannot serve.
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
    pub can_wait: bool,
}

/// A job's place in the forecast.
pub(super) struct Slot<'a> {
    pub id: JobId,
    pub entry: &'a Entry,
    pub urgency: Urgency,
    pub lane: Lane,
    pub choice: Choice,
    /// The time that the job still needs if it has all of a replica to itself.
    work: Seconds,
    /// The same if it has one rank to itself. Unless the layout is adaptive, this is `work`.
    pub solo_work: Seconds,
    /// The time from now until it is done.
    finish: Seconds,
}

/// The work that the forecast has given to one lane's ranks so far.
struct LaneLoad {
    lane: Lane,
    /// The time of that work.
    work_ahead: Seconds,
    /// Those ranks' started jobs that come later in the order. A waiting job that is placed here delays each of them.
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

    /// Lists the jobs that have steps to send, first to last. A waiting job goes to the lane, of those that it may take,
    /// where it adds the least to the sum of all latencies: its own wait, for work ahead or for its adapters, plus its work
    /// once for itself and once for each job that it pushes back.
    pub(super) fn forecast(&self, outlook: &Outlook) -> Vec<Slot<'_>> {
        let mut slots = self.in_order(outlook);
        let load = |(&lane, backlog): (&Lane, &Option<Seconds>)| {
            let jobs_behind = slots.iter().filter_map(|slot| slot.entry.lane).filter(|own| own.overlaps(lane)).count();
            Some(LaneLoad { lane, work_ahead: (*backlog)?, jobs_behind })
        };
        let mut loads: Vec<_> = self.lanes.iter().zip(&outlook.backlogs).filter_map(load).collect();
        slots.retain_mut(|slot| {
            let work = |lane: Lane| if lane.is_solo() { slot.solo_work } else { slot.work };
            let added_latency = |load: &LaneLoad| {
                let loading = self.caches[load.lane.replica].time_to_load(&slot.entry.adapters);
                load.work_ahead + loading + work(load.lane) * (1 + load.jobs_behind) as f64
            };
            let load = match slot.entry.lane {
                Some(lane) => loads.iter().find(|load| load.lane == lane),
                None => {
                    let allowed = loads.iter().filter(|load| slot.choice.allows(load.lane));
                    allowed.min_by(|a, b| added_latency(a).total_cmp(&added_latency(b)))
                }
            };
            let Some(&LaneLoad { lane, work_ahead, .. }) = load else { return false };
            (slot.lane, slot.finish) = (lane, work_ahead + work(lane));
            for load in loads.iter_mut().filter(|load| load.lane.overlaps(lane)) {
                load.work_ahead = load.work_ahead.max(slot.finish);
                load.jobs_behind -= usize::from(slot.entry.lane.is_some());
            }
            true
        });
        slots
    }

    fn in_order(&self, outlook: &Outlook) -> Vec<Slot<'_>> {
        let (now, is_adaptive) = (outlook.now, self.budget.solo.is_some());
        let runnable = || self.jobs.iter().filter(|(_, entry)| entry.steps_left() > 0 && !self.is_held_back(entry));
        let longest_pass = runnable().map(|(_, entry)| self.pass_alone(entry, true)).fold(0.0, f64::max);
        let slot = |(&id, entry)| {
            let work = self.work_left(entry, false);
            let solo_work = if is_adaptive { self.work_left(entry, true) } else { work };
            // Waiting can cost a whole pass of another job. The work is doubled because its prediction may be wrong.
            let can_wait = entry.deadline.is_none_or(|deadline| deadline - now > longest_pass + 2.0 * solo_work);
            let urgency = Urgency { priority: entry.priority, can_wait };
            Slot { id, entry, urgency, lane: Lane::spread(0), choice: Choice::Spread, work, solo_work, finish: work }
        };
        let work = |slot: &Slot| if slot.choice == Choice::Solo { slot.solo_work } else { slot.work };
        let score = |slot: &Slot| match self.policy {
            Policy::Srpt => work(slot) - AGEING * (now - slot.entry.arrived),
            Policy::Fifo => slot.entry.arrived,
        };
        let mut slots: Vec<_> = runnable().map(slot).collect();
        if is_adaptive {
            self.choose_layouts(&mut slots, outlook);
        }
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

    fn pass_alone(&self, entry: &Entry, is_solo: bool) -> Seconds {
        self.predict(Work::pass([entry.size]), is_solo)
    }

    /// `is_solo` makes no difference unless the layout is adaptive.
    fn work_left(&self, entry: &Entry, is_solo: bool) -> Seconds {
        let encode = if entry.lane.is_none() { self.predict(Work::encode([entry.size]), is_solo) } else { 0.0 };
        let previews = f64::from(entry.previews.left_after(entry.steps_sent));
        let passes = f64::from(entry.steps_left()) * self.skipping.share_of_pass(&entry.job, &self.budget.model);
        encode
            + passes * self.pass_alone(entry, is_solo)
            + previews * self.predict(Work::preview(entry.size), is_solo)
            + self.predict(Work::decode(entry.size), is_solo)
    }
}
