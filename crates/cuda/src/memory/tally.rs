//! The most memory that weights have held. An adapter's are freed when it is evicted, and then stop counting.

use std::rc::Weak;

use super::Allocation;

#[derive(Default)]
pub(crate) struct WeightTally {
    /// The buffers that streamed weights pass through, which are never freed.
    buffer_bytes: usize,
    loads: Vec<(Weak<Allocation>, usize)>,
    peak_bytes: usize,
}

impl WeightTally {
    pub fn peak_bytes(&self) -> usize {
        self.buffer_bytes + self.peak_bytes
    }

    pub fn add_buffer(&mut self, bytes: usize) {
        self.buffer_bytes += bytes;
    }

    /// Counts so many `bytes` for as long as `allocation` lives.
    pub fn add_load(&mut self, allocation: Weak<Allocation>, bytes: usize) {
        self.loads.retain(|(allocation, _)| allocation.strong_count() > 0);
        self.loads.push((allocation, bytes));
        self.peak_bytes = self.peak_bytes.max(self.loads.iter().map(|(_, bytes)| bytes).sum());
    }
}
