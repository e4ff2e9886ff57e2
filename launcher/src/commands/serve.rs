//! `serve`: the port first, then the model, then the worker, so that the quickest failures come first.
//!
//! However it ends, every request that was accepted is answered before the process exits.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use omni_gateway::{Service, http};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::cli::Serve;
use crate::workers::{Launch, Workers};

/// How long the last replies have to reach their clients, once no more work will be done.
const REPLY_GRACE: Duration = Duration::from_secs(3);

pub async fn run(args: Serve) -> Result<()> {
    let mut signals = Signals::listen()?;
    let listener = bind(&args.host, args.port).await?;
    writeln!(io::stdout(), "Listening on http://{}", listener.local_addr()?).ok();

    let root = args.engine.model.clone();
    let names = if args.served_model_name.is_empty() { vec![root.clone()] } else { args.served_model_name.clone() };
    let settings = http::Settings { names: names.clone(), root, api_keys: args.api_key.clone() };
    let (publish, service) = watch::channel(None);
    let gateway = Gateway::spawn(listener, settings, service);

    // When this is dropped, so is `publish`, which releases any requests that are still waiting for a service.
    let start = async {
        let publish = publish;
        let launch = Launch::prepare(&args.engine, names).await?;
        let workers = launch.start(args.max_queue as usize, Some(launch.warm_up_job())).await?;
        let service = Service { offer: launch.offer, orchestrator: workers.orchestrator.clone() };
        publish.send_replace(Some(Arc::new(service)));
        Ok(workers)
    };
    let started = tokio::select! {
        started = start => started.map(Some),
        () = signals.next() => Ok(None),
    };
    let outcome = match started {
        Ok(Some(mut workers)) => {
            let patience = Duration::from_secs(args.shutdown_timeout.into());
            let outcome = serve(&mut workers, &gateway, &mut signals, patience).await;
            workers.stop().await;
            outcome
        }
        never_started => never_started.map(drop),
    };
    timeout(REPLY_GRACE, gateway.drain()).await.ok();
    outcome
}

/// Returns when the worker fails, or after a signal once the requests under way are done.
async fn serve(workers: &mut Workers, gateway: &Gateway, signals: &mut Signals, patience: Duration) -> Result<()> {
    let drained = async {
        signals.next().await;
        tracing::info!("finishing the requests under way; signal again to abandon them");
        tokio::select! {
            () = gateway.drain() => {}
            () = signals.next() => {}
            () = sleep(patience) => tracing::warn!("abandoning the requests that outlasted --shutdown-timeout"),
        }
    };
    tokio::select! {
        error = workers.failure() => Err(error),
        () = drained => Ok(()),
    }
}

async fn bind(host: &str, port: u16) -> Result<TcpListener> {
    TcpListener::bind((host, port)).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("port {port} on {host} is in use; stop what holds it, or choose another --port")
        }
        _ => anyhow!("cannot listen on {host}, port {port}: {error}; check --host and --port"),
    })
}

/// The HTTP server's task. The flag asks it to drain, and the channel closes when it has.
struct Gateway(watch::Sender<bool>);

impl Gateway {
    fn spawn(listener: TcpListener, settings: http::Settings, service: watch::Receiver<Option<Arc<Service>>>) -> Self {
        let (draining, running) = watch::channel(false);
        let mut asked = running.clone();
        tokio::spawn(async move {
            let shutdown = async move { drop(asked.wait_for(|draining| *draining).await) };
            if let Err(error) = http::serve(listener, settings, service, shutdown).await {
                tracing::warn!("the HTTP server stopped: {error}");
            }
            drop(running);
        });
        Self(draining)
    }

    /// Closes the port, and waits for the open requests to be answered.
    async fn drain(&self) {
        self.0.send_replace(true);
        self.0.closed().await;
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
