//! A client's claim on one job.

use std::time::Duration;

use omni_core::{Image, JobId};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{Error, Orchestrator, Stop};

/// A job's result.
#[derive(Debug)]
pub struct Finished {
    /// The picture, at the job's size.
    pub image: Image,
    /// Whether the prompt was cut to the model's length.
    pub prompt_truncated: bool,
    /// Where the time went.
    pub timings: Timings,
}

/// The time from a job's submission to its image, in parts that add up to it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timings {
    /// All the time in which the device was not working on the job.
    pub queue: Duration,
    /// Encoding its prompts.
    pub encode: Duration,
    /// The passes that it took part in.
    pub denoise: Duration,
    /// Turning its latents into pixels.
    pub decode: Duration,
}

#[derive(Debug)]
pub(crate) enum Update {
    Stepped,
    Done(Result<Finished, Error>),
}

/// The right to one job's outcome. Dropping it cancels the job.
pub struct Ticket {
    id: JobId,
    updates: UnboundedReceiver<Update>,
    orchestrator: Orchestrator,
}

impl Ticket {
    pub(crate) fn new(id: JobId, updates: UnboundedReceiver<Update>, orchestrator: Orchestrator) -> Self {
        Self { id, updates, orchestrator }
    }

    /// Waits for the outcome, calling `on_step` after each denoising step.
    pub async fn wait(mut self, mut on_step: impl FnMut()) -> Result<Finished, Error> {
        loop {
            match self.updates.recv().await.ok_or(Stop::Shutdown)? {
                Update::Stepped => on_step(),
                Update::Done(outcome) => return outcome,
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.orchestrator.0.lock().cancel(self.id);
    }
}
