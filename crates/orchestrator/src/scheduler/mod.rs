//! Decides what each round holds. It has no I/O, clock or threads.
//!
//! There is one queue for all replicas, and a job is bound to a lane only by the round that starts it. A step is
//! counted when its round is sent, not when it is reported, so the scheduler can run ahead of the device. A job stays
//! here until it is removed, even after its last step has been sent, so that it can be run again after a failure.

mod adapters;
mod adaptive;
mod batch;
mod blame;
mod forecast;

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;
use std::time::Duration;

use omni_core::{Adapter, Job, JobId, Round, ScaledAdapter};

use self::blame::Suspicion;
pub use self::blame::Verdict;
pub use self::forecast::Outlook;
use crate::adapter_cache::AdapterCache;
use crate::client::Previews;
use crate::cost::{Costs, JobSize, Work};
use crate::lane::Lane;
use crate::skipping::Skipping;
use crate::{Budget, Hints, Policy, Seconds};

/// A round, with what its replica needs in order to send it at the right time.
pub struct PlannedRound {
    pub round: Round,
    /// The predicted time of all its work.
    pub expected: Seconds,
    /// Whether it runs a suspect. No other round may be in flight with it, so that a failure points to one step of
    /// one job.
    pub is_isolated: bool,
    /// Whether it only keeps the ranks' books. Such a round takes no time, and is sent whatever is in flight.
    pub is_instant: bool,
}

impl From<Round> for PlannedRound {
    /// For a round that holds no client's job.
    fn from(round: Round) -> Self {
        Self { round, expected: 0.0, is_isolated: false, is_instant: false }
    }
}

/// A job in the queue, waiting or started.
struct Entry {
    job: Job,
    /// Those that `job` names.
    adapters: Vec<Arc<Adapter>>,
    /// How often a replica has failed while it was reading one of them.
    interrupted_loads: u32,
    size: JobSize,
    previews: Previews,
    priority: i32,
    arrived: Seconds,
    /// When it must be done, if a deadline was accepted.
    deadline: Option<Seconds>,
    /// Where it has started.
    lane: Option<Lane>,
    /// Its steps in the rounds that were sent to that lane.
    steps_sent: u32,
    /// Set once it has been part of a failure. It then runs alone, so that further failures can identify it as the cause.
    suspicion: Option<Suspicion>,
}

impl Entry {
    fn steps_left(&self) -> u32 {
        self.job.steps - self.steps_sent
    }

    fn replica(&self) -> Option<usize> {
        self.lane.map(|lane| lane.replica)
    }

    fn is_suspect(&self) -> bool {
        self.suspicion.is_some()
    }

    /// Makes it a waiting job again, which starts from its first step.
    fn start_over(&mut self) {
        (self.lane, self.steps_sent) = (None, 0);
    }
}

pub struct Scheduler {
    policy: Policy,
    budget: Budget,
    /// The ranks of each replica.
    ranks: usize,
    lanes: Vec<Lane>,
    costs: Costs,
    skipping: Skipping,
    jobs: BTreeMap<JobId, Entry>,
    /// By replica, the jobs that its ranks hold and should forget.
    to_drop: Vec<Vec<JobId>>,
    /// By replica.
    caches: Vec<AdapterCache>,
}

impl Scheduler {
    pub fn new(policy: Policy, budget: Budget, replicas: usize, ranks: usize) -> Self {
        let caches = (0..replicas).map(|_| AdapterCache::new(budget.adapter_bytes, ranks)).collect();
        let solo_lanes = if budget.solo.is_some() { ranks } else { 0 };
        let lanes = (0..replicas).flat_map(|replica| {
            iter::once(Lane::spread(replica)).chain((0..solo_lanes).map(move |rank| Lane::solo(replica, rank)))
        });
        Self {
            policy,
            budget,
            ranks,
            lanes: lanes.collect(),
            costs: Costs::default(),
            skipping: Skipping::default(),
            jobs: BTreeMap::new(),
            to_drop: vec![Vec::new(); replicas],
            caches,
        }
    }

    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// The jobs that have not started.
    pub fn waiting(&self) -> impl Iterator<Item = (JobId, &Job, JobSize)> {
        self.jobs.iter().filter(|(_, entry)| entry.lane.is_none()).map(|(&id, entry)| (id, &entry.job, entry.size))
    }

    pub fn runs_on(&self, id: JobId, lane: Lane) -> bool {
        self.jobs.get(&id).is_some_and(|entry| entry.lane == Some(lane))
    }

    /// Queues a job. Its deadline has no effect until [`Self::set_deadline`].
    pub fn push(&mut self, id: JobId, job: Job, adapters: &[ScaledAdapter], hints: Hints, now: Seconds) {
        let entry = Entry {
            size: JobSize::of(&job, &self.budget.model).with_adapters(adapters),
            previews: Previews::new(job.steps, hints.previews),
            job: Job { adapters: adapters.iter().map(Into::into).collect(), ..job },
            adapters: adapters.iter().map(|scaled| scaled.adapter.clone()).collect(),
            interrupted_loads: 0,
            priority: hints.priority,
            arrived: now,
            deadline: None,
            lane: None,
            steps_sent: 0,
            suspicion: None,
        };
        self.jobs.insert(id, entry);
    }

    /// Keeps later jobs from pushing this one past `deadline`.
    pub fn set_deadline(&mut self, id: JobId, deadline: Seconds) {
        self.jobs.entry(id).and_modify(|entry| entry.deadline = Some(deadline));
    }

    /// Forgets a job. If ranks hold it, their next round drops it.
    pub fn remove(&mut self, id: JobId) {
        self.take_back(id);
        self.jobs.remove(&id);
    }

