//! One repository's part of the Hugging Face cache, which Python programs share:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               contents; ETAG.incomplete while they arrive
//!                    /snapshots/COMMIT/FILE    a relative link to a blob
//!                    /refs/REVISION            the commit that a branch or tag last named
//! .locks/models--OWNER--NAME/ETAG.lock         held by whoever is writing that blob
//! ```

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::Error;

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(hub_cache: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { root: hub_cache.join(&name), locks: hub_cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The snapshot of a branch, tag or commit, if there is one.
    pub fn find(&self, revision: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        Some(self.snapshot(commit.trim())).filter(|snapshot| snapshot.is_dir())
    }

    /// Points a branch or tag at a commit. Writes nothing if it does so already, so a full cache may be read-only.
    pub fn remember(&self, revision: &str, commit: &str) -> Result<(), Error> {
        if self.find(revision) == Some(self.snapshot(commit)) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        create_parent(&path)?;
        fs::write(&path, commit).map_err(Error::disk(&path))
    }

    /// Puts a file in a snapshot. Unless its blob is here, `complete` is given the partial one to append to.
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        complete: impl FnOnce(&mut File, &Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let lock_path = self.locks.join(format!("{etag}.lock"));
        let lock = open_to_append(&lock_path)?;
        lock.lock().map_err(Error::disk(&lock_path))?;

        let blob = self.root.join("blobs").join(etag);
        if !blob.exists() {
            let partial = blob.with_file_name(format!("{etag}.incomplete"));
            let mut file = open_to_append(&partial)?;
            complete(&mut file, &partial)?;
            file.sync_all().and_then(|()| fs::rename(&partial, &blob)).map_err(Error::disk(&blob))?;
        }

        let link = self.snapshot(commit).join(name);
        create_parent(&link)?;
        match symlink(format!("{}../blobs/{etag}", "../".repeat(name.split('/').count())), &link) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(Error::disk(&link)(error)),
            _ => Ok(()),
        }
    }
}

fn open_to_append(path: &Path) -> Result<File, Error> {
    create_parent(path)?;
    File::options().create(true).append(true).open(path).map_err(Error::disk(path))
}

fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::disk(parent)))
}
