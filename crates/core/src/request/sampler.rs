//! The fields `sampler` and `sigma_spacing`.

use serde::Serialize;
use serde_json::Value;
use utoipa::openapi::{RefOr, Schema, Type};

use super::SamplingOptions;
use super::values::{FieldValue, of_type};

/// How a step moves the latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Sampler {
    /// As the checkpoint says.
    Default,
    /// Along the last velocity.
    Euler,
    /// UniPC of order 2.
    Unipc,
    /// DPM-Solver++(2M).
    #[serde(rename = "dpmpp_2m")]
    Dpmpp2m,
}

impl SamplingOptions {
    /// The sampler that draws the picture, for a checkpoint that has this `own`.
    pub fn sampler_or(&self, own: Sampler) -> Sampler {
        self.sampler.filter(|&sampler| sampler != Sampler::Default).unwrap_or(own)
    }
}

impl FieldValue for Sampler {
    fn read(value: &Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_ascii_lowercase());
        match text.as_str() {
            "default" | "simple" | "false" | "{}" => Ok(Self::Default),
            "euler" | "flowmatcheulerdiscretescheduler" => Ok(Self::Euler),
            "unipc" | "uni_pc_bh2" | "unipcmultistepscheduler" => Ok(Self::Unipc),
            "dpmpp_2m" | "dpm++ 2m" => Ok(Self::Dpmpp2m),
            _ => Err("must be `euler`, `unipc` or `dpmpp_2m`".into()),
        }
    }

    fn rule() -> impl Into<RefOr<Schema>> {
        of_type(Type::String).enum_values(Some(["euler", "unipc", "dpmpp_2m", "default"]))
    }
}

/// Where the noise levels lie between the first and the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SigmaSpacing {
    /// Where the shift puts them.
    Shifted,
    /// Their seventh roots are evenly spaced.
    Karras,
    /// Their logarithms are evenly spaced.
    Exponential,
    /// At the quantiles of a beta distribution, and so closest at both ends.
    Beta,
}
