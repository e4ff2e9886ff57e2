//! A loaded model at work on one rank: the jobs in flight, and the Euler loop that moves any of them on by a step.
//!
//! Latents are small, so every rank keeps all of them and takes every sampler step itself. Only forward passes are
//! shared out. With CFG parallelism, a job's two branches run on the replica's two halves, which then swap outputs;
//! jobs without guidance go to the halves in turn.

use std::collections::HashMap;
use std::num::NonZero;
use std::thread;

use lru::LruCache;
use omni_backend::{Backend, FeatureMap, Fence, OpTime, Packing, Patches, Precision, Tensor};
use omni_core::{Guidance, Image, Job, JobId, ModelInfo, Size};
use omni_parallel::{Activations, Rank, Strip, decode_tiles};

use crate::family::{Family, Pass};
use crate::sampling::{self, LatentSpace};
use crate::text::Tokenizer;
use crate::timesteps::{self, Timesteps};
use crate::{Encoded, Error, Pipeline, ProbeInput, ProbeOutput, Result};

/// The prompts whose embeddings are kept: 120 MB at most for a published model.
const CACHED_PROMPTS: NonZero<usize> = NonZero::new(32).unwrap();
/// Memory that no image may count on: the libraries' kernels and scratch space, cached prompts and paused jobs.
const RESERVED_BYTES: usize = 1 << 30;

/// A job on its way from noise to a picture.
struct Trajectory<T, C> {
    patches: Patches,
    latents: T,
    sigmas: Vec<f32>,
    step: usize,
    guidance: Option<Guidance>,
    /// The prompt's, and then the negative prompt's. `None` for one that the replica's other half runs.
    conditions: Vec<Option<C>>,
    /// The DiT's guided output in the last step.
    output: Option<T>,
}

impl<T, C> Trajectory<T, C> {
    /// The guidance of the next step.
    fn guidance(&self) -> Option<&Guidance> {
        let time = f64::from(sampling::time(self.sigmas[self.step]));
        self.guidance.as_ref().filter(|guidance| time <= guidance.truncation)
    }

    /// The conditions of the next step.
    fn branches(&self) -> &[Option<C>] {
        &self.conditions[..if self.guidance().is_some() { 2 } else { 1 }]
    }
}

type ConditionOf<B, F> = <F as Family>::Condition<<B as Backend>::Tensor>;
type TrajectoryOf<B, F> = Trajectory<<B as Backend>::Tensor, ConditionOf<B, F>>;
/// A job under its prompt or its negative prompt.
type BranchOf<'a, B, F> = (&'a TrajectoryOf<B, F>, &'a ConditionOf<B, F>);

pub(crate) struct Runner<B: Backend, F: Family> {
    jobs: HashMap<JobId, TrajectoryOf<B, F>>,
    embeddings: LruCache<Vec<u32>, B::Tensor>,
    timesteps: Timesteps<B::Tensor>,
    networks: F::Networks<B::Tensor>,
    tokenizer: Tokenizer,
    space: LatentSpace,
    info: ModelInfo,
    resident_threads: Option<usize>,
    family: F,
    rank: Rank<B>,
}

/// The bytes that a rank needs beside its weights and its [`Activations`].
pub(crate) fn reserved_bytes(family: &impl Family, info: &ModelInfo, value_bytes: usize) -> usize {
    RESERVED_BYTES.min((info.shape.split_weights + info.shape.whole_weights) * value_bytes)
        + timesteps::KEPT * family.timestep_width() * value_bytes
}

impl<B: Backend, F: Family> Runner<B, F> {
    pub fn new(
        rank: Rank<B>,
        family: F,
        info: ModelInfo,
        networks: F::Networks<B::Tensor>,
        tokenizer: Tokenizer,
    ) -> Result<Self> {
        let (space, resident_threads) = (family.latent_space(), rank.backend.device()?.resident_threads);
        let (jobs, embeddings, timesteps) = (HashMap::new(), LruCache::new(CACHED_PROMPTS), Timesteps::new());
        Ok(Self { jobs, embeddings, timesteps, networks, tokenizer, space, info, resident_threads, family, rank })
    }

