//! Every job gets one outcome, and the right one, whatever happens.

use std::time::Duration;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::device::{CRASHES, FAILS};
use super::*;
use crate::{Budget, Policy};

const SPAN: Seconds = 60.0;

/// A minute of mixed requests, some abandoned and some harmful, on a random layout.
fn busy_world(seed: u64) -> World {
    let rng = &mut StdRng::seed_from_u64(seed);
    let config = Config {
        replicas: rng.random_range(1..=3),
        ranks: rng.random_range(1..=3),
        policy: *[Policy::Srpt, Policy::Fifo].choose(rng).unwrap(),
        budget: Budget { started: rng.random_range(1..=12), ..Config::default().budget },
        max_queue: 40,
        step_timeout: Duration::from_secs(3),
        ..Config::default()
    };
    let mut world = World::new(config, seed);
    for _ in 0..150 {
        let side = *[64, 256, 256, 512, 512, 512, 512, 768, 1024, 2048, 4096].choose(rng).unwrap();
        let mut job = job(side, rng.random_range(1..=12));
        if rng.random_bool(0.2) {
            job = guided(job);
        }
        if job.steps > 1 && rng.random_bool(0.04) {
            job.prompt = (*[CRASHES, FAILS].choose(rng).unwrap()).into();
        }
        let hints = Hints {
            priority: *[-1, 0, 0, 0, 0, 1].choose(rng).unwrap(),
            deadline: rng.random_bool(0.1).then(|| Duration::from_millis(rng.random_range(0..5000))),
            previews: rng.random_range(0..4),
        };
        // Whole seconds make bursts.
        let arrives = rng.random_range(0.0..SPAN).floor() + rng.random_range(0.0..0.1);
        let index = world.request(arrives, job, hints);
        if rng.random_bool(0.2) {
            world.after(arrives + rng.random_range(0.0..1.0), Action::Cancel(index));
        }
    }
    world
}

/// Checks each outcome and that nothing is left over, and returns how many harmless jobs were blamed for a failure.
fn audit(world: &World, seed: u64) -> usize {
    let mut blamed = 0;
    for request in world.requests.iter().filter(|request| !request.cancelled) {
        match (request.job.prompt.as_str(), request.outcome.as_ref().expect("an outcome")) {
            (_, Err(Error::TooLarge { .. })) => assert_eq!(request.job.size.width, 4096),
            (_, Err(Error::QueueFull { .. } | Error::Deadline { .. })) => assert_eq!(request.latency, 0.0),
            // A replica that freezes while it loads.
            (_, Err(Error::Unavailable(_))) => {
                assert!(request.latency > world.config.init_timeout.as_secs_f64() - 1e-6)
            }
            (FAILS, Err(Error::Failed(message))) if message == "out of memory" => {}
            (prompt, Err(Error::Failed(message))) if message.contains("twice") => {
                blamed += usize::from(prompt != CRASHES)
            }
            (prompt, Ok(())) if ![CRASHES, FAILS].contains(&prompt) => {}
            other => panic!("seed {seed}: {other:?}"),
        }
    }
    let stats = world.dispatcher.stats();
    assert_eq!((stats.waiting, stats.running), (0, 0), "seed {seed}");
    assert!(world.devices.iter().flatten().all(|device| device.frozen || device.holds_nothing()), "seed {seed}");
    assert!(world.requests.iter().any(Request::succeeded), "seed {seed}");
    blamed
}

#[test]
fn a_harmful_job_fails_and_its_neighbours_do_not() {
    let mut restarts = 0;
    for seed in 0..40 {
        let mut world = busy_world(seed);
        world.run();
        assert_eq!(audit(&world, seed), 0, "seed {seed}");
        restarts += world.dispatcher.stats().restarts;
    }
    assert!(restarts > 40);
}

#[test]
fn every_job_has_one_outcome_through_kills_and_freezes() {
    const FAULTS: usize = 4;
    for seed in 100..160 {
        let mut world = busy_world(seed);
        for _ in 0..FAULTS {
            let (time, replica) = (world.rng.random_range(0.0..SPAN), world.rng.random_range(0..world.config.replicas));
            let fault = if world.rng.random() { Action::Kill(replica) } else { Action::Freeze(replica) };
            world.after(time, fault);
        }
        world.run();
        // A job that is unlucky twice looks like a harmful one.
        assert!(audit(&world, seed) <= FAULTS, "seed {seed}");
    }
}

#[test]
fn one_kill_or_freeze_at_any_moment_loses_no_job() {
    for (tenths, fault) in (0..30).flat_map(|tenths| [(tenths, Action::Kill(0)), (tenths, Action::Freeze(0))]) {
        let mut world = World::new(Config { ranks: 2, ..Config::default() }, 0);
        for side in [512, 512, 512, 512, 1024, 1024, 1024] {
            world.request(0.0, job(side, 9), Hints { previews: 2, ..Hints::default() });
        }
        world.after(f64::from(tenths) / 10.0, fault);
        world.run();
        assert!(world.requests.iter().all(Request::succeeded));
        assert_eq!(world.dispatcher.stats().restarts, 1);
    }
}

#[test]
fn a_run_of_harmful_jobs_does_not_stop_the_server() {
    let mut world = World::new(Config::default(), 0);
    for _ in 0..10 {
        world.request(0.0, Job { prompt: CRASHES.into(), ..job(512, 9) }, Hints::default());
    }
    let harmless = world.request(0.0, job(512, 9), Hints::default());
    world.run();
    assert!(world.requests[harmless].succeeded());
    assert_eq!(audit(&world, 0), 0);
}

#[test]
fn a_pass_that_is_expected_to_be_long_may_outlast_the_step_timeout() {
    let mut world = World::new(Config { step_timeout: Duration::from_millis(200), ..Config::default() }, 0);
    let large = world.request(0.0, job(2048, 3), Hints::default());
    world.run();
    assert!(world.requests[large].succeeded());
    assert_eq!(world.dispatcher.stats().restarts, 0);
}
