//! Decides what each round holds. No I/O, no clock, no threads.
//!
//! There is one queue for all replicas, and a job is bound to one only by the round that starts it. A step is counted
//! when it is issued, not when it is reported, which is what lets the scheduler run ahead of the device. A job stays
//! until it is removed, so that it can be run again.

mod forecast;

use std::collections::BTreeMap;
use std::time::Duration;

use omni_core::{Job, JobId, Round};

pub use self::forecast::Outlook;
use crate::client::Previews;
use crate::cost::{Costs, Shape, Work};
use crate::{Budget, Hints, Policy, Seconds};

/// A round, with what its replica needs to know to time it.
pub struct Plan {
    pub round: Round,
    pub expected: Seconds,
    /// The round's job, if it is a suspect. Only more rounds of that job may be in flight with this one.
    pub isolates: Option<JobId>,
}

impl From<Round> for Plan {
    /// For a round that holds no client's job.
    fn from(round: Round) -> Self {
        Self { round, expected: 0.0, isolates: None }
    }
}

struct Entry {
    job: Job,
    shape: Shape,
    previews: Previews,
    priority: i32,
    arrived: Seconds,
    due: Option<Seconds>,
    /// Where it has started.
    replica: Option<usize>,
    /// Its steps in the rounds sent there.
    issued: u32,
    /// It was part of a failure. From then on it runs alone, so that another can be laid at its door.
    suspect: bool,
    /// It was in flight when a replica went down.
    crashed: bool,
}

impl Entry {
    fn steps_left(&self) -> u32 {
        self.job.steps - self.issued
    }

    fn unbind(&mut self) {
        (self.replica, self.issued) = (None, 0);
    }
}

pub struct Scheduler {
    policy: Policy,
    budget: Budget,
    costs: Costs,
    jobs: BTreeMap<JobId, Entry>,
    /// By replica, the jobs that its ranks hold and should forget.
    dropped: Vec<Vec<JobId>>,
}

impl Scheduler {
    pub fn new(policy: Policy, budget: Budget, replicas: usize) -> Self {
        Self { policy, budget, costs: Costs::default(), jobs: BTreeMap::new(), dropped: vec![Vec::new(); replicas] }
    }

    /// The jobs that have not started.
    pub fn waiting(&self) -> impl Iterator<Item = (JobId, &Job)> {
        self.jobs.iter().filter(|(_, entry)| entry.replica.is_none()).map(|(&id, entry)| (id, &entry.job))
    }

    pub fn runs_on(&self, id: JobId, replica: usize) -> bool {
        self.jobs.get(&id).is_some_and(|entry| entry.replica == Some(replica))
    }

    /// Queues a job. Its deadline has no effect until it is [promised](Self::promise).
    pub fn push(&mut self, id: JobId, job: Job, hints: Hints, now: Seconds) {
        let entry = Entry {
            shape: Shape::of(&job, self.budget.pixels_per_token),
            previews: Previews::new(job.steps, hints.previews),
            job,
            priority: hints.priority,
            arrived: now,
            due: None,
            replica: None,
            issued: 0,
            suspect: false,
            crashed: false,
        };
        self.jobs.insert(id, entry);
    }

    /// Keeps later jobs from pushing this one past `due`.
    pub fn promise(&mut self, id: JobId, due: Seconds) {
        self.jobs.entry(id).and_modify(|entry| entry.due = Some(due));
    }

    /// Forgets a job. If ranks hold it, their next round drops it.
    pub fn remove(&mut self, id: JobId) {
        self.recall(id);
        self.jobs.remove(&id);
    }

    /// Starts a job over as a suspect, after the failure of a pass that it shared.
    pub fn retry_alone(&mut self, id: JobId) {
        self.recall(id);
        self.jobs.entry(id).and_modify(|entry| entry.suspect = true);
    }

    /// Returns a failed replica's jobs to the queue. Those `in_flight` become suspects, and one that has been in flight
    /// at such a failure before is the culprit. There is at most one, because suspects run alone.
    pub fn evacuate(&mut self, replica: usize, in_flight: &[JobId]) -> Option<JobId> {
        self.dropped[replica].clear();
        let mut culprit = None;
        for (&id, entry) in self.jobs.iter_mut().filter(|(_, entry)| entry.replica == Some(replica)) {
            entry.unbind();
            if in_flight.contains(&id) {
                culprit = culprit.or(entry.crashed.then_some(id));
                (entry.suspect, entry.crashed) = (true, true);
            }
        }
        culprit
    }

