//! The gRPC transport.

use std::sync::Arc;

use omni_proto::public::DESCRIPTORS;
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::Gateway;

/// Serves until `shutdown` completes and the calls under way have been answered.
pub async fn serve(_: Arc<Gateway>, listener: TcpListener, shutdown: impl Future<Output = ()>) -> std::io::Result<()> {
    let reflection = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    let server = Server::builder().add_service(reflection.build_v1().map_err(std::io::Error::other)?);
    server.serve_with_incoming_shutdown(TcpIncoming::from(listener), shutdown).await.map_err(std::io::Error::other)
}
