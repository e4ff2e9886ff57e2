//! The service that other hosts' launchers dial. It sends them the epochs, and they report their workers' deaths.
//!
//! Losing a node fails no replica here: its workers have connections of their own, which end with it. But a node that
//! stays away for `--init-timeout` stops the orchestrator.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use omni_proto::connection::explain;
use omni_proto::worker::{
    Dismissed, Exited, FromNode, JoinRequest, Orders, ToNode, cluster_server, from_node, to_node,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Result, Streaming};

use crate::{Orchestrator, Stats, Status, Stop};

/// How often the queue is checked while a node waits for it to empty, in order to leave.
const LEAVING_POLL: Duration = Duration::from_millis(100);

/// The hosts that are expected, and which of them are connected. Clones share it. By default there is only node 0.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    nodes: usize,
    settings: BTreeMap<String, String>,
    layout: String,
    present: watch::Sender<BTreeSet<usize>>,
}

impl Roster {
    /// Expects nodes 1 to `nodes - 1`, each of which must have the same `settings`.
    pub fn new(nodes: usize, settings: BTreeMap<String, String>) -> Self {
        Self { nodes, settings, ..Self::default() }
    }

    /// The same, with the `layout` that each node is told as it joins.
    pub fn with_layout(self, layout: String) -> Self {
        Self { layout, ..self }
    }

    /// Reads the first message of a node's call, and admits the node or turns it away. Returns its number.
    pub async fn welcome(&self, messages: &mut Streaming<FromNode>) -> Result<usize> {
        let Some(FromNode { kind: Some(from_node::Kind::Join(join)) }) = messages.message().await? else {
            return Err(tonic::Status::invalid_argument("the first message must be a JoinRequest"));
        };
        let JoinRequest { node_rank, settings } = join;
        let node = node_rank as usize;
        let admitted = self.admit(node, &settings);
        admitted.inspect_err(|refusal| tracing::warn!("turned away node {node}: {}", refusal.message()))?;
        Ok(node)
    }

    /// Notes that a node has hung up, so that it may join again.
    pub fn release(&self, node: usize) {
        self.present.send_if_modified(|present| present.remove(&node));
    }

    /// The nodes that are expected and not connected.
    pub fn absent(&self) -> Vec<usize> {
        (1..self.nodes).filter(|node| !self.present.borrow().contains(node)).collect()
    }

    /// Waits until every node has hung up.
    pub async fn emptied(&self) {
        self.present.subscribe().wait_for(BTreeSet::is_empty).await.ok();
    }

    fn admit(&self, node: usize, settings: &HashMap<String, String>) -> Result<()> {
        let mut differing: Vec<_> =
            self.settings.iter().filter(|&(name, ours)| settings.get(name) != Some(ours)).collect();
        // A node with another command or version lacks many settings. Those are listed only if nothing else differs.
        if differing.iter().any(|&(name, _)| settings.contains_key(name)) {
            differing.retain(|&(name, _)| settings.contains_key(name));
        }
        let differences = differing.into_iter().map(|(name, ours)| {
            let theirs = settings.get(name).map_or("unknown", String::as_str);
            format!("its {name} is `{theirs}`, and node 0's is `{ours}`")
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
    /// How long a node that was lost, or has left, has to join again.
    pub rejoin_timeout: Duration,
}

#[tonic::async_trait]
impl cluster_server::Cluster for Nodes {
    type JoinStream = UnboundedReceiverStream<Result<ToNode>>;

    async fn join(&self, request: Request<Streaming<FromNode>>) -> Result<Response<Self::JoinStream>> {
        let mut messages = request.into_inner();
        let node = self.roster.welcome(&mut messages).await?;
        tracing::info!("node {node} joined");

        let (outbox, orders) = unbounded_channel();
        outbox.send(Ok(ToNode { kind: Some(to_node::Kind::Layout(self.roster.layout.clone())) })).ok();
        let (orchestrator, roster) = (self.orchestrator.clone(), self.roster.clone());
        let rejoin_timeout = self.rejoin_timeout;
        tokio::spawn(async move {
            match serve_node(&orchestrator, node, messages, outbox).await {
                Ok(()) => tracing::info!("node {node} left"),
                Err(cause) => tracing::warn!("node {node} was lost ({cause}); start it again"),
            }
            roster.release(node);
            let mut present = roster.present.subscribe();
            if timeout(rejoin_timeout, present.wait_for(|present| present.contains(&node))).await.is_err() {
                let seconds = rejoin_timeout.as_secs_f64();
                orchestrator.stop(Stop::Fault(format!(
                    "node {node} did not come back within {seconds} s; start it again sooner, or raise --init-timeout"
                )));
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(orders)))
    }
}

/// Sends a node its orders until it hangs up. Hanging up is an error unless the node was dismissed.
async fn serve_node(
    orchestrator: &Orchestrator,
    node: usize,
    mut messages: Streaming<FromNode>,
    outbox: UnboundedSender<Result<ToNode>>,
) -> Result<(), String> {
    // A failed send needs no handling: reading from a node that has gone fails too.
    let send = |kind| drop(outbox.send(Ok(ToNode { kind: Some(kind) })));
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
            next = messages.message() => match next.map_err(|status| explain(&status))?.and_then(|next| next.kind) {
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
        send(to_node::Kind::Orders(Orders { epochs, ready }));
    };
    send(to_node::Kind::Dismissed(Dismissed { error }));
    while let Ok(Some(_)) = messages.message().await {}
    Ok(())
}
