use std::iter;
use std::time::Duration;

use omni_core::request::CacheBackend;
use omni_core::{Adapter, AdapterId, AdapterSource, Image, InputImage, Job, Reference, Report, ScaledAdapter, Size};

use super::*;
use crate::simulation::{cached, job};
use crate::{Event, Hints, Timings};

const LOADED: Report = Report::Loaded { memory_bytes: 1024 * 1024 };

/// A dispatcher with one replica of two ranks, driven by hand.
struct Rig {
    dispatcher: Dispatcher,
    now: Seconds,
    /// The first rank's.
    rounds: Option<UnboundedReceiver<Round>>,
}

impl Rig {
    fn new(warm_up: Option<Job>) -> Self {
        let (step_timeout, init_timeout) = (Duration::from_secs(10), Duration::from_secs(20));
        let config = Config { ranks: 2, max_queue: 2, warm_up, step_timeout, init_timeout, ..Config::default() };
        Self { dispatcher: Dispatcher::new(config), now: 0.0, rounds: None }
    }

    fn ready() -> Self {
        let mut rig = Self::new(None);
        rig.load();
        rig
    }

    fn rank(&self, rank: usize) -> RankId {
        RankId { replica: 0, rank, epoch: self.epoch().unwrap() }
    }

    fn epoch(&self) -> Option<u64> {
        self.dispatcher.epochs().borrow()[0]
    }

    fn status(&self) -> Status {
        self.dispatcher.status().borrow().clone()
    }

    fn fault(&self) -> String {
        let Status::Stopped(Stop::Fault(message)) = self.status() else { panic!("{:?}", self.status()) };
        message
    }

    fn attach(&mut self) {
        self.rounds = self.dispatcher.attach(self.rank(0));
        self.dispatcher.attach(self.rank(1));
    }

    fn load(&mut self) {
        self.attach();
        self.both(&LOADED);
    }

    fn report(&mut self, rank: usize, report: Report) {
        self.dispatcher.report(self.rank(rank), report, self.now);
    }

    fn both(&mut self, report: &Report) {
        (0..2).for_each(|rank| self.report(rank, report.clone()));
    }

    fn kill(&mut self) {
        self.dispatcher.rank_failed(self.rank(1), "rank 1 died", self.now);
    }

    /// Sleeps until the alarm, and returns for how long.
    fn sleep(&mut self) -> Seconds {
        let before = mem::replace(&mut self.now, *self.dispatcher.alarm().borrow());
        self.dispatcher.advance(self.now);
        self.now - before
    }

    fn submit(&mut self, job: Job) -> Result<(JobId, UnboundedReceiver<Event>), Error> {
        Ok(self.dispatcher.submit(vec![job], &[], Hints::default(), self.now)?.remove(0))
    }

    fn rounds(&mut self) -> Vec<Round> {
        drain(self.rounds.as_mut().unwrap())
    }
}

fn drain<T>(receiver: &mut UnboundedReceiver<T>) -> Vec<T> {
    iter::from_fn(|| receiver.try_recv().ok()).collect()
}

fn error(events: &mut UnboundedReceiver<Event>) -> Error {
    let [Event::Done(Err(error))] = &drain(events)[..] else { panic!("not just an error") };
    error.clone()
}

#[test]
fn only_a_vacant_rank_of_the_present_epoch_attaches() {
    let mut rig = Rig::new(None);
    let id = rig.rank(1);
    for wrong in [RankId { replica: 1, ..id }, RankId { rank: 2, ..id }, RankId { epoch: 1, ..id }] {
        assert!(rig.dispatcher.attach(wrong).is_none());
        rig.dispatcher.rank_failed(wrong, "ignored", 0.0);
    }
    assert!(rig.dispatcher.attach(id).is_some());
    assert!(rig.dispatcher.attach(id).is_none());
}

#[test]
fn jobs_wait_until_every_rank_has_loaded_and_warmed_up() {
    let mut rig = Rig::new(Some(job(16, 1)));
    rig.attach();
    let (id, _events) = rig.submit(job(64, 1)).unwrap();
    rig.both(&Report::Loading { done: 1, total: 4 });
    rig.report(0, LOADED);
    assert_eq!((rig.rounds(), rig.status()), (vec![], Status::Loading { done: 2, total: 8 }));

    rig.report(1, LOADED);
    rig.report(0, Report::RoundDone);
    assert!(matches!(&rig.rounds()[..], [round] if round.step == [WARM_UP]));
    assert_eq!(rig.status(), Status::WarmingUp);

    rig.report(1, Report::RoundDone);
    assert_eq!(rig.status(), Status::Ready);
    assert!(matches!(&rig.rounds()[..], [round] if round.step == [id]));
}

