//! The flags that state the hardware's speeds, in place of those that would be measured or assumed.

use clap::Args;
use clap::builder::{BoolishValueParser, TypedValueParser};
use omni_core::{GB, MICROSECOND, TFLOP};
use omni_parallel::{Hardware, Link};
use serde::Serialize;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Speeds, as `doctor --links` reports them")]
pub struct Figures {
    /// From one GPU to the others of its host, each way
    #[arg(long, value_name = "GB/s", value_parser = figure)]
    pub link_speed: Option<f64>,
    /// What the smallest exchange takes inside a host
    #[arg(long, value_name = "MICROSECONDS", value_parser = figure)]
    pub link_latency: Option<f64>,
    /// From one host to another, each way, for all its GPUs together
    #[arg(long, value_name = "GB/s", value_parser = figure)]
    pub network_speed: Option<f64>,
    /// What the smallest exchange takes between hosts
    #[arg(long, value_name = "MICROSECONDS", value_parser = figure)]
    pub network_latency: Option<f64>,
    /// The rate of a GPU's matrix products in bf16
    #[arg(long, value_name = "TFLOP/s", value_parser = figure)]
    pub matrix_rate: Option<f64>,
}

/// The speeds of one host, in the units of their flags.
#[derive(Clone, Copy, Serialize)]
pub struct HostSpeeds {
    pub link_speed: f64,
    pub link_latency: f64,
    pub matrix_rate: f64,
}

impl HostSpeeds {
    pub fn of(&Hardware { link, gemm_flops_per_second, .. }: &Hardware) -> Self {
        Self {
            link_speed: link.bytes_per_second / GB,
            link_latency: link.seconds_per_exchange / MICROSECOND,
            matrix_rate: gemm_flops_per_second / TFLOP,
        }
    }
}

impl From<HostSpeeds> for Figures {
    fn from(HostSpeeds { link_speed, link_latency, matrix_rate }: HostSpeeds) -> Self {
        let [link_speed, link_latency, matrix_rate] = [link_speed, link_latency, matrix_rate].map(Some);
        Self { link_speed, link_latency, network_speed: None, network_latency: None, matrix_rate }
    }
}

impl Figures {
    /// `hardware`, with the figures that are given in place of its own.
    pub fn over(&self, hardware: Hardware) -> Hardware {
        let link = |speed: Option<f64>, latency: Option<f64>, own: Link| Link {
            bytes_per_second: speed.map_or(own.bytes_per_second, |speed| speed * GB),
            seconds_per_exchange: latency.map_or(own.seconds_per_exchange, |latency| latency * MICROSECOND),
        };
        Hardware {
            link: link(self.link_speed, self.link_latency, hardware.link),
            network: link(self.network_speed, self.network_latency, hardware.network),
            gemm_flops_per_second: self.matrix_rate.map_or(hardware.gemm_flops_per_second, |rate| rate * TFLOP),
            ..hardware
        }
    }
}

/// The bounds are beyond any hardware, and keep every prediction finite.
fn figure(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|figure| (1e-9..=1e9).contains(figure))
        .ok_or("write a number from 1e-9 to 1e9, with no unit")
}

/// The speed of emulated links in bytes a second, if they are emulated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Emulation(pub Option<f64>);

impl Emulation {
    /// Reads a speed in GB/s, or a switch's value, for which on is NVLink.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        if let Ok(is_on) = BoolishValueParser::new().parse_ref(&clap::Command::default(), None, text.as_ref()) {
            return Ok(Self(is_on.then_some(Link::NVLINK.bytes_per_second)));
        }
        Ok(Self(Some(super::args::link_speed(text)? * GB)))
    }
}
