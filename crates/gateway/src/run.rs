//! A request on its way to an outcome. Each is counted and logged exactly once: served, failed, or, if it is dropped
//! before either, cancelled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use omni_core::Size;
use omni_orchestrator::Orchestrator;
use tracing::Span;

use crate::error::Reason;
use crate::generation::{self, Update, Updates};
use crate::metrics::{Metrics, Outcome};
use crate::{Error, Format, Generation, Plan};

/// A request whose jobs are queued. Dropping it cancels them.
pub struct Run {
    pub size: Size,
    pub format: Format,
    steps: u32,
    images: usize,
    delivered: usize,
    updates: Updates,
    tally: Tally,
}

impl Run {
    pub fn start(orchestrator: &Orchestrator, mut plan: Plan, mut tally: Tally) -> Result<Self, Error> {
        let (size, format, images) = (plan.size, plan.format, plan.jobs.len());
        let steps = plan.jobs.first().map_or(0, |(job, _)| job.steps);
        // The client's clock has been running while the model was found. Whole seconds keep its figure recognisable.
        let waited = Duration::from_secs(tally.arrived.elapsed().as_secs());
        plan.hints.deadline = plan.hints.deadline.map(|deadline| deadline.saturating_sub(waited));
        let updates = generation::start(orchestrator, plan).map_err(|error| tally.fail(error))?;
        tracing::debug!(images, %size, steps, "queued");
        Ok(Self { size, format, steps, images, delivered: 0, updates, tally })
    }

    /// The next update, until every picture has come. An error is the last, and cancels the rest. This is cancel safe.
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        let update = self.updates.next().await?;
        if let Ok(Update::Picture(picture)) = &update {
            self.tally.metrics.count_image(picture, self.size, self.steps);
            self.delivered += 1;
            if self.delivered == self.images {
                let (Self { images, size, steps, .. }, took) = (&*self, self.tally.arrived.elapsed());
                tracing::info!(parent: &self.tally.span, images, %size, steps, took = format_args!("{took:.3?}"), "served");
                self.tally.close(Outcome::Served(took));
            }
        }
        Some(update.map_err(|error| {
            self.updates.clear();
            self.tally.fail(error)
        }))
    }

    /// Waits for all the pictures.
    pub async fn finish(mut self) -> Result<Generation, Error> {
        let mut generation = Generation { pictures: Vec::new(), size: self.size, format: self.format };
        while let Some(update) = self.next().await {
            if let Update::Picture(picture) = update? {
                generation.insert(picture);
            }
        }
        Ok(generation)
    }
}

/// A request's entry in the metrics and the log.
pub struct Tally {
    metrics: Arc<Metrics>,
    /// Kept because a streamed reply outlives the handler that it came from.
    span: Span,
    arrived: Instant,
    open: bool,
}

impl Tally {
    pub fn open(metrics: &Arc<Metrics>) -> Self {
        metrics.count_arrival();
        Self { metrics: metrics.clone(), span: Span::current(), arrived: Instant::now(), open: true }
    }

    /// Records a failure and hands it back. Refusals come in floods, so only the server's own faults are warnings.
    pub fn fail(&mut self, error: Error) -> Error {
        let (reason, cause) = (error.reason(), error.to_string());
        if matches!(reason, Reason::Unavailable | Reason::Internal) {
            tracing::warn!(parent: &self.span, reason = reason.label(), cause, "failed");
        } else {
            tracing::debug!(parent: &self.span, reason = reason.label(), cause, "refused");
        }
        self.close(Outcome::Failed(reason));
        error
    }

    fn close(&mut self, outcome: Outcome) {
        if std::mem::take(&mut self.open) {
            self.metrics.count_outcome(outcome);
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if self.open {
            tracing::info!(parent: &self.span, after = format_args!("{:.3?}", self.arrived.elapsed()), "cancelled");
            self.close(Outcome::Cancelled);
        }
    }
}
