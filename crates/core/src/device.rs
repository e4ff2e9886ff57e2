//! Where a model runs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A kind of processor, and so a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    /// The host's cores, in f32.
    Cpu,
    /// An NVIDIA GPU, in bf16.
    Cuda,
}

impl Device {
    /// The memory that a process holds as soon as it has opened the device. docs/performance.md has the measurement.
    pub fn context_bytes(self) -> u64 {
        match self {
            Self::Cpu => 0,
            Self::Cuda => 540 << 20,
        }
    }

    /// The memory that a worker holds without any tensor: the context, the libraries' kernels and two workspaces, and the room in
    /// which Hopper's attention adds up its lots.
    pub fn runtime_bytes(self) -> u64 {
        match self {
            Self::Cpu => 0,
            Self::Cuda => self.context_bytes() + (208 << 20),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}
