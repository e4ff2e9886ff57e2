//! The flags that offer adapters (LoRA).

use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use omni_core::request::LoraScale;

use super::args::positive;

/// No GPU has more memory than this, in GiB. The bound keeps sums of bytes from overflowing.
const MAX_CACHE_GIB: f64 = 4096.0;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Adapters")]
pub struct AdapterFlags {
    /// Apply these adapters to every request. Each is a .safetensors file, a PEFT folder, or owner/repo[/file] on the hub
    #[arg(long, value_name = "ADAPTER", num_args = 1.., value_delimiter = ',')]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub lora_path: Vec<String>,
    /// The strength of each of those, or one for all [default: 1]
    #[arg(long, value_name = "SCALE", num_args = 1.., value_delimiter = ',', allow_negative_numbers = true)]
    pub lora_scale: Vec<LoraScale>,
    /// Let requests name any adapter in this folder. New and replaced files need no restart
    #[arg(long, value_name = "FOLDER")]
    pub lora_dir: Option<PathBuf>,
    /// Let requests name these adapters
    #[arg(long, alias = "lora-paths", value_name = "NAME=ADAPTER", num_args = 1.., value_delimiter = ',')]
    #[arg(value_parser = named)]
    pub lora_modules: Vec<(String, String)>,
    /// The memory that each rank keeps for adapters, besides that of --lora-path [default: 2 if requests can name any]
    #[arg(long, value_name = "GiB", value_parser = cache_size)]
    pub lora_cache_size: Option<f64>,
}

fn named(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').map(|(name, adapter)| (name.trim(), adapter.trim()));
    match parts.filter(|(name, adapter)| !name.is_empty() && !adapter.is_empty()) {
        Some((name, adapter)) => Ok((name.into(), adapter.into())),
        None => Err("write NAME=ADAPTER, such as style=style.safetensors"),
    }
}

fn cache_size(text: &str) -> Result<f64, String> {
    positive(text)
        .ok()
        .filter(|&gib| gib <= MAX_CACHE_GIB)
        .ok_or(format!("write GiB, above 0 and up to {MAX_CACHE_GIB}"))
}
