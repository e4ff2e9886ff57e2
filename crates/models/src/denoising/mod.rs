//! The driver that runs any family's [`Denoiser`].
//!
//! It owns all that a pass involves beyond the model's own arithmetic: each sequence's state, this rank's share of the
//! tokens, the cache of modulation, packing sequences into a [`Batch`], the loop over the blocks, and gathering the output.

mod batch;
mod sequence;
mod skipping;
mod step_cache;
mod timesteps;

use std::rc::Rc;

use omni_backend::{Backend, Packing, Patches, Precision, Tensor};
use omni_core::AdapterId;
use omni_parallel::{Rank, Share};

pub(crate) use self::batch::Batch;
pub(crate) use self::sequence::Sequence;
use self::timesteps::Hold;
pub(crate) use self::timesteps::{Conditions, ModulationKey, Timesteps};
use crate::Result;
use crate::adapters::Adapters;
use crate::cache::Cache;
use crate::family::Denoiser;
use crate::layers::Context;
use crate::sampling::Latents;
use crate::text::Embedding;

/// One sequence's part in a pass.
#[derive(Clone)]
pub(crate) struct Step<'a, T> {
    pub sequence: &'a Sequence<T>,
    /// `[patches, patch values]` in f32, whole.
    pub latents: &'a T,
    /// The noise level before each step of the job.
    pub sigmas: &'a [f32],
    /// Which of those steps this is.
    pub index: usize,
}

pub(crate) struct Driver<B: Backend> {
    modulations: Cache<B, ModulationKey<B::Tensor>>,
    denoiser: Box<dyn Denoiser<B>>,
    /// The denoiser's biases and norm weights, for the adapters that change them.
    vectors: Rc<[B::Tensor]>,
}

impl<B: Backend> Driver<B> {
    pub fn new(denoiser: Box<dyn Denoiser<B>>, vectors: Vec<B::Tensor>) -> Self {
        Self { modulations: Cache::new(), denoiser, vectors: vectors.into() }
    }

    pub fn denoiser(&self) -> &dyn Denoiser<B> {
        &*self.denoiser
    }

    /// Does the work on a prompt's `embedding` that is the same at every step. `guidance` is the embedded kind.
    pub fn start(
        &self,
        rank: &Rank<B>,
        embedding: &Embedding<B::Tensor>,
        guidance: Option<f32>,
        patches: Patches,
        references: &[Latents<B::Tensor>],
        adapters: &Adapters<B::Tensor>,
    ) -> Result<Sequence<B::Tensor>> {
        let start = || Sequence::new(rank, self.denoiser(), embedding, guidance, patches, references, adapters.clone());
        adapters.with_vectors(&rank.backend, &self.vectors, start)
    }

    /// Drops all that was computed with an adapter, so that its memory can be freed.
    pub fn forget_adapter(&mut self, id: AdapterId) {
        self.modulations.forget(|(.., adapters)| adapters.contains(id));
    }

    /// Brings the cache of modulation back within its capacity, once a job has ended.
    pub fn trim_cache(&mut self) {
        self.modulations.make_room(0);
    }

    /// The row of modulation for one step.
    pub fn modulation(&mut self, rank: &Rank<B>, step: &Step<'_, B::Tensor>) -> Result<B::Tensor> {
        self.held_modulation(rank, step, &step.sequence.modulation)
    }

    /// The same, after which `hold` keeps the row's entry in the cache, in place of any other.
    fn held_modulation(
        &mut self,
        rank: &Rank<B>,
        step: &Step<'_, B::Tensor>,
        hold: &Hold<B::Tensor>,
    ) -> Result<B::Tensor> {
        let (timesteps, row) = Timesteps::around(step.sigmas, step.index);
        let key = (timesteps, step.sequence.conditions.clone(), step.sequence.adapters.modulating());
        hold.set(None);
        let rows = self.modulations.get(key, &*self.denoiser, rank)?;
        hold.set(Some(rows.clone()));
        Ok(rows[row].clone())
    }

    /// The rows of modulation that each sequence of a pass has.
    pub fn modulation_rows(&self) -> usize {
        1 + usize::from(self.denoiser.references_at_timestep_zero())
    }

