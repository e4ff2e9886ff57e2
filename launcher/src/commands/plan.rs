//! `plan`: the layouts of a number of GPUs, with predicted memory and time.

use std::io::{self, Write};

use anyhow::Result;
use omni_core::{Device, DiffusionParallelConfig, Fit, GB, GIB, LoadFormat, MemorySettings, Size, TFLOP};
use omni_models::{Model, Needs};
use omni_parallel::{Estimate, Hardware, PlannedJob, three_digits, why_best};

use crate::adapters::Located;
use crate::cli::{Parallel, PlanArgs};
use crate::cluster::layout;
use crate::model::{Checkpoint, Wanted};

pub fn run(args: &PlanArgs) -> Result<()> {
    if omni_cuda::gpu_present() {
        crate::device::restart_with(&omni_cuda::Libraries::locate().search_path()?)?;
    }
    let quantization = args.quantizing.resolve()?;
    let adapters = Located::find(&args.adapters, &args.model)?;
    let (model, revision, parts) = (&args.model, &args.revision, args.replacing.parts());
    let model = Checkpoint::find(&Wanted { model, revision, parts, format: LoadFormat::Dummy }, &quantization)?.model;
    let adapter_room = adapters.room(&model, Device::Cuda)?;
    let model = model.reserving_for_adapters(adapter_room);
    // A settings file's defaults may be meant for another model than the one that is planned.
    let foreseen = args.defaults.default_sampling_params.foreseen_job(model.info(), u64::MAX);
    let foreseen = foreseen.inspect_err(|error| tracing::warn!("ignoring --default-sampling-params: {error}"));
    let job = layout::planned_job(foreseen.ok(), &model);
    let job = PlannedJob { size: args.size.unwrap_or(job.size), ..job };
    let settings = args.memory.settings().with_default_size(job.size, model.info());
    let settings = &MemorySettings { reserve: args.size.or(settings.reserve), ..settings };
    // Unlike a server, this process may load the driver itself.
    let gpus = if omni_cuda::gpu_present() { omni_cuda::inventory(args.gpu_memory.is_none())? } else { Vec::new() };
    let found = layout::hardware(&gpus, settings);
    let hardware = args.figures.over(Hardware {
        memory_bytes: args.gpu_memory.map_or(found.memory_bytes, |gib| layout::capped((gib * GIB) as u64, settings)),
        host_link_bytes_per_second: args.host_link_speed * GB,
        hosts: args.nnodes,
        ..found
    });

    let is_stated = args.parallel.shapes_replica() || args.parallel.data_parallel_size.is_some();
    let num_gpus = args.parallel.num_gpus.or((!is_stated).then_some(args.nnodes * gpus.len().max(1)));
    let flags = &Parallel { num_gpus, ..args.parallel.clone() };
    let widest = layout::widest(flags, &model)?;
    let ranks = widest.ranks();
    layout::check_nodes(ranks, args.nnodes)?;
    let estimates = layout::estimates(flags, &model, &hardware, ranks, job, settings, args.quantizing.batch_invariant)?;
    let yours = estimates.iter().map(|estimate| estimate.config).find(|&layout| flags.allows(layout, widest));
    let stated = yours.filter(|_| is_stated || flags.asks_for_adaptive());
    // With --gpu-memory, the plan is for other GPUs than these.
    let own_gpus = if args.gpu_memory.is_none() { &gpus[..] } else { &[] };
    let check_routes = |needs: &Needs| layout::check_routes(own_gpus, args.quantizing.routes(), needs);
    let best = &estimates[0];
    check_routes(&model.needs(best.config, Device::Cuda)?)?;

    let mut out = io::stdout();
    writeln!(out, "{}\n", heading(model.info().family, job.size, ranks, &hardware))?;
    write_table(&mut out, &estimates, stated)?;
    if best.fit.fits {
        let why = if ranks == 1 { "one GPU has no other layout" } else { &why_best(&estimates, &hardware) };
        writeln!(out, "\nBest is {}: {why}.", best.config)?;
        if best.fit.streamed.total() > 0 {
            let speed = args.host_link_speed;
            writeln!(out, "Streamed weights take host memory, and are taken to reach a GPU at {speed} GB/s.")?;
        }
    } else {
        let tensor_parallel_size = ranks.min(model.info().shape.heads);
        let leanest =
            flags.complete(DiffusionParallelConfig { tensor_parallel_size, ..DiffusionParallelConfig::SINGLE });
        let runs = |needs: &Needs| check_routes(needs).is_ok();
        match &remedies(&model, stated.unwrap_or(leanest), settings, hardware.memory_bytes, runs)?[..] {
            [] => writeln!(out, "\nNo layout fits, and no setting would help: it takes GPUs with more memory.")?,
            remedies => writeln!(out, "\nNo layout fits: try `{}`.", remedies.join("`, or `"))?,
        }
    }
    if job != (PlannedJob { size: job.size, ..PlannedJob::default_of(model.info()) }) {
        let PlannedJob { steps, guided_steps, .. } = job;
        writeln!(out, "The times follow --default-sampling-params: {guided_steps} of {steps} steps have guidance.")?;
    }
    if let Some(size) = settings.reserve.filter(|&size| size != job.size) {
        writeln!(out, "The memory has room for {size}.")?;
    }
    if args.nnodes == 1 && args.figures.network_speed.or(args.figures.network_latency).is_some() {
        writeln!(out, "The network's figures are not used: --nnodes says how many hosts share the GPUs.")?;
    }
    if quantization.attention {
        writeln!(out, "The times take attention to be in bf16, and so are too long.")?;
    }
    Ok(())
}

