//! The ways in which a checkpoint stores values, and how the host decodes each. `kernels/dtypes.cuh` does so on a GPU.

use std::ops::Range;

use candle_core::CpuStorage;
use candle_core::quantized::GgmlDType;
use half::{bf16, f16};

use crate::fp8;

/// How a checkpoint stores values, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// [FP8](crate::fp8) with four bits of exponent.
    E4m3,
    /// FP8 with five bits of exponent, which is the upper half of an f16.
    E5m2,
    /// A signed byte.
    I8,
    /// Signed bytes that ComfyUI has rotated (`convrot`), which is not the rotation of [our own INT8](crate::int8).
    RotatedI8 {
        /// How many values are rotated together: one of [`Dtype::ROTATED_GROUPS`].
        group: usize,
    },
    /// One of [`Dtype::GGUF_BLOCKS`]. A tensor's bytes must start at an even address.
    Gguf(GgmlDType),
}

impl Dtype {
    /// The sizes that the groups of [`Dtype::RotatedI8`] may have.
    pub const ROTATED_GROUPS: [usize; 3] = [16, 64, 256];
    /// GGUF's block types in which weights are published.
    pub const GGUF_BLOCKS: [GgmlDType; 10] = {
        use GgmlDType::*;
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K]
    };

    /// The values in a *block*, which is the least that can be decoded on its own.
    pub fn block_values(self) -> usize {
        match self {
            Self::RotatedI8 { group } => group,
            Self::Gguf(blocks) => blocks.block_size(),
            _ => 1,
        }
    }

    /// The bytes of a [block](Self::block_values).
    pub fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::E4m3 | Self::E5m2 | Self::I8 => 1,
            Self::RotatedI8 { group } => group,
            Self::Gguf(blocks) => blocks.type_size(),
        }
    }

    /// Where the blocks that hold these `values` of a tensor lie among its bytes.
    pub fn bytes_of(self, values: Range<usize>) -> Range<usize> {
        let (each, bytes) = (self.block_values(), self.block_bytes());
        values.start / each * bytes..values.end.div_ceil(each) * bytes
    }

    /// Fills `out` with the values of the tensor in `bytes` from the `first` on, each multiplied by `scale`.
    pub fn decode(self, bytes: &[u8], first: usize, scale: f32, out: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(decode).collect()
        }
        let blocks = &bytes[self.bytes_of(first..first + out.len())];
        let values = match self {
            Self::F32 => each(blocks, f32::from_le_bytes),
            Self::F16 => each(blocks, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::Bf16 => each(blocks, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Self::E4m3 => each(blocks, |[code]| if code & 0x7f == 0x7f { f32::NAN } else { fp8::decode(code) }),
            Self::E5m2 => each(blocks, |[code]| f16::from_le_bytes([0, code]).to_f32()),
            Self::I8 => each(blocks, |[code]| f32::from(code.cast_signed())),
            Self::RotatedI8 { group } => rotated(each(blocks, |[code]| f32::from(code.cast_signed())), group),
            Self::Gguf(kind) => {
                match kind.from_data(blocks.into()).dequantize(blocks.len() / kind.type_size() * kind.block_size()) {
                    Ok(CpuStorage::F32(values)) => values,
                    _ => unreachable!("candle decodes whole blocks to f32"),
                }
            }
        };
        out.iter_mut().zip(&values[first % self.block_values()..]).for_each(|(out, value)| *out = value * scale);
    }
}

/// Multiplies each `group` of values by ComfyUI's Hadamard matrix, which is its own inverse. That is a normalised Kronecker
/// power of the 4 x 4 matrix that has -1 on its anti-diagonal and 1 elsewhere.
fn rotated(mut values: Vec<f32>, group: usize) -> Vec<f32> {
    for stride in (0..group.ilog(4)).map(|digit| 4usize.pow(digit)) {
        for run in values.chunks_exact_mut(4 * stride) {
            let (low, high) = run.split_at_mut(2 * stride);
            let ((a, b), (c, d)) = (low.split_at_mut(stride), high.split_at_mut(stride));
            for ((a, b), (c, d)) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)) {
                let half_sum = (*a + *b + *c + *d) / 2.0;
                [*a, *b, *c, *d] = [*d, *c, *b, *a].map(|opposite| half_sum - opposite);
            }
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_keeps_its_extremes_and_its_faults() {
        let mut out = [0.0; 3];
        Dtype::E4m3.decode(&[0, 0x01, 0xfe, 0x7f], 1, 2.0, &mut out);
        assert!(out[..2] == [1.0 / 256.0, -896.0] && out[2].is_nan());
        Dtype::E5m2.decode(&[0x01, 0xfb, 0x7c], 0, 1.0, &mut out);
        assert_eq!(out, [1.0 / 65536.0, -57344.0, f32::INFINITY]);
    }

    #[test]
    fn a_rotated_group_is_multiplied_by_the_kronecker_power() {
        for group in Dtype::ROTATED_GROUPS {
            let codes: Vec<u8> = (0..2 * group).map(|index| (index * index * 37 + index / 7) as u8).collect();
            let entry = |row: usize, col: usize| {
                let flips = (0..group.ilog(4)).filter(|digit| (row >> (2 * digit) & 3) + (col >> (2 * digit) & 3) == 3);
                (-1f32).powi(flips.count() as i32) / (group as f32).sqrt()
            };
            let product = |col| (0..group).map(|row| f32::from(codes[group + row] as i8) * entry(row, col)).sum();
            let mut out = vec![0.0; group - 3];
            Dtype::RotatedI8 { group }.decode(&codes, group + 3, 1.0, &mut out);
            assert_eq!(out, (3..group).map(product).collect::<Vec<f32>>());
        }
    }
}
