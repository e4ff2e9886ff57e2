//! The adaptive layout on four GPUs, beside the two that it chooses between. Run with `--nocapture` to see the figures.

use std::time::Duration;

use omni_core::{Footprint, SequenceBytes};
use rand::Rng;

use super::device::time_alone;
use super::*;
use crate::{Budget, SoloBudget};

const GPUS: usize = 4;
/// About what is projected for denoising on `--usp 4`. A simulated pass also has a fixed time, so one 1024x1024 image is only 3.25 times
/// as quick as on one GPU.
const PASS_SPEED_UP: f64 = 3.6;

/// `config`, with ranks that may run solo. They then need four times the memory, so that 2048x2048 is always spread.
pub fn adaptive(config: Config) -> Config {
    let Budget { footprint, .. } = config.budget;
    let pass = SequenceBytes { per_image_token: 4.0 * footprint.pass.per_image_token, ..footprint.pass };
    let solo = Some(SoloBudget::new(Footprint { pass, ..footprint }));
    Config { budget: Budget { solo, ..config.budget }, ..config }
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    Ulysses,
    Replicas,
    Adaptive,
}

use Layout::{Adaptive, Replicas, Ulysses};

impl Layout {
    /// A world in which memory limits nothing.
    fn world(self, seed: u64) -> World {
        let (model, footprint) = (Config::default().budget.model, Footprint::default());
        let (replicas, ranks) = if matches!(self, Replicas) { (GPUS, 1) } else { (1, GPUS) };
        let budget = Budget::new(model, footprint, ranks);
        let config = Config { replicas, ranks, budget, max_queue: usize::MAX, ..Config::default() };
        let config = if matches!(self, Adaptive) { adaptive(config) } else { config };
        World::with_speed_up(config, seed, if ranks == 1 { 1.0 } else { PASS_SPEED_UP })
    }
}

/// What clients saw of one run.
#[derive(Debug)]
struct Figures {
    median: Seconds,
    mean: Seconds,
    images_a_second: f64,
}

/// Sends 300 requests for images of these sides at random times. At a `load` of 1, they are as much as `-dp 4` can draw.
fn serve(layout: Layout, sides: &[u32], load: f64, seed: u64) -> Figures {
    const REQUESTS: usize = 300;
    let (mut world, mut arrives, mut rng) = (layout.world(seed), 0.0, StdRng::seed_from_u64(seed));
    let work = sides.iter().map(|&side| time_alone(&job(side, 9))).sum::<f64>() / sides.len() as f64;
    for _ in 0..REQUESTS {
        arrives -= work / (load * GPUS as f64) * (1.0 - rng.random::<f64>()).ln();
        world.request(arrives, job(sides[rng.random_range(0..sides.len())], 9), Hints::default());
    }
    let began = world.now;
    world.run();
    assert!(world.requests.iter().all(Request::succeeded));
    let mut latencies: Vec<_> = world.requests.iter().map(|request| request.latency).collect();
    latencies.sort_by(f64::total_cmp);
    let (mean, images_a_second) =
        (latencies.iter().sum::<f64>() / REQUESTS as f64, REQUESTS as f64 / (world.now - began));
    Figures { median: latencies[REQUESTS / 2], mean, images_a_second }
}

const MIXES: [&[u32]; 3] = [&[1024], &[512], &[512, 512, 1024, 1024, 2048]];

/// The figures of `--usp 4`, `-dp 4` and the adaptive layout for each mix of sizes.
fn compare(load: f64) -> impl Iterator<Item = [Figures; 3]> {
    (0..).zip(MIXES).map(move |(seed, sides)| {
        let figures = [Ulysses, Replicas, Adaptive].map(|layout| serve(layout, sides, load, seed));
        println!("{sides:?} at load {load}, for --usp 4, -dp 4 and --adaptive: {figures:.3?}");
        figures
    })
}

#[test]
fn at_a_tenth_of_full_load_it_is_as_quick_as_ulysses() {
    for [ulysses, replicas, adaptive] in compare(0.1) {
        assert!(adaptive.median <= 1.05 * ulysses.median && 2.0 * ulysses.median < replicas.median);
    }
}

#[test]
fn when_saturated_it_draws_as_many_images_as_replicas() {
    for [ulysses, replicas, adaptive] in compare(2.0) {
        assert!(adaptive.images_a_second >= 0.97 * replicas.images_a_second);
        assert!(adaptive.images_a_second > 1.03 * ulysses.images_a_second);
    }
}

#[test]
fn in_between_it_is_near_the_better_of_the_two() {
    for [ulysses, replicas, adaptive] in [0.7, 0.9].into_iter().flat_map(compare) {
        assert!(adaptive.mean <= 1.25 * ulysses.mean.min(replicas.mean));
    }
}

/// The solo steps of so many jobs of nine steps that arrive together.
fn solo_steps(world: &mut World, jobs: usize, side: u32) -> u64 {
    let before = world.dispatcher.stats().solo_steps;
    let tickets = world.dispatcher.submit(vec![job(side, 9); jobs], &[], Hints::default(), world.now).unwrap();
    // The world does not know these tickets, so a later request keeps it running.
    world.request(30.0, job(64, 1), Hints::default());
    world.run();
    assert_eq!((tickets.len(), world.dispatcher.stats().running), (jobs, 0));
    world.dispatcher.stats().solo_steps - before
}

#[test]
fn a_burst_runs_solo_while_it_fills_the_ranks_and_its_tail_is_spread() {
    let mut world = Adaptive.world(0);
    let solo_jobs = [1, 3, 4, 5, 8, 1].map(|jobs| solo_steps(&mut world, jobs, 1024) / 9);
    assert_eq!(solo_jobs, [0, 0, 4, 4, 8, 0]);
    // Each of the three long bursts goes solo and back. The fifth job of five also overtakes the others' last steps.
    assert_eq!(world.dispatcher.stats().layout_changes, 3 * 2 + 2);
}

#[test]
fn a_job_that_is_too_large_for_one_rank_is_spread_however_long_the_queue() {
    let mut world = World::with_speed_up(adaptive(Config { ranks: GPUS, ..Config::default() }), 0, PASS_SPEED_UP);
    assert_eq!([2048, 1024].map(|side| solo_steps(&mut world, 8, side)), [0, 8 * 9]);
}

#[test]
fn an_urgent_job_overtakes_both_kinds() {
    for (others, delay) in [(1, 0.5), (12, 2.5)] {
        let mut world = Adaptive.world(0);
        (0..others).for_each(|_| _ = world.request(0.0, job(2048, 9), Hints::default()));
        let urgent = world.request(delay, job(512, 9), Hints { priority: -1, ..Hints::default() });
        world.run();
        assert!(world.requests[urgent].latency < 1.12 * 0.520 + time_alone(&job(512, 9)));
    }
}

#[test]
fn a_deadline_that_needs_all_the_ranks_is_kept_when_the_queue_grows() {
    let mut world = Adaptive.world(0);
    world.request(0.0, job(1024, 9), Hints::default());
    let kept =
        world.request(0.01, job(1024, 9), Hints { deadline: Some(Duration::from_millis(700)), ..Hints::default() });
    (0..20).for_each(|_| _ = world.request(0.011, job(1024, 9), Hints::default()));
    world.run();
    assert!(world.requests[kept].succeeded() && world.requests[kept].latency < 0.7);
}
