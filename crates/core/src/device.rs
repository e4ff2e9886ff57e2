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

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}
