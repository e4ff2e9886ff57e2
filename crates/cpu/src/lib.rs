//! The f32 backend: the default without a GPU, and the twin that every kernel is tested against.
//!
//! Storage and matrix products are candle's. The operations between them are plain loops over rows, written to be
//! obviously right.

mod attention;
mod image;
mod linear;
mod matrix;
mod messages;
mod quantized_attention;
mod rows;
mod weight_buffer;
mod weights;

use omni_backend::{
    Attention, AttentionShape, Backend, Conv, DeviceInfo, Epilogue, Error, Fade, FeatureMap, Fence, Gate, GroupNorm,
    HostWeight, Linear, Modulation, Norm, NormKind, NormingLinear, OpTime, Operation, Packed, Packing, Partial,
    Patches, Posterior, Precision, QkNormRope, Rescale, Residual, Result, RotatedJob, Shrink, Tensor, Unscaled, Update,
    Weight, WeightBuffer, free_host_bytes,
};
use rayon::prelude::*;

pub use matrix::Matrix;
pub use messages::{Messages, Wire};

/// The host's processors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu {
    /// See [`Backend::is_batch_invariant`].
    pub batch_invariant: bool,
}

/// The backend without batch invariance.
pub const CPU: Cpu = Cpu { batch_invariant: false };

impl Backend for Cpu {
    type Tensor = Matrix;

