//! `generate --prompts`: draws each row of a file into a folder, apart from the pictures that the folder has already.
//!
//! - `rows` reads the file, with `table` for CSV and `cells` for what spreadsheets do to values.
//! - `keys` turns a row into a request, and gives each of its pictures a key.
//! - `folder` keeps the pictures and their manifest.
//!
//! Every row is checked before the model loads. A row that fails is reported by its line, and the others go on.

mod cells;
mod folder;
mod keys;
mod rows;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use omni_core::{Job, ScaledAdapter};
use omni_gateway::{Error, Generation};
use omni_orchestrator::{Error as JobError, Orchestrator};
use tokio::task::JoinSet;

use self::folder::{Folder, Record};
use self::keys::{Keyed, Keyer};
use self::rows::Row;
use crate::cli::{Generate, Nodes};
use crate::cluster::{Launch, Master};
use crate::commands::generate::{Flags, TRUNCATED};
use crate::terminal;

/// The rows that are queued at once for each replica. It is more than a replica ever starts, so none waits for work.
const ROWS_PER_REPLICA: usize = 64;
/// The most lines that the last message lists.
const LISTED_LINES: usize = 10;

pub async fn run(args: &Generate, file: &Path) -> Result<()> {
    let rows = rows::read(file).with_context(|| format!("--prompts {}", file.display()))?;
    let output = args.output.as_deref().context("--prompts needs a folder for the pictures; name one with -o")?;
    let flags = Flags::read(args)?;
    let folder = Folder::open(output).with_context(|| format!("--output {}", output.display()))?;
    let launch = Launch::prepare(&args.engine, &Nodes::ALONE, &flags.complete(Default::default())).await?;
    let keyer = Keyer::new(&launch, &args.engine.model, flags)?;
    let mut batch = Batch { file, folder, keyer, failed: BTreeSet::new(), warned: HashSet::new(), saved: 0, wanted: 0 };

    let tasks = batch.plan(&rows).await?;
    if let Some(job) = tasks.iter().map(|task| &task.job).max_by_key(|job| job.options.cache_matrices()) {
        let launch = launch.clone().serving().with_room_for_cache(job);
        let launch = tasks.iter().fold(launch, |launch, task| launch.with_room_for_adapters(&task.adapters));
        let master = Master::start(&launch, usize::MAX, Some(launch.warm_up_job())).await?;
        let drawn = batch.draw(&master.orchestrator, tasks).await;
        master.stop().await;
        drawn?;
    }
    batch.finish(rows.len())
}

/// A row with pictures to draw.
struct Task<'a> {
    row: &'a Row,
    /// The places of those pictures among the row's.
    missing: Vec<usize>,
    /// The job of the row's first picture.
    job: Job,
    adapters: Vec<ScaledAdapter>,
}

struct Batch<'a> {
    file: &'a Path,
    folder: Folder,
    keyer: Keyer<'a>,
    /// The lines of the rows that have failed.
    failed: BTreeSet<usize>,
    warned: HashSet<String>,
    /// How many of the `wanted` pictures the folder has.
    saved: usize,
    wanted: usize,
}

