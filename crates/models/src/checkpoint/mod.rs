//! A diffusers folder: its configs, its safetensors shards, and the way a network asks for its weights.

mod config;
mod dummy;
mod fp8;
mod shards;
mod weights;

use std::path::{Path, PathBuf};

pub(crate) use config::{Config, read_config, require};
pub(crate) use shards::Table;
pub(crate) use weights::{Components, Weights};

use omni_core::{LoadFormat, Quantization};

use crate::Result;
use fp8::Exemptions;
use shards::Shards;

/// The remedy for a file that is absent or damaged.
pub(crate) const FETCH_AGAIN: &str = "download or copy the checkpoint again";

/// A checkpoint whose shards are mapped into memory but not yet read.
pub(crate) struct Checkpoint {
    pub folder: PathBuf,
    text_encoder: Shards,
    transformer: Shards,
    vae: Shards,
    /// Present if the DiT is to be in FP8.
    pub fp8: Option<Exemptions>,
}

impl Checkpoint {
    pub fn open(folder: &Path, format: LoadFormat, quantization: &Quantization) -> Result<Self> {
        let open = |component, stem| match format {
            LoadFormat::Safetensors => Shards::open(&folder.join(component), stem),
            LoadFormat::Dummy => Ok(Shards::dummy(&folder.join(component))),
        };
        Ok(Self {
            folder: folder.to_owned(),
            text_encoder: open("text_encoder", "model")?,
            transformer: open("transformer", "diffusion_pytorch_model")?,
            vae: open("vae", "diffusion_pytorch_model")?,
            fp8: match quantization {
                Quantization::None => None,
                Quantization::Fp8 { exempt } => Some(Exemptions::new(exempt)?),
            },
        })
    }
}
