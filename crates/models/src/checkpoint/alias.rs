//! The names that ComfyUI's single files, and the adapters trained on them, give to a network's modules.

/// A module or tensor under its single-file name. Where that fuses several of diffusers' layers, each has an equal share
/// of its rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Alias {
    pub name: String,
    /// Which share it is, from 0.
    pub share: usize,
    pub shares: usize,
}

/// Gives the alias of a module or tensor, from its name in diffusers.
pub(crate) type Aliases = fn(&str) -> Alias;

impl Alias {
    /// All the rows of `name`.
    pub fn whole(name: &str) -> Self {
        Self { name: name.into(), share: 0, shares: 1 }
    }

    /// All the rows of `name`, with the first of each pair replaced by the second, in turn.
    pub fn renamed(name: &str, pairs: &[(&str, &str)]) -> Self {
        Self::whole(&pairs.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs)))
    }
}
