//! A simulated replica for one epoch, with the timings of Z-Image-Turbo on an H100. It panics at a round that breaks
//! the protocol.
//!
//! Certain prompts and names of adapters make it crash, hang or fail. A job's picture is one pixel that holds the job's seed.

use std::collections::{HashMap, VecDeque};
use std::iter;
use std::ops::Range;
use std::time::Duration;

use omni_core::{AdapterId, AdapterLoad, AdapterSource, Image, Job, JobId, Report, Round, Size, Workload};
use rand::Rng;
use rand::rngs::StdRng;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{Budget, Seconds, duration};

/// The prompt of a job whose second step kills a rank.
pub const CRASHES: &str = "crashes";
/// The prompt of a job whose second step never ends.
pub const HANGS: &str = "hangs";
/// The prompt of a job whose second step fails the pass.
pub const FAILS: &str = "fails";

/// The name of an adapter that no rank can read.
pub const BAD: &str = "bad";
/// The name of an adapter that has other bytes on each rank.
pub const DIFFERS: &str = "differs";
/// The name of an adapter that has other bytes in each epoch.
pub const CHANGES: &str = "changes";
/// The name of an adapter whose read never ends.
pub const NEVER_READ: &str = "never read";
/// The name of an adapter whose read kills a rank.
pub const KILLS: &str = "kills";

/// The time that the slowest rank takes to read an adapter.
pub const READ_TIME: Seconds = 0.1;

/// The memory of each rank.
pub const MEMORY_BYTES: u64 = 4 << 20;
/// A solo pass takes this much longer than that of a replica of one rank, since it copies attention's output.
const SOLO_SLOW_DOWN: f64 = 1.01;

/// A job that some ranks hold.
struct Held {
    job: Job,
    ranks: Range<usize>,
    /// Its steps so far.
    steps: u32,
}

pub struct Device {
    pub epoch: u64,
    /// By rank.
    pub links: Vec<UnboundedReceiver<Round>>,
    /// By rank, the rounds that have arrived.
    inboxes: Vec<VecDeque<Round>>,
    /// How much quicker than one rank all of them get through a decode, or a pass apart from its fixed time.
    speed_up: f64,
    /// None of its reports is delivered any more.
    pub frozen: bool,
    /// It is stuck in a step, and runs no more rounds.
    pub hung: bool,
    /// When each rank will have done all that it was sent.
    pub free_at: Vec<Seconds>,
    live: HashMap<JobId, Held>,
    failed: Vec<JobId>,
    /// The adapters in its cache, each with its bytes and the time from which every rank has it.
    adapters: HashMap<AdapterId, (u64, Seconds)>,
}

pub fn picture(job: &Job) -> Image {
    Image { size: Size { width: 1, height: 1 }, rgb: job.seed.to_le_bytes()[..3].to_vec().into() }
}

fn tokens(job: &Job) -> f64 {
    job.size.pixels() as f64 / 256.0
}

fn branches(job: &Job) -> f64 {
    if job.guidance.is_some() { 2.0 } else { 1.0 }
}

/// The time of a pass, which is 23.5, 92 and 520 ms at 512, 1024 and 2048 pixels a side. A pack of three 512s is 10%
/// cheaper an image than one alone.
fn pass_time(jobs: &[&Job], speed_up: f64) -> Seconds {
    let sequence = |job: &&Job| branches(job) * tokens(job) * (18.7e-6 + 0.78e-9 * tokens(job));
    0.0035 + jobs.iter().map(sequence).sum::<f64>() / speed_up
}

/// The time of a decode, which is 7, 25 and 120 ms at those sizes.
fn decode_time(tokens: f64) -> Seconds {
    0.0014 + tokens * (5.3e-6 + 0.118e-9 * tokens)
}

const ENCODE_TIME: Seconds = 0.005;

/// The time of a job that has the device to itself.
pub fn time_alone(job: &Job) -> Seconds {
    branches(job) * ENCODE_TIME + f64::from(job.steps) * pass_time(&[job], 1.0) + decode_time(tokens(job))
}

