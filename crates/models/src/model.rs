//! From a folder to a pipeline: checking the checkpoint, predicting what it needs of a device, and loading it.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use omni_backend::{Backend, DryRun};
use omni_core::{
    AdapterRoom, Device, DiffusionParallelConfig, Footprint, ImageUse, LoadFormat, MemorySettings, ModelInfo, Parts,
    Quantization,
};
use omni_parallel::{Rank, Topology};

use crate::adapters::Modules;
use crate::checkpoint::{Checkpoint, Findings, Folder};
use crate::denoising::Driver;
use crate::family::Family;
use crate::networks::Networks;
use crate::runner::Runner;
use crate::streaming::Streamer;
use crate::survey::{Needs, Survey};
use crate::text::{Encoders, Tokenizers};
use crate::vae::NO_ENCODER;
use crate::weights::{Listed, Part, Placed, Policy, Targets};
use crate::{AdapterReader, Error, Pipeline, Result, registry};

/// A checkpoint that is known to be whole and supported, with its weights still on disk.
pub struct Model {
    checkpoint: Checkpoint,
    family: Family<DryRun>,
    pub(crate) quantization: Quantization,
    info: ModelInfo,
    /// What an adapter may name.
    modules: Arc<Modules>,
    /// What an adapter can change on a rank that is alone.
    whole_targets: Arc<[Targets]>,
    pub(crate) adapter_room: AdapterRoom,
}

impl Model {
    /// Checks the configs, the shards, and the name and shape of every tensor in use. Reads only the files' headers.
    /// The networks that have `replacements` are read from those, whatever the `format`.
    pub fn open(
        folder: &Path,
        replacements: &Parts<PathBuf>,
        format: LoadFormat,
        quantization: &Quantization,
    ) -> Result<Self> {
        let folder = Folder::open(folder, replacements)?;
        let family = registry::configure::<DryRun>(&folder)?;
        let mut components = vec![family.conditioner.naming(), family.denoiser.naming(), family.vae.naming()];
        components.extend(family.pooler.as_ref().map(Part::naming));
        let checkpoint = Checkpoint::open(folder, &components, format)?;
        let policy = Policy::new(Topology::SINGLE, quantization)?;
        let Survey { shape, targets, has_encoder, encoder_fault, .. } =
            Survey::run(&family, &checkpoint, &policy, Device::Cuda)?;
        policy.check_exemptions()?;
        checkpoint.check_unused()?;
        let mut info = family.spec.info(shape);
        if !has_encoder {
            // The fault names files, so clients are not told of it.
            let (path, fault) = (&checkpoint.folder.path, encoder_fault.map(|fault| format!("{NO_ENCODER}. {fault}")));
            if info.images.references().is_some() {
                return Err(Error::file(path, fault.as_deref().unwrap_or(NO_ENCODER)));
            }
            if let Some(fault) = fault {
                checkpoint.folder.warn(path, format!("serving only text-to-image: {fault}"));
            }
            info.images = ImageUse::Refused(NO_ENCODER.into());
        }
        let modules = Modules::new(family.spec.name, &targets, family.denoiser.aliases);
        Ok(Self {
            checkpoint,
            info,
            family,
            quantization: quantization.clone(),
            modules: Arc::new(modules),
            whole_targets: Arc::new([targets]),
            adapter_room: AdapterRoom::default(),
        })
    }

    /// The same model, with some of each rank's memory kept for adapters.
    pub fn reserving_for_adapters(self, adapter_room: AdapterRoom) -> Self {
        Self { adapter_room, ..self }
    }

