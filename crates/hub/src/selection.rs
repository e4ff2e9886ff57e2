//! Which of a repository's files a pipeline reads. Repositories also hold pictures, single-file checkpoints, and the
//! same weights again in other formats and precisions, which can be most of their bytes.

/// The file that names a pipeline's class and components.
pub const MODEL_INDEX: &str = "model_index.json";

/// What diffusers and transformers call a component's weights, before any shard number. Variants add to the stem.
const WEIGHT_STEMS: [&str; 2] = ["diffusion_pytorch_model", "model"];

#[derive(Debug, Default, PartialEq)]
pub struct Selection<'a> {
    pub configs: Vec<&'a str>,
    pub weights: Vec<&'a str>,
}

/// Picks the files that lie directly in the folders of `components`.
pub fn select<'a>(files: &'a [String], components: &[String]) -> Selection<'a> {
    let mut selection = Selection::default();
    for path in files {
        let Some((folder, name)) = path.split_once('/') else { continue };
        if !components.iter().any(|component| component == folder) || !is_plain(folder) || !is_plain(name) {
            continue;
        }
        match name.split_once('.') {
            Some((_, "json" | "txt" | "jinja" | "safetensors.index.json")) => selection.configs.push(path),
            Some((stem, "safetensors")) if is_default_weights(stem) => selection.weights.push(path),
            _ => {}
        }
    }
    selection
}

/// Whether a name stays within its folder, and can stand in a URL as it is.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c| c != '.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_default_weights(stem: &str) -> bool {
    let (stem, shard) = stem.split_once('-').unwrap_or((stem, "0"));
    WEIGHT_STEMS.contains(&stem) && shard.split("-of-").all(|number| number.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_components_default_files_are_picked() {
        let configs = ["vae/config.json", "text_encoder/model.safetensors.index.json", "tokenizer/merges.txt"];
        let weights = ["vae/diffusion_pytorch_model.safetensors", "text_encoder/model-00001-of-00003.safetensors"];
        let unused = [
            "README.md",
            "z-image.safetensors",
            "assets/notes.txt",
            "vae/diffusion_pytorch_model.bin",
            "vae/diffusion_pytorch_model.fp16.safetensors",
            "vae/onnx/config.json",
            "vae/../config.json",
            "text_encoder/model.fp16-00001-of-00002.safetensors",
            "text_encoder/model-00001-of-00002.fp16.safetensors",
            "text_encoder/model-fp8.safetensors",
            "text_encoder/model.safetensors.index.fp16.json",
        ];
        let files: Vec<_> = [&configs[..], &weights, &unused].concat().into_iter().map(String::from).collect();
        let components = ["vae", "text_encoder", "tokenizer"].map(String::from);
        assert_eq!(select(&files, &components), Selection { configs: configs.into(), weights: weights.into() });
    }
}
