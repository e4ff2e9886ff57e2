//! The layouts to try, and what `plan` predicts for each on the links that this host has.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use omni_core::{Device, DiffusionParallelConfig, Job, LoadFormat, MemorySettings};
use omni_cuda::GpuInfo;
use omni_parallel::{Estimate, Hardware};

use crate::cli::{Engine, Nodes, Parallel};
use crate::cluster::{Host, layout, measuring};
use crate::device;
use crate::model::{Checkpoint, Wanted};

/// This host's devices, and how many ranks they are to run.
pub struct Devices {
    pub kind: Device,
    gpus: Vec<GpuInfo>,
    library_path: Option<OsString>,
    /// The user's flags, with all the GPUs if they name no number of ranks.
    flags: Parallel,
}

pub struct Plan {
    pub alone: Estimate,
    /// The layout that the flags state, or else every row of `plan` that they allow. All have as many ranks.
    pub layouts: Vec<Estimate>,
    pub ranks: usize,
    /// With its speeds as given, measured or assumed.
    pub hardware: Hardware,
}

impl Devices {
    pub fn find(engine: &Engine) -> Result<Self> {
        let (kind, mut flags) = (engine.device.resolve(), engine.parallel.clone());
        let library_path = device::library_path(kind)?;
        let gpus = library_path.as_ref().map(device::gpus).transpose()?.unwrap_or_default();
        if !flags.shapes_replica() && flags.data_parallel_size.is_none() {
            flags.num_gpus.get_or_insert(gpus.len());
        }
        ensure!(
            flags.is_several(),
            "there is only one rank, and so nothing to compare; pass --num-gpus 2 or more, with --share-gpu if the \
             ranks are to share a GPU"
        );
        Ok(Self { kind, gpus, library_path, flags })
    }

    /// The layout that the others are compared with. It keeps `--vae-use-tiling`, which changes the pixels.
    pub fn one_rank(&self) -> DiffusionParallelConfig {
        self.flags.complete(DiffusionParallelConfig::SINGLE).solo()
    }

    /// Plans for images like that of `job`.
    pub async fn plan(&self, engine: &Engine, job: &Job) -> Result<Plan> {
        let (model, revision, parts) = (&engine.model, &engine.revision, engine.replacing.parts());
        let wanted = Wanted { model, revision, parts, format: LoadFormat::Dummy };
        let model = Checkpoint::find(&wanted, &engine.quantizing.resolve()?)?.model;
        let (flags, widest) = (&self.flags, layout::widest(&self.flags, &model)?);
        let ranks = widest.ranks();
        ensure!(
            self.kind == Device::Cpu || engine.share_gpu || ranks <= self.gpus.len(),
            "the layouts need {ranks} GPUs, and this host has {}; lower --num-gpus or the degrees, or pass --share-gpu",
            self.gpus.len()
        );

        let settings = engine.memory.settings().with_default_size(job.size, model.info());
        let settings = &MemorySettings { reserve: Some(job.size), ..settings };
        let mut hardware = layout::hardware(&self.gpus, settings);
        if engine.figures.link_speed.is_none() && widest.replica_ranks() > 1 {
            match self.measure(engine, ranks, hardware).await {
                Ok(measured) => hardware = measured,
                // The layouts that need the links will fail in their own rows.
                Err(error) => tracing::warn!("cannot measure the links, so their speed is assumed: {error:#}"),
            }
        }
        let hardware = engine.figures.over(hardware);
        let estimates = |flags: &Parallel, ranks| {
            layout::estimates(flags, &model, &hardware, ranks, job.into(), settings, engine.quantizing.batch_invariant)
        };
        let (one_rank, mut layouts) = (Parallel::stating(self.one_rank()), estimates(flags, ranks)?);
        layouts.retain(|row| flags.allows(row.config, widest));
        let alone = estimates(&one_rank, 1)?.remove(0);
        Ok(Plan { alone, layouts, ranks, hardware })
    }

    async fn measure(&self, engine: &Engine, ranks: usize, assumed: Hardware) -> Result<Hardware> {
        if self.kind == Device::Cuda {
            device::prepare_nccl(ranks)?;
        }
        let host = Host::new(Nodes::ALONE, self.kind, &self.gpus, self.library_path.clone(), engine.into());
        let measurements = measuring::for_plan(&host, &Default::default(), ranks).await?;
        Ok(measurements.map_or(assumed, |measurements| measurements.over(assumed)))
    }
}
