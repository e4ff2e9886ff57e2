//! `bench`: puts a load on a running server, and reports how it coped.

use std::io::{self, Write};

use anyhow::{Result, ensure};

use super::report_file::ReportFile;
use crate::cli::Bench;
use crate::terminal;

pub fn run(Bench { load, images }: &Bench) -> Result<()> {
    let uploads = images.read()?;
    let file = load.output_file.as_deref().map(ReportFile::check).transpose()?;
    let report = omni_loadgen::run(load, &uploads, terminal::request_counter(load.num_prompts.into()))?;
    writeln!(io::stdout(), "{report}").ok();
    file.map(|file| file.write(&report)).transpose()?;
    ensure!(report.failed() == 0, "{} of {} requests failed; the report says why", report.failed(), load.num_prompts);
    Ok(())
}