    /// The tokens of `prompt`, and whether they had to be cut.
    fn tokenize(&self, prompt: &str) -> Result<(Vec<u32>, bool)> {
        let mut tokens = self.tokenizer.encode(&F::template(prompt))?;
        let truncated = tokens.len() > self.info.max_prompt_tokens;
        tokens.truncate(self.info.max_prompt_tokens);
        F::check_tokens(&self.networks, &tokens)?;
        Ok((tokens, truncated))
    }

    fn embed(&mut self, tokens: Vec<u32>) -> Result<B::Tensor> {
        self.embeddings.try_get_or_insert(tokens.clone(), || F::embed(&self.networks, &self.rank, &tokens)).cloned()
    }

    fn patches(&self, size: Size) -> Result<Patches> {
        let (multiple, max) = (self.info.size_multiple, self.info.max_size);
        let fits = |side: u32, max: u32| (1..=max).contains(&side) && side.is_multiple_of(multiple);
        if !fits(size.width, max.width) || !fits(size.height, max.height) {
            let problem = format!("cannot generate {size}: use sides that are multiples of {multiple}, up to {max}");
            return Err(Error::InvalidJob(problem));
        }
        Ok(self.space.patches(size))
    }

    /// Copies in latents that are laid out as torch has them.
    fn upload_latents(&self, latents: &[f32], patches: Patches) -> Result<B::Tensor> {
        let tokens = self.space.patchify(latents, patches);
        Ok(self.rank.backend.upload(&tokens, self.space.token_width(), Precision::Full)?)
    }

    fn start(&mut self, id: JobId, job: &Job) -> Result<Encoded> {
        let (patches, halves) = (self.patches(job.size)?, self.rank.topology.cfg());
        let prompts =
            std::iter::once(&job.prompt).chain(job.guidance.as_ref().map(|guidance| &guidance.negative_prompt));
        let prompts = prompts.map(|prompt| self.tokenize(prompt)).collect::<Result<Vec<_>>>()?;
        let encoded = Encoded { prompt_truncated: prompts.iter().any(|(_, truncated)| *truncated) };
        let (space, resident_threads) = (self.space, self.resident_threads);
        let noise = move || {
            let noise =
                sampling::noise(job.generator, job.seed, patches.count() * space.token_width(), resident_threads);
            noise.map(|noise| space.patchify(&noise, patches))
        };
        let condition = |(branch, (tokens, _)): (usize, (Vec<u32>, _))| {
            if (id.0 as usize + branch) % halves.size != halves.me {
                return Ok(None);
            }
            let embedding = self.embed(tokens)?;
            F::condition(&self.networks, &self.rank, &embedding, patches).map(Some)
        };
        // Drawing the noise takes the host as long as the prompts take a GPU.
        let (conditions, noise) = thread::scope(|scope| {
            let noise = scope.spawn(noise);
            let conditions = prompts.into_iter().enumerate().map(condition).collect::<Result<Vec<_>>>();
            (conditions, noise.join().expect("drawing noise does not panic"))
        });
        let (conditions, sigmas) = (conditions?, self.family.sigmas(job.steps as usize, patches));
        let latents = self.rank.backend.upload(&noise?, space.token_width(), Precision::Full)?;
        let guidance = job.guidance.clone();
        self.jobs.insert(id, Trajectory { patches, latents, sigmas, step: 0, guidance, conditions, output: None });
        Ok(encoded)
    }

