//! From the parallel flags to a layout that the model allows.

use anyhow::{Result, anyhow, ensure};
use omni_core::{Device, DiffusionParallelConfig, Job, MemorySettings};
use omni_cuda::{Generation, GpuInfo};
use omni_models::{Model, Needs};
use omni_parallel::{Estimate, Hardware, Link, PlannedJob};

use crate::cli::{MAX_DEGREE, Parallel};

/// What the planner may count on before anything is measured: the least that any of these GPUs has, within any cap.
/// Without GPUs, its own assumptions.
pub fn hardware(gpus: &[GpuInfo], settings: &MemorySettings) -> Hardware {
    let assumed = Hardware::default();
    let free = |gpu: &GpuInfo| gpu.free_bytes.map_or(gpu.memory_bytes, |free| free + Device::Cuda.context_bytes());
    let memory = |gpu: &GpuInfo| free(gpu).min(settings.cap(Some(gpu.memory_bytes)));
    Hardware {
        memory_bytes: gpus.iter().map(memory).min().unwrap_or(capped(assumed.memory_bytes, settings)),
        link: if gpus.iter().all(|gpu| gpu.has_nvlink) { Link::NVLINK } else { Link::PCIE },
        ..assumed
    }
}

/// What a rank may use of an idle GPU that has so many `bytes`.
pub fn capped(bytes: u64, settings: &MemorySettings) -> u64 {
    bytes.min(settings.cap(Some(bytes)))
}

/// Refuses a model that one of `gpus` has no route for, with the routes of the `forced` generation.
pub fn check_routes(gpus: &[GpuInfo], forced: Option<Generation>, needs: &Needs) -> Result<()> {
    Ok(gpus.iter().try_for_each(|gpu| gpu.routes.clone().limited_to(forced).check(&needs.operations))?)
}

/// The layout that the flags state. If they give no degree within a replica, it is the one with the most ranks to a
/// replica that they allow, which needs whatever any of their layouts does.
pub fn widest(flags: &Parallel, model: &Model) -> Result<DiffusionParallelConfig> {
    let layout = match flags.num_gpus {
        Some(gpus) if flags.is_automatic() => {
            let replicas = flags.data_parallel_size.unwrap_or(1);
            ensure!(
                gpus.is_multiple_of(replicas),
                "-dp {replicas} does not divide --num-gpus {gpus}; change one of them"
            );
            // Ulysses takes any number of ranks, so if this layout is refused then so are all.
            let (data_parallel_size, ulysses_degree) = (replicas, gpus / replicas);
            DiffusionParallelConfig { data_parallel_size, ulysses_degree, ..DiffusionParallelConfig::SINGLE }
        }
        _ => stated(flags)?,
    };
    let layout = DiffusionParallelConfig { adaptive: flags.asks_for_adaptive(), ..flags.complete(layout) };
    ensure!(
        !layout.adaptive || layout.replica_ranks() > 1,
        "--adaptive has nothing to choose when a replica is one rank; add --num-gpus or a degree such as --usp 4, lower \
         -dp, or remove it"
    );
    omni_parallel::check(&model.info().shape, &layout).map_err(|problem| anyhow!(problem))?;
    Ok(layout)
}

/// Refuses `ranks` that so many `nodes` cannot share equally.
pub fn check_nodes(ranks: usize, nodes: usize) -> Result<()> {
    let ranks_in_words = if ranks == 1 { "one rank".into() } else { format!("{ranks} ranks") };
    ensure!(
        ranks.is_multiple_of(nodes),
        "{ranks_in_words} cannot be dealt evenly to {nodes} nodes; make the product of the degrees, or --num-gpus, a \
         multiple of --nnodes"
    );
    Ok(())
}

fn stated(flags: &Parallel) -> Result<DiffusionParallelConfig> {
    let mut layout = DiffusionParallelConfig {
        data_parallel_size: flags.data_parallel_size.unwrap_or(1),
        cfg_parallel_size: flags.cfg_parallel_size.unwrap_or(1),
        ring_degree: flags.ring_degree.unwrap_or(1),
        ulysses_degree: flags.ulysses_degree.unwrap_or(1),
        tensor_parallel_size: flags.tensor_parallel_size.unwrap_or(1),
        ..DiffusionParallelConfig::SINGLE
    };
    if let Some(gpus) = flags.num_gpus {
        let (each, asked) = (layout.replica_ranks(), layout.ranks());
        layout.data_parallel_size = flags.data_parallel_size.unwrap_or(gpus / each);
        ensure!(
            layout.ranks() == gpus,
            "the degrees multiply to {asked} ranks, which does not suit --num-gpus {gpus}; pass --num-gpus {asked}, or \
             leave it out"
        );
    }
    let ranks = layout.ranks();
    ensure!(
        ranks as u64 <= MAX_DEGREE,
        "the degrees multiply to {ranks} ranks, and the most is {MAX_DEGREE}; lower them"
    );
    Ok(layout)
}

/// The layouts of `gpus`, best first for `job`. The [`widest`] is among them. An adaptive layout lets the load change a
/// picture's last bits, so if the launch is `batch_invariant` there is none unless the flags ask for it.
pub fn estimates(
    flags: &Parallel,
    model: &Model,
    hardware: &Hardware,
    gpus: usize,
    job: PlannedJob,
    settings: &MemorySettings,
    batch_invariant: bool,
) -> Result<Vec<Estimate>> {
    let with_flags = |layout: DiffusionParallelConfig| {
        let adaptive = flags.asks_for_adaptive() && layout.replica_ranks() > 1 && layout.tensor_parallel_size == 1;
        DiffusionParallelConfig { adaptive, ..flags.complete(layout) }
    };
    let fit =
        |layout| model.needs(layout, Device::Cuda).map(|needs| model.fit(&needs, hardware.memory_bytes, settings));
    let mut estimates = omni_parallel::plan(model.info(), gpus, hardware, job, with_flags, fit)?;
    estimates.retain(|estimate| !estimate.config.adaptive || flags.adaptive.unwrap_or(!batch_invariant));
    Ok(estimates)
}

/// The job to plan for: the one that is `foreseen`, or else the model's default.
pub fn planned_job(foreseen: Option<Job>, model: &Model) -> PlannedJob {
    foreseen.map_or_else(|| PlannedJob::default_of(model.info()), |job| PlannedJob::from(&job))
}
