//! Attention in 8 bits, rounded as Hopper's kernels round it. `kernels/hopper/quantized_attention.cu` gives the reasons.

use std::f32::consts::{LN_2, LOG2_E};

use omni_backend::int8::hadamard;
use omni_backend::{Attention, Error, Partial, Precision, Result, Tensor, fp8};

use crate::attention::{attend_by, divide_by_total};
use crate::matrix::Matrix;

/// The keys in a block. A block shares one scale, and its softmax weights are relative to its own top score.
const BLOCK: usize = 128;
/// The most keys that a sequence's centre is the mean of.
const SAMPLES: usize = 64;
/// The golden ratio's fraction, times 2³².
const GOLDEN: u32 = 0x9e37_79b9;
const INT8_MAX: f32 = 127.0;
/// With larger heads, a score's magnitude could exceed [`BIAS`].
const LARGEST_HEAD: usize = 128;
/// Added to scores, to keep them positive.
const BIAS: f32 = (255 * 255 * 32) as f32;
/// A softmax weight is made as its FP8 encoding, its *code*. Doubling the weight adds this much to the code.
const OCTAVE: f32 = 8.0;
/// The most that a step of one in an integer score may add to a code.
const STEEPEST: f32 = 0.5;
/// The code of a block's top score, whose weight is two to the power of `TOP_EXPONENT`, and its fraction before truncation.
const TOP: f32 = 120.0;
const TOP_FRACTION: f32 = 0.042;
const TOP_EXPONENT: f32 = 8.0;

pub(crate) fn check(size: usize) -> Result<()> {
    if !size.is_power_of_two() || size > LARGEST_HEAD {
        let problem = format!(
            "8-bit attention needs heads of a power of two up to {LARGEST_HEAD}, and the model's are {size}: remove --quantize-attention"
        );
        return Err(Error::Unsupported(problem));
    }
    Ok(())
}

pub(crate) fn attend(op: &Attention<'_, Matrix>) -> Result<Partial<Matrix>> {
    let size = op.head_size;
    assert!(!op.causal && op.k.cols() == op.q.cols(), "8-bit attention has neither a mask nor grouped keys");
    check(size)?;
    // Attention's own scale, and the inverse of what the transform multiplies a score by.
    let score_scale = (size as f32).recip().sqrt() / size as f32;
    let unit = score_scale * LOG2_E / (INT8_MAX * INT8_MAX);
    attend_by(op, |_, [q, k, v]| {
        let (q, mut k) = (transformed(&q), transformed(&k));
        let centre = centre_of(&k, size);
        k.iter_mut().zip(centre.iter().cycle()).for_each(|(x, mean)| *x -= mean);
        let shifts: Vec<f32> = q.chunks(size).map(|q| q.iter().zip(&centre).map(|(q, mean)| q * mean).sum()).collect();
        let ((q, query_absmax), (k, key_absmax)) = (in_int8(q, size, 1)?, in_int8(k, size, BLOCK)?);
        let mut values = v.to_vec();
        values.chunks_mut(BLOCK * size).for_each(|block| Precision::Fp8.round(block));
        let weigh = move |row: usize, scores: &mut [f32]| {
            softmax(scores, query_absmax[row] * unit, &key_absmax) + shifts[row] * score_scale
        };
        Ok(([q, k, Matrix::new(values, size)?], weigh))
    })
}

/// The values of `x`, with each row multiplied by the Hadamard matrix.
fn transformed(x: &Matrix) -> Vec<f32> {
    let mut values = x.to_vec();
    values.chunks_exact_mut(x.cols()).for_each(hadamard);
    values
}

/// The mean of up to [`SAMPLES`] of `keys`, chosen and added up as in `kernels/hopper/quantize_heads.cu`.
fn centre_of(keys: &[f32], size: usize) -> Vec<f32> {
    let length = keys.len() / size;
    let count = length.min(SAMPLES);
    let scattered = |sample: usize| ((sample as u32).wrapping_mul(GOLDEN) as usize * length) >> 32;
    let row = |sample| if length > SAMPLES { scattered(sample) } else { sample };
    let total = |feature: usize| (0..count).map(|sample| keys[row(sample) * size + feature]).sum::<f32>();
    (0..size).map(|feature| total(feature) / count as f32).collect()
}

/// Heads of `size` rounded to INT8, and the absmax of each group of `rows` of them that share a scale.
fn in_int8(mut values: Vec<f32>, size: usize, rows: usize) -> Result<(Matrix, Vec<f32>)> {
    let round = |run: &mut [f32]| {
        let absmax = fp8::absmax(run);
        let factor = f64::from(INT8_MAX / absmax);
        run.iter_mut().for_each(|x| *x = (f64::from(*x) * factor).round_ties_even() as f32);
        absmax
    };
    let absmaxes = values.chunks_mut(rows * size).map(round).collect();
    Ok((Matrix::new(values, size)?, absmaxes))
}

