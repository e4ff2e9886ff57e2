//! cuBLASLt's descriptors for one GEMM.

use cudarc::cublaslt::sys::{
    cublasLtMatmulAlgo_t as Algorithm, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType,
};
use cudarc::cublaslt::{result, sys};
use omni_backend::{Precision, Result};

use super::WORKSPACE_BYTES;
use crate::status::{Status, failure};

/// As many suggestions as cuBLASLt makes.
pub(super) const ALL: usize = 8;
/// Enough scratch memory for a kernel's counters, and too little for the partial sums of a split product.
const UNSPLIT_WORKSPACE_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// Rows, columns, stride and precision of `w`, `x` and `out`.
    pub operands: [(usize, usize, usize, Precision); 3],
    pub transpose_w: bool,
    pub bias: bool,
    pub gelu: bool,
    /// The multiprocessors that it may use, or 0 for all.
    pub multiprocessors: usize,
    /// Whether to ask only for kernels that do not split the inner dimension.
    pub unsplit: bool,
}

impl Shape {
    fn planning(&self) -> String {
        format!("planning a product of {:?}", self.operands.map(|(rows, cols, ..)| [rows, cols]))
    }
}

pub(super) struct Description {
    pub handle: sys::cublasLtHandle_t,
    pub shape: Shape,
    pub operation: Owned<sys::cublasLtMatmulDesc_t>,
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
    preference: Owned<sys::cublasLtMatmulPreference_t>,
}

impl Description {
    /// cuBLASLt is column-major, so it sees every matrix transposed and computes `outᵀ = w xᵀ`.
    pub fn new(handle: sys::cublasLtHandle_t, shape: Shape) -> Result<Self> {
        let doing = &shape.planning();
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
                Precision::Int8 => unreachable!("INT8 has a GEMM of its own"),
            };
            let layout = result::create_matrix_layout(kind, cols as u64, rows as u64, stride as i64);
            Ok(Owned(layout.or_fail(doing)?, result::destroy_matrix_layout))
        });
        let (w, x, out) = (w?, x?, out?);

        let preference = Owned(result::create_matmul_pref().or_fail(doing)?, result::destroy_matmul_pref);
        let (workspace_bytes, reduction) = if shape.unsplit {
            (UNSPLIT_WORKSPACE_BYTES, sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_NONE)
        } else {
            // A product that is split along its inner dimension must add its parts in f32.
            (WORKSPACE_BYTES, sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
        };
        prefer(preference.0, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes as u64)?;
        prefer(preference.0, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction)?;
        for operand in [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            prefer(preference.0, operand, 16u32)?;
        }
        Ok(Self { handle, shape, operation, layouts: [w, x, out], preference })
    }

    /// The layouts of `w`, `x` and `out`.
    pub fn layouts(&self) -> [sys::cublasLtMatrixLayout_t; 3] {
        self.layouts.each_ref().map(|layout| layout.0)
    }

    /// The kernels that cuBLASLt suggests: at least one and at most `count`, the best first.
    pub fn suggestions(&self, count: usize) -> Result<Vec<Algorithm>> {
        let ([w, x, out], doing) = (self.layouts(), &self.shape.planning());
        let (handle, operation, preference) = (self.handle, self.operation.0, self.preference.0);
        // SAFETY: a result is plain numbers.
        let (mut list, mut found) = (vec![unsafe { std::mem::zeroed() }; count], 0);
        let (count, to) = (count as i32, list.as_mut_ptr());
        // SAFETY: every descriptor is live, and the list is as long as cuBLASLt is told.
        let status = unsafe {
            sys::cublasLtMatmulAlgoGetHeuristic(handle, operation, w, x, out, out, preference, count, to, &mut found)
        };
        status.result().or_fail(doing)?;
        if found == 0 {
            return Err(failure("cuBLASLt", doing, "it has no kernel for that"));
        }
        Ok(list[..found as usize].iter().map(|result| result.algo).collect())
    }

    pub fn allows(&self, algorithm: &Algorithm) -> bool {
        self.workspace_bytes(algorithm).is_some_and(|bytes| bytes <= WORKSPACE_BYTES)
    }

    /// The scratch memory that a kernel asks for, if it can run the product.
    pub fn workspace_bytes(&self, algorithm: &Algorithm) -> Option<usize> {
        let [w, x, out] = self.layouts();
        // SAFETY: a result is plain numbers, and every descriptor is live.
        unsafe {
            let mut needs = std::mem::zeroed();
            let status =
                sys::cublasLtMatmulAlgoCheck(self.handle, self.operation.0, w, x, out, out, algorithm, &mut needs);
            status.result().is_ok().then_some(needs.workspaceSize)
        }
    }

    pub fn set_bias(&self, address: u64) -> Result<()> {
        set(self.operation.0, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address)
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
pub(super) struct Owned<T: Copy>(pub T, pub unsafe fn(T) -> std::result::Result<(), result::CublasError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is destroyed once, and enqueued work does not refer to it.
        let _ = unsafe { (self.1)(self.0) };
    }
}
