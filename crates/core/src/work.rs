//! How large a job is, and how much arithmetic a model spends on it. [`Footprint`](crate::Footprint) gives its memory.

use crate::request::MAX_SEQUENCE_LENGTH;
use crate::{InputImage, Job, ModelInfo, Reference, Size};

/// No published prompt template adds more tokens than this.
const TEMPLATE_TOKENS: u64 = 64;
/// Nor does any put more than this around a reference's vision tokens.
const LABEL_TOKENS: u64 = 8;

impl Job {
    /// An upper bound on the tokens of the job's longer prompt, before it is cut.
    pub fn uncut_text_tokens(&self) -> u64 {
        let negative_bytes = self.guidance.as_ref().map_or(0, |guidance| guidance.negative_prompt.len());
        // A token has at least one byte.
        self.prompt.len().max(negative_bytes) as u64 + TEMPLATE_TOKENS
    }
}

/// All of a job that its memory and the time of its stages depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    /// The tokens of the image that is drawn.
    pub image_tokens: u64,
    /// The tokens that references add to each sequence's image.
    pub reference_tokens: u64,
    /// The tokens that references add to each sequence's text, by way of the vision tower.
    pub vision_tokens: u64,
    /// An upper bound on the other text tokens of one sequence. Only the workers tokenise, so nobody else knows the count.
    pub text_tokens: u64,
    /// The steps of its whole schedule, with any that a picture to start from stands in for.
    pub schedule_steps: u64,
    /// The sequences in a step: two with guidance, and otherwise one.
    pub branches: u64,
    /// See [`SamplingOptions::cache_matrices`](crate::request::SamplingOptions::cache_matrices).
    pub cache_matrices: u64,
    /// The [activations](crate::Adapter::token_bytes) that its adapters add to each token, or 0 without any.
    pub adapter_token_bytes: u64,
}

impl Workload {
    /// The workload of `job`, apart from its adapters, which it only names.
    pub fn of(job: &Job, shape: &ModelShape) -> Self {
        let limit = job.options.max_sequence_length.map_or(shape.max_text_tokens, |limit| limit.0 as u64);
        Self {
            image_tokens: job.size.pixels().div_ceil(shape.pixels_per_token),
            text_tokens: if shape.pads_text { limit } else { job.uncut_text_tokens().min(limit) },
            schedule_steps: u64::from(job.steps) + job.start.as_ref().map_or(0, |start| start.skipped_steps.into()),
            branches: 1 + u64::from(job.guidance.is_some()),
            cache_matrices: job.options.cache_matrices(),
            ..Self::of_references(&job.references, shape)
        }
    }

    /// The job that a rank needs room for in order to serve any request of `size`: one with guidance and the longest
    /// prompts, and for an editing model so many `references`. It is never smaller than the model's default size, at which a
    /// server warms up.
    pub fn required(model: &ModelInfo, size: Size, references: usize) -> Self {
        let image_tokens = size.pixels().max(model.defaults.size.pixels()).div_ceil(model.shape.pixels_per_token);
        let text_tokens = model.shape.max_text_tokens.max(MAX_SEQUENCE_LENGTH as u64);
        let references = model.images.references().map_or(Vec::new(), |rule| vec![rule.blank(); references]);
        Self { image_tokens, text_tokens, branches: 2, ..Self::of_references(&references, &model.shape) }
    }

    fn of_references(references: &[Reference], shape: &ModelShape) -> Self {
        let seen = |image: &InputImage| image.size().pixels().div_ceil(shape.pixels_per_vision_token) + LABEL_TOKENS;
        let encoded = |own: &Reference| own.for_vae.size().pixels().div_ceil(shape.pixels_per_token);
        Self {
            reference_tokens: references.iter().map(encoded).sum(),
            vision_tokens: references.iter().flat_map(|own| &own.for_vision).map(seen).sum(),
            ..Self::default()
        }
    }

    /// The tokens of one sequence that stand for pixels: all but those of its prompt.
    pub fn picture_tokens(&self) -> u64 {
        self.image_tokens + self.reference_tokens + self.vision_tokens
    }
}

/// A model's dimensions, as a dry run of it measures them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelShape {
    /// The area that one image token stands for.
    pub pixels_per_token: u64,
    /// The same for an output token of the vision tower, or 0 if there is none.
    pub pixels_per_vision_token: u64,
    /// The most text tokens that the DiT sees in a sequence, unless a request has a `max_sequence_length`.
    pub max_text_tokens: u64,
    /// Whether every prompt is padded to that limit.
    pub pads_text: bool,
    /// The DiT's attention heads.
    pub heads: usize,
    /// The features of all those heads.
    pub width: usize,
    /// The blocks that an image token passes through.
    pub blocks: usize,
    /// Those of them that follow any refiner. A step cache may skip only these.
    pub main_blocks: usize,
    /// The linear layers' arithmetic for one token in one block.
    pub block_flops_per_token: f64,
    /// The share of that arithmetic which is in 8 bits, from 0 to 1.
    pub quantized_share: f64,
    /// The weights of a block that an image token does not pass through, averaged over all blocks: those of a text stream.
    pub text_weights: f64,
    /// The arithmetic of the VAE's convolutions.
    pub decode_flops_per_pixel: f64,
}

impl ModelShape {
    /// The arithmetic of one block's attention over a sequence of so many tokens.
    pub fn attention_flops(&self, tokens: f64) -> f64 {
        4.0 * tokens * tokens * self.width as f64
    }

    /// The arithmetic that a job adds to a pass, as the number of tokens whose linear layers would take as much. Its
    /// prompt is left out unless it is padded, as it is usually a few percent.
    pub fn pass_work(&self, job: &Workload) -> f64 {
        let tokens = (job.picture_tokens() + if self.pads_text { job.text_tokens } else { 0 }) as f64;
        job.branches as f64 * (tokens + self.attention_flops(tokens) / self.block_flops_per_token)
    }
}
