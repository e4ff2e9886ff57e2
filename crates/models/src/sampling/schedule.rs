//! The noise levels of diffusers' `FlowMatchEulerDiscreteScheduler`, with its f32 roundings.

use serde::Deserialize;

use crate::checkpoint::{Config, require};

/// The timesteps that noise levels are scaled to, and back from, on their way to the model.
const TIMESTEPS: f32 = 1000.0;

/// `scheduler/scheduler_config.json`.
#[derive(Debug, Deserialize)]
pub(crate) struct Schedule {
    #[serde(rename = "_class_name")]
    class: String,
    num_train_timesteps: f32,
    pub shift: f32,
    shift_terminal: Option<f32>,
    #[serde(flatten)]
    variants: Variants,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Variants {
    use_dynamic_shifting: bool,
    invert_sigmas: bool,
    stochastic_sampling: bool,
    use_karras_sigmas: bool,
    use_exponential_sigmas: bool,
    use_beta_sigmas: bool,
}

impl Config for Schedule {
    fn check(&self) -> Result<(), String> {
        require(self.class == "FlowMatchEulerDiscreteScheduler", "the class must be FlowMatchEulerDiscreteScheduler")?;
        require(self.num_train_timesteps == TIMESTEPS, "`num_train_timesteps` must be 1000")?;
        require(self.shift > 0.0, "`shift` must be positive")?;
        require(self.shift_terminal.unwrap_or(0.0) == 0.0, "`shift_terminal` must be null")?;
        require(
            self.variants == Variants::default(),
            "`use_dynamic_shifting`, `invert_sigmas`, `stochastic_sampling` and `use_*_sigmas` must be false",
        )
    }
}

impl Schedule {
    /// The noise level before each of `steps` steps, and then zero.
    pub fn sigmas(&self, steps: usize) -> Vec<f32> {
        let even = (0..=steps).map(|step| (1.0 - step as f64 / steps as f64) as f32);
        even.map(|u| self.shift * u / (1.0 + (self.shift - 1.0) * u)).collect()
    }
}

/// `1 - sigma`: 0 in pure noise and 1 in the picture.
pub(crate) fn time(sigma: f32) -> f32 {
    (TIMESTEPS - sigma * TIMESTEPS) / TIMESTEPS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turbo(extra: &str) -> Schedule {
        let keys = r#""_class_name": "FlowMatchEulerDiscreteScheduler", "num_train_timesteps": 1000, "shift": 3.0"#;
        serde_json::from_str(&format!("{{{keys}{extra}}}")).unwrap()
    }

    #[test]
    fn turbo_has_its_published_schedule() {
        let rounded: Vec<f32> = turbo("").sigmas(8).iter().map(|sigma| (sigma * 1e4).round()).collect();
        assert_eq!(rounded, [10000.0, 9545.0, 9000.0, 8333.0, 7500.0, 6429.0, 5000.0, 3000.0, 0.0]);
        assert_eq!(turbo("").sigmas(1), [1.0, 0.0]);
    }

    #[test]
    fn other_schedules_are_refused() {
        assert_eq!(turbo(r#", "use_karras_sigmas": false"#).check(), Ok(()));
        assert!(turbo(r#", "use_karras_sigmas": true"#).check().is_err());
    }
}
