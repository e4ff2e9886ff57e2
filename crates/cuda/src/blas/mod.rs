//! GEMMs through cuBLASLt: bf16 operands with f32 accumulation, or FP8 operands.
//!
//! FP8's scales are not applied here. cuBLASLt can take a scale for each row only on Hopper, and there its kernels for
//! that are 10 to 30% slower than those without scales.

mod choice;
mod description;
mod order;

use std::cell::RefCell;
use std::collections::HashSet;
use std::num::NonZero;

use cudarc::cublaslt::sys::cublasLtMatmulAlgo_t as Algorithm;
use cudarc::cublaslt::{result, sys};
use lru::LruCache;
use omni_backend::{Precision, Result, Tensor};

use self::choice::Problem;
use self::description::{ALL, Description, Owned, Shape};
use self::order::PinnedKernels;
use crate::gpu::Gpu;
use crate::routes::BlasRoute;
use crate::status::Status;
use crate::tensor::GpuTensor;

/// The scratch memory that cuBLASLt recommends on Hopper, and more than enough before it.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
/// Making a plan takes about 0.3 ms, and each size and prompt length needs a dozen. There is room for all that are rehearsed.
const PLANS: NonZero<usize> = NonZero::new(8192).unwrap();
/// A product with at most this many multiplications is so quick that any of the suggested kernels will do.
const SMALL: usize = 1 << 33;

/// `out = x wᵀ + bias`, or `out = x w`.
pub(crate) struct Gemm<'a> {
    pub out: &'a GpuTensor,
    pub x: &'a GpuTensor,
    pub w: &'a GpuTensor,
    pub transpose_w: bool,
    pub bias: Option<&'a GpuTensor>,
    /// Whether GELU follows.
    pub gelu: bool,
    pub route: BlasRoute,
}

/// What tells one of cuBLASLt's kernels from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kernel {
    algorithm: [u64; 8],
    precisions: [Precision; 3],
    switches: [bool; 3],
    /// Whether it is denied the counter from which its thread blocks would take their tiles. cuBLASLt then runs a variant
    /// that deals them out in a fixed order, and saves the 3 µs that clearing the counter takes. The sums are the same.
    goes_without_counter: bool,
}

type Plan = (Description, Kernel);

pub(crate) struct Blas {
    gpu: Gpu,
    handle: Owned<sys::cublasLtHandle_t>,
    plans: RefCell<LruCache<Shape, Plan>>,
    rehearsed: RefCell<HashSet<Kernel>>,
    pinned: RefCell<PinnedKernels>,
}

