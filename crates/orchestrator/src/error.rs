//! Why a job has no image. Every message is complete, and meant for the client.

use std::time::Duration;

use omni_core::Size;

/// Why a job has no image.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The queue is full.
    #[error("the queue is full, with {waiting} images waiting; try again shortly")]
    QueueFull {
        /// The jobs in it.
        waiting: usize,
        /// When there should be room, in whole seconds and at least one.
        retry_after: Duration,
    },
    /// The image does not fit the device.
    #[error(
        "{size} needs more memory than this server has; ask for at most {max_pixels} pixels, or start \
         the server with `--reserve-size {size}`"
    )]
    TooLarge {
        /// The job's size.
        size: Size,
        /// The largest area that fits.
        max_pixels: u64,
    },
    /// The job would fit in a rank's memory with fewer references.
    #[error(
        "{references} images need more memory than this server has at this size; send at most {most}, or start the \
         server with a larger `--reserve-size`"
    )]
    TooManyReferences {
        /// The job's references.
        references: usize,
        /// How many of them fit.
        most: usize,
    },
    /// The job would fit in a rank's memory without its step cache.
    #[error(
        "with this step cache, {size} needs more memory than this server has; set `cache_backend` to `none`, ask for \
         at most {max_pixels} pixels, or start the server with a larger `--reserve-size`"
    )]
    CacheTooLarge {
        /// The job's size.
        size: Size,
        /// The largest area that fits with the cache.
        max_pixels: u64,
    },
    /// An adapter's files are bad or have changed, or the job's adapters do not fit in the cache.
    #[error("{0}")]
    Adapter(String),
    /// The job would be late.
    #[error(
        "the deadline of {} ms cannot be met, as this would take about {} ms; allow more, or ask for less",
        deadline.as_millis(),
        expected.as_millis()
    )]
    Deadline {
        /// The time that the client allowed.
        deadline: Duration,
        /// The time that it would take.
        expected: Duration,
    },
    /// This job failed. Others may succeed.
    #[error("{0}")]
    Failed(String),
    /// No replica came back in time, or a disk did not answer. A later try may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// No job can succeed any more.
    #[error(transparent)]
    Stopped(#[from] Stop),
}

/// Why an orchestrator stopped.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Stop {
    /// It was asked to.
    #[error("the server is shutting down")]
    Shutdown,
    /// A replica could not be started, or kept failing.
    #[error("{0}")]
    Fault(String),
}
