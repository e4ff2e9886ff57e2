//! Running one piece of code on both backends, and comparing the results.

use std::env;
use std::sync::atomic::{AtomicUsize, Ordering};

use half::bf16;
use omni_backend::{Activation, Backend, Dtype, Epilogue, Linear, Precision, StoredRows, Weight};
use omni_cuda::{Cuda, Generation, Options};
use rand::prelude::*;

/// How far a value may be off: `relative` times its own size, plus `floor` times the output's root mean square.
#[derive(Clone, Copy)]
pub struct Tolerance {
    relative: f32,
    floor: f32,
}

/// For copies.
pub const EXACT: Tolerance = Tolerance { relative: 0.0, floor: 0.0 };
/// For f32 results, where only the order of the sums differs.
pub const FULL: Tolerance = Tolerance { relative: 1e-5, floor: 1e-5 };
/// For f32 results that rest on the sums of an FP8 MMA, which keeps about 13 bits.
pub const SHORT_SUMS: Tolerance = Tolerance { relative: 1.0 / 2048.0, floor: 1.0 / 2048.0 };
/// For f32 arithmetic that is rounded to bf16 at the end, which moves a value by up to 2^-8 of itself. The floor allows
/// for the fast tanh, whose error of 2^-11 does not shrink when two terms cancel.
pub const ROUNDED_ONCE: Tolerance = Tolerance { relative: 1.0 / 256.0, floor: 1.0 / 512.0 };
/// Where intermediate values are rounded to bf16 too, such as attention's weights: up to three roundings.
pub const ROUNDED_THRICE: Tolerance = Tolerance { relative: 3.0 / 256.0, floor: 3.0 / 256.0 };
/// Where the two backends may round to neighbouring FP8 values, which lie up to an eighth apart.
pub const NEIGHBOURING_FP8: Tolerance = Tolerance { relative: 1.0 / 8.0 + 3.0 / 256.0, floor: 3.0 / 256.0 };
/// Where the two backends may round to neighbouring INT8 codes. Those lie about a 32nd of a row's root mean square apart,
/// and rotating them back adds many such differences into each value, whatever its own size.
pub const NEIGHBOURING_INT8: Tolerance = Tolerance { relative: 3.0 / 256.0, floor: 1.0 / 8.0 };

/// The rows, inputs and outputs of a SwiGLU that takes Hopper's own GEMM, with ragged tiles in every direction.
pub const FILLS_HOPPER: (usize, usize, usize) = (1390, 656, 35 * 128);

pub fn gpu() -> Cuda {
    open(None)
}

/// A GPU that takes the routes of Ada.
pub fn portable_gpu() -> Cuda {
    open(Some(Generation::Ada))
}

/// The GPU on each set of routes for attention and convolutions: its own, Ampere's, and a B200's, which are cuDNN's.
pub fn gpus() -> Vec<Cuda> {
    let cudnn = (!is_racecheck()).then_some(Some(Generation::Blackwell));
    [None, Some(Generation::Ampere)].into_iter().chain(cudnn).map(open).collect()
}

/// Whether `tests/gpu.sh` is looking for races. That is far slower than its other passes, and only about our own kernels.
fn is_racecheck() -> bool {
    env::var_os("OMNI_TEST_PASS").is_some_and(|pass| pass == "racecheck")
}

/// All of `variants`, or under racecheck the first. The others must not use shared memory in any new way.
pub fn first_for_races<T, const N: usize>(variants: [T; N]) -> impl Iterator<Item = T> {
    variants.into_iter().take(if is_racecheck() { 1 } else { N })
}

