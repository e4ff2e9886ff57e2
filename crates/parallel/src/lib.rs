//! Every kind of parallelism, written once over a [`Backend`](omni_backend::Backend) and a
//! [`Transport`](omni_backend::Transport), so that CPU tests run the very code that GPUs run.
//!
//! No mode changes the picture: each computes what one rank would, up to rounding. Heads, tokens, features and rows are
//! [`split`] unevenly when they do not divide, and a rank's share may be empty. One rank is the same code with groups of
//! one, in which nothing is exchanged or copied.

mod all_reduce;
mod all_to_all;
mod arriving;
mod attention;
mod chunks;
mod common_text;
mod gathered;
mod gauge;
mod head_matrix;
mod heads;
mod planner;
mod qkv;
mod rank;
mod returning;
mod ring;
mod solo;
mod strip;
mod tiles;
mod tokens;
mod topology;

pub use all_reduce::EnclosedSum;
pub use arriving::Arriving;
pub use attention::{AttentionInput, HeadLayout, attend};
pub use common_text::{CommonText, FillText, attend_with_common_text};
pub use gathered::{GatheredInput, SharedChunk, attend_gathered, gather_rotations};
pub use gauge::{Cluster, Gauge, LinkFault, Route, matrix_rate};
pub use heads::Heads;
pub use planner::{Estimate, Hardware, Link, PlannedJob, check, plan, three_digits, why_best};
pub use qkv::QkvLayer;
pub use rank::{ExchangeId, Rank, Share};
pub use strip::Strip;
pub use tiles::{Scaling, Tiling, run_tiles};
pub use tokens::Tokens;
pub use topology::{Group, Topology, split};

#[cfg(test)]
mod tests;
