//! Knows which ranks belong to this host, and starts their processes.
//!
//! Ranks are numbered replica by replica, and each node takes an equal, consecutive share of them. A replica thus stays
//! on one host if it can, and so do the neighbouring ranks that exchange the most.

use std::net::{IpAddr, SocketAddr};
use std::process::Child;

use anyhow::Result;
use omni_core::RankId;
use omni_worker::{ModelSpec, WorkerSpec};

use super::Launch;
use super::host::Process;

pub struct Spawner {
    pub launch: Launch,
    /// Where the workers reach the orchestrator.
    pub orchestrator: SocketAddr,
    /// Where they listen for their peers.
    pub listen: IpAddr,
}

impl Spawner {
    /// Those of a replica's ranks that run on this host.
    pub fn ranks_of(&self, replica: usize) -> Vec<usize> {
        let (ranks, here) = (self.launch.processes().replica_ranks(), self.launch.local_ranks());
        (0..ranks).filter(|rank| here.contains(&(replica * ranks + rank))).collect()
    }

    /// Starts a worker, which the kernel kills when the calling thread ends.
    pub fn spawn(&self, id: RankId) -> Result<Child> {
        let Launch { model, host, .. } = &self.launch;
        let (each, ranks) = (model.parallel.replica_ranks(), self.launch.processes().ranks());
        let number = id.replica * each + id.rank;
        let spec = WorkerSpec {
            launcher: std::process::id(),
            orchestrator: self.orchestrator,
            is_on_node_0: host.nodes.node_rank == 0,
            listen: self.listen,
            token: host.token.clone(),
            id,
            model: ModelSpec {
                ordinal: host.ordinal(number, ranks),
                profile: model.profile.clone().filter(|_| number == 0),
                ..model.clone()
            },
        };
        let name = format!("omni-rank-{}.{}", id.replica, id.rank);
        let process = Process { command: "worker", spec, name, number, ranks, peers: each - 1, listen: self.listen };
        Ok(host.command(process)?.spawn()?)
    }
}
