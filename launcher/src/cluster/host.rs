//! This host's place in the cluster, and how it starts a rank's process, whether that is a worker or a gauge.

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::Range;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Result;
use omni_core::Device;
use omni_cuda::GpuInfo;
use rustix::process::Signal;
use serde::Serialize;

use crate::cli::{Engine, LogFormat, Nodes};
use crate::commands::worker::SPEC_VARIABLE;
use crate::device;

#[derive(Clone)]
pub struct Host {
    pub nodes: Nodes,
    /// The secret that admits the cluster's nodes and ranks.
    pub token: String,
    pub device: Device,
    /// How many GPUs this host's ranks are spread over. At least 1.
    pub gpus: usize,
    /// Whether those are known to be linked by PCIe alone.
    pub over_pcie: bool,
    pub share_gpu: bool,
    pub library_path: Option<OsString>,
    pub log_format: LogFormat,
    pub init_timeout: Duration,
    pub step_timeout: Duration,
}

/// The flags that every command which starts ranks has, with the time-outs in seconds.
pub struct HostFlags {
    pub share_gpu: bool,
    pub log_format: LogFormat,
    pub init_timeout: u32,
    pub step_timeout: u32,
}

impl From<&Engine> for HostFlags {
    fn from(&Engine { share_gpu, ref logging, init_timeout, step_timeout, .. }: &Engine) -> Self {
        Self { share_gpu, log_format: logging.log_format, init_timeout, step_timeout }
    }
}

/// A rank's process.
pub(super) struct Process<'a, S> {
    /// The hidden command that it runs, and what that is told.
    pub command: &'a str,
    pub spec: S,
    /// The name that `ps` shows.
    pub name: String,
    /// Its place among the cluster's `ranks`.
    pub number: usize,
    pub ranks: usize,
    /// The other ranks that it exchanges with, and where it listens for them.
    pub peers: usize,
    pub listen: IpAddr,
}

impl Host {
    /// `gpus` is empty on the CPU, and where one rank did not need them listed.
    pub fn new(
        nodes: Nodes,
        device: Device,
        gpus: &[GpuInfo],
        library_path: Option<OsString>,
        flags: HostFlags,
    ) -> Self {
        Self {
            token: nodes.token(),
            nodes,
            device,
            gpus: gpus.len().max(1),
            over_pcie: device::are_on_pcie(gpus),
            share_gpu: flags.share_gpu,
            library_path,
            log_format: flags.log_format,
            init_timeout: Duration::from_secs(flags.init_timeout.into()),
            step_timeout: Duration::from_secs(flags.step_timeout.into()),
        }
    }

    /// This host's share of a cluster's `ranks`.
    pub(super) fn share_of(&self, ranks: usize) -> Range<usize> {
        let each = ranks / self.nodes.nnodes;
        each * self.nodes.node_rank..each * (self.nodes.node_rank + 1)
    }

    /// The GPU of rank `number` of a cluster's `ranks`.
    pub(super) fn ordinal(&self, number: usize, ranks: usize) -> usize {
        (number - self.share_of(ranks).start) % self.gpus
    }

    /// The command that starts a process, which the kernel kills when the thread that spawns it ends.
    pub(super) fn command(&self, process: Process<'_, impl Serialize>) -> Result<Command> {
        let Process { command: subcommand, spec, name, number, ranks, peers, listen } = process;
        // The process gets its own process group, so that the Ctrl-C that asks the launcher to drain does not reach it.
        // Its spec goes in the environment, where other users cannot read the token.
        let mut command = device::own_executable(self.library_path.as_ref());
        command.arg0(name).args([subcommand, "--log-format", self.log_format.name()]).process_group(0);
        command.env(SPEC_VARIABLE, serde_json::to_string(&spec)?).stdin(Stdio::null()).stdout(std::io::stderr());
        if self.device == Device::Cpu {
            if env::var_os("RAYON_NUM_THREADS").is_none() {
                let cores = std::thread::available_parallelism()?.get();
                command.env("RAYON_NUM_THREADS", (cores / self.share_of(ranks).len()).max(1).to_string());
            }
            return Ok(command);
        }
        // Every rank must use as many channels as its peers, and only on one host are all the GPUs known.
        let several_hosts = self.nodes.nnodes > 1;
        command.envs(omni_cuda::nccl_settings(peers, self.over_pcie && !several_hosts, several_hosts));
        // NCCL refuses two ranks on one GPU unless they claim to be on different hosts.
        if self.share_gpu {
            command.env("NCCL_HOSTID", format!("omni-rank-{number}")).env("NCCL_IB_DISABLE", "1");
            if listen.is_loopback() {
                command.env("NCCL_SOCKET_IFNAME", "lo");
            }
        }
        Ok(command)
    }
}

/// How a rank's process died, and what to do about it. `for_memory` is how to make the ranks need less memory.
pub(super) fn death(status: ExitStatus, for_memory: &str) -> String {
    let advice = if status.signal() == Some(Signal::KILL.as_raw()) {
        &format!("unless someone killed it, the system ran out of memory: add some, or {for_memory}")
    } else {
        "see its log, and `omni-launch doctor`"
    };
    format!("died with {status}; {advice}")
}
