//! Adapters (LoRA): small files that change what a model draws, and that each job may choose for itself.

use serde::{Deserialize, Serialize};

/// Names one version of one adapter's files, among all those of one server. A replaced file gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AdapterId(pub u64);

/// An adapter as one job applies it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterUse {
    /// The adapter.
    pub id: AdapterId,
    /// Multiplies the adapter's update. It is finite, and may be negative.
    pub scale: f32,
}
