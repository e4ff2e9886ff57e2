//! `serve`: binds the ports, then finds the model, then starts the workers, so that the quickest failures come first.
//!
//! However it ends, every request that was accepted is answered before the process exits.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use omni_gateway::{Offer, RequestFields, Service, ValidRequest};
use tokio::time::{sleep, timeout};

use crate::cli::Serve;
use crate::cluster::{Launch, Master};
use crate::frontend::Frontend;
use crate::signals::Signals;

/// How long the last replies have to reach their clients, once no more work will be done.
const REPLY_GRACE: Duration = Duration::from_secs(3);

pub async fn run(args: Serve) -> Result<()> {
    let mut signals = Signals::listen()?;
    let root = &args.engine.model;
    let names = if args.served_model_name.is_empty() { vec![root.clone()] } else { args.served_model_name.clone() };
    if let Some((name, _)) =
        args.engine.adapters.lora_modules.iter().find(|(name, _)| name == "default" || names.contains(name))
    {
        bail!("--lora-modules: `{name}` means the model itself in a request; give the adapter another name");
    }
    let (frontend, publisher) = Frontend::start(&args, names.clone()).await?;

    // When this is dropped, so is `publisher`, which releases any requests that are still waiting for a service.
    let start = async {
        let launch = Launch::prepare(&args.engine, &args.nodes, &args.defaults.fields()).await?.serving();
        let offer = launch.offer(names);
        let (defaults, mut sample) = request_defaults(&args, &offer)?;
        offer.find_adapters(&mut sample).await.context("--default-sampling-params")?;
        let launch = launch.with_room_for_cache(sample.job());
        let master = Master::start(&launch, args.max_queue as usize, Some(launch.warm_up_job())).await?;
        publisher.publish(Service { offer, defaults, orchestrator: master.orchestrator.clone() });
        Ok(master)
    };
    let started = tokio::select! {
        started = start => started.map(Some),
        () = signals.next() => Ok(None),
    };
    let outcome = match started {
        Ok(Some(master)) => {
            let shutdown_timeout = Duration::from_secs(args.shutdown_timeout.into());
            let outcome = serve(&master, &frontend, &mut signals, shutdown_timeout).await;
            master.stop().await;
            outcome
        }
        never_started => never_started.map(drop),
    };
    timeout(REPLY_GRACE, frontend.drain()).await.ok();
    frontend.stop_traces().await;
    outcome
}

/// The server's defaults for requests, once they are known to suit the model, and the request that has only a prompt.
pub(super) fn request_defaults(args: &Serve, offer: &Offer) -> Result<(RequestFields, ValidRequest)> {
    let defaults = args.defaults.fields();
    let request = offer.validate_defaults(&defaults).map_err(|error| {
        let flag = args.defaults.flag_of(error.field().unwrap_or_default());
        anyhow::Error::from(error).context(flag)
    })?;
    for warning in &request.warnings {
        let field = warning.field().and_then(|path| path.split('.').next()).unwrap_or_default();
        tracing::warn!("{}: in a request with only a prompt, {warning}", args.defaults.flag_of(field));
    }
    args.defaults.warn_if_unused(request.job());
    Ok((defaults, request))
}

/// Returns when the orchestrator gives up, or after a signal once the requests under way are done.
async fn serve(master: &Master, frontend: &Frontend, signals: &mut Signals, shutdown_timeout: Duration) -> Result<()> {
    let drained = async {
        signals.next().await;
        tracing::info!("finishing the requests under way; signal again to abandon them");
        tokio::select! {
            () = frontend.drain() => {}
            () = signals.next() => {}
            () = sleep(shutdown_timeout) => tracing::warn!("abandoning the requests that outlasted --shutdown-timeout"),
        }
    };
    tokio::select! {
        error = master.failure() => Err(error),
        () = drained => Ok(()),
    }
}
