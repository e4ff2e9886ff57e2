//! The variables that NCCL is given, and what the rest of a rank has to know of them.

use std::env;

use omni_core::nccl_blocks;

/// The variable that bounds NCCL's thread blocks, each of which takes a multiprocessor.
const MOST_BLOCKS: &str = "NCCL_MAX_CTAS";

/// The variables for a rank that has so many `peers`, apart from those that the user has set.
pub fn nccl_settings(peers: usize, over_pcie: bool, several_hosts: bool) -> Vec<(&'static str, String)> {
    // Omni only sends and receives. NCCL would still set up NVLink's multicast, and fail if Fabric Manager is faulty.
    let mut settings = vec![("NCCL_NVLS_ENABLE", 0), (MOST_BLOCKS, nccl_blocks(peers, over_pcie))];
    // On Hopper, NCCL's thread blocks would start in clusters of four. The multiprocessors that other work leaves free for them
    // may lie anywhere, so a cluster could wait for that work to end.
    settings.push(("NCCL_CGA_CLUSTER_SIZE", 0));
    // NCCL's default of one socket to a peer cannot fill a fast network.
    settings.extend(several_hosts.then_some(("NCCL_SOCKET_NTHREADS", 4)));
    let unset = settings.into_iter().filter(|(name, _)| env::var_os(name).is_none());
    unset.map(|(name, value)| (name, value.to_string())).collect()
}

/// The multiprocessors that NCCL may use in this process.
pub(crate) fn exchange_multiprocessors() -> usize {
    let stated = env::var(MOST_BLOCKS).ok().and_then(|text| text.parse().ok());
    stated.filter(|&blocks| blocks > 0).unwrap_or(nccl_blocks(1, false))
}
