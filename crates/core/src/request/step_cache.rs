//! The fields `cache_backend` and `cache_config`, with vLLM-Omni's keys and defaults.

use serde::Serialize;
use serde_json::Value;
use utoipa::PartialSchema;
use utoipa::openapi::schema::SchemaType;
use utoipa::openapi::{ArrayBuilder, RefOr, Schema, Type};

use super::SamplingOptions;
use super::values::{FieldValue, Integer, Number, Switch, of_type, wrong_kind};
use crate::{CacheDit, CacheRule, TeaCache};

/// Which step cache is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheBackend {
    /// Every step is computed.
    None,
    /// See [`CacheRule::CacheDit`].
    CacheDit,
    /// See [`CacheRule::TeaCache`].
    TeaCache,
}

impl FieldValue for CacheBackend {
    fn read(value: &Value) -> Result<Self, String> {
        match word(value).as_str() {
            "cache_dit" => Ok(Self::CacheDit),
            "tea_cache" => Ok(Self::TeaCache),
            _ if means_off(value) => Ok(Self::None),
            _ => Err("must be `cache_dit`, `tea_cache` or `none`".into()),
        }
    }

    fn rule() -> impl Into<RefOr<Schema>> {
        of_type(Type::String).enum_values(Some(["cache_dit", "tea_cache", "none"]))
    }
}

/// A count of steps, where -1 is no limit.
type Limit = Integer<-1, { i32::MAX as i128 }>;

/// Defines [`CacheConfig`] from each key's spelling, field, type and the backend that reads it.
macro_rules! cache_config {
    ($($key:literal => $field:ident: $type:ty, $backend:ident;)+) => {
        /// The keys of `cache_config` that were given. A string may hold the JSON, as a flag or a form sends it.
        #[derive(Clone, Debug, Default, PartialEq, Serialize)]
        pub struct CacheConfig {
            $(#[serde(rename = $key, skip_serializing_if = "Option::is_none")] $field: Option<$type>,)+
        }

        impl CacheConfig {
            /// The keys that were given, and that `backend` does not read.
            pub fn unread_by(&self, backend: CacheBackend) -> Vec<&'static str> {
                let keys = [$(($key, self.$field.is_some() && backend != CacheBackend::$backend)),+];
                keys.into_iter().filter_map(|(key, is_unread)| is_unread.then_some(key)).collect()
            }

            fn set(&mut self, key: &str, value: &Value) -> Result<(), String> {
                let named = |problem| format!("has a `{key}` that {problem}");
                match key {
                    $($key => self.$field = Some(FieldValue::read(value).map_err(named)?),)+
                    // vLLM-Omni's default. It says how to read a mask of steps, and there is none.
                    "scm_steps_policy" if value == "dynamic" => {}
                    "scm_steps_policy" => return Err(named("must be `dynamic`, as masks of steps are not supported".into())),
                    _ => {
                        let keys = [$($key),+].join("`, `");
                        return Err(format!("has the key `{key:.40}`, which is not supported; the keys are `{keys}`"));
                    }
                }
                Ok(())
            }

            fn object_rule() -> impl Into<RefOr<Schema>> {
                of_type(SchemaType::from_iter([Type::Object, Type::String]))$(.property($key, <$type>::schema()))+
            }
        }
    };
}

cache_config! {
    "Fn_compute_blocks" => first_blocks: Integer<1, 1000>, CacheDit;
    "Bn_compute_blocks" => last_blocks: Integer<0, 1000>, CacheDit;
    "max_warmup_steps" => warmup_steps: Integer<0, { i32::MAX as i128 }>, CacheDit;
    "max_cached_steps" => max_skipped: Limit, CacheDit;
    "max_continuous_cached_steps" => max_in_a_row: Limit, CacheDit;
    "residual_diff_threshold" => residual_threshold: Number<0, 1000>, CacheDit;
    "enable_taylorseer" => extrapolates: Switch, CacheDit;
    "taylorseer_order" => order: Integer<0, 4>, CacheDit;
    "rel_l1_thresh" => drift_threshold: Number<0, 1000>, TeaCache;
    "coefficients" => coefficients: Coefficients, TeaCache;
}

impl CacheConfig {
    /// Whether it gives an order to TaylorSeer without turning that on.
    pub fn has_idle_order(&self) -> bool {
        self.order.is_some() && self.extrapolates != Some(Switch(true))
    }
}

impl FieldValue for CacheConfig {
    fn read(value: &Value) -> Result<Self, String> {
        let mut config = Self::default();
        if means_off(value) {
            return Ok(config);
        }
        let parsed = value.as_str().map(serde_json::from_str::<Value>).transpose();
        let expected = r#"a JSON object such as {"max_warmup_steps": 8}"#;
        let parsed = parsed.map_err(|error| format!("must be {expected} ({error})"))?;
        let given = parsed.as_ref().unwrap_or(value);
        let object = given.as_object().ok_or_else(|| wrong_kind(expected, given))?;
        let is_unset = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        object.iter().filter(|(_, value)| !is_unset(value)).try_for_each(|(key, value)| config.set(key, value))?;
        Ok(config)
    }

    fn rule() -> impl Into<RefOr<Schema>> {
        Self::object_rule()
    }
}

/// See [`TeaCache::coefficients`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Coefficients([f64; 5]);

impl FieldValue for Coefficients {
    fn read(value: &Value) -> Result<Self, String> {
        let problem = |_| "must be a list of 5 numbers, from the fourth power down".into();
        serde_json::from_value(value.clone()).map(Self).map_err(problem)
    }

    fn rule() -> impl Into<RefOr<Schema>> {
        ArrayBuilder::new().items(of_type(Type::Number)).min_items(Some(5)).max_items(Some(5))
    }
}

/// A string in lower case, or the JSON of a number or a boolean.
fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_ascii_lowercase(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        _ => String::new(),
    }
}

fn means_off(value: &Value) -> bool {
    ["none", "false", "0"].contains(&word(value).as_str())
}

impl SamplingOptions {
    /// The [matrices](CacheRule::kept_matrices) that each sequence's step cache keeps, or 0 without one.
    pub fn cache_matrices(&self) -> u64 {
        self.cache_rule().map_or(0, |rule| rule.kept_matrices())
    }

    /// The step cache that is on, with the default of each key that was omitted.
    pub fn cache_rule(&self) -> Option<CacheRule> {
        let config = self.cache_config.clone().unwrap_or_default();
        let limit = |given: Option<Limit>, default| {
            usize::try_from(given.map_or(default, |steps| steps.0)).unwrap_or(usize::MAX)
        };
        match self.cache_backend? {
            CacheBackend::None => None,
            CacheBackend::CacheDit => Some(CacheRule::CacheDit(CacheDit {
                first_blocks: config.first_blocks.map_or(1, |blocks| blocks.0 as usize),
                last_blocks: config.last_blocks.map_or(0, |blocks| blocks.0 as usize),
                warmup_steps: config.warmup_steps.map_or(4, |steps| steps.0 as usize),
                max_skipped: limit(config.max_skipped, -1),
                max_in_a_row: limit(config.max_in_a_row, 3),
                threshold: config.residual_threshold.map_or(0.24, |threshold| threshold.0),
                order: match config.extrapolates {
                    Some(Switch(true)) => config.order.map_or(1, |order| order.0 as usize),
                    _ => 0,
                },
            })),
            CacheBackend::TeaCache => Some(CacheRule::TeaCache(TeaCache {
                threshold: config.drift_threshold.map_or(0.2, |threshold| threshold.0),
                coefficients: config.coefficients.map(|given| given.0),
            })),
        }
    }
}
