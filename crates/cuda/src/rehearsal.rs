//! Loading cuBLASLt's kernels before a request needs them.
//!
//! cuBLASLt picks a kernel by the number of rows, and takes about 5 ms to load one. A new size or prompt length needs
//! several, which is a fifth of a small image's time. So the first time that a kind of layer is used, which is in the
//! warm-up, it is also run on made-up inputs of many lengths. A small product of another length then keeps to the kernels
//! that those loaded.

use std::cell::RefCell;
use std::collections::HashSet;

use omni_backend::{Linear, Precision, Tensor};

use crate::GpuTensor;

/// Beyond this many rows, an image takes so long that loading a kernel does not show.
const MOST_ROWS: usize = 1 << 14;
/// The largest matrix that is made.
const MOST_VALUES: usize = 100 << 20;

/// All that cuBLASLt's choice depends on, but for the rows.
#[derive(PartialEq, Eq, Hash)]
enum Kind {
    Layer { weight: (usize, usize, Precision), bias: bool, gelu: bool, beside_exchange: bool },
    WideHead(usize),
}

/// The kinds that have been rehearsed, if any are to be.
pub(crate) struct Rehearsals(Option<RefCell<HashSet<Kind>>>);

impl Rehearsals {
    pub fn new(wanted: bool) -> Self {
        Self(wanted.then(RefCell::default))
    }

    /// The numbers of rows to run `layer` on now: none, unless it is the first of its kind.
    pub fn of_layer(&self, layer: &Linear<GpuTensor>, gelu: bool, beside_exchange: bool) -> Vec<usize> {
        let (w, bias) = (&layer.weight, layer.bias.is_some());
        let kind = Kind::Layer { weight: (w.rows(), w.cols(), w.precision), bias, gelu, beside_exchange };
        // Z-Image's sequences are multiples of 32, so for its small images the plans are ready too.
        let steps = [(8..64, 8), (64..2592, 32), (2592..4608, 64), (4608..MOST_ROWS, 512)];
        let lengths = steps.into_iter().flat_map(|(rows, step)| rows.step_by(step));
        self.due(kind, lengths.take_while(|&rows| rows <= MOST_VALUES / w.rows().max(w.cols())))
    }

    /// Likewise the tokens for attention with one head of `size`, which is made of GEMMs.
    pub fn of_wide_head(&self, size: usize) -> Vec<usize> {
        // Those of square images. Every other one is no multiple of 8, and so needs kernels of another kind.
        let lengths = (4..=MOST_ROWS.isqrt()).step_by(2).map(|side| side * side);
        self.due(Kind::WideHead(size), lengths.take_while(|&tokens| tokens <= MOST_VALUES / size))
    }

    fn due(&self, kind: Kind, lengths: impl Iterator<Item = usize>) -> Vec<usize> {
        if self.0.as_ref().is_some_and(|seen| seen.borrow_mut().insert(kind)) { lengths.collect() } else { Vec::new() }
    }
}
