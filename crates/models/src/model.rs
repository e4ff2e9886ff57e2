//! From a folder to a pipeline: which family it holds, whether it is whole, and loading it.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use omni_backend::{Backend, Weight};
use omni_core::ModelInfo;
use serde::Deserialize;

use crate::checkpoint::{Checkpoint, Components, Config, read_config};
use crate::family::Family;
use crate::pipeline::Runner;
use crate::text::Tokenizer;
use crate::z_image::ZImage;
use crate::{Error, Pipeline, Result};

/// The registry: runs `task` for the family that `model_index.json` names.
fn for_family<T: Task>(model_index: &Path, task: T) -> Result<T::Output> {
    match read_config::<ModelIndex>(model_index)?.class.as_str() {
        "ZImagePipeline" => task.run::<ZImage>(),
        other => Err(Error::file(
            model_index,
            format!("the architecture `{other}` is not supported; use a ZImagePipeline checkpoint"),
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
    pub fn open(folder: &Path) -> Result<Self> {
        struct Open<'a>(&'a Path);
        impl Task for Open<'_> {
            type Output = Model;

            fn run<F: Family>(self) -> Result<Model> {
                let family = F::configure(self.0)?;
                let checkpoint = Checkpoint::open(self.0)?;
                survey(&family, &checkpoint)?;
                Tokenizer::locate(self.0)?;
                Ok(Model { checkpoint, info: family.info() })
            }
        }
        let model_index = folder.join("model_index.json");
        if !model_index.exists() {
            let problem = "there is no model_index.json here; name the top folder of a diffusers checkpoint";
            return Err(Error::file(folder, problem));
        }
        for_family(&model_index, Open(folder))
    }

    /// The model's limits and recommended settings.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Puts the weights on `backend`. `progress` hears the bytes loaded so far and their total.
    pub fn load<B: Backend>(self, backend: B, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Box<dyn Pipeline>> {
        let model_index = self.checkpoint.folder.join("model_index.json");
        for_family(&model_index, Load { checkpoint: self.checkpoint, backend, progress })
    }
}

/// Every weight that `family` asks for, in order.
fn survey<'a, F: Family>(family: &F, checkpoint: &'a Checkpoint) -> Result<Vec<Weight<'a>>> {
    let list = RefCell::new(Vec::new());
    family.networks(&Components::new(checkpoint, &|weight| list.borrow_mut().push(weight)))?;
    Ok(list.into_inner())
}

struct Load<'a, B> {
    checkpoint: Checkpoint,
    backend: B,
    progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<B: Backend> Task for Load<'_, B> {
    type Output = Box<dyn Pipeline>;

    fn run<F: Family>(self) -> Result<Self::Output> {
        let Self { checkpoint, backend, progress } = self;
        let family = F::configure(&checkpoint.folder)?;
        let weights = survey(&family, &checkpoint)?;
        let device = backend.device()?;
        let needed = weights.iter().map(Weight::values).sum::<usize>() * device.value_bytes;
        if let Some(free) = device.free_bytes.filter(|&free| free < needed) {
            return Err(Error::TooLarge { device: device.name, needed, free });
        }

        let done = AtomicUsize::new(0);
        let advance = |values| {
            let done = done.fetch_add(values, Ordering::Relaxed) + values;
            progress((done * device.value_bytes) as u64, needed as u64);
        };
        let (tensors, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::open(&checkpoint.folder));
            (backend.load(&weights, &advance), tokenizer.join().expect("reading a tokenizer does not panic"))
        });
        let tensors = RefCell::new(tensors?.into_iter());
        let next = |_| tensors.borrow_mut().next().expect("a network asks for the same weights each time");
        let networks = family.networks(&Components::new(&checkpoint, &next))?;

        // Unmapping tens of gigabytes takes long enough to delay the first image.
        thread::spawn(move || drop(checkpoint));
        Ok(Box::new(Runner::new(backend, family, networks, tokenizer?)?))
    }
}