    /// One packed pass.
    fn forward(&self, branches: &[BranchOf<'_, B, F>]) -> Result<Vec<B::Tensor>> {
        let (rank, networks) = (&self.rank, &self.networks);
        let timesteps = rank.backend.blank(branches.len(), self.family.timestep_width(), Precision::Model)?;
        let mut passes = Vec::with_capacity(branches.len());
        for (index, &(job, condition)) in branches.iter().enumerate() {
            let schedule = &job.sigmas[..job.sigmas.len() - 1];
            let row = self.timesteps.get(schedule, job.step, |sigmas| F::timesteps(networks, rank, sigmas))?;
            // Copied at once, so that no pass keeps alive what the cache has let go.
            rank.backend.copy(&[(timesteps.slice_rows(index..index + 1), row)])?;
            passes.push(Pass { latents: &job.latents, condition });
        }
        F::predict(networks, rank, &passes, &timesteps)
    }

    /// The DiT's output for every branch of `jobs`, in order, wherever it is computed.
    fn predict(&self, jobs: &[&TrajectoryOf<B, F>]) -> Result<Vec<B::Tensor>> {
        let branches =
            || jobs.iter().flat_map(|job| job.branches().iter().map(move |condition| (job, condition.as_ref())));
        let own: Vec<_> = branches().filter_map(|(job, own)| Some((*job, own?))).collect();
        let mut computed = Vec::new();
        for branches in own.chunks(Packing::MAX_SEQUENCES) {
            computed.extend(self.forward(branches)?);
        }
        let halves = self.rank.topology.cfg();
        if halves.size == 1 {
            return Ok(computed);
        }

        let (mut computed, mut outputs, mut sends, mut receives) =
            (computed.into_iter(), Vec::new(), Vec::new(), Vec::new());
        for (job, condition) in branches() {
            let (output, messages) = match condition {
                Some(_) => (computed.next().expect("each pass has an output"), &mut sends),
                None => {
                    (self.rank.backend.blank(job.latents.rows(), job.latents.cols(), Precision::Model)?, &mut receives)
                }
            };
            messages.push((halves.after(1), output.clone()));
            outputs.push(output);
        }
        self.rank.exchange(halves, sends, receives)?;
        self.rank.wait()?;
        Ok(outputs)
    }

    fn advance(&mut self, ids: &[JobId]) -> Result<()> {
        let running = |id: &JobId| self.jobs.get(id).filter(|job| job.step + 1 < job.sigmas.len());
        let jobs = ids.iter().map(|id| running(id).ok_or(Error::UnknownJob(*id))).collect::<Result<Vec<_>>>()?;
        let (backend, mut outputs) = (&self.rank.backend, self.predict(&jobs)?.into_iter());
        let mut next_output = || outputs.next().expect("each branch has an output");
        let mut advanced = Vec::with_capacity(jobs.len());
        for job in jobs {
            let mut output = next_output();
            if let Some(guidance) = job.guidance() {
                output = F::guide(backend, &output, &next_output(), guidance)?;
            }
            let stride = job.sigmas[job.step + 1] - job.sigmas[job.step];
            advanced.push((backend.add_scaled(&job.latents, &output, F::VELOCITY_SIGN * stride)?, output));
        }
        for (id, (latents, output)) in ids.iter().zip(advanced) {
            let job = self.jobs.get_mut(id).expect("found above");
            (job.latents, job.output, job.step) = (latents, Some(output), job.step + 1);
        }
        Ok(())
    }

    /// The decoded picture, on rank 0.
    fn picture(&self, latents: &B::Tensor, patches: Patches) -> Result<Option<FeatureMap<B::Tensor>>> {
        let (rank, networks) = (&self.rank, &self.networks);
        let Some(group) = rank.topology.vae() else { return Ok(None) };
        let latents = F::unpatchify(networks, &rank.backend, latents, patches)?;
        let decoder = |strip: &Strip<'_, B>, x| F::decode(networks, strip, x);
        if rank.topology.config.vae_use_tiling {
            return decode_tiles(rank, group, self.family.tiling(), &latents, decoder);
        }
        Strip::decode(rank, group, &latents, decoder)
    }

    fn image(&self, latents: &B::Tensor, patches: Patches) -> Result<Option<Image>> {
        let Some(picture) = self.in_step(self.picture(latents, patches))? else { return Ok(None) };
        let size = Size { width: picture.width as u32, height: picture.height as u32 };
        Ok(Some(Image { size, rgb: self.rank.backend.pixels(&picture.values)? }))
    }

    /// A rank that gives up in the middle of shared work leaves the others waiting, so its replica must start again.
    fn in_step<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(Error::Backend(error)) if self.rank.topology.config.replica_ranks() > 1 => {
                Err(omni_backend::Error::Device(error.to_string()).into())
            }
            outcome => outcome,
        }
    }
}

