//! The backend's state and its start-up. The operations themselves are in [`crate::ops`].

use std::cell::{LazyCell, OnceCell, RefCell, RefMut};
use std::fmt::Arguments;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use cudarc::driver::result;
use omni_backend::{Error, Precision, Result};

use crate::blas::{Blas, WORKSPACE_BYTES};
use crate::cudnn::{Cudnn, Graph};
use crate::diagnose::{driver_version, load_libraries, load_libraries_for};
use crate::gpu::Gpu;
use crate::hopper::Hopper;
use crate::kernels::{Argument, Grid, Kernels};
use crate::memory::{Allocation, Arena, Staging, WeightTally};
use crate::profile::Profile;
use crate::routes::Generation;
use crate::status::Status;
use crate::tensor::{GpuTensor, value_bytes};

/// Enough for the rotary table and the noise of a 2048x2048 image to be sent without a wait.
const STAGING_BYTES: usize = 16 << 20;

/// How to open a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Which of the visible GPUs.
    pub ordinal: usize,
    /// Whether to time every operation.
    pub profile: bool,
    /// Gives every tensor an allocation of its own, filled with NaN, so that compute-sanitizer sees an overrun and a
    /// test sees a value that was never written. Slow.
    pub isolate_tensors: bool,
    /// Does without virtual memory management, as some vGPUs must, to test that on any GPU.
    pub plain_allocations: bool,
    /// Whether [`rehearse`](omni_backend::Backend::rehearse) loads cuBLASLt's kernels, which takes a second or more.
    pub rehearse: bool,
    /// Takes only the routes that this generation has too, to test those of other GPUs and to compare them.
    pub routes: Option<Generation>,
    /// See [`Backend::is_batch_invariant`](omni_backend::Backend::is_batch_invariant).
    pub batch_invariant: bool,
    /// Slows streamed weights to so many bytes a second, to measure what a slower link to the host would cost.
    pub emulated_host_link: Option<f64>,
}

/// One GPU. It stays on the thread that made it.
pub struct Cuda {
    kernels: Starting<Arc<Kernels>>,
    blas: Starting<Blas>,
    /// cuDNN and Hopper's kernels are each started only if the routes use them.
    cudnn: Option<Starting<Cudnn>>,
    hopper: Option<Hopper>,
    /// cuBLASLt's scratch memory on each stream. The budget counts two, since the stream of staggered projections runs only our kernels.
    workspaces: [OnceCell<GpuTensor>; 3],
    pub(crate) rehearses: bool,
    pub(crate) emulated_host_link: Option<f64>,
    staging: RefCell<Staging>,
    pub(crate) profile: Option<Profile>,
    pub(crate) weights: RefCell<WeightTally>,
    pub(crate) arena: Rc<Arena>,
    isolate_tensors: bool,
    pub(crate) gpu: Gpu,
}

impl Cuda {
    /// Checks the driver and the libraries, and opens the GPU. Compiling the kernels and starting the libraries go on in
    /// the background, while the weights load.
    pub fn new(options: Options) -> Result<Self> {
        let driver = driver_version()?;
        let (gpu, libraries) = thread::scope(|scope| {
            let libraries = scope.spawn(load_libraries);
            (Gpu::open(options.ordinal, options.routes), libraries.join().expect("loading libraries does not panic"))
        });
        let (mut gpu, libraries) = (gpu?, libraries?);
        gpu.routes = gpu.routes.batch_invariant(options.batch_invariant);
        let further = load_libraries_for(&gpu)?;
        tracing::info!("{}; {driver}, {libraries}{further}", gpu.describe()?);
        let hopper = gpu.routes.uses_hopper_kernels().then(|| Hopper::new(&gpu)).transpose()?;
        Ok(Self {
            kernels: Starting::new(&gpu, load_kernels),
            blas: Starting::new(&gpu, Blas::new),
            cudnn: gpu.routes.uses_cudnn().then(|| Starting::new(&gpu, |_| Cudnn::start())),
            hopper,
            rehearses: options.rehearse,
            emulated_host_link: options.emulated_host_link,
            workspaces: [workspace(&gpu)?.into(), OnceCell::new(), OnceCell::new()],
            staging: RefCell::new(Staging::new(gpu.streams.main()?.clone(), STAGING_BYTES)?),
            profile: options.profile.then(Profile::default),
            weights: RefCell::default(),
            arena: Arena::new(&gpu, options.plain_allocations)?,
            isolate_tensors: options.isolate_tensors,
            gpu,
        })
    }

    /// The memory that has been set aside for activations. It grows only when work needs more than any before it.
    pub(crate) fn activation_bytes(&self) -> usize {
        self.arena.mapped()
    }

    /// A dense tensor with undefined contents.
    pub(crate) fn new_tensor(&self, rows: usize, cols: usize, precision: Precision) -> Result<GpuTensor> {
        let tensor = self.allocate(rows, cols, precision)?;
        Ok(if precision.is_8_bit() { tensor.with_row_scales(self.allocate(rows, 1, Precision::Full)?) } else { tensor })
    }

