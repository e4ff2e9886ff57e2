//! Brings a repository's snapshot up to date: `model_index.json`, then the configs, then the weights.
//!
//! All files come from one commit, and a branch is pointed at it only once they are all here. An interrupted update
//! therefore leaves the last whole snapshot to fall back on.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, panic, thread};

use serde_json::Value;

use crate::cache::Cache;
use crate::client::{Client, Listing, RemoteFile};
use crate::environment::Environment;
use crate::selection::{self, Component, MODEL_INDEX};
use crate::{Error, Query, rate_limit, transfer};

const CONNECTIONS: usize = 8;

pub fn fetch(query: &Query, environment: &Environment) -> Result<PathBuf, Error> {
    let cache = Cache::new(&environment.cache, query.model);
    let is_usable =
        |snapshot: &PathBuf| snapshot.join(MODEL_INDEX).exists() && (!query.weights || is_whole(query, snapshot));
    let cached = cache.find(query.revision).filter(is_usable);
    let client = Client::new(environment, query.model);
    update_or_cached(query.model, environment, &client, query.revision, cached, |listing| {
        update(query, &client, &cache, listing)
    })
}

/// What `update` makes of the files of `revision`, or the `cached` copy of `name` if the hub is not to be had.
pub fn update_or_cached(
    name: &str,
    environment: &Environment,
    client: &Client,
    revision: &str,
    cached: Option<PathBuf>,
    update: impl FnOnce(&Listing) -> Result<PathBuf, Error>,
) -> Result<PathBuf, Error> {
    if environment.offline {
        return cached.ok_or_else(|| Error::Offline(name.into()));
    }
    // With a cached copy at hand, looking for a newer commit is not worth a wait.
    let max_wait = if cached.is_some() { Duration::ZERO } else { rate_limit::MAX_WAIT };
    match (client.list(revision, max_wait).and_then(|listing| update(&listing)), cached) {
        (Err(error), Some(path)) if error.is_hub_failure() => {
            tracing::warn!("using the cached copy of {name}: {error}");
            Ok(path)
        }
        (outcome, _) => outcome,
    }
}

fn update(query: &Query, client: &Client, cache: &Cache, listing: &Listing) -> Result<PathBuf, Error> {
    let unsupported = |problem| Error::Unsupported(format!("`{}` {problem}", query.model));
    selection::check_layout(&listing.files).map_err(unsupported)?;
    let snapshot = Snapshot { client, cache, commit: &listing.commit };
    let folder = cache.snapshot(&listing.commit);

    snapshot.download(&snapshot.missing(&[MODEL_INDEX])?, &|_, _| ())?;
    let index = folder.join(MODEL_INDEX);
    (query.check)(&index).map_err(Error::Unsupported)?;

    let components = selection::components(&read_json(&index)?, &listing.files);
    let configs: Vec<_> = components.iter().flat_map(Component::configs).collect();
    snapshot.download(&snapshot.missing(&configs)?, &|_, _| ())?;
    if !query.weights {
        return Ok(folder);
    }
    let weights = snapshot.missing(&weight_files(query, &components, &folder, unsupported)?)?;
    if !weights.is_empty() {
        (query.check_configs)(&folder).map_err(Error::Unsupported)?;
    }
    snapshot.download_weights(&weights, query.progress)?;
    cache.remember(query.revision, &listing.commit)?;
    Ok(folder)
}

/// The files of weights of the components that are not replaced. Their shard indexes must be in `folder` already.
fn weight_files<'a>(
    query: &Query,
    components: &[Component<'a>],
    folder: &Path,
    unsupported: impl Fn(String) -> Error,
) -> Result<Vec<&'a str>, Error> {
    let mut weights = Vec::new();
    for component in components.iter().filter(|component| !query.replaced.contains(&component.name)) {
        let shard_index = component.shard_index().map(|name| read_json(&folder.join(name))).transpose()?;
        weights.extend(component.weights(shard_index.as_ref()).map_err(&unsupported)?);
    }
    Ok(weights)
}

