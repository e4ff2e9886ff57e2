//! A loaded model at work: the jobs in flight, and the Euler loop that moves any of them on by a step.

use std::collections::HashMap;

use omni_backend::{Backend, Fence, OpTime, Packing, Patches, Precision, Tensor};
use omni_core::{Guidance, Image, Job, JobId, ModelInfo, Size};

use crate::family::{Family, Pass};
use crate::sampling::{self, LatentSpace};
use crate::text::Tokenizer;
use crate::{Error, ProbeInput, ProbeOutput, Result};

/// A model on a device. On a GPU, calls only enqueue their work unless they say that they wait.
pub trait Pipeline {
    /// Starts a job: encodes its prompts and draws its noise.
    fn encode(&mut self, id: JobId, job: &Job) -> Result<Encoded>;

    /// Takes the next step of each job, all in one packed pass. Jobs may differ in every respect.
    fn step(&mut self, ids: &[JobId]) -> Result<()>;

    /// Ends a job, and waits for its picture.
    fn decode(&mut self, id: JobId) -> Result<Image>;

    /// Frees a job, if it is running.
    fn forget(&mut self, id: JobId);

    /// Marks the work enqueued so far.
    fn fence(&self) -> Result<Fence>;

    /// See [`Backend::take_profile`].
    fn take_profile(&mut self) -> Result<Vec<OpTime>>;

    /// Runs the text encoder, the DiT and the VAE each on an input of its own, and waits for their outputs.
    fn probe(&mut self, input: &ProbeInput) -> Result<ProbeOutput>;
}

/// What became of a job's prompts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoded {
    /// Whether the prompt or the negative prompt was cut to the model's length.
    pub prompt_truncated: bool,
}

/// A job on its way from noise to a picture.
struct Trajectory<T, C> {
    patches: Patches,
    latents: T,
    sigmas: Vec<f32>,
    step: usize,
    positive: C,
    negative: Option<(C, Guidance)>,
}

impl<T: Tensor, C> Trajectory<T, C> {
    /// The negative branch, if the next step is guided.
    fn guidance(&self) -> Option<&(C, Guidance)> {
        let time = f64::from(sampling::time(self.sigmas[self.step]));
        self.negative.as_ref().filter(|(_, guidance)| time <= guidance.truncation)
    }

    fn passes(&self) -> impl Iterator<Item = Pass<'_, T, C>> {
        let conditions = std::iter::once(&self.positive).chain(self.guidance().map(|(negative, _)| negative));
        conditions.map(|condition| Pass { latents: &self.latents, condition, sigma: self.sigmas[self.step] })
    }
}

type TrajectoryOf<B, F> = Trajectory<<B as Backend>::Tensor, <F as Family>::Condition<<B as Backend>::Tensor>>;

pub(crate) struct Runner<B: Backend, F: Family> {
    jobs: HashMap<JobId, TrajectoryOf<B, F>>,
    networks: F::Networks<B::Tensor>,
    tokenizer: Tokenizer,
    space: LatentSpace,
    info: ModelInfo,
    resident_threads: Option<usize>,
    family: F,
    backend: B,
}

impl<B: Backend, F: Family> Runner<B, F> {
    pub fn new(backend: B, family: F, networks: F::Networks<B::Tensor>, tokenizer: Tokenizer) -> Result<Self> {
        let (space, info) = (family.latent_space(), family.info());
        let resident_threads = backend.device()?.resident_threads;
        Ok(Self { jobs: HashMap::new(), networks, tokenizer, space, info, resident_threads, family, backend })
    }

    /// The embedding of `prompt`, and whether it had to be cut.
    fn embed(&self, prompt: &str) -> Result<(B::Tensor, bool)> {
        let tokens = self.tokenizer.encode(&F::template(prompt))?;
        let kept = &tokens[..tokens.len().min(self.info.max_prompt_tokens)];
        Ok((F::embed(&self.networks, &self.backend, kept)?, kept.len() < tokens.len()))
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
        Ok(self.backend.upload(&self.space.patchify(latents, patches), self.space.token_width(), Precision::Full)?)
    }
}