    fn allocate(&self, rows: usize, cols: usize, precision: Precision) -> Result<GpuTensor> {
        let bytes = rows * cols * value_bytes(precision);
        if !self.isolate_tensors {
            return Ok(GpuTensor::new(Rc::new(self.arena.allocate(bytes)?), 0, [rows, cols], precision));
        }
        let allocation = Allocation::separate(&self.gpu, bytes)?;
        // SAFETY: the allocation has that many bytes.
        unsafe { result::memset_d8_async(allocation.address, 0xff, bytes, self.gpu.raw_stream()?) }
            .or_fail("filling a tensor")?;
        Ok(GpuTensor::new(Rc::new(allocation), 0, [rows, cols], precision))
    }

    /// Runs `enqueue`, under `name` if operations are being timed.
    pub(crate) fn timed(&self, name: Arguments<'_>, flops: usize, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        match &self.profile {
            Some(profile) => profile.time(&self.gpu, name.to_string(), flops, enqueue),
            None => enqueue(),
        }
    }

    /// Enqueues a kernel that does little arithmetic, so that the profile shows its time and no rate.
    ///
    /// # Safety
    /// `arguments` and `grid` must be what the kernel's source asks for.
    pub(crate) unsafe fn launch(&self, name: &str, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.timed(format_args!("{name}"), 0, || unsafe { self.launch_untimed(name, grid, arguments) })
    }

    /// [`launch`](Self::launch), for a caller that [times](Self::timed) the kernel itself.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn launch_untimed(&self, name: &str, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.kernels()?.launch(self.gpu.raw_stream()?, name, grid, arguments) }
    }

    pub(crate) fn kernels(&self) -> Result<&Arc<Kernels>> {
        self.kernels.get()
    }

    /// For an operation whose route is one of Hopper's.
    pub(crate) fn hopper(&self) -> &Hopper {
        self.hopper.as_ref().expect("the route needs Hopper's kernels")
    }

    pub(crate) fn blas(&self) -> Result<&Blas> {
        self.blas.get()
    }

    /// For copies to the GPU that are enqueued at once. They go to the [main stream](crate::streams::Streams::main).
    pub(crate) fn staging(&self) -> Result<RefMut<'_, Staging>> {
        self.gpu.streams.main().map(|_| self.staging.borrow_mut())
    }

    /// cuBLASLt's scratch memory for the current stream.
    pub(crate) fn workspace(&self) -> Result<&GpuTensor> {
        let place = &self.workspaces[self.gpu.streams.number()];
        place.get().map_or_else(|| workspace(&self.gpu).map(|new| place.get_or_init(|| new)), Ok)
    }

    /// Enqueues a cuDNN operation.
    ///
    /// # Safety
    /// `addresses` must be the operands that `graph` lists, in its order and with its shapes.
    pub(crate) unsafe fn run_cudnn(&self, graph: Graph, addresses: &[u64]) -> Result<()> {
        let cudnn = self.cudnn.as_ref().expect("the route needs cuDNN").get()?;
        let plan = cudnn.plan(graph)?;
        let workspace = self.new_tensor(1, plan.workspace_bytes.div_ceil(4), Precision::Full)?;
        // SAFETY: the caller vouches for the operands, and the workspace is large enough.
        unsafe { cudnn.run(self.gpu.raw_stream()?, &plan, addresses, workspace.address) }
    }
}

fn load_kernels(gpu: &Gpu) -> Result<Arc<Kernels>> {
    let kernels = Arc::new(Kernels::load(gpu)?);
    if gpu.routes.uses_latches() {
        gpu.streams.use_latches(kernels.clone())?;
    }
    Ok(kernels)
}

fn workspace(gpu: &Gpu) -> Result<GpuTensor> {
    let memory = Rc::new(Allocation::separate(gpu, WORKSPACE_BYTES)?);
    Ok(GpuTensor::new(memory, 0, [1, WORKSPACE_BYTES / size_of::<f32>()], Precision::Full))
}

type Outcome<T> = std::result::Result<T, String>;

/// Something that is being made on another thread. Its first use waits for it.
struct Starting<T>(LazyCell<Outcome<T>, Box<dyn FnOnce() -> Outcome<T>>>);

impl<T: Send + 'static> Starting<T> {
    fn new(gpu: &Gpu, make: fn(&Gpu) -> Result<T>) -> Self {
        let gpu = gpu.clone();
        let maker = thread::spawn(move || gpu.bind().and_then(|()| make(&gpu)).map_err(|error| error.to_string()));
        let lacking = |_| Err("a CUDA library lacks a function that we need: run `omni-launch doctor`".into());
        Self(LazyCell::new(Box::new(move || maker.join().unwrap_or_else(lacking))))
    }

    fn get(&self) -> Result<&T> {
        self.0.as_ref().map_err(|message| Error::Device(message.clone()))
    }
}

impl<T> Drop for Starting<T> {
    /// A process that exits while a library is still starting can crash in its destructors.
    fn drop(&mut self) {
        LazyCell::force(&self.0);
    }
}
