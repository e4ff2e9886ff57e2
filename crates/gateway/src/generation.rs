//! Runs a plan: jobs in, compressed pictures out. Dropping the future cancels the jobs.

use std::time::{Duration, Instant};

use omni_core::Size;
use omni_orchestrator::{Event, Hints, Orchestrator, Ticket, Timings};
use tokio::task::{JoinSet, spawn_blocking};

use crate::{Error, Format, Offer, Plan, encode};

/// A model that takes requests.
#[derive(Clone)]
pub struct Service {
    /// What can be asked of it.
    pub offer: Offer,
    /// Its queue.
    pub orchestrator: Orchestrator,
}

/// A request's images.
#[derive(Debug)]
pub struct Generation {
    /// In the order of their seeds.
    pub pictures: Vec<Picture>,
    /// The size of each.
    pub size: Size,
    /// The format of each.
    pub format: Format,
}

/// One image file.
#[derive(Debug)]
pub struct Picture {
    /// The file's contents.
    pub bytes: Vec<u8>,
    /// The seed that draws it again.
    pub seed: i128,
    /// Whether the prompt was cut to the model's length.
    pub prompt_truncated: bool,
    /// The time until its pixels arrived.
    pub timings: Timings,
    /// The time from then until it was a file.
    pub compress: Duration,
}

/// Draws a plan's images, calling `on_step` after each denoising step of each. The first failure cancels the rest.
pub async fn generate(
    orchestrator: &Orchestrator,
    plan: Plan,
    on_step: impl Fn() + Clone + Send + 'static,
) -> Result<Generation, Error> {
    let Plan { jobs, size, format } = plan;
    let (jobs, seeds): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
    let mut deliveries = JoinSet::new();
    for (index, (ticket, seed)) in orchestrator.submit(jobs, Hints::default())?.into_iter().zip(seeds).enumerate() {
        let delivery = deliver(ticket, seed, size, format, on_step.clone());
        deliveries.spawn(async move { delivery.await.map(|picture| (index, picture)) });
    }
    let mut pictures = Vec::new();
    while let Some(delivered) = deliveries.join_next().await {
        pictures.push(delivered.map_err(|error| Error::Encoding(error.to_string()))??);
    }
    pictures.sort_by_key(|(index, _)| *index);
    Ok(Generation { pictures: pictures.into_iter().map(|(_, picture)| picture).collect(), size, format })
}

async fn deliver(
    mut ticket: Ticket,
    seed: i128,
    size: Size,
    format: Format,
    on_step: impl Fn(),
) -> Result<Picture, Error> {
    let finished = loop {
        match ticket.next().await {
            Event::Stepped { .. } => on_step(),
            Event::Preview { .. } => {}
            Event::Done(outcome) => break outcome?,
        }
    };
    let (prompt_truncated, timings, arrived) = (finished.prompt_truncated, finished.timings, Instant::now());
    let encoding = spawn_blocking(move || format.encode(&encode::crop(finished.image, size)));
    let bytes = encoding.await.map_err(|error| Error::Encoding(error.to_string()))??;
    Ok(Picture { bytes, seed, prompt_truncated, timings, compress: arrived.elapsed() })
}
