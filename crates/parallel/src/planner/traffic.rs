//! Which links each of a layout's exchanges uses.

use omni_core::DiffusionParallelConfig as Config;

use super::Hardware;
use crate::{Cluster, Group, Topology};

/// One kind of exchange, which all the ranks of all replicas make at once.
#[derive(Clone, Copy)]
pub(super) struct Exchange<'a> {
    hardware: &'a Hardware,
    /// The most messages that one rank sends to others of its host.
    inside: usize,
    /// The most messages that leave one host.
    leaving: usize,
}

impl Exchange<'_> {
    /// Its time, if every message has so many `bytes`.
    pub fn seconds(self, bytes: f64) -> f64 {
        let Hardware { link, network, .. } = self.hardware;
        link.seconds(self.inside as f64 * bytes).max(network.seconds(self.leaving as f64 * bytes))
    }
}

/// A layout's exchanges, named for their groups in [`Topology`].
pub(super) struct Traffic<'a> {
    pub tensor: Exchange<'a>,
    pub ulysses: Exchange<'a>,
    pub ring: Exchange<'a>,
    pub sequence: Exchange<'a>,
    pub cfg: Exchange<'a>,
    pub vae: Exchange<'a>,
}

impl<'a> Traffic<'a> {
    pub fn new(config: &Config, hardware: &'a Hardware) -> Self {
        // A single rank, which other layouts are compared with, is on one host however many there are.
        let cluster = Cluster { ranks: config.ranks(), hosts: hardware.hosts.min(config.ranks()) };
        // Each rank sends to the `reach` members that follow it in its group.
        let exchange = |group_of: fn(Topology) -> Group, reach: usize| {
            let (mut inside, mut leaving) = (0, vec![0; cluster.hosts]);
            for rank in 0..cluster.ranks {
                let (host, index) = (cluster.host_of(rank), rank % config.replica_ranks());
                let group = group_of(Topology { config: *config, index });
                let peers = || group.others().take(reach).map(|member| rank - index + group.rank(member));
                let local = peers().filter(|&peer| cluster.host_of(peer) == host).count();
                inside = inside.max(local);
                leaving[host] += peers().count() - local;
            }
            Exchange { hardware, inside, leaving: leaving.into_iter().max().unwrap_or(0) }
        };
        Self {
            tensor: exchange(Topology::tensor, usize::MAX),
            ulysses: exchange(Topology::ulysses, usize::MAX),
            ring: exchange(Topology::ring, 1),
            sequence: exchange(Topology::sequence, usize::MAX),
            cfg: exchange(Topology::cfg, 1),
            vae: exchange(|rank| rank.vae().unwrap_or(Group::ALONE), usize::MAX),
        }
    }

    /// See [`Config::has_slow_links`].
    pub fn has_slow_links(&self) -> bool {
        self.ulysses.hardware.link.is_pcie() || self.ulysses.leaving > 0
    }

    /// Whether any of the exchanges that every block makes goes between hosts. The others are made once a step or less.
    pub fn is_heavy_between_hosts(&self) -> bool {
        [self.tensor, self.ulysses, self.ring].iter().any(|exchange| exchange.leaving > 0)
    }
}
