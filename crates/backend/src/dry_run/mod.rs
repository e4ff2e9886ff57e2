//! A backend that computes nothing, like torch's `meta` device.
//!
//! Its tensors have shapes and no values. Running a model on it takes milliseconds, and tells which operations the model
//! uses, how much arithmetic they do and how much memory they hold. So no model has to state any of that by hand.

mod ops;
mod tensor;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub use self::tensor::DryTensor;
use crate::{InFlight, Message, Operation, Packed, Precision, Result, Tensor, Transport, Withheld};

/// The backend, and also a [`Transport`] that sends nothing. Clones share their counts.
#[derive(Clone)]
pub struct DryRun(Rc<Ledger>);

#[derive(Default)]
struct Ledger {
    /// Whether memory is counted as on a GPU. The CPU stores every precision in f32.
    on_gpu: bool,
    /// The answer of [`staggers_projections`](crate::Backend::staggers_projections).
    staggers: bool,
    held_bytes: Cell<usize>,
    /// The sizes of freed tensors that still count as held.
    withheld: Withheld<usize>,
    /// Whether [minor](crate::Backend::as_minor) work is being run.
    is_minor: Cell<bool>,
    /// See [`DryRun::unpacked_bytes`].
    unpacked_bytes: Cell<usize>,
    /// Since the last call of [`DryRun::measure`]. Its `peak_bytes` includes what was held before.
    cost: RefCell<Cost>,
    /// Like a real transport, this one holds an exchange's tensors until it is waited for.
    in_flight: InFlight<[Vec<Message<DryTensor>>; 2]>,
}

/// What some work would take.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// The most memory that it holds at once.
    pub peak_bytes: usize,
    /// The memory of its result.
    pub kept_bytes: usize,
    /// The arithmetic of its linear layers and convolutions.
    pub gemm_flops: f64,
    /// The part of `gemm_flops` that is in 8 bits.
    pub quantized_flops: f64,
    /// The arithmetic of its attention.
    pub attention_flops: f64,
    /// The values of the weights that its linear layers and convolutions read.
    pub weights_read: f64,
    /// Each kind of operation that it uses, once.
    pub operations: Vec<Operation>,
}

impl DryRun {
    /// Counts memory as a GPU stores values if `on_gpu`, and otherwise as the CPU does.
    pub fn new(on_gpu: bool) -> Self {
        Self(Rc::new(Ledger { on_gpu, ..Ledger::default() }))
    }

    /// A dry run of a GPU that [staggers](crate::Backend::staggers_projections) projections of any size.
    pub fn staggering() -> Self {
        Self(Rc::new(Ledger { on_gpu: true, staggers: true, ..Ledger::default() }))
    }

    /// Runs `work`, and returns its result with its cost.
    pub fn measure<T, E>(&self, work: impl FnOnce() -> std::result::Result<T, E>) -> std::result::Result<(T, Cost), E> {
        let before = self.0.held_bytes.get();
        self.0.cost.replace(Cost { peak_bytes: before, ..Cost::default() });
        let result = work()?;
        let cost = self.0.cost.take();
        let kept_bytes = self.0.held_bytes.get().saturating_sub(before);
        Ok((result, Cost { peak_bytes: cost.peak_bytes - before, kept_bytes, ..cost }))
    }

    /// The [`Cost::gemm_flops`] and [`Cost::attention_flops`] of the work that is being measured, so far.
    pub fn flops(&self) -> [f64; 2] {
        let cost = self.0.cost.borrow();
        [cost.gemm_flops, cost.attention_flops]
    }

    /// The memory that a matrix takes.
    pub fn bytes(&self, rows: usize, cols: usize, precision: Precision) -> usize {
        match (self.0.on_gpu, precision) {
            (false, _) | (_, Precision::Full) => rows * cols * size_of::<f32>(),
            (true, Precision::Model) => rows * cols * size_of::<u16>(),
            (true, Precision::Fp8 | Precision::Int8) => rows * (cols + size_of::<f32>()),
        }
    }

    /// A matrix whose memory is counted until its last view is dropped.
    pub fn tensor(&self, rows: usize, cols: usize, precision: Precision) -> DryTensor {
        DryTensor::new(self.0.clone(), self.bytes(rows, cols, precision), [rows, cols], precision)
    }

    /// The memory of the largest weight that has been unpacked. Only one exists at a time. No [`Cost`] includes it, since
    /// it does not grow with the tokens as the rest of a cost does.
    pub fn unpacked_bytes(&self) -> usize {
        self.0.unpacked_bytes.get()
    }

    fn unpacked(&self, packed: &Packed) -> DryTensor {
        let bytes = self.bytes(packed.rows(), packed.cols, packed.precision);
        self.0.unpacked_bytes.update(|largest| largest.max(bytes));
        DryTensor::new(self.0.clone(), 0, [packed.rows(), packed.cols], packed.precision)
    }

    fn record(&self, operation: Operation) {
        let operations = &mut self.0.cost.borrow_mut().operations;
        if !operations.contains(&operation) {
            operations.push(operation);
        }
    }

