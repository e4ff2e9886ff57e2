//! An f32 matrix in a candle tensor, with direct access to its rows.

use std::ops::Range;

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage, StorageRef};
use omni_backend::{Error, Precision, Result, Tensor};
use rayon::prelude::*;

/// Values below which a piece of work is not worth handing to another thread.
const GRAIN: usize = 1 << 14;

/// A matrix whose rows are each contiguous, though they may lie apart.
#[derive(Clone, Debug)]
pub struct Matrix(candle_core::Tensor, Precision);

impl Matrix {
    fn full(values: candle_core::Tensor) -> Self {
        Self(values, Precision::Full)
    }

    pub(crate) fn new(values: Vec<f32>, cols: usize) -> Result<Self> {
        let rows = values.len() / cols;
        Self::shaped(values, rows, cols)
    }

    /// Like [`new`](Self::new), but the matrix may have no columns.
    pub(crate) fn shaped(values: Vec<f32>, rows: usize, cols: usize) -> Result<Self> {
        candle_core::Tensor::from_vec(values, (rows, cols), &Device::Cpu).map(Self::full).map_err(failed)
    }

    /// Fills each row in parallel, given its index.
    pub(crate) fn from_rows(rows: usize, cols: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Self> {
        let mut values = zeros(rows * cols)?;
        let pieces = values.par_chunks_exact_mut(cols).with_min_len(GRAIN.div_ceil(cols));
        pieces.enumerate().for_each(|(index, row)| fill(index, row));
        Self::new(values, cols)
    }

    /// Combines the values of two matrices of one shape.
    pub(crate) fn zip(&self, other: &Self, combine: impl Fn(f32, f32) -> f32 + Sync) -> Result<Self> {
        assert_eq!(self.0.dims(), other.0.dims(), "the operands differ in shape");
        let (left, right) = (self.view(), other.view());
        Self::from_rows(self.rows(), self.cols(), |row, out| {
            for ((out, &a), &b) in out.iter_mut().zip(left.row(row)).zip(right.row(row)) {
                *out = combine(a, b);
            }
        })
    }

    pub(crate) fn map(&self, apply: impl Fn(f32) -> f32 + Sync) -> Result<Self> {
        self.zip(self, |x, _| apply(x))
    }

    /// The nearest values that `precision` can hold. On the CPU, only 8 bits change them.
    pub(crate) fn rounded(&self, precision: Precision) -> Result<Self> {
        if !precision.is_8_bit() || self.1 == precision {
            return Ok(self.clone());
        }
        let input = self.view();
        let rounded = Self::from_rows(self.rows(), self.cols(), |row, out| {
            out.copy_from_slice(input.row(row));
            precision.round(out);
        })?;
        Ok(Self(rounded.0, precision))
    }

    /// Marks values that have been rounded to `precision`, so that they are not rounded again.
    pub(crate) fn already_in(self, precision: Precision) -> Self {
        if precision.is_8_bit() { Self(self.0, precision) } else { self }
    }

    pub(crate) fn to_vec(&self) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.rows() * self.cols());
        self.view().iter().for_each(|row| values.extend_from_slice(row));
        values
    }

    /// Overwrites this view with a matrix of the same shape, which may share its memory.
    pub(crate) fn assign(&self, x: &Self) -> Result<()> {
        assert_eq!(self.0.dims(), x.0.dims(), "the operands differ in shape");
        self.write(&x.to_vec())
    }

    /// Overwrites this view, row by row.
    pub(crate) fn write(&self, values: &[f32]) -> Result<()> {
        struct Write<'a>(&'a [f32]);
        impl InplaceOp1 for Write<'_> {
            fn name(&self) -> &'static str {
                "write"
            }

            fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
                let CpuStorage::F32(out) = storage else { unreachable!("a matrix holds f32") };
                for (index, row) in self.0.chunks(layout.dims()[1].max(1)).enumerate() {
                    out[layout.start_offset() + index * layout.stride()[0]..][..row.len()].copy_from_slice(row);
                }
                Ok(())
            }
        }
        self.0.inplace_op1(&Write(values)).map_err(failed)
    }

    /// `self otherᵀ`.
    pub(crate) fn times_transposed(&self, other: &Self) -> Result<Self> {
        assert_eq!(self.cols(), other.cols(), "the operands do not fit");
        if self.rows() == 0 {
            return Self::new(Vec::new(), other.rows());
        }
        let product = || self.0.contiguous()?.matmul(&other.0.contiguous()?.t()?);
        product().map(Self::full).map_err(failed)
    }

    pub(crate) fn transposed(&self) -> Result<Self> {
        self.0.t().and_then(|t| t.force_contiguous()).map(Self::full).map_err(failed)
    }

    /// The same values, with no gaps between rows.
    pub(crate) fn contiguous(&self) -> Result<Self> {
        self.0.contiguous().map(Self::full).map_err(failed)
    }

    pub(crate) fn view(&self) -> View<'_> {
        let (storage, layout) = self.0.storage_and_layout();
        View { storage, start: layout.start_offset(), stride: layout.stride()[0], rows: self.rows(), cols: self.cols() }
    }
}

impl Tensor for Matrix {
    fn rows(&self) -> usize {
        self.0.dims()[0]
    }

    fn cols(&self) -> usize {
        self.0.dims()[1]
    }

    fn precision(&self) -> Precision {
        self.1
    }

    fn is_dense(&self) -> bool {
        self.0.is_contiguous() || self.rows() == 0
    }

    fn reshape(&self, cols: usize) -> Self {
        assert!(self.is_dense(), "only a dense matrix can be reshaped");
        Self(self.0.reshape((self.0.elem_count() / cols, cols)).expect("the rows do not divide"), self.1)
    }

    fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self(self.0.narrow(0, rows.start, rows.len()).expect("rows out of range"), self.1)
    }

    fn slice_cols(&self, cols: Range<usize>) -> Self {
        Self(self.0.narrow(1, cols.start, cols.len()).expect("columns out of range"), self.1)
    }
}

/// A matrix's values, borrowed.
pub(crate) struct View<'a> {
    storage: StorageRef<'a>,
    start: usize,
    stride: usize,
    rows: usize,
    cols: usize,
}

impl View<'_> {
    pub(crate) fn row(&self, index: usize) -> &[f32] {
        let Storage::Cpu(CpuStorage::F32(values)) = &*self.storage else { unreachable!("a matrix holds f32") };
        &values[self.start + index * self.stride..][..self.cols]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[f32]> {
        (0..self.rows).map(|index| self.row(index))
    }
}

/// A buffer of zeros. A request decides its size, so running out of memory is an error rather than an abort.
pub(crate) fn zeros(len: usize) -> Result<Vec<f32>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory { bytes: len * size_of::<f32>() })
}

fn failed(error: candle_core::Error) -> Error {
    Error::Unsupported(format!("a CPU operation failed: {error}"))
}
