//! From settings to a launch: the model found, the device and the layout chosen, and all of it checked before any
//! worker starts. What can be checked without the weights is checked before they are downloaded.

use std::ops::Range;

use anyhow::{Result, ensure};
use omni_core::{
    Device, DiffusionParallelConfig, Footprint, GB, Guidance, Job, LoadFormat, ModelInfo, ScaledAdapter, Size,
};
use omni_gateway::{Adapters, Offer, RequestFields};
use omni_models::{Model, Needs};
use omni_parallel::Link;
use omni_worker::ModelSpec;
use tokio::runtime::Handle;

use super::choice::Choice;
use super::session::Terms;
use super::{Host, layout, master};
use crate::adapters::Located;
use crate::cli::{DeviceChoice, Engine, Nodes, Parallel};
use crate::device;
use crate::model::{Checkpoint, Wanted};

/// A model that is ready to be loaded, as one node sees it.
#[derive(Clone)]
pub struct Launch {
    pub(super) args: Engine,
    pub(super) host: Host,
    pub(super) info: ModelInfo,
    /// The memory of the busiest rank.
    pub(super) footprint: Footprint,
    /// See [`Needs::solo_footprint`].
    pub(super) solo_footprint: Option<Footprint>,
    pub(super) model: ModelSpec,
    adapters: Option<Adapters>,
    /// The adapters that every request uses.
    pub(super) fixed_adapters: Vec<ScaledAdapter>,
    pub(super) terms: Terms,
}

impl Launch {
    /// Takes as long as any download does. Node 0 may also wait for the other nodes, to measure the links to them.
    /// The layout and the memory are chosen for `request`, which has the fields that the launch's requests are expected to share.
    pub async fn prepare(args: &Engine, nodes: &Nodes, request: &RequestFields) -> Result<Self> {
        nodes.check()?;
        if nodes.node_rank == 0 {
            // The port is only tested here. Held through a download, it would accept the other nodes' calls and not answer.
            master::bind(nodes).await?;
        }
        let (args, nodes, request) = (args.clone(), nodes.clone(), request.clone());
        tokio::task::spawn_blocking(move || Self::settle(args, nodes, &request)).await?
    }

