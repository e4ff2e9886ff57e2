//! One GPU: its context, its properties, and the streams that all work goes to.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{CUdevice_attribute, CUevent_flags, CUstream};
use cudarc::driver::{CudaContext, CudaEvent};
use omni_backend::Result;

use crate::routes::{Generation, Routes};
use crate::status::Status;
use crate::streams::Streams;

/// Whether this process can see an NVIDIA GPU. Loads nothing.
pub fn gpu_present() -> bool {
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|devices| matches!(devices.trim(), "" | "-1"));
    // The second is how WSL offers the host's GPU.
    !hidden && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"].iter().any(|path| Path::new(path).exists())
}

#[derive(Clone)]
pub(crate) struct Gpu {
    pub context: Arc<CudaContext>,
    pub streams: Arc<Streams>,
    pub name: String,
    pub capability: (i32, i32),
    pub routes: Routes,
    pub multiprocessors: usize,
    /// Those of them that NCCL may use. A GEMM that overlaps an exchange leaves as many free: each of its thread blocks has
    /// a fixed share of the work, so one that waited for NCCL would delay the whole GEMM.
    pub exchange_multiprocessors: usize,
    pub resident_threads: usize,
    exchanging: Arc<AtomicBool>,
}

impl Gpu {
    /// Opens a GPU, with its routes [limited to](Routes::limited_to) those of `forced`, and binds this thread to it.
    pub fn open(ordinal: usize, forced: Option<Generation>) -> Result<Self> {
        let doing = &format!("opening GPU {ordinal}");
        let context = CudaContext::new(ordinal).or_fail(doing)?;
        let (name, capability) = (context.name().or_fail(doing)?, context.compute_capability().or_fail(doing)?);
        let attribute = |which| context.attribute(which).or_fail(doing).map(|value| value as usize);
        let multiprocessors = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let threads_each = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        let routes = Routes::new(name.clone(), capability, multiprocessors).limited_to(forced);
        routes.check(&[])?;
        let streams = Arc::new(Streams::new(&context).or_fail(doing)?);
        Ok(Self {
            context,
            streams,
            name,
            capability,
            routes,
            multiprocessors,
            exchange_multiprocessors: crate::links::exchange_multiprocessors(),
            resident_threads: multiprocessors * threads_each,
            exchanging: Arc::default(),
        })
    }

    /// Whether work that is enqueued now may run beside an exchange with other GPUs.
    pub fn is_exchanging(&self) -> bool {
        self.exchanging.load(Ordering::Relaxed)
    }

    /// Whether such work has *company*, because it runs beside an exchange or is [minor](omni_backend::Backend::as_minor).
    pub fn has_company(&self) -> bool {
        self.is_exchanging() || self.streams.is_minor()
    }

    /// The multiprocessors that no exchange can keep from such work.
    pub fn free_multiprocessors(&self) -> usize {
        let held = if self.is_exchanging() { self.exchange_multiprocessors } else { 0 };
        self.multiprocessors.saturating_sub(held).max(1)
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

    /// See [`Streams::current`].
    pub fn raw_stream(&self) -> Result<CUstream> {
        Ok(self.streams.current()?.cu_stream())
    }

    /// An event after the work enqueued so far. A thread that waits for it sleeps.
    pub fn mark(&self) -> Result<CudaEvent> {
        self.streams.main()?.record_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC)).or_fail("recording an event")
    }
}
