//! What a rank keeps of one prompt at one size, from a job's first step to its last.

use std::cell::RefCell;
use std::ops::Range;

use omni_backend::{Backend, Packing, Patches, Precision, Tensor};
use omni_core::CacheRule;
use omni_parallel::Rank;

use super::Conditions;
use super::step_cache::StepCache;
use super::timesteps::Hold;
use crate::Result;
use crate::adapters::Adapters;
use crate::family::{Denoiser, Positions, Rotations};
use crate::layers::Context;
use crate::sampling::Latents;
use crate::text::Embedding;

/// One item of a packed batch: an image's tokens, and those of its prompt or its negative prompt.
///
/// The tokens of any references come first in the image's segment. Attention does not care about the order, and this way
/// all the tokens that have the job's own timestep lie together.
pub(crate) struct Sequence<T> {
    pub(super) image: Segment,
    pub(super) text: Segment,
    /// The latents of each reference.
    references: Vec<T>,
    /// All the text's tokens, as they enter the first block.
    pub(super) whole_text: T,
    /// The rotary table of this rank's image tokens, followed by that of its text tokens.
    pub(super) rotations: T,
    pub(super) whole_text_rotations: T,
    pub(super) conditions: Conditions<T>,
    pub(super) adapters: Adapters<T>,
    /// The modulation of the steps that it is among, and that of timestep 0 if its references have it.
    pub(super) modulation: Hold<T>,
    pub(super) reference_modulation: Hold<T>,
    pub(super) step_cache: Option<RefCell<StepCache<T>>>,
}

/// The image or the text of a sequence. Sequence parallelism splits each segment on its own.
pub(super) struct Segment {
    /// All of its tokens, padding included.
    pub length: usize,
    /// The tokens that this rank holds.
    pub own: Range<usize>,
}

impl<T: Tensor> Sequence<T> {
    pub(super) fn new<B: Backend<Tensor = T>>(
        rank: &Rank<B>,
        denoiser: &dyn Denoiser<B>,
        Embedding { rows: embedding, pooled }: &Embedding<T>,
        guidance: Option<f32>,
        patches: Patches,
        references: &[Latents<T>],
        adapters: Adapters<T>,
    ) -> Result<Self> {
        denoiser.check_text(embedding.rows())?;
        let cx = Context::new(rank, Packing::new([embedding.rows()]), [&adapters]);
        let whole_text = denoiser.embed_text(&cx, embedding)?;
        let (references, grids): (_, Vec<_>) = references.iter().map(|own| (own.values.clone(), own.patches)).unzip();
        let tokens = grids.iter().chain([&patches]).map(|grid| grid.count()).sum();
        let image_length = denoiser.image_padding().map_or(tokens, |pad| pad.padded_length(tokens));
        let [image, text] = [image_length, whole_text.rows()]
            .map(|length| Segment { length, own: rank.topology.sequence().share(length) });
        let positions = Positions { references: grids, patches, text_length: text.length, image: image.own.clone() };
        let Rotations { mut values, head_size } = denoiser.rotations(&positions);
        let of_text = values.split_off(image.own.len() * head_size);
        values.extend_from_slice(&of_text[text.own.start * head_size..text.own.end * head_size]);
        let upload = |table: &[f32]| rank.backend.upload(table, head_size, Precision::Full);
        Ok(Self {
            whole_text,
            image,
            text,
            references,
            rotations: upload(&values)?,
            whole_text_rotations: upload(&of_text)?,
            conditions: Conditions { guidance, pooled: pooled.clone() },
            adapters,
            modulation: Hold::default(),
            reference_modulation: Hold::default(),
            step_cache: None,
        })
    }

    /// Lets the sequence skip some of the `denoiser`'s main blocks, if there is a `rule`. `family` names the model's family.
    pub fn with_step_cache<B: Backend>(
        self,
        rule: Option<CacheRule>,
        family: &str,
        denoiser: &dyn Denoiser<B>,
    ) -> Result<Self> {
        let cache = rule.map(|rule| StepCache::new(rule, family, denoiser)).transpose()?;
        Ok(Self { step_cache: cache.map(RefCell::new), ..self })
    }

    /// Whether it skipped blocks in its last pass.
    pub fn was_shortened(&self) -> bool {
        self.step_cache.as_ref().is_some_and(|cache| cache.borrow().skipped_last_step())
    }

    /// The tokens of all references.
    pub(super) fn reference_tokens(&self) -> usize {
        self.references.iter().map(Tensor::rows).sum()
    }

    /// Those of them that this rank holds.
    pub(super) fn own_reference_tokens(&self) -> usize {
        self.reference_tokens().clamp(self.image.own.start, self.image.own.end) - self.image.own.start
    }

    /// This rank's rows of each reference's latents, and then of the image's `latents`.
    pub(super) fn own_patches(&self, latents: &T) -> Vec<T> {
        let pictures = || self.references.iter().chain([latents]);
        let share = |(picture, place): (&T, Range<usize>)| {
            let within = |token: usize| token.clamp(place.start, place.end) - place.start;
            picture.slice_rows(within(self.image.own.start)..within(self.image.own.end))
        };
        pictures().zip(Packing::new(pictures().map(Tensor::rows)).sequences()).map(share).collect()
    }

    /// This rank's text tokens, as they enter the first block.
    pub fn text(&self) -> T {
        self.whole_text.slice_rows(self.text.own.clone())
    }

    pub(super) fn image_rotations(&self) -> T {
        self.rotations.slice_rows(0..self.image.own.len())
    }

    pub(super) fn text_rotations(&self) -> T {
        self.rotations.slice_rows(self.image.own.len()..self.rotations.rows())
    }
}
