//! Fetches an adapter from the hub: one file of weights, with its config if PEFT saved it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::client::{Client, Listing};
use crate::environment::Environment;
use crate::snapshot::{self, Snapshot};
use crate::{Error, is_repository_id};

const BRANCH: &str = "main";
const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
const PEFT_CONFIG: &str = "adapter_config.json";
/// The most files that an error lists.
const MAX_LISTED: usize = 40;

/// Returns the weights of `owner/repo`, `owner/repo/folder` or `owner/repo/file`, which must hold exactly one adapter.
/// `progress` is called with the bytes that have arrived, and their total.
pub fn fetch_adapter(id: &str, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<PathBuf, Error> {
    let (repository, path) = id.match_indices('/').nth(1).map_or((id, ""), |(at, _)| (&id[..at], &id[at + 1..]));
    // `styles/a.safetensors` has the form of an id, but is far more likely a mistyped path. So is a name in a folder here.
    let is_mistyped = repository.ends_with(".safetensors") || !path.is_empty() && Path::new(repository).is_dir();
    if is_mistyped || !is_repository_id(repository) {
        let problem = "there is no such file or folder, and an adapter on the hub is owner/repo or owner/repo/file";
        return Err(Error::Unsupported(problem.into()));
    }
    let environment = Environment::read(|name| std::env::var(name).ok());
    let cache = Cache::new(&environment.cache, repository);
    let cached =
        cache.find(BRANCH).and_then(|folder| Some(folder.join(choose(repository, path, &files_in(&folder)).ok()?)));
    let client = Client::new(&environment, repository);
    let fetched = snapshot::update_or_cached(id, &environment, &client, BRANCH, cached, |Listing { commit, files }| {
        let snapshot = Snapshot { client: &client, cache: &cache, commit };
        let weights = choose(repository, path, files)?;
        // The config comes first, so that weights in the cache are never without theirs.
        let config = weights.strip_suffix(PEFT_WEIGHTS).map(|folder| format!("{folder}{PEFT_CONFIG}"));
        if let Some(config) = config.filter(|config| files.contains(config)) {
            snapshot.download(&snapshot.missing(&[&config])?, &|_, _| ())?;
        }
        snapshot.download_weights(&snapshot.missing(&[weights])?, progress)?;
        cache.remember(BRANCH, commit)?;
        Ok(cache.snapshot(commit).join(weights))
    });
    fetched.map_err(|error| match error {
        Error::Denied { status, .. } => Error::PartDenied { name: id.into(), status },
        error => error,
    })
}

/// The one file of weights that is `path`, or lies under it.
fn choose<'a>(repository: &str, path: &str, files: &'a [String]) -> Result<&'a str, Error> {
    let stays_inside = |file: &str| file.split('/').all(|part| !["", ".", ".."].contains(&part));
    let all: Vec<_> = files.iter().filter(|file| file.ends_with(".safetensors") && stays_inside(file)).collect();
    let meant: Vec<_> = all.iter().copied().filter(|file| Path::new(file).starts_with(path)).collect();
    let (problem, listed) = match meant[..] {
        [only] => return Ok(only),
        [] if all.is_empty() => return Err(Error::Unsupported(format!("`{repository}` has no .safetensors file"))),
        [] => (format!("has no weights at `{path}`"), all),
        _ => (format!("has {} files of weights", meant.len()), meant),
    };
    let names: Vec<_> = listed.iter().take(MAX_LISTED).map(|file| file.escape_debug().to_string()).collect();
    let more = if listed.len() > MAX_LISTED { ", ..." } else { "" };
    Err(Error::Unsupported(format!(
        "`{repository}` {problem}; give {repository}/FILE with one of: {}{more}",
        names.join(", ")
    )))
}

/// The paths of a cached snapshot's files, from its root.
fn files_in(snapshot: &Path) -> Vec<String> {
    let (mut files, mut folders) = (Vec::new(), vec![snapshot.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else if entry.path().is_file() {
                files.extend(entry.path().strip_prefix(snapshot).ok().and_then(Path::to_str).map(String::from));
            }
        }
    }
    files
}
