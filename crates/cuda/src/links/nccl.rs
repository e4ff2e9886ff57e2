//! NCCL's grouped sends and receives.
//!
//! A call may wait for ever on a rank that has died. That is noticed outside NCCL, by the orchestrator, and the whole
//! replica is then killed.

use std::collections::HashMap;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys;
use omni_backend::{Message, Result, Transport};

use super::{DOING, Exchanges, runs};
use crate::diagnose::{nccl_version, nccl_version_number};
use crate::status::Status;
use crate::{Cuda, GpuTensor};

/// Before this version, NCCL can hang on a group that has several messages to one peer, or from one.
const FIRST_WITH_SEVERAL_PER_PEER: usize = 2_29_07;

/// One rank's place among the GPUs of a replica.
pub struct Nccl {
    communicator: sys::ncclComm_t,
    exchanges: Exchanges,
    /// Whether a group may have only one message to each peer, and one from it.
    one_per_peer: bool,
}

impl Nccl {
    /// The address at which a replica's ranks meet. One of them makes it and passes it to the others.
    pub fn unique_id() -> Result<[u8; 128]> {
        nccl_version()?;
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to a live id.
        unsafe { sys::ncclGetUniqueId(&mut id) }.or_fail("starting")?;
        Ok(bytemuck::cast(id.internal))
    }

    /// Waits until all `ranks` have joined.
    pub fn join(cuda: &Cuda, id: [u8; 128], ranks: usize, rank: usize) -> Result<Self> {
        let version = nccl_version()?;
        tracing::debug!("joining NCCL {version} as rank {rank} of {ranks}");
        let one_per_peer = nccl_version_number()? < FIRST_WITH_SEVERAL_PER_PEER;
        if one_per_peer && rank == 0 {
            tracing::info!("with NCCL {version} some exchanges take several turns; 2.29.7 and later need only one");
        }
        let (id, mut communicator) = (sys::ncclUniqueId { internal: bytemuck::cast(id) }, std::ptr::null_mut());
        let exchanges = Exchanges::new(&cuda.gpu);
        // SAFETY: the pointer is to a live handle, and this thread is bound to the GPU.
        unsafe { sys::ncclCommInitRank(&mut communicator, ranks as i32, id, rank as i32) }
            .or_fail("joining the ranks")?;
        Ok(Self { communicator, exchanges, one_per_peer })
    }

    fn enqueue(&self, Group { sends, receives }: Group<&GpuTensor>, stream: CUstream) -> Result<()> {
        let (communicator, stream, bytes) = (self.communicator, stream.cast(), sys::ncclDataType_t::ncclUint8);
        // SAFETY: each tensor is dense, so its span is its own, and `Exchanges` keeps it alive until the exchange is over.
        unsafe {
            sys::ncclGroupStart().or_fail(DOING)?;
            for (peer, x) in sends {
                sys::ncclSend(x.address as _, x.span(), bytes, peer as i32, communicator, stream).or_fail(DOING)?;
            }
            for (peer, x) in receives {
                sys::ncclRecv(x.address as _, x.span(), bytes, peer as i32, communicator, stream).or_fail(DOING)?;
            }
            sys::ncclGroupEnd().or_fail(DOING)
        }
    }
}

impl Transport<GpuTensor> for Nccl {
    fn exchange(&self, sends: Vec<Message<GpuTensor>>, receives: Vec<Message<GpuTensor>>) -> Result<()> {
        let (sends, receives) = (runs(sends), runs(receives));
        self.exchanges.run([&sends, &receives], |stream| {
            let [sends, receives] = [&sends, &receives].map(|own| own.iter().map(|(peer, x)| (*peer, x)).collect());
            groups(sends, receives, self.one_per_peer).into_iter().try_for_each(|group| self.enqueue(group, stream))
        })
    }

    fn wait_for_all_but(&self, latest: usize) -> Result<()> {
        self.exchanges.wait_for_all_but(latest)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the communicator is not used again. Unlike destroying it, this does not wait for the other ranks.
        unsafe { sys::ncclCommAbort(self.communicator) };
    }
}

/// Messages that NCCL moves at the same time. It starts a group only once the one before has ended.
#[derive(Debug, PartialEq)]
struct Group<T> {
    sends: Vec<Message<T>>,
    receives: Vec<Message<T>>,
}

/// An exchange as one group, or with `one_per_peer` as several, of which the k-th has the k-th message to each peer and
/// the k-th from it. Both ends of a message then put it in the same group, so neither waits for a later one of the other's.
fn groups<T>(sends: Vec<Message<T>>, receives: Vec<Message<T>>, one_per_peer: bool) -> Vec<Group<T>> {
    if !one_per_peer {
        return vec![Group { sends, receives }];
    }
    let mut groups = Vec::new();
    for (messages, are_sends) in [(sends, true), (receives, false)] {
        let mut counts = HashMap::new();
        for (peer, x) in messages {
            let earlier = counts.entry(peer).or_insert(0);
            if *earlier == groups.len() {
                groups.push(Group { sends: Vec::new(), receives: Vec::new() });
            }
            let group = &mut groups[*earlier];
            if are_sends { &mut group.sends } else { &mut group.receives }.push((peer, x));
            *earlier += 1;
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_nccl_gets_each_peers_messages_in_successive_groups() {
        let (sends, receives) = (vec![(1, 'a'), (1, 'b'), (2, 'c')], vec![(2, 'w'), (1, 'x'), (2, 'y'), (2, 'z')]);
        let expected = [
            Group { sends: vec![(1, 'a'), (2, 'c')], receives: vec![(2, 'w'), (1, 'x')] },
            Group { sends: vec![(1, 'b')], receives: vec![(2, 'y')] },
            Group { sends: vec![], receives: vec![(2, 'z')] },
        ];
        assert_eq!(groups(sends.clone(), receives.clone(), true), expected);
        assert_eq!(groups(sends.clone(), receives.clone(), false), [Group { sends, receives }]);
    }
}
