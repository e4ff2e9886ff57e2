//! A matrix in GPU memory, and the form in which kernels see one.

use std::ops::Range;
use std::rc::{Rc, Weak};

use omni_backend::{Packing, Precision, Result, Tensor};

use crate::memory::Allocation;
use crate::routes::{VECTOR, misaligned};

/// A view of a row-major matrix on the GPU.
#[derive(Clone)]
pub struct GpuTensor {
    /// Keeps the memory alive.
    allocation: Rc<Allocation>,
    pub(crate) address: u64,
    rows: usize,
    cols: usize,
    /// Values from one row to the next.
    pub(crate) stride: usize,
    pub(crate) precision: Precision,
    /// Scales still to be applied. Set on 8-bit matrices, and on the products of FP8.
    scales: Option<Rc<Scales>>,
}

/// What turns a stored number into its value: `number * rows[row] * cols[col] + bias[col]`. Each field is a column vector.
pub(crate) struct Scales {
    pub rows: GpuTensor,
    pub cols: Option<GpuTensor>,
    pub bias: Option<GpuTensor>,
}

pub(crate) fn value_bytes(precision: Precision) -> usize {
    match precision {
        Precision::Model => 2,
        Precision::Full => 4,
        Precision::Fp8 | Precision::Int8 => 1,
    }
}

impl GpuTensor {
    /// A dense matrix at `offset` bytes into `allocation`.
    pub(crate) fn new(
        allocation: Rc<Allocation>,
        offset: usize,
        [rows, cols]: [usize; 2],
        precision: Precision,
    ) -> Self {
        assert!(offset + rows * cols * value_bytes(precision) <= allocation.bytes, "a tensor overruns its memory");
        Self {
            address: allocation.address + offset as u64,
            allocation,
            rows,
            cols,
            stride: cols,
            precision,
            scales: None,
        }
    }

    /// The memory that the matrix lies in.
    pub(crate) fn allocation(&self) -> Weak<Allocation> {
        Rc::downgrade(&self.allocation)
    }

    /// An 8-bit matrix, given the scale of each of its rows.
    pub(crate) fn with_row_scales(self, rows: Self) -> Self {
        self.with_scales(Some(Scales { rows, cols: None, bias: None }))
    }

    pub(crate) fn with_scales(self, scales: Option<Scales>) -> Self {
        Self { scales: scales.map(Rc::new), ..self }
    }

    /// The same memory without its scales, for writing the finished values over the stored numbers.
    pub(crate) fn storage(&self) -> Self {
        self.clone().with_scales(None)
    }

    /// Whether no scales remain to be applied.
    pub(crate) fn is_finished(&self) -> bool {
        self.scales.is_none()
    }

    /// The scale of each row, if this is an 8-bit matrix.
    pub(crate) fn row_scales(&self) -> Option<&Self> {
        self.scales.as_ref().filter(|_| self.precision.is_8_bit()).map(|scales| &scales.rows)
    }

    /// The bytes from the first value to the last.
    pub(crate) fn span(&self) -> usize {
        self.rows.checked_sub(1).map_or(0, |last| (last * self.stride + self.cols) * value_bytes(self.precision))
    }

    /// For a kernel that reads single values.
    pub(crate) fn unaligned_view(&self) -> View {
        assert!(self.is_finished(), "an operation that applies no scales was given a matrix that has some");
        let is_f32 = i32::from(self.precision == Precision::Full);
        View { data: self.address, stride: self.stride as i32, rows: self.rows as i32, cols: self.cols as i32, is_f32 }
    }

    /// For a kernel that reads eight values at a time.
    pub(crate) fn view(&self) -> Result<View> {
        if !(self.cols | self.stride).is_multiple_of(VECTOR) || !self.address.is_multiple_of(16) {
            return Err(misaligned(self.cols));
        }
        Ok(self.unaligned_view())
    }

    /// A view of this shape, which repeats the tensor's row if it has only one.
    pub(crate) fn broadcast(&self, rows: usize, cols: usize) -> Result<View> {
        assert!(self.cols == cols && [1, rows].contains(&self.rows), "an operand is misshapen");
        let view = self.view()?;
        Ok(if self.rows == rows { view } else { View { stride: 0, rows: rows as i32, ..view } })
    }

