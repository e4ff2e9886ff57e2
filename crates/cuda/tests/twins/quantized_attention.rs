//! Attention in 8 bits. The CPU's tests hold the arithmetic itself to exact attention.

use omni_backend::{Attention, Backend, Linear, Packing, Precision, QkNormRope, RopePairs, Tensor};
use omni_cpu::CPU;

use crate::harness::{Inputs, ROUNDED_THRICE, SHORT_SUMS, first_for_races, gpu, portable_gpu};

const SIZE: usize = 128;

/// From the same operands, both backends round to the same 8-bit values.
#[test]
#[ignore = "needs a GPU"]
fn any_queries_and_keys() {
    let (gpu, every): (_, Vec<_>) = (&gpu(), (1..=64).map(|length| 3 * length).collect());
    let cases: [(&[usize], &[usize], usize); 5] = [
        (&[1033], &[1033], 3),
        (&[1, 600, 0, 128, 1056], &[1, 600, 0, 128, 1056], 5),
        (&[570, 190], &[570, 190], 40),
        (&[131, 70, 0, 5], &[4200, 0, 9, 129], 2),
        (&every, &every, 1),
    ];
    for (case, bound) in cases.into_iter().flat_map(|case| first_for_races([(case, 6.0), (case, 1.5)])) {
        let [queries, keys] = &[case.0, case.1].map(|lengths| Packing::new(lengths.iter().copied()));
        // A query without keys has a log-sum-exp of minus infinity. The first sequence has some.
        for (sums, tolerance) in first_for_races([(false, ROUNDED_THRICE), (true, SHORT_SUMS)]) {
            twins!(gpu, tolerance, (case, bound, sums), |b, random| {
                let mut operand = |rows| random.between(rows, case.2 * SIZE, [-bound, bound], Precision::Model);
                let [q, k, v] = [queries, keys, keys].map(|packing| operand(packing.rows()));
                let op = Attention { q, k, v, head_size: SIZE, queries, keys, causal: false };
                let found = b.quantized_attention(&op).unwrap();
                if sums { found.log_sum_exp.slice_cols(0..case.0[0]) } else { found.output }
            });
        }
    }
}

/// A member of a ring may have no tokens at all.
#[test]
#[ignore = "needs a GPU"]
fn queries_without_keys_get_nothing() {
    let (gpu, queries, keys) = (gpu(), &Packing::new([5, 200]), &Packing::new([0, 0]));
    let q = Inputs::new(&gpu).model(queries.rows(), 2 * SIZE);
    let (k, v) = (q.slice_rows(0..0), q.slice_rows(0..0));
    let found = gpu.quantized_attention(&Attention { q, k, v, head_size: SIZE, queries, keys, causal: false }).unwrap();
    assert_eq!(gpu.download(&found.output).unwrap(), [0.0; 205 * 2 * SIZE]);
    assert_eq!(gpu.download(&found.log_sum_exp).unwrap(), [f32::NEG_INFINITY; 2 * 205]);
}

fn rotated<B: Backend>(backend: &B, in_fp8: bool, normed: bool) -> Vec<f32> {
    let (random, packing, heads) = (&mut Inputs::new(backend), Packing::new([300, 0, 77]), 3);
    let (rows, width) = (packing.rows(), 3 * heads * SIZE);
    let qkv = if in_fp8 {
        let layer =
            Linear { weight: random.quantized_weight(Precision::Fp8, width, 48), bias: Some(random.model(width, 1)) };
        backend.linear_unscaled(&random.model(rows, 48), &layer).unwrap()
    } else {
        random.model(rows, width).into()
    };
    let (weights, rotations) = (random.model(2, SIZE), &random.between(rows, SIZE, [-1.0, 1.0], Precision::Full));
    let (weights, pairs) = (normed.then_some(&weights), RopePairs::Adjacent);
    let rope = QkNormRope { heads, kv_heads: heads, weights, eps: 0.01, rotations, pairs };
    backend.download(&backend.rope_quantized_attention(qkv, &rope, &packing, 0..0).unwrap().values).unwrap()
}

/// Here the operands differ in their last bits, so some round to other 8-bit values, and the outputs are compared as wholes. An FP8
/// product is rounded to bf16 on the GPU alone, which changes many more.
#[test]
#[ignore = "needs a GPU"]
fn a_projection_is_scaled_and_rotated_on_the_way() {
    for (in_fp8, normed, limit) in [(false, true, 0.01), (false, false, 0.01), (true, true, 0.04)] {
        let (found, expected) = (rotated(&gpu(), in_fp8, normed), rotated(&CPU, in_fp8, normed));
        let squares: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        let error = (squares / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(error < limit, "FP8 {in_fp8}, normed {normed}: {error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn nan_reaches_its_own_sequence_and_no_other() {
    let (gpu, heads) = (gpu(), 150);
    let attend =
        |qkv: &_, packing| gpu.quantized_attention(&Attention::over(qkv, heads, SIZE, &packing, false)).unwrap().output;
    let (own, width) = (Inputs::new(&gpu).model(190, 3 * heads * SIZE), heads * SIZE);
    let alone = gpu.download(&attend(&own, Packing::new([190]))).unwrap();
    for operand in first_for_races([0, 1, 2]) {
        let value = |at: usize| if at / width % 3 == operand { f32::NAN } else { 1.0 };
        let broken =
            gpu.upload(&(0..70 * 3 * width).map(value).collect::<Vec<_>>(), 3 * width, Precision::Model).unwrap();
        let all = gpu.concat(&[broken.clone(), own.clone(), broken], Precision::Model).unwrap();
        let found = gpu.download(&attend(&all, Packing::new([70, 190, 70]))).unwrap();
        assert!(found[..70 * width].iter().all(|x| x.is_nan()) && found[70 * width..260 * width] == alone, "{operand}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn other_gpus_and_heads_are_refused_by_name() {
    for (gpu, size, named) in [(portable_gpu(), SIZE, "has no 8-bit attention"), (gpu(), 64, "the model's are 64")] {
        let (qkv, packing) = (Inputs::new(&gpu).model(4, 3 * size), Packing::new([4]));
        let refusal = gpu.quantized_attention(&Attention::over(&qkv, 1, size, &packing, false)).err().unwrap();
        assert!([named, "remove --quantize-attention"].iter().all(|part| refusal.to_string().contains(part)));
    }
}
