//! From the parallel flags to a layout that the model allows.

use anyhow::{Result, anyhow, ensure};
use omni_core::{DiffusionParallelConfig, ModelInfo, Quantization, Size};
use omni_cuda::GpuInfo;
use omni_parallel::{Estimate, Hardware};

use crate::cli::Parallel;

/// What the planner may count on: the least that any of these GPUs has. Without any, its own assumptions.
pub fn hardware(gpus: &[GpuInfo], quantization: &Quantization) -> Hardware {
    let assumed = match quantization {
        Quantization::None => Hardware::default(),
        Quantization::Fp8 { .. } => Hardware::default().in_fp8(),
    };
    let links = gpus.iter().map(|gpu| gpu.link_bytes_per_second);
    Hardware {
        memory_bytes: gpus.iter().map(|gpu| gpu.memory_bytes).min().unwrap_or(assumed.memory_bytes),
        link_bytes_per_second: links.reduce(f64::min).unwrap_or(assumed.link_bytes_per_second),
        ..assumed
    }
}

/// Takes the degrees that are given, or plans them if there is only a number of GPUs.
pub fn choose(flags: &Parallel, model: &ModelInfo, hardware: &Hardware) -> Result<DiffusionParallelConfig> {
    let layout = match flags.num_gpus {
        Some(gpus @ 2..) if !flags.shapes_replica() => planned(gpus, flags, model, hardware)?,
        _ => flags.with_vae(stated(flags)?),
    };
    omni_parallel::check(&model.shape, &layout).map_err(|problem| anyhow!(problem))?;
    if layout.ranks() > 1 {
        tracing::info!("layout {layout}: {} ranks", layout.ranks());
    }
    Ok(layout)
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
    Ok(layout)
}

/// The layouts of `gpus`, best first, of which at least one has the replicas that `flags` ask for.
pub fn estimates(
    flags: &Parallel,
    model: &ModelInfo,
    hardware: &Hardware,
    gpus: usize,
    size: Size,
) -> Result<Vec<Estimate>> {
    let replicas = flags.data_parallel_size.unwrap_or(1);
    ensure!(gpus.is_multiple_of(replicas), "-dp {replicas} does not divide --num-gpus {gpus}; change one of them");
    // Ulysses takes any number of ranks, so if this layout is refused then so are all.
    let widest = DiffusionParallelConfig {
        data_parallel_size: replicas,
        ulysses_degree: gpus / replicas,
        ..DiffusionParallelConfig::SINGLE
    };
    omni_parallel::check(&model.shape, &flags.with_vae(widest)).map_err(|problem| anyhow!(problem))?;
    Ok(omni_parallel::plan(model, gpus, hardware, size, |layout| flags.with_vae(layout)))
}

fn planned(gpus: usize, flags: &Parallel, model: &ModelInfo, hardware: &Hardware) -> Result<DiffusionParallelConfig> {
    let is_allowed = |e: &Estimate| flags.data_parallel_size.is_none_or(|n| n == e.config.data_parallel_size);
    let estimates = estimates(flags, model, hardware, gpus, model.defaults.size)?;
    let best = estimates.into_iter().find(is_allowed).expect("there is at least one");
    tracing::info!("--num-gpus {gpus} chose {}: {}", best.config, best.why);
    Ok(best.config)
}
