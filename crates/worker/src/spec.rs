//! What the launcher tells a worker.

use std::net::SocketAddr;
use std::path::PathBuf;

use omni_core::{Device, DiffusionParallelConfig};
use omni_cpu::Cpu;
use omni_cuda::{Cuda, Options};
use omni_models::{Model, Pipeline};
use omni_parallel::Rank;
use serde::{Deserialize, Serialize};

use crate::Error;

/// Everything that one rank needs in order to start.
#[derive(Serialize, Deserialize)]
pub struct WorkerSpec {
    /// Where to dial.
    pub orchestrator: SocketAddr,
    /// The secret that admits this launch's ranks.
    pub token: String,
    /// This rank's place in its replica.
    pub rank: u32,
    /// What to load.
    pub model: ModelSpec,
}

/// A checkpoint and where to put it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelSpec {
    /// A diffusers folder.
    pub folder: PathBuf,
    /// The backend.
    pub device: Device,
    /// Which GPU, among those visible.
    pub ordinal: usize,
    /// A file to replace with the operations' times after each image.
    pub profile: Option<PathBuf>,
}

impl ModelSpec {
    /// Puts the model on the device, telling `progress` the bytes done and the total.
    ///
    /// For a GPU, this process must have been started with the CUDA libraries on its search path.
    pub fn load(&self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Box<dyn Pipeline>, Error> {
        let model = Model::open(&self.folder)?;
        Ok(match self.device {
            Device::Cpu => model.load(Rank::alone(Cpu, DiffusionParallelConfig::SINGLE), progress)?,
            Device::Cuda => {
                let options = Options { ordinal: self.ordinal, profile: self.profile.is_some(), ..Options::default() };
                model.load(Rank::alone(Cuda::new(options)?, DiffusionParallelConfig::SINGLE), progress)?
            }
        })
    }
}
