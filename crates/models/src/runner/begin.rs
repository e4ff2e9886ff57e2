//! All that happens to a round's new jobs before their first step: their pictures and prompts are encoded, and their noise
//! is drawn.

use omni_backend::{Backend, Patches, Precision};
use omni_core::{ImageUse, Job, JobId};
use rayon::prelude::*;

use super::job::{Beginning, RunningJob};
use super::start_image::{Inpainting, NoisePath, latent_mask};
use super::{Runner, cfg_parallel};
use crate::adapters::Adapters;
use crate::denoising::Sequence;
use crate::sampling::{LatentSpace, Levels, Noise};
use crate::text::PromptInput;
use crate::vae::Posterior;
use crate::{Encoded, Error, Result};

/// A job that has been checked, and for which nothing has been enqueued yet.
struct NewJob<'a, T> {
    id: JobId,
    job: &'a Job,
    patches: Patches,
    adapters: Adapters<T>,
    /// The prompt, and then the negative prompt. `None` for one that the replica's other CFG half runs.
    prompts: Vec<Option<PromptInput>>,
    is_truncated: bool,
    levels: Levels,
    skipped_steps: usize,
}

/// What the device computes for a job.
struct DeviceValues<T> {
    /// That of a picture to start from.
    posterior: Option<Posterior<T>>,
    /// One for each of [`NewJob::prompts`].
    branches: Vec<Option<Sequence<T>>>,
}

/// What the host computes for a job, each laid out like its latents.
struct HostValues {
    /// The noise that the latents of a picture to start from are sampled with. An editing model takes their mean instead.
    posterior_noise: Option<Vec<f32>>,
    noise: Vec<f32>,
    mask: Option<Vec<f32>>,
}

impl HostValues {
    /// Makes diffusers' draws in diffusers' order.
    fn new(job: &Job, images: &ImageUse, mut source: Noise, space: LatentSpace, patches: Patches) -> Result<Self> {
        let mut draw = || Ok(space.noise_tokens(&source.draw(patches.count() * space.token_width())?, patches));
        let is_sampled = job.start.is_some() && *images == ImageUse::Start;
        let posterior_noise: Result<_> = is_sampled.then(&mut draw).transpose();
        let mask = job.start.as_ref().and_then(|start| start.mask.as_ref()).zip(images.mask_grid());
        let mask = mask.map(|(mask, grid)| latent_mask(mask, grid, space, patches));
        Ok(Self { posterior_noise: posterior_noise?, noise: draw()?, mask })
    }
}

