//! A checkpoint's tokenizer.

use std::path::{Path, PathBuf};

use crate::checkpoint::FETCH_AGAIN;
use crate::{Error, Result};

pub(crate) struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// The tokenizer's file. Parsing it takes a while, so this is all that is checked up front.
    pub fn locate(checkpoint: &Path) -> Result<PathBuf> {
        let path = checkpoint.join("tokenizer/tokenizer.json");
        if path.is_file() { Ok(path) } else { Err(Error::file(&path, format!("this file is missing; {FETCH_AGAIN}"))) }
    }

    pub fn open(checkpoint: &Path) -> Result<Self> {
        let path = Self::locate(checkpoint)?;
        let damaged = |error| Error::file(&path, format!("{error}; {FETCH_AGAIN}"));
        let mut tokenizer = tokenizers::Tokenizer::from_file(&path).map_err(damaged)?;
        // A tokenizer that was used before it was saved remembers how it padded and cut.
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Self(tokenizer))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.0.encode_fast(text, true);
        let encoding =
            encoding.map_err(|e| Error::InvalidJob(format!("cannot tokenise the prompt ({e}): reword it")))?;
        Ok(encoding.get_ids().to_vec())
    }
}
