//! Random weights of any shape, for benchmarks of a model whose configs are at hand and whose shards are not.
//!
//! Tensors are windows on a few shared buffers, so the host never holds the model. A value depends only on its tensor's
//! name and its place there, so all ranks see the same model.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, OnceLock};

use omni_backend::{Dtype, Part};
use rand_mt::Mt;

/// The values repeat after this many. It is prime, so that the rows of a matrix do not.
const PERIOD: usize = 1_000_003;
const VALUE_BYTES: usize = 2;

/// One period, in bf16: uniform within 1/32 of zero, which about keeps the scale through a layer of a few thousand inputs.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Mt::new(0);
    let values = (0..PERIOD).map(|_| random.next_u32() as i32 as f32 / i32::MAX as f32 / 32.0);
    values.flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect()
});

/// Buffer `i` holds `2^i` periods, and is filled when a tensor first needs it.
pub(super) struct Dummy(Vec<OnceLock<Vec<u8>>>);

impl Dummy {
    pub fn new() -> Self {
        Self(vec![OnceLock::new(); usize::BITS as usize])
    }

    pub fn matrix(&self, name: &str, rows: usize, cols: usize) -> Part<'_> {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let periods = (1 + (rows * cols).div_ceil(PERIOD)).next_power_of_two();
        let buffer = self.0[periods.ilog2() as usize].get_or_init(|| PATTERN.repeat(periods));
        Part::matrix(&buffer[hasher.finish() as usize % PERIOD * VALUE_BYTES..], Dtype::Bf16, rows, cols)
    }
}

/// One row of a table that is too large to make whole.
pub(super) fn row_bytes(row: usize, cols: usize) -> Vec<u8> {
    PATTERN.iter().cycle().skip(row * cols % PERIOD * VALUE_BYTES).take(cols * VALUE_BYTES).copied().collect()
}
