//! The service that ranks dial. A connection that ends, for whatever reason, fails its replica.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use omni_core::{RankId, Report};
use omni_proto::connection::{caller, explain};
use omni_proto::mailbox::{self, Mailbox};
use omni_proto::worker::from_worker::Kind;
use omni_proto::worker::{Card, Cards, FromWorker, Introduction, Round, orchestrator_server};
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Result, Status, Streaming};

use super::rendezvous::Rendezvous;
use crate::Orchestrator;

/// A lost connection is reported only after this long. If the worker died, its supervisor then reports first, and with
/// the better explanation: the exit status.
const WAIT_FOR_EXIT_STATUS: Duration = Duration::from_millis(500);

pub struct Ranks {
    pub orchestrator: Orchestrator,
    pub rendezvous: Rendezvous,
}

#[tonic::async_trait]
impl orchestrator_server::Orchestrator for Ranks {
    type AttachStream = Pin<Box<dyn Stream<Item = Result<Round>> + Send>>;

    async fn attach(&self, request: Request<Streaming<FromWorker>>) -> Result<Response<Self::AttachStream>> {
        let wants_mailbox = request.metadata().contains_key(mailbox::KEY);
        let mut reports = request.into_inner();
        let Some(FromWorker { kind: Some(Kind::Hello(id)) }) = reports.message().await? else {
            return Err(Status::invalid_argument("the first message must be a hello"));
        };
        let id = id.into();
        let rounds = self.orchestrator.attach(id).ok_or_else(|| unexpected(id))?;
        let rounds: Self::AttachStream = Box::pin(UnboundedReceiverStream::new(rounds).map(Round::from).map(Ok));
        let (mut reply, orchestrator) = (Response::new(rounds), self.orchestrator.clone());
        let mailbox = wants_mailbox.then(|| offer_mailbox(reply.metadata_mut()));
        let mailbox =
            mailbox.and_then(|own| own.inspect_err(|error| tracing::debug!("{id} gets no mailbox: {error}")).ok());
        tokio::spawn(async move { orchestrator.rank_failed(id, relay(&orchestrator, id, reports, mailbox).await) });
        Ok(reply)
    }

    async fn meet(&self, request: Request<Introduction>) -> Result<Response<Cards>> {
        let host = caller(&request).map(|address| address.to_string()).unwrap_or_default();
        let Introduction { id: Some(id), card: Some(card) } = request.into_inner() else {
            return Err(Status::invalid_argument("an introduction needs a rank and a card"));
        };
        let id = RankId::from(id);
        if self.orchestrator.epochs().borrow().get(id.replica) != Some(&Some(id.epoch)) {
            return Err(unexpected(id));
        }
        let cards = self.rendezvous.exchange(id, Card { host, ..card }).await.ok_or_else(|| unexpected(id))?;
        Ok(Response::new(Cards { cards }))
    }
}

/// A new mailbox, whose path is put in the `headers` of a reply.
fn offer_mailbox(headers: &mut MetadataMap) -> io::Result<Arc<Mailbox>> {
    let mailbox = Mailbox::create()?;
    headers.insert(mailbox::KEY, mailbox.path()?.parse().map_err(io::Error::other)?);
    Ok(mailbox)
}

/// Passes a rank's reports on until they end, and returns why they did.
async fn relay(
    orchestrator: &Orchestrator,
    id: RankId,
    mut reports: Streaming<FromWorker>,
    mailbox: Option<Arc<Mailbox>>,
) -> String {
    let cause = loop {
        match reports.message().await {
            Ok(Some(mut message)) => {
                if let Some(mailbox) = &mailbox {
                    mailbox.collect(&mut message);
                }
                match Report::try_from(message) {
                    Ok(report) => orchestrator.report(id, report),
                    Err(error) => return format!("{id} sent a {error}"),
                }
            }
            Ok(None) => break "it hung up".into(),
            Err(status) => break explain(&status),
        }
    };
    sleep(WAIT_FOR_EXIT_STATUS).await;
    format!("the worker of {id} was lost ({cause}); check its host and the network")
}

fn unexpected(id: RankId) -> Status {
    Status::failed_precondition(format!("{id} is not expected in epoch {}", id.epoch))
}