/// Turns integer scores into weights that add up to one, and returns their log-sum-exp. A score times `query_scale` and
/// its block's absmax is an exponent of two.
fn softmax(scores: &mut [f32], query_scale: f32, key_absmax: &[f32]) -> f32 {
    let encode = |(block, absmax): (&mut [f32], &f32)| {
        let (top, scale) = (block.iter().copied().fold(f32::MIN, f32::max), query_scale * absmax);
        // f64 holds the products with a biased score exactly, as the kernel's fused multiply-adds do.
        let biased = |score: f32| f64::from(score + BIAS);
        let rise = (biased(top) * f64::from((scale * OCTAVE).min(STEEPEST))).round_ties_even() as f32;
        let (slope, offset) = (f64::from((rise + TOP_FRACTION) / (top + BIAS)), f64::from(TOP - rise));
        block.iter_mut().for_each(|score| *score = fp8::decode((biased(*score) * slope + offset) as u8));
        top.mul_add(scale, -TOP_EXPONENT)
    };
    let exponents: Vec<f32> = scores.chunks_mut(BLOCK).zip(key_absmax).map(encode).collect();
    let peak = exponents.iter().copied().fold(f32::MIN, f32::max);
    for (block, exponent) in scores.chunks_mut(BLOCK).zip(exponents) {
        let share = (exponent - peak).exp2();
        block.iter_mut().for_each(|weight| *weight *= share);
    }
    (peak + divide_by_total(scores).log2()) * LN_2
}

#[cfg(test)]
mod tests {
    use omni_backend::{Backend, Packing};
    use rand::prelude::*;

    use super::*;
    use crate::CPU;

    const SIZE: usize = 128;

    /// With a variance of one, before `shape(row, col, value)`.
    fn random(seed: u64, rows: usize, shape: impl Fn(usize, usize, f32) -> f32) -> Matrix {
        let rng = &mut StdRng::seed_from_u64(seed);
        let values = (0..rows * SIZE).map(|at| shape(at / SIZE, at % SIZE, rng.random_range(-1.73..1.73)));
        Matrix::new(values.collect(), SIZE).unwrap()
    }

    /// The output's relative error, and the mean one of the log-sum-exp.
    fn errors([q, k, v]: [Matrix; 3]) -> (f32, f32) {
        let (queries, keys) = (&Packing::new([q.rows()]), &Packing::new([k.rows()]));
        let op = Attention { q, k, v, head_size: SIZE, queries, keys, causal: false };
        let (found, exact) = (attend(&op).unwrap(), CPU.partial_attention(&op).unwrap());
        let length = |x: &Matrix| x.to_vec().iter().map(|x| x * x).sum::<f32>().sqrt();
        let less = |a: &Matrix, b| a.zip(b, |a, b| a - b).unwrap();
        let bias = less(&found.log_sum_exp, &exact.log_sum_exp).to_vec().iter().sum::<f32>() / queries.rows() as f32;
        (length(&less(&found.output, &exact.output)) / length(&exact.output), bias)
    }

    #[test]
    fn the_error_is_a_few_percent_and_unbiased_at_any_length() {
        for keys in [1, 2, 127, 129, 1000, 16416] {
            let (error, bias) =
                errors([(0, 64), (1, keys), (2, keys)].map(|(seed, rows)| random(seed, rows, |_, _, x| x)));
            assert!((0.02..0.05).contains(&error) && bias.abs() < 0.005, "{keys} keys: {error}, {bias}");
        }
    }

    /// Without the transform, the other features would be left with a few INT8 levels each.
    #[test]
    fn an_outlying_feature_costs_little() {
        let with_outlier = |seed, own| {
            random(seed, 512, move |_, col, x| {
                if col == own {
                    30.0
                } else if col < 2 {
                    0.0
                } else {
                    x
                }
            })
        };
        let (error, _) = errors([with_outlier(0, 0), with_outlier(1, 1), random(2, 512, |_, _, x| x)]);
        assert!(error < 0.07, "{error}");
    }

    /// Without centring, the offset would take nearly all of INT8's range.
    #[test]
    fn an_offset_that_all_keys_share_costs_nothing() {
        let keys = random(1, 512, |_, col, x| x + 30.0 * (col as f32).sin());
        let (error, bias) = errors([random(0, 512, |_, _, x| x), keys, random(2, 512, |_, _, x| x)]);
        assert!(error < 0.05 && bias.abs() < 0.005, "{error}, {bias}");
    }

    /// Each of the other keys has 2^-19 of the first one's weight, which FP8 cannot hold beside it. Together they have 3%.
    #[test]
    fn many_faint_keys_count_beside_a_strong_one() {
        let q = random(0, 4, |_, col, _| if col == 0 { 12.0 } else { 0.0 });
        let k = random(1, 16416, |row, col, _| if (row, col) == (0, 0) { 12.4 } else { 0.0 });
        let (error, _) = errors([q, k, random(2, 16416, |row, _, _| row.min(1) as f32)]);
        assert!(error < 0.02, "{error}");
    }

    #[test]
    fn nan_in_any_operand_reaches_the_output() {
        for broken in 0..3 {
            let spoil = |own, row, col, x| if (own, row, col) == (broken, 3, 5) { f32::NAN } else { x };
            assert!(errors([0, 1, 2].map(|own| random(own, 200, |row, col, x| spoil(own, row, col, x)))).0.is_nan());
        }
    }
}