#[test]
fn a_failed_first_warm_up_is_fatal() {
    let mut rig = Rig::new(Some(job(16, 1)));
    rig.load();
    rig.report(1, Report::Failed { jobs: vec![WARM_UP], message: "NaN".into() });
    assert_eq!((rig.fault().as_str(), rig.epoch()), ("the warm-up image failed: NaN", None));
}

#[test]
fn a_slow_start_names_the_ranks_that_are_awaited() {
    let mut rig = Rig::new(None);
    rig.dispatcher.attach(rig.rank(0));
    rig.sleep();
    assert!(rig.fault().starts_with("rank 1 did not connect within 20 s of the last progress;"));

    let mut rig = Rig::new(None);
    rig.attach();
    rig.sleep();
    assert!(rig.fault().starts_with("ranks 0, 1 did not load the model within 20 s of the last progress;"));
}

#[test]
fn a_start_may_take_any_time_while_it_makes_progress() {
    let mut rig = Rig::new(Some(job(16, 1)));
    rig.attach();
    let reports = (1..=4).map(|done| Report::Loading { done, total: 4 }).chain([LOADED, Report::RoundDone]);
    for report in reports {
        for rank in 0..2 {
            rig.now += 9.0;
            rig.dispatcher.advance(rig.now);
            rig.report(rank, report.clone());
        }
    }
    assert_eq!(rig.status(), Status::Ready);

    let mut rig = Rig::new(None);
    rig.attach();
    for now in [15.0, 30.0] {
        rig.now = now;
        rig.both(&Report::Loading { done: 1, total: 4 });
    }
    assert_eq!(rig.sleep(), 5.0, "a report of no further bytes is not progress");
    assert!(rig.fault().contains("did not load the model"));
}

#[test]
fn rounds_stay_one_ahead_of_the_slowest_rank() {
    let mut rig = Rig::ready();
    let _client = rig.submit(job(64, 9));
    assert_eq!(rig.rounds().len(), 2);
    rig.report(0, Report::RoundDone);
    assert_eq!(rig.rounds().len(), 0);
    rig.report(1, Report::RoundDone);
    assert_eq!(rig.rounds().len(), 1);
}

#[test]
fn times_and_counts_are_rank_zeros() {
    let mut rig = Rig::ready();
    let (id, mut events) = rig.submit(job(16, 2)).unwrap();
    let (took, image) = (Duration::from_secs(1), Image { size: Size { width: 1, height: 1 }, rgb: vec![0; 3].into() });
    rig.now = 7.0;
    rig.report(1, Report::Memory { peak_bytes: 9 });
    rig.report(0, Report::Memory { peak_bytes: 5 });
    rig.both(&Report::Encoded { jobs: vec![id], truncated: vec![id], took });
    for shortened in [vec![], vec![id]] {
        rig.both(&Report::Stepped { jobs: vec![id], shortened, took });
    }
    rig.both(&Report::Previewed { job: id, image: image.clone(), took });
    rig.both(&Report::Decoded { job: id, image, took });

    let [_, _, Event::Done(Ok(finished))] = &drain(&mut events)[..] else { panic!() };
    assert!(finished.prompt_truncated);
    assert_eq!(finished.computed_steps, 1);
    assert_eq!(finished.timings, Timings { queue: 2 * took, encode: took, denoise: 2 * took, decode: 2 * took });
    let stats = rig.dispatcher.stats();
    assert_eq!((stats.passes, stats.steps, stats.pass_seconds.sum, stats.peak_memory_bytes), (2, 2, 2.0, 9));
    assert_eq!(stats.batch_size.buckets[..2], [(1.0, 2), (2.0, 2)]);
}

#[test]
fn a_full_queue_refuses_until_a_job_leaves_it() {
    let mut rig = Rig::new(None);
    let queued = [(); 2].map(|()| rig.submit(job(64, 1)).unwrap());
    let full = Error::QueueFull { waiting: 2, retry_after: Duration::from_secs(1) };
    assert_eq!(rig.submit(job(64, 1)).unwrap_err(), full);
    rig.dispatcher.cancel(queued[0].0, 0.0);
    assert!(rig.submit(job(64, 1)).is_ok());
}

