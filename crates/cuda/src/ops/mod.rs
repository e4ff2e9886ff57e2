//! The [`Backend`] operations on a GPU. Each checks its operands' shapes, makes its output and enqueues its work.

mod attention;
mod conv;
mod elementwise;
mod expand;
mod image;
mod int8;
mod linear;
mod norm;
mod rope;
mod shrink;
mod transfer;
mod transposed;
mod unpack;
mod wide_head;

use std::ops::Range;

use omni_backend::{
    Attention, AttentionOutput, Backend, Conv, DeviceInfo, Epilogue, Error, Fade, FeatureMap, Fence, GroupNorm,
    HostWeight, Linear, Modulation, Norm, NormingLinear, OpTime, Operation, Overlap, Packed, Packing, Partial, Patches,
    Posterior, Precision, QkNormRope, Rescale, Residual, Result, RopeJob, RotatedJob, Shrink, Tensor, Unscaled, Update,
    Weight, WeightBuffer,
};

pub(crate) use self::conv::{Convolution, Sweep};
pub(crate) use self::norm::NormArgs;
pub(crate) use self::shrink::{SHRINK_JOBS, ShrinkJob};
pub(crate) use self::wide_head::WideHeadTile;
use crate::memory::{load_weights, weight_buffer};
use crate::status::Status;
use crate::{Cuda, GpuTensor, rehearsal};

impl Backend for Cuda {
    type Tensor = GpuTensor;

    fn device(&self) -> Result<DeviceInfo> {
        let (free, total) = self.gpu.memory()?;
        Ok(DeviceInfo {
            name: format!("GPU {} ({})", self.gpu.context.ordinal(), self.gpu.name),
            free_bytes: Some(free as u64),
            total_bytes: Some(total as u64),
            resident_threads: Some(self.gpu.resident_threads),
        })
    }

    fn check(&self, operations: &[Operation]) -> Result<()> {
        self.gpu.routes.check(operations)
    }

    fn is_batch_invariant(&self) -> bool {
        self.gpu.routes.is_batch_invariant()
    }

    fn rehearse(&self, operations: &[Operation]) -> Result<()> {
        if self.rehearses { rehearsal::rehearse(self, operations) } else { Ok(()) }
    }

    fn peak_bytes(&self) -> usize {
        self.weights.borrow().peak_bytes() + self.activation_bytes()
    }

