//! A matrix without values, whose memory is counted for as long as a real one would hold it.

use std::ops::Range;
use std::rc::Rc;

use super::Ledger;
use crate::{Precision, Tensor};

/// A view of a matrix on a [`DryRun`](super::DryRun).
#[derive(Clone)]
pub struct DryTensor {
    _allocation: Rc<Allocation>,
    rows: usize,
    cols: usize,
    stride: usize,
    precision: Precision,
}

struct Allocation {
    ledger: Rc<Ledger>,
    number: u64,
    bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let freed = self.ledger.withheld.free(self.number, self.bytes).unwrap_or(0);
        self.ledger.held_bytes.update(|held| held - freed);
    }
}

impl DryTensor {
    pub(super) fn new(ledger: Rc<Ledger>, bytes: usize, [rows, cols]: [usize; 2], precision: Precision) -> Self {
        ledger.held_bytes.update(|held| held + bytes);
        let mut cost = ledger.cost.borrow_mut();
        cost.peak_bytes = cost.peak_bytes.max(ledger.held_bytes.get());
        drop(cost);
        Self {
            _allocation: Rc::new(Allocation { number: ledger.withheld.next_number(), ledger, bytes }),
            rows,
            cols,
            stride: cols,
            precision,
        }
    }
}

impl Tensor for DryTensor {
    fn rows(&self) -> usize {
        self.rows
    }

    fn cols(&self) -> usize {
        self.cols
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn is_dense(&self) -> bool {
        self.stride == self.cols || self.rows <= 1
    }

    fn reshape(&self, cols: usize) -> Self {
        Self { rows: self.rows * self.cols / cols, cols, stride: cols, ..self.clone() }
    }

    fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self { rows: rows.len(), ..self.clone() }
    }

    fn slice_cols(&self, cols: Range<usize>) -> Self {
        Self { cols: cols.len(), ..self.clone() }
    }
}
