//! `generate`: one request through the server's own path, without the port or the warm-up.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use omni_gateway::{ExtraParams, ImageRequest, Picture};
use uuid::Uuid;

use crate::cli::{Generate, Nodes};
use crate::cluster::{Launch, Master};
use crate::terminal;

pub async fn run(args: Generate) -> Result<()> {
    let request = request(&args)?;
    let launch = Launch::prepare(&args.engine, &Nodes::ALONE).await?;
    let plan = launch.offer(Vec::new()).plan(Uuid::new_v4(), request)?;

    let master = Master::start(&launch, plan.jobs.len(), None).await?;
    let on_step = terminal::step_counter(plan.jobs.iter().map(|(job, _)| u64::from(job.steps)).sum());
    let outcome = omni_gateway::generate(&master.orchestrator, plan, on_step).await;
    let saved = outcome.map_err(Into::into).and_then(|generation| save(&generation.pictures, &args.output));
    master.stop().await;
    saved
}

/// Also checks the output's name, so that a mistake there costs no time.
fn request(args: &Generate) -> Result<ImageRequest> {
    let output = args.output.display();
    let extension = args.output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if !["png", "jpg", "jpeg", "webp"].contains(&extension.as_str()) {
        bail!("cannot tell the format of {output}; end --output in .png, .jpg or .webp");
    }
    let folder = Path::new(".").join(args.output.parent().unwrap_or(&args.output));
    ensure!(folder.is_dir(), "the folder of {output} does not exist; create it, or change --output");
    Ok(ImageRequest {
        prompt: Some(args.prompt.clone()),
        n: args.n,
        size: args.size.clone(),
        num_inference_steps: args.num_inference_steps,
        guidance_scale: args.guidance_scale,
        true_cfg_scale: args.true_cfg_scale,
        negative_prompt: args.negative_prompt.clone(),
        seed: args.seed,
        generator_device: args.generator_device.clone(),
        output_format: Some(extension),
        extra_params: Some(ExtraParams {
            cfg_truncation: args.cfg_truncation,
            cfg_normalization: args.cfg_normalization,
        }),
        ..ImageRequest::default()
    })
}

fn save(pictures: &[Picture], output: &Path) -> Result<()> {
    if pictures.iter().any(|picture| picture.prompt_truncated) {
        tracing::warn!("the prompt is longer than the model reads, and its end was cut off");
    }
    for (index, picture) in pictures.iter().enumerate() {
        let path = if pictures.len() == 1 { output.into() } else { numbered(output, index) };
        fs::write(&path, &picture.bytes).with_context(|| format!("cannot write {}", path.display()))?;
        writeln!(io::stdout(), "Saved {} (seed {})", path.display(), picture.seed).ok();
    }
    Ok(())
}

fn numbered(path: &Path, index: usize) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{index}."));
    name.push(path.extension().unwrap_or_default());
    path.with_file_name(name)
}
