//! Finds the model and checks it, before any worker is started.

use std::path::PathBuf;

use anyhow::Result;
use omni_core::ModelInfo;
use omni_hub::Query;
use omni_models::Model;

use crate::terminal;

/// A checkpoint on this machine whose configs and tensors are in order.
pub struct Checkpoint {
    pub folder: PathBuf,
    pub info: ModelInfo,
}

impl Checkpoint {
    /// Blocks for as long as any download takes.
    pub fn find(model: &str, revision: &str) -> Result<Self> {
        let bar = terminal::bytes_bar("Downloading");
        let folder = omni_hub::resolve(&Query {
            model,
            revision,
            check: &|index| omni_models::check_architecture(index).map_err(|error| error.to_string()),
            progress: &|done, total| terminal::advance(&bar, done, total),
        })?;
        let info = Model::open(&folder)?.info().clone();
        Ok(Self { folder, info })
    }
}
