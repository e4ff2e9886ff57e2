//! Which freed memory must wait for the end of [concurrent](crate::Backend::concurrently) work.

use std::cell::{Cell, RefCell};

/// Memory is safe to reuse at once only within one stream. The minor work is enqueued first, so it can touch only
/// allocations that were made before the major work began. Those are withheld, each as a `T`.
#[derive(Debug, Default)]
pub struct Withheld<T> {
    /// How many allocations have been made.
    made: Cell<u64>,
    /// Allocations with a lower number are withheld. It is zero outside concurrent work.
    limit: Cell<u64>,
    pieces: RefCell<Vec<T>>,
}

impl<T> Withheld<T> {
    /// The number of a new allocation.
    pub fn next_number(&self) -> u64 {
        self.made.replace(self.made.get() + 1)
    }

    /// Takes the `piece` of a freed allocation, and hands it back if it can be reused now.
    pub fn free(&self, number: u64, piece: T) -> Option<T> {
        if number >= self.limit.get() {
            return Some(piece);
        }
        self.pieces.borrow_mut().push(piece);
        None
    }

    /// Runs the whole of some concurrent `work`, and returns its result with all that was withheld.
    pub fn during<R>(&self, work: impl FnOnce() -> R) -> (R, Vec<T>) {
        assert_eq!(self.limit.replace(u64::MAX), 0, "concurrent work does not nest");
        let result = work();
        self.limit.set(0);
        (result, self.pieces.take())
    }

    /// Runs the major part of that work.
    pub fn major<R>(&self, work: impl FnOnce() -> R) -> R {
        self.limit.set(self.made.get());
        work()
    }
}