    fn count_gemm(&self, rows: usize, weight: &DryTensor) {
        let (mut cost, values) = (self.0.cost.borrow_mut(), (weight.rows() * weight.cols()) as f64);
        let flops = 2.0 * rows as f64 * values;
        cost.gemm_flops += flops;
        cost.weights_read += values;
        if weight.precision().is_8_bit() {
            cost.quantized_flops += flops;
        }
    }
}

impl Transport<DryTensor> for DryRun {
    fn exchange(&self, sends: Vec<Message<DryTensor>>, receives: Vec<Message<DryTensor>>) -> Result<()> {
        self.0.in_flight.push([sends, receives]);
        Ok(())
    }

    fn wait_for_all_but(&self, latest: usize) -> Result<()> {
        if !self.0.is_minor.get() {
            self.0.in_flight.take_all_but(latest);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Backend, Epilogue, Linear, Overlap};

    #[test]
    fn a_feed_forward_layer_costs_what_it_holds_and_multiplies() {
        let dry = DryRun::new(true);
        let layer = |outputs, inputs, precision| Linear { weight: dry.tensor(outputs, inputs, precision), bias: None };
        let (up, down) = (layer(64, 16, Precision::Fp8), layer(16, 32, Precision::Model));
        let x = dry.tensor(10, 16, Precision::Model);
        let swiglu = Epilogue { activation: Activation::Swiglu, ..Epilogue::NONE };
        let (y, cost) = dry.measure(|| dry.linear(&dry.linear(&x, &up, swiglu)?, &down, Epilogue::NONE)).unwrap();

        assert_eq!((y.rows(), y.cols(), cost.kept_bytes), (10, 16, 10 * 16 * 2));
        assert_eq!(cost.peak_bytes, 10 * (64 + 32) * 2, "the product, and the activation's result");
        assert_eq!((cost.gemm_flops, cost.quantized_flops), (2.0 * 10.0 * (1024.0 + 512.0), 2.0 * 10.0 * 1024.0));
        assert_eq!((cost.weights_read, cost.operations.len()), (1024.0 + 512.0, 2));
    }

    #[test]
    fn a_gpu_reuses_only_the_major_works_own_memory_during_concurrent_work() {
        for (on_gpu, tensors) in [(true, 3), (false, 2)] {
            let dry = DryRun::new(on_gpu);
            let make = || dry.empty(10, 8, Precision::Full);
            let (_, cost) = dry
                .measure(|| {
                    let shared = make()?;
                    let major = || {
                        drop(shared);
                        (0..5).try_for_each(|_| make().map(drop))
                    };
                    dry.concurrently(|| make().map(drop), major)
                })
                .unwrap();
            assert_eq!((cost.peak_bytes, cost.kept_bytes), (tensors * 320, 0));
        }
    }

    #[test]
    fn minor_works_memory_is_withheld_until_all_the_streams_have_met() {
        let dry = DryRun::new(true);
        let (make, idle) = (|| dry.empty(10, 8, Precision::Full).map(drop), || Result::Ok(()));
        let tensors = |work: &dyn Fn() -> Result<()>| {
            let (_, cost) =
                dry.measure(|| work().and_then(|()| make()).and_then(|()| dry.concurrently(idle, idle))).unwrap();
            assert_eq!(cost.kept_bytes, 0);
            cost.peak_bytes / 320
        };
        let kinds = [Overlap::Closed, Overlap::Open, Overlap::Staggered];
        assert_eq!(kinds.map(|kind| tensors(&|| dry.overlap(kind, make, idle))), [1, 2, 1]);
        let staggered_and_more = || dry.overlap(Overlap::Staggered, idle, idle).and_then(|()| make());
        assert_eq!(tensors(&|| dry.concurrently(make, staggered_and_more)), 2);
    }

    #[test]
    fn a_layer_is_noted_as_minor_only_in_the_minor_work() {
        let dry = DryRun::new(true);
        let run = |outputs| {
            let layer = Linear { weight: dry.tensor(outputs, 8, Precision::Model), bias: None };
            dry.linear(&dry.tensor(1, 8, Precision::Model), &layer, Epilogue::NONE).map(drop)
        };
        let ((), cost) = dry.measure(|| dry.concurrently(|| run(8), || run(16)).and_then(|()| run(24))).unwrap();
        let is_minor = |operation| matches!(operation, Operation::Linear { is_minor: true, .. });
        assert_eq!(cost.operations.into_iter().map(is_minor).collect::<Vec<_>>(), [true, false, false]);
    }

    #[test]
    fn a_view_or_an_exchange_keeps_a_tensors_memory() {
        let dry = DryRun::new(false);
        let kept = |work: &dyn Fn() -> Result<Option<DryTensor>>| dry.measure(work).unwrap().1.kept_bytes;
        let tensor = || dry.tensor(10, 8, Precision::Model);
        assert_eq!(kept(&|| Ok(Some(tensor().slice_rows(0..1)))), 320);
        assert_eq!(kept(&|| dry.exchange(vec![(1, tensor())], Vec::new()).and_then(|()| dry.wait()).map(|()| None)), 0);
        assert_eq!(kept(&|| dry.exchange(vec![(1, tensor())], Vec::new()).map(|()| None)), 320);
    }
}
