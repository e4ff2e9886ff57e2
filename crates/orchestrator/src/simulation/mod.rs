//! The dispatcher in a world of simulated clients, supervisors and devices, on a clock that jumps between events.
//!
//! The world checks every job's events as they come: steps and previews in order, and nothing after the outcome.

mod adapters;
mod adaptive;
mod device;
mod faults;
mod latency;

use std::collections::BTreeMap;
use std::ops::Range;

use omni_core::request::CacheBackend;
use omni_core::{Guidance, Job, JobId, Report, ScaledAdapter, Size};
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::sync::mpsc::UnboundedReceiver;

use self::device::{Device, MEMORY_BYTES, picture};
use crate::dispatcher::Dispatcher;
use crate::{Config, Error, Event, Hints, RankId, Seconds};

/// The time that a message takes, either way.
const LATENCY: Seconds = 0.0003;
const LOADING_TIME: Seconds = 2.0;
const MAX_EVENTS: usize = 10_000_000;

pub fn job(side: u32, steps: u32) -> Job {
    Job::new("a red kettle", Size { width: side, height: side }, steps)
}

pub fn guided(job: Job) -> Job {
    let guidance = Guidance { scale: 4.0, negative_prompt: String::new(), truncation: 1.0, normalization: None };
    Job { guidance: Some(guidance), ..job }
}

pub fn cached(mut job: Job, backend: CacheBackend) -> Job {
    job.options.cache_backend = Some(backend);
    job
}

enum Action {
    /// These two name a request by its index.
    Submit(usize),
    Cancel(usize),
    /// These two name a replica.
    Kill(usize),
    Freeze(usize),
    Deliver(RankId, Report),
}

/// One client's job, and what became of it.
struct Request {
    job: Job,
    adapters: Vec<ScaledAdapter>,
    hints: Hints,
    arrives: Seconds,
    cancelled: bool,
    steps: u32,
    previews: u32,
    outcome: Option<Result<(), Error>>,
    latency: Seconds,
}

struct World {
    now: Seconds,
    config: Config,
    dispatcher: Dispatcher,
    devices: Vec<Option<Device>>,
    /// See [`Device::speed_up`].
    speed_up: f64,
    requests: Vec<Request>,
    /// By request, until the dispatcher hangs up.
    tickets: BTreeMap<usize, (JobId, UnboundedReceiver<Event>)>,
    /// Future actions, by time and then in order of entry. The bits of a positive `f64` sort as its value does.
    agenda: BTreeMap<(u64, usize), Action>,
    entries: usize,
    /// The time for which devices have waited for a round.
    idle: Seconds,
    rng: StdRng,
}

impl World {
    /// A world whose replicas are ready, and whose cost model has seen two small jobs.
    fn new(config: Config, seed: u64) -> Self {
        Self::with_speed_up(config, seed, 1.0)
    }

    fn with_speed_up(config: Config, seed: u64, speed_up: f64) -> Self {
        let config = Config { warm_up: Some(job(1024, 1)), ..config };
        let mut world = Self {
            now: 0.0,
            dispatcher: Dispatcher::new(config.clone()),
            devices: (0..config.replicas).map(|_| None).collect(),
            speed_up,
            config,
            requests: Vec::new(),
            tickets: BTreeMap::new(),
            agenda: BTreeMap::new(),
            entries: 0,
            idle: 0.0,
            rng: StdRng::seed_from_u64(seed),
        };
        world.request(3.0, job(512, 9), Hints::default());
        world.request(4.0, job(512, 9), Hints::default());
        world.run();
        world.requests.clear();
        world
    }

    /// Adds a request that arrives `delay` from now, and returns its index.
    fn request(&mut self, delay: Seconds, job: Job, hints: Hints) -> usize {
        let index = self.requests.len();
        self.requests.push(Request {
            job: Job { seed: index as u64, ..job },
            adapters: Vec::new(),
            hints,
            arrives: self.now + delay,
            cancelled: false,
            steps: 0,
            previews: 0,
            outcome: None,
            latency: Seconds::INFINITY,
        });
        self.after(delay, Action::Submit(index));
        index
    }

    fn after(&mut self, delay: Seconds, action: Action) {
        self.at(self.now + delay, action);
    }

    fn at(&mut self, time: Seconds, action: Action) {
        self.entries += 1;
        self.agenda.insert((time.to_bits(), self.entries), action);
    }

