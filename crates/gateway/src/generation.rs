//! Queues a request's jobs, and turns their pixels into image files. Dropping the updates cancels the jobs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use omni_core::{Image, ScaledAdapter, Size};
use omni_orchestrator::{Event, Finished, Orchestrator, Ticket, Timings};
use serde::Serialize;
use tokio::task::spawn_blocking;
use utoipa::ToSchema;

use crate::parameters::Parameters;
use crate::{Error, Format, ValidRequest, encode};

/// A request's images.
#[derive(Debug)]
pub struct Generation {
    /// In the order of their seeds.
    pub pictures: Vec<Picture>,
    /// The size of each.
    pub size: Size,
    /// The format of each.
    pub format: Format,
    /// A sentence for each field of the request that had no effect.
    pub warnings: Vec<String>,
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
    /// The steps at which every block ran. Without a step cache, that is all of them.
    pub computed_steps: u32,
    /// The time until its pixels arrived.
    pub timings: Timings,
    /// The time from then until it was a file.
    pub compress: Duration,
}

/// The seconds that an image spent in each stage.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct Stages {
    queue: f64,
    encode: f64,
    denoise: f64,
    decode: f64,
    compress: f64,
}

/// What has happened to the image at `index`. Each image's last update is its picture.
pub enum Update {
    Stepped { index: u32, step: u32, steps: u32 },
    Preview { index: u32, number: u32, size: Size, bytes: Vec<u8> },
    Picture(Picture),
}

/// The updates of all of a request's images, as they happen. They end once each image has its picture or its error.
pub type Updates = SelectAll<BoxStream<'static, Result<Update, Error>>>;

/// How one job's pixels are delivered.
struct Output {
    index: u32,
    seed: i128,
    drawn: Size,
    size: Size,
    format: Format,
    parameters: Option<Arc<Parameters>>,
}

/// Queues a request's jobs.
pub fn start(orchestrator: &Orchestrator, request: ValidRequest, adapters: &[ScaledAdapter]) -> Result<Updates, Error> {
    let ValidRequest { jobs, size, format, parameters, hints, .. } = request;
    let parameters = parameters.map(|parameters| Arc::new(parameters.with_adapters(adapters)));
    let outputs = (0..).zip(&jobs).map(|(index, (job, seed))| Output {
        index,
        seed: *seed,
        drawn: job.size,
        size,
        format,
        parameters: parameters.clone(),
    });
    let outputs: Vec<_> = outputs.collect();
    let tickets = orchestrator.submit(jobs.into_iter().map(|(job, _)| job).collect(), adapters, hints)?;
    Ok(stream::select_all(outputs.into_iter().zip(tickets).map(|(output, ticket)| output.follow(ticket))))
}

/// Draws a request's images, calling `on_step` after each denoising step of each. The first failure cancels the rest.
pub async fn generate(
    orchestrator: &Orchestrator,
    mut request: ValidRequest,
    adapters: &[ScaledAdapter],
    on_step: impl Fn(),
) -> Result<Generation, Error> {
    request.prepare_images()?;
    let mut generation = Generation::new(request.size, request.format, request.warning_texts());
    let mut updates = start(orchestrator, request, adapters)?;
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
    pub(crate) fn new(size: Size, format: Format, warnings: Vec<String>) -> Self {
        Self { pictures: Vec::new(), size, format, warnings }
    }

    /// The stages of the image that finished last, which a reply gives for the whole request.
    pub(crate) fn slowest_stages(&self) -> Stages {
        let total = |stages: &Stages| stages.named().iter().map(|(_, seconds)| seconds).sum::<f64>();
        self.pictures.iter().map(Picture::stages).max_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or_default()
    }

    pub(crate) fn insert(&mut self, picture: Picture) {
        self.pictures.insert(self.pictures.partition_point(|other| other.index < picture.index), picture);
    }
}

impl Picture {
    pub(crate) fn stages(&self) -> Stages {
        let Timings { queue, encode, denoise, decode } = self.timings;
        let [queue, encode, denoise, decode, compress] =
            [queue, encode, denoise, decode, self.compress].map(|time| time.as_secs_f64());
        Stages { queue, encode, denoise, decode, compress }
    }
}

impl Stages {
    /// Each stage in order, under its name in the API.
    pub fn named(self) -> [(&'static str, f64); 5] {
        let Self { queue, encode, denoise, decode, compress } = self;
        [("queue", queue), ("encode", encode), ("denoise", denoise), ("decode", decode), ("compress", compress)]
    }
}

impl Output {
    fn follow(self, ticket: Ticket) -> BoxStream<'static, Result<Update, Error>> {
        let updates = stream::unfold(Some((self, ticket)), |state| async move {
            let (output, mut ticket) = state?;
            let event = ticket.next().await;
            let ticket = (!matches!(event, Event::Done(_))).then_some(ticket);
            Some((output.update(event).await, ticket.map(|ticket| (output, ticket))))
        });
        updates.boxed()
    }

    async fn update(&self, event: Event) -> Result<Update, Error> {
        let Self { index, seed, .. } = *self;
        Ok(match event {
            Event::Stepped { done, of } => Update::Stepped { index, step: done, steps: of },
            Event::Preview { index: number, image } => {
                let (size, bytes) = self.compress(image, None).await?;
                Update::Preview { index, number, size, bytes }
            }
            Event::Done(outcome) => {
                let (Finished { image, prompt_truncated, computed_steps, timings }, arrived) =
                    (outcome?, Instant::now());
                let (_, bytes) = self.compress(image, self.parameters.clone()).await?;
                Update::Picture(Picture {
                    index,
                    bytes,
                    seed,
                    prompt_truncated,
                    computed_steps,
                    timings,
                    compress: arrived.elapsed(),
                })
            }
        })
    }

    /// A preview may be smaller than the size drawn, and is cropped in proportion.
    async fn compress(&self, image: Image, parameters: Option<Arc<Parameters>>) -> Result<(Size, Vec<u8>), Error> {
        let kept =
            |side: u32, asked: u32, drawn: u32| (u64::from(side) * u64::from(asked)).div_ceil(drawn.into()) as u32;
        let size = Size {
            width: kept(image.size.width, self.size.width, self.drawn.width),
            height: kept(image.size.height, self.size.height, self.drawn.height),
        };
        let Self { format, seed, .. } = *self;
        let encoding = spawn_blocking(move || {
            let settings = parameters.map(|parameters| parameters.text(seed as u64));
            format.encode(&encode::crop(image, size), settings.as_ref())
        });
        Ok((size, encoding.await.map_err(|error| Error::Encoding(error.to_string()))??))
    }
}
