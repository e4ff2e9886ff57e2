//! From a prompt to its embedding.

mod qwen;
mod tokenizer;

pub(crate) use qwen::{HiddenState, Qwen, QwenConfig};
pub(crate) use tokenizer::Tokenizer;
