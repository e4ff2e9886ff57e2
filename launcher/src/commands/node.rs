//! `serve` on a node other than 0: workers, and a port that answers only probes.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::cli::Serve;
use crate::cluster::{Launch, Member};
use crate::port;
use crate::signals::Signals;

pub async fn run(args: Serve) -> Result<()> {
    args.nodes.check()?;
    let mut signals = Signals::listen()?;
    // Every node speaks TLS if node 0 does, so that one probe suits them all.
    let tls = args.tls.load()?;
    let listener = port::bind(&args.host, args.port, "--port").await?;
    crate::model::check_name(&args.engine.model)?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    writeln!(io::stdout(), "Listening on {scheme}://{}", listener.local_addr()?).ok();
    let (ready, leave) = (watch::Sender::new(false), watch::Sender::new(false));
    let probes = Router::new().route("/live", get(())).route("/health", get(health)).with_state(ready.subscribe());
    tokio::spawn(omni_gateway::http::serve_routes(probes, listener, tls, std::future::pending()));

    let defaults = args.defaults.fields();
    let launch = tokio::select! {
        launch = Launch::prepare(&args.engine, &args.nodes, &defaults) => launch?.serving(),
        () = signals.next() => return Ok(()),
    };
    let (_, sample) = super::serve::request_defaults(&args, &launch.offer(Vec::new()))?;
    let launch = launch.with_room_for_cache(sample.job());
    let member = Member { launch, ready, leaving: leave.subscribe() };
    let forced_to_leave = async {
        signals.next().await;
        tracing::info!("leaving once the requests under way are done; signal again to leave now");
        leave.send_replace(true);
        timeout(Duration::from_secs(args.shutdown_timeout.into()), signals.next()).await.ok();
    };
    tokio::select! {
        outcome = member.run() => outcome,
        () = forced_to_leave => Ok(()),
    }
}

async fn health(State(ready): State<watch::Receiver<bool>>) -> (StatusCode, Json<Value>) {
    if *ready.borrow() {
        (StatusCode::OK, Json(json!({"status": "healthy"})))
    } else {
        let reason = "not part of a cluster that can serve";
        (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "unhealthy", "reason": reason})))
    }
}