/// Whether the next comparison is this process's. With `OMNI_TEST_SHARE=1/4`, the first of every four is.
pub fn takes_next_case() -> bool {
    static CASES: AtomicUsize = AtomicUsize::new(0);
    let Ok(share) = env::var("OMNI_TEST_SHARE") else { return true };
    let (own, all) = share.split_once('/').expect("OMNI_TEST_SHARE is a fraction");
    let [own, all] = [own, all].map(|number| number.parse::<usize>().expect("OMNI_TEST_SHARE is a fraction"));
    assert!((1..=all).contains(&own), "OMNI_TEST_SHARE names no share");
    CASES.fetch_add(1, Ordering::Relaxed) % all + 1 == own
}

fn open(routes: Option<Generation>) -> Cuda {
    gpu_with(Options { isolate_tensors: true, routes, ..Options::default() })
}

pub fn gpu_with(options: Options) -> Cuda {
    let gpu = Cuda::new(options).unwrap_or_else(|error| panic!("{error}"));
    #[cfg(target_os = "linux")]
    skip_destructors_at_exit();
    gpu
}

/// Has the process exit with its status, but without the destructors of the libraries that are loaded so far. That of
/// compute-sanitizer calls into the driver as it shuts down, and crashes about one time in four.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn skip_destructors_at_exit() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn leave(status: c_int, _: *mut c_void) {
        // SAFETY: every test is over, and Rust has flushed its output.
        unsafe { libc::_exit(status) }
    }
    // SAFETY: glibc's function has this signature.
    assert_eq!(unsafe { on_exit(leave, std::ptr::null_mut()) }, 0);
}

/// `activation(x Wᵀ + b)` in `precision`.
pub fn activated<B: Backend>(
    backend: &B,
    x: &B::Tensor,
    layer: &Linear<B::Tensor>,
    activation: Activation,
    precision: Precision,
) -> B::Tensor {
    backend.linear(x, layer, Epilogue { activation, precision }).unwrap()
}

/// The same random tensors for each backend.
pub struct Inputs<'a, B> {
    backend: &'a B,
    rng: StdRng,
}

impl<'a, B: Backend> Inputs<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, rng: StdRng::seed_from_u64(0) }
    }

    /// Uniform from `low` to `high`.
    pub fn between(&mut self, rows: usize, cols: usize, [low, high]: [f32; 2], precision: Precision) -> B::Tensor {
        let values = (0..rows * cols).map(|_| bf16::from_f32(self.rng.random_range(low..high)).to_f32());
        self.backend.upload(&values.collect::<Vec<_>>(), cols, precision).unwrap()
    }

    /// Lopsided, so that a mean that should have been removed shows.
    pub fn model(&mut self, rows: usize, cols: usize) -> B::Tensor {
        self.between(rows, cols, [-1.5, 2.0], Precision::Model)
    }

    pub fn full(&mut self, rows: usize, cols: usize) -> B::Tensor {
        self.between(rows, cols, [-1.5, 2.0], Precision::Full)
    }

    /// A weight that keeps its input's scale.
    pub fn weight(&mut self, outputs: usize, inputs: usize) -> B::Tensor {
        let bound = (3.0 / inputs as f32).sqrt();
        self.between(outputs, inputs, [-bound, bound], Precision::Model)
    }

    /// A [`weight`](Self::weight) in an 8-bit `precision`, with rows of different sizes.
    pub fn quantized_weight(&mut self, precision: Precision, outputs: usize, inputs: usize) -> B::Tensor {
        let bound = |index: usize| (3.0 / inputs as f32).sqrt() * (0.5 + (index / inputs % 7) as f32 / 6.0);
        let values: Vec<f32> =
            (0..outputs * inputs).map(|index| self.rng.random_range(-1.0..1.0) * bound(index)).collect();
        let mut weight =
            Weight::stack(vec![StoredRows::matrix(bytemuck::cast_slice(&values), Dtype::F32, outputs, inputs)]);
        weight.precision = precision;
        self.backend.load(&[weight], &|_| ()).unwrap().remove(0)
    }

    pub fn quantized_layer(
        &mut self,
        precision: Precision,
        outputs: usize,
        inputs: usize,
        bias: bool,
    ) -> Linear<B::Tensor> {
        Linear { weight: self.quantized_weight(precision, outputs, inputs), bias: bias.then(|| self.model(outputs, 1)) }
    }

    /// A layer in any `precision`.
    pub fn layer(&mut self, precision: Precision, [outputs, inputs]: [usize; 2], bias: bool) -> Linear<B::Tensor> {
        if precision != Precision::Model {
            return self.quantized_layer(precision, outputs, inputs, bias);
        }
        Linear { weight: self.weight(outputs, inputs), bias: bias.then(|| self.model(outputs, 1)) }
    }

    /// Rows of very different sizes, so that a wrong scale shows.
    pub fn uneven(&mut self, rows: usize, cols: usize) -> B::Tensor {
        let small = self.between(rows / 2, cols, [-0.3, 0.4], Precision::Model);
        self.backend.concat(&[small, self.model(rows - rows / 2, cols)], Precision::Model).unwrap()
    }

    /// Rows whose sizes rise steadily from `1 / largest` to `largest`.
    pub fn rising(&mut self, rows: usize, cols: usize, largest: f32) -> B::Tensor {
        let size = |index: usize| largest.powf(2.0 * (index / cols) as f32 / rows as f32 - 1.0);
        let value = |index| bf16::from_f32(self.rng.random_range(-1.0..1.0) * size(index)).to_f32();
        self.backend.upload(&(0..rows * cols).map(value).collect::<Vec<_>>(), cols, Precision::Model).unwrap()
    }
}

