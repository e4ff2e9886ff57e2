//! Links to ranks that do not exist, for projecting a layout's speed from one GPU.
//!
//! An exchange holds its stream, and the multiprocessors that NCCL would, for as long as its traffic would take. So
//! it is hidden behind other work only where the code really overlaps the two, and slows that work as a real one does.
//! What arrives is a copy of what was sent: the picture means nothing, but the values stay as finite and as varied as
//! real ones, which the GPU's speed depends on.

use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as MOST_SHARED_BYTES;
use cudarc::driver::sys::CUstream;
use omni_backend::{Message, Result, Transport};

use super::{DOING, ExchangeStream, runs};
use crate::kernels::{Grid, Kernels};
use crate::status::Status;
use crate::{Cuda, GpuTensor};

const KERNEL: &str = "hold_multiprocessors";
const SECONDS_PER_EXCHANGE: f64 = 15e-6;
/// The threads of one of NCCL's blocks.
const THREADS: usize = 640;
/// The shared memory that a held multiprocessor has left. No GEMM or attention fits in it, but the driver's copies do,
/// which would otherwise wait for the very work that the exchange overlaps.
const SPARE_SHARED_BYTES: usize = 8 << 10;

/// A [`Transport`] that takes 15 µs an exchange and the time of its bytes, and delivers nothing of use.
pub struct EmulatedLinks {
    bytes_per_second: f64,
    /// The stream that waits out the exchanges.
    delays: ExchangeStream,
    /// The stream that meanwhile fills what they receive.
    copies: ExchangeStream,
    kernels: Kernels,
    grid: Grid,
}

impl EmulatedLinks {
    /// Links of so many `bytes_per_second` each way, for the rank that runs on `cuda`.
    pub fn new(cuda: &Cuda, bytes_per_second: f64) -> Result<Self> {
        let (gpu, kernels) = (&cuda.gpu, Kernels::load(&cuda.gpu)?);
        let shared_bytes = gpu.context.attribute(MOST_SHARED_BYTES).or_fail(DOING)? as usize - SPARE_SHARED_BYTES;
        kernels.allow_shared(KERNEL, shared_bytes)?;
        let grid = Grid { shared_bytes, ..Grid::new(gpu.exchange_multiprocessors, THREADS) };
        let (delays, copies) = (ExchangeStream::new(gpu)?, ExchangeStream::new(gpu)?);
        Ok(Self { bytes_per_second, delays, copies, kernels, grid })
    }
}

impl Transport<GpuTensor> for EmulatedLinks {
    fn exchange(&self, sends: Vec<Message<GpuTensor>>, receives: Vec<Message<GpuTensor>>) -> Result<()> {
        let (sends, receives) = (runs(sends), runs(receives));
        let bytes = |messages: &[Message<GpuTensor>]| messages.iter().map(|(_, x)| x.span()).sum::<usize>();
        let seconds = SECONDS_PER_EXCHANGE + bytes(&sends).max(bytes(&receives)) as f64 / self.bytes_per_second;
        // SAFETY: the kernel touches no memory.
        let delay = |stream| unsafe { self.kernels.launch_on(stream, KERNEL, self.grid, &[&(seconds as f32)]) };
        self.delays.run([&sends, &receives], delay)?;
        self.copies
            .run([&sends, &receives], |stream| receives.iter().try_for_each(|(_, out)| fill(out, &sends, stream)))
    }

    fn wait_for_all_but(&self, latest: usize) -> Result<()> {
        self.delays.wait_for_all_but(latest).and_then(|()| self.copies.wait_for_all_but(latest))
    }
}

/// Fills `out` with copies of the largest of `sends` that has its precision, or else with zeros.
fn fill(out: &GpuTensor, sends: &[Message<GpuTensor>], stream: CUstream) -> Result<()> {
    let source = sends.iter().map(|(_, x)| x).filter(|x| x.precision == out.precision).max_by_key(|x| x.span());
    // SAFETY: each copy stays within two dense tensors, which the stream keeps alive.
    unsafe {
        let Some(source) = source else {
            return result::memset_d8_async(out.address, 0, out.span(), stream).or_fail(DOING);
        };
        (0..out.span()).step_by(source.span()).try_for_each(|first| {
            let bytes = source.span().min(out.span() - first);
            result::memcpy_dtod_async(out.address + first as u64, source.address, bytes, stream).or_fail(DOING)
        })
    }
}
