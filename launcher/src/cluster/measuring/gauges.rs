//! This host's gauges. A gauge runs until it is killed, so one that exits has failed.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use omni_worker::GaugeSpec;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::cluster::Host;
use crate::cluster::host::{Process, death};

const EXIT_POLL: Duration = Duration::from_millis(100);
/// How long to wait for killed processes, which a stuck driver can keep alive.
const REAP_GRACE: Duration = Duration::from_secs(10);

/// What the gauges are to do. [`GaugeSpec`] describes the fields.
#[derive(Clone, Copy)]
pub struct Task {
    pub ranks: usize,
    pub every_pair: bool,
    pub master: SocketAddr,
    pub listen: IpAddr,
}

/// The processes, each with its rank. Dropping this kills them too.
#[derive(Default)]
pub struct Gauges(Vec<(usize, Child)>);

impl Gauges {
    /// Starts a gauge for each of the host's ranks. Returns only if one fails, with the cause.
    pub async fn run(&mut self, host: &Host, task: Task) -> String {
        for rank in host.share_of(task.ranks) {
            match spawn(host, task, rank) {
                Ok(child) => self.0.push((rank, child)),
                Err(error) => return format!("cannot start the process of rank {rank}: {error:#}"),
            }
        }
        loop {
            sleep(EXIT_POLL).await;
            for (rank, child) in &mut self.0 {
                if let Ok(Some(status)) = child.try_wait() {
                    return format!("the process of rank {rank} {}", death(status, "ask for fewer ranks"));
                }
            }
        }
    }

    /// Kills the gauges, and returns once their memory is free.
    pub async fn stop(mut self) {
        self.0.iter_mut().for_each(|(_, child)| drop(child.start_kill()));
        let reaped = async {
            for (_, child) in &mut self.0 {
                child.wait().await.ok();
            }
        };
        timeout(REAP_GRACE, reaped).await.ok();
    }
}

fn spawn(host: &Host, Task { ranks, every_pair, master, listen }: Task, rank: usize) -> Result<Child> {
    let spec = GaugeSpec {
        launcher: std::process::id(),
        master,
        listen,
        token: host.token.clone(),
        device: host.device,
        ordinal: host.ordinal(rank, ranks),
        rank,
        ranks,
        hosts: host.nodes.nnodes,
        every_pair,
    };
    let name = format!("omni-gauge-{rank}");
    let process = Process { command: "gauge", spec, name, number: rank, ranks, peers: ranks - 1, listen };
    Ok(Command::from(host.command(process)?).kill_on_drop(true).spawn()?)
}
