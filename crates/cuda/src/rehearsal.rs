//! Loading cuBLASLt's kernels before a request needs them.
//!
//! cuBLASLt picks a kernel by the number of rows, and takes about 5 ms to load one. A new size or prompt length needs
//! several, which is a fifth of a small image's time. So the first time that a kind of layer is used, which is in the
//! warm-up, it is also run on made-up inputs of many lengths.

use std::cell::RefCell;
use std::collections::HashSet;

use omni_backend::{Linear, Precision, Tensor};

use crate::GpuTensor;

/// Beyond this many rows, a step takes so long that loading a kernel does not show.
const MOST_ROWS: usize = 4608;
/// The largest output that is made.
const MOST_VALUES: usize = 100 << 20;

/// All that cuBLASLt's choice depends on, but for the rows.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    weight: (usize, usize, Precision),
    bias: bool,
    gelu: bool,
    beside_exchange: bool,
}

/// The kinds of layer that have been rehearsed, if any are to be.
pub(crate) struct Rehearsals(Option<RefCell<HashSet<Kind>>>);

impl Rehearsals {
    pub fn new(wanted: bool) -> Self {
        Self(wanted.then(RefCell::default))
    }

    /// The numbers of rows to run `layer` on now: none, unless it is the first of its kind.
    pub fn due(
        &self,
        layer: &Linear<GpuTensor>,
        gelu: bool,
        beside_exchange: bool,
    ) -> impl Iterator<Item = usize> + use<> {
        let Linear { weight, bias } = layer;
        let kind = Kind {
            weight: (weight.rows(), weight.cols(), weight.precision),
            bias: bias.is_some(),
            gelu,
            beside_exchange,
        };
        let is_new = self.0.as_ref().is_some_and(|seen| seen.borrow_mut().insert(kind));
        let most = if is_new { MOST_ROWS.min(MOST_VALUES / weight.rows().max(weight.cols())) } else { 0 };
        (8..64).step_by(8).chain((64..512).step_by(32)).chain((544..).step_by(64)).take_while(move |&rows| rows <= most)
    }
}
