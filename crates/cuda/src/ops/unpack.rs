//! Launching `kernels/unpack*.cu`, which turn a quantised file's blocks into a weight that a GEMM can read.

use omni_backend::{Backend, Dtype, GgmlDType, Packed, PackedRun, Precision, Result, Tensor};

use crate::kernels::{Argument, Grid};
use crate::{Cuda, GpuTensor};

/// Mirrors `PackedRows` in `kernels/packed.cuh`.
#[repr(C)]
struct PackedRows {
    data: u64,
    row_bytes: i32,
    dtype: i32,
    skipped: i32,
    scaled: i32,
    cols: i32,
    group: i32,
}

impl Argument for PackedRows {}

/// One launch for each run of rows.
pub(super) fn unpack(cuda: &Cuda, words: &GpuTensor, packed: &Packed) -> Result<GpuTensor> {
    assert!(words.is_dense() && packed.bytes() <= words.span(), "the words are not those of this weight");
    let (weight, cols) = (cuda.empty(packed.rows(), packed.cols, packed.precision)?, packed.cols);
    for PackedRun { rows, start, format } in &packed.runs {
        let (in_bf16, in_8_bits) = weight.slice_rows(rows.clone()).bf16_or_codes(rows.len(), cols)?;
        let from = PackedRows {
            data: words.address + *start as u64,
            row_bytes: format.bytes as i32,
            dtype: number(format.dtype),
            skipped: format.skipped as i32,
            scaled: format.scaled.into(),
            cols: cols as i32,
            group: format.dtype.block_values() as i32,
        };
        let (kernel, width) = match (format.dtype, packed.precision) {
            (Dtype::RotatedI8 { .. }, Precision::Model) => ("unpack_rotated", format.stored_values(cols)),
            (Dtype::RotatedI8 { .. }, _) => unreachable!("rotated bytes are no smaller than a weight in 8 bits"),
            (_, Precision::Fp8) => ("unpack_to_fp8", cols),
            (_, Precision::Int8) => ("unpack_to_int8", cols),
            _ => ("unpack_to_bf16", cols),
        };
        let out: &dyn Argument = if packed.precision.is_8_bit() { &in_8_bits } else { &in_bf16 };
        // SAFETY: the run lies within the words, the output's shape was checked, and no packed row is too wide.
        unsafe { cuda.launch(kernel, Grid::of_rows(rows.len(), width), &[out, &from]) }?;
    }
    Ok(weight)
}

/// As `Dtype` in `kernels/dtypes.cuh` numbers the types.
fn number(dtype: Dtype) -> i32 {
    match dtype {
        Dtype::F32 => 0,
        Dtype::F16 => 1,
        Dtype::Bf16 => 2,
        Dtype::E4m3 => 3,
        Dtype::E5m2 => 4,
        Dtype::I8 | Dtype::RotatedI8 { .. } => 5,
        Dtype::Gguf(GgmlDType::Q4_0) => 6,
        Dtype::Gguf(GgmlDType::Q4_1) => 7,
        Dtype::Gguf(GgmlDType::Q5_0) => 8,
        Dtype::Gguf(GgmlDType::Q5_1) => 9,
        Dtype::Gguf(GgmlDType::Q8_0) => 10,
        Dtype::Gguf(GgmlDType::Q2K) => 11,
        Dtype::Gguf(GgmlDType::Q3K) => 12,
        Dtype::Gguf(GgmlDType::Q4K) => 13,
        Dtype::Gguf(GgmlDType::Q5K) => 14,
        Dtype::Gguf(GgmlDType::Q6K) => 15,
        Dtype::Gguf(other) => unreachable!("no file with {other:?} is opened"),
    }
}
