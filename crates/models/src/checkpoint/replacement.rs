//! The weights that `--transformer`, `--vae` or a text encoder's flag names: a file or a folder, under diffusers' names or a
//! single file's, and perhaps quantised.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use omni_backend::StoredRows;

use super::contents::{Contents, FLUX_1_MARKS, GUIDANCE_MARKS, TIMESTEP_ZERO_MARK};
use super::quantized::Quantized;
use super::selection::{select, warn_of_unused};
use super::source::{Table, TensorSource};
use super::tensors::{self, Decoded, Tensors};
use super::unused::Unused;
use super::{Alias, Aliases, Component, Folder, naming};
use crate::{Error, Result};

/// What an all-in-one file puts before the names of each network's tensors. A `*` stands for an encoder's name.
/// The first that matches counts.
const PREFIXES: [(Component, &str); 6] = [
    (Component::TRANSFORMER, "model.diffusion_model."),
    (Component::TRANSFORMER, "diffusion_model."),
    (Component::TEXT_ENCODER_2, "text_encoders.t5xxl.transformer."),
    (Component::TEXT_ENCODER, "text_encoders.*.transformer."),
    (Component::VAE, "vae."),
    (Component::VAE, "first_stage_model."),
];

const VISION_TOWER: &str = "visual.";
const NO_VISION_TOWER: &str = "these weights have no vision tower (`visual.*`), which an editing model reads its pictures \
    with; give --text-encoder a safetensors file of the whole of Qwen2.5-VL, or leave the flag out. llama.cpp keeps the \
    tower in a separate mmproj file, which Omni does not read";

pub(super) struct Replacement {
    component: Component,
    aliases: Aliases,
    /// The file or folder, and the config that gives its shapes, for messages.
    path: PathBuf,
    config: PathBuf,
    /// The component's own tensors, without their prefix.
    tensors: Tensors,
    quantized: Quantized,
    contents: Contents,
    /// The tensors that have been asked for.
    used: Mutex<BTreeSet<String>>,
}

impl Replacement {
    pub fn open(checkpoint: &Folder, path: &Path, component: Component, aliases: Aliases) -> Result<Self> {
        let files = if path.is_dir() { select(checkpoint, path, component)?.files } else { vec![path.into()] };
        files.iter().for_each(|file| checkpoint.record(file));
        warn_of_unused(checkpoint, path);
        let all = tensors::map(&files)?;
        let contents = Contents::of(&all);
        let (prefix, tensors) = own_tensors(all, component);
        let quantized = Quantized::new(&tensors, &prefix).map_err(|problem| Error::file(path, problem))?;
        let (path, config) = (path.into(), checkpoint.config_path(component));
        Ok(Self { component, aliases, path, config, tensors, quantized, contents, used: Mutex::default() })
    }

    /// Where the tensor that diffusers calls `name` is.
    fn find(&self, name: &str) -> Option<Alias> {
        let alias = (self.aliases)(name);
        // Some files call the weight of a norm its scale.
        let scale = alias.name.strip_suffix("norm.weight").map(|stem| Alias::whole(&format!("{stem}norm.scale")));
        [Alias::whole(name), alias].into_iter().chain(scale).find(|own| self.tensors.contains_key(&own.name))
    }

    /// The tensor that `alias` names, which must have `shape` but for dimensions of 1. GGUF drops those, and a VAE's single
    /// file has 1x1 convolutions where diffusers has linear layers.
    fn get(&self, Alias { name, .. }: &Alias, shape: &[usize]) -> Result<Decoded<'_>> {
        let stored = &self.tensors[name];
        let fail = |problem: String| Error::file(&stored.file.path, format!("the tensor `{name}` {problem}"));
        let decoded = self.quantized.decode(&self.tensors, name).map_err(fail)?;
        let sizes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        if sizes(&stored.entry.shape) != sizes(shape) {
            let (found, config) = (&stored.entry.shape, self.config.display());
            return Err(fail(format!("has shape {found:?}, but {config} implies {shape:?}; {}", self.advice())));
        }
        self.used.lock().unwrap_or_else(PoisonError::into_inner).insert(name.clone());
        Ok(decoded)
    }

    fn has_mark(&self, mark: &str) -> bool {
        self.contents.network(self.component).is_some_and(|network| network.marks.contains(&mark))
    }

    fn missing(&self, name: &str) -> Error {
        if name.starts_with(VISION_TOWER) && !self.tensors.keys().any(|own| own.contains(VISION_TOWER)) {
            return Error::file(&self.path, NO_VISION_TOWER);
        }
        let alias = Some((self.aliases)(name).name).filter(|alias| alias != name);
        let either = alias.map(|alias| format!(" or `{alias}`")).unwrap_or_default();
        let advice = naming::explain_wrapper(name, self.tensors.keys().map(String::as_str)).unwrap_or(self.advice());
        Error::file(
            &self.path,
            format!("there is no tensor `{name}`{either}, which {} implies; {advice}", self.config.display()),
        )
    }

    /// What to do about weights that do not suit the model.
    fn advice(&self) -> String {
        let general = format!("give {} weights that were made for this model", self.component.flag());
        let is_served = self.contents.network(self.component).is_some_and(|network| !network.models.is_empty());
        match self.contents.describe(&self.path) {
            Some(contents) if is_served => format!(
                "{general}. By its names, {contents}. If that is the model that you gave, the file is damaged or of a variant \
                 that Omni does not serve: download it again, or use another"
            ),
            Some(contents) => format!("{general}. By its names, {contents}"),
            None => general,
        }
    }
}