    fn settle(mut args: Engine, nodes: Nodes, request: &RequestFields) -> Result<Self> {
        let (device, quantization) = (args.device.resolve(), args.quantizing.resolve()?);
        let routes = args.quantizing.routes();
        ensure!(
            routes.is_none() || device == Device::Cuda,
            "--gpu-routes needs a GPU; remove it, or pass --device cuda"
        );
        let emulated_links = args.emulate_links.0;
        ensure!(
            emulated_links.is_none() || (device == Device::Cuda && nodes.nnodes == 1),
            "--emulate-links times one rank on one GPU; pass --device cuda without --nnodes, or remove it"
        );
        // Listing the GPUs takes a process and a second, so a single rank skips it unless there seems to be no GPU.
        let library_path = device::library_path(device)?;
        let must_ask = args.parallel.is_several() || !omni_cuda::gpu_present();
        let gpus = library_path.as_ref().filter(|_| must_ask).map(device::gpus).transpose()?.unwrap_or_default();
        if device == Device::Cuda && emulated_links.is_none() {
            keep_to_replicas_without_nccl(&mut args.parallel);
        }

        let arrange = |model: &Model| -> Result<_> {
            let parallel = layout::widest(&args.parallel, model)?;
            layout::check_nodes(parallel.ranks(), nodes.nnodes)?;
            if device == Device::Cuda && emulated_links.is_none() {
                let ranks = parallel.ranks() / nodes.nnodes;
                check_gpus(&args.parallel.name(parallel), ranks, gpus.len().max(1), args.share_gpu)?;
                if parallel.replica_ranks() > 1 {
                    device::prepare_nccl(ranks)?;
                }
            }
            Ok(parallel)
        };
        let located = Located::find(&args.adapters, &args.model)?;
        let (model, revision, parts) = (&args.model, &args.revision, args.replacing.parts());
        let wanted = Wanted { model, revision, parts, format: args.load_format };
        // This check comes before a download. With none ahead, the worker's own refusal comes soon enough.
        let mut checkpoint = Checkpoint::find_if(&wanted, &quantization, |model| {
            let parallel = arrange(model)?;
            let Some(path) = &library_path else { return Ok(()) };
            let mut gpus = if must_ask { gpus.clone() } else { device::gpus(path)? };
            gpus.truncate(parallel.ranks() / nodes.nnodes);
            device::require_libraries(&gpus, routes)?;
            layout::check_routes(&gpus, routes, &model.needs(parallel, device)?)
        })?;
        let info = checkpoint.model.info().clone();
        let reason = if (args.device, device) == (DeviceChoice::Auto, Device::Cpu) { " (no GPU found)" } else { "" };
        tracing::info!("model {} ({}), device {device}{reason}", args.model, info.family);
        checkpoint.log_defaults();
        if args.load_format == LoadFormat::Dummy {
            tracing::warn!("--load-format dummy: the weights are random, and the pictures meaningless");
        }
        let attention = quantization.attention.then_some("--quantize-attention");
        for flag in quantization.method.map(|method| method.flag()).into_iter().chain(attention) {
            if device == Device::Cpu {
                tracing::warn!("{flag}: the CPU only imitates it, which shows its pictures and saves nothing");
            }
        }
        // A request that is invalid is refused later, by the command that knows which flag is at fault.
        let job =
            layout::planned_job(request.foreseen_job(&info, args.max_generated_image_size).ok(), &checkpoint.model);
        let memory = args.memory.settings().with_default_size(job.size, &info);
        if device == Device::Cpu && memory.cap_bytes.is_some() {
            tracing::warn!("--max-gpu-memory: the CPU only imitates a GPU with that much, which saves nothing");
        }
        let batch_invariant = args.quantizing.batch_invariant;
        if batch_invariant && args.parallel.asks_for_adaptive() {
            tracing::warn!(
                "--adaptive undoes --batch-invariant: the load decides whether an image is drawn by one rank or by all, \
                 which round differently. Remove --adaptive to get the same bits every time"
            );
        }
        let adapter_room = located.room(&checkpoint.model, device)?;
        checkpoint.model = checkpoint.model.reserving_for_adapters(adapter_room);
        let widest = arrange(&checkpoint.model)?;

        let mut terms = Terms::new();
        if nodes.nnodes > 1 {
            let stated = [
                ("command", "serve".into()),
                ("version", env!("CARGO_PKG_VERSION").into()),
                ("model", checkpoint.fingerprint()?),
                ("layout", args.parallel.name(widest)),
                ("--load-format", format!("{:?}", args.load_format).to_lowercase()),
                ("--quantization", quantization.to_string()),
                ("--batch-invariant", batch_invariant.to_string()),
                ("--lora-path with --lora-scale", format!("{:?}", located.scales)),
                ("cache for --lora-path, --lora-dir and --lora-modules", format!("{} bytes", adapter_room.cache_bytes)),
                ("device", device.to_string()),
                ("--nnodes", nodes.nnodes.to_string()),
            ];
            terms.extend(stated.map(|(name, value)| (name.into(), value)));
        }
        let mut host = Host::new(nodes, device, &gpus, library_path, (&args).into());
        if let Some(bytes_per_second) = emulated_links {
            host.over_pcie = Link { bytes_per_second, ..Link::NVLINK }.is_pcie();
        }
        // The other nodes are told the layout as they join.
        let mut parallel = widest;
        if host.nodes.node_rank == 0 && widest.ranks() > 1 {
            let choice = Choice {
                args: &args,
                host: &host,
                gpus: &gpus,
                model: &checkpoint.model,
                job,
                memory: &memory,
                terms: &terms,
            };
            parallel = Handle::current().block_on(choice.make(widest))?;
            tracing::info!("layout {parallel}: {} ranks", parallel.ranks());
        }
        if host.nodes.node_rank == 0 && args.parallel.chunk_tokens > Some(0) && !parallel.has_chunks() {
            tracing::warn!("--chunk-tokens has no effect on {parallel}: it needs --usp 2 to 4, or -tp");
        }
        if let Some(speed) = emulated_links {
            tracing::warn!("--emulate-links: the links run at {} GB/s, and the pictures are meaningless", speed / GB);
        }
        let (adapters, fixed_adapters) = located.offer(&checkpoint.model, parallel, device, adapter_room)?;
        let Needs { footprint, solo_footprint, .. } = checkpoint.model.needs(parallel, device)?;
        let model = ModelSpec {
            replacements: checkpoint.replacements,
            routes,
            batch_invariant,
            profile: args.profile.clone(),
            parallel,
            emulated_links,
            memory,
            adapters: located.places,
            adapter_room,
            emulated_host_link: args.emulate_host_link.map(|speed| speed * GB),
            ..ModelSpec::new(checkpoint.folder, args.load_format, quantization, device, device::host_weights_file()?)
        };
        Ok(Self { args, host, info, footprint, solo_footprint, model, adapters, fixed_adapters, terms })
    }

