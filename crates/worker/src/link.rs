//! The connection to the orchestrator. The worker exits when it closes.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::thread;

use omni_core::Round;
use omni_proto::connection;
use omni_proto::mailbox::{self, Mailbox};
use omni_proto::worker::from_worker::Kind;
use omni_proto::worker::orchestrator_client::OrchestratorClient;
use omni_proto::worker::{FromWorker, Introduction, MAX_MESSAGE_BYTES};
use tokio::runtime::Handle;
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Request;
use tonic::metadata::MetadataValue;

use crate::adapters::Readers;
use crate::engine::Input;
use crate::rendezvous::Rendezvous;
use crate::reporter::Reporter;
use crate::{Error, WorkerSpec, engine};

/// Serves rounds until the orchestrator ends them. The engine may still be busy then: exit without waiting for it.
///
/// Only failures of the connection are returned. All others go to the orchestrator, so the user hears of them once.
pub async fn run(spec: WorkerSpec) -> Result<(), Error> {
    let (reports, outbox) = unbounded_channel();
    let outgoing = tokio_stream::once(FromWorker { kind: Some(Kind::Hello(spec.id.into())) })
        .chain(UnboundedReceiverStream::new(outbox).map(FromWorker::from));
    let channel = connection::dial(spec.orchestrator, &spec.token).await?;
    let mut orchestrator = OrchestratorClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut call = Request::new(outgoing);
    if spec.is_on_node_0 {
        call.metadata_mut().insert(mailbox::KEY, MetadataValue::from_static("wanted"));
    }
    let (headers, mut incoming, _) = orchestrator.attach(call).await?.into_parts();
    let path = headers.get(mailbox::KEY).and_then(|path| path.to_str().ok());
    let open = |path| Mailbox::open(path).inspect_err(|error| tracing::debug!("no mailbox at {path}: {error}")).ok();
    let mailbox = path.and_then(open);

    let (inputs, inbox) = mpsc::channel();
    let readers = Readers::new(spec.model.adapters.clone(), inputs.clone());
    let engines_readers = readers.clone();
    let (reporter, runtime) = (Reporter::spawn(reports), Handle::current());
    thread::spawn(move || {
        let _span = tracing::info_span!("worker", replica = spec.id.replica, rank = spec.id.rank).entered();
        let meet = |card| -> Result<_, Error> {
            let introduction = Introduction { id: Some(spec.id.into()), card: Some(card) };
            Ok(runtime.block_on(orchestrator.clone().meet(introduction))?.into_inner().cards)
        };
        let (rank, listen, master) = (spec.id.rank, spec.listen, spec.orchestrator.ip());
        let rendezvous = Rendezvous { rank, listen, master, token: &spec.token, runtime: &runtime, meet: &meet };
        report_failure(&reporter, || {
            engine::run(&spec.model, &rendezvous, inbox, &engines_readers, &reporter, mailbox)
        });
    });

    while let Some(round) = incoming.message().await? {
        let round = Round::try_from(round).map_err(|error| Error::Link(error.to_string()))?;
        let loads = round.load.clone();
        // If the engine has stopped, it has reported why, and the orchestrator will hang up.
        inputs.send(Input::Round(round)).ok();
        loads.into_iter().for_each(|load| readers.begin(load));
    }
    Ok(())
}

fn report_failure(reporter: &Reporter, engine: impl FnOnce() -> Result<(), Error>) {
    let message = match panic::catch_unwind(AssertUnwindSafe(engine)) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
            format!("the worker panicked: {}; please report this as a bug", text.unwrap_or("no message"))
        }
    };
    reporter.abort(message);
}
