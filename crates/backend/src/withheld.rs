//! Which freed memory must wait for the end of [concurrent](crate::Backend::overlap) work.

use std::cell::{Cell, RefCell};

use crate::Overlap;

/// Memory is safe to reuse at once only within one stream. The minor work is enqueued first, so it can touch only
/// allocations that were made before the major work began. Those are withheld, each as a `T`.
#[derive(Debug, Default)]
pub struct Withheld<T> {
    /// How many allocations have been made.
    made: Cell<u64>,
    /// Allocations with a lower number are withheld. It is zero while no overlap is pending.
    limit: Cell<u64>,
    /// The overlap that the main stream has still to wait for.
    pending: Cell<Option<Overlap>>,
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

    /// Runs the whole `work` of an overlap of some `kind`. Returns its result, and all that was withheld if every stream has now met.
    pub fn during<R>(&self, kind: Overlap, work: impl FnOnce() -> R) -> (R, Vec<T>) {
        let outer = self.pending.replace(Some(kind));
        let may_nest = outer == Some(Overlap::Closed) && kind == Overlap::Staggered;
        assert!(may_nest || outer.is_none_or(|outer| outer == Overlap::Open), "these overlaps do not nest");
        self.limit.set(u64::MAX);
        let result = work();
        self.pending.set(match kind {
            Overlap::Closed => None,
            Overlap::Open => Some(kind),
            Overlap::Staggered => outer,
        });
        if self.pending.get().is_some() {
            return (result, Vec::new());
        }
        self.limit.set(0);
        (result, self.pieces.take())
    }

    /// Runs the major part of that work.
    pub fn major<R>(&self, work: impl FnOnce() -> R) -> R {
        self.limit.set(self.made.get());
        work()
    }
}
