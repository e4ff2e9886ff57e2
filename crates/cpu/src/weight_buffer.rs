//! An imitation of a GPU's weight buffer. It saves no memory, but lets streaming be tested on every layout without a GPU.

use std::cell::RefCell;

use omni_backend::{HostWeight, Result, WeightBuffer};

use crate::matrix::{Matrix, zeros};

pub(crate) struct Buffer {
    weights: Vec<HostWeight>,
    values: RefCell<Vec<f32>>,
}

impl Buffer {
    pub fn new(weights: Vec<HostWeight>, bytes: usize) -> Result<Self> {
        Ok(Self { weights, values: RefCell::new(zeros(bytes / size_of::<f32>())?) })
    }
}

impl WeightBuffer<Matrix> for Buffer {
    fn fetch(&self, weight: usize, offset: usize) -> Result<()> {
        let values: &[f32] = bytemuck::cast_slice((*self.weights[weight].bytes).as_ref());
        self.values.borrow_mut()[offset / size_of::<f32>()..][..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn get(&self, weight: usize, offset: usize) -> Result<Matrix> {
        let HostWeight { shape: [rows, cols], precision, .. } = self.weights[weight];
        let values = self.values.borrow()[offset / size_of::<f32>()..][..rows * cols].to_vec();
        Ok(Matrix::new(values, cols)?.already_in(precision))
    }

    fn bytes_per_second(&self) -> Option<f64> {
        None
    }
}