impl<B: Backend, F: Family> Pipeline for Runner<B, F> {
    fn encode(&mut self, id: JobId, job: &Job) -> Result<Encoded> {
        let patches = self.patches(job.size)?;
        let mut prompt_truncated = false;
        let mut condition = |prompt| {
            let (embedding, truncated) = self.embed(prompt)?;
            prompt_truncated |= truncated;
            F::condition(&self.networks, &self.backend, &embedding, patches)
        };
        let positive = condition(&job.prompt)?;
        let negative = match &job.guidance {
            Some(guidance) => Some((condition(&guidance.negative_prompt)?, guidance.clone())),
            None => None,
        };
        // Drawn last, while a GPU is busy with the prompts.
        let count = patches.count() * self.space.token_width();
        let noise = sampling::noise(job.generator, job.seed, count, self.resident_threads)?;
        let latents = self.upload_latents(&noise, patches)?;
        let sigmas = self.family.sigmas(job.steps as usize);
        self.jobs.insert(id, Trajectory { patches, latents, sigmas, step: 0, positive, negative });
        Ok(Encoded { prompt_truncated })
    }

    fn step(&mut self, ids: &[JobId]) -> Result<()> {
        let running = |id: &JobId| self.jobs.get(id).filter(|job| job.step + 1 < job.sigmas.len());
        let jobs = ids.iter().map(|id| running(id).ok_or(Error::UnknownJob(*id))).collect::<Result<Vec<_>>>()?;
        let passes: Vec<_> = jobs.iter().flat_map(|job| job.passes()).collect();
        let mut outputs = Vec::with_capacity(passes.len());
        for passes in passes.chunks(Packing::MAX_SEQUENCES) {
            outputs.extend(F::predict(&self.networks, &self.backend, passes)?);
        }

        let mut outputs = outputs.into_iter();
        let mut next_output = || outputs.next().expect("each pass has an output");
        let mut advanced = Vec::with_capacity(jobs.len());
        for job in jobs {
            let mut output = next_output();
            if let Some((_, guidance)) = job.guidance() {
                output = F::guide(&self.backend, &output, &next_output(), guidance)?;
            }
            let stride = job.sigmas[job.step + 1] - job.sigmas[job.step];
            advanced.push(self.backend.add_scaled(&job.latents, &output, F::VELOCITY_SIGN * stride)?);
        }
        for (id, latents) in ids.iter().zip(advanced) {
            let job = self.jobs.get_mut(id).expect("found above");
            (job.latents, job.step) = (latents, job.step + 1);
        }
        Ok(())
    }

    fn decode(&mut self, id: JobId) -> Result<Image> {
        let job = self.jobs.remove(&id).ok_or(Error::UnknownJob(id))?;
        let picture = F::decode(&self.networks, &self.backend, &job.latents, job.patches)?;
        let size = Size { width: picture.width as u32, height: picture.height as u32 };
        Ok(Image { size, rgb: self.backend.pixels(&picture.values)? })
    }

    fn forget(&mut self, id: JobId) {
        self.jobs.remove(&id);
    }

    fn fence(&self) -> Result<Fence> {
        Ok(self.backend.fence()?)
    }

    fn take_profile(&mut self) -> Result<Vec<OpTime>> {
        Ok(self.backend.take_profile()?)
    }

    fn probe(&mut self, input: &ProbeInput) -> Result<ProbeOutput> {
        let (backend, networks) = (&self.backend, &self.networks);
        let embedding = self.embed(&input.prompt)?.0;
        let size = self.space.size(input.latent_height, input.latent_width);
        let patches = self.patches(size)?;
        let (width, count) = (embedding.cols(), patches.count() * self.space.token_width());
        if input.embedding_width != width || input.noisy.len() != count || input.clean.len() != count {
            let channels = self.space.channels;
            let problem = format!("this model takes embeddings {width} wide and latents of {channels} channels");
            return Err(Error::InvalidJob(problem));
        }

        let given = backend.upload(&input.embedding, width, Precision::Model)?;
        let condition = F::condition(networks, backend, &given, patches)?;
        let latents = self.upload_latents(&input.noisy, patches)?;
        let output =
            F::predict(networks, backend, &[Pass { latents: &latents, condition: &condition, sigma: input.sigma }])?;
        let velocity: Vec<f32> = backend.download(&output[0])?.iter().map(|x| x * F::VELOCITY_SIGN).collect();
        let picture = F::decode(networks, backend, &self.upload_latents(&input.clean, patches)?, patches)?;
        Ok(ProbeOutput {
            embedding: backend.download(&embedding)?,
            velocity: self.space.unpatchify(&velocity, patches),
            size,
            rgb: backend.download(&picture.values.slice_cols(0..3))?,
        })
    }
}
