//! One layout's turn: its workers start, draw numbered pictures against the clock, and stop.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use omni_core::{InputImage, Job, ScaledAdapter};
use omni_gateway::{RequestFields, ValidRequest, Warning};
use omni_input::ImageFile;
use omni_orchestrator::{Orchestrator, Stats};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::cli::{Engine, Nodes, Scaling};
use crate::cluster::{Launch, Master};
use crate::commands::generate::Flags;
use crate::signals::Signals;

/// How often the orchestrator's statistics are read.
const POLL: Duration = Duration::from_millis(20);

/// The error of work that a signal cut short.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted before every layout was measured")
    }
}

impl std::error::Error for Interrupted {}

pub async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>, signals: &mut Signals) -> Result<T> {
    tokio::select! {
        outcome = work => outcome,
        () = signals.next() => Err(Interrupted.into()),
    }
}

/// What a layout drew, and how quickly.
pub struct Drawn {
    /// In the order of their numbers.
    pub pictures: Vec<InputImage>,
    /// The median time of an image that is drawn alone, from its request to its PNG.
    pub seconds: f64,
    /// The rate when many images are asked for at once.
    pub images_per_minute: f64,
}

pub struct Trial<'a> {
    args: &'a Scaling,
    replicas: usize,
    launch: Launch,
    flags: &'a Flags,
}

impl<'a> Trial<'a> {
    /// `engine` states the layout.
    pub async fn prepare(args: &'a Scaling, flags: &'a Flags, engine: &Engine, signals: &mut Signals) -> Result<Self> {
        let request = &flags.complete(RequestFields::default());
        let launch = unless_interrupted(Launch::prepare(engine, &Nodes::ALONE, request), signals).await?;
        Ok(Self { args, replicas: engine.parallel.data_parallel_size.unwrap_or(1), launch, flags })
    }

    /// A job like those that are measured, and the warnings that its request gets.
    pub async fn sample(&self) -> Result<(Job, Vec<Warning>)> {
        let (mut request, _) = self.request(0).await?;
        Ok((request.jobs.remove(0).0, request.warnings))
    }

    /// Draws `--runs` images one at a time, and then a `crowd` of them at once. However it ends, the workers are gone.
    pub async fn run(&self, crowd: usize, signals: &mut Signals) -> Result<Drawn> {
        let (warm_up, _) = self.sample().await?;
        let launch = self.launch.clone().drawing(&warm_up).serving();
        let master = Master::start(&launch, crowd, Some(warm_up)).await?;
        let outcome = tokio::select! {
            biased;
            () = signals.next() => Err(Interrupted.into()),
            error = master.failure() => Err(error),
            // A server would draw the images again, which would hide the fault and spoil the times.
            () = until(&master.orchestrator, |stats| stats.restarts > 0) => {
                Err(anyhow!("a rank died or hung; the log has the cause"))
            }
            drawn = self.measure(&master.orchestrator, crowd) => drawn,
        };
        master.stop().await;
        launch.free_streamed_weights()?;
        outcome
    }

    async fn measure(&self, orchestrator: &Orchestrator, crowd: usize) -> Result<Drawn> {
        until(orchestrator, |stats| stats.ready_replicas >= self.replicas).await;
        let runs = usize::from(self.args.runs);
        let (mut pictures, mut times) = (Vec::new(), Vec::new());
        for number in 1..=runs {
            times.push(self.draw(orchestrator, number..=number, &mut pictures).await?);
        }
        times.sort_by(f64::total_cmp);
        let seconds = times[(runs - 1) / 2].midpoint(times[runs / 2]);
        let together = self.draw(orchestrator, runs + 1..=runs + crowd, &mut pictures).await?;
        Ok(Drawn { pictures, seconds, images_per_minute: 60.0 * crowd as f64 / together })
    }

    /// Asks for the images with these `numbers` at once, adds them to `pictures`, and returns the seconds that they took.
    async fn draw(
        &self,
        orchestrator: &Orchestrator,
        numbers: impl Iterator<Item = usize>,
        pictures: &mut Vec<InputImage>,
    ) -> Result<f64> {
        let mut requests = Vec::new();
        for number in numbers {
            requests.push((number, self.request(number).await?));
        }
        let (began, mut drawing) = (Instant::now(), JoinSet::new());
        for (number, (request, adapters)) in requests {
            let orchestrator = orchestrator.clone();
            drawing
                .spawn(async move { (number, omni_gateway::generate(&orchestrator, request, &adapters, || {}).await) });
        }
        let mut outcomes = drawing.join_all().await;
        let seconds = began.elapsed().as_secs_f64();
        outcomes.sort_by_key(|(number, _)| *number);
        for (_, generation) in outcomes {
            let file =
                ImageFile::inspect(generation?.pictures.remove(0).bytes).context("cannot compare the pictures")?;
            pictures.push(file.start_image(file.size())?);
        }
        Ok(seconds)
    }

    /// The request for the image with this number, which is the same on every layout.
    async fn request(&self, number: usize) -> Result<(ValidRequest, Vec<ScaledAdapter>)> {
        let mut fields = RequestFields::default();
        fields.set("prompt", format!("{} {number}", self.args.prompt));
        fields.set("seed", number);
        let name_files = |error| self.args.images.name_files(error);
        let (offer, fields) = (self.launch.offer(Vec::new()), self.flags.complete(fields));
        let (mut request, adapters) = self.flags.settle(&offer, fields).await.map_err(name_files)?;
        request.prepare_images().map_err(name_files)?;
        Ok((request, adapters))
    }
}

/// What all the requests have in common.
pub fn request_flags(args: &Scaling) -> Result<Flags> {
    let mut fields = RequestFields::default();
    if let Some(size) = args.size {
        fields.set("size", size.to_string());
    }
    if let Some(steps) = args.num_inference_steps {
        fields.set("num_inference_steps", steps);
    }
    // These overrule a settings file that is shared with `serve`.
    fields.set("n", 1);
    fields.set("output_format", "png");
    Ok(Flags::new(fields, &args.defaults.fields(), args.images.read()?))
}

async fn until(orchestrator: &Orchestrator, condition: impl Fn(&Stats) -> bool) {
    while !condition(&orchestrator.stats()) {
        sleep(POLL).await;
    }
}
