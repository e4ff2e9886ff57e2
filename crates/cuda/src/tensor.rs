//! A matrix in GPU memory, and the form in which kernels see one.

use std::ops::Range;
use std::rc::Rc;

use omni_backend::{Error, Packing, Precision, Result, Tensor};

use crate::memory::Block;

/// A view of a row-major matrix on the GPU.
#[derive(Clone)]
pub struct GpuTensor {
    /// Keeps the memory.
    _block: Rc<Block>,
    pub(crate) address: u64,
    rows: usize,
    cols: usize,
    /// Values from one row to the next.
    pub(crate) stride: usize,
    pub(crate) precision: Precision,
}

pub(crate) fn value_bytes(precision: Precision) -> usize {
    match precision {
        Precision::Model => 2,
        Precision::Full => 4,
    }
}

impl GpuTensor {
    /// A dense matrix at `offset` bytes into `block`.
    pub(crate) fn new(block: Rc<Block>, offset: usize, [rows, cols]: [usize; 2], precision: Precision) -> Self {
        assert!(offset + rows * cols * value_bytes(precision) <= block.bytes, "a tensor overruns its memory");
        Self { address: block.address + offset as u64, _block: block, rows, cols, stride: cols, precision }
    }

    /// The bytes from the first value to the last.
    pub(crate) fn span(&self) -> usize {
        self.rows.checked_sub(1).map_or(0, |last| (last * self.stride + self.cols) * value_bytes(self.precision))
    }

    /// For a kernel that reads single values.
    pub(crate) fn unaligned_view(&self) -> View {
        let is_f32 = i32::from(self.precision == Precision::Full);
        View { data: self.address, stride: self.stride as i64, rows: self.rows as i32, cols: self.cols as i32, is_f32 }
    }

    /// For a kernel that reads eight values at a time.
    pub(crate) fn view(&self) -> Result<View> {
        if !(self.cols | self.stride).is_multiple_of(8) || !self.address.is_multiple_of(16) {
            let width = self.cols;
            return Err(Error::Unsupported(format!(
                "the model has a layer {width} wide, and the GPU needs multiples of 8: pass `--device cpu`"
            )));
        }
        Ok(self.unaligned_view())
    }

    /// For a kernel that takes only bf16 and trusts its operands to have this shape.
    pub(crate) fn bf16(&self, rows: usize, cols: usize) -> Result<View> {
        assert_eq!((self.precision, self.rows, self.cols), (Precision::Model, rows, cols), "an operand is misshapen");
        self.view()
    }
}

impl Tensor for GpuTensor {
    fn rows(&self) -> usize {
        self.rows
    }

    fn cols(&self) -> usize {
        self.cols
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn is_dense(&self) -> bool {
        self.stride == self.cols || self.rows <= 1
    }

    fn reshape(&self, cols: usize) -> Self {
        let values = self.rows * self.cols;
        assert!(self.is_dense() && values.is_multiple_of(cols), "the matrix cannot be reshaped");
        Self { rows: values / cols, cols, stride: cols, ..self.clone() }
    }

    fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows out of range");
        let skipped = rows.start * self.stride * value_bytes(self.precision);
        Self { address: self.address + skipped as u64, rows: rows.len(), ..self.clone() }
    }

    fn slice_cols(&self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns out of range");
        let skipped = cols.start * value_bytes(self.precision);
        Self { address: self.address + skipped as u64, cols: cols.len(), ..self.clone() }
    }
}

/// Mirrors `Matrix` in `kernels/matrix.cuh`. The default stands for an operand that is left out.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct View {
    data: u64,
    stride: i64,
    rows: i32,
    cols: i32,
    is_f32: i32,
}

impl View {
    /// [`GpuTensor::bf16`] of an operand that may be left out.
    pub fn optional(tensor: Option<&GpuTensor>, rows: usize, cols: usize) -> Result<Self> {
        tensor.map_or(Ok(Self::default()), |tensor| tensor.bf16(rows, cols))
    }
}

/// Mirrors `Packing` in `kernels/matrix.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Starts {
    count: i32,
    starts: [i32; Packing::MAX_SEQUENCES + 1],
}

impl Starts {
    /// The table of `packing`, which must cover `rows` rows.
    pub fn new(packing: &Packing, rows: usize) -> Self {
        let (count, mut starts) = (packing.sequences().len(), [0; Packing::MAX_SEQUENCES + 1]);
        packing.sequences().enumerate().for_each(|(index, sequence)| starts[index + 1] = sequence.end as i32);
        assert_eq!(starts[count] as usize, rows, "the packing does not cover the rows");
        Self { count: count as i32, starts }
    }
}
