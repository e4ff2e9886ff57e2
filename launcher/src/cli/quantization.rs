//! The flags that choose the DiT's precision.

use anyhow::{Result, ensure};
use clap::{ArgAction, Args, ValueEnum};
use omni_core::Quantization;

#[derive(Clone, Debug, Args)]
pub struct Quantizing {
    /// `fp8` runs the DiT's large layers in FP8, on Ada, Hopper and later GPUs
    #[arg(short, long, value_name = "METHOD", value_enum, default_value_t, ignore_case = true)]
    quantization: Method,
    /// Keep these layers in bf16, such as `layers.0` or `*.feed_forward.w2`
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', action = ArgAction::Set)]
    quantization_exempt: Vec<String>,
    /// Run the DiT's attention in 8 bits, on a Hopper GPU
    #[arg(long)]
    pub quantize_attention: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
enum Method {
    #[default]
    None,
    Fp8,
}

impl Quantizing {
    pub fn resolve(&self) -> Result<Quantization> {
        if self.quantization == Method::Fp8 {
            return Ok(Quantization::Fp8 { exempt: self.quantization_exempt.clone() });
        }
        ensure!(self.quantization_exempt.is_empty(), "--quantization-exempt does nothing without --quantization fp8");
        Ok(Quantization::None)
    }
}
