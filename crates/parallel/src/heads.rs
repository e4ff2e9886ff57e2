//! Which attention heads a rank projects, and which it attends with.

use std::ops::Range;

use crate::{Group, Topology};

/// A layer's heads. Tensor parallelism gives this rank some to project, and Ulysses splits those among its members for
/// attention.
///
/// Heads are counted in key heads, each standing also for the query heads that share it.
#[derive(Clone, Debug)]
pub struct Heads {
    /// The features in a head.
    pub size: usize,
    pub(crate) queries_per_key: usize,
    projected: Range<usize>,
    pub(crate) ulysses: Group,
}

impl Heads {
    /// The heads of a layer whose tokens are [spread](crate::Tokens::spread) over the ranks.
    pub fn spread(topology: Topology, heads: usize, size: usize) -> Self {
        Self { ulysses: topology.ulysses(), ..Self::whole(topology, heads, heads, size) }
    }

    /// The heads of a layer whose tokens every rank has [whole](crate::Tokens::whole).
    pub fn whole(topology: Topology, heads: usize, kv_heads: usize, size: usize) -> Self {
        let projected = topology.tensor().share(kv_heads);
        Self { size, queries_per_key: heads / kv_heads, projected, ulysses: Group::ALONE }
    }

    /// The columns of the output projection that this rank holds. Empty if there are more ranks than heads.
    pub fn features(&self) -> Range<usize> {
        self.query_features(self.projected.clone())
    }

    /// The rows of the query, key and value weights to stack into this rank's projection, in order: `[q, k, v]` for the
    /// next Ulysses member, for the one after it, and so on round to this one.
    pub fn weight_rows(&self) -> impl Iterator<Item = [Range<usize>; 3]> + '_ {
        (1..=self.ulysses.size).map(|steps| {
            let attended = self.attended_by(self.ulysses.after(steps));
            let heads = self.projected.start + attended.start..self.projected.start + attended.end;
            let keys = heads.start * self.size..heads.end * self.size;
            [self.query_features(heads), keys.clone(), keys]
        })
    }

    /// The heads that a Ulysses member attends with, counted from the first that this rank projects. The members that have one
    /// more are evenly spaced, from the first on, so that any few neighbours have about as many heads as any others.
    pub(crate) fn attended_by(&self, member: usize) -> Range<usize> {
        let start = |member: usize| (self.projected.len() * member).div_ceil(self.ulysses.size);
        start(member)..start(member + 1)
    }

    /// The columns of a member's queries, keys and values together.
    pub(crate) fn qkv_width(&self, member: usize) -> usize {
        self.attended_by(member).len() * (self.queries_per_key + 2) * self.size
    }

    /// The projection's columns for the members that are so many `steps` on from this one, from one step to a whole round.
    pub(crate) fn qkv_columns(&self, steps: Range<usize>) -> Range<usize> {
        let before = |end: usize| (1..end).map(|steps| self.qkv_width(self.ulysses.after(steps))).sum();
        before(steps.start)..before(steps.end)
    }

    /// The projection's columns that this rank attends with, which are its last.
    pub(crate) fn own_qkv_columns(&self) -> Range<usize> {
        self.qkv_columns(self.ulysses.size..self.ulysses.size + 1)
    }

    pub(crate) fn query_features(&self, heads: Range<usize>) -> Range<usize> {
        let each = self.queries_per_key * self.size;
        heads.start * each..heads.end * each
    }
}
