//! The public API: thin transports over one request path.
//!
//! A transport turns its wire format into [`RequestFields`] and hands them to the [`Gateway`]. There
//! [`Offer::validate`] checks them and settles every default and seed, [`Offer::find_adapters`] looks up any adapters,
//! [`ValidRequest::prepare_images`] decodes any pictures, and the orchestrator takes the jobs. The pictures that come back
//! are compressed, counted and logged. The transport then writes the reply. If the client leaves, the transport drops
//! what it holds of the request, which cancels the jobs.
//!
//! The gateway never touches a device, so no fault there can take it down.

mod adapters;
mod body;
mod budget;
mod encode;
mod error;
mod gateway;
mod generation;
pub mod grpc;
pub mod http;
mod metrics;
mod parameters;
mod refusals;
mod request;
mod request_id;
mod run;
mod store;
mod traces;

pub use adapters::Adapters;
pub use encode::Format;
pub use error::Error;
pub use gateway::{Gateway, Service, Settings};
pub use generation::{Generation, Picture, generate};
pub use request::{Delivery, Offer, RequestFields, ValidRequest, WantedAdapter, Warning};
pub use traces::{Collector, Traces};