    /// For a kernel that takes only bf16 and trusts its operands to have this shape.
    pub(crate) fn bf16(&self, rows: usize, cols: usize) -> Result<View> {
        assert_eq!((self.precision, self.rows, self.cols), (Precision::Model, rows, cols), "an operand is misshapen");
        self.view()
    }

    /// [`bf16`](Self::bf16), for a kernel that applies any remaining scales itself.
    pub(crate) fn unscaled(&self, rows: usize, cols: usize) -> Result<(View, ScalesView)> {
        Ok((self.storage().bf16(rows, cols)?, self.scales.as_deref().map(Scales::view).unwrap_or_default()))
    }

    /// For a kernel that takes either bf16 or 8 bits. The view of the other precision is empty.
    pub(crate) fn bf16_or_codes(&self, rows: usize, cols: usize) -> Result<(View, CodesView)> {
        let Some(scales) = self.row_scales() else { return Ok((self.bf16(rows, cols)?, CodesView::default())) };
        assert!((self.rows, self.cols) == (rows, cols) && self.stride.is_multiple_of(8), "an operand is misshapen");
        Ok((View::default(), CodesView { data: self.address, scales: scales.address, stride: self.stride as i32 }))
    }
}

impl Scales {
    pub fn view(&self) -> ScalesView {
        ScalesView::of([Some(&self.rows), self.cols.as_ref(), self.bias.as_ref()])
    }

    fn slice(&self, rows: Range<usize>, cols: Range<usize>) -> Rc<Self> {
        let [cols, bias] = [&self.cols, &self.bias].map(|x| x.as_ref().map(|x| x.slice_rows(cols.clone())));
        Rc::new(Self { rows: self.rows.slice_rows(rows), cols, bias })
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
        assert!(self.is_dense() && self.is_finished() && values.is_multiple_of(cols), "the matrix cannot be reshaped");
        Self { rows: values / cols, cols, stride: cols, ..self.clone() }
    }

    fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows out of range");
        let skipped = rows.start * self.stride * value_bytes(self.precision);
        let scales = self.scales.as_ref().map(|scales| scales.slice(rows.clone(), 0..self.cols));
        Self { address: self.address + skipped as u64, rows: rows.len(), scales, ..self.clone() }
    }

    fn slice_cols(&self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns out of range");
        assert!(self.precision != Precision::Int8 || cols.len() == self.cols, "INT8's columns are rotated together");
        let skipped = cols.start * value_bytes(self.precision);
        let scales = self.scales.as_ref().map(|scales| scales.slice(0..self.rows, cols.clone()));
        Self { address: self.address + skipped as u64, cols: cols.len(), scales, ..self.clone() }
    }
}

/// Mirrors `Matrix` in `kernels/matrix.cuh`. The default stands for an operand that is left out.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct View {
    data: u64,
    stride: i32,
    pub rows: i32,
    pub cols: i32,
    is_f32: i32,
}

impl View {
    /// [`GpuTensor::bf16`] of an operand that may be left out.
    pub fn optional(tensor: Option<&GpuTensor>, rows: usize, cols: usize) -> Result<Self> {
        tensor.map_or(Ok(Self::default()), |tensor| tensor.bf16(rows, cols))
    }
}

/// Mirrors `Codes` in `kernels/codes.cuh`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct CodesView {
    data: u64,
    scales: u64,
    stride: i32,
}

/// Mirrors `Factors` in `kernels/codes.cuh`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct ScalesView([u64; 3]);

impl ScalesView {
    /// From the fields of [`Scales`], any of which may be left out.
    pub fn of(vectors: [Option<&GpuTensor>; 3]) -> Self {
        Self(vectors.map(|vector| vector.map_or(0, |vector| vector.address)))
    }
}

/// Mirrors `Packing` in `kernels/matrix.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Starts {
    count: i32,
    starts: [i32; Packing::MAX_SEQUENCES + 1],
}

impl Default for Starts {
    fn default() -> Self {
        Self::new(&Packing::new([]), 0)
    }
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
