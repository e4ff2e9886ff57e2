//! Where one host's flags say that adapters lie, and which of them a request's name can mean.

use std::collections::BTreeMap;
use std::path::{self, Component, Path, PathBuf};

use omni_core::AdapterSource;
use serde::{Deserialize, Serialize};

use crate::files::{EXTENSION, FOLDER_WEIGHTS, Files, OpenError};
use crate::listing;

/// An adapter that a flag names. The operator chose its path, so that may lead anywhere.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The file, folder or id on the hub, as the flag has it.
    pub given: String,
    /// The file of its tensors on this host.
    pub weights: PathBuf,
}

/// All the adapters that one host offers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Places {
    /// `--lora-path`.
    pub fixed: Vec<Place>,
    /// `--lora-modules`.
    pub named: BTreeMap<String, Place>,
    /// `--lora-dir`. Nothing is opened through it that really lies outside it.
    pub folder: Option<PathBuf>,
}

impl Places {
    /// Whether there is no adapter, and never will be.
    pub fn is_empty(&self) -> bool {
        self.fixed.is_empty() && self.named.is_empty() && self.folder.is_none()
    }

    /// Opens an adapter's files.
    pub fn open(&self, source: &AdapterSource) -> Result<Files, OpenError> {
        let open = |place: Option<&Place>| Files::open(&place.ok_or(OpenError::Missing)?.weights, None);
        match (source, &self.folder) {
            (AdapterSource::Fixed(index), _) => open(self.fixed.get(*index)),
            (AdapterSource::Named(name), _) => open(self.named.get(name)),
            (AdapterSource::InFolder(path), Some(folder)) => Files::open(&folder.join(path), Some(folder)),
            (AdapterSource::InFolder(_), None) => Err(OpenError::Missing),
        }
    }

    /// The names that requests may use: those of `--lora-modules`, then those in `--lora-dir`, each in order.
    pub fn names(&self) -> Vec<String> {
        let in_folder =
            self.folder.iter().flat_map(|folder| listing::names(folder, |name| self.named.contains_key(name)));
        self.named.keys().cloned().chain(in_folder).collect()
    }

    /// What a request's name or path may mean, the best first. The text is only compared: it is never opened as it is.
    pub(crate) fn candidates(&self, name: &str) -> Vec<AdapterSource> {
        if self.named.contains_key(name) {
            return vec![AdapterSource::Named(name.into())];
        }
        let absolute = path::absolute(name).unwrap_or_default();
        let is_meant = |Place { given, weights }: &Place| {
            [Path::new(given), weights].iter().any(|path| path::absolute(path).is_ok_and(|path| path == absolute))
        };
        let roots = self.folder.iter().flat_map(|folder| [path::absolute(folder), folder.canonicalize()]).flatten();
        let tails = roots.filter_map(|root| absolute.strip_prefix(root).ok());
        let in_folder = [Path::new(name)].into_iter().chain(tails).filter_map(plain_relative).flat_map(weights_paths);

        let named = self.named.iter().filter(|(_, place)| is_meant(place)).map(|(name, _)| name.clone());
        let fixed = self.fixed.iter().position(is_meant).map(AdapterSource::Fixed);
        in_folder.map(AdapterSource::InFolder).chain(named.map(AdapterSource::Named)).chain(fixed).collect()
    }

    /// What messages call an adapter. It shows no more of the host's paths than a file's name.
    pub(crate) fn label(&self, source: &AdapterSource) -> String {
        match source {
            AdapterSource::Fixed(index) => {
                let name = self.fixed.get(*index).and_then(|place| Path::new(&place.given).file_name());
                name.unwrap_or("--lora-path".as_ref()).to_string_lossy().into()
            }
            AdapterSource::Named(name) => name.clone(),
            AdapterSource::InFolder(path) => listing::short_name(path).into(),
        }
    }
}

/// `path` without `.` and repeated slashes, unless it is empty, is absolute or has `..`.
fn plain_relative(path: &Path) -> Option<String> {
    let parts = path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(part) => part.to_str(),
        _ => None,
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|path| !path.is_empty())
}

/// The files that a name in `--lora-dir` may stand for.
fn weights_paths(name: String) -> Vec<String> {
    let in_subfolder = FOLDER_WEIGHTS.map(|file| format!("{name}/{file}"));
    let extended = format!("{name}{EXTENSION}");
    name.ends_with(EXTENSION).then_some(name).into_iter().chain([extended]).chain(in_subfolder).collect()
}
