//! `scheduler/scheduler_config.json`, of diffusers' `FlowMatchEulerDiscreteScheduler` or `UniPCMultistepScheduler`.

use omni_core::request::{Sampler, SigmaSpacing};
use serde::Deserialize;

use super::Schedule;
use super::schedule::DynamicShift;
use crate::Result;
use crate::checkpoint::{Config, Folder, ModelIndex, Verdict, require};

const EULER: &str = "FlowMatchEulerDiscreteScheduler";
const UNIPC: &str = "UniPCMultistepScheduler";

impl Schedule {
    pub fn read(folder: &Folder, index: &mut ModelIndex) -> Result<Self> {
        let path = folder.path.join("scheduler/scheduler_config.json");
        match index.class("scheduler", &[EULER, UNIPC])? {
            Some(UNIPC) => {
                Ok(Self { sampler: Sampler::Unipc, ..folder.read::<UnipcConfig>(&path)?.euler().schedule() })
            }
            _ => Ok(folder.read::<EulerConfig>(&path)?.schedule()),
        }
    }
}

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct EulerConfig {
    shift: f64,
    use_dynamic_shifting: bool,
    base_image_seq_len: f64,
    base_shift: Option<f64>,
    max_image_seq_len: f64,
    max_shift: Option<f64>,
    time_shift_type: String,
    shift_terminal: Option<f64>,
    use_karras_sigmas: Option<bool>,
    use_exponential_sigmas: Option<bool>,
    use_beta_sigmas: Option<bool>,
}

/// What diffusers assumes for a key that is absent.
impl Default for EulerConfig {
    fn default() -> Self {
        Self {
            shift: 1.0,
            use_dynamic_shifting: false,
            base_image_seq_len: 256.0,
            base_shift: Some(0.5),
            max_image_seq_len: 4096.0,
            max_shift: Some(1.15),
            time_shift_type: "exponential".into(),
            shift_terminal: None,
            use_karras_sigmas: None,
            use_exponential_sigmas: None,
            use_beta_sigmas: None,
        }
    }
}

impl EulerConfig {
    pub(super) fn schedule(&self) -> Schedule {
        let [base, max] = [self.base_shift, self.max_shift].map(|shift| shift.unwrap_or(f64::NAN));
        let slope = (max - base) / (self.max_image_seq_len - self.base_image_seq_len);
        let dynamic = DynamicShift::Line { slope, intercept: base - slope * self.base_image_seq_len };
        Schedule {
            shift: self.shift,
            dynamic: self.use_dynamic_shifting.then_some(dynamic),
            terminal: self.shift_terminal.filter(|&terminal| terminal > 0.0),
            spacing: self.spacings().next().unwrap_or(SigmaSpacing::Shifted),
            sampler: Sampler::Euler,
            has_samplers_levels: false,
        }
    }

    fn spacings(&self) -> impl Iterator<Item = SigmaSpacing> {
        let switches = [
            (self.use_karras_sigmas, SigmaSpacing::Karras),
            (self.use_exponential_sigmas, SigmaSpacing::Exponential),
            (self.use_beta_sigmas, SigmaSpacing::Beta),
        ];
        switches.into_iter().filter_map(|(is_on, spacing)| is_on?.then_some(spacing))
    }
}

impl Config for EulerConfig {
    const FIXED: &[(&str, &str)] = &[
        ("_class_name", r#""FlowMatchEulerDiscreteScheduler""#),
        ("num_train_timesteps", "1000"),
        ("invert_sigmas", "false"),
        ("stochastic_sampling", "false"),
    ];

    fn check(&self) -> Verdict {
        require(self.shift > 0.0, "`shift` must be positive")?;
        let terminal = self.shift_terminal.unwrap_or(0.0);
        require((0.0..1.0).contains(&terminal), "`shift_terminal` must be from 0 to below 1")?;
        require(self.spacings().count() <= 1, "at most one `use_*_sigmas` must be true")?;
        if let Some(dynamic) = self.schedule().dynamic {
            require(self.time_shift_type == "exponential", "`time_shift_type` must be exponential")?;
            require(
                dynamic.at(0, 1).is_finite(),
                "`base_shift` and `max_shift` must be given, for different `*_image_seq_len`",
            )?;
        }
        Ok(())
    }
}

/// The pipeline reads the `base_*` and `max_*` keys, which a config keeps if it was made from the model's own.
#[derive(Default, Deserialize)]
#[serde(default)]
struct UnipcConfig {
    use_flow_sigmas: bool,
    prediction_type: String,
    flow_shift: Option<f64>,
    use_dynamic_shifting: bool,
    base_image_seq_len: Option<f64>,
    base_shift: Option<f64>,
    max_image_seq_len: Option<f64>,
    max_shift: Option<f64>,
    shift_terminal: Option<f64>,
}

impl UnipcConfig {
    /// The config that gives Euler steps the same schedule.
    fn euler(&self) -> EulerConfig {
        let absent = EulerConfig::default();
        EulerConfig {
            shift: self.flow_shift.unwrap_or(absent.shift),
            use_dynamic_shifting: self.use_dynamic_shifting,
            base_image_seq_len: self.base_image_seq_len.unwrap_or(absent.base_image_seq_len),
            base_shift: self.base_shift.or(absent.base_shift),
            max_image_seq_len: self.max_image_seq_len.unwrap_or(absent.max_image_seq_len),
            max_shift: self.max_shift.or(absent.max_shift),
            shift_terminal: self.shift_terminal,
            ..absent
        }
    }
}

impl Config for UnipcConfig {
    /// These are for schedules other than flow matching's, or are left over from the Euler scheduler.
    const INERT: &str = "beta_start beta_end beta_schedule trained_betas rescale_betas_zero_snr timestep_spacing \
        steps_offset dynamic_thresholding_ratio sample_max_value sigma_min sigma_max shift invert_sigmas stochastic_sampling";
    const FIXED: &[(&str, &str)] = &[
        ("_class_name", r#""UniPCMultistepScheduler""#),
        ("num_train_timesteps", "1000"),
        ("solver_order", "2"),
        ("solver_type", r#""bh2""#),
        ("solver_p", "null"),
        ("predict_x0", "true"),
        ("lower_order_final", "true"),
        ("disable_corrector", "[]"),
        ("thresholding", "false"),
        ("final_sigmas_type", r#""zero""#),
        ("time_shift_type", r#""exponential""#),
        ("use_karras_sigmas", "false"),
        ("use_exponential_sigmas", "false"),
        ("use_beta_sigmas", "false"),
    ];

    fn check(&self) -> Verdict {
        require(self.use_flow_sigmas, "`use_flow_sigmas` must be true")?;
        require(self.prediction_type == "flow_prediction", "`prediction_type` must be flow_prediction")?;
        require(self.flow_shift.is_none_or(|shift| shift > 0.0), "`flow_shift` must be positive")?;
        self.euler().check()
    }
}
