//! What clients wait, at an H100's speed. Run with `--nocapture` to see the figures.

use std::time::Duration;

use rand::Rng;

use super::device::time_alone;
use super::*;
use crate::{Budget, Policy};

fn latencies(world: &World, side: u32) -> Vec<Seconds> {
    assert!(world.requests.iter().all(Request::succeeded));
    let of_size = world.requests.iter().filter(|request| request.job.size.width == side);
    let mut latencies: Vec<_> = of_size.map(|request| request.latency).collect();
    latencies.sort_by(f64::total_cmp);
    latencies
}

/// The last and the mean latency of eight 512x512 requests that arrive a millisecond apart.
fn eight_at_once(config: Config) -> (Seconds, Seconds) {
    let mut world = World::new(config, 0);
    for index in 0..8 {
        world.request(f64::from(index) * 0.001, job(512, 9), Hints::default());
    }
    world.run();
    let latencies = latencies(&world, 512);
    (latencies[7], latencies.iter().sum::<f64>() / 8.0)
}

/// The small requests' 95th percentile and the throughput, with a fifth of requests large, at 80% load.
fn mixed_load(policy: Policy, seed: u64) -> (Seconds, f64) {
    let (small, large) = (job(512, 9), job(2048, 9));
    let mean_gap = (0.8 * time_alone(&small) + 0.2 * time_alone(&large)) / 0.8;
    let mut world = World::new(Config { policy, ..Config::default() }, seed);
    let (began, mut arrives) = (world.now, 0.0);
    for _ in 0..400 {
        arrives -= mean_gap * (1.0 - world.rng.random::<f64>()).ln();
        let job = if world.rng.random_bool(0.8) { &small } else { &large };
        world.request(arrives, job.clone(), Hints::default());
    }
    world.run();
    let small = latencies(&world, 512);
    (small[small.len() * 95 / 100], 400.0 / (world.now - began))
}

#[test]
fn eight_small_requests_beat_a_static_batch_and_most_end_far_sooner() {
    for pack in [1, 2, 3, 4, 8] {
        let budget = Budget { tokens: pack * 1024, ..Config::default().budget };
        println!("packs of {pack}: (last, mean) = {:.3?}", eight_at_once(Config { budget, ..Config::default() }));
    }
    let (last, mean) = eight_at_once(Config::default());
    assert!(last <= 1.7 && mean <= 0.7 * 1.7, "{last} {mean}");
}

#[test]
fn small_requests_among_large_ones_wait_a_fifth_as_long_as_in_order_of_arrival() {
    for seed in 0..5 {
        let (srpt, fifo) = (mixed_load(Policy::Srpt, seed), mixed_load(Policy::Fifo, seed));
        println!("seed {seed}: (small p95, images a second) = {srpt:.3?}, and with fifo {fifo:.3?}");
        assert!(5.0 * srpt.0 <= fifo.0 && srpt.1 >= 0.97 * fifo.1, "seed {seed}");
    }
}

#[test]
fn a_small_request_waits_for_one_large_pass_and_the_device_for_nothing() {
    let small = job(512, 9);
    for hundredths in 100..160 {
        let mut world = World::new(Config::default(), 0);
        world.request(0.0, job(2048, 9), Hints::default());
        let index = world.request(f64::from(hundredths) / 100.0, small.clone(), Hints::default());
        let idle_before = world.idle;
        world.run();
        assert!(world.requests[index].latency < 1.12 * 0.520 + time_alone(&small));
        assert!(world.idle - idle_before < 4.0 * LATENCY);
    }
}

#[test]
fn a_large_request_is_not_starved_by_more_small_ones_than_the_device_can_take() {
    let (large, mut world) = (job(2048, 9), World::new(Config { max_queue: 10, ..Config::default() }, 0));
    let index = world.request(1.0, large.clone(), Hints::default());
    for tenths in 0..3000 {
        world.request(f64::from(tenths) / 10.0, job(512, 9), Hints::default());
    }
    world.run();
    assert!(world.requests[index].succeeded());
    assert!(world.requests[index].latency < 22.0 * time_alone(&large));
}

#[test]
fn a_deadline_is_refused_or_kept_whatever_comes_after() {
    let mut world = World::new(Config::default(), 0);
    let within = |milliseconds| Hints { deadline: Some(Duration::from_millis(milliseconds)), ..Hints::default() };
    let refused = world.request(0.0, job(1024, 9), within(700));
    let kept = world.request(0.0, job(1024, 9), within(3000));
    for tenths in 0..100 {
        world.request(f64::from(tenths) / 10.0, job(512, 9), Hints::default());
    }
    world.run();
    assert!(matches!(world.requests[refused].outcome, Some(Err(Error::Deadline { .. }))));
    assert!(world.requests[kept].succeeded() && world.requests[kept].latency < 3.0);
}

#[test]
fn replicas_share_a_burst_evenly() {
    let (last, _) = eight_at_once(Config { replicas: 4, ..Config::default() });
    assert!(last < 2.0 * time_alone(&job(512, 9)), "{last}");
}

#[test]
fn a_frozen_replica_holds_up_only_the_jobs_that_it_was_sent() {
    let mut world = World::new(Config { replicas: 2, ..Config::default() }, 0);
    world.after(0.0, Action::Freeze(0));
    for second in 0..20 {
        world.request(f64::from(second), job(512, 1), Hints::default());
    }
    world.run();
    assert_eq!(latencies(&world, 512).iter().filter(|&&latency| latency > 0.1).count(), 1);
}
