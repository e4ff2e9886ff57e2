//! The f32 backend: the default without a GPU, and the twin that every kernel is tested against.
//!
//! Storage and matrix products are candle's. The operations between them are plain loops over rows, written to be
//! obviously right.

mod attention;
mod image;
mod matrix;
mod rows;

use omni_backend::{
    Attention, Backend, Branch, Conv, Device, Error, FeatureMap, Fence, GroupNorm, Linear, Norm, OpTime, Packing,
    Patches, Precision, QkNormRope, Result, Tensor, Weight,
};
use rayon::prelude::*;

pub use matrix::Matrix;

/// The host's processors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

impl Backend for Cpu {
    type Tensor = Matrix;

    fn device(&self) -> Result<Device> {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's limit binds before the host's. Page cache counts against it but can be reclaimed.
        let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        let free = system.available_memory().min(limit);
        Ok(Device {
            name: "the CPU".into(),
            free_bytes: (free > 0).then_some(free as usize),
            value_bytes: size_of::<f32>(),
            resident_threads: None,
        })
    }

    fn load(&self, weights: &[Weight<'_>], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<Matrix>> {
        let load = |weight: &Weight<'_>| {
            let mut values = vec![0.0; weight.values()];
            weight.read(0..weight.rows(), &mut values);
            progress(values.len());
            Matrix::new(values, weight.cols())
        };
        weights.par_iter().map(load).collect()
    }

    fn upload(&self, values: &[f32], cols: usize, _: Precision) -> Result<Matrix> {
        Matrix::new(values.to_vec(), cols)
    }

    fn download(&self, x: &Matrix) -> Result<Vec<f32>> {
        Ok(x.view().iter().flatten().copied().collect())
    }

    fn concat(&self, parts: &[Matrix], _: Precision) -> Result<Matrix> {
        let mut values = Vec::new();
        parts.iter().for_each(|part| part.view().iter().for_each(|row| values.extend_from_slice(row)));
        Matrix::new(values, parts[0].cols())
    }

    fn linear(&self, x: &Matrix, layer: &Linear<Matrix>) -> Result<Matrix> {
        let product = x.times_transposed(&layer.weight)?;
        match &layer.bias {
            Some(bias) => rows::add_bias(&product, bias, None),
            None => Ok(product),
        }
    }

    fn swiglu(&self, x: &Matrix, gate_up: &Matrix) -> Result<Matrix> {
        let (both, width) = (x.times_transposed(gate_up)?, gate_up.rows() / 2);
        both.slice_cols(0..width).zip(&both.slice_cols(width..2 * width), |gate, up| rows::silu(gate) * up)
    }

    fn silu(&self, x: &Matrix) -> Result<Matrix> {
        x.zip(x, |x, _| rows::silu(x))
    }

    fn norm(&self, x: &Matrix, norm: &Norm<Matrix>, scale: Option<&Matrix>, packing: &Packing) -> Result<Matrix> {
        let normed = rows::normalize(x, norm)?;
        match scale {
            Some(scale) => rows::modulate(&normed, scale, packing, |scale| 1.0 + scale),
            None => Ok(normed),
        }
    }

    fn add(&self, x: &Matrix, branch: &Branch<Matrix>, packing: &Packing) -> Result<Matrix> {
        let mut y = branch.output.clone();
        if let Some(norm) = &branch.norm {
            y = rows::normalize(&y, norm)?;
        }
        if let Some(gate) = &branch.gate {
            y = rows::modulate(&y, &gate.values, packing, |value| if gate.tanh { value.tanh() } else { value })?;
        }
        x.zip(&y, |x, y| x + y)
    }

    fn qk_norm_rope(&self, qkv: Matrix, op: &QkNormRope<'_, Matrix>) -> Result<Matrix> {
        attention::qk_norm_rope(&qkv, op)
    }

    fn attention(&self, op: &Attention<'_, Matrix>) -> Result<Matrix> {
        attention::attend(op)
    }

    fn guide(&self, positive: &Matrix, negative: &Matrix, scale: f32, max_ratio: Option<f32>) -> Result<Matrix> {
        let guided = positive.zip(negative, |positive, negative| positive + scale * (positive - negative))?;
        let Some(max_ratio) = max_ratio else { return Ok(guided) };
        let l2 = |x: &Matrix| x.view().iter().flatten().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32;
        let shrink = (max_ratio * l2(positive) / l2(&guided)).min(1.0);
        guided.zip(&guided, |x, _| x * shrink)
    }

    fn add_scaled(&self, x: &Matrix, y: &Matrix, factor: f32) -> Result<Matrix> {
        x.zip(y, |x, y| x + factor * y)
    }

    fn unpatchify(&self, x: &Matrix, patches: Patches, scale: f32, shift: f32) -> Result<FeatureMap<Matrix>> {
        image::unpatchify(x, patches, scale, shift)
    }

    fn conv(
        &self,
        x: &FeatureMap<Matrix>,
        conv: &Conv<Matrix>,
        residual: Option<&Matrix>,
    ) -> Result<FeatureMap<Matrix>> {
        Ok(x.with(rows::add_bias(&image::convolve(x, conv)?, &conv.bias, residual)?))
    }

    fn upsample(&self, x: &FeatureMap<Matrix>) -> Result<FeatureMap<Matrix>> {
        image::upsample(x)
    }

    fn group_moments(&self, x: &Matrix, groups: usize, pixels: usize) -> Result<Matrix> {
        image::group_moments(x, groups, pixels)
    }

    fn group_norm(&self, x: &Matrix, moments: &Matrix, norm: &GroupNorm<Matrix>) -> Result<Matrix> {
        image::group_norm(x, moments, norm)
    }

    fn pixels(&self, x: &Matrix) -> Result<Vec<u8>> {
        let to_byte =
            |x: &f32| x.is_finite().then(|| ((x / 2.0 + 0.5).clamp(0.0, 1.0) * 255.0).round_ties_even() as u8);
        x.slice_cols(0..3).view().iter().flatten().map(to_byte).collect::<Option<_>>().ok_or(Error::NotFinite)
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence::new(|| Ok(())))
    }

    fn take_profile(&self) -> Result<Vec<OpTime>> {
        Ok(Vec::new())
    }
}
