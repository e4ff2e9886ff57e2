//! The rules by which a sequence may skip blocks of the denoiser at some steps.

/// A step cache, with every setting decided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheRule {
    /// `cache_dit`: skips the middle blocks while the first ones add much what they added at the last computed step.
    CacheDit(CacheDit),
    /// `tea_cache`: skips all main blocks until their input has drifted far enough.
    TeaCache(TeaCache),
}

/// The settings of DBCache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheDit {
    /// The first main blocks, which always run. There is at least one.
    pub first_blocks: usize,
    /// The last blocks, which always run.
    pub last_blocks: usize,
    /// The first steps, which are always computed.
    pub warmup_steps: usize,
    /// The most steps that are skipped in all.
    pub max_skipped: usize,
    /// The most steps that are skipped in a row.
    pub max_in_a_row: usize,
    /// A step is skipped if the relative change is below this. At 1 or more, it is skipped whatever the change.
    pub threshold: f64,
    /// The order of TaylorSeer's extrapolation. At 0, what the blocks last added is used as it is.
    pub order: usize,
}

/// The settings of TeaCache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TeaCache {
    /// Steps are skipped while the drift since the last computed one is below this.
    pub threshold: f64,
    /// The polynomial from a step's relative change to its drift, from the fourth power down. `None` for the model's own.
    pub coefficients: Option<[f64; 5]>,
}

impl CacheRule {
    /// How many of the first and of the last main blocks run at every step.
    pub fn blocks_always_run(&self) -> (usize, usize) {
        match self {
            Self::CacheDit(rule) => (rule.first_blocks, rule.last_blocks),
            Self::TeaCache(_) => (0, 0),
        }
    }

    /// The most of so many `steps` that it can skip. The first is always computed.
    pub fn most_skipped(&self, steps: usize) -> usize {
        match self {
            Self::CacheDit(CacheDit { threshold: 0.0, .. }) | Self::TeaCache(TeaCache { threshold: 0.0, .. }) => 0,
            Self::CacheDit(rule) => {
                let after_warmup = steps.saturating_sub(rule.warmup_steps.max(1));
                (after_warmup - after_warmup / rule.max_in_a_row.saturating_add(1)).min(rule.max_skipped)
            }
            Self::TeaCache(_) => steps.saturating_sub(1),
        }
    }

    /// The order of the series that predicts what the skipped blocks would add.
    pub fn order(&self) -> usize {
        match self {
            Self::CacheDit(rule) => rule.order,
            Self::TeaCache(_) => 0,
        }
    }

    /// The matrices as large as a sequence's tokens that are kept between steps: the one that the next step is compared
    /// with, and the terms of the series.
    pub fn kept_matrices(&self) -> u64 {
        2 + self.order() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_bounds_the_skipped_steps() {
        let of_fifty = |warmup_steps, max_in_a_row, max_skipped| {
            let (first_blocks, last_blocks, threshold, order) = (1, 0, 1.0, 0);
            let rule =
                CacheDit { first_blocks, last_blocks, warmup_steps, max_skipped, max_in_a_row, threshold, order };
            CacheRule::CacheDit(rule).most_skipped(50)
        };
        assert_eq!([of_fifty(4, 3, usize::MAX), of_fifty(4, 3, 32), of_fifty(0, usize::MAX, usize::MAX)], [35, 32, 49]);
        assert_eq!([of_fifty(60, 3, 9), of_fifty(4, 0, 9), of_fifty(4, 3, 0)], [0; 3]);
        let tea_cache = |threshold| CacheRule::TeaCache(TeaCache { threshold, coefficients: None }).most_skipped(50);
        assert_eq!([0.0, 0.2].map(tea_cache), [0, 49]);
    }
}
