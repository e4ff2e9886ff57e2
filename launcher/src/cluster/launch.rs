//! From settings to a launch: the model found, the device and the layout chosen, and all of it checked before any
//! worker starts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use omni_core::{Device, DiffusionParallelConfig, Generator, Job, ModelInfo, Size};
use omni_gateway::Offer;
use omni_worker::ModelSpec;
use uuid::Uuid;

use super::layout;
use crate::cli::{DeviceChoice, Engine, Nodes};
use crate::device;
use crate::model::Checkpoint;

/// A model that is ready to be loaded, as one node sees it.
#[derive(Clone)]
pub struct Launch {
    pub(super) args: Engine,
    pub(super) nodes: Nodes,
    pub(super) info: ModelInfo,
    pub(super) model: ModelSpec,
    /// The GPUs that this host's ranks are dealt to. At least 1.
    pub(super) gpus: usize,
    pub(super) library_path: Option<OsString>,
    pub(super) token: String,
    /// What every node must agree on, by name.
    pub(super) terms: BTreeMap<String, String>,
}

impl Launch {
    /// Takes as long as any download does.
    pub async fn prepare(args: &Engine, nodes: &Nodes) -> Result<Self> {
        let (args, nodes) = (args.clone(), nodes.clone());
        tokio::task::spawn_blocking(|| Self::settle(args, nodes)).await?
    }

    fn settle(args: Engine, nodes: Nodes) -> Result<Self> {
        nodes.check()?;
        let checkpoint = Checkpoint::find(&args.model, &args.revision)?;
        let device = args.device.resolve();
        let reason = if (args.device, device) == (DeviceChoice::Auto, Device::Cpu) { " (no GPU found)" } else { "" };
        tracing::info!("model {} ({}), device {device}{reason}", args.model, checkpoint.info.family);
        ensure!(
            !args.emulate_links || (device == Device::Cuda && nodes.nnodes == 1),
            "--emulate-links times one rank on one GPU; pass --device cuda without --nnodes, or remove it"
        );

        // Asking takes a process and a second, so one rank does without.
        let library_path = device::library_path(device)?;
        let is_several = args.parallel.is_several();
        let gpus = library_path.as_ref().filter(|_| is_several).map(device::gpus).transpose()?.unwrap_or_default();
        let parallel = layout::choose(&args.parallel, &checkpoint.info, &layout::hardware(&gpus))?;
        ensure!(
            parallel.ranks().is_multiple_of(nodes.nnodes),
            "the layout ({parallel}) cannot be dealt evenly to {} nodes; make the product of the degrees, or \
             --num-gpus, a multiple of --nnodes",
            nodes.nnodes
        );

        let mut terms = BTreeMap::new();
        if nodes.nnodes > 1 {
            let stated = [
                ("version", env!("CARGO_PKG_VERSION").into()),
                ("model", checkpoint.fingerprint()?),
                ("layout", parallel.to_string()),
                ("device", device.to_string()),
                ("--nnodes", nodes.nnodes.to_string()),
            ];
            terms.extend(stated.map(|(name, value)| (name.into(), value)));
        }
        let Checkpoint { folder, info } = checkpoint;
        let (profile, emulate_links) = (args.profile.clone(), args.emulate_links);
        let model = ModelSpec { profile, parallel, emulate_links, ..ModelSpec::new(folder, device) };
        let token = nodes.cluster_token.clone().unwrap_or_else(|| Uuid::new_v4().to_string());
        let launch = Self { args, nodes, info, model, gpus: gpus.len().max(1), library_path, token, terms };
        if device == Device::Cuda {
            launch.check_gpus()?;
        }
        Ok(launch)
    }

    fn check_gpus(&self) -> Result<()> {
        let (ranks, gpus, parallel) = (self.local_ranks().len(), self.gpus, self.processes());
        ensure!(
            ranks <= gpus || self.args.share_gpu,
            "the layout ({parallel}) needs {ranks} GPUs on this host, which has {gpus}. More ranks do not make a GPU \
             faster: one rank already batches concurrent requests and runs short ones first, and fewer steps or \
             smaller images raise its throughput. Lower the degrees, or pass --share-gpu to test the layout"
        );
        if parallel.replica_ranks() > 1 {
            device::prepare_nccl(ranks)?;
        }
        Ok(())
    }

    /// What clients may ask of this model.
    pub fn offer(&self, names: Vec<String>) -> Offer {
        let (model, device, parallel) = (self.info.clone(), self.model.device, self.model.parallel);
        Offer { names, model, device, parallel, max_pixels: self.args.max_generated_image_size }
    }

    /// One step through every stage. On a GPU it has the default size, so that the plans for that size are made.
    pub fn warm_up_job(&self) -> Job {
        let size = match self.model.device {
            Device::Cuda => self.info.defaults.size,
            Device::Cpu => Size { width: self.info.size_multiple, height: self.info.size_multiple },
        };
        let prompt = "warm-up".into();
        Job { request: Uuid::nil(), prompt, size, steps: 1, guidance: None, seed: 0, generator: Generator::Cpu }
    }

    /// The layout of the processes that really run.
    pub(super) fn processes(&self) -> DiffusionParallelConfig {
        if self.model.emulate_links { DiffusionParallelConfig::SINGLE } else { self.model.parallel }
    }

    /// This host's ranks, numbered through all replicas.
    pub(super) fn local_ranks(&self) -> Range<usize> {
        let each = self.processes().ranks() / self.nodes.nnodes;
        each * self.nodes.node_rank..each * (self.nodes.node_rank + 1)
    }

    pub(super) fn init_timeout(&self) -> Duration {
        Duration::from_secs(self.args.init_timeout.into())
    }
}
