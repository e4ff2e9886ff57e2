//! Which layout is best on given hardware.
//!
//! Times are predicted from the busiest rank's arithmetic and traffic. They serve to rank layouts, and are not measurements.

mod allowed;
mod block;
mod hardware;
mod time;
mod traffic;

use omni_core::{DiffusionParallelConfig as Config, Fit, ModelInfo, Streamed};

pub use self::allowed::check;
use self::allowed::{layouts, problem};
use self::block::best_chunk_tokens;
pub use self::hardware::{Hardware, Link, three_digits};
pub use self::time::PlannedJob;
use self::time::seconds;
use self::traffic::Traffic;

/// Ranks that speed an image up by less than this share of their number serve better as further replicas.
const LEAST_EFFICIENCY: f64 = 0.6;
/// An adaptive layout's ranks turn into replicas under load, so they cost no images. Inside a host they need only make an
/// image this many times as quick as fewer GPUs do, which is more than a prediction's error.
const LEAST_ADAPTIVE_GAIN: f64 = 1.2;

/// A prediction for one layout.
#[derive(Clone, Debug)]
pub struct Estimate {
    /// The layout.
    pub config: Config,
    /// The same as it is to run on the hardware: with the best [chunks](Config::chunk_tokens) unless it states any, and with
    /// [`has_slow_links`](Config::has_slow_links) filled in.
    pub tuned: Config,
    /// The busiest rank's memory.
    pub fit: Fit,
    /// The time for one [`PlannedJob`].
    pub seconds: f64,
    /// What all the GPUs draw while the queue is long.
    pub images_per_second: f64,
    /// The quickest layout that fits and gives an image fewer GPUs, with its seconds.
    fewer: Option<(Config, f64)>,
    /// The reason for its place in the ranking, for the user.
    why: String,
}

impl Estimate {
    /// The quickest layout that gives an image fewer GPUs, with its seconds, if it is quicker than this one.
    pub fn beaten_by(&self) -> Option<(Config, f64)> {
        self.fewer.filter(|&(_, seconds)| seconds < self.seconds)
    }
}

/// Every layout that uses all `gpus`, best first: the quickest that fits and makes fair use of its ranks. One that
/// streams weights comes after those that do not, since it depends on the host too. One that is slower than fewer GPUs
/// comes after all others that fit. Of the layouts with the same ranks to a replica, only the quickest that can be
/// adaptive is listed as that too.
///
/// `with_flags` adds to a layout what the user's flags say beside the degrees, and `fit` tells how the model fits on one.
pub fn plan<E>(
    model: &ModelInfo,
    gpus: usize,
    hardware: &Hardware,
    job: PlannedJob,
    with_flags: impl Fn(Config) -> Config,
    fit: impl Fn(Config) -> Result<Fit, E>,
) -> Result<Vec<Estimate>, E> {
    let estimate = |config: Config, fewer: Option<(Config, f64)>| {
        let fit = fit(config)?;
        let linked = Config { has_slow_links: Traffic::new(&config, hardware).has_slow_links(), ..config };
        // Each chunk would need the streamed weights to be copied again.
        let best = || if fit.streamed.per_pass > 0 { 0 } else { best_chunk_tokens(&model.shape, &linked, hardware) };
        let tuned = Config { chunk_tokens: Some(config.chunk_tokens.unwrap_or_else(best)), ..linked };
        let time = |config| seconds(model, &config, hardware, job, fit.streamed);
        let (copies, each) = if fit.fits_solo { (gpus, config.solo()) } else { (config.data_parallel_size, tuned) };
        let (seconds, images_per_second) = (time(tuned), copies as f64 / time(each));
        Ok(Estimate { config, tuned, fit, seconds, images_per_second, fewer, why: String::new() })
    };
    let mut estimates: Vec<Estimate> = Vec::new();
    for ranks in (1..=gpus).filter(|&ranks| gpus.is_multiple_of(ranks)) {
        let (first, fewer) = (estimates.len(), quickest(estimates.iter()).map(|fewer| (fewer.config, fewer.seconds)));
        for config in layouts(&model.shape, ranks) {
            let config = with_flags(Config { data_parallel_size: gpus / ranks, ..config });
            let vae_patch_parallel_size = config.vae_patch_parallel_size.min(ranks);
            estimates.push(estimate(Config { vae_patch_parallel_size, ..config }, fewer)?);
        }
        let whole_weights = estimates[first..].iter().filter(|other| other.config.tensor_parallel_size == 1);
        if let Some(&Estimate { config, .. }) =
            quickest(whole_weights).filter(|best| ranks > 1 && !best.config.adaptive)
        {
            estimates.push(estimate(Config { adaptive: true, ..config }, fewer)?);
        }
    }

    let Fit { fits, streamed, .. } = estimates[0].fit;
    let one_gpu = OneGpu {
        seconds: seconds(model, &Config::SINGLE, hardware, job, Streamed::default()),
        name: if fits && streamed.total() == 0 { "one GPU" } else { "one GPU with room for the model" },
    };
    // A layout with fewer ranks than the flags give the VAE is only there to be compared with.
    estimates.retain(|estimate| problem(&model.shape, &with_flags(estimate.config)).is_none());
    let mut ranked = Vec::new();
    for estimate in estimates {
        let (place, why) = judge(&estimate, one_gpu, gpus / hardware.hosts);
        ranked.push(((place, !estimate.config.adaptive), Estimate { why, ..estimate }));
    }
    ranked.sort_by(|(a, _), (b, _)| a.partial_cmp(b).expect("predictions are numbers"));
    Ok(ranked.into_iter().map(|(_, estimate)| estimate).collect())
}