    /// Runs until the agenda is empty and no client waits.
    fn run(&mut self) {
        for _ in 0..MAX_EVENTS {
            self.supervise();
            self.run_devices();
            self.read_tickets();
            let next = self.agenda.keys().next().map_or(Seconds::INFINITY, |&(time, _)| f64::from_bits(time));
            if next.is_infinite() && self.tickets.is_empty() {
                return;
            }
            let alarm = *self.dispatcher.alarm().borrow();
            assert!(alarm > self.now && alarm.min(next).is_finite(), "stuck at {}", self.now);
            self.now = alarm.min(next);
            if alarm <= next {
                self.dispatcher.advance(self.now);
            } else if let Some((_, action)) = self.agenda.pop_first() {
                self.act(action);
            }
        }
        panic!("the simulation did not end");
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Submit(index) => {
                let request = &mut self.requests[index];
                match self.dispatcher.submit(vec![request.job.clone()], &request.adapters, request.hints, self.now) {
                    Ok(tickets) => self.tickets.extend(tickets.into_iter().map(|ticket| (index, ticket))),
                    Err(error) => (request.outcome, request.latency) = (Some(Err(error)), 0.0),
                }
            }
            Action::Cancel(index) => {
                if let Some(&(id, _)) = self.tickets.get(&index) {
                    self.requests[index].cancelled = true;
                    self.dispatcher.cancel(id, self.now);
                }
            }
            Action::Kill(replica) => {
                if let Some(Device { epoch, .. }) = self.devices[replica] {
                    self.dispatcher.rank_failed(RankId { replica, rank: 0, epoch }, "rank 0 was killed", self.now);
                }
            }
            Action::Freeze(replica) => self.devices[replica].iter_mut().for_each(|device| device.frozen = true),
            // Reports of past epochs are delivered too, for the dispatcher to ignore.
            Action::Deliver(id, report) => {
                if !self.devices[id.replica].as_ref().is_some_and(|device| device.frozen) {
                    self.dispatcher.report(id, report, self.now);
                }
            }
        }
    }

    /// Makes the devices what the published epochs say.
    fn supervise(&mut self) {
        let epochs = self.dispatcher.epochs().borrow().clone();
        for (replica, epoch) in epochs.into_iter().enumerate() {
            if self.devices[replica].as_ref().map(|device| device.epoch) != epoch {
                self.devices[replica] = epoch.map(|epoch| {
                    let (ranks, loaded) = (0..self.config.ranks, Report::Loaded { memory_bytes: MEMORY_BYTES });
                    self.broadcast(replica, epoch, ranks.clone(), self.now + LOADING_TIME, &loaded);
                    let attach = |rank| self.dispatcher.attach(RankId { replica, rank, epoch }).unwrap();
                    Device::new(epoch, ranks.map(attach).collect(), self.speed_up)
                });
            }
        }
    }

    fn run_devices(&mut self) {
        for replica in 0..self.devices.len() {
            while let Some(device) = &mut self.devices[replica]
                && let Some((ranks, round)) = device.receive()
            {
                let epoch = device.epoch;
                let reads = device.change_adapters(&round, self.config.budget, self.now + LATENCY);
                self.idle += (self.now + LATENCY - device.free_at[ranks.start]).max(0.0);
                device.free_at[ranks.clone()].iter_mut().for_each(|free_at| *free_at = free_at.max(self.now + LATENCY));
                for (time, ranks, report) in device.run(ranks, round, self.config.budget, &mut self.rng) {
                    self.broadcast(replica, epoch, ranks, time, &report);
                }
                for (time, rank, report) in reads {
                    self.at(time + LATENCY, Action::Deliver(RankId { replica, rank, epoch }, report));
                }
            }
        }
    }

    /// Has each of `ranks` send a report. Each is a little slower than the one before.
    fn broadcast(&mut self, replica: usize, epoch: u64, ranks: Range<usize>, time: Seconds, report: &Report) {
        for rank in ranks {
            self.at(
                time + LATENCY * (1 + rank) as f64,
                Action::Deliver(RankId { replica, rank, epoch }, report.clone()),
            );
        }
    }

    fn read_tickets(&mut self) {
        self.tickets.retain(|&index, (_, events)| {
            while let Ok(event) = events.try_recv() {
                self.requests[index].hear(event, self.now);
            }
            !events.is_closed()
        });
    }
}

impl Request {
    fn hear(&mut self, event: Event, now: Seconds) {
        assert!(self.outcome.is_none() && !self.cancelled, "{event:?} came after the end");
        match event {
            Event::Stepped { done, of } => {
                self.steps += 1;
                assert_eq!((done, of), (self.steps, self.job.steps));
            }
            Event::Preview { index, image } => {
                assert_eq!((index, image), (self.previews, picture(&self.job)));
                self.previews += 1;
            }
            Event::Done(outcome) => {
                if let Ok(finished) = &outcome {
                    assert_eq!(finished.image, picture(&self.job));
                    assert_eq!((self.steps, self.previews), (self.job.steps, self.hints.previews.min(self.steps - 1)));
                }
                (self.outcome, self.latency) = (Some(outcome.map(drop)), now - self.arrives);
            }
        }
    }

    fn succeeded(&self) -> bool {
        self.outcome == Some(Ok(()))
    }
}
