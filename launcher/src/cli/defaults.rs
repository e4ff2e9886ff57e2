//! The flags that give a request the fields that it omits.

use clap::Args;
use omni_core::Job;
use omni_core::request::{CacheBackend, CacheConfig, FlowShift};
use omni_gateway::RequestFields;
use serde_json::json;

#[derive(Debug, Args)]
pub struct RequestDefaults {
    /// Defaults for any of a request's fields, such as '{"num_inference_steps": 4, "true_cfg_scale": 1}'
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true)]
    #[arg(value_parser = RequestFields::from_defaults)]
    pub default_sampling_params: RequestFields,
}

// These are apart from `RequestDefaults`, since `generate` has flags of the same names for its own request.
#[derive(Debug, Args)]
pub struct ServerDefaults {
    #[command(flatten)]
    general: RequestDefaults,
    /// The default for a request's `flow_shift`, over that of --default-sampling-params
    #[arg(long, value_name = "K")]
    flow_shift: Option<FlowShift>,
    /// The step cache of a request that names none: cache_dit, tea_cache or none. A cache changes the picture
    #[arg(long, value_name = "NAME")]
    cache_backend: Option<CacheBackend>,
    /// The default for a request's `cache_config`, such as '{"residual_diff_threshold": 0.12}'
    #[arg(long, value_name = "JSON")]
    cache_config: Option<CacheConfig>,
}

impl ServerDefaults {
    pub fn fields(&self) -> RequestFields {
        let mut fields = self.general.default_sampling_params.clone();
        if let Some(shift) = self.flow_shift {
            fields.set("flow_shift", shift.0);
        }
        if let Some(backend) = self.cache_backend {
            fields.set("cache_backend", json!(backend));
        }
        if let Some(config) = &self.cache_config {
            fields.set("cache_config", json!(config));
        }
        fields
    }

    /// Warns of a flag that does nothing for `job`, which has these defaults.
    pub fn warn_if_unused(&self, job: &Job) {
        if self.cache_config.is_some() && job.options.cache_rule().is_none() {
            tracing::warn!("--cache-config has no effect unless a request sets `cache_backend`; add --cache-backend");
        }
    }

    /// The flag that a default for `field` comes from.
    pub fn flag_of(&self, field: &str) -> &'static str {
        match field {
            "cache_backend" if self.cache_backend.is_some() => "--cache-backend",
            "cache_config" if self.cache_config.is_some() => "--cache-config",
            _ => "--default-sampling-params",
        }
    }
}
