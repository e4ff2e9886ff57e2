//! Which of the files in a component's folder hold its weights: those that diffusers or transformers would load.
//!
//! `omni-hub` picks the files to download by the same rule.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use glob::Pattern;
use serde::Deserialize;

use super::files::{is_weights, names_in};
use super::{Component, FETCH_AGAIN, Folder, Library};
use crate::{Error, Result};

/// One network's weight files.
pub(super) struct Selection {
    /// In the order of loading. Where two have a tensor of the same name, the later one counts.
    pub files: Vec<PathBuf>,
    /// The file that the index gives for each tensor. It is empty if there is no index.
    pub listed: BTreeMap<String, PathBuf>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// Where there are both a single file and an index of shards, transformers takes the first and diffusers the second.
/// Neither looks at a variant, such as `model.fp16.safetensors`, unless it is asked to.
pub(super) fn select(checkpoint: &Folder, folder: &Path, component: Component) -> Result<Selection> {
    let library = component.library;
    let single = format!("{}.safetensors", library.stem());
    let (index, has_single) = (folder.join(format!("{single}.index.json")), folder.join(&single).is_file());
    if has_single && (library == Library::Transformers || !index.is_file()) {
        return Ok(Selection { files: vec![folder.join(single)], listed: BTreeMap::new() });
    }
    if !index.is_file() {
        return Err(Error::file(folder, explain_missing_weights(folder, component)));
    }
    let mut listed = checkpoint.json::<Index>(&index)?.weight_map;
    listed.values_mut().for_each(|shard| *shard = folder.join(&shard));
    let files: BTreeSet<_> = listed.values().cloned().collect();
    if has_single && let Some(missing) = files.iter().find(|shard| !shard.exists()) {
        let missing = missing.file_name().unwrap_or_default().display();
        let problem = format!("this index is stale: it lists {missing}, which is not there; remove it to use {single}");
        return Err(Error::file(&index, problem));
    }
    Ok(Selection { files: files.into_iter().collect(), listed })
}

/// Warns of the weight files in `folder` that were not selected.
pub(super) fn warn_of_unused(checkpoint: &Folder, folder: &Path) {
    let mut unused = names_in(folder);
    unused.retain(|name| is_weights(name) && !checkpoint.findings().files.contains(&folder.join(name)));
    if !unused.is_empty() {
        checkpoint.warn(folder, format!("ignoring these weights, as diffusers does: {}", unused.join(", ")));
    }
}

/// Says what a folder has in place of the single file or the index.
fn explain_missing_weights(folder: &Path, component: Component) -> String {
    let (stem, mut names) = (component.library.stem(), names_in(folder));
    names.retain(|name| folder.join(name).is_file());
    let find = |pattern: &str| {
        let pattern = Pattern::new(pattern).expect("the patterns below are valid");
        names.iter().find(|name| pattern.matches(name))
    };
    let is_whole = |name: &&String| is_weights(name) && !name.contains("-of-");

    let found = if let Some(shard) = find(&format!("{stem}-?????-of-?????.safetensors")) {
        format!(", though there is the shard {shard}; {FETCH_AGAIN}")
    } else if let Some(index) = find(&format!("{stem}*.safetensors.index*.json")) {
        format!(", only the variant {index}; to use it, rename it to {stem}.safetensors.index.json")
    } else if let Some(variant) = find(&format!("{stem}.*.safetensors")).filter(is_whole) {
        format!(", only the variant {variant}; to use it, rename it to {stem}.safetensors")
    } else if let Some(pickle) = find("*pytorch_model*.bin") {
        format!(
            ", only {pickle}, a pickle, which Omni does not read; load the pipeline with diffusers, and give the \
             folder that `save_pretrained` writes"
        )
    } else {
        match names.iter().find(is_whole) {
            Some(adapter) if adapter.starts_with("adapter_model") || adapter.contains("lora") => format!(
                ", only the adapter {adapter}; merge it into its model with diffusers and PEFT, and give the folder \
                 that `save_pretrained` writes"
            ),
            Some(other) if other.ends_with(".safetensors") => {
                let or_flag = component.give_with_flag(folder.join(other).display());
                format!(
                    ", only {other}; if that holds this network's weights, rename it to {stem}.safetensors, or {or_flag}"
                )
            }
            Some(other) if other.ends_with(".gguf") || other.ends_with(".sft") => {
                format!(", only {other}; {}", component.give_with_flag(folder.join(other).display()))
            }
            Some(other) => format!(", only {other}, whose format Omni does not read; use weights in safetensors"),
            None => format!("; {FETCH_AGAIN}"),
        }
    };
    format!("there is neither {stem}.safetensors nor {stem}.safetensors.index.json here{found}")
}