    fn device(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            name: "the CPU".into(),
            free_bytes: free_host_bytes(0),
            total_bytes: None,
            resident_threads: None,
        })
    }

    fn check(&self, operations: &[Operation]) -> Result<()> {
        operations.iter().try_for_each(|operation| match *operation {
            Operation::Attention(AttentionShape { quantized: true, head_size, .. }) => {
                quantized_attention::check(head_size)
            }
            _ => Ok(()),
        })
    }

    fn is_batch_invariant(&self) -> bool {
        self.batch_invariant
    }

    fn peak_bytes(&self) -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        kilobytes.and_then(|kilobytes| kilobytes.parse().ok()).unwrap_or(0) << 10
    }

    fn load(&self, weights: &[Weight<'_>], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<Matrix>> {
        weights.par_iter().map(|weight| weights::load(weight).inspect(|_| progress(weight.values()))).collect()
    }

    fn convert(weight: &Weight<'_>, out: &mut [u8]) {
        weights::convert(weight, bytemuck::cast_slice_mut(out));
    }

    fn weight_buffer(&self, weights: Vec<HostWeight>, bytes: usize) -> Result<Box<dyn WeightBuffer<Matrix>>> {
        Ok(Box::new(weight_buffer::Buffer::new(weights, bytes)?))
    }

    fn unpack(&self, words: &Matrix, packed: &Packed) -> Result<Matrix> {
        weights::unpack(words, packed)
    }

    fn upload(&self, values: &[f32], cols: usize, _: Precision) -> Result<Matrix> {
        Matrix::new(values.to_vec(), cols)
    }

    fn download(&self, x: &Matrix) -> Result<Vec<f32>> {
        Ok(x.to_vec())
    }

    fn empty(&self, rows: usize, cols: usize, precision: Precision) -> Result<Matrix> {
        // Filled with NaN, so that reading a value before it is written spoils the result visibly.
        let mut values = matrix::zeros(rows * cols)?;
        values.fill(f32::NAN);
        Ok(Matrix::shaped(values, rows, cols)?.already_in(precision))
    }

    fn copy(&self, pairs: &[(Matrix, Matrix)]) -> Result<()> {
        pairs.iter().try_for_each(|(out, x)| out.assign(x))
    }

    fn sum(&self, out: &Matrix, terms: &Matrix) -> Result<()> {
        let (rows, input) = (out.rows(), terms.view());
        let total = Matrix::from_rows(rows, out.cols(), |row, total| {
            for term in (row..terms.rows()).step_by(rows) {
                total.iter_mut().zip(input.row(term)).for_each(|(total, value)| *total += value);
            }
        });
        drop(input);
        out.assign(&total?)
    }

    fn linear(&self, x: &Matrix, layer: &Linear<Matrix>, epilogue: Epilogue) -> Result<Matrix> {
        linear::linear(*self, x, layer, &[], epilogue)
    }

    fn shrink(&self, x: &Matrix, shrinks: &[Shrink<Matrix>]) -> Result<Vec<Matrix>> {
        shrinks.iter().map(|shrink| linear::shrink(*self, x, shrink)).collect()
    }

    fn updated_linear(
        &self,
        x: &Matrix,
        layer: &Linear<Matrix>,
        updates: &[Update<Matrix>],
        epilogue: Epilogue,
    ) -> Result<Matrix> {
        linear::linear(*self, x, layer, updates, epilogue)
    }

    /// The CPU gains nothing by this. It takes every chance, so that its tests cover the callers' use of a GPU's kernel.
    fn try_rotated_linears(&self, jobs: &[RotatedJob<'_, Matrix>]) -> Result<bool> {
        let run =
            |job: &RotatedJob<'_, Matrix>| self.rotated_linear(Some(&job.out), &job.x, &job.layer, &[], &job.rope);
        jobs.iter().try_for_each(|job| run(job).map(drop)).map(|()| true)
    }

    /// The CPU takes every chance of this too, for the same reason.
    fn try_adding_linear(
        &self,
        stream: &Matrix,
        x: &Matrix,
        layer: &Linear<Matrix>,
        gate: &Matrix,
        packing: &Packing,
    ) -> Result<bool> {
        let gate = Some(Gate { values: gate.clone(), tanh: false });
        let residual = Residual { gate, ..Residual::plain(self.linear_unscaled(x, layer)?) };
        stream.assign(&self.add(stream, &residual, packing)?).map(|()| true)
    }

    /// The CPU takes every chance of this, so that its tests cover the callers' use of a GPU's kernel.
    fn try_norming_linear(&self, op: &NormingLinear<'_, Matrix>) -> Result<Option<Matrix>> {
        let output = self.linear_of_pieces(op.pieces, op.layer)?;
        let residual = Residual { norm: op.output_norm.cloned(), gate: op.gate.cloned(), ..Residual::plain(output) };
        let packing = &Packing::new([op.stream.rows()]);
        op.stream.assign(&self.add(op.stream, &residual, packing)?)?;
        self.norm(op.stream, op.norm, op.modulation, packing, Precision::Model).map(Some)
    }

    /// The answer changes only the order of the work. This gives the tests' tiny sequences both orders.
    fn staggers_projections(&self, [first, _]: [&[[usize; 2]]; 2]) -> bool {
        first.iter().all(|&[rows, _]| rows <= 16)
    }

    fn silu(&self, x: &Matrix) -> Result<Matrix> {
        x.map(rows::silu)
    }

    fn gelu(&self, x: &Matrix) -> Result<Matrix> {
        x.map(rows::exact_gelu)
    }

    fn quick_gelu(&self, x: &Matrix) -> Result<Matrix> {
        x.map(|x| x / (1.0 + (-1.702 * x).exp()))
    }

    fn gated_gelu(&self, x: &Matrix) -> Result<Matrix> {
        let width = x.cols() / 2;
        x.slice_cols(0..width).zip(&x.slice_cols(width..2 * width), |gate, up| rows::gelu(gate) * up)
    }

    fn norm(
        &self,
        x: &Matrix,
        norm: &Norm<Matrix>,
        modulation: Option<&Modulation<Matrix>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<Matrix> {
        let mut y = rows::normalize(x, norm)?;
        if let Some(Modulation { scale, shift }) = modulation {
            y = rows::by_sequence(&y, scale, packing, |y, scale| y * (1.0 + scale))?;
            if let Some(shift) = shift {
                y = rows::by_sequence(&y, shift, packing, |y, shift| y + shift)?;
            }
        }
        y.rounded(precision)
    }

    fn add(&self, x: &Matrix, residual: &Residual<Matrix>, packing: &Packing) -> Result<Matrix> {
        let mut y = residual.output.raw().clone();
        if let Some(second) = &residual.second_output {
            y = y.zip(second.raw(), |first, second| first + second)?;
        }
        if let Some(norm) = &residual.norm {
            y = rows::normalize(&y, norm)?;
        }
        if let Some(gate) = &residual.gate {
            let factors = gate.values.map(|value| if gate.tanh { value.tanh() } else { value })?;
            y = rows::by_sequence(&y, &factors, packing, |y, factor| y * factor)?;
        }
        x.zip(&y, |x, y| x + y)
    }

    fn qk_norm_rope(&self, out: Option<&Matrix>, qkv: Unscaled<Matrix>, op: &QkNormRope<'_, Matrix>) -> Result<Matrix> {
        let out = out.unwrap_or(qkv.raw());
        out.assign(&attention::qk_norm_rope(qkv.raw(), op)?)?;
        Ok(out.clone())
    }

    fn attention(&self, op: &Attention<'_, Matrix>) -> Result<Matrix> {
        Ok(attention::attend(op)?.output)
    }

    fn queries_to_hide(&self, heads_sent: usize, scores: usize, most: usize) -> usize {
        // This is not tuned. It gives the tests' tiny sequences every case: no late rows, some, and all of a rank's own.
        (24 * heads_sent / scores).min(most)
    }

    fn biased_attention(&self, op: &Attention<'_, Matrix>, bias: &Matrix) -> Result<Matrix> {
        attention::attend_with_bias(op, bias)
    }

    fn partial_attention(&self, op: &Attention<'_, Matrix>) -> Result<Partial<Matrix>> {
        attention::attend(op)
    }

    fn quantized_attention(&self, op: &Attention<'_, Matrix>) -> Result<Partial<Matrix>> {
        quantized_attention::attend(op)
    }

    fn merge(&self, a: &Partial<Matrix>, b: &Partial<Matrix>, _: Precision) -> Result<Partial<Matrix>> {
        attention::merge(a, b)
    }

    fn guide(&self, positive: &Matrix, negative: &Matrix, scale: f32, rescale: Rescale) -> Result<Matrix> {
        let guided = positive.zip(negative, |positive, negative| positive + scale * (positive - negative))?;
        let l2 = |values: &[f32]| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32;
        match rescale {
            Rescale::None => Ok(guided),
            Rescale::AtMost(ratio) => {
                let shrink = (ratio * l2(&positive.to_vec()) / l2(&guided.to_vec())).min(1.0);
                guided.map(|x| x * shrink)
            }
            Rescale::EachRow => {
                let (plain, input) = (positive.view(), guided.view());
                Matrix::from_rows(guided.rows(), guided.cols(), |row, out| {
                    let factor = l2(plain.row(row)) / l2(input.row(row));
                    out.iter_mut().zip(input.row(row)).for_each(|(out, x)| *out = x * factor);
                })
            }
        }
    }

    fn add_scaled(&self, x: &Matrix, y: &Matrix, factor: f32) -> Result<Matrix> {
        x.zip(y, |x, y| x + factor * y)
    }

    fn multiply_add(&self, x: &Matrix, factor: &Matrix, addend: &Matrix) -> Result<Matrix> {
        if factor.rows() == 1 {
            let all = Packing::new([x.rows()]);
            return rows::add_bias(&rows::by_sequence(x, factor, &all, |x, factor| x * factor)?, addend, None);
        }
        x.zip(factor, |x, factor| x * factor)?.zip(addend, |product, addend| product + addend)
    }

    fn distances(&self, x: &Matrix, from: &Matrix) -> Result<Matrix> {
        assert_eq!((x.rows(), x.cols()), (from.rows(), from.cols()), "the operands differ in shape");
        let (rows, x, from) = (x.rows(), x.view(), from.view());
        Matrix::from_rows(rows, omni_backend::DISTANCE_COLUMNS, |row, out| {
            out[0] = x.row(row).iter().zip(from.row(row)).map(|(x, from)| (x - from).abs()).sum();
            out[1] = from.row(row).iter().map(|from| from.abs()).sum();
        })
    }

    fn unpatchify(&self, x: &Matrix, patches: Patches, scale: f32, shift: f32) -> Result<FeatureMap<Matrix>> {
        image::unpatchify(x, patches, scale, shift)
    }

    fn posterior(&self, x: &Matrix, patches: Patches, affine: &Matrix) -> Result<Posterior<Matrix>> {
        image::posterior(x, patches, affine)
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

    fn moments(&self, x: &Matrix, pixels: usize) -> Result<Matrix> {
        image::moments(x, pixels)
    }

    fn pixel_norm(&self, x: &Matrix, weight: &Matrix, silu: bool) -> Result<Matrix> {
        let normed = rows::normalize(x, &Norm { kind: NormKind::Rms, weight: Some(weight.clone()), eps: 1e-24 })?;
        if silu { self.silu(&normed) } else { Ok(normed) }
    }

    fn fade(&self, out: &Matrix, from: &Matrix, fade: Fade) -> Result<()> {
        out.assign(&image::fade(out, from, fade)?)
    }

    fn group_norm(&self, x: &Matrix, moments: &Matrix, norm: &GroupNorm<Matrix>) -> Result<Matrix> {
        image::group_norm(x, moments, norm)
    }

    fn upload_pixels(&self, rgb: &[u8]) -> Result<Matrix> {
        image::from_pixels(rgb)
    }

    fn pixels(&self, x: &Matrix, rgb: &mut [u8]) -> Result<()> {
        let to_byte =
            |x: &f32| x.is_finite().then(|| ((x / 2.0 + 0.5).clamp(0.0, 1.0) * 255.0).round_ties_even() as u8);
        assert_eq!(rgb.len(), 3 * x.rows(), "the pixels do not fit");
        for (byte, value) in rgb.iter_mut().zip(x.slice_cols(0..3).view().iter().flatten()) {
            *byte = to_byte(value).ok_or(Error::NotFinite)?;
        }
        Ok(())
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence::new(|| Ok(())))
    }

    fn take_profile(&self) -> Result<Vec<OpTime>> {
        Ok(Vec::new())
    }
}
