//! What a DiT computes from the timestep alone.
//!
//! A job's noise levels are known from its start, so the layers that read nothing else take many steps as the rows of
//! one matrix. Their weights, a third of some models, are then read once rather than at every pass. The results serve
//! both branches of guidance, and every job with the same schedule.

use std::cell::RefCell;

use lru::LruCache;
use omni_backend::{Backend, Precision};

use crate::Result;

/// The timestep enters as this many cosines and sines.
pub(crate) const WAVES: usize = 256;
/// The steps that are computed together.
const AT_ONCE: usize = 50;
/// The most steps that are kept, however many jobs there are. One of Qwen-Image's takes 4.4 MB.
pub(crate) const KEPT: usize = 200;

/// `[sigmas, WAVES]`: the cosines and then the sines of `angle(sigma, rate)`, for rates that fall from 1 to 1/10000.
pub(crate) fn waves<B: Backend>(backend: &B, sigmas: &[f32], angle: impl Fn(f32, f32) -> f32) -> Result<B::Tensor> {
    const HALF: usize = WAVES / 2;
    let rates: [f32; HALF] = std::array::from_fn(|i| (-10_000f32.ln() * i as f32 / HALF as f32).exp());
    let angles = sigmas.iter().map(|&sigma| rates.map(|rate| angle(sigma, rate)));
    let waves: Vec<f32> = angles.flat_map(|angles| [angles.map(f32::cos), angles.map(f32::sin)]).flatten().collect();
    Ok(backend.upload(&waves, WAVES, Precision::Model)?)
}

/// The most recently used runs of steps, by the bits of their noise levels.
///
/// A schedule is always cut into the same runs, so a job's values do not depend on what ran before it.
pub(crate) struct Timesteps<T>(RefCell<LruCache<Vec<u32>, Vec<T>>>);

impl<T: Clone> Timesteps<T> {
    pub fn new() -> Self {
        Self(RefCell::new(LruCache::unbounded()))
    }

    /// The value for one step of `schedule`. If it is not here, `compute` gives those of a run of noise levels.
    pub fn get(&self, schedule: &[f32], step: usize, compute: impl FnOnce(&[f32]) -> Result<Vec<T>>) -> Result<T> {
        let run = &schedule[step - step % AT_ONCE..];
        let run = &run[..run.len().min(AT_ONCE)];
        let (key, mut runs) = (run.iter().map(|sigma| sigma.to_bits()).collect::<Vec<_>>(), self.0.borrow_mut());
        while !runs.contains(&key) && runs.iter().map(|(key, _)| key.len()).sum::<usize>() + run.len() > KEPT {
            runs.pop_lru();
        }
        Ok(runs.try_get_or_insert(key, || compute(run))?[step % AT_ONCE].clone())
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn a_long_schedule_is_computed_in_runs_and_held_within_bounds() {
        let (timesteps, held, mut runs) = (Timesteps::new(), Rc::new(()), Vec::new());
        let schedule: Vec<f32> = (0..260u16).map(f32::from).collect();
        for step in (0..schedule.len()).flat_map(|step| [step, step]) {
            let compute = |sigmas: &[f32]| {
                runs.push(sigmas.len());
                Ok(sigmas.iter().map(|&sigma| (sigma, held.clone())).collect())
            };
            assert_eq!(timesteps.get(&schedule, step, compute).unwrap().0, schedule[step]);
            assert!(Rc::strong_count(&held) - 1 <= KEPT);
        }
        assert_eq!(runs, [50, 50, 50, 50, 50, 10]);
    }
}
