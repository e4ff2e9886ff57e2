//! The code generated from `proto/`, and its conversions to and from the plain types of `omni_core`.
//!
//! Only the two ends of a connection see these types.

pub mod connection;
mod convert;
pub mod mailbox;
pub mod public;

pub use convert::Malformed;

/// The protocol between the orchestrator and its workers.
#[allow(missing_docs)]
pub mod worker {
    tonic::include_proto!("omni.worker.v1");

    /// The largest message in either direction, which is the most that gRPC can frame. A finished image travels as one,
    /// and so does a round with the pictures of all the jobs that it starts.
    pub const MAX_MESSAGE_BYTES: usize = u32::MAX as usize;
}
