//! The checkpoint that is built into the binary. Unpacked, it is a folder like any other.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use include_dir::{Dir, DirEntry, include_dir};

use crate::Error;

static CHECKPOINT: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../demo/checkpoint");
const FOLDER: &str = concat!("demo-", env!("DEMO_FINGERPRINT"));

/// Unpacks the demo into the user's cache, or failing that among the temporary files.
pub fn unpack() -> Result<PathBuf, Error> {
    if let Some(Ok(folder)) = omni_core::cache_folder().as_deref().map(unpack_into) {
        return Ok(folder);
    }
    let temporary = env::temp_dir().join(format!("omni-{}", rustix::process::getuid().as_raw()));
    unpack_into(&temporary).map_err(Error::disk(&temporary))
}

/// Each file appears whole or not at all, so launches may race, and one that finds a file gone puts it back.
fn unpack_into(parent: &Path) -> io::Result<PathBuf> {
    let folder = parent.join(FOLDER);
    write_missing(&CHECKPOINT, &folder)?;
    Ok(folder)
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
