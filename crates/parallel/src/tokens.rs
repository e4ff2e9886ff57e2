//! Which tokens of a packed batch each rank holds.

use std::ops::Range;

use omni_backend::Packing;
use omni_core::DiffusionParallelConfig as Config;

use crate::{Group, Topology, chunks, split};

/// The most tokens of a [common](Tokens::common) text, times the members of its group. The traffic of its sums grows with both,
/// and beyond this would take longer than the weights that it spares.
const MOST_COMMON_TOKENS: usize = 768;

/// [`Tokens::gathered_members`]. About a quarter of the members can send their tokens while the heads of the rest are projected.
/// That is more traffic, so slow links have none. Tensor parallelism leaves fewer heads to project, and as many bytes in a token.
pub(crate) fn gathered_members(config: &Config) -> usize {
    if config.has_slow_links { 0 } else { (config.ulysses_degree + 1) / (4 * config.tensor_parallel_size) }
}

/// The sequences of a batch, shared among the ranks of Ulysses and ring parallelism.
///
/// Attention does not care about the order of tokens, since their positions travel with them. So a sequence may have
/// several parts, such as an image and a caption, that are each [`split`] on their own.
#[derive(Clone, Debug)]
pub struct Tokens {
    pub(crate) ulysses: Group,
    pub(crate) ring: Group,
    /// For each sequence, the tokens that each rank holds.
    held: Vec<Vec<usize>>,
    /// How many [chunks](crate::chunks) each rank cuts its rows into.
    chunks: usize,
    /// Whether the other members hold this rank's tokens too. `held` then counts none for them.
    pub(crate) are_common: bool,
    /// How many members of the Ulysses group send this rank their tokens, rather than its heads of those, unless the tokens are
    /// in chunks. [`all_to_all`](crate::all_to_all) says why.
    pub gathered_members: usize,
    /// This rank's rows.
    pub packing: Packing,
}

impl Tokens {
    /// Sequences whose parts have these lengths. This rank holds its [`Topology::sequence`] share of each part.
    pub fn spread<const PARTS: usize>(topology: Topology, sequences: impl IntoIterator<Item = [usize; PARTS]>) -> Self {
        let group = topology.sequence();
        let share =
            |parts: [usize; PARTS], member| parts.map(|part| split(part, group.size, member).len()).iter().sum();
        let held: Vec<Vec<usize>> =
            sequences.into_iter().map(|parts| (0..group.size).map(|member| share(parts, member)).collect()).collect();
        let packing = Packing::new(held.iter().map(|lengths| lengths[group.me]));
        let chunks = chunks::ulysses_count(&topology.config, held.iter().map(|lengths| lengths[0]).sum());
        let (ulysses, ring, gathered_members) =
            (topology.ulysses(), topology.ring(), gathered_members(&topology.config));
        Self { ulysses, ring, held, chunks, are_common: false, gathered_members, packing }
    }

    /// Texts of these `lengths` that every member of the Ulysses group holds whole. Unlike [`whole`](Self::whole) tokens,
    /// they have their heads divided among the members.
    ///
    /// `None` if spreading them is quicker: if they are long, if the links are slow or there are chunks, or if a ring or tensor
    /// parallelism divides the work too.
    pub fn common(topology: Topology, lengths: impl IntoIterator<Item = usize>) -> Option<Self> {
        let (ulysses, ring, packing) = (topology.ulysses(), topology.ring(), Packing::new(lengths));
        let only_ulysses = ulysses.size > 1 && ring.size == 1 && topology.tensor().size == 1;
        let minds_traffic = topology.config.has_slow_links || topology.config.gathers_chunks();
        let suits = only_ulysses && !minds_traffic && packing.rows() * ulysses.size <= MOST_COMMON_TOKENS;
        let held =
            |rows: Range<usize>| (0..ulysses.size).map(|own| if own == ulysses.me { rows.len() } else { 0 }).collect();
        suits.then(|| Self {
            ulysses,
            ring,
            held: packing.sequences().map(held).collect(),
            chunks: 1,
            are_common: true,
            gathered_members: 0,
            packing,
        })
    }

    /// The ranks that all hold these tokens, if they are [common](Self::common).
    pub fn common_to(&self) -> Option<Group> {
        self.are_common.then_some(self.ulysses)
    }

    /// One sequence that every rank has whole, such as a prompt.
    pub fn whole(length: usize) -> Self {
        Self::all_whole([length])
    }

    /// Any number of sequences that every rank has whole, such as the windows of a picture.
    pub fn all_whole(lengths: impl IntoIterator<Item = usize>) -> Self {
        Self::spread(Topology::SINGLE, lengths.into_iter().map(|length| [length]))
    }

    /// Whether the ranks work in chunks, and so [gather](crate::attend_gathered) each other's tokens for attention.
    pub fn are_chunked(&self) -> bool {
        self.chunks > 1
    }

    /// This rank's rows of each chunk.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        chunks::cut(self.packing.rows(), self.chunks)
    }

    /// The rows of a member of the Ulysses group.
    pub(crate) fn packing_of(&self, member: usize) -> Packing {
        Packing::new((0..self.sequences()).map(|sequence| self.held(sequence, self.ring.me, member)))
    }

    /// Those of them that make up one chunk.
    pub(crate) fn chunk_of(&self, member: usize, chunk: usize) -> Range<usize> {
        chunks::cut(self.packing_of(member).rows(), self.chunks).nth(chunk).expect("all members have as many chunks")
    }

    /// How many of a sequence's tokens the rank at these places in the two groups holds.
    pub(crate) fn held(&self, sequence: usize, ring: usize, ulysses: usize) -> usize {
        self.held[sequence][ring * self.ulysses.size + ulysses]
    }

    pub(crate) fn sequences(&self) -> usize {
        self.held.len()
    }
}
