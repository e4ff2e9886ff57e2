//! The service that other hosts' launchers dial: it tells them the epochs, and hears of their workers' deaths.
//!
//! Losing a node fails nothing here. Its workers have connections of their own, and end with it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use omni_proto::connection::explain;
use omni_proto::worker::{
    Application, Dismissed, Exited, FromNode, Orders, ToNode, cluster_server, from_node, to_node,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Result, Streaming};

use crate::{Orchestrator, Stats, Status, Stop};

/// How often the queue is looked at for a node that waits to leave.
const LEAVING_POLL: Duration = Duration::from_millis(100);

/// The hosts that are expected, and which of them are here. Clones share it. By default there is only node 0.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    nodes: usize,
    terms: BTreeMap<String, String>,
    present: watch::Sender<BTreeSet<usize>>,
}

impl Roster {
    /// Expects nodes 1 to `nodes - 1`, each of which must state the same `terms`.
    pub fn new(nodes: usize, terms: BTreeMap<String, String>) -> Self {
        Self { nodes, terms, present: watch::Sender::default() }
    }

    /// The nodes that are expected and not connected.
    pub fn absent(&self) -> Vec<usize> {
        (1..self.nodes).filter(|node| !self.present.borrow().contains(node)).collect()
    }

    /// Waits until every node has hung up.
    pub async fn emptied(&self) {
        self.present.subscribe().wait_for(BTreeSet::is_empty).await.ok();
    }

    fn admit(&self, node: usize, terms: &HashMap<String, String>) -> Result<()> {
        let differences = self.terms.iter().filter_map(|(name, ours)| {
            let theirs = terms.get(name).map_or("unknown", String::as_str);
            (theirs != ours).then(|| format!("its {name} is `{theirs}`, and node 0's is `{ours}`"))
        });
        let differences = differences.collect::<Vec<_>>().join("; ");
        if !differences.is_empty() {
            return Err(tonic::Status::failed_precondition(format!("{differences}; start all nodes alike")));
        }
        if !(1..self.nodes).contains(&node) {
            return Err(tonic::Status::failed_precondition("there is no such --node-rank"));
        }
        if !self.present.send_if_modified(|present| present.insert(node)) {
            return Err(tonic::Status::already_exists("another node has the same --node-rank"));
        }
        Ok(())
    }
}

pub struct Nodes {
    pub orchestrator: Orchestrator,
    pub roster: Roster,
}

#[tonic::async_trait]
impl cluster_server::Cluster for Nodes {
    type JoinStream = UnboundedReceiverStream<Result<ToNode>>;

    async fn join(&self, request: Request<Streaming<FromNode>>) -> Result<Response<Self::JoinStream>> {
        let mut news = request.into_inner();
        let Some(FromNode { kind: Some(from_node::Kind::Application(application)) }) = news.message().await? else {
            return Err(tonic::Status::invalid_argument("the first message must be an application"));
        };
        let Application { node_rank, terms } = application;
        let node = node_rank as usize;
        let admitted = self.roster.admit(node, &terms);
        admitted.inspect_err(|refusal| tracing::warn!("turned away node {node}: {}", refusal.message()))?;
        tracing::info!("node {node} joined");

        let (outbox, orders) = unbounded_channel();
        let (orchestrator, present) = (self.orchestrator.clone(), self.roster.present.clone());
        tokio::spawn(async move {
            match attend(&orchestrator, node, news, &outbox).await {
                Ok(()) => tracing::info!("node {node} left"),
                Err(cause) => tracing::warn!("node {node} was lost ({cause}); start it again"),
            }
            present.send_if_modified(|present| present.remove(&node));
        });
        Ok(Response::new(UnboundedReceiverStream::new(orders)))
    }
}

/// Keeps a node informed until it hangs up, which is an error unless it was dismissed.
async fn attend(
    orchestrator: &Orchestrator,
    node: usize,
    mut news: Streaming<FromNode>,
    outbox: &UnboundedSender<Result<ToNode>>,
) -> Result<(), String> {
    // A node that has gone is noticed where its news is read.
    let tell = |kind| drop(outbox.send(Ok(ToNode { kind: Some(kind) })));
    let (mut epochs, mut status, mut leaving) = (orchestrator.epochs(), orchestrator.status(), false);
    epochs.mark_changed();
    let error = loop {
        tokio::select! {
            Ok(()) = epochs.changed() => {}
            Ok(()) = status.changed() => {}
            () = sleep(LEAVING_POLL), if leaving => {
                if let Stats { waiting: 0, running: 0, .. } = orchestrator.stats() {
                    break None;
                }
            }
            message = news.message() => match message.map_err(|status| explain(&status))?.and_then(|news| news.kind) {
                Some(from_node::Kind::Exited(Exited { id: Some(id), cause })) => {
                    orchestrator.rank_failed(id.into(), format!("on node {node}, {cause}"));
                }
                Some(from_node::Kind::Leaving(_)) => leaving = true,
                _ => return Err("it hung up".into()),
            },
        }
        let ready = match &*status.borrow_and_update() {
            Status::Stopped(Stop::Shutdown) => break None,
            Status::Stopped(fault) => break Some(fault.to_string()),
            status => *status == Status::Ready,
        };
        let epochs = (0..).zip(epochs.borrow_and_update().clone());
        let epochs = epochs.filter_map(|(replica, epoch)| Some((replica, epoch?))).collect();
        tell(to_node::Kind::Orders(Orders { epochs, ready }));
    };
    tell(to_node::Kind::Dismissed(Dismissed { error }));
    while let Ok(Some(_)) = news.message().await {}
    Ok(())
}
