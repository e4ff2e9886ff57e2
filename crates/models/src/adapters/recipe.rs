//! Matrices that are described before they are read, so that an adapter's size is known from its header.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;
use omni_backend::{Dtype, Element, StoredRows};

use super::keys::quoted;
use super::{BadAdapter, Outcome};

/// How to make a matrix from the bytes of an adapter's file.
#[derive(Clone)]
pub(super) struct Recipe {
    pub rows: usize,
    pub cols: usize,
    kind: Arc<Kind>,
}

enum Kind {
    Stored {
        key: String,
        start: usize,
        dtype: Dtype,
    },
    Constant(f32),
    Scaled(Recipe, f32),
    Product(Recipe, Recipe),
    Kronecker(Recipe, Recipe),
    /// The rows from this one on.
    Rows(Recipe, usize),
    /// The columns with these indices.
    Columns(Recipe, Vec<usize>),
    Stack(Vec<Recipe>),
    /// With zeros below and to the right.
    Padded(Recipe),
}

impl Recipe {
    fn new([rows, cols]: [usize; 2], kind: Kind) -> Self {
        Self { rows, cols, kind: Arc::new(kind) }
    }

    /// The tensor `key`, whose values start at byte `start` of the file.
    pub fn stored(key: &str, start: usize, dtype: Dtype, shape: [usize; 2]) -> Self {
        Self::new(shape, Kind::Stored { key: key.into(), start, dtype })
    }

    pub fn constant(shape: [usize; 2], value: f32) -> Self {
        Self::new(shape, Kind::Constant(value))
    }

    /// The rows of `parts`, which are equally wide and at least one.
    pub fn stack(parts: Vec<Self>) -> Self {
        Self::new([parts.iter().map(|part| part.rows).sum(), parts[0].cols], Kind::Stack(parts))
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn scaled(self, factor: f32) -> Self {
        Self::new(self.shape(), Kind::Scaled(self, factor))
    }

    pub fn times(self, right: Self) -> Self {
        Self::new([self.rows, right.cols], Kind::Product(self, right))
    }

    pub fn kronecker(self, right: Self) -> Self {
        Self::new([self.rows * right.rows, self.cols * right.cols], Kind::Kronecker(self, right))
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self::new([rows.len(), self.cols], Kind::Rows(self.clone(), rows.start))
    }

    /// The second half of the rows, and then the first.
    pub fn with_halves_swapped(&self) -> Self {
        Self::stack(vec![self.slice_rows(self.rows / 2..self.rows), self.slice_rows(0..self.rows / 2)])
    }

    pub fn pick_columns(&self, columns: Vec<usize>) -> Self {
        Self::new([self.rows, columns.len()], Kind::Columns(self.clone(), columns))
    }

    pub fn padded(self, shape: [usize; 2]) -> Self {
        Self::new(shape, Kind::Padded(self))
    }

    /// The matrix's size in `dtype`.
    pub fn bytes(&self, dtype: Dtype) -> usize {
        self.rows * self.cols * dtype.block_bytes()
    }

    /// Writes the values to `out`, row by row, in `dtype`: bf16 or f32.
    pub fn make(&self, file: &[u8], dtype: Dtype, out: &mut [u8]) -> Outcome<()> {
        let mut values = vec![0.0; self.cols];
        for (row, out) in out.chunks_exact_mut(self.cols * dtype.block_bytes()).enumerate() {
            self.write_row(file, row, &mut values)?;
            // The kernels keep an adapter from other requests' rows by multiplying it by zero, so it must be finite.
            if !are_within_range(&values) {
                return Err(BadAdapter("its values overflow once alpha is applied; correct its alpha".into()));
            }
            if dtype == Dtype::F32 {
                out.copy_from_slice(bytemuck::cast_slice(&values));
                continue;
            }
            for (out, &value) in out.as_chunks_mut().0.iter_mut().zip(&values) {
                *out = <bf16 as Element>::from_f32(value).to_le_bytes();
            }
        }
        Ok(())
    }

    fn row(&self, file: &[u8], row: usize) -> Outcome<Vec<f32>> {
        let mut values = vec![0.0; self.cols];
        self.write_row(file, row, &mut values).map(|()| values)
    }

    fn write_row(&self, file: &[u8], row: usize, out: &mut [f32]) -> Outcome<()> {
        match &*self.kind {
            Kind::Stored { key, start, dtype } => {
                StoredRows::matrix(&file[*start..], *dtype, self.rows, self.cols).read_row(row, out);
                if !are_within_range(out) {
                    let remedy = "use an earlier save, from before the training diverged";
                    return Err(BadAdapter(format!("{} holds NaN or infinity; {remedy}", quoted(key))));
                }
            }
            Kind::Constant(value) => out.fill(*value),
            Kind::Scaled(matrix, factor) => {
                matrix.write_row(file, row, out)?;
                out.iter_mut().for_each(|value| *value *= factor);
            }
            Kind::Product(left, right) => {
                let mut term = vec![0.0; self.cols];
                out.fill(0.0);
                for (inner, weight) in left.row(file, row)?.into_iter().enumerate() {
                    right.write_row(file, inner, &mut term)?;
                    out.iter_mut().zip(&term).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            Kind::Kronecker(left, right) => {
                let values = right.row(file, row % right.rows)?;
                for (run, weight) in out.chunks_exact_mut(right.cols).zip(left.row(file, row / right.rows)?) {
                    run.iter_mut().zip(&values).for_each(|(out, value)| *out = weight * value);
                }
            }
            Kind::Rows(matrix, first) => matrix.write_row(file, first + row, out)?,
            Kind::Columns(matrix, columns) => {
                let values = matrix.row(file, row)?;
                out.iter_mut().zip(columns).for_each(|(out, &col)| *out = values[col]);
            }
            Kind::Stack(parts) => {
                let mut row = row;
                for part in parts {
                    let Some(beyond) = row.checked_sub(part.rows) else { return part.write_row(file, row, out) };
                    row = beyond;
                }
            }
            Kind::Padded(matrix) if row < matrix.rows => {
                matrix.write_row(file, row, &mut out[..matrix.cols])?;
                out[matrix.cols..].fill(0.0);
            }
            Kind::Padded(_) => out.fill(0.0),
        }
        Ok(())
    }
}

/// Whether bf16 can hold all `values`. It does not stop at the first fault, so that the loop is vectorised.
fn are_within_range(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= bf16::MAX.to_f32_const()))
}
