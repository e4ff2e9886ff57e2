//! The thread that owns the pipeline. It enqueues each round's work and moves on; only a decode makes it wait.
//!
//! An error that leaves the device usable fails the jobs concerned and nothing else.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Instant;

use omni_backend::OpTime;
use omni_core::{Job, JobId, Report, Round};
use omni_models::Pipeline;

use crate::reporter::Reporter;
use crate::{Error, ModelSpec};

/// Loading is reported in this many parts at most.
const LOADING_REPORTS: u64 = 200;

/// Loads the model, then runs rounds until there are no more.
pub fn run(model: &ModelSpec, rounds: Receiver<Round>, reporter: &Reporter) -> Result<(), Error> {
    let reported = AtomicU64::new(0);
    let pipeline = model.load(&|done, total| {
        let part = done * LOADING_REPORTS / total.max(1);
        if reported.fetch_max(part, Ordering::Relaxed) < part {
            reporter.send(Report::Loading { done, total });
        }
    })?;
    reporter.send(Report::Loaded { max_pixels: pipeline.max_pixels()? });

    let mut engine = Engine { pipeline, live: HashSet::new(), reporter, profile: model.profile.as_deref() };
    rounds.into_iter().try_for_each(|round| engine.run(round))
}

struct Engine<'a> {
    pipeline: Box<dyn Pipeline>,
    /// The jobs that the pipeline holds.
    live: HashSet<JobId>,
    reporter: &'a Reporter,
    profile: Option<&'a Path>,
}

impl Engine<'_> {
    fn run(&mut self, round: Round) -> Result<(), Error> {
        self.forget(&round.drop);
        for (id, job) in &round.encode {
            self.encode(*id, job)?;
        }
        self.step(round.step)?;
        for id in round.decode {
            self.decode(id)?;
        }
        self.reporter.send(Report::RoundDone);
        Ok(())
    }

    fn encode(&mut self, id: JobId, job: &Job) -> Result<(), Error> {
        tracing::debug!(request = %job.request, job = %id, size = %job.size, steps = job.steps, "encoding");
        let enqueued = Instant::now();
        let prompt_truncated = match self.pipeline.encode(id, job) {
            Ok(encoded) => encoded.prompt_truncated,
            Err(error) => return self.fail(vec![id], error),
        };
        self.live.insert(id);
        let report = move |took| Report::Encoded { job: id, prompt_truncated, took };
        self.reporter.send_after(enqueued, self.pipeline.fence()?, report);
        Ok(())
    }

    fn step(&mut self, mut jobs: Vec<JobId>) -> Result<(), Error> {
        jobs.retain(|id| self.live.contains(id));
        if jobs.is_empty() {
            return Ok(());
        }
        let enqueued = Instant::now();
        if let Err(error) = self.pipeline.step(&jobs) {
            return self.fail(jobs, error);
        }
        self.reporter.send_after(enqueued, self.pipeline.fence()?, |took| Report::Stepped { jobs, took });
        Ok(())
    }

    fn decode(&mut self, id: JobId) -> Result<(), Error> {
        if !self.live.remove(&id) {
            return Ok(());
        }
        let enqueued = Instant::now();
        let image = match self.pipeline.decode(id) {
            Ok(Some(image)) => image,
            Ok(None) => return Ok(()),
            Err(error) => return self.fail(vec![id], error),
        };
        if let Some(path) = self.profile {
            let times = self.pipeline.take_profile()?;
            save_profile(path, &times).map_err(|cause| Error::Profile { path: path.into(), cause })?;
        }
        let report = move |took| Report::Decoded { job: id, image, took };
        self.reporter.send_after(enqueued, self.pipeline.fence()?, report);
        Ok(())
    }

    fn fail(&mut self, jobs: Vec<JobId>, error: omni_models::Error) -> Result<(), Error> {
        if error.is_fatal() {
            return Err(error.into());
        }
        self.forget(&jobs);
        self.reporter.send(Report::Failed { jobs, message: error.to_string() });
        Ok(())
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
