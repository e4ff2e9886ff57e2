//! Why a job has no image. Every message is complete, and meant for the client.

use std::time::Duration;

use omni_core::Size;

pub(crate) const LARGER_RESERVE: &str = "a larger `--reserve-size`";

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
    #[error("{}", lacks_memory(*size, None, *max_pixels, &format!("`--reserve-size {size}`")))]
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
        "with this step cache, {}",
        lacks_memory(*size, Some("set `cache_backend` to `none`"), *max_pixels, LARGER_RESERVE)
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

/// The refusal of an image of this `size`, with its remedies: any `own_remedy`, a smaller image if one fits, and the `flag`
/// that the server lacks.
pub(crate) fn lacks_memory(size: Size, own_remedy: Option<&str>, max_pixels: u64, flag: &str) -> String {
    let smaller = (max_pixels > 0).then(|| format!("ask for at most {max_pixels} pixels"));
    let for_client: String =
        own_remedy.into_iter().chain(smaller.as_deref()).flat_map(|remedy| [remedy, ", "]).collect();
    let or = if for_client.is_empty() { "" } else { "or " };
    format!("{size} needs more memory than this server has; {for_client}{or}start the server with {flag}")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_smaller_image_is_suggested_only_if_one_fits() {
        let size = Size { width: 64, height: 32 };
        let remedies = |error: Error| error.to_string().split_once("; ").unwrap().1.to_owned();
        assert_eq!(
            [256, 0].map(|max_pixels| remedies(Error::TooLarge { size, max_pixels })),
            [
                "ask for at most 256 pixels, or start the server with `--reserve-size 64x32`",
                "start the server with `--reserve-size 64x32`"
            ]
        );
        assert_eq!(
            remedies(Error::CacheTooLarge { size, max_pixels: 0 }),
            "set `cache_backend` to `none`, or start the server with a larger `--reserve-size`"
        );
    }
}