#[test]
fn an_image_too_large_for_any_rank_is_refused_as_soon_as_that_is_known() {
    let mut rig = Rig::new(None);
    let (_, mut early) = rig.submit(job(1024, 1)).unwrap();
    rig.attach();
    rig.report(0, Report::Loaded { memory_bytes: 512 * 512 });
    rig.report(1, LOADED);
    let too_large = Error::TooLarge { size: job(1024, 1).size, max_pixels: 512 * 512 };
    assert_eq!(error(&mut early), too_large);
    assert_eq!(rig.submit(job(1024, 1)).unwrap_err(), too_large);
    assert!(rig.submit(job(512, 1)).is_ok());
}

#[test]
fn an_edit_too_large_for_any_rank_is_told_how_many_references_fit() {
    let mut rig = Rig::ready();
    let edit = |side, references| {
        let reference = Reference { for_vae: InputImage::blank(job(512, 1).size), for_vision: None };
        Job { references: vec![reference; references], ..job(side, 1) }
    };
    assert_eq!(rig.submit(edit(512, 5)).unwrap_err(), Error::TooManyReferences { references: 5, most: 3 });
    assert!(matches!(rig.submit(edit(1024, 2)), Err(Error::TooLarge { .. })), "not even one reference fits");
    assert!(rig.submit(edit(512, 3)).is_ok());
}

#[test]
fn adapters_activations_count_at_admission_and_in_a_shared_pass() {
    // Each adapter takes as much in a pass as the model does, and the ranks have room for four plain images.
    let mut config = Config { ranks: 2, ..Config::default() };
    (config.budget.adapter_bytes, config.budget.footprint.adapter_byte.per_image_token) = (4, 1.0);
    let mut rig = Rig { dispatcher: Dispatcher::new(config), now: 0.0, rounds: None };
    rig.load();
    let adapter = |id| {
        let (id, source, digest) = (AdapterId(id), AdapterSource::Fixed(0), Default::default());
        let adapter = Adapter { id, name: "lokr".into(), source, bytes: 1, token_bytes: 256, digest };
        ScaledAdapter { adapter: adapter.into(), scale: 1.0 }
    };
    let adapters = [0, 1, 2, 3].map(adapter);
    let refusal = rig.dispatcher.submit(vec![job(512, 1)], &adapters, Hints::default(), 0.0).unwrap_err();
    assert!(matches!(&refusal, Error::Adapter(text) if text.contains("at most 209664 pixels")), "{refusal}");

    rig.dispatcher.submit(vec![job(512, 1); 4], &adapters[..1], Hints::default(), 0.0).unwrap();
    let mut rounds = rig.rounds.take().unwrap();
    let load = iter::from_fn(|| rounds.try_recv().ok()).flat_map(|round| round.load).next().unwrap();
    rig.both(&Report::AdapterRead { load: load.number, digest: Ok("same".into()) });
    assert_eq!(iter::from_fn(|| rounds.try_recv().ok()).map(|round| round.step.len()).max(), Some(2));
}

#[test]
fn a_refused_deadline_leaves_nothing_queued() {
    let mut rig = Rig::ready();
    let mut within = |deadline| {
        rig.dispatcher
            .submit(vec![job(64, 1); 2], &[], Hints { deadline: Some(deadline), ..Hints::default() }, 0.0)
            .map(drop)
    };
    assert!(matches!(within(Duration::ZERO), Err(Error::Deadline { .. })));
    assert_eq!(within(Duration::MAX), Ok(()));
    assert_eq!(rig.dispatcher.stats().running, 2);
}

#[test]
fn a_pass_that_a_step_cache_shortened_does_not_make_deadlines_bolder() {
    let mut rig = Rig::ready();
    let (id, _events) = rig.submit(job(64, 20)).unwrap();
    for (shortened, millis, passes) in [(vec![], 1000, 2), (vec![id], 1, 9)] {
        let report = Report::Stepped { jobs: vec![id], shortened, took: Duration::from_millis(millis) };
        (0..passes).for_each(|_| rig.both(&report));
    }
    let hints = Hints { deadline: Some(Duration::from_secs(4)), ..Hints::default() };
    assert!(matches!(rig.dispatcher.submit(vec![job(64, 5)], &[], hints, 0.0), Err(Error::Deadline { .. })));
}

#[test]
fn a_deadline_counts_on_the_steps_that_the_same_cache_last_skipped() {
    let (mut rig, job) = (Rig::ready(), cached(job(64, 10), CacheBackend::TeaCache));
    let (id, _events) = rig.submit(job.clone()).unwrap();
    for step in 0..10 {
        let (shortened, millis) = if step < 5 { (vec![], 1000) } else { (vec![id], 1) };
        rig.both(&Report::Stepped { jobs: vec![id], shortened, took: Duration::from_millis(millis) });
        rig.both(&Report::RoundDone);
    }
    let image = Image { size: Size { width: 1, height: 1 }, rgb: vec![0; 3].into() };
    rig.both(&Report::Decoded { job: id, image, took: Duration::ZERO });
    let accepts = |seconds| {
        let hints = Hints { deadline: Some(Duration::from_secs(seconds)), ..Hints::default() };
        rig.dispatcher.submit(vec![job.clone()], &[], hints, 0.0).is_ok()
    };
    assert_eq!([4, 6].map(accepts), [false, true]);
}

