//! The gRPC transport: `omni.v1.ImageService`, with the standard health and reflection services.
//!
//! Only the first needs the API key, as only `/v1` does over HTTP.

mod convert;
mod health;
mod images;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::middleware::from_fn;
use futures_util::StreamExt;
use omni_proto::public::DESCRIPTORS;
use omni_proto::public::image_service_server::ImageServiceServer;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tonic::Request;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use self::health::Health;
use self::images::Images;
use crate::gateway::{MAX_REQUEST_BYTES, MAX_SILENCE};
use crate::{Gateway, request_id};

/// Pings find the clients that vanished without closing, whose jobs would otherwise run on.
const PING_INTERVAL: Duration = Duration::from_secs(60);
/// The length of what opens every HTTP/2 connection.
const PREFACE_BYTES: usize = 24;

/// Serves until `shutdown` completes and the calls under way have been answered.
pub async fn serve(gateway: Arc<Gateway>, listener: TcpListener, shutdown: impl Future<Output = ()>) -> io::Result<()> {
    let images = ImageServiceServer::new(Images(gateway.clone())).max_decoding_message_size(MAX_REQUEST_BYTES);
    let keeper = gateway.clone();
    let images = InterceptedService::new(images, move |request: Request<()>| {
        keeper.authorize(request.metadata().get("authorization").map(|value| value.as_encoded_bytes()))?;
        Ok(request)
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let health = Health::new().await;
    let routes = Routes::new(images)
        .add_service(health.service())
        .add_service(reflection().build_v1().map_err(io::Error::other)?)
        .add_service(reflection().build_v1alpha().map_err(io::Error::other)?);
    let routes = Routes::from(routes.into_axum_router().layer(from_fn(request_id::identify)));

    // The drain would wait for a handshake that never comes, so tonic gets only the connections that have sent theirs.
    let spoken = |connection: io::Result<TcpStream>| async { timeout(MAX_SILENCE, await_preface(connection?)).await? };
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true)).map(spoken).buffer_unordered(usize::MAX);
    let server = Server::builder().http2_keepalive_interval(Some(PING_INTERVAL)).add_routes(routes);
    server.serve_with_incoming_shutdown(incoming, health.report(&gateway, shutdown)).await.map_err(io::Error::other)
}

async fn await_preface(connection: TcpStream) -> io::Result<TcpStream> {
    // Peeking returns at once while any byte is there, so the rest must be polled for.
    while (1..PREFACE_BYTES).contains(&connection.peek(&mut [0; PREFACE_BYTES]).await?) {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(connection)
}
