//! The public API, `omni.v1`.

#![allow(missing_docs)]

tonic::include_proto!("omni.v1");

/// The encoded `FileDescriptorSet`, for the reflection service.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/omni.v1.bin"));
