//! The checkpoint and the adapters that are built into the binary. Unpacked, they are files like any others.

use std::collections::BTreeMap;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use include_dir::{Dir, DirEntry, include_dir};

use crate::Error;

static CHECKPOINT: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../demo/checkpoint");
static ADAPTERS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../demo/adapters");

/// Unpacks the demo's checkpoint, and returns its folder.
pub fn unpack() -> Result<PathBuf, Error> {
    unpack_as(&CHECKPOINT, concat!("demo-", env!("DEMO_FINGERPRINT")))
}

/// Unpacks the demo's adapters, and returns the file of each by its name.
pub fn demo_adapters() -> Result<BTreeMap<String, PathBuf>, Error> {
    let folder = unpack_as(&ADAPTERS, concat!("demo-adapters-", env!("DEMO_FINGERPRINT")))?;
    let named = |path: &Path| Some((path.to_str()?.strip_suffix(".safetensors")?.into(), folder.join(path)));
    Ok(ADAPTERS.files().filter_map(|file| named(file.path())).collect())
}

/// Unpacks `source` to a folder called `name` in the user's cache, or failing that among the temporary files.
///
/// Only missing files are written. Each appears atomically, so several launches may do this at once.
fn unpack_as(source: &Dir, name: &str) -> Result<PathBuf, Error> {
    let unpack_into = |parent: &Path| write_missing(source, &parent.join(name)).map(|()| parent.join(name));
    if let Some(Ok(folder)) = omni_core::cache_folder().as_deref().map(unpack_into) {
        return Ok(folder);
    }
    let user = rustix::process::geteuid().as_raw();
    let temporary = env::temp_dir().join(format!("omni-{user}"));
    claim(&temporary, user).and_then(|()| unpack_into(&temporary)).map_err(Error::disk(&temporary))
}

/// Makes a private folder, or checks that the existing one is this user's: anyone can write to its parent.
fn claim(folder: &Path, user: u32) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let found = fs::symlink_metadata(folder)?;
    if found.is_dir() && found.uid() == user { Ok(()) } else { Err(io::Error::other("it is not this user's folder")) }
}

fn write_missing(source: &Dir, root: &Path) -> io::Result<()> {
    fs::create_dir_all(root.join(source.path()))?;
    source.entries().iter().try_for_each(|entry| match entry {
        DirEntry::Dir(child) => write_missing(child, root),
        DirEntry::File(file) => {
            let path = root.join(file.path());
            if fs::metadata(&path).is_ok_and(|found| found.len() == file.contents().len() as u64) {
                return Ok(());
            }
            let partial = tempfile::NamedTempFile::new_in(root)?;
            fs::write(&partial, file.contents())?;
            Ok(partial.persist(path).map(drop)?)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_own_folder_is_claimed() {
        let (root, user) = (tempfile::tempdir().unwrap(), rustix::process::geteuid().as_raw());
        let (folder, link) = (root.path().join("own"), root.path().join("link"));
        claim(&folder, user).unwrap();
        assert_eq!(fs::metadata(&folder).unwrap().mode() & 0o077, 0);
        assert!(claim(&folder, user + 1).is_err());
        std::os::unix::fs::symlink(&folder, &link).unwrap();
        assert!(claim(&link, user).is_err());
    }
}
