//! The orchestrator's state machine: submissions, cancellations and reports in; rounds and outcomes out.
//!
//! A job is in `clients` from its submission until its outcome is sent or its ticket dropped. Sending the outcome
//! removes it, so there is never a second one, and reports about jobs that are not there are ignored.

use std::collections::HashMap;
use std::time::Instant;

use omni_core::{Job, JobId, Report, Round};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use crate::replica::Replica;
use crate::scheduler::Scheduler;
use crate::{Config, Error, Event, Finished, Stats, Status, Stop, Timings};

/// The warm-up job's id. Clients' jobs count up from the next.
const WARM_UP: JobId = JobId(0);

struct Client {
    updates: UnboundedSender<Event>,
    submitted: Instant,
    steps: (u32, u32),
    prompt_truncated: bool,
    timings: Timings,
}

impl Client {
    fn tell(&self, update: Event) {
        // A ticket removes its client before it lets go of the receiver.
        self.updates.send(update).ok();
    }
}

pub struct Dispatcher {
    scheduler: Scheduler,
    replica: Replica,
    clients: HashMap<JobId, Client>,
    status: watch::Sender<Status>,
    warm_up: Option<Job>,
    epochs: watch::Sender<Vec<Option<u64>>>,
    stats: Stats,
    max_queue: usize,
    last_id: JobId,
}

impl Dispatcher {
    pub fn new(config: Config) -> Self {
        Self {
            scheduler: Scheduler::new(config.budget),
            replica: Replica::new(config.ranks),
            clients: HashMap::new(),
            status: watch::Sender::new(Status::Loading { done: 0, total: 0 }),
            warm_up: config.warm_up,
            epochs: watch::Sender::new(vec![Some(0)]),
            stats: Stats::default(),
            max_queue: config.max_queue,
            last_id: WARM_UP,
        }
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub fn epochs(&self) -> watch::Receiver<Vec<Option<u64>>> {
        self.epochs.subscribe()
    }

    pub fn stats(&self) -> Stats {
        let waiting = self.scheduler.waiting();
        let ready_replicas = usize::from(*self.status.borrow() == Status::Ready);
        Stats { waiting, running: self.clients.len() - waiting, ready_replicas, ..self.stats.clone() }
    }

    pub fn attach(&mut self, rank: usize) -> Option<UnboundedReceiver<Round>> {
        self.ensure_running().ok()?;
        self.replica.attach(rank)
    }

    pub fn submit(&mut self, jobs: Vec<Job>) -> Result<Vec<(JobId, UnboundedReceiver<Event>)>, Error> {
        self.ensure_running()?;
        let waiting = self.scheduler.waiting();
        if waiting >= self.max_queue {
            return Err(Error::QueueFull { waiting, retry_after: std::time::Duration::from_secs(1) });
        }
        let queued = jobs.into_iter().map(|job| self.enqueue(job)).collect();
        self.advance();
        Ok(queued)
    }

    pub fn cancel(&mut self, id: JobId) {
        if self.clients.remove(&id).is_some() {
            self.scheduler.remove(id);
            self.advance();
        }
    }

    /// Takes a report from an attached rank.
    pub fn report(&mut self, rank: usize, report: Report) {
        if self.ensure_running().is_err() {
            return;
        }
        match report {
            Report::Loading { done, total } => {
                let (done, total) = self.replica.loading(rank, done, total);
                self.status.send_replace(Status::Loading { done, total });
            }
            Report::Loaded { .. } if self.replica.loaded(rank) => self.begin(),
            Report::Loaded { .. } | Report::Memory { .. } | Report::Previewed { .. } => {}
            Report::RoundDone => {
                self.replica.round_done(rank);
                if *self.status.borrow() == Status::WarmingUp && self.replica.is_idle() {
                    self.status.send_replace(Status::Ready);
                }
            }
            Report::Failed { jobs, message } => self.fail(jobs, &message),
            Report::Fatal { message } => self.stop(Stop::Fault(message)),
            // Any rank can fail a job, but rank 0 speaks for the replica when all goes well.
            _ if rank != 0 => {}
            Report::Encoded { job, prompt_truncated, took } => {
                if let Some(client) = self.clients.get_mut(&job) {
                    client.prompt_truncated = prompt_truncated;
                    client.timings.encode = took;
                }
            }
            Report::Stepped { jobs, took } => {
                self.stats.count_pass(jobs.len(), took);
                for job in jobs {
                    if let Some(client) = self.clients.get_mut(&job) {
                        client.timings.denoise += took;
                        client.steps.0 += 1;
                        client.tell(Event::Stepped { done: client.steps.0, of: client.steps.1 });
                    }
                }
            }
            Report::Decoded { job, image, took: decode } => {
                if let Some(client) = self.clients.remove(&job) {
                    let Client { prompt_truncated, timings: Timings { encode, denoise, .. }, .. } = client;
                    let queue = client.submitted.elapsed().saturating_sub(encode + denoise + decode);
                    let timings = Timings { queue, encode, denoise, decode };
                    client.tell(Event::Done(Ok(Finished { image, prompt_truncated, timings })));
                }
            }
        }
        self.advance();
    }

    pub fn stop(&mut self, reason: Stop) {
        if self.ensure_running().is_ok() {
            self.status.send_replace(Status::Stopped(reason.clone()));
            self.replica.hang_up();
            self.epochs.send_replace(vec![None]);
            self.clients.drain().for_each(|(_, client)| client.tell(Event::Done(Err(reason.clone().into()))));
        }
    }

    fn ensure_running(&self) -> Result<(), Stop> {
        match &*self.status.borrow() {
            Status::Stopped(reason) => Err(reason.clone()),
            _ => Ok(()),
        }
    }

    fn enqueue(&mut self, job: Job) -> (JobId, UnboundedReceiver<Event>) {
        self.last_id.0 += 1;
        let (updates, receiver) = unbounded_channel();
        let timings = Timings::default();
        let client =
            Client { updates, submitted: Instant::now(), steps: (0, job.steps), prompt_truncated: false, timings };
        self.clients.insert(self.last_id, client);
        self.scheduler.push(self.last_id, job);
        (self.last_id, receiver)
    }

    /// Starts work once every rank has loaded.
    fn begin(&mut self) {
        let Some(job) = self.warm_up.take() else {
            self.status.send_replace(Status::Ready);
            return;
        };
        let (encode, step, decode) = (vec![(WARM_UP, job)], vec![WARM_UP], vec![WARM_UP]);
        self.replica.send(&Round { encode, step, decode, ..Round::default() });
        self.status.send_replace(Status::WarmingUp);
    }

    fn fail(&mut self, jobs: Vec<JobId>, message: &str) {
        if jobs.contains(&WARM_UP) {
            return self.stop(Stop::Fault(format!("the warm-up image failed: {message}")));
        }
        for job in jobs {
            self.scheduler.remove(job);
            if let Some(client) = self.clients.remove(&job) {
                client.tell(Event::Done(Err(Error::Failed(message.into()))));
            }
        }
    }

    /// Keeps the replica supplied with rounds.
    fn advance(&mut self) {
        while *self.status.borrow() == Status::Ready
            && self.replica.wants_round()
            && let Some(round) = self.scheduler.next_round()
        {
            self.replica.send(&round);
        }
    }
}
