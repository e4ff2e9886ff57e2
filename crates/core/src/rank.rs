//! Names for worker processes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One run of one rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RankId {
    /// Its replica.
    pub replica: usize,
    /// Its place in the replica.
    pub rank: usize,
    /// How often the replica had been restarted when the process was started.
    pub epoch: u64,
}

/// The first replica, which is usually the only one, goes unnamed.
impl fmt::Display for RankId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.replica {
            0 => write!(f, "rank {}", self.rank),
            replica => write!(f, "rank {} of replica {replica}", self.rank),
        }
    }
}
