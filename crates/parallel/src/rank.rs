//! A backend joined to its replica, and the collectives.
//!
//! They are built from sends and receives rather than taken from NCCL, so that shares may be uneven and both backends
//! share the code.

use std::cell::{Cell, RefCell};

use omni_backend::{Backend, Message, Result, Tensor, Transport};
use omni_core::DiffusionParallelConfig;

use crate::{Group, Topology, split};

/// One rank of a replica. Every rank makes the same calls in the same order.
pub struct Rank<B: Backend> {
    transport: Option<Box<dyn Transport<B::Tensor>>>,
    /// How many exchanges it has started.
    started: Cell<usize>,
    /// The sends and the receives that are [enclosed](Self::enclose) with the next exchange.
    enclosed: RefCell<[Vec<Message<B::Tensor>>; 2]>,
    /// This rank's device.
    pub backend: B,
    /// This rank's place.
    pub topology: Topology,
}

/// An exchange to [wait for](Rank::wait_for). Later ones are greater, and the default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExchangeId(usize);

/// This rank's rows of a matrix that a group has [`split`] among its members.
pub struct Share<T> {
    /// This rank's rows.
    pub own: T,
    /// How many items, such as tokens or rows of pixels, were split.
    pub total: usize,
    /// The matrix rows that each item takes.
    pub rows_each: usize,
}

impl<B: Backend> Rank<B> {
    /// The only rank of a replica.
    pub fn alone(backend: B, config: DiffusionParallelConfig) -> Self {
        assert_eq!(config.replica_ranks(), 1, "several ranks need a transport");
        Self::with(backend, None, Topology { config, index: 0 })
    }

    /// Rank `index` of a replica.
    pub fn new(
        backend: B,
        transport: Box<dyn Transport<B::Tensor>>,
        config: DiffusionParallelConfig,
        index: usize,
    ) -> Self {
        Self::with(backend, Some(transport), Topology { config, index })
    }

    fn with(backend: B, transport: Option<Box<dyn Transport<B::Tensor>>>, topology: Topology) -> Self {
        Self { transport, started: Cell::new(0), enclosed: RefCell::default(), backend, topology }
    }

    /// Starts an exchange with members of `group`, as [`Transport::exchange`] does. Empty messages are left out.
    pub fn exchange(
        &self,
        group: Group,
        sends: impl IntoIterator<Item = Message<B::Tensor>>,
        receives: impl IntoIterator<Item = Message<B::Tensor>>,
    ) -> Result<ExchangeId> {
        let id @ ExchangeId(number) = self.enclose(group, sends, receives);
        if id != ExchangeId::default() {
            let [sends, receives] = self.enclosed.take();
            self.transport.as_ref().expect("a rank that is alone has no peers").exchange(sends, receives)?;
            self.started.set(number);
        }
        Ok(id)
    }

    /// As [`exchange`](Self::exchange), but the messages wait for the next one, and so add no latency of their own. Waiting for
    /// them starts that exchange, if nothing else has.
    pub(crate) fn enclose(
        &self,
        group: Group,
        sends: impl IntoIterator<Item = Message<B::Tensor>>,
        receives: impl IntoIterator<Item = Message<B::Tensor>>,
    ) -> ExchangeId {
        let addressed = |(member, x): Message<B::Tensor>| (x.rows() * x.cols() > 0).then(|| (group.rank(member), x));
        let [all_sends, all_receives] = &mut *self.enclosed.borrow_mut();
        all_sends.extend(sends.into_iter().filter_map(addressed));
        all_receives.extend(receives.into_iter().filter_map(addressed));
        let is_empty = all_sends.is_empty() && all_receives.is_empty();
        if is_empty { ExchangeId::default() } else { ExchangeId(self.started.get() + 1) }
    }

    /// Makes later work wait for one exchange and those before it. Later ones go on.
    pub fn wait_for(&self, ExchangeId(number): ExchangeId) -> Result<()> {
        if number > self.started.get() {
            self.exchange(Group::ALONE, [], [])?;
        }
        self.transport.as_ref().map_or(Ok(()), |transport| transport.wait_for_all_but(self.started.get() - number))
    }

    /// See [`Transport::wait`].
    pub fn wait(&self) -> Result<()> {
        self.transport.as_ref().map_or(Ok(()), |transport| transport.wait())
    }

    /// The whole of each matrix, in one exchange.
    pub fn all_gather(&self, group: Group, shares: &[Share<B::Tensor>]) -> Result<Vec<B::Tensor>> {
        if group.size == 1 {
            return Ok(shares.iter().map(|share| share.own.clone()).collect());
        }
        let (mut wholes, mut copies, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for Share { own, total, rows_each } in shares {
            let whole = self.backend.empty(total * rows_each, own.cols(), own.precision())?;
            let place = |member| {
                let items = split(*total, group.size, member);
                whole.slice_rows(items.start * rows_each..items.end * rows_each)
            };
            copies.push((place(group.me), own.clone()));
            sends.extend(group.others().map(|member| (member, place(group.me))));
            receives.extend(group.others().map(|member| (member, place(member))));
            wholes.push(whole);
        }
        self.backend.copy(&copies)?;
        self.exchange(group, sends, receives)?;
        self.wait()?;
        Ok(wholes)
    }

    /// Overwrites the dense `tensors` of every other member with those of the first.
    pub fn broadcast(&self, group: Group, tensors: &[&B::Tensor]) -> Result<()> {
        let with = |member| tensors.iter().map(move |&x| (member, x.clone()));
        if group.me == 0 {
            self.exchange(group, group.others().flat_map(with), [])?;
        } else {
            self.exchange(group, [], with(0))?;
        }
        self.wait()
    }
}
