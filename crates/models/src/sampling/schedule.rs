//! The noise level of each step, with the roundings that diffusers' schedulers give it.

use num_traits::{AsPrimitive, Float};
use omni_core::request::{Factor, Sampler, SamplingOptions, SigmaSpacing, Sigmas};
use special::Beta;

/// diffusers multiplies a noise level by this to get a timestep, and the pipeline divides by it again.
const TIMESTEPS: f32 = 1000.0;
/// A multistep sampler starts this far below pure noise, where the logarithm of the signal is not finite.
const LEAST_SIGNAL: f64 = 1e-6;
const KARRAS_RHO: f64 = 7.0;
/// Both parameters of the beta distribution that [`SigmaSpacing::Beta`] follows.
const BETA_SHAPE: f64 = 0.6;

/// A checkpoint's schedule and sampler, which a request may override.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub shift: f64,
    /// Replaces `shift`.
    pub(super) dynamic: Option<DynamicShift>,
    /// The noise level that the last step is stretched to start from.
    pub(super) terminal: Option<f64>,
    pub spacing: SigmaSpacing,
    pub sampler: Sampler,
    /// See [`with_samplers_levels`](Self::with_samplers_levels).
    pub(super) has_samplers_levels: bool,
}

/// The logarithm of a shift that depends on the job.
#[derive(Clone, Copy, Debug)]
pub(super) enum DynamicShift {
    /// A straight line in the image's tokens.
    Line { slope: f64, intercept: f64 },
    /// The pipeline's own function of the tokens and the steps.
    Own(fn(f64, f64) -> f64),
}

impl DynamicShift {
    pub fn at(self, tokens: usize, steps: usize) -> f64 {
        match self {
            Self::Line { slope, intercept } => tokens as f64 * slope + intercept,
            Self::Own(function) => function(tokens as f64, steps as f64),
        }
    }
}

/// The steps of one job.
pub(crate) struct Levels {
    /// Never [`Sampler::Default`].
    pub sampler: Sampler,
    /// The noise level before each step, and then zero.
    pub sigmas: Vec<f32>,
    /// The noise level that the denoiser is told at each step.
    pub told: Vec<f32>,
}

impl Schedule {
    /// For a pipeline that ignores the config's line: `log_shift(tokens, steps)` takes its place, if it is switched on.
    pub fn with_dynamic_shift(self, log_shift: fn(f64, f64) -> f64) -> Self {
        Self { dynamic: self.dynamic.and(Some(DynamicShift::Own(log_shift))), ..self }
    }

    /// For a pipeline that gives its levels only to Euler's scheduler, and lets a multistep one make its own.
    pub fn with_samplers_levels(self) -> Self {
        Self { has_samplers_levels: true, ..self }
    }

    /// The levels of so many `steps`, for an image of this many tokens. Before they are shifted, they are the request's
    /// `sigmas`, or else evenly spaced.
    pub fn levels(&self, steps: usize, tokens: usize, options: &SamplingOptions) -> Levels {
        let sampler = options.sampler_or(self.sampler);
        let unshifted =
            options.sigmas.clone().map_or_else(|| self.even_levels(steps, sampler), |Sigmas(levels)| levels);
        let mut own = Self { spacing: options.sigma_spacing.unwrap_or(self.spacing), ..*self };
        if let Some(Factor(shift)) = options.flow_shift {
            own = Self { shift, dynamic: None, terminal: None, ..own };
        }
        let (mut sigmas, told): (Vec<f32>, _) = if sampler == Sampler::Euler {
            own.spaced::<f32>(&unshifted, tokens).into_iter().map(|sigma| (sigma as f32, sigma as f32)).unzip()
        } else {
            // diffusers' multistep schedulers compute in f64, and give the denoiser whole timesteps.
            let both = |sigma: f64| {
                let sigma = sigma.min(1.0 - LEAST_SIGNAL);
                (sigma as f32, (sigma * f64::from(TIMESTEPS)).trunc() as f32 / TIMESTEPS)
            };
            own.spaced::<f64>(&unshifted, tokens).into_iter().map(both).unzip()
        };
        sigmas.push(0.0);
        Levels { sampler, sigmas, told }
    }

    /// The levels before the shift. diffusers' UniPC spaces its own evenly in the noise, and its DPM-Solver++ in the signal.
    fn even_levels(&self, steps: usize, sampler: Sampler) -> Vec<f64> {
        let falling = || linspace(1.0, f64::from(TIMESTEPS).recip(), steps + 1).into_iter();
        match sampler {
            Sampler::Unipc if self.has_samplers_levels => falling().take(steps).collect(),
            Sampler::Dpmpp2m if self.has_samplers_levels => {
                falling().rev().take(steps).map(|signal| 1.0 - signal).collect()
            }
            _ => linspace(1.0, (steps as f64).recip(), steps),
        }
    }

