//! One GPU: its context, its properties, and the stream that all work goes to.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{CUdevice_attribute, CUevent_flags, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use omni_backend::{Error, Result};

use crate::status::Status;

pub(crate) const HOPPER: (i32, i32) = (9, 0);
/// The first generation with FP8.
pub(crate) const ADA: (i32, i32) = (8, 9);

/// Whether this process can see an NVIDIA GPU. Loads nothing.
pub fn gpu_present() -> bool {
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|devices| matches!(devices.trim(), "" | "-1"));
    // The second is how WSL offers the host's GPU.
    !hidden && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"].iter().any(|path| Path::new(path).exists())
}

#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub name: String,
    pub capability: (i32, i32),
    pub multiprocessors: usize,
    pub resident_threads: usize,
    exchanging: Arc<AtomicBool>,
}

impl Gpu {
    /// Also binds the calling thread to the GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        let doing = &format!("opening GPU {ordinal}");
        let context = CudaContext::new(ordinal).or_fail(doing)?;
        let (name, capability) = (context.name().or_fail(doing)?, context.compute_capability().or_fail(doing)?);
        if capability.0 < 8 {
            let problem = format!("{name} has no bf16 arithmetic: use an Ampere or later GPU, or pass `--device cpu`");
            return Err(Error::Device(problem));
        }
        let attribute = |which| context.attribute(which).or_fail(doing).map(|value| value as usize);
        let multiprocessors = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let threads_each = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        let stream = context.new_stream().or_fail(doing)?;
        Ok(Self {
            context,
            stream,
            name,
            capability,
            multiprocessors,
            resident_threads: multiprocessors * threads_each,
            exchanging: Arc::default(),
        })
    }

    /// Whether it runs the kernels in `kernels/hopper`, which later generations do not.
    pub fn is_hopper(&self) -> bool {
        self.capability == HOPPER
    }

    /// Whether work that is enqueued now may run beside an exchange with other GPUs.
    pub fn is_exchanging(&self) -> bool {
        self.exchanging.load(Ordering::Relaxed)
    }

    pub fn set_exchanging(&self, exchanging: bool) {
        self.exchanging.store(exchanging, Ordering::Relaxed);
    }

    pub fn describe(&self) -> Result<String> {
        let ((free, total), (major, minor)) = (self.memory()?, self.capability);
        Ok(format!("{}, compute capability {major}.{minor}, {} of {} MiB free", self.name, free >> 20, total >> 20))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context.mem_get_info().or_fail("asking for the free memory")
    }

    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().or_fail("binding a thread to the GPU")
    }

    pub fn raw_stream(&self) -> CUstream {
        self.stream.cu_stream()
    }

    /// An event after the work enqueued so far. A thread that waits for it sleeps.
    pub fn mark(&self) -> Result<CudaEvent> {
        self.stream.record_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC)).or_fail("recording an event")
    }
}
