//! A loaded model at work on one rank, with the jobs in flight.
//!
//! Latents are small, so every rank keeps all of them and takes every sampler step itself. Only the networks' work is
//! shared out.

mod begin;
mod cfg_parallel;
mod job;
mod probe;
mod start_image;

use std::collections::HashMap;
use std::rc::Rc;

use omni_backend::{Backend, Fence, OpTime, Patches};
use omni_core::request::SamplingOptions;
use omni_core::{AdapterId, AdapterUse, Image, InputImage, Job, JobId, Size};

use self::job::RunningJob;
use crate::adapters::{Adapter, Adapters};
use crate::family::FamilySpec;
use crate::networks::Networks;
use crate::text::{PromptInput, Tokenizers};
use crate::{AdapterReader, Encoded, Error, HostAdapter, Pipeline, ProbeInput, ProbeOutput, Result};

pub(crate) struct Runner<B: Backend> {
    jobs: HashMap<JobId, RunningJob<B::Tensor>>,
    adapters: HashMap<AdapterId, Rc<Adapter<B::Tensor>>>,
    adapter_reader: AdapterReader,
    tokenizers: Tokenizers,
    spec: FamilySpec,
    /// See [`Pipeline::memory_bytes`].
    memory_bytes: u64,
    /// See [`omni_backend::DeviceInfo::resident_threads`].
    resident_threads: Option<usize>,
    networks: Networks<B>,
}

impl<B: Backend> Runner<B> {
    pub fn new(
        networks: Networks<B>,
        spec: FamilySpec,
        tokenizers: Tokenizers,
        adapter_reader: AdapterReader,
        memory_bytes: u64,
    ) -> Result<Self> {
        let resident_threads = networks.rank.backend.device()?.resident_threads;
        let (jobs, adapters) = (HashMap::new(), HashMap::new());
        Ok(Self { jobs, adapters, adapter_reader, tokenizers, spec, memory_bytes, resident_threads, networks })
    }

    fn backend(&self) -> &B {
        &self.networks.rank.backend
    }

    /// The conditioner's checked input for `prompt` and the `images` that go with it, and whether the prompt had to be cut.
    fn tokenize(&self, prompt: &str, images: &[InputImage], options: &SamplingOptions) -> Result<(PromptInput, bool)> {
        let (input, truncated) = PromptInput::new(&self.tokenizers, &self.spec.prompts, prompt, images, options)?;
        self.networks.check(&input)?;
        Ok((input, truncated))
    }

    fn adapters(&self, uses: &[AdapterUse]) -> Result<Adapters<B::Tensor>> {
        let find = |AdapterUse { id, scale }: &AdapterUse| match self.adapters.get(id) {
            Some(adapter) => Ok((adapter.clone(), *scale)),
            None => Err(Error::InvalidJob(format!("adapter {} is not loaded", id.0))),
        };
        Ok(Adapters::new(uses.iter().map(find).collect::<Result<Vec<_>>>()?))
    }

    fn patches(&self, size: Size) -> Result<Patches> {
        let (multiple, max) = (self.spec.latents.token_side() as u32, self.spec.max_size);
        let fits = |side: u32, max: u32| (1..=max).contains(&side) && side.is_multiple_of(multiple);
        if !fits(size.width, max.width) || !fits(size.height, max.height) {
            let problem =
                format!("the model cannot take {size}: use sides that are multiples of {multiple}, up to {max}");
            return Err(Error::InvalidJob(problem));
        }
        Ok(self.spec.latents.patches(size))
    }

    /// The decoded picture, on rank 0. For the `divisor`, see [`Vae::decode`](crate::vae::Vae::decode), and for `out`,
    /// [`Pipeline::decode`].
    fn image(&self, latents: &B::Tensor, patches: Patches, divisor: usize, out: &mut [u8]) -> Result<Option<Image>> {
        let Networks { vae, rank, .. } = &self.networks;
        let Some(picture) = vae.decode(rank, latents, patches, divisor)? else { return Ok(None) };
        let size = Size { width: picture.width as u32, height: picture.height as u32 };
        let bytes = 3 * size.pixels() as usize;
        // Filling the buffer with ones takes its page faults now, while the device is busy. Zeros would put them off.
        let mut own = vec![1; if bytes <= out.len() { 0 } else { bytes }];
        self.backend().pixels(&picture.values, out.get_mut(..bytes).unwrap_or(&mut own))?;
        Ok(Some(Image { size, rgb: own.into() }))
    }
}

impl<B: Backend> Pipeline for Runner<B> {
    fn set_solo(&mut self, solo: bool) {
        self.networks.set_solo(solo);
    }

    fn encode(&mut self, jobs: &[(JobId, Job)]) -> Result<Encoded> {
        self.begin(jobs)
    }

    fn step(&mut self, ids: &[JobId]) -> Result<Vec<JobId>> {
        let running = |id: &JobId| self.jobs.get(id).filter(|job| job.has_steps_left()).ok_or(Error::UnknownJob(*id));
        let jobs = ids.iter().map(running).collect::<Result<Vec<_>>>()?;
        let outputs = cfg_parallel::predict(&mut self.networks, &jobs)?;
        let shortened = cfg_parallel::shortened(&self.networks.rank, &jobs)?;
        for (id, outputs) in ids.iter().zip(outputs) {
            let job = self.jobs.get_mut(id).expect("the job was found above");
            job.advance(&self.networks.rank.backend, &self.spec, &outputs)?;
        }
        Ok(shortened.into_iter().map(|place| ids[place]).collect())
    }

    fn preview(&mut self, id: JobId) -> Result<Option<Image>> {
        let job = self.jobs.get(&id).ok_or(Error::UnknownJob(id))?;
        let Patches { rows, cols, side } = job.patches;
        let divisor = self.spec.latents.size(rows * side, cols * side).preview_divisor();
        self.image(&job.predicted_latents(self.backend(), &self.spec)?, job.patches, divisor as usize, &mut [])
    }

    fn decode(&mut self, id: JobId, out: &mut [u8]) -> Result<Option<Image>> {
        let job = self.jobs.remove(&id).ok_or(Error::UnknownJob(id))?;
        let image = self.image(&job.latents, job.patches, 1, out);
        drop(job);
        self.networks.driver.trim_cache();
        image
    }

    fn forget(&mut self, id: JobId) {
        self.jobs.remove(&id);
        self.networks.driver.trim_cache();
    }

    fn adapter_reader(&self) -> AdapterReader {
        self.adapter_reader.clone()
    }

    fn load_adapter(&mut self, id: AdapterId, adapter: HostAdapter) -> Result<()> {
        self.adapters.insert(id, Rc::new(adapter.load(self.backend(), id)?));
        Ok(())
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.networks.driver.forget_adapter(id);
        self.adapters.remove(&id);
    }

    fn fence(&self) -> Result<Fence> {
        Ok(self.backend().fence()?)
    }

    fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    fn peak_bytes(&self) -> u64 {
        self.backend().peak_bytes() as u64
    }

    fn pin(&self, memory: &mut [u8]) {
        self.backend().pin(memory);
    }

    fn take_profile(&mut self) -> Result<Vec<OpTime>> {
        Ok(self.backend().take_profile()?)
    }

    fn probe(&mut self, input: &ProbeInput) -> Result<ProbeOutput> {
        self.run_stages(input)
    }
}
