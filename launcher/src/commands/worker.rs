//! The hidden command by which the launcher runs itself as a rank.

use std::env;

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Holds the worker's spec, as JSON.
pub const SPEC_VARIABLE: &str = "OMNI_WORKER_SPEC";

pub async fn run() -> Result<()> {
    // The kernel ends this process with the launcher, even if it is stopped or stuck in a driver. Should the launcher
    // be gone already, dialling it fails.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let spec = env::var(SPEC_VARIABLE).ok().context("workers are started by `omni-launch serve`, not by hand")?;
    if let Err(error) = omni_worker::run(serde_json::from_str(&spec)?).await {
        // The one line that starts with `error:` is the launcher's to write.
        tracing::warn!("the worker is exiting: {error}");
        std::process::exit(1);
    }
    Ok(())
}