#[track_caller]
pub fn assert_close(gpu: &[f32], cpu: &[f32], tolerance: Tolerance, case: &str) {
    assert_eq!(gpu.len(), cpu.len(), "{case}");
    let rms = (cpu.iter().map(|&x| f64::from(x * x)).sum::<f64>() / cpu.len() as f64).sqrt() as f32;
    assert!(rms > 0.0, "{case}: the reference is empty, zero or NaN");
    let close = |(gpu, cpu): (&f32, &f32)| (gpu - cpu).abs() <= tolerance.relative * cpu.abs() + tolerance.floor * rms;
    if let Some(first) = gpu.iter().zip(cpu).position(|pair| !close(pair)) {
        let (count, all) = (gpu.iter().zip(cpu).filter(|&pair| !close(pair)).count(), cpu.len());
        panic!("{case}: {count} of {all} differ, first at {first}: {} against {} (rms {rms})", gpu[first], cpu[first]);
    }
}

/// Evaluates the body with each backend and its inputs, and compares the tensors that it gives. With `by_rows_of`, the
/// tolerance's floor follows each row's own size.
macro_rules! twins {
    ($gpu:expr, $tolerance:expr, by_rows_of = $width:expr, $case:expr, |$backend:ident, $inputs:ident| $body:expr) => {{
        // The GPU is opened even for another process's case, since compute-sanitizer fails a process that never opens it.
        let gpu = $gpu;
        if crate::harness::takes_next_case() {
            let found = twins!(@run gpu, |$backend, $inputs| $body);
            let expected = twins!(@run &omni_cpu::CPU, |$backend, $inputs| $body);
            assert!(found.len() == expected.len() && !found.is_empty(), "{:?}", $case);
            for (row, (found, expected)) in found.chunks($width).zip(expected.chunks($width)).enumerate() {
                crate::harness::assert_close(found, expected, $tolerance, &format!("{:?}, from row {row}", $case));
            }
        }
    }};
    ($gpu:expr, $tolerance:expr, $case:expr, |$backend:ident, $inputs:ident| $body:expr) => {
        twins!($gpu, $tolerance, by_rows_of = usize::MAX, $case, |$backend, $inputs| $body)
    };
    (@run $on:expr, |$backend:ident, $inputs:ident| $body:expr) => {{
        let $backend = $on;
        let mut $inputs = crate::harness::Inputs::new($backend);
        $backend.download(&$body).unwrap()
    }};
}
