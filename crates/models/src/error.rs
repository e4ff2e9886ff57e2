//! How opening, loading or running a model fails.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use omni_core::JobId;

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, worded for the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file is missing, damaged, or asks for something that is not implemented.
    #[error("{}: {problem}", .path.display())]
    File {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong, and what to do about it.
        problem: String,
    },
    /// The weights and one image of the default size exceed the device's free memory.
    #[error(
        "the model is too large for {device}: it needs {:.1} GiB and {:.1} GiB are free; \
         stop other programs that use the device, or split the model over more with --tensor-parallel-size; on a GPU, \
         --quantization fp8 needs less than bf16",
        *.needed as f64 / GIB,
        *.free as f64 / GIB
    )]
    TooLarge {
        /// The device's name.
        device: String,
        /// Bytes in all.
        needed: usize,
        /// Bytes free.
        free: usize,
    },
    /// The quantisation cannot be done as asked.
    #[error("{0}")]
    Quantization(String),
    /// The job asks for something that this model or device cannot do.
    #[error("{0}")]
    InvalidJob(String),
    /// The job was never encoded, or has been forgotten.
    #[error("job {0} is not running")]
    UnknownJob(JobId),
    /// An operation failed.
    #[error(transparent)]
    Backend(#[from] omni_backend::Error),
}

const GIB: f64 = (1u64 << 30) as f64;

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    /// Whether the device or the checkpoint is lost. After any other error, only the jobs concerned have failed.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::File { .. } | Self::Backend(omni_backend::Error::Device(_)))
    }
}
