//! The predicted time of one image, from the busiest rank's arithmetic and traffic.

use omni_core::{Defaults, DiffusionParallelConfig as Config, Guidance, Job, ModelInfo, Size, Streamed, Workload};

use super::Hardware;
use super::block::{Block, VALUE_BYTES, prompt_tokens};
use super::traffic::Traffic;

/// The prompt, the PNG and the reply, which no layout speeds up.
const FIXED_SECONDS: f64 = 0.01;
/// A pass's output, for each pixel: 16 channels in f32 for every 8x8.
const LATENT_BYTES_PER_PIXEL: f64 = 1.0;
/// The keys and values of a VAE's attention, which are most of what its strips exchange: 512 of each for every 8x8.
const VAE_BYTES_PER_PIXEL: f64 = 2.0 * 512.0 * VALUE_BYTES / 64.0;

/// The job that times are predicted for. An editing model's also has one reference.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PlannedJob {
    /// The image's size.
    pub size: Size,
    /// Denoising steps.
    pub steps: u32,
    /// Those of them that have both branches of guidance.
    pub guided_steps: u32,
}

impl PlannedJob {
    /// The job of a request that has only a prompt, if the server has no defaults of its own.
    pub fn default_of(model: &ModelInfo) -> Self {
        let Defaults { size, steps, .. } = model.defaults;
        Self { size, steps, guided_steps: if model.guided_by_default() { steps } else { 0 } }
    }
}

impl From<&Job> for PlannedJob {
    fn from(job: &Job) -> Self {
        // The steps are taken to be evenly spaced. The first is at time 0, and so is guided whatever the truncation.
        let until =
            |guidance: &Guidance| ((guidance.truncation.min(1.0) * f64::from(job.steps)) as u32 + 1).min(job.steps);
        Self { size: job.size, steps: job.steps, guided_steps: job.guidance.as_ref().map_or(0, until) }
    }
}

pub(super) fn seconds(
    model: &ModelInfo,
    config: &Config,
    hardware: &Hardware,
    job: PlannedJob,
    streamed: Streamed,
) -> f64 {
    let PlannedJob { size, steps, guided_steps } = job;
    let (shape, rate) = (&model.shape, hardware.attention_rate());
    let Workload { reference_tokens, vision_tokens, .. } =
        Workload::required(model, size, model.images.is_required().into());
    let pixels = size.pixels() as f64;
    let padded_text = if shape.pads_text { shape.max_text_tokens } else { 0 };
    let tokens = pixels / shape.pixels_per_token as f64 + (reference_tokens + vision_tokens + padded_text) as f64;
    let traffic = Traffic::new(config, hardware);
    let text_tokens = vision_tokens + prompt_tokens(shape);
    let block =
        |sequences| Block { shape, config, hardware, traffic: &traffic, sequences, tokens, text_tokens }.seconds();

    let latent_bytes = LATENT_BYTES_PER_PIXEL * pixels;
    let share = latent_bytes / (config.ulysses_degree * config.ring_degree) as f64;
    let outputs = traffic.sequence.seconds(share) + traffic.cfg.seconds(latent_bytes);
    let strip = pixels / config.vae_patch_parallel_size as f64;
    let decode = shape.decode_flops_per_pixel * strip / rate + traffic.vae.seconds(VAE_BYTES_PER_PIXEL * strip);
    // A step's copies overlap its arithmetic, and a prompt has too little to hide any.
    let copying = |bytes: u64| bytes as f64 / hardware.host_link_bytes_per_second;
    let step = |sequences| (shape.blocks as f64 * block(sequences) + outputs).max(copying(streamed.per_pass));
    let guided = f64::from(guided_steps) * step(2.0 / config.cfg_parallel_size as f64);
    guided + f64::from(steps - guided_steps) * step(1.0) + copying(streamed.per_prompt) + decode + FIXED_SECONDS
}
