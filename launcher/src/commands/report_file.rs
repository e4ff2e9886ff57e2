//! The `--output-file` of `bench`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub(super) struct ReportFile<'a>(&'a Path);

impl<'a> ReportFile<'a> {
    /// Checks the file before the run, so that a mistake in its name costs nothing. The folder stays as it is.
    pub fn check(path: &'a Path) -> Result<Self> {
        let this = Self(path);
        let is_new = path.symlink_metadata().is_err();
        File::options().append(true).create(true).open(path).with_context(|| this.problem())?;
        if is_new {
            fs::remove_file(path).with_context(|| this.problem())?;
        }
        Ok(this)
    }

    pub fn write(self, report: &impl Serialize) -> Result<()> {
        fs::write(self.0, serde_json::to_string_pretty(report)? + "\n").with_context(|| self.problem())
    }

    fn problem(&self) -> String {
        format!("cannot write --output-file {:?}", self.0)
    }
}
