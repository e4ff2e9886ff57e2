//! Checkpoints, text encoders, DiTs, VAEs and samplers, each written once over [`omni_backend::Backend`].
//!
//! [`Model::open`] checks a diffusers folder without reading its weights. [`Model::load`] puts it on a device and
//! returns a [`Pipeline`], which takes jobs from prompt to pixels a step at a time.

mod autoencoder_kl;
mod checkpoint;
mod decoder;
mod error;
mod family;
mod layers;
mod model;
mod pipeline;
mod probe;
mod qwen_image;
mod runner;
mod sampling;
mod stream;
mod text;
mod timesteps;
mod z_image;

pub use error::{Error, Result};
pub use model::{Model, check_architecture};
pub use pipeline::{Encoded, Pipeline};
pub use probe::{ProbeInput, ProbeOutput, probe};
