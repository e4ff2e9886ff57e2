//! The adapters that one replica's ranks hold or are reading: a cache that is bounded in bytes, and drops the least
//! recently used. All ranks get the same orders, so their caches are alike. It has no I/O, clock or threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use omni_core::{Adapter, AdapterId, AdapterLoad};

use crate::Seconds;

/// The most adapters in a cache, however small they are.
const MAX_ADAPTERS: usize = 256;
/// The most adapters that a replica reads at once. Each takes a thread on every rank.
const MAX_READS: usize = 16;
/// The speed that is assumed for a load when replicas are compared, in bytes a second.
const LOAD_SPEED: f64 = 1e9;
/// The time that is assumed for a load of any size.
const LOAD_OVERHEAD: Seconds = 0.02;

/// Adapters that are to be in a cache together, with the bytes of each.
#[derive(Clone, Default)]
pub struct AdapterSet(BTreeMap<AdapterId, u64>);

impl AdapterSet {
    pub fn add<'a>(&mut self, adapters: impl IntoIterator<Item = &'a Arc<Adapter>>) {
        self.0.extend(adapters.into_iter().map(|adapter| (adapter.id, adapter.bytes)));
    }

    /// Adds all of `adapters` if the set then fits in `capacity` bytes, and says whether it did.
    pub fn try_add(&mut self, adapters: &[Arc<Adapter>], capacity: u64) -> bool {
        if adapters.iter().all(|adapter| self.contains(adapter)) {
            return true;
        }
        let mut larger = self.clone();
        larger.add(adapters);
        let fits = larger.bytes() <= capacity && larger.0.len() <= MAX_ADAPTERS;
        if fits {
            *self = larger;
        }
        fits
    }

    pub fn contains(&self, adapter: &Adapter) -> bool {
        self.0.contains_key(&adapter.id)
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }
}

/// A load that some rank has not finished.
struct Reading {
    number: u64,
    since: Seconds,
    /// By rank, once it has the adapter.
    digests: Vec<Option<String>>,
}

struct Cached {
    adapter: Arc<Adapter>,
    reading: Option<Reading>,
}

/// How a load ended.
pub enum LoadOutcome {
    Loaded(Arc<Adapter>),
    /// With the cause and the remedy. The adapter has left the cache.
    Failed(Arc<Adapter>, String),
}

pub struct AdapterCache {
    capacity: u64,
    ranks: usize,
    /// The least recently used first.
    cached: Vec<Cached>,
    /// The orders that the ranks have not been sent yet.
    to_unload: Vec<AdapterId>,
    to_load: Vec<AdapterLoad>,
    last_number: u64,
}

