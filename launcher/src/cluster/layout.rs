//! From the parallel flags to a layout that the model allows.

use anyhow::{Context, Result, anyhow, ensure};
use omni_core::{DiffusionParallelConfig, ModelInfo, Quantization};
use omni_cuda::GpuInfo;
use omni_parallel::Hardware;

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

fn planned(gpus: usize, flags: &Parallel, model: &ModelInfo, hardware: &Hardware) -> Result<DiffusionParallelConfig> {
    let replicas = flags.data_parallel_size;
    if let Some(replicas) = replicas {
        ensure!(gpus.is_multiple_of(replicas), "-dp {replicas} does not divide --num-gpus {gpus}; change one of them");
    }
    let estimates = omni_parallel::plan(model, gpus, hardware, model.defaults.size, |layout| flags.with_vae(layout));
    let mut allowed = estimates.into_iter().filter(|e| replicas.is_none_or(|n| n == e.config.data_parallel_size));
    // Ulysses takes any number of ranks, so only the decoder's degree can rule out every layout.
    let best = allowed.next().with_context(|| too_many_decoders(gpus / replicas.unwrap_or(1)))?;
    tracing::info!("--num-gpus {gpus} chose {}: {}", best.config, best.why);
    Ok(best.config)
}

/// What to say when no layout of `ranks` ranks in a replica has as many as were asked to decode.
pub fn too_many_decoders(ranks: usize) -> String {
    format!(
        "--vae-patch-parallel-size is more than the {ranks} ranks of a replica; pass at most {ranks}, or leave it out"
    )
}
