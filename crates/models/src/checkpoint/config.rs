//! Reading a checkpoint's JSON files.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::FETCH_AGAIN;
use crate::{Error, Result};

/// The contents of a JSON file. Keys that it does not name are ignored.
pub(crate) trait Config: DeserializeOwned {
    /// Refuses values that would give a wrong picture or make no sense.
    fn check(&self) -> std::result::Result<(), String> {
        Ok(())
    }
}

pub(crate) fn read_config<C: Config>(path: &Path) -> Result<C> {
    let text = std::fs::read_to_string(path).map_err(|e| Error::file(path, format!("{e}; {FETCH_AGAIN}")))?;
    let config: C = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|e| Error::file(path, format!("{e}; correct it, or {FETCH_AGAIN}")))?;
    config.check().map_err(|problem| Error::file(path, problem))?;
    Ok(config)
}

/// One condition of [`Config::check`].
pub(crate) fn require(holds: bool, rule: &str) -> std::result::Result<(), String> {
    if holds { Ok(()) } else { Err(format!("this configuration is not supported: {rule}")) }
}