/// Whether a cached snapshot has all the weights in use. An interrupted download leaves one that has not, and so does a Python
/// program that fetched a single file.
fn is_whole(query: &Query, snapshot: &Path) -> bool {
    let children = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let paths = children(snapshot).flat_map(|component| children(&component)).filter(|path| path.exists());
    let files: Vec<_> = paths.filter_map(|path| Some(path.strip_prefix(snapshot).ok()?.to_str()?.into())).collect();
    read_json(&snapshot.join(MODEL_INDEX))
        .and_then(|index| weight_files(query, &selection::components(&index, &files), snapshot, Error::Unsupported))
        .is_ok()
}

fn read_json(path: &Path) -> Result<Value, Error> {
    let text = fs::read_to_string(path).map_err(Error::disk(path))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::Unsupported(format!("{} is not valid JSON: {error}; try another --revision", path.display()))
    })
}

pub struct Snapshot<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a Cache,
    pub commit: &'a str,
}

impl Snapshot<'_> {
    /// The hashes and sizes of those files that the snapshot lacks.
    pub fn missing(&self, names: &[&str]) -> Result<Vec<RemoteFile>, Error> {
        let folder = self.cache.snapshot(self.commit);
        let absent: Vec<_> = names.iter().filter(|name| !folder.join(name).exists()).collect();
        in_parallel(&absent, |name| self.client.describe(self.commit, name))
    }

    /// Downloads large files, and logs that it does.
    pub fn download_weights(&self, files: &[RemoteFile], progress: &(dyn Fn(u64, u64) + Sync)) -> Result<(), Error> {
        if !files.is_empty() {
            let gigabytes = files.iter().map(|file| file.size).sum::<u64>() as f64 / 1e9;
            tracing::info!(
                "downloading {gigabytes:.1} GB of weights into {}",
                self.cache.snapshot(self.commit).display()
            );
        }
        self.download(files, progress)
    }

    pub fn download(&self, files: &[RemoteFile], progress: &(dyn Fn(u64, u64) + Sync)) -> Result<(), Error> {
        let total = files.iter().map(|file| file.size).sum();
        let lengths: Vec<_> = files.iter().map(|file| (file, AtomicU64::new(0))).collect();
        in_parallel(&lengths, |(remote, length)| {
            let reached = |bytes| {
                length.store(bytes, Ordering::Relaxed);
                progress(lengths.iter().map(|(_, length)| length.load(Ordering::Relaxed)).sum(), total);
            };
            let complete = |file: &_, path: &_| transfer::complete(self.client, remote, file, path, &reached);
            self.cache.add(self.commit, remote, complete).map(|()| reached(remote.size))
        })?;
        Ok(())
    }
}

/// Maps `items` on up to [`CONNECTIONS`] threads, keeping their order.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R, Error> + Sync) -> Result<Vec<R>, Error> {
    thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(CONNECTIONS).max(1));
        let threads: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter().map(&work).collect::<Result<Vec<_>, _>>())).collect();
        let mut results = Vec::new();
        for thread in threads {
            results.extend(thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
        }
        Ok(results)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "downloads from huggingface.co"]
    fn a_file_arrives_from_the_real_hub() {
        let (folder, repository) = (tempfile::tempdir().unwrap(), "sentence-transformers/all-MiniLM-L6-v2");
        let environment = Environment { token: None, ..Environment::read(|name| std::env::var(name).ok()) };
        let (client, cache) = (Client::new(&environment, repository), Cache::new(folder.path(), repository));
        let commit = client.list("main", Duration::ZERO).unwrap().commit;
        let snapshot = Snapshot { client: &client, cache: &cache, commit: &commit };
        snapshot.download(&snapshot.missing(&["config.json"]).unwrap(), &|_, _| ()).unwrap();

        let config = fs::read(cache.snapshot(&commit).join("config.json")).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&config).unwrap()["model_type"], "bert");
    }
}