impl Encoded {
    /// A job's `result`, unless the job is invalid, which is noted. Any other error may leave the ranks out of step, so it
    /// ends the work on all the jobs.
    fn unless_refused<T>(&mut self, id: JobId, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error @ Error::InvalidJob(_)) => {
                self.refused.push((id, error));
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

impl<B: Backend> Runner<B> {
    /// See [`Pipeline::encode`](crate::Pipeline::encode).
    pub(super) fn begin(&mut self, jobs: &[(JobId, Job)]) -> Result<Encoded> {
        let (mut encoded, mut new, mut draws) = (Encoded::default(), Vec::new(), Vec::new());
        for (id, job) in jobs {
            if let Some((own, source)) = encoded.unless_refused(*id, self.check(*id, job))? {
                draws.push((job, source, own.patches));
                new.push(own);
            }
        }

        // Drawing the noise takes the host about as long as encoding the prompts takes a GPU, so the two overlap.
        let (space, images, mut on_host) = (self.spec.latents, self.spec.images.clone(), Vec::new());
        let draw = move |(job, source, patches)| HostValues::new(job, &images, source, space, patches);
        let on_device = rayon::in_place_scope(|scope| {
            scope.spawn(|_| on_host = draws.into_par_iter().map(draw).collect());
            let enqueue = |(place, own): (usize, &NewJob<'_, B::Tensor>)| {
                encoded.unless_refused(own.id, self.enqueue(own, &new[place + 1..]))
            };
            new.iter().enumerate().map(enqueue).collect::<Result<Vec<_>>>()
        })?;

        for ((own, on_device), on_host) in new.into_iter().zip(on_device).zip(on_host) {
            let NewJob { id, job, patches, is_truncated, levels, skipped_steps, .. } = own;
            let Some(DeviceValues { posterior, branches }) = on_device else { continue };
            let Some(on_host) = encoded.unless_refused(id, on_host)? else { continue };
            let beginning = self.beginning(posterior, &on_host, skipped_steps, levels.sigmas[skipped_steps])?;
            self.jobs.insert(id, RunningJob::new(patches, beginning, levels, job, branches));
            encoded.truncated.extend(is_truncated.then_some(id));
        }
        Ok(encoded)
    }

    /// Refuses a job that the model cannot draw. Otherwise returns it with the source of its noise.
    fn check<'a>(&self, id: JobId, job: &'a Job) -> Result<(NewJob<'a, B::Tensor>, Noise)> {
        let (patches, adapters) = (self.patches(job.size)?, self.adapters(&job.adapters)?);
        self.check_pictures(job)?;
        let seen: Vec<_> = job.references.iter().filter_map(|reference| reference.for_vision.clone()).collect();
        let negative_prompt = job.guidance.as_ref().map(|guidance| &guidance.negative_prompt);
        let prompts = std::iter::once(&job.prompt).chain(negative_prompt);
        let prompts = prompts.map(|prompt| self.tokenize(prompt, &seen, &job.options));
        let (inputs, truncated): (Vec<_>, Vec<_>) = prompts.collect::<Result<_>>()?;
        let here = |(branch, input)| cfg_parallel::runs_here(self.networks.rank.topology, id, branch).then_some(input);
        let (prompts, is_truncated) = (inputs.into_iter().enumerate().map(here).collect(), truncated.contains(&true));
        let skipped_steps = job.start.as_ref().map_or(0, |start| start.skipped_steps as usize);
        let levels = self.spec.schedule.levels(skipped_steps + job.steps as usize, patches.count(), &job.options);
        if skipped_steps >= levels.sigmas.len() {
            return Err(Error::InvalidJob("the job skips more steps than its `sigmas` have".into()));
        }
        let source = Noise::new(job.generator, job.seed, self.resident_threads)?;
        Ok((NewJob { id, job, patches, adapters, prompts, is_truncated, levels, skipped_steps }, source))
    }

    /// Encodes a job's pictures and prompts. The prompts of the `later` jobs may be encoded with them.
    fn enqueue(
        &mut self,
        NewJob { job, patches, adapters, prompts, .. }: &NewJob<'_, B::Tensor>,
        later: &[NewJob<'_, B::Tensor>],
    ) -> Result<DeviceValues<B::Tensor>> {
        let guidance = job.embedded_guidance.or(self.spec.defaults.embedded_guidance);
        let (family, space, networks) = (self.spec.name, self.spec.latents, &mut self.networks);
        let posterior = job.start.as_ref().map(|start| networks.encode(&start.image, space)).transpose()?;
        let references = job.references.iter().map(|own| networks.encode_reference(&own.for_vae, space));
        let references = references.collect::<Result<Vec<_>>>()?;
        let start = |(branch, input): (usize, &Option<PromptInput>)| {
            let Some(input) = input else { return Ok(None) };
            let upcoming = prompts[branch + 1..].iter().chain(later.iter().flat_map(|other| &other.prompts));
            let embedding = networks.embed_with(input, upcoming.flatten())?;
            let sequence = networks.start(&embedding, guidance, *patches, &references, adapters)?;
            sequence.with_step_cache(job.options.cache_rule(), family, networks.driver.denoiser()).map(Some)
        };
        Ok(DeviceValues { posterior, branches: prompts.iter().enumerate().map(start).collect::<Result<_>>()? })
    }

    /// Refuses pictures that the model has no use for, or that have not been brought to a size that it takes.
    fn check_pictures(&self, job: &Job) -> Result<()> {
        let images = &self.spec.images;
        let references = images.references().map_or(0..=0, |rule| rule.required.into()..=rule.max_images);
        let can_start = job.start.as_ref().is_none_or(|start| {
            let mut sizes = start.mask.iter().map(|mask| mask.size()).chain([start.image.size()]);
            let is_taken = if start.mask.is_some() { images.mask_grid().is_some() } else { *images == ImageUse::Start };
            is_taken && self.networks.vae.has_encoder() && sizes.all(|size| size == job.size)
        });
        if !can_start || !references.contains(&job.references.len()) {
            return Err(Error::InvalidJob(format!("the job's pictures were not prepared for {}", self.spec.name)));
        }
        job.references.iter().try_for_each(|reference| self.patches(reference.for_vae.size()).map(drop))
    }

    /// A job's state before its first step, whose noise level is `sigma`. `posterior` is its starting picture's.
    fn beginning(
        &self,
        posterior: Option<Posterior<B::Tensor>>,
        host: &HostValues,
        skipped_steps: usize,
        sigma: f32,
    ) -> Result<Beginning<B::Tensor>> {
        let backend = self.backend();
        let upload = |values: &Vec<f32>| backend.upload(values, self.spec.latents.token_width(), Precision::Full);
        let noise = upload(&host.noise)?;
        let Some(Posterior { mean, deviation }) = posterior else {
            return Ok(Beginning { latents: noise, skipped_steps, inpainting: None });
        };
        let clean = match &host.posterior_noise {
            Some(posterior_noise) => backend.multiply_add(&deviation, &upload(posterior_noise)?, &mean)?,
            None => mean,
        };
        let original = NoisePath::new(backend, clean, &noise)?;
        let (latents, repainted) = (original.at(backend, sigma)?, host.mask.as_ref().map(upload).transpose()?);
        let inpainting = repainted.map(|repainted| Inpainting { original, repainted });
        Ok(Beginning { latents, skipped_steps, inpainting })
    }
}
