//! Links to ranks that do not exist, for projecting a layout's speed from one GPU.
//!
//! An exchange holds its stream, and the multiprocessors that NCCL would, for as long as its traffic would take. So
//! it is hidden behind other work only where the code really overlaps the two, and slows that work as a real one does.
//! What arrives is a copy of what was sent: the picture means nothing, but the values stay as finite and as varied as
//! real ones, which the GPU's speed depends on.

use std::array;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as MOST_SHARED_BYTES;
use omni_backend::{Message, Result, Transport};

use super::{DOING, Exchanges, runs};
use crate::kernels::{Argument, Grid, Kernels};
use crate::status::Status;
use crate::{Cuda, GpuTensor};

const KERNEL: &str = "hold_multiprocessors";
const SECONDS_PER_EXCHANGE: f64 = 15e-6;
/// The threads of one of NCCL's blocks.
const THREADS: usize = 640;
/// The shared memory that a held multiprocessor has left. No GEMM or attention fits in it, but a norm or a copy does.
const SPARE_SHARED_BYTES: usize = 8 << 10;
/// The most messages that one launch receives.
const FILLS: usize = 64;

/// A [`Transport`] that takes 15 µs an exchange and the time of its bytes, and delivers nothing of use.
pub struct EmulatedLinks {
    bytes_per_second: f64,
    exchanges: Exchanges,
    kernels: Arc<Kernels>,
    grid: Grid,
}

impl EmulatedLinks {
    /// Links of so many `bytes_per_second` each way, for the rank that runs on `cuda`.
    pub fn new(cuda: &Cuda, bytes_per_second: f64) -> Result<Self> {
        let (gpu, kernels) = (&cuda.gpu, cuda.kernels()?.clone());
        let shared_bytes = gpu.context.attribute(MOST_SHARED_BYTES).or_fail(DOING)? as usize - SPARE_SHARED_BYTES;
        kernels.allow_shared(KERNEL, shared_bytes)?;
        let grid = Grid { shared_bytes, ..Grid::new(gpu.exchange_multiprocessors, THREADS) };
        Ok(Self { bytes_per_second, exchanges: Exchanges::new(gpu), kernels, grid })
    }
}

impl Transport<GpuTensor> for EmulatedLinks {
    fn exchange(&self, sends: Vec<Message<GpuTensor>>, receives: Vec<Message<GpuTensor>>) -> Result<()> {
        let (sends, receives) = (runs(sends), runs(receives));
        let bytes = |messages: &[Message<GpuTensor>]| messages.iter().map(|(_, x)| x.span()).sum::<usize>();
        let seconds = SECONDS_PER_EXCHANGE + bytes(&sends).max(bytes(&receives)) as f64 / self.bytes_per_second;
        let launches = receives.len().div_ceil(FILLS).max(1);
        let mut fills = receives.iter().map(|(_, out)| Fill::new(out, &sends));
        let mut launch = |stream| {
            let count = fills.len().min(FILLS) as i32;
            let fills = array::from_fn(|_| fills.next().unwrap_or_default());
            let exchange = Exchange { fills, count, seconds: (seconds / launches as f64) as f32 };
            // SAFETY: each fill stays within two dense tensors, which `Exchanges` keeps alive.
            unsafe { self.kernels.launch(stream, KERNEL, self.grid, &[&exchange]) }
        };
        self.exchanges.run([&sends, &receives], |stream| (0..launches).try_for_each(|_| launch(stream)))
    }

    fn wait_for_all_but(&self, latest: usize) -> Result<()> {
        self.exchanges.wait_for_all_but(latest)
    }
}

/// Mirrors `Exchange` in `kernels/delay.cu`.
#[repr(C)]
struct Exchange {
    fills: [Fill; FILLS],
    count: i32,
    seconds: f32,
}

impl Argument for Exchange {}

/// Mirrors `Fill` in the kernel: the address and the bytes of each of two tensors.
#[derive(Default)]
#[repr(C)]
struct Fill {
    to: [u64; 2],
    from: [u64; 2],
}

impl Fill {
    /// Fills `out` with copies of the largest of `sends` that has its precision, or else with zeros.
    fn new(out: &GpuTensor, sends: &[Message<GpuTensor>]) -> Self {
        let source = sends.iter().map(|(_, x)| x).filter(|x| x.precision == out.precision).max_by_key(|x| x.span());
        let place = |x: &GpuTensor| [x.address, x.span() as u64];
        Self { to: place(out), from: source.map(place).unwrap_or_default() }
    }
}
