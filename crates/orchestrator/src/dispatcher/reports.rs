//! Handles the ranks' reports.
//!
//! Any rank can report a failure, but progress, timings and pictures are taken from a lane's first rank alone. A report
//! counts only while its job runs on the lane that sent it, since the job may have been cancelled or started over.

use std::time::Duration;

use omni_core::{Image, JobId, Report};

use super::{Dispatcher, WARM_UP};
use crate::client::Client;
use crate::cost::{JobSize, Work};
use crate::lane::Lane;
use crate::replica::Phase;
use crate::{Error, RankId, Seconds};

impl Dispatcher {
    pub fn report(&mut self, id: RankId, report: Report, now: Seconds) {
        if !self.is_current(id) {
            return;
        }
        let RankId { replica, rank, .. } = id;
        let lane = self.replicas[replica].lane_of(rank);
        match report {
            Report::Loading { done, total } => self.replicas[replica].note_loading(rank, done, total, now),
            Report::Loaded { memory_bytes } => self.loaded(id, memory_bytes, now),
            Report::AdapterRead { load, digest } => self.adapter_read(id, load, digest),
            Report::RoundDone => self.replicas[replica].note_round_done(rank, now),
            Report::Failed { jobs, message } => self.jobs_failed(lane, &jobs, &message, now),
            Report::Fatal { message } => self.replica_failed(replica, &message, now),
            Report::Memory { peak_bytes } => {
                self.totals.peak_memory_bytes = self.totals.peak_memory_bytes.max(peak_bytes);
            }
            // A warm-up's timings are ignored too: it is slow, and says nothing about later work.
            _ if rank != lane.first_rank() || self.replicas[replica].phase() != Phase::Ready => {}
            Report::Encoded { jobs, truncated, took } => self.encoded(lane, &jobs, &truncated, took),
            Report::Stepped { jobs, shortened, took } => self.stepped(lane, &jobs, &shortened, took),
            Report::Previewed { job, image, took } => self.previewed(lane, job, image, took),
            Report::Decoded { job, image, took } => self.decoded(lane, job, image, took, now),
        }
        self.advance(now);
    }

    fn loaded(&mut self, id: RankId, memory_bytes: u64, now: Seconds) {
        if self.replicas[id.replica].note_loaded(id.rank, memory_bytes, now) {
            self.scheduler.preload(id.replica, self.config.fixed_adapters.iter().map(|scaled| &scaled.adapter), now);
            self.refuse_oversized();
        }
    }

    fn encoded(&mut self, lane: Lane, jobs: &[JobId], truncated: &[JobId], took: Duration) {
        if let Some(sizes) = self.sizes(jobs) {
            self.scheduler.calibrate(Work::encode(sizes), lane, took);
        }
        for &job in jobs {
            if let Some(client) = self.client_on(lane, job) {
                client.encoded(truncated.contains(&job), took);
            }
        }
    }

    fn stepped(&mut self, lane: Lane, jobs: &[JobId], shortened: &[JobId], took: Duration) {
        self.totals.count_pass(jobs.len(), lane.is_solo(), took);
        // The cost model is of whole passes. What a step cache saves is learnt when its job ends.
        if shortened.is_empty()
            && let Some(sizes) = self.sizes(jobs)
        {
            self.scheduler.calibrate(Work::pass(sizes), lane, took);
        }
        for &job in jobs {
            if let Some(client) = self.client_on(lane, job) {
                client.stepped(!shortened.contains(&job), took);
            }
        }
    }

    fn previewed(&mut self, lane: Lane, job: JobId, image: Image, took: Duration) {
        self.calibrate(lane, job, Work::preview, took);
        if let Some(client) = self.client_on(lane, job) {
            client.previewed(image, took);
        }
    }

    fn decoded(&mut self, lane: Lane, job: JobId, image: Image, took: Duration, now: Seconds) {
        self.histories[lane.replica].mark_recovered();
        self.calibrate(lane, job, Work::decode, took);
        let Some(computed_steps) = self.client_on(lane, job).map(|client| client.computed_steps()) else { return };
        self.scheduler.calibrate_skipping(job, computed_steps);
        if let Some(client) = self.release(job) {
            client.finish(image, took, now);
        }
    }

    /// A job that fails by itself gets the error. When a shared pass fails, each of its jobs is tried alone.
    fn jobs_failed(&mut self, lane: Lane, jobs: &[JobId], message: &str, now: Seconds) {
        if jobs.contains(&WARM_UP) {
            return self.replica_failed(lane.replica, &format!("the warm-up image failed: {message}"), now);
        }
        for &job in jobs {
            match (self.scheduler.runs_on(job, lane), jobs.len()) {
                (false, _) => {}
                (true, 1) => self.fail(job, Error::Failed(message.into())),
                (true, _) => self.scheduler.retry_alone(job),
            }
        }
    }

    fn calibrate(&mut self, lane: Lane, job: JobId, work: fn(JobSize) -> Work, took: Duration) {
        if let Some(size) = self.scheduler.size(job) {
            self.scheduler.calibrate(work(size), lane, took);
        }
    }

    /// The size of each of `jobs`, unless one has been removed.
    fn sizes(&self, jobs: &[JobId]) -> Option<Vec<JobSize>> {
        jobs.iter().map(|&job| self.scheduler.size(job)).collect()
    }

    fn client_on(&mut self, lane: Lane, job: JobId) -> Option<&mut Client> {
        self.clients.get_mut(&job).filter(|_| self.scheduler.runs_on(job, lane))
    }
}
