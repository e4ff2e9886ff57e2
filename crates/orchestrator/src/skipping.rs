//! Predicts how much of a job's passes its step cache leaves, from the jobs that have finished.
//!
//! Which steps a cache skips depends on the picture, but how many depends mostly on its settings and on the number of steps.

use std::collections::VecDeque;

use omni_core::{CacheRule, Job, ModelShape};

/// The most outcomes that are kept.
const OUTCOMES: usize = 32;

/// For a rule and a number of steps, how many of those the latest job skipped. The newest come first.
#[derive(Default)]
pub struct Skipping(VecDeque<((CacheRule, u32), u32)>);

impl Skipping {
    /// Notes that `job` ran every block at so many of its steps.
    pub fn observe(&mut self, job: &Job, computed_steps: u32) {
        let Some(kind) = job.options.cache_rule().map(|rule| (rule, job.steps)) else { return };
        self.0.retain(|(other, _)| *other != kind);
        self.0.truncate(OUTCOMES - 1);
        self.0.push_front((kind, job.steps.saturating_sub(computed_steps)));
    }

    /// The time of the job's average pass, as a share of a whole one. Until a job like it has finished, it is taken to skip
    /// all that it may, so that no feasible deadline is refused.
    pub fn share_of_pass(&self, job: &Job, model: &ModelShape) -> f64 {
        let Some(rule) = job.options.cache_rule() else { return 1.0 };
        let latest = self.0.iter().find(|(kind, _)| *kind == (rule, job.steps));
        let skipped_steps = latest.map_or(rule.most_skipped(job.steps as usize) as f64, |&(_, steps)| steps.into());
        let (first, last) = rule.blocks_always_run();
        let skipped_blocks = model.main_blocks.saturating_sub(first + last) as f64;
        1.0 - skipped_steps / f64::from(job.steps) * skipped_blocks / model.blocks as f64
    }
}

#[cfg(test)]
mod tests {
    use omni_core::request::CacheBackend;

    use super::*;
    use crate::simulation::{cached, job};

    #[test]
    fn a_job_skips_as_the_last_with_its_rule_and_steps_did() {
        // A skipped step of `cache_dit` leaves half of these blocks.
        let model = ModelShape { blocks: 4, main_blocks: 3, ..ModelShape::default() };
        let with_steps = |steps| cached(job(16, steps), CacheBackend::CacheDit);
        let mut skipping = Skipping::default();
        for (steps, computed) in [(64, 48), (64, 32), (2, 2)] {
            skipping.observe(&with_steps(steps), computed);
        }
        skipping.observe(&cached(job(16, 64), CacheBackend::TeaCache), 64);
        let shares = [with_steps(64), with_steps(8), job(16, 64)].map(|job| skipping.share_of_pass(&job, &model));
        assert_eq!(shares, [0.75, 1.0 - 3.0 / 8.0 / 2.0, 1.0]);
    }
}
