//! PEFT's settings, which say how strongly a LoRA applies where the file has no `alpha` tensors.

use std::fmt;

use regex::RegexSet;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::keys::quoted;
use super::{BadAdapter, Outcome};

/// PEFT's `lora_alpha` when `adapter_config.json` has none.
const DEFAULT_ALPHA: f64 = 8.0;
/// The values of `init_lora_weights` with which PEFT changes the base model's weights too.
const REWRITING: [&str; 4] = ["pissa", "olora", "corda", "loftq"];

/// The keys of `adapter_config.json` that matter here. diffusers puts the component's name before each.
#[derive(Deserialize)]
struct Settings {
    #[serde(alias = "transformer.peft_type")]
    peft_type: Option<String>,
    #[serde(alias = "transformer.lora_alpha")]
    lora_alpha: Option<f64>,
    #[serde(alias = "transformer.alpha_pattern")]
    alpha_pattern: Option<Patterns>,
    #[serde(alias = "transformer.use_rslora")]
    use_rslora: Option<bool>,
    #[serde(alias = "transformer.init_lora_weights")]
    init_lora_weights: Option<Value>,
}

/// Regular expressions for modules, each with its alpha, in the file's order.
#[derive(Default)]
struct Patterns(Vec<(String, f64)>);

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Patterns {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an alpha for each pattern")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Default)]
pub(super) struct Alphas {
    /// `None` without settings: alpha is then the rank.
    usual: Option<f64>,
    patterns: RegexSet,
    /// The alpha of each pattern.
    special: Vec<f64>,
    /// rsLoRA divides alpha by the root of the rank.
    stabilized: bool,
}

impl Alphas {
    /// From a PEFT folder's `config`, or else from the `metadata` in the file's header.
    pub fn new(config: Option<&[u8]>, metadata: Option<&str>) -> Outcome<Self> {
        let (source, json) = match (config, metadata) {
            (Some(config), _) => ("adapter_config.json", config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(config)),
            (None, Some(metadata)) => ("the header's `lora_adapter_metadata`", metadata.as_bytes()),
            (None, None) => return Ok(Self::default()),
        };
        let invalid = |error: &dyn fmt::Display| {
            BadAdapter(format!("{source} is invalid ({}); correct it", error.to_string().escape_debug()))
        };
        let settings: Settings = serde_json::from_slice(json).map_err(|error| invalid(&error))?;
        if let Some(kind) = settings.peft_type.filter(|kind| !kind.eq_ignore_ascii_case("lora")) {
            let kind = quoted(&kind.replace("LOHA", "LoHa"));
            return Err(BadAdapter(format!("{source} has the `peft_type` {kind}; of PEFT's kinds, use a plain LoRA")));
        }
        let start = settings.init_lora_weights.as_ref().and_then(Value::as_str).unwrap_or_default();
        if let Some(method) = REWRITING.iter().find(|method| start.starts_with(*method)) {
            let remedy = "convert it to a plain LoRA with PEFT's `path_initial_model_for_weight_conversion`";
            return Err(BadAdapter(format!("it was trained with `{method}`, on altered base weights; {remedy}")));
        }
        // A pattern matches whole trailing parts of a module's name.
        let (patterns, special): (Vec<_>, _) = settings.alpha_pattern.unwrap_or_default().0.into_iter().unzip();
        let patterns = RegexSet::new(patterns.iter().map(|pattern| format!(r"(?:^|\.)(?:{pattern})$")));
        Ok(Self {
            usual: settings.lora_alpha.or(config.map(|_| DEFAULT_ALPHA)),
            patterns: patterns.map_err(|error| invalid(&error))?,
            special,
            stabilized: settings.use_rslora.unwrap_or(false),
        })
    }

    /// Whether any settings gave an alpha.
    pub fn are_stated(&self) -> bool {
        self.usual.is_some()
    }

    /// What the product of a LoRA's two matrices is multiplied by. `stored` is the module's own `alpha` tensor.
    pub fn factor(&self, layer: &str, rank: usize, stored: Option<f64>) -> f64 {
        let special = || self.patterns.matches(layer).iter().next().map(|index| self.special[index]);
        let divisor = if self.stabilized { (rank as f64).sqrt() } else { rank as f64 };
        stored.or_else(special).or(self.usual).map_or(1.0, |alpha| alpha / divisor)
    }
}
