//! What a file of weights says about its tensors, whichever its format. Nothing in a header is trusted.

use std::collections::BTreeMap;
use std::ops::Range;

use omni_backend::Dtype;

use super::{gguf, safetensors};

/// A tensor in a file.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    /// Its bytes, which lie within the file, and are as many as its shape and type call for.
    pub range: Range<usize>,
    pub shape: Vec<usize>,
    /// `None` if Omni cannot decode the type.
    pub dtype: Option<Dtype>,
    /// The format's own name for the type.
    pub type_name: String,
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub tensors: BTreeMap<String, Entry>,
    /// The text that a safetensors file has beside its tensors, by key.
    pub metadata: BTreeMap<String, String>,
}

/// Why a header cannot be read.
#[derive(Debug, PartialEq)]
pub(super) enum Fault {
    CutShort,
    Damaged(String),
    /// The file is sound. The text says what it is, and what to use instead.
    Unsupported(String),
}

impl Header {
    /// The header of the file that has these `bytes`. The first of them tell its format.
    pub fn read(bytes: &[u8]) -> Result<Self, Fault> {
        if bytes.starts_with(gguf::MAGIC) {
            return gguf::read(bytes);
        }
        // torch has written zip files since version 1.6, and bare pickles before.
        if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\x80\x02\x8a\x0a") {
            let problem = "this file is a PyTorch pickle, which Omni does not read; use weights in safetensors";
            return Err(Fault::Unsupported(problem.into()));
        }
        safetensors::read(bytes)
    }
}