/// Flags that each make `layout` fit in `memory` bytes, on GPUs that can run whatever `runs` accepts.
fn remedies(
    model: &Model,
    layout: DiffusionParallelConfig,
    settings: &MemorySettings,
    memory: u64,
    runs: impl Fn(&Needs) -> bool,
) -> Result<Vec<String>> {
    let (info, needs) = (model.info(), model.needs(layout, Device::Cuda)?);
    let mut remedies =
        model.remedies(layout, Device::Cuda, |needs| model.fit(needs, memory, settings).fits && runs(needs));
    if model.fit(&needs, memory, &MemorySettings { offload: true, ..*settings }).fits {
        remedies.insert(0, "--offload auto".into());
    }
    let job = model.reserved_job(settings);
    let saved = needs.footprint.bytes(&[job], &[]) - model.fit(&needs, 0, settings).bytes;
    let side = needs.footprint.max_image_tokens(job, memory + saved).isqrt() as u32 * info.size_multiple;
    let square = Size { width: side, height: side };
    if square.pixels() >= info.defaults.size.pixels() {
        remedies.push(format!("--size {square}"));
    }
    Ok(remedies)
}

fn heading(family: &str, size: Size, ranks: usize, hardware: &Hardware) -> String {
    let Hardware { link, network, hosts, .. } = *hardware;
    let links = match hosts {
        _ if ranks == 1 => String::new(),
        1 => format!(", linked at {link}"),
        _ if hosts == ranks => format!(", on {hosts} hosts that are linked at {network}"),
        _ => format!(", linked at {link} inside each of {hosts} hosts and at {network} between them"),
    };
    format!(
        "{family} at {size} on {ranks} x {} GiB of {} TFLOP/s{links}. These are predictions, not measurements.",
        (hardware.memory_bytes as f64 / GIB * 10.0).round() / 10.0,
        three_digits(hardware.gemm_flops_per_second / TFLOP)
    )
}

fn write_table(out: &mut impl Write, estimates: &[Estimate], stated: Option<DiffusionParallelConfig>) -> Result<()> {
    let width = estimates.iter().map(|estimate| estimate.config.to_string().len()).fold("Layout".len(), usize::max);
    writeln!(out, "{:width$}  GiB a rank  Seconds an image  Images a minute", "Layout")?;
    for estimate in estimates {
        let Estimate { config, fit: Fit { fits, fits_solo, bytes, streamed }, seconds, images_per_second, .. } =
            estimate;
        let (gib, rate) = (*bytes as f64 / GIB, 60.0 * images_per_second);
        let note = match (fits, streamed.total()) {
            (false, _) => "  does not fit".into(),
            (true, 0) => String::new(),
            (true, bytes) => format!("  streams {:.1} GiB", bytes as f64 / GIB),
        };
        let slower = if *fits && estimate.beaten_by().is_some() { "  slower than fewer GPUs" } else { "" };
        let spread = if *fits && config.adaptive && !fits_solo { "  too large to run solo" } else { "" };
        let mark = if stated == Some(*config) { "  <- yours" } else { "" };
        writeln!(
            out,
            "{:width$}  {gib:10.1}  {seconds:16.3}  {rate:15.0}{note}{spread}{slower}{mark}",
            config.to_string()
        )?;
    }
    Ok(())
}
