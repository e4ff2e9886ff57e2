//! The connection to the orchestrator, whose end is the end of the worker.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::thread;

use omni_core::{Report, Round};
use omni_proto::worker::from_worker::Kind;
use omni_proto::worker::orchestrator_client::OrchestratorClient;
use omni_proto::worker::{FromWorker, Hello, MAX_MESSAGE_BYTES, VERSION};
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Endpoint;

use crate::reporter::Reporter;
use crate::{Error, ModelSpec, WorkerSpec, engine};

/// Serves rounds until the orchestrator ends them. The engine may still be busy then: exit without waiting for it.
///
/// Only failures of the connection are returned. All others go to the orchestrator, so the user hears of them once.
pub async fn run(spec: WorkerSpec) -> Result<(), Error> {
    let (reports, outbox) = unbounded_channel();
    let (rounds, inbox) = mpsc::channel();
    let reporter = Reporter::spawn(reports);
    thread::spawn(move || run_engine(&spec.model, inbox, &reporter));

    let hello = Hello { token: spec.token, version: VERSION.into(), rank: spec.rank };
    let outgoing = tokio_stream::once(FromWorker { kind: Some(Kind::Hello(hello)) })
        .chain(UnboundedReceiverStream::new(outbox).map(FromWorker::from));
    let endpoint = Endpoint::from_shared(format!("http://{}", spec.orchestrator)).map_err(broken)?;
    let channel = endpoint.tcp_nodelay(true).connect().await.map_err(broken)?;
    let mut client = OrchestratorClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut incoming = client.attach(outgoing).await.map_err(broken)?.into_inner();

    while let Some(round) = incoming.message().await.map_err(broken)? {
        // An engine that has stopped has said why, and the orchestrator will hang up.
        rounds.send(Round::try_from(round).map_err(broken)?).ok();
    }
    Ok(())
}

fn run_engine(model: &ModelSpec, rounds: mpsc::Receiver<Round>, reporter: &Reporter) {
    let message = match panic::catch_unwind(AssertUnwindSafe(|| engine::run(model, rounds, reporter))) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.to_string(),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
            format!("the worker panicked: {}; please report this as a bug", text.unwrap_or("no message"))
        }
    };
    reporter.send(Report::Fatal { message });
}

fn broken(error: impl ToString) -> Error {
    Error::Link(error.to_string())
}