    /// A job's shape, while it is here.
    pub fn shape(&self, id: JobId) -> Option<Shape> {
        self.jobs.get(&id).map(|entry| entry.shape)
    }

    /// Teaches the cost model how long some work took.
    pub fn calibrate(&mut self, work: Work, took: Duration) {
        self.costs.observe(work, took);
    }

    /// Proposes a replica's next round, unless it has nothing to do. Nothing changes until it is [`issued`](Self::issued).
    pub fn plan(&self, replica: usize, outlook: &Outlook) -> Option<Plan> {
        let pass = self.cut_pass(replica, outlook);
        let mut plan = Plan::from(Round { drop: self.dropped[replica].clone(), ..Round::default() });
        if pass.is_empty() {
            return (!plan.round.drop.is_empty()).then_some(plan);
        }
        plan.expected = self.costs.predict(Work::pass(pass.iter().map(|(_, entry)| entry.shape)));
        for (id, entry) in pass {
            if entry.replica.is_none() {
                plan.round.encode.push((id, entry.job.clone()));
                plan.expected += self.costs.predict(Work::encode(entry.shape));
            }
            plan.round.step.push(id);
            if entry.previews.after(entry.issued + 1).is_some() {
                plan.round.preview.push(id);
            }
            if entry.steps_left() == 1 {
                plan.round.decode.push(id);
                plan.expected += self.costs.predict(Work::decode(entry.shape));
            }
            plan.isolates = entry.suspect.then_some(id);
        }
        Some(plan)
    }

    /// Notes that a planned round was sent.
    pub fn issued(&mut self, replica: usize, round: &Round) {
        self.dropped[replica].clear();
        for &id in &round.step {
            self.jobs.entry(id).and_modify(|entry| (entry.replica, entry.issued) = (Some(replica), entry.issued + 1));
        }
    }

    /// Takes jobs from the front of a replica's line until one may not join. None is taken from behind that one: it
    /// would slow the pass, and so delay every job ahead of it.
    fn cut_pass(&self, replica: usize, outlook: &Outlook) -> Vec<(JobId, &Entry)> {
        let line: Vec<_> = self.forecast(outlook).into_iter().filter(|slot| slot.replica == replica).collect();
        let started = line.iter().filter(|slot| slot.entry.replica.is_some()).count();
        let mut vacancies = self.budget.started.saturating_sub(started);
        let memory = outlook.max_pixels / self.budget.pixels_per_token;

        let (mut pass, mut head, mut tokens, mut prompts) = (Vec::new(), None, 0_u64, 0);
        for slot in &line {
            let entry = slot.entry;
            if entry.replica.is_none() {
                let Some(left) = vacancies.checked_sub(1) else { continue };
                vacancies = left;
            }
            tokens = tokens.saturating_add(entry.shape.tokens.saturating_mul(entry.shape.branches));
            prompts += entry.shape.long_prompts;
            let head = *head.get_or_insert(slot);
            // Prompts have an allowance of their own, or one more word would push a whole image out of a full pass.
            let fits = tokens.max(prompts) <= self.budget.tokens
                && tokens.saturating_add(prompts) <= memory
                && pass.len() < self.budget.jobs;
            let is_welcome = slot.class == head.class && !entry.suspect && !head.entry.suspect;
            if !(pass.is_empty() || fits && is_welcome) {
                break;
            }
            pass.push((slot.id, entry));
        }
        pass
    }

    /// Takes a job back from its replica. The round that decodes a job also frees it, so that one needs no drop.
    fn recall(&mut self, id: JobId) {
        if let Some(entry) = self.jobs.get_mut(&id)
            && let Some(replica) = entry.replica
        {
            self.dropped[replica].extend((entry.steps_left() > 0).then_some(id));
            entry.unbind();
        }
    }
}

#[cfg(test)]
mod tests;
