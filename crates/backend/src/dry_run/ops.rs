//! The shape of each operation's result, and the scratch memory that its most wasteful GPU route takes.

use std::ops::Range;

use super::{DryRun, DryTensor};
use crate::{
    Activation, Attention, AttentionOutput, AttentionShape, Backend, Conv, DeviceInfo, Epilogue, Error, Fade,
    FeatureMap, Fence, GroupNorm, HostWeight, Linear, LinearShape, Modulation, Norm, OpTime, Operation, PIXEL_CHANNELS,
    Packed, Packing, Partial, Patches, Posterior, Precision, QkNormRope, Rescale, Residual, Result, Shrink, Tensor,
    Unscaled, Update, WIDE_HEAD_SCORES, Weight, WeightBuffer,
};

type Map = FeatureMap<DryTensor>;

impl DryRun {
    fn like(&self, x: &DryTensor, precision: Precision) -> Result<DryTensor> {
        Ok(self.tensor(x.rows(), x.cols(), precision))
    }

    fn map(&self, height: usize, width: usize, channels: usize) -> Result<Map> {
        Ok(FeatureMap { values: self.tensor(height * width, channels, Precision::Model), height, width })
    }

    fn partial(&self, op: &Attention<'_, DryTensor>, quantized: bool) -> Result<Partial<DryTensor>> {
        let output = self.like(&op.q, Precision::Model)?;
        Ok(Partial { output, log_sum_exp: self.attend(op, true, quantized) })
    }

    /// Counts all that attention takes beside its output, and returns the log-sum-exp.
    fn attend(&self, op: &Attention<'_, DryTensor>, partial: bool, quantized: bool) -> DryTensor {
        let shape = AttentionShape { partial, quantized, ..AttentionShape::of(op) };
        self.record(Operation::Attention(shape));
        self.0.cost.borrow_mut().attention_flops += op.flops() as f64;
        let _rounded_operands = quantized.then(|| [&op.q, &op.k, &op.v].map(|x| self.like(x, Precision::Fp8)));
        let _scores_and_weights = (shape.head_size > 128).then(|| {
            let scores = (op.q.rows() * op.k.rows()).min(WIDE_HEAD_SCORES);
            [Precision::Full, Precision::Model].map(|precision| self.tensor(1, scores, precision))
        });
        self.tensor(shape.heads, op.q.rows(), Precision::Full)
    }
}

impl Backend for DryRun {
    type Tensor = DryTensor;

