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

use omni_backend::Device;
use omni_core::{LoadFormat, Quantization};

use crate::{Error, Result};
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
    /// Whether its attention is to be in 8 bits.
    pub quantize_attention: bool,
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
            quantize_attention: false,
        })
    }

    /// Refuses a device that lacks the precision that was asked for.
    pub fn check_device(&self, device: &Device) -> Result<()> {
        if self.fp8.is_some() && !device.has_fp8 {
            let problem = format!("{} has no FP8: remove --quantization fp8, or use an Ada or later GPU", device.name);
            return Err(Error::Quantization(problem));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_without_fp8_is_refused_by_name() {
        let check = |quantization, has_fp8| {
            let name = "NVIDIA A100".into();
            let device = Device { name, free_bytes: None, value_bytes: 2, has_fp8, resident_threads: None };
            Checkpoint::open(Path::new("model"), LoadFormat::Dummy, quantization).unwrap().check_device(&device)
        };
        let fp8 = Quantization::Fp8 { exempt: Vec::new() };
        let message = check(&fp8, false).unwrap_err().to_string();
        assert!(message.contains("NVIDIA A100 has no FP8") && message.contains("--quantization fp8"), "{message}");
        assert!(check(&fp8, true).is_ok() && check(&Quantization::None, false).is_ok());
    }
}
