//! A family's three networks as one rank holds them, and the three stages of drawing a picture.

use omni_backend::{Backend, FeatureMap, Patches, Tensor};
use omni_parallel::Rank;

use crate::Result;
use crate::adapters::Adapters;
use crate::cache::Cache;
use crate::denoising::{Driver, Sequence, Step};
use crate::family::Conditioner;
use crate::text::PromptInput;
use crate::vae::Vae;

pub(crate) struct Networks<B: Backend> {
    embeddings: Cache<B, PromptInput>,
    conditioner: Box<dyn Conditioner<B>>,
    pub driver: Driver<B>,
    pub vae: Box<Vae<B>>,
    /// Last, so that the device outlives the tensors on it.
    pub rank: Rank<B>,
}

impl<B: Backend> Networks<B> {
    pub fn new(rank: Rank<B>, conditioner: Box<dyn Conditioner<B>>, driver: Driver<B>, vae: Box<Vae<B>>) -> Self {
        Self { embeddings: Cache::new(), conditioner, driver, vae, rank }
    }

    /// Refuses a prompt that the conditioner or the denoiser cannot take.
    pub fn check(&self, input: &PromptInput) -> Result<()> {
        self.conditioner.check(input)?;
        self.driver.denoiser().check_text(input.text_rows().len())
    }

    /// The embedding of a [checked](Self::check) prompt.
    pub fn embed(&mut self, input: PromptInput) -> Result<B::Tensor> {
        let rows = input.text_rows();
        Ok(self.embeddings.get(input, &*self.conditioner, &self.rank)?.slice_rows(rows))
    }

    /// See [`Driver::start`].
    pub fn start(
        &self,
        embedding: &B::Tensor,
        patches: Patches,
        adapters: &Adapters<B::Tensor>,
    ) -> Result<Sequence<B::Tensor>> {
        self.driver.start(&self.rank, embedding, patches, adapters)
    }

    /// See [`Driver::predict`].
    pub fn predict(&mut self, steps: &[Step<'_, B::Tensor>]) -> Result<Vec<B::Tensor>> {
        self.driver.predict(&self.rank, steps)
    }

    /// See [`Vae::decode`].
    pub fn decode(&self, latents: &B::Tensor, patches: Patches) -> Result<Option<FeatureMap<B::Tensor>>> {
        self.vae.decode(&self.rank, latents, patches)
    }
}
