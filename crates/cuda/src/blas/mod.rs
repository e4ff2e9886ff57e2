//! Matrix products through cuBLASLt: bf16 operands with f32 accumulation, or FP8 operands.
//!
//! FP8's scales are not applied here. cuBLASLt can take a scale for each row only on Hopper, and there its kernels for
//! that are 10 to 30% slower than those for plain codes.

mod choice;

use std::cell::RefCell;
use std::num::NonZero;

use cudarc::cublaslt::sys::{
    cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType,
};
use cudarc::cublaslt::{result, sys};
use lru::LruCache;
use omni_backend::{Precision, Result, Tensor};

use self::choice::Problem;
use crate::gpu::Gpu;
use crate::links::EXCHANGE_MULTIPROCESSORS;
use crate::status::{Status, failure};
use crate::tensor::GpuTensor;

/// The scratch memory that cuBLASLt recommends on Hopper, and more than enough before it.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
/// Each size and prompt length adds a dozen plans, and making one again takes well under a millisecond.
const PLANS: NonZero<usize> = NonZero::new(1024).unwrap();

/// As many as cuBLASLt makes.
const SUGGESTIONS: usize = 8;

/// `out = x wᵀ + bias`, or `out = x w`.
pub(crate) struct Product<'a> {
    pub out: &'a GpuTensor,
    pub x: &'a GpuTensor,
    pub w: &'a GpuTensor,
    pub transpose_w: bool,
    pub bias: Option<&'a GpuTensor>,
    /// Whether GELU follows.
    pub gelu: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    /// Rows, columns, stride and precision of `w`, `x` and `out`.
    operands: [(usize, usize, usize, Precision); 3],
    transpose_w: bool,
    bias: bool,
    gelu: bool,
    /// How many it may use, or 0 for all.
    multiprocessors: usize,
}

pub(crate) struct Blas {
    gpu: Gpu,
    handle: Owned<sys::cublasLtHandle_t>,
    plans: RefCell<LruCache<Shape, Plan>>,
}