impl Device {
    pub fn new(epoch: u64, links: Vec<UnboundedReceiver<Round>>, speed_up: f64) -> Self {
        Self {
            epoch,
            inboxes: vec![VecDeque::new(); links.len()],
            free_at: vec![0.0; links.len()],
            links,
            speed_up,
            frozen: false,
            hung: false,
            live: HashMap::new(),
            failed: Vec::new(),
            adapters: HashMap::new(),
        }
    }

    /// The next round and its ranks. One that is not solo must be next on every rank.
    pub fn receive(&mut self) -> Option<(Range<usize>, Round)> {
        for (inbox, link) in self.inboxes.iter_mut().zip(&mut self.links) {
            inbox.extend(iter::from_fn(|| link.try_recv().ok()));
        }
        let solo = self.inboxes.iter().position(|inbox| inbox.front().is_some_and(|round| round.solo));
        let ranks = solo.map_or(0..self.links.len(), |rank| rank..rank + 1);
        let rounds: Vec<_> = self.inboxes[ranks.clone()].iter_mut().map(VecDeque::pop_front).collect();
        assert!(rounds.iter().all(|round| *round == rounds[0]));
        Some((ranks, rounds.into_iter().next().flatten().filter(|_| !self.hung)?))
    }

    /// Follows a round's orders for adapters, as it arrives. Returns the reports, each with its time and its rank.
    pub fn change_adapters(&mut self, round: &Round, budget: Budget, now: Seconds) -> Vec<(Seconds, usize, Report)> {
        for id in &round.unload {
            let mut held = self.live.iter().filter(|(job, _)| !round.drop.contains(job));
            assert!(!held.any(|(_, held)| held.job.adapters.iter().any(|used| used.id == *id)), "{id:?} is in use");
            assert!(self.adapters.remove(id).is_some());
        }
        let mut reports = Vec::new();
        for AdapterLoad { number, id, source, bytes } in &round.load {
            let AdapterSource::Named(name) = source else { unreachable!() };
            let usable_at =
                if [BAD, DIFFERS, NEVER_READ].contains(&&**name) { Seconds::INFINITY } else { now + READ_TIME };
            assert!(self.adapters.insert(*id, (*bytes, usable_at)).is_none(), "{id:?} was loaded twice");
            for rank in 0..self.links.len() {
                let read = |digest| Report::AdapterRead { load: *number, digest };
                let report = match &**name {
                    BAD => read(Err("it is cut short".into())),
                    DIFFERS => read(Ok(rank.to_string())),
                    CHANGES => read(Ok(self.epoch.to_string())),
                    NEVER_READ => continue,
                    KILLS => Report::Fatal { message: "a bus error".into() },
                    _ => read(Ok(name.clone())),
                };
                reports.push((now + READ_TIME * (1 + rank) as f64 / self.links.len() as f64, rank, report));
            }
        }
        assert!(self.adapters.values().map(|(bytes, _)| bytes).sum::<u64>() <= budget.adapter_bytes);
        let mut used = round.encode.iter().flat_map(|(_, job)| &job.adapters);
        assert!(used.all(|used| self.adapters[&used.id].1 <= now), "a job started before its adapters were read");
        reports
    }

