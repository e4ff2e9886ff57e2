//! Every command and setting. A flag defined here is also an `OMNI_*` variable and a key of the configuration file.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args, Parser, ValueEnum, value_parser};
use omni_core::request::{ImageRequest, Loras};
use omni_core::{LoadFormat, Size};
use omni_gateway::Collector;
use omni_gateway::http::Origins;

use super::adapters::AdapterFlags;
use super::cluster::{Nodes, Parallel, degree};
use super::defaults::{RequestDefaults, ServerDefaults};
use super::doctor::Doctor;
use super::figures::{Emulation, Figures};
use super::images::ImageFlags;
use super::memory::Memory;
use super::parts::Replacing;
use super::quantization::Quantizing;
use super::scaling::{self, Scaling};
use super::tls::TlsFlags;

/// A server for diffusion transformers that draw and edit images.
#[derive(Debug, Parser)]
#[command(name = "omni-launch", version, args_override_self = true)]
#[command(after_help = "Without a command, `serve` is meant: `omni-launch` alone serves the built-in demo model.")]
#[allow(clippy::large_enum_variant, reason = "a process has only one")]
pub enum Command {
    /// Serve a model over HTTP and gRPC
    Serve(Serve),
    /// Draw a picture or a file of prompts, without a server
    Generate(Generate),
    /// Measure the throughput and latency of this or any compatible server
    #[command(after_help = "`omni-launch bench --scaling` checks and times the layouts of several GPUs instead.")]
    Bench(Bench),
    /// Check every layout's pictures against one rank's, and time it
    #[command(name = scaling::COMMAND)]
    Scaling(Scaling),
    /// Compare the layouts of a number of GPUs, by predicted memory and time
    Plan(PlanArgs),
    /// Show the GPUs and libraries found and how to get what is missing, or measure the links
    Doctor(Doctor),
    /// Run a model's stages on tensors from a file, to compare them with a reference
    Probe(Probe),
    #[command(hide = true)]
    Worker(Logging),
    #[command(hide = true)]
    Gauge(Logging),
    #[command(hide = true)]
    Inventory,
}

impl Command {
    pub fn log_format(&self) -> LogFormat {
        match self {
            Self::Serve(Serve { engine, .. }) | Self::Generate(Generate { engine, .. }) => engine.logging.log_format,
            Self::Scaling(args) => args.engine.logging.log_format,
            Self::Worker(logging) | Self::Gauge(logging) => logging.log_format,
            _ => LogFormat::Text,
        }
    }
}

#[derive(Clone, Debug, Args)]
pub struct Logging {
    /// How log lines are written
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Json => "json",
        }
    }
}

/// The flags of the commands that start workers.
#[derive(Clone, Debug, Args)]
pub struct Engine {
    /// A diffusers folder, a Hugging Face id, or `demo`
    #[arg(long, alias = "model-path", default_value = omni_hub::DEMO)]
    pub model: String,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long, default_value = "main", value_parser = NonEmptyStringValueParser::new())]
    pub revision: String,
    #[command(flatten)]
    pub replacing: Replacing,
    /// `dummy` makes random weights from the configs, for benchmarks
    #[arg(long, alias = "diffusion-load-format", value_name = "FORMAT", default_value = "auto")]
    #[arg(value_parser = load_format)]
    pub load_format: LoadFormat,
    #[command(flatten)]
    pub quantizing: Quantizing,
    /// Where to run the model
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    /// The largest area of one image
    #[arg(long, value_name = "PIXELS", default_value_t = 4096 * 4096)]
    #[arg(value_parser = value_parser!(u64).range(16 * 16..=16384 * 16384))]
    pub max_generated_image_size: u64,
    /// How long loading may go without progress, and how long warming up may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub init_timeout: u32,
    /// How long a step may take before its replica is restarted
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub step_timeout: u32,
    /// The order in which images are drawn
    #[arg(long, value_enum, default_value_t)]
    pub scheduler: Scheduler,
    /// The image tokens in one pass, of which 512x512 has 1024 [default: 4096 for each rank of a replica]
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u64).range(1..))]
    pub max_num_batched_tokens: Option<u64>,
    /// After each image, replace this file with the time that each operation took
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// A TOML or YAML file of settings. OMNI_* variables beat it, and flags beat both
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub logging: Logging,
    #[command(flatten)]
    pub adapters: AdapterFlags,
    #[command(flatten)]
    pub memory: Memory,
    /// For benchmarks: stream weights no quicker than this
    #[arg(long, value_name = "GB/s", value_parser = link_speed)]
    pub emulate_host_link: Option<f64>,
    #[command(flatten)]
    pub parallel: Parallel,
    /// Let several ranks share a GPU, for testing
    #[arg(long)]
    pub share_gpu: bool,
    /// For benchmarks: run only rank 0, and emulate its links at this speed, or at 300. The pictures are meaningless
    #[arg(long, value_name = "GB/s", value_parser = Emulation::parse, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "false", default_missing_value = "true", hide_default_value = true)]
    pub emulate_links: Emulation,
    #[command(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum Scheduler {
    /// Shortest remaining work first, with ageing
    #[default]
    Srpt,
    /// In order of arrival
    Fifo,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cuda,
    Cpu,
}