impl TensorSource for Replacement {
    fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    fn matrix(&self, name: &str, shape: &[usize]) -> Result<StoredRows<'_>> {
        let alias = self.find(name).ok_or_else(|| self.missing(name))?;
        let (own, rows) = alias.rows(shape[0]);
        let fused = [&[rows], &shape[1..]].concat();
        let matrix = self.get(&alias, &fused)?.matrix(&fused);
        Ok(if shape.len() == 1 { matrix.slice_cols(own) } else { matrix.slice_rows(own) })
    }

    fn table(&self, name: &str, shape: [usize; 2]) -> Result<Box<dyn Table>> {
        let alias = self.find(name).ok_or_else(|| self.missing(name))?;
        Ok(self.get(&alias, &shape)?.table(shape))
    }

    fn swaps_halves(&self, name: &str) -> bool {
        self.find(name).is_some_and(|alias| alias.swaps_halves)
    }

    fn honour_mark(&self, mark: &str) -> bool {
        self.used.lock().unwrap_or_else(PoisonError::into_inner).insert(mark.into());
        self.has_mark(mark)
    }

    fn check_unused(&self, checkpoint: &Folder) -> Result<()> {
        let refuse = |problem: String| Err(Error::file(&self.path, problem));
        // Such a network can have every tensor of the model's own, and still compute something else.
        if let Some(other) = self.contents.network(self.component).filter(|network| network.models.is_empty()) {
            let (name, flag) = (other.name, self.component.flag());
            return refuse(format!(
                "this is {name}, which Omni does not serve; give {flag} weights that were made for this model"
            ));
        }
        let used = self.used.lock().unwrap_or_else(PoisonError::into_inner);
        if self.has_mark(TIMESTEP_ZERO_MARK) && !used.contains(TIMESTEP_ZERO_MARK) {
            return refuse(format!("this is Qwen-Image-Edit-2511's DiT, and the model is another; {}", self.advice()));
        }
        let is_idle_guidance =
            |name: &String| GUIDANCE_MARKS.iter().any(|mark| name.ends_with(mark)) && !used.contains(name);
        if self.has_mark(FLUX_1_MARKS[0]) && self.tensors.keys().any(is_idle_guidance) {
            return refuse(format!("this DiT embeds guidance, and the model gives it none; {}", self.advice()));
        }
        match Unused::find(self.component, self.tensors.keys().map(String::as_str), &used) {
            Unused::Nothing => {}
            Unused::Adapter(name) => {
                return refuse(format!(
                    "these weights have an adapter that is not merged (`{name}`); merge it, or remove it"
                ));
            }
            Unused::Block(name) => {
                let config = self.config.display();
                return refuse(format!("`{name}` is in a block beyond those that {config} implies; {}", self.advice()));
            }
            Unused::Unknown(names) => {
                let (count, first) = (names.len(), names[0]);
                checkpoint.warn(
                    &self.path,
                    format!("ignoring {count} of the tensors, such as `{first}`: the model has no place for them"),
                );
            }
        }
        Ok(())
    }
}

/// The component and the prefix of a tensor in an all-in-one file.
fn prefix_of(name: &str) -> Option<(Component, &str)> {
    PREFIXES.into_iter().find_map(|(component, pattern)| {
        let rest = match pattern.split_once('*') {
            Some((start, end)) => name.strip_prefix(start)?.split_once(end)?.1,
            None => name.strip_prefix(pattern)?,
        };
        Some((component, &name[..name.len() - rest.len()]))
    })
}

/// The prefix of the tensors of `component`, and those tensors without it. If none has a prefix for that component, they
/// are the ones that have no prefix at all.
fn own_tensors(all: Tensors, component: Component) -> (String, Tensors) {
    let prefix = |name: &str| prefix_of(name).map_or("", |(_, prefix)| prefix).to_owned();
    let first = all.keys().find(|name| prefix_of(name).is_some_and(|(own, _)| own == component));
    let own = first.map(|name| prefix(name)).unwrap_or_default();
    let tensors = all.into_iter().filter(|(name, _)| prefix(name) == own);
    let tensors = tensors.map(|(name, stored)| (name[own.len()..].to_owned(), stored)).collect();
    (own, tensors)
}