/// Why the first of these `ranked` layouts is the best of them, for the user.
pub fn why_best(ranked: &[Estimate], hardware: &Hardware) -> String {
    let (best, network) = (&ranked[0], hardware.network);
    let crosses = |estimate: &&Estimate| Traffic::new(&estimate.config, hardware).is_heavy_between_hosts();
    let mut why = best.why.clone();
    if crosses(&best) {
        why += &format!(", with heavy traffic between hosts that are linked at {network}");
    } else if let Some(crossing) = quickest(ranked.iter().filter(crosses)) {
        why += &format!(
            ". Heavy traffic stays inside each host, as the hosts are linked at {network}: the quickest layout that sends \
             it between them, `{}`, is predicted to take {} s an image, against {} s",
            crossing.config,
            three_digits(crossing.seconds),
            three_digits(best.seconds)
        );
        if crossing.seconds < best.seconds {
            why += &format!(", and is {}", crossing.why);
        }
    }
    why
}

fn quickest<'a>(estimates: impl Iterator<Item = &'a Estimate>) -> Option<&'a Estimate> {
    estimates.filter(|estimate| estimate.fit.fits).min_by(|a, b| a.seconds.total_cmp(&b.seconds))
}

/// What a layout's speed-up is over.
#[derive(Clone, Copy)]
struct OneGpu {
    /// The time of an image, with all the weights resident.
    seconds: f64,
    name: &'static str,
}

/// A layout's place in the ranking, and the reason for it. The place is its faults, the gravest first, and then what it
/// costs among those with the same faults. A host has `gpus_each`.
fn judge(estimate: &Estimate, OneGpu { seconds: alone, name }: OneGpu, gpus_each: usize) -> (([bool; 4], f64), String) {
    let Estimate { config, fit, seconds, fewer, .. } = *estimate;
    if !fit.fits {
        return (([true; 4], fit.bytes as f64), "does not fit in a GPU's memory".into());
    }
    let (ranks, speed_up) = (config.replica_ranks(), alone / seconds);
    let gains = fewer.is_none_or(|(_, theirs)| theirs / seconds >= LEAST_ADAPTIVE_GAIN);
    let costs_nothing = fit.fits_solo && gains && gpus_each.is_multiple_of(ranks);
    let wasteful = !costs_nothing && speed_up / (ranks as f64) < LEAST_EFFICIENCY;
    let why = match (ranks, wasteful) {
        (1, _) => "no traffic, so every GPU draws at its full rate, but no image is quicker".into(),
        (_, false) if fit.fits_solo => format!(
            "{speed_up:.1}x as quick as {name} while the queue is short, on {ranks}, and the most images a second while \
             it is long"
        ),
        (_, false) => format!("{speed_up:.1}x as quick as {name}, on {ranks}"),
        (_, true) => format!("only {speed_up:.1}x as quick as {name}, on {ranks}"),
    };
    // A wasteful layout is chosen only when nothing else fits, and then the one that wastes least.
    let cost = if wasteful { seconds * ranks as f64 } else { seconds };
    (([false, estimate.beaten_by().is_some(), fit.streamed.total() > 0, wasteful], cost), why)
}

#[cfg(test)]
mod tests;
