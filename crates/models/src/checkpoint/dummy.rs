//! Random weights of any shape, for benchmarks of a model whose configs are at hand and whose shards are not.
//!
//! Tensors are windows on a few shared buffers, so the host never holds the model. A value depends only on its tensor's
//! name and its place there, so all ranks see the same model.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, OnceLock};

use omni_backend::{Dtype, StoredRows};
use rand_mt::Mt;

use super::source::{Table, TensorSource, matrix_shape};
use crate::Result;

/// The values repeat after this many. It is prime, so that the rows of a matrix do not.
const PERIOD: usize = 1_000_003;
const VALUE_BYTES: usize = 2;

/// One period, in bf16. The values are uniform within 1/32 of zero, so a layer with a few thousand inputs roughly keeps
/// the scale of its input.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Mt::new(0);
    let values = (0..PERIOD).map(|_| random.next_u32() as i32 as f32 / i32::MAX as f32 / 32.0);
    values.flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect()
});

/// A source that has every tensor. Its buffer `i` holds `2^i` periods, and is filled when a tensor first needs it.
pub(crate) struct Dummy(Vec<OnceLock<Vec<u8>>>);

impl Dummy {
    pub fn new() -> Self {
        Self(vec![OnceLock::new(); usize::BITS as usize])
    }
}

impl TensorSource for Dummy {
    /// No tensor is stored: each is made up when it is asked for.
    fn contains(&self, _: &str) -> bool {
        false
    }

    fn matrix(&self, name: &str, shape: &[usize]) -> Result<StoredRows<'_>> {
        let ([rows, cols], mut hasher) = (matrix_shape(shape), DefaultHasher::new());
        name.hash(&mut hasher);
        let periods = (1 + (rows * cols).div_ceil(PERIOD)).next_power_of_two();
        let buffer = self.0[periods.ilog2() as usize].get_or_init(|| PATTERN.repeat(periods));
        Ok(StoredRows::matrix(&buffer[hasher.finish() as usize % PERIOD * VALUE_BYTES..], Dtype::Bf16, rows, cols))
    }

    fn table(&self, _: &str, _: [usize; 2]) -> Result<Box<dyn Table>> {
        Ok(Box::new(DummyTable))
    }
}

struct DummyTable;

impl Table for DummyTable {
    fn read_row(&self, row: usize, out: &mut [f32]) -> Result<()> {
        let first = row * out.len() % PERIOD;
        let (to_period_end, rest) = out.split_at_mut(out.len().min(PERIOD - first));
        Dtype::Bf16.decode(&PATTERN[first * VALUE_BYTES..], 0, 1.0, to_period_end);
        rest.chunks_mut(PERIOD).for_each(|period| Dtype::Bf16.decode(&PATTERN, 0, 1.0, period));
        Ok(())
    }
}
