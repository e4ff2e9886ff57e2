//! The public API: thin transports over one request path.
//!
//! An [`ImageRequest`] is what a client asked for. [`Offer::plan`] checks it and settles every default and seed,
//! [`generate`] runs the [`Plan`] and compresses the pictures, and a transport puts the result on the wire. The
//! gateway never touches a device, so no fault there can take it down.

mod encode;
mod error;
mod gateway;
mod generation;
pub mod grpc;
pub mod http;
mod request;

pub use encode::Format;
pub use error::Error;
pub use gateway::{Gateway, Settings};
pub use generation::{Generation, Picture, Service, generate};
pub use request::{ExtraParams, ImageRequest, Normalization, Offer, Plan};