    /// `levels` after the shift and the stretch, which are computed in `F`, and then the spacing.
    fn spaced<F: Float + Into<f64> + 'static>(&self, levels: &[f64], tokens: usize) -> Vec<f64>
    where
        f64: AsPrimitive<F>,
    {
        let (one, levels) = (F::one(), levels.iter().map(|level| -> F { level.as_() }));
        let mut sigmas: Vec<F> = if let Some(dynamic) = self.dynamic {
            let shift = F::min(dynamic.at(tokens, levels.len()).exp().as_(), F::max_value());
            levels.map(|u| shift / (shift + (u.recip() - one))).collect()
        } else {
            let shift: F = self.shift.as_();
            levels.map(|u| shift * u / (one + (shift - one) * u)).collect()
        };
        // A schedule that never leaves pure noise, as that of one step, cannot be stretched. diffusers gives NaN.
        if let Some((&last, terminal)) = sigmas.last().filter(|&&last| last < one).zip(self.terminal) {
            let scale = (one - last) / (one - terminal.as_());
            sigmas.iter_mut().for_each(|sigma| *sigma = one - (one - *sigma) / scale);
        }
        respace(sigmas.into_iter().map(Into::into).collect(), self.spacing)
    }
}

/// As many levels as `sigmas`, with the same first and last, and the others where `spacing` puts them.
fn respace(sigmas: Vec<f64>, spacing: SigmaSpacing) -> Vec<f64> {
    let [first, .., last] = sigmas[..] else { return sigmas };
    let at: fn(f64, f64, f64) -> f64 = match spacing {
        SigmaSpacing::Shifted => return sigmas,
        SigmaSpacing::Karras => |first, last, way| {
            let [first, last] = [first, last].map(|sigma| sigma.powf(KARRAS_RHO.recip()));
            (first + way * (last - first)).powf(KARRAS_RHO)
        },
        SigmaSpacing::Exponential => |first, last, way| first.powf(1.0 - way) * last.powf(way),
        SigmaSpacing::Beta => |first, last, way| {
            last + (first - last) * (1.0 - way).inv_inc_beta(BETA_SHAPE, BETA_SHAPE, BETA_SHAPE.ln_beta(BETA_SHAPE))
        },
    };
    linspace(0.0, 1.0, sigmas.len()).into_iter().map(|way| at(first, last, way)).collect()
}

/// `count` evenly spaced numbers, to the last bit as numpy gives them.
fn linspace(first: f64, last: f64, count: usize) -> Vec<f64> {
    let step = (last - first) / (count as f64 - 1.0);
    (0..count).map(|index| if index + 1 == count { last } else { index as f64 * step + first }).collect()
}

/// `sigma` with the rounding that scaling it to a timestep and back gives it.
pub(crate) fn level(sigma: f32) -> f32 {
    sigma * TIMESTEPS / TIMESTEPS
}

/// `1 - sigma`: 0 in pure noise and 1 in the picture.
pub(crate) fn time(sigma: f32) -> f32 {
    (TIMESTEPS - sigma * TIMESTEPS) / TIMESTEPS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::scheduler_config::EulerConfig;

    fn turbo(extra: &str) -> Schedule {
        let keys = r#""_class_name": "FlowMatchEulerDiscreteScheduler", "num_train_timesteps": 1000, "shift": 3.0"#;
        serde_json::from_str::<EulerConfig>(&format!("{{{keys}{extra}}}")).unwrap().schedule()
    }

    #[test]
    fn turbo_has_its_published_schedule() {
        let plain = SamplingOptions::default();
        let rounded: Vec<f32> =
            turbo("").levels(8, 4096, &plain).sigmas.iter().map(|sigma| (sigma * 1e4).round()).collect();
        assert_eq!(rounded, [10000.0, 9545.0, 9000.0, 8333.0, 7500.0, 6429.0, 5000.0, 3000.0, 0.0]);
        assert_eq!(turbo("").levels(1, 4096, &plain).sigmas, [1.0, 0.0]);
    }

    #[test]
    fn every_spacing_falls_from_the_first_level_to_the_last() {
        let odd = [vec![1.0, 0.3, 0.3, 0.0], vec![0.0, 0.0], vec![1.0, 1.0, 1.0], linspace(1.0, 0.005, 200)];
        for spacing in [SigmaSpacing::Karras, SigmaSpacing::Exponential, SigmaSpacing::Beta] {
            for given in &odd {
                let spaced = respace(given.clone(), spacing);
                let ends = |levels: &[f64]| [levels[0] as f32, levels[levels.len() - 1] as f32];
                assert!(spaced.is_sorted_by(|a, b| a >= b) && ends(&spaced) == ends(given), "{spacing:?}: {spaced:?}");
            }
        }
    }

    #[test]
    fn qwen_image_has_its_published_schedule() {
        let plain = SamplingOptions::default();
        let keys =
            r#", "use_dynamic_shifting": true, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02"#;
        let sigmas = turbo(keys).levels(50, 4096, &plain).sigmas;
        let rounded = [0, 1, 2, 48, 49, 50].map(|step| (sigmas[step] * 1e5).round());
        assert_eq!(rounded, [100_000.0, 98970.0, 97919.0, 5848.0, 2000.0, 0.0]);
        assert_eq!(turbo(keys).levels(1, 4096, &plain).sigmas, [1.0, 0.0]);
        assert!(turbo(keys).levels(2, 1 << 24, &plain).sigmas.iter().all(|sigma| sigma.is_finite()));
    }
}
