//! Chooses the device, and gives a process that will use the GPU its libraries.
//!
//! The dynamic loader reads its search path only when a process starts. The launcher therefore finds the libraries
//! without loading them, and CUDA is only ever touched by a process that was started with their path.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use omni_core::Device;
use omni_cuda::Libraries;

use crate::cli::DeviceChoice;

/// Marks a process that has been given the libraries.
const MARKER: &str = "OMNI_HAS_LIBRARY_PATH";

impl DeviceChoice {
    /// Settles `auto`. A GPU is chosen even if its libraries are missing, since the CPU is no silent substitute.
    pub fn resolve(self) -> Device {
        match self {
            Self::Cuda => Device::Cuda,
            Self::Auto if omni_cuda::gpu_present() => Device::Cuda,
            Self::Auto | Self::Cpu => Device::Cpu,
        }
    }
}

/// The search path that a process needs in order to use `device`, if it needs one.
pub fn library_path(device: Device) -> Result<Option<OsString>> {
    if device == Device::Cpu {
        return Ok(None);
    }
    let libraries = Libraries::locate();
    libraries.require()?;
    Ok(Some(libraries.search_path()?))
}

/// A command that runs this executable again, with `library_path` if there is one.
pub fn own_executable(library_path: Option<&OsString>) -> Result<Command> {
    let mut command = Command::new(env::current_exe().context("cannot find this program's own executable")?);
    if let Some(path) = library_path {
        command.env("LD_LIBRARY_PATH", path).env(MARKER, "1");
    }
    Ok(command)
}

/// Starts this process over with `library_path`. Returns only if it has that already, or on failure.
pub fn restart_with(library_path: &OsString) -> Result<()> {
    if env::var_os(MARKER).is_some() {
        return Ok(());
    }
    let error = own_executable(Some(library_path))?.args(env::args_os().skip(1)).exec();
    Err(anyhow!(error).context("cannot run this program again with the CUDA libraries"))
}
