//! GPU memory, and the ways that values get into it.

mod arena;
mod free_list;
mod slabs;
mod staging;
mod tally;
pub(crate) mod weight_buffer;
mod weights;

pub(crate) use arena::{Allocation, Arena};
pub(crate) use staging::Staging;
pub(crate) use tally::WeightTally;
pub(crate) use weights::load_weights;

/// What cuBLASLt and cuDNN like every operand to be aligned to, in bytes.
const ALIGNMENT: usize = 256;
