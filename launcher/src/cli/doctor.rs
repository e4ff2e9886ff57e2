//! The flags of `doctor`.

use std::path::PathBuf;

use clap::{Args, value_parser};

use super::DeviceChoice;
use super::cluster::{Nodes, degree};

#[derive(Debug, Args)]
pub struct Doctor {
    /// Print only the LD_LIBRARY_PATH that workers are given
    #[arg(long, conflicts_with = "links")]
    pub library_path: bool,
    /// Time real exchanges between ranks, check what arrives, and report each link and each device's matrix rate
    #[arg(long)]
    pub links: bool,
    /// A TOML or YAML file of settings. OMNI_* variables beat it, and flags beat both
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub measuring: Measuring,
    #[command(flatten)]
    pub nodes: Nodes,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "With --links")]
pub struct Measuring {
    /// The ranks of all nodes [default: one for each GPU, or on the CPU two for each node]
    #[arg(long, value_name = "N", value_parser = degree())]
    pub num_gpus: Option<usize>,
    /// Where the ranks run
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    /// Let several ranks share a GPU, for testing
    #[arg(long)]
    pub share_gpu: bool,
    /// How long the nodes may take to join, and the ranks to open their devices
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub init_timeout: u32,
    /// How long measuring one link may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub step_timeout: u32,
}
