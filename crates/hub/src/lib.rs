//! Turns a model's name into a folder on this machine: a folder as it is, the built-in demo, or a Hugging Face
//! repository by way of the cache that Python's `huggingface_hub` uses. Everything here blocks.

mod cache;
mod client;
mod demo;
mod environment;
mod selection;
mod snapshot;

use std::io;
use std::path::{Path, PathBuf};

use crate::environment::Environment;

/// The name of the model that is built into the binary.
pub const DEMO: &str = "demo";

/// What to find, and how to follow a download.
pub struct Query<'a> {
    /// `demo`, a folder, or `owner/name` on the hub; tried in that order.
    pub model: &'a str,
    /// A branch, tag or commit on the hub.
    pub revision: &'a str,
    /// Judges a repository's `model_index.json` before anything else is downloaded.
    pub check: &'a dyn Fn(&Path) -> Result<(), String>,
    /// Whether weights are wanted. If not, a download stops after the configs.
    pub weights: bool,
    /// Judges a snapshot that has its configs, if its weights are about to be downloaded.
    pub check_configs: &'a dyn Fn(&Path) -> Result<(), String>,
    /// Told the bytes of weights that are here, and their total.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

/// Why a model was not found. The messages are complete, and name the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The name is none of the three kinds.
    #[error("there is no folder `{0}`; a model is a diffusers folder, a Hugging Face id (owner/name), or `demo`")]
    NoFolder(String),
    /// The hub may not be asked, and the cache has nothing.
    #[error("`{0}` is neither a folder nor in the Hugging Face cache; unset HF_HUB_OFFLINE to download it")]
    Offline(String),
    /// The hub does not show the repository to this user.
    #[error(
        "`{name}` is not a folder, and the hub answered {status} for {what}; check the name and --revision, and for a \
         private or gated model, accept its terms and set HF_TOKEN"
    )]
    Denied {
        /// The repository.
        name: String,
        /// What was asked of it.
        what: String,
        /// The HTTP status.
        status: u16,
    },
    /// The hub did not answer, or stopped answering.
    #[error("cannot download {url}: {cause}; check the network and HF_ENDPOINT, then run again to resume")]
    Network {
        /// What was being fetched.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// The repository is not a model that can be served.
    #[error("{0}")]
    Unsupported(String),
    /// A cache cannot be used.
    #[error("cannot use {path}: {cause}; check its permissions and space, or set XDG_CACHE_HOME or HF_HOME")]
    Disk {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    fn disk(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Disk { path: path.into(), cause }
    }
}

/// Refuses a name that cannot be a model's, without asking the hub.
pub fn check_name(model: &str) -> Result<(), Error> {
    let is_possible = model == DEMO || Path::new(model).is_dir() || is_repository_id(model);
    if is_possible { Ok(()) } else { Err(Error::NoFolder(model.into())) }
}

/// Finds a model's folder, unpacking or downloading it first if need be.
pub fn resolve(query: &Query) -> Result<PathBuf, Error> {
    check_name(query.model)?;
    if query.model == DEMO {
        demo::unpack()
    } else if Path::new(query.model).is_dir() {
        Ok(query.model.into())
    } else {
        snapshot::fetch(query, &Environment::read(|name| std::env::var(name).ok()))
    }
}

fn is_repository_id(name: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_path_is_not_sent_to_the_hub() {
        assert!(is_repository_id("Tongyi-MAI/Z-Image-Turbo"));
        for path in ["model", "./model", "../model", "/model", "~/model", "models/", "models/z/turbo", "my models/z"] {
            assert!(!is_repository_id(path), "{path}");
        }
    }
}
