//! How the ranks of a replica pass tensors to each other.

use std::cell::RefCell;

use crate::Result;

/// A rank, and a dense tensor that goes to it or is filled from it.
pub type Message<T> = (usize, T);

/// Grouped sends and receives between ranks: NCCL on GPUs, streams of bytes on the CPU.
///
/// Every collective is built from this one primitive, so both backends run the same sharding code.
pub trait Transport<T> {
    /// Starts to send and receive, in parallel with the work that is enqueued next. Messages between two ranks are matched in
    /// order and must agree in size, which is never zero, and in precision. No tensor may be written, nor a received one
    /// read, until the exchange has been waited for.
    fn exchange(&self, sends: Vec<Message<T>>, receives: Vec<Message<T>>) -> Result<()>;

    /// Makes later work wait for the exchanges started so far, apart from so many of the `latest`. On a GPU the stream waits,
    /// not the host. A wait by [minor](crate::Backend::as_minor) work counts only for that work.
    fn wait_for_all_but(&self, latest: usize) -> Result<()>;

    /// Makes later work wait for every exchange started so far.
    fn wait(&self) -> Result<()> {
        self.wait_for_all_but(0)
    }
}

/// What a [`Transport`] keeps of each exchange that has not been waited for, oldest first.
pub struct InFlight<E>(RefCell<Vec<E>>);

impl<E> Default for InFlight<E> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<E> InFlight<E> {
    /// Adds an exchange that has just started.
    pub fn push(&self, exchange: E) {
        self.0.borrow_mut().push(exchange);
    }

    /// Removes the exchanges that [`Transport::wait_for_all_but`] waits for.
    pub fn take_all_but(&self, latest: usize) -> Vec<E> {
        let mut exchanges = self.0.borrow_mut();
        let count = exchanges.len().saturating_sub(latest);
        exchanges.drain(..count).collect()
    }

    /// Gives `visit` the last of the exchanges that [`take_all_but`](Self::take_all_but) would remove, if there is any.
    pub fn with_last_but<R>(&self, latest: usize, visit: impl FnOnce(&E) -> R) -> Option<R> {
        self.0.borrow().iter().nth_back(latest).map(visit)
    }

    /// Whether every exchange has been waited for.
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }
}