    /// A reader that [inspects](AdapterReader::inspect) adapters for all the ranks of `layout`.
    pub fn adapter_reader(&self, layout: DiffusionParallelConfig, device: Device) -> Result<AdapterReader> {
        if layout == DiffusionParallelConfig::SINGLE {
            return Ok(AdapterReader::new(self.modules.clone(), self.whole_targets.clone(), device));
        }
        // The first ranks have one of each tensor-parallel share.
        let targets = |index| {
            Ok(self.survey(&Policy::new(Topology { config: layout, index }, &self.quantization)?, device)?.targets)
        };
        let ranks = (0..layout.tensor_parallel_size).map(targets).collect::<Result<Vec<_>>>()?;
        Ok(AdapterReader::new(self.modules.clone(), ranks, device))
    }

    fn survey(&self, policy: &Rc<Policy>, device: Device) -> Result<Survey<'_>> {
        let mut survey = Survey::run(&self.family, &self.checkpoint, policy, device)?;
        let Needs { footprint, solo_footprint, .. } = &mut survey.needs;
        for footprint in solo_footprint.iter_mut().chain([footprint]) {
            footprint.overhead += self.adapter_room.cache_bytes;
        }
        Ok(survey)
    }

    /// The model's limits and recommended settings.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Whose defaults [`info`](Self::info) has, and why.
    pub fn defaults_origin(&self) -> &str {
        &self.family.spec.defaults_origin
    }

    /// The checkpoint's files that are in use, and what in it is ignored.
    pub fn findings(&self) -> Findings {
        self.checkpoint.folder.findings().clone()
    }

    /// What the busiest rank of `layout` needs of its device.
    pub fn needs(&self, layout: DiffusionParallelConfig, device: Device) -> Result<Needs> {
        self.needs_with(layout, device, &self.quantization)
    }

    /// What the rank at this place in a replica needs.
    pub(crate) fn needs_at(&self, topology: Topology, device: Device, with: &Quantization) -> Result<Needs> {
        Ok(self.survey(&Policy::new(topology, with)?, device)?.needs)
    }

    pub(crate) fn needs_with(
        &self,
        config: DiffusionParallelConfig,
        device: Device,
        with: &Quantization,
    ) -> Result<Needs> {
        // Rank 0 has the longest share of everything that is split, and gathers the picture.
        self.needs_at(Topology { config, index: 0 }, device, with)
    }

    /// Puts the rank's share of the weights on its device, and those that do not fit into the file `host_weights`, which
    /// the host's ranks share. `progress` is told the bytes loaded so far, and their total.
    pub fn load<B: Backend>(
        self,
        rank: Rank<B>,
        device: Device,
        settings: &MemorySettings,
        host_weights: &Path,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Box<dyn Pipeline>> {
        let (backend, checkpoint) = (&rank.backend, &self.checkpoint);
        let policy = Policy::new(rank.topology, &self.quantization)?;
        let Survey { weights, mut needs, .. } = self.survey(&policy, device)?;
        // The orchestrator admits jobs by the busiest rank's footprint, so every rank keeps room for its activations.
        let busiest = match rank.topology.index {
            0 => needs.footprint,
            _ => self.needs(rank.topology.config, device)?.footprint,
        };
        needs.footprint = Footprint { weights: needs.footprint.weights, ..busiest };
        backend.check(&needs.operations)?;
        let (fit, streamed) = self.place_on(backend, device, rank.topology.config, &needs, settings)?;
        backend.rehearse(&needs.operations)?;
        let family = registry::configure::<B>(&checkpoint.folder)?;
        let tokenizers = Tokenizers::open(&family.spec.prompts)?;

        let (bytes, done) = (needs.footprint.weights, AtomicUsize::new(0));
        let all_values: usize = weights.iter().flatten().map(|listed| listed.weight.values()).sum();
        let advance = |values| {
            let done = done.fetch_add(values, Ordering::Relaxed) + values;
            progress((done as f64 / all_values as f64 * bytes as f64) as u64, bytes);
        };
        let streamer = || Streamer::new(backend, &streamed, weights.iter().flatten(), host_weights, &advance);
        let streamer = (fit.streamed.total() > 0).then(streamer).transpose()?;
        let [conditioner, pooler, denoiser, vae] = &weights;
        let load = |listed| load_part(backend, listed, streamer.as_ref(), &advance);
        let conditioner = family.conditioner.assemble(checkpoint, &policy, load(conditioner)?)?;
        let pooler = family.pooler.map(|part| part.assemble(checkpoint, &policy, load(pooler)?)).transpose()?;
        let denoiser = family.denoiser.assemble(checkpoint, &policy, load(denoiser)?)?;
        let vae = family.vae.assemble(checkpoint, &policy, load(vae)?)?;
        let held = bytes - streamed.saved_bytes();
        tracing::info!("holding {} MiB of weights", held >> 20);

        // That footprint counts what CUDA's driver has taken, and every weight of the busiest rank as resident.
        let found = backend.device()?;
        let available = found.free_bytes.map_or(u64::MAX, |free| free + device.runtime_bytes() + held);
        let limit = available.min(settings.cap(found.total_bytes)).max(fit.bytes);
        let memory = (limit - held).saturating_add(busiest.weights);

        let driver = Driver::new(denoiser.network, denoiser.vectors);
        let encoders = Encoders { conditioner: conditioner.network, pooler: pooler.map(|built| built.network) };
        let networks = Networks::new(rank, encoders, driver, vae.network);
        let adapter_reader = AdapterReader::new(self.modules.clone(), vec![denoiser.targets], device);
        let runner = Runner::new(networks, family.spec, tokenizers, adapter_reader, memory)?;
        // Unmapping tens of gigabytes takes long enough to delay the first image.
        thread::spawn(move || drop(self));
        Ok(Box::new(runner))
    }
}

