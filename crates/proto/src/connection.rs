//! What every connection between Omni's own processes has: a shared token, heartbeats and wide windows.
//!
//! Heartbeats are HTTP/2 pings, which a process answers from its I/O thread however busy its device is. A call whose
//! other end is frozen, or on a host that has vanished, therefore fails within [`HEARTBEAT`] + [`SILENCE`].

use std::net::SocketAddr;
use std::time::Duration;

use constant_time_eq::constant_time_eq;
use tonic::metadata::BinaryMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Status};

/// The time between pings.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a ping may go unanswered: far longer than an overloaded host keeps a thread waiting.
pub const SILENCE: Duration = Duration::from_secs(8);

/// Wide enough for an image to cross without waiting for a window update.
const WINDOW_BYTES: u32 = 64 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const TOKEN_KEY: &str = "omni-token-bin";

/// A connection whose calls carry the token.
pub type Channel = InterceptedService<tonic::transport::Channel, Present>;

/// A server that pings its clients. Its services should be guarded by [`Demand`].
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(HEARTBEAT))
        .http2_keepalive_timeout(Some(SILENCE))
}

/// Connects to a [`server`], and pings it while a call is open.
pub async fn dial(address: SocketAddr, token: &str) -> Result<Channel, Status> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(|e| Status::from_error(e.into()))?;
    let endpoint = endpoint
        .tcp_nodelay(true)
        .connect_timeout(SILENCE)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .http2_keep_alive_interval(HEARTBEAT)
        .keep_alive_timeout(SILENCE);
    let channel = endpoint.connect().await.map_err(|error| Status::unavailable(root_cause(&error)))?;
    Ok(InterceptedService::new(channel, Present(BinaryMetadataValue::from_bytes(token.as_bytes()))))
}

/// Why a call failed, without the layers of the transport that passed it on.
pub fn explain(status: &Status) -> String {
    std::error::Error::source(status).map_or_else(|| status.message().into(), root_cause)
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Adds the token to a call.
#[derive(Clone)]
pub struct Present(BinaryMetadataValue);

impl Interceptor for Present {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert_bin(TOKEN_KEY, self.0.clone());
        Ok(request)
    }
}

/// Refuses a call that lacks this token, before any of its messages is read.
#[derive(Clone)]
pub struct Demand(pub String);

impl Interceptor for Demand {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let presented = request.metadata().get_bin(TOKEN_KEY).and_then(|token| token.to_bytes().ok());
        if presented.is_some_and(|token| constant_time_eq(&token, self.0.as_bytes())) {
            return Ok(request);
        }
        let caller = request.remote_addr().map(|address| address.ip().to_canonical());
        tracing::warn!(from = caller.map(tracing::field::display), "turned away a caller with another --cluster-token");
        Err(Status::unauthenticated("its --cluster-token is not node 0's; give every node the same one"))
    }
}
