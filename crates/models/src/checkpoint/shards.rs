//! The weights in a component's own folder, read as diffusers or transformers reads them: unquantised, and under that
//! library's names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use omni_backend::StoredRows;

use super::selection::{Selection, select, warn_of_unused};
use super::source::{Table, TensorSource};
use super::tensors::{self, Decoded, Tensors};
use super::{Component, FETCH_AGAIN, Folder, naming};
use crate::{Error, Result};

pub(super) struct Shards {
    component: Component,
    /// Where the files are, for messages.
    folder: PathBuf,
    tensors: Tensors,
    /// See [`Selection::listed`].
    listed: BTreeMap<String, PathBuf>,
}

impl Shards {
    pub fn open(checkpoint: &Folder, component: Component) -> Result<Self> {
        let folder = checkpoint.path.join(component.folder);
        let Selection { files, listed } = select(checkpoint, &folder, component)?;
        files.iter().for_each(|path| checkpoint.record(path));
        let shards = Self { component, folder, tensors: tensors::map(&files)?, listed };
        if let Some(reason) = naming::explain_ignored(shards.names(), component) {
            checkpoint.warn(&shards.folder, format!("ignoring some tensors, as diffusers does: {reason}"));
        }
        warn_of_unused(checkpoint, &shards.folder);
        Ok(shards)
    }

    fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.tensors.keys().map(String::as_str)
    }

    /// The tensor `name`, which must have `shape`.
    fn get(&self, name: &str, shape: &[usize]) -> Result<Decoded<'_>> {
        let stored = self.tensors.get(name).ok_or_else(|| self.missing(name))?;
        let problem = match stored.float_type() {
            None => format!(
                "is {}, and a model's own weights must be in f32, f16 or bf16; {}",
                stored.entry.type_name,
                self.component.give_with_flag(self.folder.display())
            ),
            Some(_) if stored.entry.shape != shape => format!(
                "has shape {:?}, but {} implies {shape:?}; use the config that belongs to these weights",
                stored.entry.shape,
                self.config().display()
            ),
            Some(dtype) => return Ok(Decoded { stored, dtype, scales: None }),
        };
        Err(Error::file(&stored.file.path, format!("the tensor `{name}` {problem}")))
    }

    /// The error for a tensor that no file has.
    fn missing(&self, name: &str) -> Error {
        if let Some(shard) = self.listed.get(name) {
            return Error::file(shard, format!("this shard lacks `{name}`, which the index lists; {FETCH_AGAIN}"));
        }
        let reason = naming::explain_missing(name, self.names(), self.component).unwrap_or_else(|| {
            let example = self.names().next().map(|first| format!(", such as `{first}`")).unwrap_or_default();
            format!(
                "{} implies it, and the files have {} others{example}; use the config and the weights of one model",
                self.config().display(),
                self.tensors.len()
            )
        });
        Error::file(&self.folder, format!("there is no tensor `{name}`: {reason}"))
    }

    fn config(&self) -> PathBuf {
        self.folder.join("config.json")
    }
}

impl TensorSource for Shards {
    fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn matrix(&self, name: &str, shape: &[usize]) -> Result<StoredRows<'_>> {
        Ok(self.get(name, shape)?.matrix(shape))
    }

    fn table(&self, name: &str, shape: [usize; 2]) -> Result<Box<dyn Table>> {
        Ok(self.get(name, &shape)?.table(shape))
    }
}