/// Loads those of one part's weights that `streamer` does not have.
fn load_part<B: Backend>(
    backend: &B,
    listed: &[Listed<'_>],
    streamer: Option<&Rc<Streamer<B::Tensor>>>,
    progress: &(dyn Fn(usize) + Sync),
) -> Result<Vec<Placed<B::Tensor>>> {
    let streamed: Vec<_> = listed.iter().map(|listed| streamer?.placed(listed)).collect();
    let resident = listed.iter().zip(&streamed).filter(|(_, streamed)| streamed.is_none());
    let resident: Vec<_> = resident.map(|(listed, _)| listed.weight.clone()).collect();
    let mut tensors = backend.load(&resident, progress)?.into_iter().map(Placed::Resident);
    Ok(streamed.into_iter().filter_map(|streamed| streamed.or_else(|| tensors.next())).collect())
}

#[cfg(test)]
mod tests {
    use omni_backend::Precision;
    use omni_core::Size;

    use super::*;
    use crate::streaming::UseLog;

    #[test]
    fn a_large_preview_takes_a_ninth_of_a_decodes_arithmetic_and_memory() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../demo/checkpoint");
        let Model { checkpoint, family, quantization, .. } =
            Model::open(&folder, &Parts::new(), LoadFormat::Dummy, &Quantization::default()).unwrap();
        let (dry, policy) = (DryRun::new(true), Policy::new(Topology::SINGLE, &quantization).unwrap());
        let vae = family.vae.survey(&checkpoint, &policy, &dry, &UseLog::default()).unwrap().0.network;
        let (rank, size) =
            (Rank::alone(dry.clone(), DiffusionParallelConfig::SINGLE), Size { width: 1024, height: 1024 });
        let patches = family.spec.latents.patches(size);
        let latents = dry.tensor(patches.count(), family.spec.latents.token_width(), Precision::Full);
        let [whole, preview] = [1, size.preview_divisor() as usize]
            .map(|divisor| dry.measure(|| vae.decode(&rank, &latents, patches, divisor)).unwrap().1);
        let shares = [preview.gemm_flops / whole.gemm_flops, preview.peak_bytes as f64 / whole.peak_bytes as f64];
        println!("a preview's shares of a decode's arithmetic and memory: {shares:.4?}");
        assert!(shares.iter().all(|&share| share < 1.0 / 9.0), "{shares:?}");
    }
}