#[test]
fn restarts_back_off_and_then_end() {
    let mut rig = Rig::ready();
    for (epoch, wait) in (1..).zip([0.25, 0.5, 1.0, 2.0, 4.0]) {
        rig.kill();
        assert_eq!((rig.status(), rig.epoch()), (Status::Restarting, None));
        assert!(rig.rounds.as_ref().unwrap().is_closed());
        assert_eq!((rig.sleep(), rig.epoch()), (wait, Some(epoch)));
        rig.load();
        assert_eq!(rig.status(), Status::Ready);
    }
    rig.kill();
    assert_eq!(rig.fault(), "giving up after 6 failures in a row: rank 1 died");
}

#[test]
fn failures_far_apart_are_not_in_a_row() {
    let mut rig = Rig::ready();
    for _ in 0..10 {
        rig.now += 100.0;
        rig.kill();
        assert_eq!(rig.sleep(), 0.25);
        rig.load();
    }
    assert_eq!(rig.dispatcher.stats().restarts, 10);
}

#[test]
fn a_rank_that_freezes_while_idle_is_found() {
    let mut rig = Rig::ready();
    assert_eq!((rig.sleep(), rig.rounds()), (10.0, vec![Round::default()]));
    rig.report(0, Report::RoundDone);
    assert_eq!((rig.sleep(), rig.status()), (10.0, Status::Restarting));
}

#[test]
fn a_suspect_is_sent_one_round_at_a_time_and_only_to_a_replica_that_has_just_answered() {
    let mut rig = Rig::ready();
    let (id, _events) = rig.submit(job(64, 9)).unwrap();
    rig.kill();
    rig.sleep();
    rig.load();
    assert!(matches!(&rig.rounds()[..], [round] if round.step == [id]));

    // A second failure holds it back behind this job. When that is cancelled, the replica has been idle for a while.
    let (other, _other_events) = rig.submit(job(64, 1)).unwrap();
    rig.kill();
    rig.sleep();
    rig.load();
    assert!(matches!(&rig.rounds()[..], [round] if round.step == [other]));
    rig.both(&Report::RoundDone);
    rig.now += 1.0;
    rig.dispatcher.cancel(other, rig.now);
    assert_eq!(rig.rounds(), [Round::default()]);
    rig.both(&Report::RoundDone);
    assert!(matches!(&rig.rounds()[..], [round] if round.step == [id]));
}

#[test]
fn a_replica_is_busy_until_the_rounds_of_a_cancelled_job_are_over() {
    let mut rig = Rig::ready();
    let (id, _events) = rig.submit(job(64, 9)).unwrap();
    rig.dispatcher.cancel(id, 0.0);
    for busy_replicas in [1, 1, 0] {
        let stats = rig.dispatcher.stats();
        assert_eq!((stats.running, stats.busy_replicas), (0, busy_replicas));
        rig.both(&Report::RoundDone);
    }
}

#[test]
fn jobs_wait_for_a_restart_only_so_long() {
    let mut rig = Rig::ready();
    let (_, mut running) = rig.submit(job(64, 9)).unwrap();
    rig.kill();
    rig.sleep();
    let (_, mut later) = rig.submit(job(64, 9)).unwrap();
    rig.sleep();
    assert_eq!(rig.now, 20.0);
    assert!(matches!(error(&mut running), Error::Unavailable(message) if message.contains("rank 1 died")));
    assert!(later.try_recv().is_err());
}

#[test]
fn stopping_answers_running_waiting_and_later_jobs() {
    let mut rig = Rig::ready();
    let queued = [(); 2].map(|()| rig.submit(job(1024, 9)).unwrap());
    rig.dispatcher.stop(Stop::Shutdown);
    rig.dispatcher.stop(Stop::Fault("too late".into()));
    for (_, mut events) in queued {
        assert_eq!(error(&mut events), Stop::Shutdown.into());
    }
    assert_eq!(rig.submit(job(64, 1)).unwrap_err(), Stop::Shutdown.into());
    assert!(rig.rounds.unwrap().is_closed());
}
