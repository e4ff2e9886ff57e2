//! What a model family provides. Everything else (jobs, noise, the Euler loop, batching) is shared.

use std::path::Path;

use omni_backend::{Backend, FeatureMap, Patches};
use omni_core::{Guidance, ModelInfo};
use omni_parallel::{Rank, Strip, Tiling};

use crate::Result;
use crate::checkpoint::Components;
use crate::sampling::LatentSpace;

/// A family's configs, read and checked.
pub(crate) trait Family: Sized + 'static {
    /// The family's networks, with weights of type `T`.
    type Networks<T>;
    /// What the DiT needs of one prompt at one size, and can keep from step to step.
    type Condition<T>;

    /// The DiT's output times this is the velocity.
    const VELOCITY_SIGN: f32;

    fn configure(folder: &Path) -> Result<Self>;

    /// The counts of weights in its shape are left to the loader.
    fn info(&self) -> ModelInfo;

    fn latent_space(&self) -> LatentSpace;

    /// The tiles that diffusers decodes this VAE in.
    fn tiling(&self) -> Tiling;

    /// Asks for every weight in use, in the same order each time.
    fn networks<T>(&self, weights: &Components<'_, '_, T>) -> Result<Self::Networks<T>>;

    /// The text that is tokenised for `prompt`.
    fn template(prompt: &str) -> String;

    /// The noise level before each step, and then zero.
    fn sigmas(&self, steps: usize, patches: Patches) -> Vec<f32>;

    /// The values in each of [`timesteps`](Self::timesteps).
    fn timestep_width(&self) -> usize;

    /// Refuses a prompt that cannot be encoded. Every rank asks, so that all refuse together.
    fn check_tokens<T>(networks: &Self::Networks<T>, tokens: &[u32]) -> Result<()>;

    /// The text encoder's output.
    fn embed<B: Backend>(networks: &Self::Networks<B::Tensor>, rank: &Rank<B>, tokens: &[u32]) -> Result<B::Tensor>;

    /// All the DiT's work that does not depend on the step.
    fn condition<B: Backend>(
        networks: &Self::Networks<B::Tensor>,
        rank: &Rank<B>,
        embedding: &B::Tensor,
        patches: Patches,
    ) -> Result<Self::Condition<B::Tensor>>;

    /// All the DiT's work that depends on the step alone: one row for each of `sigmas`.
    fn timesteps<B: Backend>(
        networks: &Self::Networks<B::Tensor>,
        rank: &Rank<B>,
        sigmas: &[f32],
    ) -> Result<Vec<B::Tensor>>;

    /// The DiT's output for each of `passes`, whole on every rank, from one packed forward pass. `timesteps` has a row
    /// for each.
    fn predict<B: Backend>(
        networks: &Self::Networks<B::Tensor>,
        rank: &Rank<B>,
        passes: &[PassOf<'_, Self, B::Tensor>],
        timesteps: &B::Tensor,
    ) -> Result<Vec<B::Tensor>>;

    /// Merges the outputs for the prompt and for the negative prompt.
    fn guide<B: Backend>(
        backend: &B,
        positive: &B::Tensor,
        negative: &B::Tensor,
        guidance: &Guidance,
    ) -> Result<B::Tensor>;

    /// The VAE's input: clean latents as a map, at its own scale.
    fn unpatchify<B: Backend>(
        networks: &Self::Networks<B::Tensor>,
        backend: &B,
        latents: &B::Tensor,
        patches: Patches,
    ) -> Result<FeatureMap<B::Tensor>>;

    /// A strip of the picture, with RGB from -1 to 1 in its first three channels.
    fn decode<B: Backend>(
        networks: &Self::Networks<B::Tensor>,
        strip: &Strip<'_, B>,
        latents: FeatureMap<B::Tensor>,
    ) -> Result<FeatureMap<B::Tensor>>;
}

pub(crate) type PassOf<'a, F, T> = Pass<'a, T, <F as Family>::Condition<T>>;

/// One sequence of a forward pass.
pub(crate) struct Pass<'a, T, C> {
    /// `[patches, patch values]` in f32.
    pub latents: &'a T,
    pub condition: &'a C,
}
