//! `serve`: the ports first, then the model, then the worker, so that the quickest failures come first.
//!
//! However it ends, every request that was accepted is answered before the process exits.

use std::io;
use std::time::Duration;

use anyhow::Result;
use omni_gateway::Service;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::cli::Serve;
use crate::frontend::Frontend;
use crate::workers::{Launch, Workers};

/// How long the last replies have to reach their clients, once no more work will be done.
const REPLY_GRACE: Duration = Duration::from_secs(3);

pub async fn run(args: Serve) -> Result<()> {
    let mut signals = Signals::listen()?;
    let root = &args.engine.model;
    let names = if args.served_model_name.is_empty() { vec![root.clone()] } else { args.served_model_name.clone() };
    let (frontend, publisher) = Frontend::start(&args, names.clone()).await?;

    // When this is dropped, so is `publisher`, which releases any requests that are still waiting for a service.
    let start = async {
        let launch = Launch::prepare(&args.engine, names).await?;
        let workers = launch.start(args.max_queue as usize, Some(launch.warm_up_job())).await?;
        publisher.publish(Service { offer: launch.offer, orchestrator: workers.orchestrator.clone() });
        Ok(workers)
    };
    let started = tokio::select! {
        started = start => started.map(Some),
        () = signals.next() => Ok(None),
    };
    let outcome = match started {
        Ok(Some(mut workers)) => {
            let patience = Duration::from_secs(args.shutdown_timeout.into());
            let outcome = serve(&mut workers, &frontend, &mut signals, patience).await;
            workers.stop().await;
            outcome
        }
        never_started => never_started.map(drop),
    };
    timeout(REPLY_GRACE, frontend.drain()).await.ok();
    outcome
}

/// Returns when the worker fails, or after a signal once the requests under way are done.
async fn serve(workers: &mut Workers, frontend: &Frontend, signals: &mut Signals, patience: Duration) -> Result<()> {
    let drained = async {
        signals.next().await;
        tracing::info!("finishing the requests under way; signal again to abandon them");
        tokio::select! {
            () = frontend.drain() => {}
            () = signals.next() => {}
            () = sleep(patience) => tracing::warn!("abandoning the requests that outlasted --shutdown-timeout"),
        }
    };
    tokio::select! {
        error = workers.failure() => Err(error),
        () = drained => Ok(()),
    }
}

/// SIGTERM and SIGINT, which mean the same.
struct Signals([Signal; 2]);

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
