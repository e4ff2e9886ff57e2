//! The port that ranks and nodes dial. Every call needs the token, and every connection has a heartbeat.

mod meetings;
mod nodes;
mod ranks;

use omni_proto::connection::{self, Demand};
use omni_proto::worker::MAX_MESSAGE_BYTES;
use omni_proto::worker::cluster_server::ClusterServer;
use omni_proto::worker::orchestrator_server::OrchestratorServer;
use tokio::net::TcpListener;
use tonic::service::InterceptorLayer;
use tonic::transport::server::TcpIncoming;

use self::meetings::Meetings;
use self::nodes::Nodes;
pub use self::nodes::Roster;
use self::ranks::Ranks;
use crate::{Config, Orchestrator, Stop};

pub async fn serve(orchestrator: Orchestrator, config: Config, listener: TcpListener) {
    let ranks = Ranks { orchestrator: orchestrator.clone(), meetings: Meetings::new(config.ranks) };
    let nodes = Nodes { orchestrator: orchestrator.clone(), roster: config.roster };
    let served = connection::server()
        .layer(InterceptorLayer::new(Demand(config.token)))
        .add_service(OrchestratorServer::new(ranks).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(ClusterServer::new(nodes))
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    if let Err(error) = served.await {
        orchestrator.stop(Stop::Fault(format!("the workers' port failed: {error}")));
    }
}

#[cfg(test)]
mod tests;
