//! Predicts how much of a job's passes its step cache leaves, from the jobs that have finished.
//!
//! Which steps a cache skips depends on the picture, but how many depends mostly on its settings and on the number of steps.

use std::collections::VecDeque;

use omni_core::{CacheRule, Job, ModelShape};

/// The most outcomes that are kept.
const OUTCOMES: usize = 32;

/// The latest outcome for each rule and number of steps, newest first.
#[derive(Default)]
pub struct Skipping(VecDeque<Outcome>);

struct Outcome {
    rule: CacheRule,
    steps: u32,
    skipped_share: f64,
}

impl Skipping {
    /// Notes that `job` ran every block at so many of its steps.
    pub fn observe(&mut self, job: &Job, computed_steps: u32) {
        let Some(rule) = job.options.cache_rule() else { return };
        let skipped_share = 1.0 - f64::from(computed_steps) / f64::from(job.steps);
        self.0.retain(|other| (other.rule, other.steps) != (rule, job.steps));
        self.0.truncate(OUTCOMES - 1);
        self.0.push_front(Outcome { rule, steps: job.steps, skipped_share });
    }

    /// The time of the job's average pass, as a share of a whole one. A rule that no job has finished with is taken to skip
    /// all that it may, so that no feasible deadline is refused.
    pub fn share_of_pass(&self, job: &Job, model: &ModelShape) -> f64 {
        let Some(rule) = job.options.cache_rule() else { return 1.0 };
        let most = rule.most_skipped(job.steps as usize) as f64 / f64::from(job.steps);
        let nearest = self.0.iter().filter(|own| own.rule == rule).min_by_key(|own| own.steps.abs_diff(job.steps));
        let (first, last) = rule.blocks_always_run();
        let skipped_blocks = model.main_blocks.saturating_sub(first + last) as f64 / model.blocks as f64;
        1.0 - nearest.map_or(most, |own| own.skipped_share.min(most)) * skipped_blocks
    }
}

#[cfg(test)]
mod tests {
    use omni_core::request::CacheBackend;

    use super::*;
    use crate::simulation::{cached, job};

    #[test]
    fn a_job_skips_as_the_most_similar_one_did_within_its_rules_limits() {
        // A skipped step of `cache_dit` leaves half of these blocks.
        let model = ModelShape { blocks: 4, main_blocks: 3, ..ModelShape::default() };
        let with_steps = |steps| cached(job(16, steps), CacheBackend::CacheDit);
        let mut skipping = Skipping::default();
        assert_eq!(skipping.share_of_pass(&with_steps(8), &model), 1.0 - 3.0 / 8.0 / 2.0);

        skipping.observe(&cached(job(16, 64), CacheBackend::TeaCache), 64);
        for (steps, computed) in [(64, 48), (64, 32), (16, 14)] {
            skipping.observe(&with_steps(steps), computed);
        }
        let shares = [50, 20, 4].map(|steps| skipping.share_of_pass(&with_steps(steps), &model));
        assert_eq!(shares, [0.75, 0.9375, 1.0]);
        assert_eq!(skipping.share_of_pass(&job(16, 64), &model), 1.0);
    }
}