impl AdapterCache {
    pub fn new(capacity: u64, ranks: usize) -> Self {
        Self { capacity, ranks, cached: Vec::new(), to_unload: Vec::new(), to_load: Vec::new(), last_number: 0 }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The memory of the adapters that are held or being read.
    pub fn bytes(&self) -> u64 {
        self.cached.iter().map(|cached| cached.adapter.bytes).sum()
    }

    /// Whether every rank has the adapter.
    pub fn holds(&self, adapter: &Adapter) -> bool {
        self.find(adapter).is_some_and(|cached| cached.reading.is_none())
    }

    /// The adapters that some rank is still reading.
    pub fn being_read(&self) -> impl Iterator<Item = &Arc<Adapter>> {
        self.cached.iter().filter(|cached| cached.reading.is_some()).map(|cached| &cached.adapter)
    }

    /// A guess at the time until every rank has these adapters. A load that has begun is taken to be half done.
    pub fn time_to_load(&self, adapters: &[Arc<Adapter>]) -> Seconds {
        let time_left = |adapter: &Arc<Adapter>| {
            let share = self.find(adapter).map_or(1.0, |cached| if cached.reading.is_some() { 0.5 } else { 0.0 });
            share * (LOAD_OVERHEAD + adapter.bytes as f64 / LOAD_SPEED)
        };
        adapters.iter().map(time_left).sum()
    }

    pub fn mark_used(&mut self, id: AdapterId) {
        if let Some(index) = self.cached.iter().position(|cached| cached.adapter.id == id) {
            self.cached[index..].rotate_left(1);
        }
    }

    /// Begins to load an adapter, unless it is here already or too many are being read. Returns how many were evicted.
    ///
    /// `kept` holds it and those being read, and fits the cache. None of `kept` is evicted, and those `wanted_later` are
    /// evicted last.
    pub fn load(&mut self, adapter: &Arc<Adapter>, kept: &AdapterSet, wanted_later: &AdapterSet, now: Seconds) -> u64 {
        if self.find(adapter).is_some() || self.being_read().count() >= MAX_READS {
            return 0;
        }
        let mut evicted = 0;
        while self.bytes() + adapter.bytes > self.capacity || self.cached.len() >= MAX_ADAPTERS {
            let unpinned = self.cached.iter().enumerate().filter(|(_, cached)| !kept.contains(&cached.adapter));
            let Some((index, _)) = unpinned.min_by_key(|(_, cached)| wanted_later.contains(&cached.adapter)) else {
                return evicted;
            };
            self.unload(index);
            evicted += 1;
        }
        self.last_number += 1;
        let (number, Adapter { id, source, bytes, .. }) = (self.last_number, &**adapter);
        self.to_load.push(AdapterLoad { number, id: *id, source: source.clone(), bytes: *bytes });
        let reading = Some(Reading { number, since: now, digests: vec![None; self.ranks] });
        self.cached.push(Cached { adapter: adapter.clone(), reading });
        evicted
    }

    /// The adapters that the ranks are to unload, and then those that they are to load.
    pub fn take_orders(&mut self) -> (Vec<AdapterId>, Vec<AdapterLoad>) {
        (std::mem::take(&mut self.to_unload), std::mem::take(&mut self.to_load))
    }

    /// Takes one rank's digest or error for the load `number`. Returns the outcome if that ends the load.
    pub fn note_read(&mut self, rank: usize, number: u64, digest: Result<String, String>) -> Option<LoadOutcome> {
        let is_this = |cached: &Cached| cached.reading.as_ref().is_some_and(|reading| reading.number == number);
        let index = self.cached.iter().position(is_this)?;
        let Cached { adapter, reading } = &mut self.cached[index];
        let digests = &mut reading.as_mut()?.digests;
        let verdict = match digest {
            Err(problem) if self.ranks > 1 => Err(format!("on rank {rank}, {problem}")),
            Err(problem) => Err(problem),
            Ok(digest) => {
                digests[rank] = Some(digest);
                compare(adapter, &digests.iter().map(Option::as_deref).collect::<Option<Vec<_>>>()?)
            }
        };
        Some(match verdict {
            Ok(()) => {
                *reading = None;
                LoadOutcome::Loaded(adapter.clone())
            }
            Err(problem) => LoadOutcome::Failed(self.unload(index), problem),
        })
    }

    /// When the oldest unfinished load began.
    pub fn reading_since(&self) -> Seconds {
        self.cached.iter().filter_map(|cached| Some(cached.reading.as_ref()?.since)).fold(Seconds::INFINITY, f64::min)
    }

    /// Gives up the oldest unfinished load, and returns its adapter.
    pub fn abandon_oldest_load(&mut self) -> Option<Arc<Adapter>> {
        let since = self.reading_since();
        let is_oldest = |cached: &Cached| cached.reading.as_ref().is_some_and(|reading| reading.since == since);
        self.cached.iter().position(is_oldest).map(|index| self.unload(index))
    }

    /// Forgets everything, as the ranks of a failed replica have.
    pub fn clear(&mut self) {
        *self = Self::new(self.capacity, self.ranks);
    }

    fn find(&self, adapter: &Adapter) -> Option<&Cached> {
        self.cached.iter().find(|cached| cached.adapter.id == adapter.id)
    }

    fn unload(&mut self, index: usize) -> Arc<Adapter> {
        let Cached { adapter, .. } = self.cached.remove(index);
        self.to_unload.push(adapter.id);
        adapter
    }
}

/// Checks the ranks' digests against each other, and against the first that any replica gave for this adapter.
fn compare(adapter: &Adapter, digests: &[&str]) -> Result<(), String> {
    if let Some(rank) = digests.iter().position(|digest| *digest != digests[0]) {
        return Err(format!("its files differ between ranks 0 and {rank}; put the same files on every host"));
    }
    if adapter.digest.get_or_init(|| digests[0].into()) != digests[0] {
        return Err("its files differ from those that were read before; if they were just replaced, send the request \
                    again, and otherwise copy the same files to every host, node 0 last"
            .into());
    }
    Ok(())
}
