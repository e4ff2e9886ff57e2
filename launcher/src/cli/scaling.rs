//! The flags of `bench --scaling`. It starts workers where `bench` calls a server, so the parser has it as a command of
//! its own.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, value_parser};
use omni_core::Size;
use omni_core::request::MAX_STEPS;

use super::args::{Engine, positive, size};
use super::defaults::ServerDefaults;
use super::images::ImageFlags;

pub const COMMAND: &str = "bench --scaling";

#[derive(Debug, Args)]
pub struct Scaling {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    pub positional_model: Option<String>,
    /// WIDTHxHEIGHT [default: the model's]
    #[arg(long, value_parser = size)]
    pub size: Option<Size>,
    /// Denoising steps [default: the model's]
    #[arg(long, visible_alias = "steps", value_name = "STEPS", value_parser = value_parser!(u32).range(1..=MAX_STEPS as i64))]
    pub num_inference_steps: Option<u32>,
    /// What to draw. Each image adds its number, so that none finds its prompt in a cache
    #[arg(long, default_value = "a red circle on a blue background")]
    pub prompt: String,
    #[command(flatten)]
    pub images: ImageFlags,
    #[command(flatten)]
    pub defaults: ServerDefaults,
    /// How many images each layout draws one at a time. Their median time is reported
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = value_parser!(u16).range(1..=100))]
    pub runs: u16,
    /// The PSNR against one rank's picture below which a picture counts as another [default: by the precision]
    #[arg(long, value_name = "dB", value_parser = positive)]
    pub min_psnr: Option<f64>,
    /// Also write the report to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub output_file: Option<PathBuf>,
    #[command(flatten)]
    pub engine: Engine,
}

/// Moves `--scaling` from among the flags of `bench` into the command's name.
pub fn name_command(words: &mut Vec<OsString>) {
    if words[0] == "bench"
        && let Some(place) = words.iter().position(|word| word == "--scaling")
    {
        words.remove(place);
        words[0] = COMMAND.into();
    }
}