impl Batch<'_> {
    /// Checks every row, and returns those with pictures that the folder lacks.
    async fn plan<'r>(&mut self, rows: &'r [Row]) -> Result<Vec<Task<'r>>> {
        let mut tasks = Vec::new();
        for row in rows {
            let Some(Keyed { request, adapters, records }) = self.check(row).await else { continue };
            for warning in row.doubts.iter().chain(&request.warning_texts()) {
                if self.warned.insert(warning.clone()) {
                    self.warn(row.line, warning);
                }
            }
            let missing: Vec<_> = (0..records.len()).filter(|&place| !self.folder.claim(&records[place])).collect();
            self.wanted += records.len();
            self.saved += records.len() - missing.len();
            if !missing.is_empty() {
                tasks.push(Task { row, missing, job: request.job().clone(), adapters });
            }
        }
        self.folder.rewrite_manifest()?;
        if self.saved > 0 {
            tracing::info!("{} of the {} pictures are there already", self.saved, self.wanted);
        }
        if let others @ 1.. = self.folder.unclaimed() {
            tracing::warn!("the folder has pictures of other rows or settings ({others}), which stay as they are");
        }
        Ok(tasks)
    }

    async fn draw(&mut self, orchestrator: &Orchestrator, tasks: Vec<Task<'_>>) -> Result<()> {
        let steps = tasks.iter().map(|task| u64::from(task.job.steps) * task.missing.len() as u64);
        let on_step = terminal::step_counter(steps.sum());
        let window = ROWS_PER_REPLICA * self.keyer.offer.parallel.data_parallel_size;
        let (mut tasks, mut running) = (tasks.into_iter(), JoinSet::new());
        loop {
            while running.len() < window
                && let Some(Task { row, missing, .. }) = tasks.next()
            {
                // An adapter's file may have been replaced since the plan, and the keys must name what is drawn.
                let Some(Keyed { mut request, adapters, records }) = self.check(row).await else { continue };
                request.jobs = missing.iter().map(|&place| request.jobs[place].clone()).collect();
                let records = missing.iter().map(|&place| records[place].clone()).collect::<Vec<_>>();
                // Decoding blocks, so it is done on this thread, which the orchestrator does not use.
                if let Err(error) = request.prepare_images() {
                    self.fail(row.line, &error.to_string());
                    continue;
                }
                let (line, orchestrator, on_step) = (row.line, orchestrator.clone(), on_step.clone());
                running.spawn(async move {
                    (line, records, omni_gateway::generate(&orchestrator, request, &adapters, on_step).await)
                });
            }
            match running.join_next().await.transpose()? {
                Some((line, records, Ok(generation))) => self.save(line, records, &generation)?,
                Some((.., Err(Error::Job(JobError::Stopped(cause))))) => return Err(cause.into()),
                Some((line, _, Err(error))) => self.fail(line, &error.to_string()),
                None => return Ok(()),
            }
        }
    }

    /// A row's request, or `None` once its failure is reported.
    async fn check(&mut self, row: &Row) -> Option<Keyed> {
        self.keyer.key(row).await.map_err(|error| self.fail(row.line, &format!("{error:#}"))).ok()
    }

    fn save(&mut self, line: usize, records: Vec<Record>, generation: &Generation) -> Result<()> {
        if generation.pictures.iter().any(|picture| picture.prompt_truncated) {
            self.warn(line, TRUNCATED);
        }
        for (record, picture) in records.into_iter().zip(&generation.pictures) {
            let path = self.folder.save(record, &picture.bytes)?;
            self.saved += 1;
            let (path, seed, Self { saved, wanted, .. }) = (path.display(), picture.seed, &*self);
            terminal::print_result(&format!("Saved {path} (seed {seed}), {saved} of {wanted}"));
        }
        Ok(())
    }

    fn warn(&self, line: usize, message: &str) {
        tracing::warn!("{}, line {line}: {message}", self.file.display());
    }

    fn fail(&mut self, line: usize, cause: &str) {
        self.warn(line, &format!("not drawn: {cause}"));
        self.failed.insert(line);
    }

    fn finish(self, rows: usize) -> Result<()> {
        self.folder.rewrite_manifest()?;
        if self.failed.is_empty() {
            return Ok(());
        }
        let mut lines: Vec<_> = self.failed.iter().take(LISTED_LINES).map(|line| format!("line {line}")).collect();
        lines.extend((self.failed.len() > LISTED_LINES).then(|| "...".into()));
        bail!(
            "{} of the {rows} rows of {} failed ({}); once they are put right, the same command draws only those",
            self.failed.len(),
            self.file.display(),
            lines.join(", ")
        )
    }
}
