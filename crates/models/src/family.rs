//! What a model family supplies: facts from its configs, and three networks.
//!
//! Everything else is shared, and a family knows nothing of it: jobs, noise, sampling, batching, caches, precision,
//! parallelism and memory.

use std::ops::Range;

use omni_backend::{Backend, Patches, Rescale};
use omni_core::{Defaults, GuidanceKind, ImageUse, ModelInfo, ModelShape, Size};
use omni_parallel::Rank;

use crate::Result;
use crate::denoising::{Batch, Conditions, Timesteps};
use crate::layers::{Context, Normed, Padding, ResidualStream};
use crate::sampling::{LatentSpace, Schedule};
use crate::text::{Clip, PromptFormat, PromptInput};
use crate::vae::Vae;
use crate::weights::Part;

/// A checkpoint's configs, read and checked, with the constructors of its networks on backend `B`.
pub(crate) struct Family<B: Backend> {
    pub spec: FamilySpec,
    pub conditioner: Part<B, dyn Conditioner<B>>,
    /// A second text encoder, which gives one vector for the whole prompt. See [`PromptFormat::pooler`].
    pub pooler: Option<Part<B, Clip<B>>>,
    pub denoiser: Part<B, dyn Denoiser<B>>,
    pub vae: Part<B, Vae<B>>,
}

/// What diffusers' pipeline class does around the three networks.
pub(crate) struct FamilySpec {
    /// The name that users know, such as `Z-Image`.
    pub name: &'static str,
    /// The longest sides that the denoiser has positions for.
    pub max_size: Size,
    pub defaults: Defaults,
    /// Whose `defaults` they are and why, for the log.
    pub defaults_origin: String,
    pub prompts: PromptFormat,
    pub latents: LatentSpace,
    pub schedule: Schedule,
    /// The denoiser's output times this is the velocity along sigma.
    pub velocity_sign: f32,
    /// The request field that sets the guidance scale, which also fixes the scale's convention.
    pub guidance: GuidanceKind,
    /// How the pipeline corrects the norm of a guided prediction.
    pub guidance_rescale: Rescale,
    /// Whether the pipeline takes `cfg_truncation` and `cfg_normalization`.
    pub takes_cfg_options: bool,
    /// What it does with the pictures in a request.
    pub images: ImageUse,
}

impl FamilySpec {
    pub fn info(&self, shape: ModelShape) -> ModelInfo {
        ModelInfo {
            family: self.name,
            size_multiple: self.latents.token_side() as u32,
            max_size: self.max_size,
            max_prompt_tokens: self.prompts.max_tokens(),
            guidance: self.guidance,
            takes_cfg_options: self.takes_cfg_options,
            images: self.images.clone(),
            defaults: self.defaults.clone(),
            sampler: self.schedule.sampler,
            sigma_spacing: self.schedule.spacing,
            shape,
        }
    }
}

/// The text encoder.
pub(crate) trait Conditioner<B: Backend> {
    /// Refuses a prompt that cannot be encoded. It computes nothing, so all ranks refuse before any exchange.
    fn check(&self, input: &PromptInput) -> Result<()>;

    /// A row of features for each token of `inputs`, which lie end to end and do not see each other.
    fn encode(&self, rank: &Rank<B>, inputs: &[&PromptInput]) -> Result<B::Tensor>;

    /// The vision tower's rows for each of the prompt's pictures. They are cached, and [`encode`](Self::encode) asks for them.
    fn encode_pictures(&self, _rank: &Rank<B>, _input: &PromptInput) -> Result<Vec<B::Tensor>> {
        Ok(Vec::new())
    }
}

/// The DiT, cut into the pieces that the [driver](crate::denoising::Driver) runs.
pub(crate) trait Denoiser<B: Backend> {
    /// Refuses a text of this many tokens if the model has no positions for it.
    fn check_text(&self, _length: usize) -> Result<()> {
        Ok(())
    }

    /// Turns the conditioner's output into the text tokens that enter the first block. It runs once a job.
    fn embed_text(&self, cx: &Context<'_, B>, embedding: &B::Tensor) -> Result<B::Tensor>;

    /// The rotary table of some of a sequence's image tokens, followed by that of all its text tokens.
    fn rotations(&self, positions: &Positions) -> Rotations;

    /// For each timestep, a row with every [modulation](crate::layers::Modulations) vector.
    fn modulate(
        &self,
        cx: &Context<'_, B>,
        timesteps: &Timesteps,
        conditions: &Conditions<B::Tensor>,
    ) -> Result<Vec<B::Tensor>>;

    /// Turns patches of latents into the image tokens that enter the first block.
    fn embed_image(&self, cx: &Context<'_, B>, patches: &B::Tensor) -> Result<B::Tensor>;

    /// The learned tokens that follow each image's own, if the model has them.
    fn image_padding(&self) -> Option<&Padding<B>> {
        None
    }

    /// Whether any block has a [stream for the text](Batch::image_and_text) beside the image's.
    fn has_text_stream(&self) -> bool;

    /// Whether references are modulated as at timestep 0, which tells the model that they have no noise.
    fn references_at_timestep_zero(&self) -> bool {
        false
    }

    fn blocks(&self) -> usize;

    /// The blocks that follow any refiner of the image alone.
    fn main_blocks(&self) -> Range<usize> {
        0..self.blocks()
    }

    /// What the first main block's attention reads from the stream of `batch` that has the image.
    fn main_input<'s, 'a>(&self, batch: &'s mut Batch<'a, B>) -> Result<Normed<'s, 'a, B>>;

    /// Runs block `index` on the streams of `batch`.
    fn run_block(&self, index: usize, batch: &mut Batch<'_, B>) -> Result<()>;

    /// Turns each token of the last block's stream into a patch of the output.
    fn unembed(&self, stream: &mut ResidualStream<'_, B>) -> Result<B::Tensor>;
}

/// The tokens of one sequence whose rotations are wanted.
pub(crate) struct Positions {
    /// The grid of each reference.
    pub references: Vec<Patches>,
    /// The grid of the image that is drawn.
    pub patches: Patches,
    /// The length of the text, all of which is wanted, as [`Denoiser::embed_text`] returned it.
    pub text_length: usize,
    /// Indices of image tokens, which run through each grid row by row: the references' first, then the image's. Those
    /// beyond the last grid are padding.
    pub image: Range<usize>,
}

/// A rotary table on the host: for each token, the cosine and sine of each pair's angle, side by side.
pub(crate) struct Rotations {
    pub values: Vec<f32>,
    pub head_size: usize,
}
