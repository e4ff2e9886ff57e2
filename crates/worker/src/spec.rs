//! What the launcher tells a worker.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use omni_backend::{Backend, Transport};
use omni_catalog::Places;
use omni_core::{
    AdapterRoom, Device, DiffusionParallelConfig, LoadFormat, MemorySettings, Parts, Quantization, RankId,
};
use omni_cpu::Cpu;
use omni_cuda::{Cuda, EmulatedLinks, Generation, Options};
use omni_models::{Model, Pipeline};
use omni_parallel::Rank;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::rendezvous::Rendezvous;

/// Is told the bytes loaded so far, and their total.
type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Everything that one rank needs in order to start.
#[derive(Serialize, Deserialize)]
pub struct WorkerSpec {
    /// The process that this one must not outlive.
    pub launcher: u32,
    /// The orchestrator's address.
    pub orchestrator: SocketAddr,
    /// Whether the orchestrator is part of the launcher, and so can share memory with this rank.
    pub is_on_node_0: bool,
    /// Where a CPU rank listens for its peers.
    pub listen: IpAddr,
    /// The secret that admits this launch's ranks.
    pub token: String,
    /// The rank that this worker is.
    pub id: RankId,
    /// What to load.
    pub model: ModelSpec,
}

/// A checkpoint and where to put it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelSpec {
    /// A diffusers folder.
    pub folder: PathBuf,
    /// The files or folders that some of its networks come from instead.
    pub replacements: Parts<PathBuf>,
    /// Whether its own weights are read, or made up.
    pub load_format: LoadFormat,
    /// What runs in 8 bits.
    pub quantization: Quantization,
    /// The backend.
    pub device: Device,
    /// Which GPU, among those visible.
    pub ordinal: usize,
    /// How the model is spread over ranks.
    pub parallel: DiffusionParallelConfig,
    /// How much of the device a rank may use.
    pub memory: MemorySettings,
    /// Where this host's adapters lie.
    pub adapters: Places,
    /// The memory to keep for them.
    pub adapter_room: AdapterRoom,
    /// A file in memory, which this host's ranks share, for the weights that they stream.
    pub host_weights: PathBuf,
    /// See [`Options::emulated_host_link`].
    pub emulated_host_link: Option<f64>,
    /// If set, a GPU rank only pretends to have peers, at so many bytes a second, so that its share of the work can be timed.
    pub emulated_links: Option<f64>,
    /// See [`Options::routes`].
    pub routes: Option<Generation>,
    /// See [`Backend::is_batch_invariant`].
    pub batch_invariant: bool,
    /// See [`Options::rehearse`].
    pub rehearse: bool,
    /// A file to replace with the operations' times after each image.
    pub profile: Option<PathBuf>,
}

impl ModelSpec {
    /// The whole model on the first device.
    pub fn new(
        folder: PathBuf,
        load_format: LoadFormat,
        quantization: Quantization,
        device: Device,
        host_weights: PathBuf,
    ) -> Self {
        let parallel = DiffusionParallelConfig::SINGLE;
        Self {
            folder,
            replacements: Parts::new(),
            load_format,
            quantization,
            device,
            ordinal: 0,
            parallel,
            memory: MemorySettings::default(),
            adapters: Places::default(),
            adapter_room: AdapterRoom::default(),
            host_weights,
            emulated_host_link: None,
            emulated_links: None,
            routes: None,
            batch_invariant: false,
            rehearse: false,
            profile: None,
        }
    }

    /// Puts the model on the device, for a layout of one rank.
    ///
    /// For a GPU, this process must have been started with the CUDA libraries on its search path.
    pub fn load(&self, progress: Progress) -> Result<Box<dyn Pipeline>, Error> {
        let model = self.open()?;
        match self.device {
            Device::Cpu => self.load_on(model, Rank::alone(self.cpu(), self.parallel), progress),
            Device::Cuda => self.load_on(model, Rank::alone(self.cuda()?, self.parallel), progress),
        }
    }

    /// Meets the rank's peers, if it has any, and puts its share of the model on the device.
    pub(crate) fn load_share(&self, peers: &Rendezvous, progress: Progress) -> Result<Box<dyn Pipeline>, Error> {
        if self.parallel.replica_ranks() == 1 {
            return self.load(progress);
        }
        let (model, index) = (self.open()?, peers.rank);
        match self.device {
            Device::Cpu => self.load_on(model, self.rank(self.cpu(), peers.mesh()?, index), progress),
            Device::Cuda => {
                let cuda = self.cuda()?;
                let rank = if let Some(bytes_per_second) = self.emulated_links {
                    let links = EmulatedLinks::new(&cuda, bytes_per_second)?;
                    self.rank(cuda, links, index)
                } else {
                    let nccl = peers.nccl(&cuda)?;
                    self.rank(cuda, nccl, index)
                };
                self.load_on(model, rank, progress)
            }
        }
    }

    fn open(&self) -> Result<Model, Error> {
        let model = Model::open(&self.folder, &self.replacements, self.load_format, &self.quantization)?;
        Ok(model.reserving_for_adapters(self.adapter_room))
    }

    fn load_on<B: Backend>(&self, model: Model, rank: Rank<B>, progress: Progress) -> Result<Box<dyn Pipeline>, Error> {
        Ok(model.load(rank, self.device, &self.memory, &self.host_weights, progress)?)
    }

    fn rank<B: Backend>(&self, backend: B, transport: impl Transport<B::Tensor> + 'static, index: usize) -> Rank<B> {
        Rank::new(backend, Box::new(transport), self.parallel, index)
    }

    fn cpu(&self) -> Cpu {
        Cpu { batch_invariant: self.batch_invariant }
    }

    fn cuda(&self) -> omni_backend::Result<Cuda> {
        Cuda::new(Options {
            ordinal: self.ordinal,
            profile: self.profile.is_some(),
            rehearse: self.rehearse,
            routes: self.routes,
            batch_invariant: self.batch_invariant,
            emulated_host_link: self.emulated_host_link,
            ..Options::default()
        })
    }
}
