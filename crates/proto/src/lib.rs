//! The code generated from `proto/`, and its conversions to and from the plain types of `omni_core`.
//!
//! Only the two ends of a connection see these types.

pub mod connection;
mod convert;
pub mod public;

pub use convert::Malformed;

/// The protocol between the orchestrator and its workers.
#[allow(missing_docs)]
pub mod worker {
    tonic::include_proto!("omni.worker.v1");

    /// The largest message in either direction. A finished image travels as one.
    pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
}
