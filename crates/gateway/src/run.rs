//! A request from its arrival to its outcome. Each is counted and logged exactly once: as served, as failed, or as
//! cancelled if it is dropped before either.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use omni_core::{ScaledAdapter, Size};
use omni_orchestrator::Orchestrator;
use tracing::Span;

use crate::budget::Lease;
use crate::error::Reason;
use crate::generation::{self, Update, Updates};
use crate::metrics::{Metrics, Outcome};
use crate::traces::Trace;
use crate::{Delivery, Error, Format, Generation, ValidRequest, refusals};

/// A request whose jobs are queued. Dropping it cancels them.
pub struct Run {
    pub size: Size,
    pub format: Format,
    pub delivery: Delivery,
    pub warnings: Vec<String>,
    steps: u32,
    images: usize,
    delivered: usize,
    updates: Updates,
    /// Pays for the input pictures that its jobs hold.
    _pixels: Option<Lease>,
    record: Record,
}

impl Run {
    pub fn start(
        orchestrator: &Orchestrator,
        mut request: ValidRequest,
        adapters: &[ScaledAdapter],
        pixels: Option<Lease>,
        mut record: Record,
    ) -> Result<Self, Error> {
        let ValidRequest { size, format, delivery, .. } = request;
        let (images, warnings) = (request.jobs.len(), request.warning_texts());
        let steps = request.job().steps;
        // The wait for the model counts against the deadline. It is rounded down to seconds, so that a refusal normally
        // quotes the deadline that the client sent.
        let waited = Duration::from_secs(record.arrived.elapsed().as_secs());
        request.hints.deadline = request.hints.deadline.map(|deadline| deadline.saturating_sub(waited));
        if let Some(trace) = &mut record.trace {
            trace.prepared(images, size, steps);
        }
        let updates = generation::start(orchestrator, request, adapters).map_err(|error| record.fail(error))?;
        record.queued = true;
        tracing::debug!(images, %size, steps, "queued");
        Ok(Self { size, format, delivery, warnings, steps, images, delivered: 0, updates, _pixels: pixels, record })
    }

    /// The next update, until every picture has come. An error is the last, and cancels the rest. This is cancel safe.
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        let update = self.updates.next().await?;
        if let Ok(Update::Picture(picture)) = &update {
            self.record.metrics.count_image(picture, self.size, self.steps);
            if let Some(trace) = &self.record.trace {
                trace.drawn(picture);
            }
            self.delivered += 1;
            if self.delivered == self.images {
                let (Self { images, size, steps, .. }, took) = (&*self, self.record.arrived.elapsed());
                tracing::info!(parent: &self.record.span, images, %size, steps, took = format_args!("{took:.3?}"), "served");
                self.record.close(Outcome::Served(took));
            }
        }
        Some(update.map_err(|error| {
            self.updates.clear();
            self.record.fail(error)
        }))
    }

    /// Waits for all the pictures.
    pub async fn finish(mut self) -> Result<Generation, Error> {
        let mut generation = Generation::new(self.size, self.format, std::mem::take(&mut self.warnings));
        while let Some(update) = self.next().await {
            if let Update::Picture(picture) = update? {
                generation.insert(picture);
            }
        }
        Ok(generation)
    }
}

/// A request's entry in the metrics, the log and the traces.
pub struct Record {
    metrics: Arc<Metrics>,
    /// Kept because a streamed reply outlives the handler that it came from.
    span: Span,
    trace: Option<Trace>,
    arrived: Instant,
    /// Whether the orchestrator has taken its jobs.
    queued: bool,
    /// Whether its outcome is still to come.
    open: bool,
}

impl Record {
    pub fn open(metrics: &Arc<Metrics>) -> Self {
        metrics.count_arrival();
        let (span, trace) = (Span::current(), Trace::current());
        Self { metrics: metrics.clone(), span, trace, arrived: Instant::now(), queued: false, open: true }
    }

    /// Records a failure and returns it. A fault of the server is always logged, and a refusal at a bounded rate.
    pub fn fail(&mut self, error: Error) -> Error {
        let (reason, cause) = (error.reason(), error.to_string());
        if reason == Reason::Internal || (reason == Reason::Unavailable && self.queued) {
            tracing::warn!(parent: &self.span, reason = reason.label(), cause, "failed");
        } else {
            self.span.in_scope(|| refusals::log(reason.label(), &cause));
        }
        if let Some(trace) = &self.trace {
            trace.failed(&error);
        }
        self.close(Outcome::Failed(reason));
        error
    }

    fn close(&mut self, outcome: Outcome) {
        if std::mem::take(&mut self.open) {
            if let Some(trace) = self.trace.take() {
                trace.close(match outcome {
                    Outcome::Served(_) => "served",
                    Outcome::Cancelled => "cancelled",
                    Outcome::Failed(reason) => reason.label(),
                });
            }
            self.metrics.count_outcome(outcome);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.open {
            tracing::info!(parent: &self.span, after = format_args!("{:.3?}", self.arrived.elapsed()), "cancelled");
            self.close(Outcome::Cancelled);
        }
    }
}
