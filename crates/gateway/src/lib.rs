//! The public API: thin transports over one request path.
//!
//! A transport turns its wire format into an [`ImageRequest`] and hands it to the [`Gateway`]. There [`Offer::plan`]
//! checks it and settles every default and seed, the orchestrator takes the [`Plan`]'s jobs, and what comes back is
//! compressed, counted and logged. The transport puts that on the wire. Dropping any of it cancels the jobs.
//!
//! The gateway never touches a device, so no fault there can take it down.

mod encode;
mod error;
mod gateway;
mod generation;
pub mod grpc;
pub mod http;
mod metrics;
mod request;
mod request_id;
mod run;

pub use encode::Format;
pub use error::Error;
pub use gateway::{Gateway, Service, Settings};
pub use generation::{Generation, Picture, generate};
pub use request::{ExtraParams, ImageRequest, Normalization, Offer, Plan};