// SAFETY: the handle and descriptors belong to no thread, and the cells keep them to one at a time.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let handle = Owned(result::create_handle().or_fail("starting")?, result::destroy_handle);
        let plans = RefCell::new(LruCache::new(PLANS));
        Ok(Self { gpu: gpu.clone(), handle, plans, rehearsed: RefCell::default(), pinned: RefCell::default() })
    }

    /// Plans `gemm`, and runs it only if no earlier rehearsal has loaded its kernel.
    pub fn rehearse(&self, gemm: &Gemm<'_>, workspace: &GpuTensor) -> Result<()> {
        self.run(gemm, workspace, true)
    }

    /// Every operand must start on a multiple of 16 bytes, as must its rows.
    pub fn multiply(&self, gemm: &Gemm<'_>, workspace: &GpuTensor) -> Result<()> {
        self.run(gemm, workspace, false)
    }

    fn run(&self, gemm: &Gemm<'_>, workspace: &GpuTensor, rehearsing: bool) -> Result<()> {
        let &Gemm { out, x, w, transpose_w, bias, gelu, route } = gemm;
        let (inner, outer) = if transpose_w { (w.cols(), w.rows()) } else { (w.rows(), w.cols()) };
        assert_eq!((x.rows(), x.cols(), out.cols()), (out.rows(), inner, outer), "the operands do not fit");
        assert!(bias.is_none_or(|bias| bias.rows() * bias.cols() == outer), "the bias does not fit");
        if out.rows() == 0 {
            return Ok(());
        }
        let operands = [w, x, out].map(|t| (t.rows(), t.cols(), t.stride, t.precision));
        let multiprocessors = match route {
            BlasRoute::Squeezed(spare) => spare.min(self.gpu.free_multiprocessors()),
            _ if self.gpu.is_exchanging() => self.gpu.free_multiprocessors(),
            _ => 0,
        };
        let shape =
            Shape { operands, transpose_w, bias: bias.is_some(), gelu, multiprocessors, unsplit: route.fixes_order() };
        let mut plans = self.plans.borrow_mut();
        let (description, kernel) = plans.try_get_or_insert(shape, || self.plan(shape, route, rehearsing))?;
        if rehearsing && !self.rehearsed.borrow_mut().insert(*kernel) {
            return Ok(());
        }
        if let Some(bias) = bias {
            description.set_bias(bias.address)?;
        }
        let [w_layout, x_layout, out_layout] = description.layouts();
        let (one, zero, stream) = (1f32, 0f32, self.gpu.raw_stream()?);
        // SAFETY: the layouts were made from these tensors' shapes, and the workspace's size is its own.
        let launch = |workspace: Option<&GpuTensor>| unsafe {
            result::matmul(
                self.handle.0,
                description.operation.0,
                (&raw const one).cast(),
                (&raw const zero).cast(),
                w.address as _,
                w_layout,
                x.address as _,
                x_layout,
                out.address as _,
                out_layout,
                out.address as _,
                out_layout,
                &Algorithm { data: kernel.algorithm },
                workspace.map_or(0, |own| own.address) as _,
                workspace.map_or(0, GpuTensor::span),
                stream.cast(),
            )
        };
        // A version of cuBLASLt that has no variant without the counter refuses before it launches anything.
        if kernel.goes_without_counter && launch(None).is_ok() {
            return Ok(());
        }
        launch(Some(workspace)).or_fail("multiplying matrices")
    }

    fn plan(&self, shape: Shape, route: BlasRoute, rehearsing: bool) -> Result<Plan> {
        let description = Description::new(self.handle.0, shape)?;
        let mut algorithm = self.quickest(&description, !rehearsing && route != BlasRoute::ByShape)?;
        if route.fixes_order() {
            algorithm = self.pinned.borrow_mut().choose(&description, route, algorithm)?;
        }
        let kernel = self.kernel(&description, &algorithm);
        Ok((description, kernel))
    }

    fn kernel(&self, description: &Description, algorithm: &Algorithm) -> Kernel {
        let Shape { operands, transpose_w, bias, gelu, multiprocessors, .. } = description.shape;
        // Where other work holds multiprocessors some thread blocks start late, and the counter lets them take fewer tiles.
        let is_alone_on_hopper = self.gpu.routes.uses_hopper_kernels() && multiprocessors == 0;
        Kernel {
            algorithm: algorithm.data,
            precisions: operands.map(|(.., precision)| precision),
            switches: [transpose_w, bias, gelu],
            goes_without_counter: is_alone_on_hopper
                && description.workspace_bytes(algorithm) == Some(size_of::<u32>()),
        }
    }

    /// The best kernel. With `prefer_loaded`, a small product takes the best of those that a rehearsal has loaded.
    fn quickest(&self, description: &Description, prefer_loaded: bool) -> Result<Algorithm> {
        let shape = description.shape;
        let [_, (rows, inputs, ..), (_, outputs, ..)] = shape.operands;
        let on_hopper = self.gpu.routes.uses_hopper_kernels();
        // A cluster needs several multiprocessors of one group. Other work may hold any of them, so some cluster would often
        // wait for it to end. Kernels whose order of sums is fixed stay as they are.
        let is_crowded = on_hopper && shape.multiprocessors > 0 && !shape.unsplit;
        let fitted = |algorithm| if is_crowded { choice::without_clusters(description, algorithm) } else { algorithm };
        // Our own choice was measured only for linear layers that have a whole Hopper to themselves.
        let best = if on_hopper && shape.transpose_w && shape.multiprocessors == 0 {
            let (plain, multiprocessors) = (!shape.bias && !shape.gelu, self.gpu.multiprocessors);
            Problem { rows, inputs, outputs, plain, multiprocessors }.choose(description)?
        } else {
            fitted(description.suggestions(1)?[0])
        };
        let rehearsed = self.rehearsed.borrow();
        let is_loaded = |algorithm: &Algorithm| rehearsed.contains(&self.kernel(description, algorithm));
        if rows * inputs * outputs > SMALL || !prefer_loaded || rehearsed.is_empty() || is_loaded(&best) {
            return Ok(best);
        }
        let loaded = description.suggestions(ALL)?.into_iter().map(fitted).find(is_loaded);
        Ok(loaded.unwrap_or(best))
    }
}