    /// The denoiser's output for each of `steps`, shaped like its latents and whole on every rank.
    pub fn predict(&mut self, rank: &Rank<B>, steps: &[Step<'_, B::Tensor>]) -> Result<Vec<B::Tensor>> {
        let (none, vectors) = (Adapters::NONE, self.vectors.clone());
        // All steps share a pass, except that those whose adapters change vectors need the same adapters. With batch
        // invariance all do, since any sequence's adapter changes how a layer rounds the rows of the others.
        let needs_alike = |own: &&Adapters<_>| own.change_vectors() || rank.backend.is_batch_invariant();
        let exclusive = |index: &usize| Some(&steps[*index].sequence.adapters).filter(needs_alike);
        let (mut left, mut outputs): (Vec<_>, _) = ((0..steps.len()).collect(), vec![None; steps.len()]);
        while let Some(adapters) = left.first().map(exclusive) {
            let sharing = left.extract_if(.., |index| exclusive(index) == adapters);
            let indices: Vec<_> = sharing.take(Packing::MAX_SEQUENCES / self.modulation_rows()).collect();
            let own: Vec<_> = indices.iter().map(|&index| steps[index].clone()).collect();
            let results = adapters.unwrap_or(&none).with_vectors(&rank.backend, &vectors, || self.pass(rank, &own))?;
            indices.into_iter().zip(results).for_each(|(index, output)| outputs[index] = Some(output));
        }
        Ok(outputs.into_iter().flatten().collect())
    }

    fn pass(&mut self, rank: &Rank<B>, steps: &[Step<'_, B::Tensor>]) -> Result<Vec<B::Tensor>> {
        let modulation = self.pack_modulation(rank, steps)?;
        let sequences = steps.iter().map(|step| step.sequence).collect();
        let mut batch = Batch::new(rank, sequences, self.embed_images(rank, steps)?, modulation)?;
        if steps.iter().any(|step| step.sequence.step_cache.is_some()) {
            batch = skipping::run_blocks(self.denoiser(), batch)?;
        } else {
            (0..self.denoiser.blocks()).try_for_each(|index| self.denoiser.run_block(index, &mut batch))?;
        }
        let stream = batch.image();
        let output = self.denoiser.unembed(stream)?;

        // Once the streams are joined, each sequence's text follows its image. That part of the output is not needed.
        let shares = steps.iter().zip(stream.sequences()).map(|(Step { sequence, .. }, rows)| Share {
            own: output.slice_rows(rows.start..rows.start + sequence.image.own.len()),
            total: sequence.image.length,
            rows_each: 1,
        });
        let segments = rank.all_gather(rank.topology.sequence(), &shares.collect::<Vec<_>>())?;
        let drawn = |(output, step): (&B::Tensor, &Step<'_, B::Tensor>)| {
            let first = step.sequence.reference_tokens();
            output.slice_rows(first..first + step.latents.rows())
        };
        Ok(segments.iter().zip(steps).map(drawn).collect())
    }

    /// The modulation of `steps`, as [`Batch::new`] takes it.
    pub fn pack_modulation(&mut self, rank: &Rank<B>, steps: &[Step<'_, B::Tensor>]) -> Result<B::Tensor> {
        let width = self.modulation(rank, &steps[0])?.cols();
        let own_timestep = self.denoiser.references_at_timestep_zero();
        let rows = steps.iter().flat_map(|step| {
            let Sequence { modulation, reference_modulation, .. } = step.sequence;
            let at_zero = || (Step { sigmas: &[0.0], index: 0, ..step.clone() }, reference_modulation);
            own_timestep.then(at_zero).into_iter().chain([(step.clone(), modulation)])
        });
        let packed = rank.backend.empty(steps.len() * self.modulation_rows(), width, Precision::Model)?;
        for (row, (step, hold)) in rows.enumerate() {
            let modulation = self.held_modulation(rank, &step, hold)?;
            rank.backend.copy(&[(packed.slice_rows(row..row + 1), modulation)])?;
        }
        Ok(packed)
    }

    /// This rank's image tokens of every sequence, with any padding, end to end.
    fn embed_images(&self, rank: &Rank<B>, steps: &[Step<'_, B::Tensor>]) -> Result<B::Tensor> {
        let patches: Vec<_> = steps.iter().map(|step| step.sequence.own_patches(step.latents)).collect();
        let packing = Packing::new(patches.iter().map(|pictures| pictures.iter().map(Tensor::rows).sum()));
        let patches = rank.backend.concat(&patches.concat(), Precision::Model)?;
        let cx = Context::new(rank, packing.clone(), steps.iter().map(|step| &step.sequence.adapters));
        let embedded = self.denoiser.embed_image(&cx, &patches)?;
        let Some(padding) = self.denoiser.image_padding() else { return Ok(embedded) };
        let padded = packing.sequences().zip(steps).flat_map(|(rows, step)| {
            let pad_tokens = padding.tokens(step.sequence.image.own.len() - rows.len());
            [embedded.slice_rows(rows), pad_tokens]
        });
        Ok(rank.backend.concat(&padded.collect::<Vec<_>>(), Precision::Model)?)
    }
}
