//! The gRPC service that ranks dial. A connection that ends, for whatever reason, stops the replica.

use std::pin::Pin;

use constant_time_eq::constant_time_eq;
use omni_core::Report;
use omni_proto::worker::from_worker::Kind;
use omni_proto::worker::orchestrator_server::{self, OrchestratorServer};
use omni_proto::worker::{FromWorker, MAX_MESSAGE_BYTES, Round, VERSION};
use tokio::net::TcpListener;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::{Orchestrator, RankId, Stop};

/// Wide enough for an image to cross without waiting for a window update.
const WINDOW_BYTES: u32 = 64 << 20;
const FRAME_BYTES: u32 = 1 << 20;

pub async fn serve(orchestrator: Orchestrator, token: String, listener: TcpListener) {
    let service = OrchestratorServer::new(Link { orchestrator: orchestrator.clone(), token });
    let served = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .serve_with_incoming(
            service.max_decoding_message_size(MAX_MESSAGE_BYTES),
            TcpIncoming::from(listener).with_nodelay(Some(true)),
        );
    if let Err(error) = served.await {
        orchestrator.stop(Stop::Fault(format!("the workers' port failed: {error}")));
    }
}

struct Link {
    orchestrator: Orchestrator,
    token: String,
}

#[tonic::async_trait]
impl orchestrator_server::Orchestrator for Link {
    type AttachStream = Pin<Box<dyn Stream<Item = Result<Round, Status>> + Send>>;

    async fn attach(&self, request: Request<Streaming<FromWorker>>) -> Result<Response<Self::AttachStream>, Status> {
        let mut reports = request.into_inner();
        let Some(FromWorker { kind: Some(Kind::Hello(hello)) }) = reports.message().await? else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        if !constant_time_eq(hello.token.as_bytes(), self.token.as_bytes()) {
            return Err(Status::unauthenticated("the token is not this launch's"));
        }
        if hello.version != VERSION {
            let message = format!("the worker is version {}, and the orchestrator {VERSION}", hello.version);
            return Err(Status::failed_precondition(message));
        }
        let rank = hello.rank as usize;
        let id = RankId { replica: 0, rank, epoch: 0 };
        let rounds = self.orchestrator.attach(id);
        let rounds = rounds.ok_or_else(|| Status::failed_precondition(format!("rank {rank} is not expected")))?;

        let orchestrator = self.orchestrator.clone();
        tokio::spawn(async move { orchestrator.rank_failed(id, relay(&orchestrator, id, reports).await) });
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(rounds).map(Round::from).map(Ok))))
    }
}

/// Passes a rank's reports on until they end, and returns why they did.
async fn relay(orchestrator: &Orchestrator, id: RankId, mut reports: Streaming<FromWorker>) -> String {
    while let Ok(Some(message)) = reports.message().await {
        match Report::try_from(message) {
            Ok(report) => orchestrator.report(id, report),
            Err(error) => return format!("rank {} sent a {error}", id.rank),
        }
    }
    format!("the worker of rank {} died", id.rank)
}

#[cfg(test)]
mod tests {
    use omni_proto::worker::Hello;
    use omni_proto::worker::orchestrator_client::OrchestratorClient;
    use tonic::Code;

    use super::*;
    use crate::Config;

    #[tokio::test]
    async fn only_a_rank_of_this_launch_attaches_and_its_leaving_stops_the_replica() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let config = Config { token: "secret".into(), ..Config::default() };
        let orchestrator = Orchestrator::start(config, listener);

        let mut client = OrchestratorClient::connect(url).await.unwrap();
        let mut attach = async |token: &str, version: &str, rank| {
            let hello = Hello { token: token.into(), version: version.into(), rank };
            let messages = tokio_stream::once(FromWorker { kind: Some(Kind::Hello(hello)) });
            client.attach(messages).await.map(drop).map_err(|status| status.code())
        };
        assert_eq!(attach("other", VERSION, 0).await, Err(Code::Unauthenticated));
        assert_eq!(attach("secret", "0.0.0", 0).await, Err(Code::FailedPrecondition));
        assert_eq!(attach("secret", VERSION, 1).await, Err(Code::FailedPrecondition));
        assert_eq!(attach("secret", VERSION, 0).await, Ok(()));
        let stopped = tokio::time::timeout(std::time::Duration::from_secs(10), orchestrator.stopped());
        assert_eq!(stopped.await, Ok(Stop::Fault("the worker of rank 0 died".into())));
    }
}
