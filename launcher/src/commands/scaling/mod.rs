//! `bench --scaling`: draws the same pictures on one rank and then on each layout, and compares the pictures and the times.
//!
//! `plan` lists the layouts, `trial` runs one, `likeness` compares its pictures with one rank's, and `report` holds the
//! outcome. A layout that fails costs only its own row, and after a signal the rows so far are still reported.

mod likeness;
mod plan;
mod report;
mod trial;

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use omni_core::{Device, Job};

use self::plan::Devices;
use self::report::{Report, Row};
use self::trial::{Interrupted, Trial};
use super::report_file::ReportFile;
use crate::cli::{Engine, HostSpeeds, Parallel, Scaling};
use crate::signals::Signals;

pub async fn run(args: Scaling) -> Result<()> {
    let (mut engine, signals) = (args.engine.clone(), &mut Signals::listen()?);
    ensure!(engine.emulate_links.0.is_none(), "--emulate-links draws meaningless pictures; remove it");
    let (devices, flags) = (Devices::find(&engine)?, trial::request_flags(&args)?);
    let file = args.output_file.as_deref().map(ReportFile::check).transpose()?;

    engine.parallel = Parallel::stating(devices.one_rank());
    let baseline = Trial::prepare(&args, &flags, &engine, signals).await?;
    let (job, warnings) = baseline.sample().await?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    args.defaults.warn_if_unused(&job);
    let plan = trial::unless_interrupted(devices.plan(&engine, &job), signals).await?;
    // With these, no launch measures again, and each chooses the chunks that were predicted.
    engine.figures = HostSpeeds::of(&plan.hardware).into();
    // Two images for each rank keep every layout busy.
    let crowd = 2 * plan.ranks;
    let reference = baseline.run(crowd, signals).await.context("one rank")?;

    let is_exact = computes_in_f32(&engine, devices.kind, &job)?;
    let min_psnr = args.min_psnr.unwrap_or_else(|| likeness::min_psnr(&reference.pictures, is_exact));
    let mut report = Report::new(&engine.model, devices.kind, &job, &plan, min_psnr);
    report.add(Row::new(&plan.alone).measured(&reference));

    let count = plan.layouts.len();
    for (number, estimate) in (1..).zip(&plan.layouts) {
        let (layout, row) = (estimate.config, Row::new(estimate));
        tracing::info!("layout {number} of {count}: {layout}");
        engine.parallel = Parallel::stating(layout);
        match async { Trial::prepare(&args, &flags, &engine, signals).await?.run(crowd, signals).await }.await {
            Ok(drawn) => {
                let psnr = likeness::worst_psnr(&drawn.pictures, &reference.pictures);
                report.add(row.measured(&drawn).compared(psnr, min_psnr));
            }
            Err(error) if error.is::<Interrupted>() => {
                report.interrupted = true;
                break;
            }
            Err(error) => {
                tracing::warn!("{layout} failed: {error:#}");
                report.add(row.failed(&error));
            }
        }
    }

    writeln!(io::stdout(), "{report}").ok();
    file.map(|file| file.write(&report)).transpose()?;
    ensure!(!report.interrupted, Interrupted);
    match report.faults() {
        0 => Ok(()),
        faults => bail!("{faults} of {count} layouts failed or drew another picture; the report says which"),
    }
}

/// Whether only f32's rounding tells layouts apart. A step cache may turn that into a skipped step.
fn computes_in_f32(engine: &Engine, device: Device, job: &Job) -> Result<bool> {
    let quantization = engine.quantizing.resolve()?;
    let is_quantized = quantization.method.is_some() || quantization.attention;
    Ok(device == Device::Cpu && !is_quantized && job.options.cache_rule().is_none())
}
