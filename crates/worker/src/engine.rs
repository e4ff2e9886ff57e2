//! The thread that owns the pipeline. It enqueues each round's work and moves on; only a picture makes it wait.
//!
//! After an error, [`Casualty`] says whether only the jobs concerned have failed, or the rank must stop.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Instant;

use omni_backend::OpTime;
use omni_core::{AdapterId, Job, JobId, Report, Round};
use omni_models::{Casualty, Encoded, HostAdapter, Pipeline};
use omni_proto::mailbox::Mailbox;
use uuid::Uuid;

use crate::adapters::Readers;
use crate::rendezvous::Rendezvous;
use crate::reporter::Reporter;
use crate::{Error, ModelSpec};

/// Loading is reported in this many parts at most.
const LOADING_REPORTS: u64 = 200;

/// What the engine acts on, in the order of arrival.
pub enum Input {
    Round(Round),
    /// The result of the order to load that has the number `load`.
    Adapter {
        load: u64,
        id: AdapterId,
        adapter: Result<Box<HostAdapter>, String>,
    },
}

/// Loads the model, then acts on its inbox until the process exits.
pub fn run(
    model: &ModelSpec,
    peers: &Rendezvous,
    inbox: Receiver<Input>,
    readers: &Readers,
    reporter: &Reporter,
    mut mailbox: Option<Mailbox>,
) -> Result<(), Error> {
    let reported = AtomicU64::new(0);
    let pipeline = model.load_share(peers, &|done, total| {
        let part = done * LOADING_REPORTS / total.max(1);
        if reported.fetch_max(part, Ordering::Relaxed) < part {
            reporter.send(Report::Loading { done, total });
        }
    })?;
    if let Some(mailbox) = &mut mailbox {
        pipeline.pin(mailbox.space());
    }
    readers.model_loaded(pipeline.adapter_reader());
    reporter.send(Report::Loaded { memory_bytes: pipeline.memory_bytes() });

    let (live, awaited) = (HashMap::new(), HashMap::new());
    let mut engine = Engine { model, pipeline, solo: false, live, awaited, peak_bytes: 0, reporter, mailbox };
    inbox.into_iter().try_for_each(|input| match input {
        Input::Round(round) => engine.run(round),
        Input::Adapter { load, id, adapter } => engine.load_adapter(load, id, adapter),
    })
}

struct Engine<'a> {
    model: &'a ModelSpec,
    pipeline: Box<dyn Pipeline>,
    /// Whether the present round is this rank's alone.
    solo: bool,
    /// The jobs that the pipeline holds, each with its request.
    live: HashMap<JobId, Uuid>,
    /// The adapters that are being read, each with the number of its order.
    awaited: HashMap<AdapterId, u64>,
    /// The peak memory that was last reported.
    peak_bytes: u64,
    reporter: &'a Reporter,
    /// The pipeline has pinned it, so it comes after that, and is dropped later.
    mailbox: Option<Mailbox>,
}