// SAFETY: the handle and descriptors belong to no thread, and the `RefCell` keeps them to one at a time.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let handle = Owned(result::create_handle().or_fail("starting")?, result::destroy_handle);
        Ok(Self { gpu: gpu.clone(), handle, plans: RefCell::new(LruCache::new(PLANS)) })
    }

    /// Every operand must start on a multiple of 16 bytes, as must its rows.
    pub fn multiply(&self, product: &Product<'_>, workspace: &GpuTensor) -> Result<()> {
        let &Product { out, x, w, transpose_w, bias, gelu } = product;
        let (inner, outer) = if transpose_w { (w.cols(), w.rows()) } else { (w.rows(), w.cols()) };
        assert_eq!((x.rows(), x.cols(), out.cols()), (out.rows(), inner, outer), "the factors do not fit");
        assert!(bias.is_none_or(|bias| bias.rows() * bias.cols() == outer), "the bias does not fit");
        if out.rows() == 0 {
            return Ok(());
        }
        let operands = [w, x, out].map(|t| (t.rows(), t.cols(), t.stride, t.precision));
        let spare = self.gpu.multiprocessors.saturating_sub(EXCHANGE_MULTIPROCESSORS);
        let multiprocessors = if self.gpu.is_exchanging() { spare } else { 0 };
        let shape = Shape { operands, transpose_w, bias: bias.is_some(), gelu, multiprocessors };
        // Only layers that have the whole of a Hopper to themselves have been studied.
        let problem = (self.gpu.is_hopper() && transpose_w && multiprocessors == 0).then(|| Problem {
            rows: x.rows(),
            inputs: inner,
            outputs: outer,
            plain: bias.is_none() && !gelu,
            multiprocessors: self.gpu.multiprocessors,
        });
        let mut plans = self.plans.borrow_mut();
        let plan = plans.try_get_or_insert(shape, || Plan::new(self.handle.0, shape, problem))?;
        if let Some(bias) = bias {
            set(plan.operation.0, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.address)?;
        }
        let [w_layout, x_layout, out_layout] = plan.layouts.each_ref().map(|layout| layout.0);
        let (one, zero) = (1f32, 0f32);
        // SAFETY: the layouts were made from these tensors' shapes, and the workspace's size is its own.
        unsafe {
            result::matmul(
                self.handle.0,
                plan.operation.0,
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
                &plan.algorithm,
                workspace.address as _,
                workspace.span(),
                self.gpu.raw_stream().cast(),
            )
        }
        .or_fail("multiplying matrices")
    }
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDesc_t>,
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Plan {
    /// cuBLASLt is column-major, so it sees every matrix transposed and computes `outᵀ = w xᵀ`.
    fn new(handle: sys::cublasLtHandle_t, shape: Shape, problem: Option<Problem>) -> Result<Self> {
        let doing = &format!("planning a product of {:?}", shape.operands.map(|(rows, cols, ..)| [rows, cols]));
        let operation =
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F);
        let operation = Owned(operation.or_fail(doing)?, result::destroy_matmul_desc);
        set(operation.0, Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(shape.transpose_w))?;
        set(operation.0, Setting::CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, shape.multiprocessors as i32)?;
        let epilogue = match (shape.bias, shape.gelu) {
            (false, false) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            (true, false) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            (false, true) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU,
            (true, true) => sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        set(operation.0, Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        if shape.operands[0].3 == Precision::Fp8 {
            // The tensor cores then keep fewer bits of the sum, but still far more than the operands have.
            set(operation.0, Setting::CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1i8)?;
        }
        let [w, x, out] = shape.operands.map(|(rows, cols, stride, precision)| -> Result<_> {
            let kind = match precision {
                Precision::Model => cudaDataType::CUDA_R_16BF,
                Precision::Full => cudaDataType::CUDA_R_32F,
                Precision::Fp8 => cudaDataType::CUDA_R_8F_E4M3,
            };
            let layout = result::create_matrix_layout(kind, cols as u64, rows as u64, stride as i64);
            Ok(Owned(layout.or_fail(doing)?, result::destroy_matrix_layout))
        });
        let (w, x, out) = (w?, x?, out?);

        let preference = Owned(result::create_matmul_pref().or_fail(doing)?, result::destroy_matmul_pref);
        prefer(preference.0, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // A product that is split along its inner dimension must add its parts in f32.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        prefer(preference.0, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32)?;
        for operand in [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            prefer(preference.0, operand, 16u32)?;
        }
        // SAFETY: the results are plain numbers, every descriptor is live, and the list is as long as cuBLASLt is told.
        let suggested: Vec<_> = unsafe {
            let (mut list, mut count): ([sys::cublasLtMatmulHeuristicResult_t; SUGGESTIONS], _) =
                (std::mem::zeroed(), 0);
            let wanted = if problem.is_some() { SUGGESTIONS as i32 } else { 1 };
            let (operation, to) = (operation.0, list.as_mut_ptr());
            sys::cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation,
                w.0,
                x.0,
                out.0,
                out.0,
                preference.0,
                wanted,
                to,
                &mut count,
            )
            .result()
            .or_fail(doing)?;
            list[..count as usize].iter().map(|result| result.algo).collect()
        };
        let first = *suggested.first().ok_or_else(|| failure("cuBLASLt", doing, "it has no kernel for that"))?;
        // SAFETY: likewise.
        let is_valid = |algorithm: &sys::cublasLtMatmulAlgo_t| unsafe {
            let mut needs = std::mem::zeroed();
            let status =
                sys::cublasLtMatmulAlgoCheck(handle, operation.0, w.0, x.0, out.0, out.0, algorithm, &mut needs);
            status.result().is_ok() && needs.workspaceSize <= WORKSPACE_BYTES
        };
        let algorithm = problem.map_or(first, |problem| problem.choose(&suggested, is_valid));
        Ok(Self { operation, layouts: [w, x, out], algorithm })
    }
}

fn set<T>(operation: sys::cublasLtMatmulDesc_t, setting: Setting, value: T) -> Result<()> {
    // SAFETY: cuBLASLt checks the size against the attribute's, and copies the value.
    unsafe { result::set_matmul_desc_attribute(operation, setting, (&raw const value).cast(), size_of::<T>()) }
        .or_fail("describing a product")
}

fn prefer<T>(preference: sys::cublasLtMatmulPreference_t, setting: Preference, value: T) -> Result<()> {
    // SAFETY: cuBLASLt checks the size against the attribute's, and copies the value.
    unsafe { result::set_matmul_pref_attribute(preference, setting, (&raw const value).cast(), size_of::<T>()) }
        .or_fail("describing a product")
}

/// A cuBLASLt object and its destructor.
struct Owned<T: Copy>(T, unsafe fn(T) -> std::result::Result<(), result::CublasError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is destroyed once, and enqueued work does not refer to it.
        let _ = unsafe { (self.1)(self.0) };
    }
}
