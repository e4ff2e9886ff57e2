//! The error for a model that is given as one file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Error;
use crate::selection::MODEL_INDEX;

/// How much of a safetensors file is searched for the names of its tensors, which come first.
const HEADER_BYTES: u64 = 1 << 16;
/// What the names of an adapter's tensors contain, in the formats of PEFT, Kohya and LyCORIS.
const ADAPTER_MARKS: [&str; 6] = ["lora_A", "lora_down", "lora.down", "lora_unet_", "lokr_w", "hada_w"];

/// Says what the file is, and what to give instead.
pub fn refuse(path: &Path) -> Error {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_index = path.ends_with(MODEL_INDEX);
    // An index lies in its model's folder, and any other part of a model in a component's folder.
    let folder = path.ancestors().nth(if is_index { 1 } else { 2 }).filter(|it| it.join(MODEL_INDEX).is_file());
    let (kind, remedy) = match (&*extension, folder) {
        ("safetensors", _) if is_adapter(path) => (
            "a LoRA adapter, not a model",
            "name the model that it was trained on, and give this file with --lora-path".into(),
        ),
        (_, Some(folder)) if is_index || is_component_file(path) => {
            let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
            ("one file of a diffusers folder", format!("give the folder, `{}`", folder.display()))
        }
        ("gguf", _) => return Error::SingleFile { path: path.into(), format: "GGUF" },
        ("safetensors" | "sft", _) => return Error::SingleFile { path: path.into(), format: "safetensors" },
        ("toml" | "yaml" | "yml", _) => ("a settings file, not a model", "give it with --config".into()),
        _ => ("a file", "a model is a diffusers folder, a Hugging Face id (owner/name), or `demo`".into()),
    };
    Error::Unsupported(format!("`{}` is {kind}; {remedy}", path.display()))
}

/// Whether the file has a name that `save_pretrained` gives. A checkpoint that was merely stored there has not.
fn is_component_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".json") || ["model.", "model-0", "diffusion_pytorch_model"].iter().any(|it| name.starts_with(it))
}

fn is_adapter(path: &Path) -> bool {
    let mut header = Vec::new();
    let is_read = File::open(path).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header)).is_ok();
    let header = String::from_utf8_lossy(&header);
    is_read && ADAPTER_MARKS.iter().any(|mark| header.contains(mark))
}
