//! Opens an adapter's files, and checks what was really opened.
//!
//! A path is first opened with `O_PATH`, which reads nothing and does not wait for a FIFO. The checks are made on that
//! descriptor, and the same descriptor is then opened for reading. So a link that changes meanwhile cannot lead elsewhere.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub(crate) const EXTENSION: &str = ".safetensors";
const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
const PEFT_CONFIG: &str = "adapter_config.json";
/// What PEFT and diffusers call the weights in the folder that they save an adapter to.
pub(crate) const FOLDER_WEIGHTS: [&str; 2] = [PEFT_WEIGHTS, "pytorch_lora_weights.safetensors"];

/// An adapter's files, open for reading.
pub struct Files {
    /// Its tensors.
    pub weights: File,
    /// A PEFT folder's `adapter_config.json`.
    pub config: Option<File>,
}

/// Why an adapter's files cannot be opened. No message has a path, since clients see them.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// A file outside `--lora-dir` counts as missing, so that a client cannot learn whether it exists.
    #[error("its file is missing, or is not a regular file within what the flags offer; put it there on every host")]
    Missing,
    /// Leaving the config out would change the adapter's strength.
    #[error("its {PEFT_CONFIG} is not a regular file within what the flags offer; copy that file into its folder")]
    StrayConfig,
    /// The file is there, and the system refuses it.
    #[error("its files cannot be read: {0}; check their permissions and their disk")]
    Unreadable(#[from] io::Error),
}

/// What the system records of one version of a file. Times are seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    device_and_inode: (u64, u64),
    length: u64,
    modified: (i64, i64),
    /// No program can set this time back, as `cp -p` does with the other.
    changed: (i64, i64),
}

impl Files {
    /// Opens `weights`, with the config beside it if it is PEFT's. Both must really lie in `within`, if that is given.
    pub(crate) fn open(weights: &Path, within: Option<&Path>) -> Result<Self, OpenError> {
        let within = within.map(fs::canonicalize).transpose().map_err(missing_unless_broken)?;
        let config = weights.with_file_name(PEFT_CONFIG);
        let has_config = weights.ends_with(PEFT_WEIGHTS) && config.symlink_metadata().is_ok();
        let weights = open_regular(weights, within.as_deref())?;
        match has_config.then(|| open_regular(&config, within.as_deref())).transpose() {
            Err(OpenError::Missing) => Err(OpenError::StrayConfig),
            config => Ok(Self { weights, config: config? }),
        }
    }

    pub(crate) fn stamps(&self) -> io::Result<Vec<Stamp>> {
        let stamp = |file: &File| {
            file.metadata().map(|found| Stamp {
                device_and_inode: (found.dev(), found.ino()),
                length: found.len(),
                modified: (found.mtime(), found.mtime_nsec()),
                changed: (found.ctime(), found.ctime_nsec()),
            })
        };
        [&self.weights].into_iter().chain(&self.config).map(stamp).collect()
    }

    /// Runs `read` on the files. Returns `None` if they were written to meanwhile, since it may have seen parts of two
    /// versions. Moving another file into their place does not disturb it.
    pub fn read_unchanged<T>(self, read: impl FnOnce(Self) -> T) -> Result<Option<T>, OpenError> {
        let contents = |stamps: Vec<Stamp>| stamps.into_iter().map(|stamp| (stamp.length, stamp.modified));
        let before = self.stamps()?;
        let config = self.config.as_ref().map(File::try_clone).transpose()?;
        let outcome = read(Self { weights: self.weights.try_clone()?, config });
        Ok(contents(before).eq(contents(self.stamps()?)).then_some(outcome))
    }
}

/// The weights of the adapter that PEFT or diffusers saved to `folder`, if one did.
pub fn weights_in(folder: &Path) -> Option<PathBuf> {
    FOLDER_WEIGHTS.iter().map(|name| folder.join(name)).find(|path| path.is_file())
}

/// `within` has no links in it.
fn open_regular(path: &Path, within: Option<&Path>) -> Result<File, OpenError> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let handle = File::from(handle.map_err(|errno| missing_unless_broken(errno.into()))?);
    let opened = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let real_path = fs::read_link(&opened)?;
    if within.is_some_and(|folder| !real_path.starts_with(folder)) || !handle.metadata()?.is_file() {
        return Err(OpenError::Missing);
    }
    Ok(File::open(opened)?)
}

/// Sorts the errors of following a path into those that the path itself can cause, and faults of the host.
fn missing_unless_broken(error: io::Error) -> OpenError {
    use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    let is_loop = error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error());
    match error.kind() {
        NotFound | NotADirectory | PermissionDenied | InvalidInput | InvalidFilename => OpenError::Missing,
        _ if is_loop => OpenError::Missing,
        _ => error.into(),
    }
}
