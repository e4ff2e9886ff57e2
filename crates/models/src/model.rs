//! From a folder to a pipeline: which family it holds, whether it is whole, and loading it.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use omni_backend::{Backend, Weight};
use omni_core::{DiffusionParallelConfig, LoadFormat, ModelInfo, Quantization};
use omni_parallel::{Activations, Rank, Topology};
use serde::Deserialize;

use crate::checkpoint::{Checkpoint, Components, Config, read_config};
use crate::family::Family;
use crate::qwen_image::QwenImage;
use crate::runner::{Runner, reserved_bytes};
use crate::text::Tokenizer;
use crate::z_image::ZImage;
use crate::{Error, Pipeline, Result};

/// The memory of a token's query, key and value in 8 bits, in values for each of the DiT's features.
const QUANTIZED_WIDTHS: f64 = 1.6;

/// The registry: runs `task` for the family that `model_index.json` names.
fn for_family<T: Task>(model_index: &Path, task: T) -> Result<T::Output> {
    match read_config::<ModelIndex>(model_index)?.class.as_str() {
        "QwenImagePipeline" => task.run::<QwenImage>(),
        "ZImagePipeline" => task.run::<ZImage>(),
        other => Err(Error::file(
            model_index,
            format!(
                "the architecture `{other}` is not supported; use a ZImagePipeline or QwenImagePipeline checkpoint"
            ),
        )),
    }
}

#[derive(Deserialize)]
struct ModelIndex {
    #[serde(rename = "_class_name")]
    class: String,
}

impl Config for ModelIndex {}

/// A closure that is generic over the family.
trait Task {
    type Output;

    fn run<F: Family>(self) -> Result<Self::Output>;
}

/// Refuses a `model_index.json` whose architecture is not implemented, so that its weights need not be fetched.
pub fn check_architecture(model_index: &Path) -> Result<()> {
    struct Recognise;
    impl Task for Recognise {
        type Output = ();

        fn run<F: Family>(self) -> Result<()> {
            Ok(())
        }
    }
    for_family(model_index, Recognise)
}

/// A checkpoint that is known to be whole and supported, with its weights still on disk.
pub struct Model {
    checkpoint: Checkpoint,
    info: ModelInfo,
}

impl Model {
    /// Checks the configs, the shards, and the name and shape of every tensor in use. Reads only the files' headers.
    pub fn open(folder: &Path, format: LoadFormat, quantization: &Quantization) -> Result<Self> {
        struct Open<'a>(&'a Path, LoadFormat, &'a Quantization);
        impl Task for Open<'_> {
            type Output = Model;

            fn run<F: Family>(self) -> Result<Model> {
                let family = F::configure(self.0)?;
                let checkpoint = Checkpoint::open(self.0, self.1, self.2)?;
                let held = |tensor_parallel_size, index| -> Result<usize> {
                    let config = DiffusionParallelConfig { tensor_parallel_size, ..DiffusionParallelConfig::SINGLE };
                    let weights = survey(&family, &checkpoint, Topology { config, index })?;
                    Ok(weights.iter().map(|weight| weight.bytes(2) / 2).sum())
                };
                // Two halves together hold the split weights once and the others twice.
                let (mut info, all) = (family.info(), held(1, 0)?);
                info.shape.whole_weights = (held(2, 0)? + held(2, 1)? - all).min(all);
                info.shape.split_weights = all - info.shape.whole_weights;
                info.shape.tile_pixels = (family.tiling().side * family.tiling().upscale).pow(2);
                checkpoint.fp8.iter().try_for_each(|exemptions| exemptions.check_used())?;
                Tokenizer::check(self.0)?;
                Ok(Model { checkpoint, info })
            }
        }
        let model_index = folder.join("model_index.json");
        if !model_index.exists() {
            let problem = "there is no model_index.json here; name the top folder of a diffusers checkpoint";
            return Err(Error::file(folder, problem));
        }
        for_family(&model_index, Open(folder, format, quantization))
    }

    /// Whether the DiT attends [in 8 bits](Backend::quantized_attention). By default it does not.
    pub fn quantize_attention(mut self, wanted: bool) -> Self {
        self.checkpoint.quantize_attention = wanted;
        self
    }

    /// The model's limits and recommended settings.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Puts this rank's share of the weights on its device. `progress` hears the bytes loaded so far and their total.
    pub fn load<B: Backend>(self, rank: Rank<B>, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Box<dyn Pipeline>> {
        let model_index = self.checkpoint.folder.join("model_index.json");
        for_family(&model_index, Load { model: self, rank, progress })
    }
}

/// Every weight that `family` asks for on one rank, in order.
fn survey<'a, F: Family>(family: &F, checkpoint: &'a Checkpoint, topology: Topology) -> Result<Vec<Weight<'a>>> {
    let list = RefCell::new(Vec::new());
    family.networks(&Components::new(checkpoint, topology, &|weight| list.borrow_mut().push(weight)))?;
    Ok(list.into_inner())
}

struct Load<'a, B: Backend> {
    model: Model,
    rank: Rank<B>,
    progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<B: Backend> Task for Load<'_, B> {
    type Output = Box<dyn Pipeline>;

    fn run<F: Family>(self) -> Result<Self::Output> {
        let Self { model: Model { checkpoint, mut info }, rank, progress } = self;
        let family = F::configure(&checkpoint.folder)?;
        let weights = survey(&family, &checkpoint, rank.topology)?;
        let device = rank.backend.device()?;
        checkpoint.check_device(&device)?;
        if checkpoint.quantize_attention {
            rank.backend.check_quantized_attention(info.shape.width / info.shape.heads)?;
            info.shape.step_values_per_pixel +=
                QUANTIZED_WIDTHS * info.shape.width as f64 / f64::from(info.size_multiple.pow(2));
        }
        let bytes: usize = weights.iter().map(|weight| weight.bytes(device.value_bytes)).sum();
        let activations = Activations::new(&info.shape, &rank.topology.config).values(info.defaults.size.pixels());
        let needed =
            bytes + reserved_bytes(&family, &info, device.value_bytes) + activations as usize * device.value_bytes;
        if let Some(free) = device.free_bytes.filter(|&free| free < needed) {
            return Err(Error::TooLarge { device: device.name, needed, free });
        }
        let tokenizer = Tokenizer::open(&checkpoint.folder)?;

        let (done, all) = (AtomicUsize::new(0), weights.iter().map(Weight::values).sum::<usize>());
        let advance = |values| {
            let done = done.fetch_add(values, Ordering::Relaxed) + values;
            progress((done as f64 / all as f64 * bytes as f64) as u64, bytes as u64);
        };
        let tensors = RefCell::new(rank.backend.load(&weights, &advance)?.into_iter());
        let next = |_| tensors.borrow_mut().next().expect("a network asks for the same weights each time");
        let networks = family.networks(&Components::new(&checkpoint, rank.topology, &next))?;

        // Unmapping tens of gigabytes takes long enough to delay the first image.
        thread::spawn(move || drop(checkpoint));
        Ok(Box::new(Runner::new(rank, family, info, networks, tokenizer)?))
    }
}