    fn device(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo { name: "a dry run".into(), free_bytes: None, total_bytes: None, resident_threads: None })
    }

    fn check(&self, _: &[Operation]) -> Result<()> {
        Ok(())
    }

    fn peak_bytes(&self) -> usize {
        self.0.cost.borrow().peak_bytes
    }

    fn load(&self, weights: &[Weight<'_>], _: &(dyn Fn(usize) + Sync)) -> Result<Vec<DryTensor>> {
        Ok(weights.iter().map(|weight| self.tensor(weight.rows(), weight.cols(), weight.precision)).collect())
    }

    fn convert(_: &Weight<'_>, _: &mut [u8]) {}

    fn weight_buffer(&self, _: Vec<HostWeight>, _: usize) -> Result<Box<dyn WeightBuffer<DryTensor>>> {
        Err(Error::Unsupported("a dry run has no values to stream".into()))
    }

    fn unpack(&self, _: &DryTensor, packed: &Packed) -> Result<DryTensor> {
        Ok(self.unpacked(packed))
    }

    fn upload(&self, values: &[f32], cols: usize, precision: Precision) -> Result<DryTensor> {
        self.empty(values.len() / cols, cols, precision)
    }

    fn download(&self, x: &DryTensor) -> Result<Vec<f32>> {
        Ok(vec![0.0; x.rows() * x.cols()])
    }

    fn empty(&self, rows: usize, cols: usize, precision: Precision) -> Result<DryTensor> {
        Ok(self.tensor(rows, cols, precision))
    }

    fn copy(&self, _: &[(DryTensor, DryTensor)]) -> Result<()> {
        Ok(())
    }

    fn sum(&self, _: &DryTensor, _: &DryTensor) -> Result<()> {
        Ok(())
    }

    fn linear(&self, x: &DryTensor, layer: &Linear<DryTensor>, epilogue: Epilogue) -> Result<DryTensor> {
        let (shape, beside_exchange) = (LinearShape::of(layer, epilogue), !self.0.in_flight.is_empty());
        self.record(Operation::Linear { shape, beside_exchange, is_minor: self.0.is_minor.get() });
        self.count_gemm(x.rows(), &layer.weight);
        let rounded_input = (x.precision() != shape.precision).then(|| self.like(x, shape.precision));
        let product = self.tensor(x.rows(), shape.outputs, Precision::Model);
        drop(rounded_input);
        let in_bf16 = [shape.precision, epilogue.precision] == [Precision::Model; 2];
        if epilogue == Epilogue::NONE || (in_bf16 && epilogue.activation == Activation::Gelu) {
            return Ok(product);
        }
        self.empty(x.rows(), epilogue.activation.width(shape.outputs), epilogue.precision)
    }

    fn shrink(&self, _: &DryTensor, shrinks: &[Shrink<DryTensor>]) -> Result<Vec<DryTensor>> {
        shrinks.iter().map(|shrink| self.empty(shrink.rows.len(), shrink.down.width(), Precision::Model)).collect()
    }

    fn updated_linear(
        &self,
        x: &DryTensor,
        layer: &Linear<DryTensor>,
        _: &[Update<DryTensor>],
        epilogue: Epilogue,
    ) -> Result<DryTensor> {
        self.linear(x, layer, epilogue)
    }

    fn staggers_projections(&self, _: [&[[usize; 2]]; 2]) -> bool {
        self.0.staggers
    }

    fn silu(&self, x: &DryTensor) -> Result<DryTensor> {
        self.like(x, Precision::Model)
    }

    fn gelu(&self, x: &DryTensor) -> Result<DryTensor> {
        self.like(x, Precision::Model)
    }

    fn quick_gelu(&self, x: &DryTensor) -> Result<DryTensor> {
        self.like(x, Precision::Model)
    }

    fn gated_gelu(&self, x: &DryTensor) -> Result<DryTensor> {
        self.empty(x.rows(), x.cols() / 2, Precision::Model)
    }

    fn norm(
        &self,
        x: &DryTensor,
        _: &Norm<DryTensor>,
        _: Option<&Modulation<DryTensor>>,
        _: &Packing,
        precision: Precision,
    ) -> Result<DryTensor> {
        self.record(Operation::Norm { width: x.cols() });
        self.like(x, precision)
    }

    fn add(&self, x: &DryTensor, _: &Residual<DryTensor>, _: &Packing) -> Result<DryTensor> {
        self.record(Operation::Norm { width: x.cols() });
        self.like(x, Precision::Model)
    }

    fn qk_norm_rope(
        &self,
        out: Option<&DryTensor>,
        qkv: Unscaled<DryTensor>,
        op: &QkNormRope<'_, DryTensor>,
    ) -> Result<DryTensor> {
        self.record(Operation::QkNormRope { head_size: op.rotations.cols() });
        Ok(out.unwrap_or(qkv.raw()).clone())
    }

    fn attention(&self, op: &Attention<'_, DryTensor>) -> Result<DryTensor> {
        Ok(self.rounding_attention(op, false, 0..0)?.values)
    }

    fn biased_attention(&self, op: &Attention<'_, DryTensor>, _: &DryTensor) -> Result<DryTensor> {
        self.record(Operation::BiasedAttention { head_size: op.head_size });
        self.like(&op.q, Precision::Model)
    }

    fn partial_attention(&self, op: &Attention<'_, DryTensor>) -> Result<Partial<DryTensor>> {
        self.partial(op, false)
    }

    fn quantized_attention(&self, op: &Attention<'_, DryTensor>) -> Result<Partial<DryTensor>> {
        self.partial(op, true)
    }

    fn rounding_attention(
        &self,
        op: &Attention<'_, DryTensor>,
        quantized: bool,
        for_fp8: Range<usize>,
    ) -> Result<AttentionOutput<DryTensor>> {
        // Only some GPUs round the rows. The room for that counts for as long as the output does.
        let rows = op.q.rows();
        let room = self.tensor(rows + for_fp8.len().div_ceil(2), op.q.cols(), Precision::Model);
        self.attend(op, quantized, quantized);
        Ok(room.slice_rows(0..rows).into())
    }

    fn merge(&self, a: &Partial<DryTensor>, _: &Partial<DryTensor>, to: Precision) -> Result<Partial<DryTensor>> {
        Ok(Partial { output: self.like(&a.output, to)?, log_sum_exp: self.like(&a.log_sum_exp, Precision::Full)? })
    }

    fn guide(&self, positive: &DryTensor, _: &DryTensor, _: f32, _: Rescale) -> Result<DryTensor> {
        self.like(positive, Precision::Full)
    }

    fn add_scaled(&self, x: &DryTensor, _: &DryTensor, _: f32) -> Result<DryTensor> {
        self.like(x, Precision::Full)
    }

    fn multiply_add(&self, x: &DryTensor, _: &DryTensor, _: &DryTensor) -> Result<DryTensor> {
        self.like(x, Precision::Full)
    }

    fn distances(&self, x: &DryTensor, _: &DryTensor) -> Result<DryTensor> {
        self.empty(x.rows(), crate::DISTANCE_COLUMNS, Precision::Full)
    }

    fn unpatchify(&self, x: &DryTensor, Patches { rows, cols, side }: Patches, _: f32, _: f32) -> Result<Map> {
        self.map(rows * side, cols * side, x.cols() / (side * side))
    }

    fn posterior(&self, _: &DryTensor, patches: Patches, affine: &DryTensor) -> Result<Posterior<DryTensor>> {
        let tokens = || self.tensor(patches.count(), patches.side.pow(2) * affine.cols(), Precision::Full);
        Ok(Posterior { mean: tokens(), deviation: tokens() })
    }

    fn conv(&self, x: &Map, conv: &Conv<DryTensor>, _: Option<&DryTensor>) -> Result<Map> {
        self.record(Operation::Conv { inputs: x.values.cols(), outputs: conv.weight.rows() });
        self.count_gemm(x.values.rows(), &conv.weight);
        self.map(x.height, x.width, conv.weight.rows())
    }

    fn upsample(&self, x: &Map) -> Result<Map> {
        self.map(2 * x.height, 2 * x.width, x.values.cols())
    }

    fn moments(&self, x: &DryTensor, _: usize) -> Result<DryTensor> {
        self.empty(2, x.cols(), Precision::Full)
    }

    fn group_norm(&self, x: &DryTensor, _: &DryTensor, _: &GroupNorm<DryTensor>) -> Result<DryTensor> {
        self.record(Operation::GroupNorm { channels: x.cols() });
        self.like(x, Precision::Model)
    }

    fn pixel_norm(&self, x: &DryTensor, _: &DryTensor, _: bool) -> Result<DryTensor> {
        self.like(x, Precision::Model)
    }

    fn fade(&self, _: &DryTensor, _: &DryTensor, _: Fade) -> Result<()> {
        Ok(())
    }

    fn upload_pixels(&self, rgb: &[u8]) -> Result<DryTensor> {
        let _bytes = self.tensor(1, rgb.len().div_ceil(4), Precision::Full);
        self.empty(rgb.len() / 3, PIXEL_CHANNELS, Precision::Model)
    }

    fn pixels(&self, _: &DryTensor, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn overlap<E: From<crate::Error>>(
        &self,
        kind: crate::Overlap,
        minor: impl FnOnce() -> std::result::Result<(), E>,
        major: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let super::Ledger { on_gpu, withheld, held_bytes, .. } = &*self.0;
        if !on_gpu {
            return minor().and_then(|()| major());
        }
        let (outcome, freed) = withheld.during(kind, || self.as_minor(minor).and_then(|()| withheld.major(major)));
        held_bytes.update(|held| held - freed.iter().sum::<usize>());
        outcome
    }

    fn as_minor<R>(&self, work: impl FnOnce() -> R) -> R {
        self.0.is_minor.set(true);
        let result = work();
        self.0.is_minor.set(false);
        result
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence::new(|| Ok(())))
    }

    fn take_profile(&self) -> Result<Vec<OpTime>> {
        Ok(Vec::new())
    }
}