    /// What clients may ask of this model.
    pub fn offer(&self, names: Vec<String>) -> Offer {
        let (model, device, parallel) = (self.info.clone(), self.model.device, self.model.parallel);
        Offer {
            names,
            model,
            device,
            parallel,
            max_pixels: self.args.max_generated_image_size,
            adapters: self.adapters.clone(),
            launch_settings: self.picture_settings(),
        }
    }

    /// Prepares for many pictures of sizes not yet known, by having the workers rehearse.
    pub fn serving(mut self) -> Self {
        self.model.rehearse = true;
        self
    }

    /// Prepares for jobs like `job` only, by having the workers keep just enough memory for one.
    pub fn drawing(mut self, job: &Job) -> Self {
        self.model.memory.reserve = Some(job.size);
        self.model.memory.references = job.references.len();
        // A picture that an editing model inpaints is a reference of the job's own size, and so may count as several.
        if let Some(rule) = self.info.images.references().filter(|_| job.start.is_some()) {
            self.model.memory.references += (job.size.pixels().div_ceil(rule.vae.pixels) - 1) as usize;
        }
        self.with_room_for_cache(job)
    }

    /// Has the workers keep room for the step cache of `job`, if it has one.
    pub fn with_room_for_cache(mut self, job: &Job) -> Self {
        self.model.memory.cache_matrices = job.options.cache_matrices();
        self
    }

    /// Has the workers keep room for a pass with `adapters`.
    pub fn with_room_for_adapters(mut self, adapters: &[ScaledAdapter]) -> Self {
        let room = &mut self.model.adapter_room;
        room.token_bytes = room.token_bytes.max(ScaledAdapter::token_bytes(adapters));
        self
    }

    /// One step through every stage, on every rank. On a GPU it has the default size, so that the plans and memory for
    /// that size are ready.
    pub fn warm_up_job(&self) -> Job {
        let size = match self.model.device {
            Device::Cuda => self.info.defaults.size,
            Device::Cpu => Size { width: self.info.size_multiple, height: self.info.size_multiple },
        };
        let guidance = Guidance { scale: 2.0, negative_prompt: " ".into(), truncation: 1.0, normalization: None };
        let guidance = (self.model.parallel.cfg_parallel_size > 1).then_some(guidance);
        let references =
            self.info.images.references().filter(|rule| rule.required).map(|rule| match self.model.device {
                Device::Cuda => rule.blank(),
                Device::Cpu => rule.smallest_blank(),
            });
        Job { guidance, references: references.into_iter().collect(), ..Job::new("warm-up", size, 1) }
    }

    /// Gives back the host memory of streamed weights, which outlasts the workers. Call it once they are gone.
    pub fn free_streamed_weights(&self) -> std::io::Result<()> {
        std::fs::write(&self.model.host_weights, [])
    }

    /// The layout of the processes that really run.
    pub(super) fn processes(&self) -> DiffusionParallelConfig {
        if self.model.emulated_links.is_some() { DiffusionParallelConfig::SINGLE } else { self.model.parallel }
    }

    /// This host's ranks, numbered through all replicas.
    pub(super) fn local_ranks(&self) -> Range<usize> {
        self.host.share_of(self.processes().ranks())
    }
}

/// Where the flags leave the whole layout to Omni and NCCL is missing, picks the only layout that does without it.
fn keep_to_replicas_without_nccl(flags: &mut Parallel) {
    if let (true, false, None, Some(gpus)) =
        (flags.is_automatic(), flags.asks_for_adaptive(), flags.data_parallel_size, flags.num_gpus)
        && let Err(missing) = omni_cuda::Libraries::locate().require_nccl()
    {
        tracing::warn!("--num-gpus {gpus} runs as -dp {gpus}, since every other layout needs NCCL: {missing}");
        flags.data_parallel_size = Some(gpus);
    }
}

/// `ranks` and `gpus` are this host's.
fn check_gpus(layout: &str, ranks: usize, gpus: usize, may_share: bool) -> Result<()> {
    ensure!(
        ranks <= gpus || may_share,
        "the layout ({layout}) needs {ranks} GPUs on this host, which has {gpus}. More ranks do not make a GPU \
         faster: one rank already batches concurrent requests and runs short ones first, and fewer steps or \
         smaller images raise its throughput. Lower the degrees, or pass --share-gpu to test the layout"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_ranks_than_gpus_need_share_gpu() {
        let replicas = "-dp 2";
        let refusal = check_gpus(replicas, 2, 1, false).unwrap_err().to_string();
        assert!(refusal.contains("needs 2 GPUs") && refusal.contains("--share-gpu"), "{refusal}");
        assert!(check_gpus(replicas, 2, 1, true).is_ok() && check_gpus(replicas, 2, 2, false).is_ok());
    }
}