impl<B: Backend, F: Family> Pipeline for Runner<B, F> {
    fn encode(&mut self, id: JobId, job: &Job) -> Result<Encoded> {
        let outcome = self.start(id, job);
        self.in_step(outcome)
    }

    fn step(&mut self, ids: &[JobId]) -> Result<()> {
        let outcome = self.advance(ids);
        self.in_step(outcome)
    }

    fn preview(&mut self, id: JobId) -> Result<Option<Image>> {
        let job = self.jobs.get(&id).ok_or(Error::UnknownJob(id))?;
        let Some(output) = &job.output else { return self.image(&job.latents, job.patches) };
        let rest = self.rank.backend.add_scaled(&job.latents, output, -F::VELOCITY_SIGN * job.sigmas[job.step]);
        self.image(&self.in_step(rest.map_err(Error::from))?, job.patches)
    }

    fn decode(&mut self, id: JobId) -> Result<Option<Image>> {
        let job = self.jobs.remove(&id).ok_or(Error::UnknownJob(id))?;
        self.image(&job.latents, job.patches)
    }

    fn forget(&mut self, id: JobId) {
        self.jobs.remove(&id);
    }

    fn fence(&self) -> Result<Fence> {
        Ok(self.rank.backend.fence()?)
    }

    fn max_pixels(&self) -> Result<u64> {
        let device = self.rank.backend.device()?;
        let Some(free) = device.free_bytes else { return Ok(u64::MAX) };
        let room = free.saturating_sub(reserved_bytes(&self.family, &self.info, device.value_bytes));
        Ok(Activations::new(&self.info.shape, &self.rank.topology.config).pixels((room / device.value_bytes) as f64))
    }

    fn peak_bytes(&self) -> u64 {
        self.rank.backend.peak_bytes() as u64
    }

    fn take_profile(&mut self) -> Result<Vec<OpTime>> {
        Ok(self.rank.backend.take_profile()?)
    }

    fn probe(&mut self, input: &ProbeInput) -> Result<ProbeOutput> {
        let embedding = self.embed(self.tokenize(&input.prompt)?.0)?;
        let (rank, backend, networks) = (&self.rank, &self.rank.backend, &self.networks);
        let size = self.space.size(input.latent_height, input.latent_width);
        let patches = self.patches(size)?;
        let (width, count) = (embedding.cols(), patches.count() * self.space.token_width());
        if input.embedding_width != width || input.noisy.len() != count || input.clean.len() != count {
            let channels = self.space.channels;
            let problem = format!("this model takes embeddings {width} wide and latents of {channels} channels");
            return Err(Error::InvalidJob(problem));
        }

        let given = backend.upload(&input.embedding, width, Precision::Model)?;
        let (condition, latents) =
            (&F::condition(networks, rank, &given, patches)?, &self.upload_latents(&input.noisy, patches)?);
        let timesteps = F::timesteps(networks, rank, &[input.sigma])?;
        let output = F::predict(networks, rank, &[Pass { latents, condition }], &timesteps[0])?;
        let velocity: Vec<f32> = backend.download(&output[0])?.iter().map(|x| x * F::VELOCITY_SIGN).collect();
        let picture = self.picture(&self.upload_latents(&input.clean, patches)?, patches)?;
        Ok(ProbeOutput {
            embedding: backend.download(&embedding)?,
            velocity: self.space.unpatchify(&velocity, patches),
            size,
            rgb: backend.download(&picture.expect("only rank 0 is probed").values.slice_cols(0..3))?,
        })
    }
}
