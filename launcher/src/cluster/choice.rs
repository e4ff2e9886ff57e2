//! Node 0's choice of the layout to run, from the figures that it is given, measures or assumes.

use anyhow::Result;
use omni_core::{Device, DiffusionParallelConfig, MemorySettings};
use omni_cuda::GpuInfo;
use omni_models::Model;
use omni_parallel::{Cluster, Hardware, Link, PlannedJob, three_digits, why_best};

use super::session::Terms;
use super::{Host, layout, measuring};
use crate::cli::{Engine, Nodes};

pub(super) struct Choice<'a> {
    pub args: &'a Engine,
    pub host: &'a Host,
    pub gpus: &'a [GpuInfo],
    pub model: &'a Model,
    pub job: PlannedJob,
    /// The settings that the workers will get.
    pub memory: &'a MemorySettings,
    /// What the other nodes must agree on in order to be measured.
    pub terms: &'a Terms,
}

impl Choice<'_> {
    /// Picks the layout if it is automatic, and warns if it is slower than fewer GPUs. `widest` is [`layout::widest`].
    pub async fn make(&self, widest: DiffusionParallelConfig) -> Result<DiffusionParallelConfig> {
        let flags = &self.args.parallel;
        if widest.replica_ranks() == 1 {
            return Ok(widest);
        }
        let Some(hardware) = self.hardware(widest).await? else { return Ok(widest) };
        let batch_invariant = self.args.quantizing.batch_invariant;
        let mut allowed =
            layout::estimates(flags, self.model, &hardware, widest.ranks(), self.job, self.memory, batch_invariant)?;
        allowed.retain(|estimate| flags.allows(estimate.config, widest));
        let chosen = allowed.first().expect("the widest layout has an estimate");
        if flags.is_automatic() {
            tracing::info!("--num-gpus {} chose {}: {}", widest.ranks(), chosen.config, why_best(&allowed, &hardware));
        }
        if let Some((fewer, seconds)) = chosen.beaten_by() {
            tracing::warn!(
                "`{}` is predicted to be slower than fewer GPUs: {} s an image, against {} s with `{fewer}`; pass that \
                 instead, or only --num-gpus {}",
                chosen.config,
                three_digits(chosen.seconds),
                three_digits(seconds),
                widest.ranks()
            );
        }
        if let Some(tokens) = chosen.tuned.chunk_tokens.filter(|_| chosen.tuned.has_chunks()) {
            tracing::info!("exchanges are hidden behind chunks, as with --chunk-tokens {tokens}");
        }
        Ok(chosen.tuned)
    }

    /// The figures to predict with, unless the layout is stated and they would say nothing about it.
    async fn hardware(&self, widest: DiffusionParallelConfig) -> Result<Option<Hardware>> {
        let Self { args: Engine { figures, parallel, emulate_links, .. }, host, memory, .. } = *self;
        let assumed = Hardware { hosts: host.nodes.nnodes, ..layout::hardware(self.gpus, memory) };
        if let Some(bytes_per_second) = emulate_links.0 {
            return Ok(Some(figures.over(Hardware { link: Link { bytes_per_second, ..Link::NVLINK }, ..assumed })));
        }
        let ranks_each = Cluster { ranks: widest.ranks(), hosts: assumed.hosts }.ranks_each();
        let spans_hosts = !ranks_each.is_multiple_of(widest.replica_ranks());
        let lacks_link = ranks_each > 1 && figures.link_speed.is_none();
        let lacks_network = spans_hosts && figures.network_speed.is_none();
        if !lacks_link && !lacks_network {
            return Ok(Some(figures.over(assumed)));
        }
        // Ranks that divide one GPU or one host's cores can only test a layout, and are never quicker than one rank.
        let share_device = if host.device == Device::Cpu { !spans_hosts } else { host.share_gpu };
        if share_device && !parallel.is_automatic() {
            return Ok(None);
        }

        // Where no replica can span hosts, the other nodes need not be reached, and this one stands for them.
        let alone = Host { nodes: Nodes::ALONE, ..host.clone() };
        let (host, ranks) = if spans_hosts { (host, widest.ranks()) } else { (&alone, ranks_each) };
        let measurements = measuring::for_plan(host, self.terms, ranks).await?;
        Ok(Some(figures.over(measurements.map_or(assumed, |measurements| measurements.over(assumed)))))
    }
}
