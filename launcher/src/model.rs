//! Finds the model and checks it, before any worker is started.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use omni_core::{Defaults, LoadFormat, ModelInfo, Parts, Quantization};
use omni_hub::Query;
use omni_models::Model;

use crate::terminal;

/// How much of each end of a file is read. A shard has its tensors' names at one end, and weights at the other.
const SAMPLE_BYTES: u64 = 1 << 20;

/// A model as the user names it.
pub struct Wanted<'a> {
    pub model: &'a str,
    pub revision: &'a str,
    /// The files, folders or paths on the hub that replace some of its networks.
    pub parts: Parts<String>,
    /// Whether the weights of the other networks are read.
    pub format: LoadFormat,
}

/// Refuses a name that cannot be a model's, without asking the hub.
pub fn check_name(model: &str) -> Result<()> {
    Ok(omni_hub::check_name(model)?)
}

/// A checkpoint on this machine whose configs and tensors are in order.
pub struct Checkpoint {
    pub folder: PathBuf,
    pub replacements: Parts<PathBuf>,
    pub model: Model,
}

impl Checkpoint {
    /// Finds the model, which blocks for as long as any download takes.
    pub fn find(wanted: &Wanted<'_>, quantization: &Quantization) -> Result<Self> {
        Self::find_if(wanted, quantization, |_| Ok(()))
    }

    /// Like [`find`](Self::find), but downloads weights only if the model that the configs describe is `usable`.
    pub fn find_if(
        wanted: &Wanted<'_>,
        quantization: &Quantization,
        usable: impl Fn(&Model) -> Result<()>,
    ) -> Result<Self> {
        let &Wanted { model, revision, format, .. } = wanted;
        let replacements = wanted.parts.iter().map(|(part, given)| (part.clone(), given.into())).collect();
        let check_configs =
            |folder: &Path| usable(&Model::open(folder, &replacements, LoadFormat::Dummy, quantization)?);
        let bar = terminal::bytes_bar("Downloading");
        let folder = omni_hub::resolve(&Query {
            model,
            revision,
            check: &|index| omni_models::check_architecture(index).map_err(|error| error.to_string()),
            weights: format == LoadFormat::Safetensors,
            check_configs: &|folder| check_configs(folder).map_err(|error| format!("{error:#}")),
            progress: &|done, total| terminal::advance(&bar, done, total),
        })?;
        let model = Model::open(&folder, &replacements, format, quantization)?;
        model.findings().warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Self { model, folder, replacements })
    }

    /// Logs the model's defaults, where they come from, and how to change them.
    pub fn log_defaults(&self) {
        let ModelInfo { defaults: Defaults { size, steps, guidance_scale, .. }, guidance, .. } = self.model.info();
        tracing::info!(
            "the model's defaults are {size}, {steps} steps and {} {guidance_scale} ({}); --default-sampling-params \
             overrules them",
            guidance.field(),
            self.model.defaults_origin()
        );
    }

    /// A name that is the same for copies of a checkpoint wherever they lie, and differs for a fine-tune.
    pub fn fingerprint(&self) -> Result<String> {
        let mut hasher = crc32fast::Hasher::new();
        for path in self.model.findings().files {
            sample(&path, &mut hasher).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(format!("{} {:08x}", self.model.info().family, hasher.finalize()))
    }
}

fn sample(path: &Path, hasher: &mut crc32fast::Hasher) -> io::Result<()> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let mut bytes = vec![0; length.min(SAMPLE_BYTES) as usize];
    for offset in [0, length.saturating_sub(SAMPLE_BYTES)] {
        file.read_exact_at(&mut bytes, offset)?;
        hasher.update(&bytes);
    }
    Ok(())
}
