//! Refuses at once what cannot be served, so that it costs the other jobs nothing.

use std::time::Duration;

use omni_core::{Job, JobId, ScaledAdapter, Workload};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Dispatcher;
use crate::client::{Client, Previews};
use crate::cost::JobSize;
use crate::error::{LARGER_RESERVE, lacks_memory};
use crate::scheduler::Outlook;
use crate::{Budget, Error, Event, Hints, Seconds, duration};

impl Dispatcher {
    /// Queues all of `jobs`, or none.
    pub fn submit(
        &mut self,
        jobs: Vec<Job>,
        adapters: &[ScaledAdapter],
        hints: Hints,
        now: Seconds,
    ) -> Result<Vec<(JobId, UnboundedReceiver<Event>)>, Error> {
        if let Some(reason) = &self.stop {
            return Err(reason.clone().into());
        }
        let size = |job| JobSize::of(job, &self.config.budget.model).with_adapters(adapters);
        jobs.iter().try_for_each(|job| self.check_job(job, size(job)))?;
        self.check_adapters(adapters)?;
        self.check_room(now)?;
        let queued: Vec<_> = jobs.into_iter().map(|job| self.enqueue(job, adapters, hints, now)).collect();
        if let Some(deadline) = hints.deadline {
            self.accept_deadline(&queued.iter().map(|&(id, _)| id).collect::<Vec<_>>(), deadline, now)?;
        }
        self.advance(now);
        Ok(queued)
    }

    /// Answers the waiting jobs that were accepted before the memory limit was known.
    pub(super) fn refuse_oversized(&mut self) {
        let refusals =
            self.scheduler.waiting().filter_map(|(id, job, size)| Some((id, self.check_job(job, size).err()?)));
        for (id, error) in refusals.collect::<Vec<_>>() {
            self.fail(id, error);
        }
    }

    fn check_job(&self, job: &Job, JobSize { workload, .. }: JobSize) -> Result<(), Error> {
        let (Budget { model, footprint, .. }, memory) = (&self.config.budget, self.memory_bytes());
        let fits = |workload| footprint.bytes(&[workload], &[]) <= memory;
        if !fits(workload) {
            let max_pixels = footprint.max_image_tokens(workload, memory) * model.pixels_per_token;
            if fits(Workload { adapter_token_bytes: 0, ..workload }) {
                let refusal = lacks_memory(job.size, Some("use fewer"), max_pixels, LARGER_RESERVE);
                return Err(Error::Adapter(format!("with these adapters, {refusal}")));
            }
            if fits(Workload { cache_matrices: 0, ..workload }) {
                return Err(Error::CacheTooLarge { size: job.size, max_pixels });
            }
            let fits_with = |&count: &usize| {
                let fewer = Job { references: job.references[..count].into(), ..job.clone() };
                fits(Workload { adapter_token_bytes: workload.adapter_token_bytes, ..Workload::of(&fewer, model) })
            };
            if let Some(most) = (1..job.references.len()).rfind(fits_with) {
                return Err(Error::TooManyReferences { references: job.references.len(), most });
            }
            return Err(Error::TooLarge { size: job.size, max_pixels });
        }
        if job.steps == 0 {
            return Err(Error::Failed("an image needs at least one step".into()));
        }
        Ok(())
    }

    fn check_room(&self, now: Seconds) -> Result<(), Error> {
        let waiting = self.scheduler.waiting().count();
        if waiting < self.config.max_queue {
            return Ok(());
        }
        let retry_after = duration(self.scheduler.time_to_vacancy(&self.outlook(now)).ceil().max(1.0));
        Err(Error::QueueFull { waiting, retry_after })
    }

    fn enqueue(
        &mut self,
        job: Job,
        adapters: &[ScaledAdapter],
        hints: Hints,
        now: Seconds,
    ) -> (JobId, UnboundedReceiver<Event>) {
        self.last_id.0 += 1;
        let (client, events) = Client::new(Previews::new(job.steps, hints.previews), now);
        self.clients.insert(self.last_id, client);
        self.scheduler.push(self.last_id, job, adapters, hints, now);
        (self.last_id, events)
    }

    /// Gives jobs a deadline if they can meet it from their ordinary place in the queue, and withdraws them if not.
    /// A deadline therefore stops later jobs from overtaking them, but never moves them forward.
    fn accept_deadline(&mut self, jobs: &[JobId], deadline: Duration, now: Seconds) -> Result<(), Error> {
        let mut outlook = self.outlook(now);
        if outlook.backlogs.iter().all(Option::is_none) {
            // Nobody knows when a replica will be ready, so assume that all are ready now.
            outlook = Outlook { backlogs: vec![Some(0.0); outlook.backlogs.len()], ..outlook };
        }
        let expected = duration(self.scheduler.time_to_finish(jobs, &outlook));
        if expected > deadline {
            jobs.iter().for_each(|&id| drop(self.release(id)));
            return Err(Error::Deadline { deadline, expected });
        }
        jobs.iter().for_each(|&id| self.scheduler.set_deadline(id, now + deadline.as_secs_f64()));
        Ok(())
    }
}
