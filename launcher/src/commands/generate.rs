//! `generate`: one request through the server's own path, without ports or a warm-up. [`batch`] draws a file of them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use omni_core::ScaledAdapter;
use omni_core::request::{ImageRequest, Loras, MAX_LORAS, Switch};
use omni_gateway::{Error, Offer, Picture, RequestFields, ValidRequest};
use omni_input::MaskKind;
use omni_loadgen::Uploads;
use uuid::Uuid;

use crate::cli::{Generate, Nodes};
use crate::cluster::{Launch, Master};
use crate::{batch, terminal};

pub const TRUNCATED: &str = "the prompt is longer than the model reads, so it was cut";

pub async fn run(args: Generate) -> Result<()> {
    match (&args.request.prompt, &args.prompts) {
        (Some(_), None) => draw_one(&args).await,
        (None, Some(prompts)) => batch::run(&args, prompts).await,
        (None, None) => bail!("give a <PROMPT>, or a file of them with --prompts; see `omni-launch generate --help`"),
        (Some(_), Some(_)) => bail!("give a <PROMPT> or --prompts, not both"),
    }
}

async fn draw_one(args: &Generate) -> Result<()> {
    // The files are checked first, so that a mistake in one costs no time.
    let output = args.output.as_deref().unwrap_or(Path::new("out.png"));
    let extension = check_output(output)?;
    let flags = Flags::read(args)?;
    let mut fields = flags.complete(RequestFields::default());
    fields.set("output_format", extension);

    let launch = Launch::prepare(&args.engine, &Nodes::ALONE, &fields).await?;
    let settled = flags.settle(&launch.offer(Vec::new()), fields).await;
    let (mut request, adapters) = settled.map_err(|error| args.images.name_files(error))?;
    request.prepare_images().map_err(|error| args.images.name_files(error))?;
    request.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let paths = match request.jobs.len() {
        1 => vec![output.into()],
        count => (0..count).map(|index| numbered(output, index)).collect(),
    };
    protect_inputs(args, &paths)?;

    let launch = launch.drawing(request.job()).with_room_for_adapters(&adapters);
    let master = Master::start(&launch, request.jobs.len(), None).await?;
    let on_step = terminal::step_counter(request.jobs.iter().map(|(job, _)| u64::from(job.steps)).sum());
    let outcome = omni_gateway::generate(&master.orchestrator, request, &adapters, on_step).await;
    let saved = outcome.map_err(Into::into).and_then(|generation| save(&generation.pictures, &paths));
    master.stop().await;
    saved
}

/// What the flags say about each request.
pub struct Flags {
    given: RequestFields,
    defaults: RequestFields,
    pub uploads: Uploads,
}

impl Flags {
    pub fn read(args: &Generate) -> Result<Self> {
        let loras: Vec<_> = args.lora.iter().flat_map(|Loras(loras)| loras.clone()).collect();
        ensure!(loras.len() <= MAX_LORAS, "--lora must name at most {MAX_LORAS} adapters, not {}", loras.len());
        let request = ImageRequest {
            lora: (!args.lora.is_empty()).then_some(Loras(loras)),
            embed_settings: args.no_embed_settings.then_some(Switch(false)),
            ..args.request.clone()
        };
        let mut defaults = args.defaults.default_sampling_params.clone();
        if !defaults.values().contains_key("embed_settings") {
            defaults.set("embed_settings", true);
        }
        Ok(Self::new(RequestFields::from(&request), &defaults, args.images.read()?))
    }

    pub fn new(given: RequestFields, defaults: &RequestFields, uploads: Uploads) -> Self {
        Self { given, defaults: defaults.clone(), uploads }
    }

    /// Adds the flags' fields and pictures to a request's `own` fields, which take precedence.
    pub fn complete(&self, own: RequestFields) -> RequestFields {
        let mut fields = own.with_shared(&self.given).with_defaults(&self.defaults);
        // A settings file that is shared with `serve` may have defaults that only a server's clients can use.
        fields.set("stream", false);
        self.uploads.images.iter().for_each(|image| fields.add_image(image.clone()));
        if let Some(mask) = &self.uploads.mask {
            fields.set_mask(mask.clone(), MaskKind::Alpha);
        }
        fields
    }

    /// Checks a complete request, and finds its adapters.
    pub async fn settle(
        &self,
        offer: &Offer,
        mut fields: RequestFields,
    ) -> Result<(ValidRequest, Vec<ScaledAdapter>), Error> {
        let attempt = async |fields| {
            let mut request = offer.validate(Uuid::new_v4(), fields)?;
            // The catalog logs the adapters' warnings itself.
            let warnings = std::mem::take(&mut request.warnings);
            let adapters = offer.find_adapters(&mut request).await?;
            request.warnings = warnings;
            Ok((request, adapters))
        };
        match attempt(fields.clone()).await {
            // A default `model` that is not an adapter's name is one under which `serve` offers this model.
            Err(Error::UnknownModel { .. }) if fields.values().get("model") == self.defaults.values().get("model") => {
                fields.set("model", "default");
                attempt(fields).await
            }
            outcome => outcome,
        }
    }
}

/// Returns the extension, which names the format.
fn check_output(output: &Path) -> Result<String> {
    let (shown, extension) =
        (output.display(), output.extension().unwrap_or_default().to_string_lossy().to_lowercase());
    if !["png", "jpg", "jpeg", "webp"].contains(&extension.as_str()) {
        bail!("cannot tell the format of {shown}; end --output in .png, .jpg or .webp");
    }
    let folder = Path::new(".").join(output.parent().unwrap_or(output));
    ensure!(folder.is_dir(), "the folder of {shown} does not exist; create it, or change --output");
    Ok(extension)
}

/// Refuses to save over `--image` or `--mask`, unless `--output` names that very file.
fn protect_inputs(args: &Generate, outputs: &[PathBuf]) -> Result<()> {
    let identity = |path: &PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let inputs: Vec<_> = args.images.image.iter().chain(&args.images.mask).filter_map(identity).collect();
    for output in outputs.iter().filter(|&output| Some(output) != args.output.as_ref()) {
        ensure!(
            identity(output).is_none_or(|file| !inputs.contains(&file)),
            "the result would replace {}, which is an input; give the result another name with -o",
            output.display()
        );
    }
    Ok(())
}

fn save(pictures: &[Picture], paths: &[PathBuf]) -> Result<()> {
    if pictures.iter().any(|picture| picture.prompt_truncated) {
        tracing::warn!("{TRUNCATED}");
    }
    for (picture, path) in pictures.iter().zip(paths) {
        fs::write(path, &picture.bytes).with_context(|| format!("cannot write {}", path.display()))?;
        terminal::print_result(&format!("Saved {} (seed {})", path.display(), picture.seed));
    }
    Ok(())
}

/// `out-1.png` for `out.png` and 1.
pub fn numbered(path: &Path, index: usize) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{index}."));
    name.push(path.extension().unwrap_or_default());
    path.with_file_name(name)
}
