//! How an operation fails.

/// The result of an operation.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, worded for the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The work does not fit. The device is still usable.
    #[error("the device is out of memory ({} MiB more was needed): ask for a smaller image, or stop other programs that use it", .bytes >> 20)]
    OutOfMemory {
        /// The size of the allocation that failed.
        bytes: usize,
    },
    /// The numbers overflowed. The device is still usable.
    #[error(
        "the latents or the decoded image hold NaN or infinity: check that the checkpoint is intact, or lower the guidance"
    )]
    NotFinite,
    /// The backend has no implementation for these operands. The device is still usable.
    #[error("{0}")]
    Unsupported(String),
    /// The device or one of its libraries failed, and cannot be trusted with more work.
    #[error("{0}")]
    Device(String),
}