impl Engine<'_> {
    fn run(&mut self, round: Round) -> Result<(), Error> {
        self.solo = round.solo;
        self.pipeline.set_solo(round.solo);
        self.forget(&round.drop);
        for &id in &round.unload {
            self.awaited.remove(&id);
            self.pipeline.unload_adapter(id);
        }
        self.awaited.extend(round.load.iter().map(|load| (load.id, load.number)));
        self.encode(&round.encode)?;
        self.step(round.step)?;
        for id in round.preview {
            self.preview(id)?;
        }
        for id in round.decode {
            self.decode(id)?;
        }
        let peak_bytes = self.pipeline.peak_bytes();
        if peak_bytes > self.peak_bytes {
            self.peak_bytes = peak_bytes;
            self.reporter.send(Report::Memory { peak_bytes });
        }
        self.reporter.send(Report::RoundDone);
        Ok(())
    }

    /// Puts an adapter on the device, unless its order has been withdrawn. No other rank takes part, so a failure that
    /// leaves the device working concerns this adapter alone.
    fn load_adapter(
        &mut self,
        load: u64,
        id: AdapterId,
        adapter: Result<Box<HostAdapter>, String>,
    ) -> Result<(), Error> {
        if self.awaited.get(&id) != Some(&load) {
            return Ok(());
        }
        self.awaited.remove(&id);
        let loaded = adapter.map(|adapter| (adapter.digest.clone(), self.pipeline.load_adapter(id, *adapter)));
        let digest = match loaded {
            Ok((digest, Ok(()))) => Ok(digest),
            Ok((_, Err(error))) if error.casualty(1) == Casualty::Jobs => Err(error.to_string()),
            Ok((_, Err(error))) => return Err(error.into()),
            Err(problem) => Err(problem),
        };
        // Later rounds are enqueued behind the adapter, so the report need not wait for the device.
        self.reporter.send_at_once(Report::AdapterRead { load, digest });
        Ok(())
    }

    fn encode(&mut self, new: &[(JobId, Job)]) -> Result<(), Error> {
        if new.is_empty() {
            return Ok(());
        }
        for (id, job) in new {
            tracing::debug!(request = %job.request, job = %id, size = %job.size, steps = job.steps, "encoding");
            self.live.insert(*id, job.request);
        }
        let (mut jobs, enqueued): (Vec<_>, _) = (new.iter().map(|&(id, _)| id).collect(), Instant::now());
        let Encoded { refused, truncated } = match self.pipeline.encode(new) {
            Ok(encoded) => encoded,
            Err(error) => return self.fail(jobs, error),
        };
        refused.into_iter().try_for_each(|(id, error)| self.fail(vec![id], error))?;
        jobs.retain(|id| self.live.contains_key(id));
        if !jobs.is_empty() {
            let report = |took| Report::Encoded { jobs, truncated, took };
            self.reporter.send_after(enqueued, self.pipeline.fence()?, report);
        }
        Ok(())
    }

    fn step(&mut self, mut jobs: Vec<JobId>) -> Result<(), Error> {
        jobs.retain(|id| self.live.contains_key(id));
        if jobs.is_empty() {
            return Ok(());
        }
        jobs.iter().for_each(|id| tracing::trace!(request = %self.live[id], job = %id, "stepping"));
        let enqueued = Instant::now();
        let shortened = match self.pipeline.step(&jobs) {
            Ok(shortened) => shortened,
            Err(error) => return self.fail(jobs, error),
        };
        self.reporter.send_after(enqueued, self.pipeline.fence()?, |took| Report::Stepped { jobs, shortened, took });
        Ok(())
    }

    /// A failed preview does not fail its job, since the other ranks may not know of the failure and would go on with it.
    fn preview(&mut self, id: JobId) -> Result<(), Error> {
        let Some(&request) = self.live.get(&id) else { return Ok(()) };
        let enqueued = Instant::now();
        match self.pipeline.preview(id) {
            Ok(Some(image)) => {
                let report = move |took| Report::Previewed { job: id, image, took };
                self.reporter.send_after(enqueued, self.pipeline.fence()?, report);
            }
            Ok(None) => {}
            Err(error) if self.survives(&error) => tracing::warn!(%request, job = %id, "no preview: {error}"),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn decode(&mut self, id: JobId) -> Result<(), Error> {
        let Some(&request) = self.live.get(&id) else { return Ok(()) };
        tracing::debug!(%request, job = %id, "decoding");
        let enqueued = Instant::now();
        let image = match self.pipeline.decode(id, self.mailbox.as_mut().map_or(&mut [], Mailbox::space)) {
            Ok(image) => image,
            Err(error) => return self.fail(vec![id], error),
        };
        self.live.remove(&id);
        if let Some(path) = &self.model.profile {
            let times = self.pipeline.take_profile()?;
            save_profile(path, &times).map_err(|cause| Error::Profile { path: path.into(), cause })?;
        }
        if let Some(image) = image {
            if let Some(mailbox) = self.mailbox.as_ref().filter(|_| image.rgb.is_empty()) {
                mailbox.fill().map_err(|error| Error::Link(format!("cannot mark the mailbox as full: {error}")))?;
            }
            let report = move |took| Report::Decoded { job: id, image, took };
            self.reporter.send_after(enqueued, self.pipeline.fence()?, report);
        }
        Ok(())
    }

    fn fail(&mut self, jobs: Vec<JobId>, error: omni_models::Error) -> Result<(), Error> {
        jobs.iter().for_each(|id| tracing::warn!(request = %self.live[id], job = %id, "failed: {error}"));
        if !self.survives(&error) {
            return Err(error.into());
        }
        self.forget(&jobs);
        self.reporter.send(Report::Failed { jobs, message: error.to_string() });
        Ok(())
    }

    fn survives(&self, error: &omni_models::Error) -> bool {
        error.casualty(if self.solo { 1 } else { self.model.parallel.replica_ranks() }) == Casualty::Jobs
    }

    fn forget(&mut self, jobs: &[JobId]) {
        for &id in jobs {
            self.live.remove(&id);
            self.pipeline.forget(id);
        }
    }
}

/// Replaces the file whole, so that a reader never sees half of it.
fn save_profile(path: &Path, times: &[OpTime]) -> std::io::Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, serde_json::to_vec(times)?)?;
    fs::rename(partial, path)
}
