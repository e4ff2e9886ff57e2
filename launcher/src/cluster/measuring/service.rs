//! The control port while node 0 measures. It turns the calls of nodes and gauges into [`Event`]s.

use omni_orchestrator::Roster;
use omni_proto::connection::{caller, explain};
use omni_proto::worker::cluster_server::{Cluster, ClusterServer};
use omni_proto::worker::gauges_server::{Gauges, GaugesServer};
use omni_proto::worker::{Cards, FromNode, GaugeCard, Noted, Reading, ToNode, from_node, reading};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status, Streaming};

/// Carries messages to another node.
pub type Outbox = UnboundedSender<Result<ToNode>>;

pub enum Event {
    Joined(usize, Outbox),
    /// A node has hung up, for the given cause.
    Left(usize, String),
    /// A gauge waits for everyone's cards.
    Met(GaugeCard, oneshot::Sender<Cards>),
    Read(reading::Kind),
}

#[derive(Clone)]
pub struct Service {
    pub roster: Roster,
    pub events: UnboundedSender<Event>,
}

impl Service {
    pub fn routes(self) -> Routes {
        Routes::new(ClusterServer::new(self.clone())).add_service(GaugesServer::new(self))
    }

    fn tell(&self, event: Event) -> Result<()> {
        self.events.send(event).map_err(|_| over())
    }

    /// Passes on what a node says of its gauges, until it hangs up.
    async fn relay(self, node: usize, mut messages: Streaming<FromNode>) {
        let cause = loop {
            match messages.message().await {
                Ok(Some(FromNode { kind: Some(from_node::Kind::Exited(exited)) })) => {
                    self.tell(Event::Read(reading::Kind::Failure(format!("on node {node}, {}", exited.cause)))).ok();
                }
                Ok(_) => break "it hung up".into(),
                Err(status) => break explain(&status),
            }
        };
        self.tell(Event::Left(node, cause)).ok();
        self.roster.release(node);
    }
}

/// A node that gets this tries again, and then finds the orchestrator.
fn over() -> Status {
    Status::unavailable("it has finished measuring")
}

#[tonic::async_trait]
impl Cluster for Service {
    type JoinStream = UnboundedReceiverStream<Result<ToNode>>;

    async fn join(&self, request: Request<Streaming<FromNode>>) -> Result<Response<Self::JoinStream>> {
        let (mut messages, (outbox, orders)) = (request.into_inner(), unbounded_channel());
        // A node rejoins as soon as the measurement is over, and the roster may still hold its last connection.
        if self.events.is_closed() {
            return Err(over());
        }
        let node = self.roster.welcome(&mut messages).await?;
        self.tell(Event::Joined(node, outbox)).inspect_err(|_| self.roster.release(node))?;
        tokio::spawn(self.clone().relay(node, messages));
        Ok(Response::new(UnboundedReceiverStream::new(orders)))
    }
}

#[tonic::async_trait]
impl Gauges for Service {
    async fn meet(&self, request: Request<GaugeCard>) -> Result<Response<Cards>> {
        let host = caller(&request).map(|address| address.to_string()).unwrap_or_default();
        let (mut gauge, (reply, cards)) = (request.into_inner(), oneshot::channel());
        gauge.card.get_or_insert_default().host = host;
        self.tell(Event::Met(gauge, reply))?;
        cards.await.map(Response::new).map_err(|_| over())
    }

    async fn report(&self, request: Request<Reading>) -> Result<Response<Noted>> {
        // What is reported after the end is of no use, and no fault of the gauge's.
        if let Some(kind) = request.into_inner().kind {
            self.tell(Event::Read(kind)).ok();
        }
        Ok(Response::new(Noted {}))
    }
}

#[cfg(test)]
mod tests {
    use omni_proto::connection;
    use omni_proto::worker::JoinRequest;
    use omni_proto::worker::cluster_client::ClusterClient;
    use tokio_stream::StreamExt;
    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn a_node_that_rejoins_at_once_is_not_taken_for_a_second_one() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (events, mut inbox)) = (listener.local_addr().unwrap(), unbounded_channel());
        let service = Service { roster: Roster::new(2, Default::default()), events };
        tokio::spawn(connection::serve(listener, "ours".into(), service.routes()));
        let join = async || {
            let kind = Some(from_node::Kind::Join(JoinRequest { node_rank: 1, ..Default::default() }));
            let messages = tokio_stream::once(FromNode { kind }).chain(tokio_stream::pending());
            ClusterClient::new(connection::dial(address, "ours").await.unwrap()).join(messages).await
        };
        let _first = join().await.unwrap();
        assert_eq!(join().await.unwrap_err().code(), Code::AlreadyExists);
        inbox.close();
        assert_eq!(join().await.unwrap_err().code(), Code::Unavailable);
    }
}
