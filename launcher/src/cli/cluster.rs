//! The settings that say how many ranks there are, and where.

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, value_parser};
use omni_core::DiffusionParallelConfig;
use uuid::Uuid;

/// Beyond any real cluster, and small enough that the degrees' product cannot overflow.
pub const MAX_DEGREE: u64 = 1024;

pub(super) fn degree() -> RangedU64ValueParser<usize> {
    (1..=MAX_DEGREE).into()
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Parallelism")]
pub struct Parallel {
    /// The ranks of all nodes. Alone, it picks the layout; with degrees, what is left over becomes replicas
    #[arg(long, value_name = "N", value_parser = degree())]
    pub num_gpus: Option<usize>,
    /// Ranks that split the tokens, and trade them for a share of the heads in attention
    #[arg(long, visible_alias = "usp", value_name = "N", value_parser = degree())]
    pub ulysses_degree: Option<usize>,
    /// Ranks that split the tokens, and pass keys and values round a ring
    #[arg(long, visible_alias = "ring", value_name = "N", value_parser = degree())]
    pub ring_degree: Option<usize>,
    /// 2 runs the two branches of guidance side by side
    #[arg(long, value_name = "N", value_parser = degree())]
    pub cfg_parallel_size: Option<usize>,
    /// Ranks that split the weights; also -tp
    #[arg(long, aliases = ["tp", "tp-size"], value_name = "N", value_parser = degree())]
    pub tensor_parallel_size: Option<usize>,
    /// Replicas, each of which serves requests of its own; also -dp
    #[arg(long, aliases = ["dp", "dp-size"], value_name = "N", value_parser = degree())]
    pub data_parallel_size: Option<usize>,
    /// Spread an image over a replica's ranks while the queue is short, and give each rank its own while it is long.
    /// With `=false`, --num-gpus never picks that
    #[arg(long)]
    pub adaptive: Option<bool>,
    /// With --usp 2 to 4, or -tp, make a chunk of every N tokens, and send one while computing the next; 0 for no
    /// chunks [default: what suits the links]
    #[arg(long, value_name = "N")]
    pub chunk_tokens: Option<usize>,
    /// Ranks that share the decoding of an image [default: all of a replica's]
    #[arg(long, value_name = "N", value_parser = degree())]
    pub vae_patch_parallel_size: Option<usize>,
    /// Decode large images in overlapping tiles, as diffusers' enable_tiling does
    #[arg(long)]
    pub vae_use_tiling: bool,
}

impl Parallel {
    fn replica_degrees(&self) -> [Option<usize>; 4] {
        [self.ulysses_degree, self.ring_degree, self.cfg_parallel_size, self.tensor_parallel_size]
    }

    /// Whether any degree within a replica is given.
    pub fn shapes_replica(&self) -> bool {
        self.replica_degrees().iter().any(Option::is_some)
    }

    /// Whether the degrees within a replica are left to the planner.
    pub fn is_automatic(&self) -> bool {
        self.num_gpus.is_some_and(|gpus| gpus > 1) && !self.shapes_replica()
    }

    pub fn asks_for_adaptive(&self) -> bool {
        self.adaptive == Some(true)
    }

    /// Whether these flags allow `layout`, given the `widest` that they do.
    pub fn allows(&self, layout: DiffusionParallelConfig, widest: DiffusionParallelConfig) -> bool {
        if !self.is_automatic() {
            return layout == widest;
        }
        self.data_parallel_size.is_none_or(|replicas| replicas == layout.data_parallel_size)
            && self.adaptive.is_none_or(|adaptive| adaptive == layout.adaptive)
    }

    /// What these flags ask for, given the `widest` layout that they allow.
    pub fn name(&self, widest: DiffusionParallelConfig) -> String {
        if !self.is_automatic() {
            return widest.to_string();
        }
        let flags = [
            Some(format!("--num-gpus {}", widest.ranks())),
            self.data_parallel_size.map(|replicas| format!("-dp {replicas}")),
            self.vae_patch_parallel_size.map(|ranks| format!("--vae-patch-parallel-size {ranks}")),
            self.adaptive.map(|is_on| if is_on { "--adaptive" } else { "--adaptive=false" }.into()),
            self.vae_use_tiling.then(|| "--vae-use-tiling".into()),
        ];
        flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// `layout`, with the chunks and the decoding that these flags ask for.
    pub fn complete(&self, layout: DiffusionParallelConfig) -> DiffusionParallelConfig {
        let vae_patch_parallel_size = self.vae_patch_parallel_size.unwrap_or(layout.replica_ranks());
        let Self { vae_use_tiling, chunk_tokens, .. } = *self;
        DiffusionParallelConfig { vae_patch_parallel_size, vae_use_tiling, chunk_tokens, ..layout }
    }

    /// The flags that ask for exactly `layout`.
    pub fn stating(layout: DiffusionParallelConfig) -> Self {
        Self {
            num_gpus: None,
            ulysses_degree: Some(layout.ulysses_degree),
            ring_degree: Some(layout.ring_degree),
            cfg_parallel_size: Some(layout.cfg_parallel_size),
            tensor_parallel_size: Some(layout.tensor_parallel_size),
            data_parallel_size: Some(layout.data_parallel_size),
            adaptive: Some(layout.adaptive),
            chunk_tokens: layout.chunk_tokens,
            vae_patch_parallel_size: Some(layout.vae_patch_parallel_size),
            vae_use_tiling: layout.vae_use_tiling,
        }
    }

    /// Whether more than one rank is asked for.
    pub fn is_several(&self) -> bool {
        self.replica_degrees().into_iter().chain([self.data_parallel_size, self.num_gpus]).flatten().any(|n| n > 1)
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Several hosts")]
pub struct Nodes {
    /// How many hosts share the ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = degree())]
    pub nnodes: usize,
    /// This host's number. Node 0 takes the requests, and the others only run workers
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub node_rank: usize,
    /// Node 0's name or address, as the others reach it
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    pub master_addr: String,
    /// The port on which node 0 meets the others
    #[arg(long, value_name = "PORT", default_value_t = 29500, value_parser = value_parser!(u16).range(1..))]
    pub master_port: u16,
    /// A secret that all nodes share. OMNI_CLUSTER_TOKEN keeps it from other users
    #[arg(long, value_name = "TOKEN", value_parser = super::secret::parse)]
    pub cluster_token: Option<String>,
}

impl Nodes {
    /// One host, which has no use for the master's address.
    pub const ALONE: Self =
        Self { nnodes: 1, node_rank: 0, master_addr: String::new(), master_port: 0, cluster_token: None };

    /// The cluster's secret. A single host that is given none makes its own.
    pub fn token(&self) -> String {
        self.cluster_token.clone().unwrap_or_else(|| Uuid::new_v4().to_string())
    }

    pub fn check(&self) -> Result<()> {
        let Self { nnodes, node_rank, .. } = *self;
        ensure!(node_rank < nnodes, "--node-rank {node_rank} must be less than --nnodes {nnodes}; nodes count from 0");
        ensure!(
            nnodes == 1 || self.cluster_token.is_some(),
            "several nodes need a shared secret; set OMNI_CLUSTER_TOKEN, or --cluster-token, alike on all of them"
        );
        Ok(())
    }
}
