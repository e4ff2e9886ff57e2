//! Timing every operation with events on the stream, for the benchmark's breakdown.

use std::cell::RefCell;
use std::collections::BTreeMap;

use cudarc::driver::CudaEvent;
use omni_backend::{OpTime, Result};

use crate::gpu::Gpu;
use crate::status::Status;

struct Span {
    name: String,
    flops: usize,
    start: CudaEvent,
    end: CudaEvent,
}

#[derive(Default)]
pub(crate) struct Profile {
    spans: RefCell<Vec<Span>>,
}

impl Profile {
    pub fn time(&self, gpu: &Gpu, name: String, flops: usize, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = gpu.mark()?;
        enqueue()?;
        self.spans.borrow_mut().push(Span { name, flops, start, end: gpu.mark()? });
        Ok(())
    }

    /// The totals by name since the last call, longest first.
    pub fn take(&self) -> Result<Vec<OpTime>> {
        let mut totals = BTreeMap::new();
        for Span { name, flops, start, end } in self.spans.take() {
            let total = totals.entry(name.clone()).or_insert(OpTime { name, calls: 0, seconds: 0.0, flops: 0.0 });
            total.calls += 1;
            total.seconds += f64::from(start.elapsed_ms(&end).or_fail("timing an operation")?) / 1e3;
            total.flops += flops as f64;
        }
        let mut totals: Vec<OpTime> = totals.into_values().collect();
        totals.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(totals)
    }
}