    /// Runs a round once its ranks are free, and returns its reports, each with its time and the ranks that send it.
    pub fn run(
        &mut self,
        ranks: Range<usize>,
        round: Round,
        budget: Budget,
        rng: &mut StdRng,
    ) -> Vec<(Seconds, Range<usize>, Report)> {
        assert!(round.drop.is_empty() || !round.solo, "a drop must reach every rank");
        self.live.retain(|id, _| !round.drop.contains(id));
        if round.step.is_empty() {
            return ranks.map(|rank| (self.free_at[rank], rank..rank + 1, Report::RoundDone)).collect();
        }
        let mut reports = Vec::new();
        let mut clock = self.free_at[ranks.clone()].iter().copied().fold(0.0, f64::max);
        let mut spend = |seconds: Seconds, report: &dyn Fn(Duration) -> Report| {
            let seconds = seconds * rng.random_range(0.98..1.02);
            clock += seconds;
            reports.push((clock, ranks.clone(), report(duration(seconds))));
        };

        if !round.encode.is_empty() {
            let (new, prompts): (Vec<_>, Vec<_>) = round.encode.iter().map(|(id, job)| (*id, branches(job))).unzip();
            let report = |took| Report::Encoded { jobs: new.clone(), truncated: Vec::new(), took };
            spend(prompts.iter().sum::<f64>() * ENCODE_TIME, &report);
        }
        for (id, job) in round.encode {
            let held = Held { job, ranks: ranks.clone(), steps: 0 };
            assert!(self.live.insert(id, held).is_none(), "job {id} was encoded twice");
        }
        let holds_few = |rank| self.live.values().filter(|held| held.ranks.contains(&rank)).count() <= budget.started;
        assert!(ranks.clone().all(holds_few));

        assert!(round.step.iter().all(|id| self.live.contains_key(id) || self.failed.contains(id)));
        let ids: Vec<_> = round.step.into_iter().filter(|id| self.live.contains_key(id)).collect();
        assert!(ids.iter().all(|id| self.live[id].ranks == ranks), "a job left its lane");
        let jobs: Vec<_> = ids.iter().map(|id| &self.live[id].job).collect();
        let (footprint, max_tokens, speed_up) = match round.solo.then(|| budget.solo.unwrap()) {
            Some(solo) => (solo.footprint, solo.tokens, 1.0 / SOLO_SLOW_DOWN),
            None => (budget.footprint, budget.tokens, self.speed_up),
        };
        let packed: f64 = jobs.iter().map(|job| branches(job) * tokens(job)).sum();
        assert!(jobs.len() <= 1 || packed <= max_tokens as f64 && jobs.len() <= budget.jobs);
        let workloads: Vec<_> = jobs.iter().map(|job| Workload::of(job, &budget.model)).collect();
        assert!(footprint.bytes(&workloads, &[]) <= MEMORY_BYTES);
        let holds = |prompt| ids.iter().any(|id| self.live[id].steps == 1 && self.live[id].job.prompt == prompt);
        if holds(HANGS) {
            self.hung = true;
            return reports;
        } else if holds(CRASHES) {
            spend(0.001, &|_| Report::Fatal { message: "an illegal address".into() });
        } else if holds(FAILS) {
            spend(0.001, &|_| Report::Failed { jobs: ids.clone(), message: "out of memory".into() });
            self.live.retain(|id, _| !ids.contains(id));
            self.failed.extend(&ids);
        } else if !jobs.is_empty() {
            let report = |took| Report::Stepped { jobs: ids.clone(), shortened: Vec::new(), took };
            spend(pass_time(&jobs, speed_up), &report);
        }
        self.live.iter_mut().filter(|(id, _)| ids.contains(id)).for_each(|(_, held)| held.steps += 1);

        for (id, Held { job, .. }) in round.preview.iter().filter_map(|id| self.live.get_key_value(id)) {
            let time = decode_time(tokens(job) / job.size.preview_divisor().pow(2) as f64);
            spend(time / speed_up, &|took| Report::Previewed { job: *id, image: picture(job), took });
        }
        for (id, Held { job, steps, .. }) in round.decode.iter().filter_map(|id| self.live.remove_entry(id)) {
            assert_eq!(steps, job.steps);
            let time = decode_time(tokens(&job));
            spend(time / speed_up, &|took| Report::Decoded { job: id, image: picture(&job), took });
        }
        spend(0.0, &|_| Report::RoundDone);
        self.free_at[ranks].fill(clock);
        reports
    }

    pub fn holds_nothing(&self) -> bool {
        self.live.is_empty()
    }
}

#[test]
fn the_formula_gives_the_measured_times() {
    for (side, pass, decode) in [(512, 0.0235, 0.007), (1024, 0.092, 0.025), (2048, 0.520, 0.120)] {
        let job = super::job(side, 1);
        assert!((pass_time(&[&job], 1.0) / pass - 1.0).abs() < 0.02, "{side}");
        assert!((decode_time(tokens(&job)) / decode - 1.0).abs() < 0.02, "{side}");
    }
}
