//! Lists the adapters in `--lora-dir`, by the names of their files alone.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use crate::files::{EXTENSION, FOLDER_WEIGHTS, Files};

/// The most files and folders that one listing looks at. An adapter beyond them is not listed, and still works.
const MAX_ENTRIES: usize = 20_000;

/// The adapters' names. One whose short name `is_taken`, or means another adapter, is listed by its whole path.
/// Hidden files and links to folders are left out.
pub fn names(root: &Path, is_taken: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let (mut names, mut folders, mut entries_left) = (BTreeSet::new(), VecDeque::from([String::new()]), MAX_ENTRIES);
    // A folder's files come before its subfolders, which is also the order in which a name is looked up.
    while let Some(folder) = folders.pop_front() {
        let mut paths = BTreeSet::new();
        for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().take(entries_left).flatten() {
            entries_left -= 1;
            let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) else { continue };
            let is_offered = || kind.is_file() || kind.is_symlink() && Files::open(&entry.path(), Some(root)).is_ok();
            if name.starts_with('.') {
                continue;
            } else if kind.is_dir() {
                folders.push_back(format!("{folder}{name}/"));
            } else if name.ends_with(EXTENSION) && is_offered() {
                paths.insert(folder.clone() + &name);
            }
        }
        for path in paths {
            let short = short_name(&path);
            names.insert(if is_taken(short) || names.contains(short) { path } else { short.into() });
        }
    }
    names
}

/// The folder that PEFT or diffusers saved these weights to, or else their path without its extension.
pub fn short_name(weights: &str) -> &str {
    match weights.rsplit_once('/') {
        Some((folder, file)) if FOLDER_WEIGHTS.contains(&file) => folder,
        _ => weights.strip_suffix(EXTENSION).unwrap_or(weights),
    }
}
