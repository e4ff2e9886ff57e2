//! One repository's part of the Hugging Face cache, which Python programs share:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               contents; ETAG.incomplete while they arrive
//!                    /snapshots/COMMIT/FILE    a relative link to a blob, or without links the file itself
//!                    /refs/REVISION            the commit that a branch or tag last named
//! .locks/models--OWNER--NAME/ETAG.lock         held by whoever is writing that blob
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::client::RemoteFile;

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

    /// Points a branch or tag at a commit. Writes nothing if it already points there, so a complete cache may be
    /// read-only.
    pub fn remember(&self, revision: &str, commit: &str) -> Result<(), Error> {
        if self.find(revision) == Some(self.snapshot(commit)) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        create_parent(&path)?;
        fs::write(&path, commit).map_err(Error::disk(&path))
    }

    /// Puts a file in a snapshot. Unless its blob is here, `complete` is given the partial blob to fill and check.
    pub fn add(
        &self,
        commit: &str,
        remote: &RemoteFile,
        complete: impl FnOnce(&File, &Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let RemoteFile { name, etag, size, .. } = remote;
        let _lock = lock(&self.locks.join(format!("{etag}.lock")), name)?;
        let (blob, entry) = (self.root.join("blobs").join(etag), self.snapshot(commit).join(name));
        let is_whole = |path: &Path| fs::metadata(path).is_ok_and(|found| found.len() == *size);
        // Another process may bring the file at any time, if the lock does not work.
        let is_here = || is_whole(&blob) || is_whole(&entry);

        let is_new = !is_here();
        if is_new {
            let partial = blob.with_file_name(format!("{etag}.incomplete"));
            let file = open(&partial)?;
            complete(&file, &partial).inspect_err(|error| {
                if matches!(error, Error::Corrupt { .. }) {
                    fs::remove_file(&partial).ok();
                }
            })?;
            file.sync_all().map_err(Error::disk(&partial))?;
            if !is_here() {
                fs::rename(&partial, &blob)
                    .or_else(|error| is_here().then_some(()).ok_or(Error::disk(&blob)(error)))?;
            }
        }

        create_parent(&entry)?;
        let target = format!("{}../blobs/{etag}", "../".repeat(name.split('/').count()));
        if is_whole(&entry) || symlink(target, &entry).is_ok() {
            return Ok(());
        }
        // Without symbolic links, `huggingface_hub` moves a new blob into the snapshot, and copies an old one, which
        // other snapshots may use.
        let placed = if is_new { fs::rename(&blob, &entry) } else { copy_atomically(&blob, &entry) };
        placed.or_else(|error| is_whole(&entry).then_some(()).ok_or(Error::disk(&entry)(error)))
    }
}

/// Takes a blob's lock, which is held until the returned file is closed. A file system without `flock` gets no lock.
fn lock(path: &Path, name: &str) -> Result<File, Error> {
    // Only opening the file tells whether it is there: another launch may remove it at any moment.
    let (file, existed) = match File::options().read(true).write(true).open(path) {
        Ok(file) => (file, true),
        Err(_) => (open(path)?, false),
    };
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            tracing::info!("waiting for another download of {name} to finish");
            file.lock().map_err(Error::disk(path))?;
        }
        Err(TryLockError::Error(error)) => {
            tracing::debug!("downloading {name} without a lock: {error}");
            // On such a file system `huggingface_hub` waits for as long as the lock's file exists.
            if !existed {
                fs::remove_file(path).ok();
            }
        }
    }
    Ok(file)
}

fn copy_atomically(source: &Path, destination: &Path) -> io::Result<()> {
    let copy = tempfile::NamedTempFile::new_in(source.parent().unwrap_or(source))?;
    fs::copy(source, &copy)?;
    Ok(copy.persist(destination).map(drop)?)
}

fn open(path: &Path) -> Result<File, Error> {
    create_parent(path)?;
    File::options().create(true).truncate(false).read(true).write(true).open(path).map_err(Error::disk(path))
}

fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::disk(parent)))
}
