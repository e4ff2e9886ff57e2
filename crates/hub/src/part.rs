//! Finds the weights that replace a part of a model: a file or a folder on this machine, or one file on the hub.

use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::client::{Client, Listing};
use crate::environment::Environment;
use crate::snapshot::{self, Snapshot};
use crate::{Error, is_repository_id, selection};

/// `--revision` is the model's, so a part always comes from its own repository's main branch.
const REVISION: &str = "main";
const EXTENSIONS: [&str; 3] = [".safetensors", ".sft", ".gguf"];
/// How many of a repository's files an error lists.
const EXAMPLES: usize = 16;

/// Where a part's weights are.
#[derive(Debug, PartialEq)]
pub enum Part<'a> {
    /// A file or a folder on this machine.
    Local(PathBuf),
    /// A file on the hub.
    Remote {
        /// `owner/name`.
        repository: &'a str,
        /// The file's path in the repository.
        file: &'a str,
    },
}

impl<'a> Part<'a> {
    /// Tells what `name` is, without asking the hub. A name in a folder that exists here is taken to be mistyped.
    pub fn parse(name: &'a str) -> Result<Self, Error> {
        let path = Path::new(name);
        if path.exists() {
            return Ok(Self::Local(path.into()));
        }
        let remote = name.match_indices('/').nth(1).map(|(slash, _)| (&name[..slash], &name[slash + 1..]));
        let is_possible = |(repository, file): &(&str, &str)| {
            is_repository_id(repository) && is_weights(file) && file.split('/').all(selection::is_plain)
        };
        match remote.filter(is_possible).filter(|_| !path.parent().is_some_and(Path::is_dir)) {
            Some((repository, file)) => Ok(Self::Remote { repository, file }),
            None => Err(Error::NoPart(name.into())),
        }
    }

    /// Its path on this machine, after downloading it if need be. `progress` is told the bytes so far, and their total.
    pub fn fetch(&self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<PathBuf, Error> {
        let (repository, file) = match self {
            Self::Local(path) => return Ok(path.clone()),
            Self::Remote { repository, file } => (*repository, *file),
        };
        let (name, environment) = (format!("{repository}/{file}"), Environment::read(|name| std::env::var(name).ok()));
        let cache = Cache::new(&environment.cache, repository);
        let cached = cache.find(REVISION).map(|snapshot| snapshot.join(file)).filter(|path| path.is_file());
        let client = Client::new(&environment, repository);
        let fetched = snapshot::update_or_cached(&name, &environment, &client, REVISION, cached, |listing| {
            check_listed(repository, file, listing)?;
            let (snapshot, folder) =
                (Snapshot { client: &client, cache: &cache, commit: &listing.commit }, cache.snapshot(&listing.commit));
            snapshot.download_weights(&snapshot.missing(&[file])?, progress)?;
            cache.remember(REVISION, &listing.commit)?;
            Ok(folder.join(file))
        });
        fetched.map_err(|error| match error {
            Error::Denied { status, .. } => Error::PartDenied { name, status },
            error => error,
        })
    }
}

fn is_weights(file: &str) -> bool {
    EXTENSIONS.iter().any(|extension| file.to_lowercase().ends_with(extension))
}

fn check_listed(repository: &str, file: &str, Listing { files, .. }: &Listing) -> Result<(), Error> {
    if files.iter().any(|listed| listed == file) {
        return Ok(());
    }
    let mut others: Vec<_> = files.iter().map(String::as_str).filter(|other| is_weights(other)).collect();
    // Shards have the longest names, and are of no use alone.
    others.sort_by_key(|other| other.len());
    others.truncate(EXAMPLES);
    let remedy = match &others[..] {
        [] => "it has no .safetensors or .gguf file at all, so name another repository".into(),
        others => format!("name one that it has, such as {}", others.join(", ")),
    };
    Err(Error::Unsupported(format!("`{repository}` has no file `{file}`; {remedy}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_repositorys_file_of_weights_is_sent_to_the_hub() {
        let remote = Part::Remote { repository: "owner/name", file: "split_files/vae/ae.safetensors" };
        assert_eq!(Part::parse("owner/name/split_files/vae/ae.safetensors").unwrap(), remote);
        for name in
            ["a.gguf", "models/a.gguf", "/a/b/c.gguf", "./a/b.gguf", "a/b/../c.gguf", "a/b//c.gguf", "a/b/c.bin"]
        {
            assert!(matches!(Part::parse(name), Err(Error::NoPart(_))), "{name}");
        }
    }
}
