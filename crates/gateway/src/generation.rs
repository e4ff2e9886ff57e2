//! Runs a plan: jobs in, compressed pictures out. Dropping the updates cancels the jobs.

use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use omni_core::{Image, Size};
use omni_orchestrator::{Event, Finished, Orchestrator, Ticket, Timings};
use tokio::task::spawn_blocking;

use crate::{Error, Format, Plan, encode};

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
    /// Its place among the request's images.
    pub index: u32,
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

/// News of the image at `index`. Each image's last news is its picture.
pub enum Update {
    Stepped { index: u32, step: u32, steps: u32 },
    Preview { index: u32, number: u32, size: Size, bytes: Vec<u8> },
    Picture(Picture),
}

/// The news of all of a plan's images, as it happens. It ends once each has its picture or its error.
pub type Updates = SelectAll<BoxStream<'static, Result<Update, Error>>>;

/// What turns one job's pixels into files.
#[derive(Clone, Copy)]
struct Order {
    index: u32,
    seed: i128,
    drawn: Size,
    size: Size,
    format: Format,
}

/// Queues a plan's jobs.
pub fn start(orchestrator: &Orchestrator, Plan { jobs, size, format, hints }: Plan) -> Result<Updates, Error> {
    let orders =
        (0..).zip(&jobs).map(|(index, (job, seed))| Order { index, seed: *seed, drawn: job.size, size, format });
    let orders: Vec<_> = orders.collect();
    let tickets = orchestrator.submit(jobs.into_iter().map(|(job, _)| job).collect(), hints)?;
    Ok(stream::select_all(orders.into_iter().zip(tickets).map(|(order, ticket)| order.follow(ticket))))
}

/// Draws a plan's images, calling `on_step` after each denoising step of each. The first failure cancels the rest.
pub async fn generate(orchestrator: &Orchestrator, plan: Plan, on_step: impl Fn()) -> Result<Generation, Error> {
    let mut generation = Generation { pictures: Vec::new(), size: plan.size, format: plan.format };
    let mut updates = start(orchestrator, plan)?;
    while let Some(update) = updates.try_next().await? {
        match update {
            Update::Stepped { .. } => on_step(),
            Update::Preview { .. } => {}
            Update::Picture(picture) => generation.insert(picture),
        }
    }
    Ok(generation)
}

impl Generation {
    pub(crate) fn insert(&mut self, picture: Picture) {
        self.pictures.insert(self.pictures.partition_point(|other| other.index < picture.index), picture);
    }
}

impl Picture {
    /// The seconds in each stage, under its name in the API.
    pub(crate) fn stages(&self) -> [(&'static str, f64); 5] {
        let Timings { queue, encode, denoise, decode } = self.timings;
        [("queue", queue), ("encode", encode), ("denoise", denoise), ("decode", decode), ("compress", self.compress)]
            .map(|(name, time)| (name, time.as_secs_f64()))
    }
}

impl Order {
    fn follow(self, ticket: Ticket) -> BoxStream<'static, Result<Update, Error>> {
        let updates = stream::unfold(Some(ticket), move |ticket| async move {
            let mut ticket = ticket?;
            let event = ticket.next().await;
            let ticket = (!matches!(event, Event::Done(_))).then_some(ticket);
            Some((self.update(event).await, ticket))
        });
        updates.boxed()
    }

    async fn update(self, event: Event) -> Result<Update, Error> {
        let Self { index, seed, .. } = self;
        Ok(match event {
            Event::Stepped { done, of } => Update::Stepped { index, step: done, steps: of },
            Event::Preview { index: number, image } => {
                let (size, bytes) = self.compress(image).await?;
                Update::Preview { index, number, size, bytes }
            }
            Event::Done(outcome) => {
                let (Finished { image, prompt_truncated, timings }, arrived) = (outcome?, Instant::now());
                let (_, bytes) = self.compress(image).await?;
                Update::Picture(Picture { index, bytes, seed, prompt_truncated, timings, compress: arrived.elapsed() })
            }
        })
    }

    /// A preview may be smaller than the size drawn, and is cropped in proportion.
    async fn compress(self, image: Image) -> Result<(Size, Vec<u8>), Error> {
        let kept =
            |side: u32, asked: u32, drawn: u32| (u64::from(side) * u64::from(asked)).div_ceil(drawn.into()) as u32;
        let size = Size {
            width: kept(image.size.width, self.size.width, self.drawn.width),
            height: kept(image.size.height, self.size.height, self.drawn.height),
        };
        let encoding = spawn_blocking(move || self.format.encode(&encode::crop(image, size)));
        Ok((size, encoding.await.map_err(|error| Error::Encoding(error.to_string()))??))
    }
}
