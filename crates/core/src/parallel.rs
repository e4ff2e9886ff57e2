//! How a model is spread over ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The degree of each kind of parallelism. Every degree is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiffusionParallelConfig {
    /// Replicas, each a whole copy of the model that serves requests of its own.
    pub data_parallel_size: usize,
    /// 2 runs the two branches of guidance on two groups of ranks.
    pub cfg_parallel_size: usize,
    /// Ranks that split the tokens and pass keys and values round a ring.
    pub ring_degree: usize,
    /// Ranks that split the tokens, and exchange them for a share of the heads in attention.
    pub ulysses_degree: usize,
    /// Ranks that split the weights.
    pub tensor_parallel_size: usize,
    /// How many of a replica's ranks share the decoding of an image.
    pub vae_patch_parallel_size: usize,
    /// Whether large images are decoded in overlapping tiles, as diffusers' `enable_tiling` does.
    pub vae_use_tiling: bool,
    /// Whether a replica's ranks each draw images of their own while the queue is long. The degrees are then the layout
    /// of a job that is spread over the replica. Every rank needs all the weights, so there is no tensor parallelism.
    pub adaptive: bool,
    /// A rank cuts its tokens into a chunk for every so many, so that one chunk travels while the next is computed.
    /// 0 forbids chunks. `None` leaves the choice to the planner, and until it has chosen there are none.
    pub chunk_tokens: Option<usize>,
    /// Whether the planner found Ulysses' links slower than NVLink, so that saving work must not cost traffic.
    pub has_slow_links: bool,
}

impl DiffusionParallelConfig {
    /// One rank.
    pub const SINGLE: Self = Self {
        data_parallel_size: 1,
        cfg_parallel_size: 1,
        ring_degree: 1,
        ulysses_degree: 1,
        tensor_parallel_size: 1,
        vae_patch_parallel_size: 1,
        vae_use_tiling: false,
        adaptive: false,
        chunk_tokens: None,
        has_slow_links: false,
    };

    /// The ranks that work on one image together.
    pub fn replica_ranks(&self) -> usize {
        self.cfg_parallel_size * self.ring_degree * self.ulysses_degree * self.tensor_parallel_size
    }

    /// The ranks of all replicas.
    pub fn ranks(&self) -> usize {
        self.data_parallel_size * self.replica_ranks()
    }

    /// Whether the members of a Ulysses group work in chunks, in a pass that has enough tokens. They then gather each other's
    /// tokens, which among more than four would take far more traffic and memory than an all-to-all.
    pub fn gathers_chunks(&self) -> bool {
        self.chunk_tokens > Some(0) && (2..=4).contains(&self.ulysses_degree)
    }

    /// Whether Ulysses or tensor parallelism works in chunks, in a pass that has enough tokens.
    pub fn has_chunks(&self) -> bool {
        self.gathers_chunks() || self.chunk_tokens > Some(0) && self.tensor_parallel_size > 1
    }

    /// The layout of a rank that draws an image by itself.
    pub fn solo(&self) -> Self {
        Self { vae_use_tiling: self.vae_use_tiling, ..Self::SINGLE }
    }
}

/// The flags that ask for the layout. The VAE's degree is named only where it is not the default, a whole replica.
impl fmt::Display for DiffusionParallelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let degrees = [
            ("-dp", self.data_parallel_size, 1),
            ("--cfg-parallel-size", self.cfg_parallel_size, 1),
            ("--usp", self.ulysses_degree, 1),
            ("--ring", self.ring_degree, 1),
            ("-tp", self.tensor_parallel_size, 1),
            ("--vae-patch-parallel-size", self.vae_patch_parallel_size, self.replica_ranks()),
        ];
        let named = degrees.iter().filter(|(_, degree, default)| degree != default);
        let mut flags: Vec<String> = named.map(|(flag, degree, _)| format!("{flag} {degree}")).collect();
        flags.extend(self.adaptive.then(|| "--adaptive".into()));
        flags.extend(self.vae_use_tiling.then(|| "--vae-use-tiling".into()));
        f.write_str(if flags.is_empty() { "one rank".into() } else { flags.join(" ") }.as_str())
    }
}

/// The thread blocks that NCCL is allowed on a rank with so many `peers`. Each holds a multiprocessor during an exchange.
pub fn nccl_blocks(peers: usize, over_pcie: bool) -> usize {
    const MOST: usize = 16;
    // Over PCIe, NCCL opens two channels to a peer and runs a block for each. Its channels come in powers of two.
    if over_pcie { (2 * peers).next_power_of_two().min(MOST) } else { MOST }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pcie_reserves_multiprocessors_only_for_the_channels_that_it_has() {
        assert_eq!([1, 2, 3, 7, 15].map(|peers| nccl_blocks(peers, true)), [2, 4, 8, 16, 16]);
        assert_eq!(nccl_blocks(1, false), 16);
    }
}