    fn load(&self, weights: &[Weight<'_>], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<GpuTensor>> {
        let tensors = load_weights(&self.gpu, weights, progress)?;
        if let Some(first) = tensors.first() {
            self.weights.borrow_mut().add_load(first.allocation(), tensors.iter().map(GpuTensor::span).sum());
        }
        Ok(tensors)
    }

    fn convert(weight: &Weight<'_>, out: &mut [u8]) {
        weight_buffer::convert(weight, out);
    }

    fn weight_buffer(&self, weights: Vec<HostWeight>, bytes: usize) -> Result<Box<dyn WeightBuffer<GpuTensor>>> {
        let buffer = weight_buffer::Buffer::new(&self.gpu, weights, bytes, self.emulated_host_link)?;
        self.weights.borrow_mut().add_buffer(buffer.bytes());
        Ok(Box::new(buffer))
    }

    fn unpack(&self, words: &GpuTensor, packed: &Packed) -> Result<GpuTensor> {
        unpack::unpack(self, words, packed)
    }

    fn upload(&self, values: &[f32], cols: usize, precision: Precision) -> Result<GpuTensor> {
        transfer::upload(self, values, cols, precision)
    }

    fn download(&self, x: &GpuTensor) -> Result<Vec<f32>> {
        transfer::download(self, x)
    }

    fn empty(&self, rows: usize, cols: usize, precision: Precision) -> Result<GpuTensor> {
        self.new_tensor(rows, cols, precision)
    }

    fn copy(&self, pairs: &[(GpuTensor, GpuTensor)]) -> Result<()> {
        elementwise::copy(self, pairs)
    }

    fn sum(&self, out: &GpuTensor, terms: &GpuTensor) -> Result<()> {
        elementwise::sum(self, out, terms)
    }

    fn linear(&self, x: &GpuTensor, layer: &Linear<GpuTensor>, epilogue: Epilogue) -> Result<GpuTensor> {
        linear::linear(self, x, layer, epilogue)
    }

    fn linear_unscaled(&self, x: &GpuTensor, layer: &Linear<GpuTensor>) -> Result<Unscaled<GpuTensor>> {
        linear::unscaled(self, x, layer).map(Unscaled::from)
    }

    fn linear_of_pieces(&self, pieces: &[GpuTensor], layer: &Linear<GpuTensor>) -> Result<Unscaled<GpuTensor>> {
        linear::of_pieces(self, pieces, layer).map(Unscaled::from)
    }

    fn shrink(&self, x: &GpuTensor, shrinks: &[Shrink<GpuTensor>]) -> Result<Vec<GpuTensor>> {
        shrink::shrink(self, x, shrinks)
    }

    fn updated_linear(
        &self,
        x: &GpuTensor,
        layer: &Linear<GpuTensor>,
        updates: &[Update<GpuTensor>],
        epilogue: Epilogue,
    ) -> Result<GpuTensor> {
        linear::updated(self, x, layer, updates, epilogue)
    }

    fn rotated_linear(
        &self,
        out: Option<&GpuTensor>,
        x: &GpuTensor,
        layer: &Linear<GpuTensor>,
        updates: &[Update<GpuTensor>],
        rope: &QkNormRope<'_, GpuTensor>,
    ) -> Result<GpuTensor> {
        linear::rotated(self, out, x, layer, updates, rope)
    }

    fn try_rotated_linears(&self, jobs: &[RotatedJob<'_, GpuTensor>]) -> Result<bool> {
        transposed::try_all_rotated(self, jobs)
    }

    fn staggers_projections(&self, calls: [&[[usize; 2]]; 2]) -> bool {
        self.gpu.routes.staggers_projections(calls, self.gpu.free_multiprocessors())
    }

    fn try_adding_linear(
        &self,
        stream: &GpuTensor,
        x: &GpuTensor,
        layer: &Linear<GpuTensor>,
        gate: &GpuTensor,
        packing: &Packing,
    ) -> Result<bool> {
        linear::try_adding(self, stream, x, layer, gate, packing)
    }

    fn try_norming_linear(&self, op: &NormingLinear<'_, GpuTensor>) -> Result<Option<GpuTensor>> {
        linear::try_norming(self, op)
    }

    fn silu(&self, x: &GpuTensor) -> Result<GpuTensor> {
        elementwise::apply(self, "apply_silu", x)
    }

    fn gelu(&self, x: &GpuTensor) -> Result<GpuTensor> {
        elementwise::apply(self, "apply_exact_gelu", x)
    }

    fn quick_gelu(&self, x: &GpuTensor) -> Result<GpuTensor> {
        elementwise::apply(self, "apply_quick_gelu", x)
    }

    fn gated_gelu(&self, x: &GpuTensor) -> Result<GpuTensor> {
        elementwise::gated_gelu(self, x)
    }

    fn norm(
        &self,
        x: &GpuTensor,
        norm: &Norm<GpuTensor>,
        modulation: Option<&Modulation<GpuTensor>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<GpuTensor> {
        let normed = self.empty(x.rows(), x.cols(), precision)?;
        norm::add_norm(self, x, None, Some((&normed, norm, modulation)), packing)?;
        Ok(normed)
    }

    fn add(&self, x: &GpuTensor, residual: &Residual<GpuTensor>, packing: &Packing) -> Result<GpuTensor> {
        let sum = self.empty(x.rows(), x.cols(), Precision::Model)?;
        norm::add_norm(self, x, Some((&sum, residual)), None, packing)?;
        Ok(sum)
    }

    fn add_norm(
        &self,
        x: &GpuTensor,
        residual: &Residual<GpuTensor>,
        norm: &Norm<GpuTensor>,
        modulation: Option<&Modulation<GpuTensor>>,
        packing: &Packing,
        precision: Precision,
    ) -> Result<(GpuTensor, GpuTensor)> {
        let like_x = |precision| self.empty(x.rows(), x.cols(), precision);
        let (sum, normed) = (like_x(Precision::Model)?, like_x(precision)?);
        norm::add_norm(self, x, Some((&sum, residual)), Some((&normed, norm, modulation)), packing)?;
        Ok((sum, normed))
    }

    fn qk_norm_rope(
        &self,
        out: Option<&GpuTensor>,
        qkv: Unscaled<GpuTensor>,
        op: &QkNormRope<'_, GpuTensor>,
    ) -> Result<GpuTensor> {
        let out = out.cloned().unwrap_or_else(|| qkv.raw().storage());
        self.qk_norm_ropes(&[RopeJob {
            out: out.clone(),
            qkv,
            rows: 0..op.rotations.rows(),
            op: QkNormRope { ..*op },
        }])?;
        Ok(out)
    }

    fn qk_norm_ropes(&self, jobs: &[RopeJob<'_, GpuTensor>]) -> Result<()> {
        rope::norm_and_rotate(self, jobs)
    }

    fn attention(&self, op: &Attention<'_, GpuTensor>) -> Result<GpuTensor> {
        attention::attend(self, op, None)
    }

    fn attention_into(&self, out: &GpuTensor, op: &Attention<'_, GpuTensor>) -> Result<()> {
        attention::attend_into(self, op, out, None)
    }

    fn queries_to_hide(&self, heads_sent: usize, scores: usize, most: usize) -> usize {
        self.gpu.routes.queries_to_hide(heads_sent, scores, most)
    }

    fn biased_attention(&self, op: &Attention<'_, GpuTensor>, bias: &GpuTensor) -> Result<GpuTensor> {
        attention::attend_with_bias(self, op, bias)
    }

    fn partial_attention(&self, op: &Attention<'_, GpuTensor>) -> Result<Partial<GpuTensor>> {
        let log_sum_exp = attention::empty_log_sum_exp(self, op)?;
        Ok(Partial { output: attention::attend(self, op, Some(&log_sum_exp))?, log_sum_exp })
    }

    fn quantized_attention(&self, op: &Attention<'_, GpuTensor>) -> Result<Partial<GpuTensor>> {
        let log_sum_exp = attention::empty_log_sum_exp(self, op)?;
        Ok(Partial {
            output: attention::attend_quantized(self, op, None, Some(&log_sum_exp), 0..0)?.values,
            log_sum_exp,
        })
    }

    fn rounding_attention(
        &self,
        op: &Attention<'_, GpuTensor>,
        quantized: bool,
        for_fp8: Range<usize>,
    ) -> Result<AttentionOutput<GpuTensor>> {
        if quantized {
            return attention::attend_quantized(self, op, None, None, for_fp8);
        }
        attention::attend_and_round(self, op, for_fp8)
    }

    fn rope_quantized_attention(
        &self,
        qkv: Unscaled<GpuTensor>,
        rope: &QkNormRope<'_, GpuTensor>,
        packing: &Packing,
        for_fp8: Range<usize>,
    ) -> Result<AttentionOutput<GpuTensor>> {
        let op = Attention::over(qkv.raw(), rope.heads, rope.rotations.cols(), packing, false);
        attention::attend_quantized(self, &op, Some(rope), None, for_fp8)
    }

    fn merge(
        &self,
        a: &Partial<GpuTensor>,
        b: &Partial<GpuTensor>,
        precision: Precision,
    ) -> Result<Partial<GpuTensor>> {
        attention::merge(self, a, b, precision)
    }

    fn guide(&self, positive: &GpuTensor, negative: &GpuTensor, scale: f32, rescale: Rescale) -> Result<GpuTensor> {
        elementwise::guide(self, positive, negative, scale, rescale)
    }

    fn add_scaled(&self, x: &GpuTensor, y: &GpuTensor, factor: f32) -> Result<GpuTensor> {
        elementwise::add_scaled(self, x, y, factor)
    }

    fn multiply_add(&self, x: &GpuTensor, factor: &GpuTensor, addend: &GpuTensor) -> Result<GpuTensor> {
        elementwise::multiply_add(self, x, factor, addend)
    }

    fn distances(&self, x: &GpuTensor, from: &GpuTensor) -> Result<GpuTensor> {
        elementwise::distances(self, x, from)
    }

    fn unpatchify(&self, x: &GpuTensor, patches: Patches, scale: f32, shift: f32) -> Result<FeatureMap<GpuTensor>> {
        image::unpatchify(self, x, patches, scale, shift)
    }

    fn posterior(&self, x: &GpuTensor, patches: Patches, affine: &GpuTensor) -> Result<Posterior<GpuTensor>> {
        image::posterior(self, x, patches, affine)
    }

    fn conv(
        &self,
        x: &FeatureMap<GpuTensor>,
        conv: &Conv<GpuTensor>,
        residual: Option<&GpuTensor>,
    ) -> Result<FeatureMap<GpuTensor>> {
        conv::conv(self, x, conv, residual, 0..x.height)
    }

    fn conv_for_rows(
        &self,
        x: &FeatureMap<GpuTensor>,
        conv: &Conv<GpuTensor>,
        residual: Option<&GpuTensor>,
        rows: Range<usize>,
    ) -> Result<FeatureMap<GpuTensor>> {
        conv::conv(self, x, conv, residual, rows)
    }

    fn upsampled_conv(&self, x: FeatureMap<GpuTensor>, conv: &Conv<GpuTensor>) -> Result<FeatureMap<GpuTensor>> {
        conv::upsampled_conv(self, x, conv)
    }

    fn upsample(&self, x: &FeatureMap<GpuTensor>) -> Result<FeatureMap<GpuTensor>> {
        image::upsample(self, x)
    }

    fn moments(&self, x: &GpuTensor, pixels: usize) -> Result<GpuTensor> {
        image::moments(self, x, pixels)
    }

    fn pixel_norm(&self, x: &GpuTensor, weight: &GpuTensor, silu: bool) -> Result<GpuTensor> {
        image::pixel_norm(self, x, weight, silu)
    }

    fn fade(&self, out: &GpuTensor, from: &GpuTensor, fade: Fade) -> Result<()> {
        elementwise::fade(self, out, from, fade)
    }

    fn group_norm(&self, x: &GpuTensor, moments: &GpuTensor, norm: &GroupNorm<GpuTensor>) -> Result<GpuTensor> {
        image::group_norm(self, x, moments, norm)
    }

    fn upload_pixels(&self, rgb: &[u8]) -> Result<GpuTensor> {
        transfer::upload_pixels(self, rgb)
    }

    fn pixels(&self, x: &GpuTensor, rgb: &mut [u8]) -> Result<()> {
        transfer::pixels(self, x, rgb)
    }

    fn pin(&self, memory: &mut [u8]) {
        if !weight_buffer::pin(memory) {
            tracing::debug!("the system refused to pin the memory for pictures");
        }
    }

    fn overlap<E: From<Error>>(
        &self,
        kind: Overlap,
        minor: impl FnOnce() -> std::result::Result<(), E>,
        major: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        // A profile times one operation at a time.
        if self.profile.is_some() {
            return self.as_minor(minor).and_then(|()| major());
        }
        let withheld = &self.arena.withheld;
        let (outcome, freed) =
            withheld.during(kind, || self.gpu.streams.overlap(kind, minor, || withheld.major(major)));
        self.arena.release(freed);
        outcome
    }

    fn as_minor<R>(&self, work: impl FnOnce() -> R) -> R {
        self.gpu.streams.as_minor(work)
    }

    fn expect_major_rows(&self, rows: usize) {
        self.gpu.streams.expect_major_rows(rows);
    }

    fn fence(&self) -> Result<Fence> {
        let event = self.gpu.mark()?;
        Ok(Fence::new(move || event.synchronize().or_fail("running the model")))
    }

    fn take_profile(&self) -> Result<Vec<OpTime>> {
        self.profile.as_ref().map_or(Ok(Vec::new()), |profile| profile.take())
    }
}
