//! Our own kernels: compiled for the GPU at hand, loaded, and launched by name.

mod compile;
mod target;

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute as Attribute;
use cudarc::driver::{CudaContext, result, sys};
use omni_backend::Result;

pub(crate) use self::target::Target;
use crate::gpu::Gpu;
use crate::status::Status;
use crate::{hopper, portable};

/// The kernels that may have more shared memory than the default 48 KB, by how their names start, and their limits.
const SHARED_LIMITS: [(&str, usize); 2] = [("hopper_", hopper::SHARED_BYTES), ("portable_", portable::SHARED_BYTES)];

/// A value that a kernel takes. Its layout must be that of the kernel's parameter.
pub(crate) trait Argument {
    fn pointer(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

impl Argument for i32 {}
impl Argument for u64 {}
impl Argument for f32 {}
impl Argument for crate::tensor::View {}
impl Argument for crate::tensor::CodesView {}
impl Argument for crate::tensor::ScalesView {}
impl Argument for crate::tensor::Starts {}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub blocks: [usize; 3],
    pub threads: [usize; 2],
    pub shared_bytes: usize,
    /// Whether the kernel calls `await_previous_kernel`. From Hopper on, it then starts while the previous kernel is ending.
    pub early: bool,
    /// The blocks along x that form a cluster, on Hopper. It is 1 for a kernel whose source states its clusters.
    pub cluster: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads: [threads, 1], shared_bytes: 0, early: false, cluster: 1 }
    }

    pub fn early(self) -> Self {
        Self { early: true, ..self }
    }

    /// A block for each row, as `kernels/row.cuh` lays it out.
    pub fn of_rows(rows: usize, width: usize) -> Self {
        Self::new(rows, width.div_ceil(32).next_multiple_of(32)).early()
    }

    /// At least `threads` threads in all.
    pub fn covering(threads: usize) -> Self {
        Self::new(threads.div_ceil(256), 256)
    }
}

pub(crate) struct Kernels {
    context: Arc<CudaContext>,
    launches_early: bool,
    modules: Vec<sys::CUmodule>,
    functions: HashMap<String, sys::CUfunction>,
}

// SAFETY: modules and functions belong to the context, not to a thread.
unsafe impl Send for Kernels {}
// SAFETY: the driver lets any threads launch a function at the same time.
unsafe impl Sync for Kernels {}

impl Kernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let (context, launches_early) = (gpu.context.clone(), gpu.routes.launches_early());
        let mut kernels = Self { context, launches_early, modules: Vec::new(), functions: HashMap::new() };
        let target = Target::new(gpu.capability, &gpu.routes);
        tracing::debug!("the kernels are compiled for {target}");
        compile::modules(target)?.iter().try_for_each(|code| kernels.add(code))?;
        Ok(kernels)
    }

    fn add(&mut self, code: &[u8]) -> Result<()> {
        let doing = "loading the kernels";
        // SAFETY: `code` is NVRTC's output, the list has room for every function, and names live as long as the module.
        unsafe {
            let (module, mut count) = (result::module::load_data(code.as_ptr().cast()).or_fail(doing)?, 0);
            self.modules.push(module);
            sys::cuModuleGetFunctionCount(&mut count, module).or_fail(doing)?;
            let mut functions = vec![std::ptr::null_mut(); count as usize];
            sys::cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module).or_fail(doing)?;
            for function in functions {
                let mut name = std::ptr::null();
                sys::cuFuncLoad(function).or_fail(doing)?;
                sys::cuFuncGetName(&mut name, function).or_fail(doing)?;
                let name = CStr::from_ptr(name).to_string_lossy().into_owned();
                self.functions.insert(name.clone(), function);
                if let Some(&(_, bytes)) = SHARED_LIMITS.iter().find(|(prefix, _)| name.starts_with(prefix)) {
                    self.allow_shared(&name, bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Lets a block of the kernel `name` have so many `bytes` of shared memory.
    pub fn allow_shared(&self, name: &str, bytes: usize) -> Result<()> {
        self.set(name, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as i32)
    }

    /// Has the kernel `name` leave a multiprocessor's on-chip memory to be shared memory, rather than cache.
    pub fn prefer_shared(&self, name: &str) -> Result<()> {
        self.set(name, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    }

    fn set(&self, name: &str, attribute: Attribute, value: i32) -> Result<()> {
        // SAFETY: the function is loaded.
        unsafe { sys::cuFuncSetAttribute(self.functions[name], attribute, value) }.or_fail("loading the kernels")
    }

    /// Waits until no kernel is running, in any stream. A failure means that the context is lost, and its kernels with it.
    pub fn wait_until_idle(&self) {
        let _ = self.context.synchronize();
    }

    /// Enqueues the kernel `name`, unless the grid is empty.
    ///
    /// # Safety
    /// `arguments` and `grid` must be what the kernel's source asks for.
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        name: &str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let mut pointers: Vec<_> = arguments.iter().map(|argument| argument.pointer()).collect();
        let ([x, y, z], [width, height]) = (grid.blocks.map(|n| n as u32), grid.threads.map(|n| n as u32));
        let attribute = |id, value| sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let early = (grid.early && self.launches_early).then(|| {
            let value = sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 };
            attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value)
        });
        let cluster = (grid.cluster > 1).then(|| {
            let sides = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: grid.cluster as u32, y: 1, z: 1 };
            let value = sys::CUlaunchAttributeValue { clusterDim: sides };
            attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value)
        });
        let mut attributes: Vec<_> = early.into_iter().chain(cluster).collect();
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: width,
            blockDimY: height,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the caller vouches for the arguments, which are copied before the call returns.
        let launched = unsafe {
            sys::cuLaunchKernelEx(&config, self.functions[name], pointers.as_mut_ptr(), std::ptr::null_mut()).result()
        };
        launched.or_else(|error| Err(error).or_fail(&format!("launching the kernel `{name}`")))
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        self.wait_until_idle();
        for &module in &self.modules {
            // SAFETY: no kernel is running. A failure means that the context is lost anyway.
            let _ = unsafe { result::module::unload(module) };
        }
    }
}
