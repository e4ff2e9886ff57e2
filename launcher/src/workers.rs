//! Starts an orchestrator and its worker, watches them, and stops them.

use std::net::Ipv4Addr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use omni_core::{Device, Generator, Job, Size};
use omni_gateway::Offer;
use omni_orchestrator::{Budget, Config, Orchestrator, Policy, Status, Stop};
use omni_worker::{ModelSpec, WorkerSpec};
use rustix::process::Signal;
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use uuid::Uuid;

use crate::cli::{DeviceChoice, Engine};
use crate::commands::worker::SPEC_VARIABLE;
use crate::model::Checkpoint;
use crate::{device, terminal};

/// How long a worker has to exit by itself once its connection has ended.
const EXIT_GRACE: Duration = Duration::from_secs(3);

/// A model that is ready to be loaded.
pub struct Launch {
    pub offer: Offer,
    spec: ModelSpec,
    init_timeout: Duration,
}

impl Launch {
    /// Finds and checks the model, and chooses its device.
    pub async fn prepare(args: &Engine, names: Vec<String>) -> Result<Self> {
        let (model, revision) = (args.model.clone(), args.revision.clone());
        let Checkpoint { folder, info } =
            tokio::task::spawn_blocking(move || Checkpoint::find(&model, &revision)).await??;
        let device = args.device.resolve();
        let reason = if (args.device, device) == (DeviceChoice::Auto, Device::Cpu) { " (no GPU found)" } else { "" };
        tracing::info!("model {} ({}), device {device}{reason}", args.model, info.family);
        Ok(Self {
            offer: Offer { names, model: info, device, max_pixels: args.max_generated_image_size },
            spec: ModelSpec { folder, device, ordinal: 0, profile: args.profile.clone() },
            init_timeout: Duration::from_secs(args.init_timeout.into()),
        })
    }

    /// One step through every stage. On a GPU it has the default size, so that the plans for that size are made.
    pub fn warm_up_job(&self) -> Job {
        let model = &self.offer.model;
        let size = match self.offer.device {
            Device::Cuda => model.defaults.size,
            Device::Cpu => Size { width: model.size_multiple, height: model.size_multiple },
        };
        let prompt = "warm-up".into();
        Job { request: Uuid::nil(), prompt, size, steps: 1, guidance: None, seed: 0, generator: Generator::Cpu }
    }

    /// Spawns the worker. It is killed when the calling thread ends, so call this on the main one.
    pub async fn start(&self, max_queue: usize, warm_up: Option<Job>) -> Result<Workers> {
        let library_path = device::library_path(self.spec.device)?;
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot open a port for the worker")?;
        let token = Uuid::new_v4().to_string();
        let spec = WorkerSpec {
            orchestrator: listener.local_addr()?,
            token: token.clone(),
            rank: 0,
            model: self.spec.clone(),
        };

        // In a process group of its own, the worker does not get the Ctrl-C that asks the launcher to drain. In the
        // environment, the token is hidden from other users.
        let mut command = device::own_executable(library_path.as_ref())?;
        command.arg("worker").env(SPEC_VARIABLE, serde_json::to_string(&spec)?).process_group(0);
        command.stdin(Stdio::null()).stdout(std::io::stderr());
        let child = Command::from(command).kill_on_drop(true).spawn().context("cannot start the worker process")?;

        let config = Config {
            replicas: 1,
            ranks: 1,
            token,
            budget: Budget::for_model(&self.offer.model, 1),
            policy: Policy::Srpt,
            max_queue,
            warm_up,
            step_timeout: Duration::from_secs(600),
            init_timeout: self.init_timeout,
        };
        let orchestrator = Orchestrator::start(config, listener);
        tokio::spawn(follow_start_up(orchestrator.clone(), self.init_timeout));
        Ok(Workers { orchestrator, child })
    }
}

/// A running replica.
pub struct Workers {
    pub orchestrator: Orchestrator,
    child: Child,
}

impl Workers {
    /// Waits until the replica has failed and its jobs are answered, and returns the cause.
    pub async fn failure(&mut self) -> anyhow::Error {
        tokio::select! {
            _ = self.child.wait() => self.orchestrator.stop(Stop::Fault("the worker of rank 0 died".into())),
            _ = self.orchestrator.stopped() => {}
        }
        let reason = self.orchestrator.stopped().await;
        if reason.to_string().ends_with("died")
            && let Ok(Ok(status)) = timeout(EXIT_GRACE, self.child.wait()).await
        {
            return anyhow!("{reason} with {status}; {}", advice(status));
        }
        reason.into()
    }

    /// Answers any unfinished jobs with an error, and returns once the worker is gone.
    pub async fn stop(mut self) {
        self.orchestrator.stop(Stop::Shutdown);
        if timeout(EXIT_GRACE, self.child.wait()).await.is_err() {
            self.child.kill().await.ok();
        }
    }
}

fn advice(status: ExitStatus) -> &'static str {
    if status.signal() == Some(Signal::KILL.as_raw()) {
        "unless someone killed it, the system ran out of memory: add some, or lower --max-generated-image-size"
    } else {
        "see its log above, and `omni-launch doctor`"
    }
}

/// Shows the loading, and stops a replica that is not ready within `limit`.
async fn follow_start_up(orchestrator: Orchestrator, limit: Duration) {
    let (began, bar, mut status) = (Instant::now(), terminal::bytes_bar("Loading"), orchestrator.status());
    let settled = timeout(limit, async {
        let settled = status.wait_for(|status| {
            if let Status::Loading { done, total: total @ 1.. } = *status {
                terminal::advance(&bar, done, total);
            }
            matches!(status, Status::Ready | Status::Stopped(_))
        });
        settled.await.is_ok_and(|status| *status == Status::Ready)
    });
    let settled = settled.await;
    drop(bar);
    match settled {
        Ok(true) => tracing::info!("ready in {:.2?}", began.elapsed()),
        Ok(false) => {}
        Err(_) => orchestrator.stop(Stop::Fault(format!(
            "the worker of rank 0 was not ready after {limit:?}; if the disk is slow, raise --init-timeout"
        ))),
    }
}
