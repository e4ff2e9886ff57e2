//! Decides what each round holds. No I/O, no clock, no threads.
//!
//! Jobs run in order of arrival, and a pass takes as many from the front as fit its budget. The scheduler counts a
//! step when it issues it, not when it is reported, which is what lets it run ahead of the device. A job leaves with
//! the round that decodes it.

use std::collections::VecDeque;
use std::mem;

use omni_core::{Job, JobId, Round};

use crate::Budget;

struct Entry {
    id: JobId,
    /// Present until the job is sent to the ranks.
    unsent: Option<Job>,
    tokens: u64,
    steps_left: u32,
}

pub struct Scheduler {
    budget: Budget,
    queue: VecDeque<Entry>,
    /// Cancelled jobs that the ranks still hold.
    dropped: Vec<JobId>,
}

impl Scheduler {
    pub fn new(budget: Budget) -> Self {
        Self { budget, queue: VecDeque::new(), dropped: Vec::new() }
    }

    /// The number of jobs that have not started.
    pub fn waiting(&self) -> usize {
        self.queue.iter().filter(|entry| entry.unsent.is_some()).count()
    }

    pub fn push(&mut self, id: JobId, job: Job) {
        let branches = if job.guidance.is_some() { 2 } else { 1 };
        let tokens = branches * job.size.pixels() / self.budget.pixels_per_token;
        self.queue.push_back(Entry { id, tokens, steps_left: job.steps, unsent: Some(job) });
    }

    /// Gives a job no more work. If it has started, the next round drops it.
    pub fn remove(&mut self, id: JobId) {
        let position = self.queue.iter().position(|entry| entry.id == id);
        if let Some(Entry { unsent: None, .. }) = position.and_then(|position| self.queue.remove(position)) {
            self.dropped.push(id);
        }
    }

    /// Plans a round, unless there is nothing to do.
    pub fn next_round(&mut self) -> Option<Round> {
        let mut round = Round { drop: mem::take(&mut self.dropped), ..Round::default() };
        let mut tokens = 0;
        for entry in self.queue.iter_mut().take(self.budget.jobs) {
            tokens += entry.tokens;
            if tokens > self.budget.tokens && !round.step.is_empty() {
                break;
            }
            round.encode.extend(entry.unsent.take().map(|job| (entry.id, job)));
            round.step.push(entry.id);
            entry.steps_left -= 1;
            if entry.steps_left == 0 {
                round.decode.push(entry.id);
            }
        }
        self.queue.retain(|entry| entry.steps_left > 0);
        (round != Round::default()).then_some(round)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::iter;

    use omni_core::{Generator, Guidance, Size};

    use super::*;

    pub const BUDGET: Budget = Budget { pixels_per_token: 256, tokens: 4500, jobs: 32, paused: 16 };

    pub fn job(side: u32, steps: u32) -> Job {
        Job {
            request: uuid::Uuid::nil(),
            prompt: "a red kettle".into(),
            size: Size { width: side, height: side },
            steps,
            guidance: None,
            seed: 0,
            generator: Generator::Cpu,
        }
    }

    fn scheduler(jobs: impl IntoIterator<Item = Job>) -> Scheduler {
        let mut scheduler = Scheduler::new(BUDGET);
        (0..).zip(jobs).for_each(|(id, job)| scheduler.push(JobId(id), job));
        scheduler
    }

    fn passes(mut scheduler: Scheduler) -> Vec<Vec<u64>> {
        iter::from_fn(|| scheduler.next_round()).map(|round| round.step.iter().map(|id| id.0).collect()).collect()
    }

    #[test]
    fn a_job_is_encoded_with_its_first_step_and_decoded_with_its_last() {
        let mut scheduler = scheduler([job(64, 3)]);
        let step = Round { step: vec![JobId(0)], ..Round::default() };
        assert_eq!(scheduler.next_round(), Some(Round { encode: vec![(JobId(0), job(64, 3))], ..step.clone() }));
        assert_eq!(scheduler.next_round(), Some(step.clone()));
        assert_eq!(scheduler.next_round(), Some(Round { decode: vec![JobId(0)], ..step }));
        assert_eq!(scheduler.next_round(), None);
    }

    #[test]
    fn a_waiting_job_takes_the_room_that_a_finished_one_leaves() {
        let jobs = [1, 2, 2, 2, 2].map(|steps| job(512, steps));
        assert_eq!(passes(scheduler(jobs)), [vec![0, 1, 2, 3], vec![1, 2, 3, 4], vec![4]]);
    }

    #[test]
    fn a_job_over_the_budget_runs_alone_and_is_not_overtaken() {
        let jobs = [job(64, 1), job(2048, 2), job(64, 1)];
        assert_eq!(passes(scheduler(jobs)), [[0], [1], [1], [2]]);
    }

    #[test]
    fn guidance_counts_twice() {
        let guidance = Guidance { scale: 4.0, negative_prompt: String::new(), truncation: 1.0, normalization: None };
        let guided = Job { guidance: Some(guidance), ..job(512, 1) };
        assert_eq!(passes(scheduler(vec![guided; 3])), [vec![0, 1], vec![2]]);
    }

    #[test]
    fn tiny_jobs_are_limited_by_their_number() {
        let passes = passes(scheduler(vec![job(16, 1); 40]));
        assert_eq!(passes.iter().map(Vec::len).collect::<Vec<_>>(), [32, 8]);
    }

    #[test]
    fn only_a_started_job_needs_dropping() {
        let mut scheduler = scheduler([job(1024, 5), job(1024, 5)]);
        scheduler.next_round();
        assert_eq!(scheduler.waiting(), 1);
        scheduler.remove(JobId(0));
        scheduler.remove(JobId(1));
        assert_eq!(scheduler.next_round(), Some(Round { drop: vec![JobId(0)], ..Round::default() }));
        assert_eq!(scheduler.next_round(), None);
    }
}