#[derive(Debug, Args)]
pub struct Serve {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    pub positional_model: Option<String>,
    /// The address to listen on; 0.0.0.0 for all
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port for HTTP; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The port for gRPC; 0 picks a free one
    #[arg(long, value_name = "PORT", default_value_t = 50051)]
    pub grpc_port: u16,
    /// The names that clients may call the model by [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    pub served_model_name: Vec<String>,
    /// Require one of these keys for /v1 and gRPC
    #[arg(long, value_name = "KEY", num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    #[arg(value_parser = super::secret::parse)]
    pub api_key: Vec<String>,
    #[command(flatten)]
    pub tls: TlsFlags,
    /// Let the pages of these sites call the API, such as https://app.example.com. `*` means any
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_delimiter = ',')]
    pub allowed_origins: Vec<Origins>,
    /// Send OpenTelemetry traces to this collector, such as http://localhost:4317
    #[arg(long, value_name = "URL")]
    pub otlp_traces_endpoint: Option<Collector>,
    /// Refuse requests while this many images wait to start
    #[arg(long, value_name = "IMAGES", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    pub max_queue: u32,
    /// How long requests may take to finish after SIGTERM
    #[arg(long, alias = "http-graceful-shutdown-timeout", value_name = "SECONDS", default_value_t = 120)]
    pub shutdown_timeout: u32,
    /// The id of the process that starts the server. When that process ends, the server exits at once
    #[arg(long, value_name = "PID")]
    pub parent_pid: Option<u32>,
    #[command(flatten)]
    pub defaults: ServerDefaults,
    #[command(flatten)]
    pub engine: Engine,
    #[command(flatten)]
    pub nodes: Nodes,
}

#[derive(Debug, Args)]
#[command(allow_negative_numbers = true, mut_arg("prompt", |prompt| prompt.required(false)))]
pub struct Generate {
    /// A .png, .jpg or .webp file, which several images number: out-0.png. With --prompts, a folder [default: out.png]
    #[arg(short, long, value_name = "PATH")]
    pub output: Option<PathBuf>,
    /// Draw each row of this .txt, .csv or .jsonl file, in place of PROMPT. Running it again draws only what is missing
    #[arg(long, value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    #[command(flatten)]
    pub request: ImageRequest,
    #[command(flatten)]
    pub images: ImageFlags,
    /// An adapter of --lora-dir or --lora-modules to draw with. Repeat the flag for several
    #[arg(long, value_name = "NAME[:SCALE]")]
    pub lora: Vec<Loras>,
    /// Leave the prompt, seed and settings out of the image files
    #[arg(long)]
    pub no_embed_settings: bool,
    #[command(flatten)]
    pub defaults: RequestDefaults,
    #[command(flatten)]
    pub engine: Engine,
}

#[derive(Debug, Args)]
pub struct Bench {
    #[command(flatten)]
    pub load: omni_loadgen::Load,
    #[command(flatten)]
    pub images: ImageFlags,
}

#[derive(Debug, Args)]
pub struct PlanArgs {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    pub positional_model: Option<String>,
    /// A diffusers folder, a Hugging Face id, or `demo`
    #[arg(long, alias = "model-path", default_value = omni_hub::DEMO)]
    pub model: String,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long, default_value = "main", value_parser = NonEmptyStringValueParser::new())]
    pub revision: String,
    #[command(flatten)]
    pub replacing: Replacing,
    #[command(flatten)]
    pub quantizing: Quantizing,
    /// WIDTHxHEIGHT [default: that of a request with only a prompt]
    #[arg(long, value_parser = size)]
    pub size: Option<Size>,
    #[command(flatten)]
    pub defaults: RequestDefaults,
    /// The memory of each GPU [default: that of the GPUs here, or else assumed]
    #[arg(long, value_name = "GiB", value_parser = positive)]
    pub gpu_memory: Option<f64>,
    /// How many hosts share the GPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = degree())]
    pub nnodes: usize,
    /// The speed at which a GPU reads streamed weights: about 25 over PCIe 4, and 50 over PCIe 5
    #[arg(long, value_name = "GB/s", default_value_t = 25.0, value_parser = link_speed)]
    pub host_link_speed: f64,
    /// A TOML or YAML file of settings. OMNI_* variables beat it, and flags beat both
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub adapters: AdapterFlags,
    #[command(flatten)]
    pub memory: Memory,
    #[command(flatten)]
    pub parallel: Parallel,
    #[command(flatten)]
    pub figures: Figures,
}

pub(super) fn size(text: &str) -> Result<Size, &'static str> {
    let side = |side: &str| side.trim().parse().ok().filter(|side| (16..=16384).contains(side));
    let sides = text.split_once(['x', 'X', '×']).and_then(|(width, height)| side(width).zip(side(height)));
    sides.map(|(width, height)| Size { width, height }).ok_or("write WIDTHxHEIGHT, each from 16 to 16384")
}

fn load_format(text: &str) -> Result<LoadFormat, &'static str> {
    match text.to_lowercase().as_str() {
        "auto" | "default" | "safetensors" | "diffusers" => Ok(LoadFormat::Safetensors),
        "dummy" => Ok(LoadFormat::Dummy),
        _ => Err("write auto or dummy"),
    }
}

pub(super) fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).ok_or("write a number above 0")
}

pub(super) fn link_speed(text: &str) -> Result<f64, &'static str> {
    positive(text).ok().filter(|&speed| speed >= 1.0).ok_or("write a number of gigabytes a second, 1 or more")
}

#[derive(Debug, Args)]
pub struct Probe {
    /// A diffusers folder, a Hugging Face id, or `demo`
    pub model: String,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long, default_value = "main")]
    pub revision: String,
    #[command(flatten)]
    pub replacing: Replacing,
    /// Where to run the model
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    #[command(flatten)]
    pub quantizing: Quantizing,
    /// A safetensors file of the stages' inputs
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// The safetensors file to write their outputs to
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
}