    /// Starts a job over as a suspect, after the failure of a pass that it shared.
    pub fn retry_alone(&mut self, id: JobId) {
        self.take_back(id);
        self.jobs.entry(id).and_modify(|entry| entry.suspicion = entry.suspicion.or(Some(Suspicion::NEW)));
    }

    /// Returns a failed replica's jobs to the queue, and makes suspects of those `in_flight`. If the job in flight was a
    /// suspect already, and must not run again, this returns it with the reason.
    pub fn requeue(&mut self, replica: usize, in_flight: &[JobId]) -> Option<(JobId, Verdict)> {
        self.to_drop[replica].clear();
        let (&newest, mut given_up) = (self.jobs.keys().next_back()?, None);
        for (&id, entry) in self.jobs.iter_mut().filter(|(_, entry)| entry.replica() == Some(replica)) {
            match &mut entry.suspicion {
                _ if !in_flight.contains(&id) => {}
                None => entry.suspicion = Some(Suspicion::NEW),
                Some(suspicion) => given_up = suspicion.record_failure(entry.steps_sent, newest).map(|why| (id, why)),
            }
            entry.start_over();
        }
        given_up
    }

    /// A job's size, unless the job has been removed.
    pub fn size(&self, id: JobId) -> Option<JobSize> {
        self.jobs.get(&id).map(|entry| entry.size)
    }

    /// Teaches the cost model how long some work took.
    pub fn calibrate(&mut self, work: Work, lane: Lane, took: Duration) {
        self.costs.observe(self.on_a_rank(work, lane.is_solo()), took);
    }

    /// Teaches the forecast at how many of its steps a finished job ran every block.
    pub fn calibrate_skipping(&mut self, id: JobId, computed_steps: u32) {
        if let Some(entry) = self.jobs.get(&id) {
            self.skipping.observe(&entry.job, computed_steps);
        }
    }

    /// Proposes a lane's next round, unless it has nothing to do. Nothing changes until [`Self::mark_sent`].
    pub fn next_round(&self, lane: Lane, outlook: &Outlook) -> Option<PlannedRound> {
        let (batch, solo) = (self.pick_batch(lane, outlook), lane.is_solo());
        let drop = if solo { Vec::new() } else { self.to_drop[lane.replica].clone() };
        let mut round = Round { solo, drop, ..Round::default() };
        if batch.is_empty() {
            return (!round.drop.is_empty()).then(|| round.into());
        }
        let mut expected = self.predict(Work::pass(batch.iter().map(|(_, entry)| entry.size)), solo);
        let new = || batch.iter().filter(|(_, entry)| entry.lane.is_none());
        round.encode = new().map(|&(id, entry)| (id, entry.job.clone())).collect();
        if !round.encode.is_empty() {
            expected += self.predict(Work::encode(new().map(|(_, entry)| entry.size)), solo);
        }
        for &(id, entry) in &batch {
            round.step.push(id);
            if entry.steps_left() == 1 {
                round.decode.push(id);
                expected += self.predict(Work::decode(entry.size), solo);
            } else if entry.previews.after(entry.steps_sent + 1).is_some() {
                round.preview.push(id);
                expected += self.predict(Work::preview(entry.size), solo);
            }
        }
        let is_isolated = batch.iter().any(|(_, entry)| entry.is_suspect());
        Some(PlannedRound { round, expected, is_isolated, is_instant: false })
    }

    /// The round that gives all of a replica's ranks their cache's new orders, if there are any. It drops the cancelled jobs
    /// too, since the ranks must forget a job before they unload its adapters. In the adaptive layout a drop is reason
    /// enough, since the next round of work may not reach the ranks that hold the job.
    pub fn take_instant_round(&mut self, replica: usize) -> Option<PlannedRound> {
        let ((unload, load), to_drop) = (self.caches[replica].take_orders(), &mut self.to_drop[replica]);
        let is_due = !unload.is_empty() || !load.is_empty() || self.budget.solo.is_some() && !to_drop.is_empty();
        let round = is_due.then(|| Round { drop: std::mem::take(to_drop), unload, load, ..Round::default() })?;
        Some(PlannedRound { is_instant: true, ..round.into() })
    }

    /// Records that a proposed round was sent.
    pub fn mark_sent(&mut self, lane: Lane, round: &Round) {
        self.to_drop[lane.replica].retain(|id| !round.drop.contains(id));
        for &id in &round.step {
            let Some(entry) = self.jobs.get_mut(&id) else { continue };
            (entry.lane, entry.steps_sent) = (Some(lane), entry.steps_sent + 1);
            entry.adapters.iter().for_each(|adapter| self.caches[lane.replica].mark_used(adapter.id));
        }
    }

    /// `work` as it falls on a rank of a solo lane, or of a spread one.
    fn on_a_rank(&self, work: Work, is_solo: bool) -> Work {
        if self.budget.solo.is_some() && !is_solo { work.spread_over(self.ranks) } else { work }
    }

    fn predict(&self, work: Work, is_solo: bool) -> Seconds {
        self.costs.predict(self.on_a_rank(work, is_solo))
    }

    /// Takes a job back from its replica. The round that decodes a job also frees it, so that one needs no drop.
    fn take_back(&mut self, id: JobId) {
        if let Some(entry) = self.jobs.get_mut(&id)
            && let Some(replica) = entry.replica()
        {
            self.to_drop[replica].extend((entry.steps_left() > 0).then_some(id));
            entry.start_over();
        }
    }
}

#[cfg(test)]
mod tests;
