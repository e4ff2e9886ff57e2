//! From a prompt to its embedding.

mod names;
mod prompt;
mod qwen;
mod template;
mod tokenizer;

pub(crate) use prompt::{PromptFormat, PromptInput};
pub(crate) use qwen::{HiddenState, QwenConfig};
pub(crate) use template::Template;
pub(crate) use tokenizer::{Tokenizer, TokenizerConfig};
