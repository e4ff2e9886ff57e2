//! Layers that fill Hopper's own GEMM, which finishes each tile during the next. Those with SwiGLU or adapters are elsewhere.

use std::any::TypeId;

use omni_backend::Precision::{Fp8, Full, Model};
use omni_backend::{Activation, Backend, Epilogue, Linear, Packing, QkNormRope, RopePairs, Tensor, Update};
use omni_cpu::Cpu;

use crate::harness::{Inputs, NEIGHBOURING_FP8, ROUNDED_ONCE, ROUNDED_THRICE, activated, first_for_races, gpu};

/// With so many rows, the last tiles are ragged, and each thread block has several tiles of these layers.
const ROWS: usize = 1390;

/// The values start within a tile. With few inputs, a tile has fewer steps than its epilogue needs.
#[test]
#[ignore = "needs a GPU"]
fn large_projections_are_normalised_and_rotated() {
    let (gpu, heads, kv_heads) = (&gpu(), 24, 23);
    let (rows, width) = (ROWS, (heads + 2 * kv_heads) * 128);
    let cases = [(1400, Model, true, false), (208, Fp8, true, false), (208, Model, false, true), (48, Fp8, true, true)];
    for case @ (inputs, precision, normed, updated) in cases {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| {
            let layer = random.layer(precision, [width, inputs], normed || precision == Fp8);
            let (shrunk, up) = (random.model(900, 24), random.weight(6000, 24));
            let updates = Vec::from_iter(updated.then_some(Update { first_row: 300, first_output: 1003, shrunk, up }));
            // The sums are rounded before they are rotated. Where two terms then cancel, only small rotations bound the error.
            let (weights, rotations) = (random.model(2, 128), &random.between(rows, 128, [-0.25, 0.25], Full));
            let (weights, pairs) = (normed.then_some(&weights), RopePairs::Adjacent);
            let rope = QkNormRope { heads, kv_heads, weights, eps: 0.01, rotations, pairs };
            // The rows around the result must stay as they are.
            let all = random.model(3 + rows + 5, width);
            let x = random.uneven(rows, inputs);
            let result =
                b.rotated_linear(updated.then(|| all.slice_rows(3..3 + rows)).as_ref(), &x, &layer, &updates, &rope);
            if updated { result.map(|_| all) } else { result }.unwrap()
        });
    }
}

/// With few inputs, as above, a tile is finished after the next one's steps. With many, it is finished during them. Leading inputs
/// of zero add steps and change no sum.
#[test]
#[ignore = "needs a GPU"]
fn a_projection_in_fp8_has_the_same_bits_however_many_steps_a_tile_has() {
    let (gpu, heads, kv_heads, zeros, inputs) = (&gpu(), 24, 23, 24 * 128, 208);
    let mut random = Inputs::new(gpu);
    let layer = random.quantized_layer(Fp8, (heads + 2 * kv_heads) * 128, zeros + inputs, true);
    let x = gpu.upload(&vec![0.0; ROWS * (zeros + inputs)], zeros + inputs, Model).unwrap();
    gpu.copy(&[(x.slice_cols(zeros..zeros + inputs), random.uneven(ROWS, inputs))]).unwrap();
    let (weights, rotations) = (&random.model(2, 128), &random.full(ROWS, 128));
    let rope = QkNormRope { heads, kv_heads, weights: Some(weights), eps: 0.01, rotations, pairs: RopePairs::Adjacent };
    let [many, few] = [0..zeros + inputs, zeros..zeros + inputs].map(|taken| {
        let layer = Linear { weight: layer.weight.slice_cols(taken.clone()), bias: layer.bias.clone() };
        gpu.download(&gpu.rotated_linear(None, &x.slice_cols(taken), &layer, &[], &rope).unwrap()).unwrap()
    });
    assert!(many == few && many.iter().any(|&value| value != 0.0));
}

/// The ends of the sequences lie within a warp's rows. The rows around the stream must stay as they are. Only a Hopper with 132
/// multiprocessors adds these layers in its GEMM.
#[test]
#[ignore = "needs a GPU"]
fn large_layers_add_to_the_residual_stream() {
    let (gpu, rows, width) = (&gpu(), 99 * 128 - 18, 1024);
    let packing = &Packing::new([517, 0, 3, rows - 520]);
    for case @ (inputs, precision, bias) in
        first_for_races([(1040, Fp8, true), (2704, Fp8, false), (1032, Model, false), (1416, Model, true)])
    {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| {
            let layer = random.layer(precision, [width, inputs], bias);
            let all = random.between(3 + rows + 5, width, [-4.0, 4.0], Model);
            let gate = random.between(4, width + 8, [-1.0, 1.0], Model).slice_cols(8..width + 8);
            let (stream, x) = (all.slice_rows(3..3 + rows), random.uneven(rows, inputs));
            let was_added = b.try_adding_linear(&stream, &x, &layer, &gate, packing).unwrap();
            assert!(was_added, "this GPU's routes leave the adding to the norm");
            all
        });
    }
}

/// GELU is applied to sums that have been rounded, as in diffusers.
#[test]
#[ignore = "needs a GPU"]
fn large_layers_apply_gelu() {
    for inputs in first_for_races([208, 1160]) {
        twins!(&gpu(), ROUNDED_THRICE, inputs, |b, random| {
            let layer = Linear { weight: random.weight(36 * 256, inputs), bias: Some(random.model(36 * 256, 1)) };
            activated(b, &random.uneven(ROWS, inputs), &layer, Activation::Gelu, Model)
        });
    }
}

/// The rows span several bins of `kernels/hopper/segments.cuh`, so some lie within one and some across the end of one.
#[test]
#[ignore = "needs a GPU"]
fn large_layers_round_gelu_to_fp8() {
    let (gpu, outputs, epilogue) = (&gpu(), 36 * 256, Epilogue { activation: Activation::Gelu, precision: Fp8 });
    for case @ (inputs, bias, updated) in
        first_for_races([(208, true, false), (2704, false, false)]).chain([(208, true, true)])
    {
        twins!(gpu, NEIGHBOURING_FP8, by_rows_of = outputs, case, |b, random| {
            let (x, layer) = (random.rising(ROWS, inputs, 100.0), random.quantized_layer(Fp8, outputs, inputs, bias));
            let (shrunk, up) = (random.model(900, 24), random.weight(outputs, 24));
            let update = Update { first_row: 300, first_output: 0, shrunk, up };
            if updated { b.updated_linear(&x, &layer, &[update], epilogue) } else { b.linear(&x, &layer, epilogue) }
                .unwrap()
        });
    }
}

/// Rows of `usual` inputs through GELU, in which column 5 is about `outlier`. The CPU, which has no segments, does not round.
fn with_outlier<B: Backend>(b: &B, random: &mut Inputs<'_, B>, usual: f32, outlier: f32) -> B::Tensor {
    let mut biases = vec![0.0; 36 * 256];
    biases[5] = outlier;
    let weight = random.quantized_weight(Fp8, biases.len(), 208);
    let layer = Linear { weight, bias: Some(b.upload(&biases, 1, Model).unwrap()) };
    let precision = if TypeId::of::<B>() == TypeId::of::<Cpu>() { Model } else { Fp8 };
    activated(b, &random.between(ROWS, 208, [-usual, usual], Model), &layer, Activation::Gelu, precision)
}

/// With a loose scale, each outlier would flush its row's small values to zero. One that lies in the usual bin may do that to
/// its own segment, which is then left out.
#[test]
#[ignore = "needs a GPU"]
fn an_outlier_leaves_the_rest_of_its_row_precise() {
    for case @ (usual, outlier, first_checked) in [(2.0, 40.0, 8), (0.002, 0.25, 64)] {
        twins!(&gpu(), NEIGHBOURING_FP8, case, |b, random| {
            with_outlier(b, &mut random, usual, outlier).slice_cols(first_checked..36 * 256)
        });
    }
}

/// Without the correction in `unify_scales.cu`, each would be 5% off.
#[test]
#[ignore = "needs a GPU"]
fn an_outlier_that_dominates_its_row_is_as_precise_as_bf16() {
    for case @ (usual, outlier) in [(2.0, 1240.0), (0.02, 19.5)] {
        twins!(&gpu(), ROUNDED_ONCE, case, |b, random| with_outlier(b, &mut random, usual, outlier).slice_cols(5..6));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rows_of_zeros_stay_zero_in_fp8() {
    twins!(&gpu(), NEIGHBOURING_FP8, "zeros", |b, random| {
        let rows = [random.model(ROWS - 20, 208), b.upload(&[0.0; 20 * 208], 208, Model).unwrap()];
        let layer = random.quantized_layer(Fp8, 36 * 256, 208, false);
        activated(b, &b.concat(&rows, Model).unwrap(), &layer, Activation::Gelu, Fp8)
    });
}

/// A warp works out the places of 32 tiles at a time, and the last columns lie beyond those.
#[test]
#[ignore = "needs a GPU"]
fn huge_layers_give_a_thread_block_many_tiles() {
    twins!(&gpu(), ROUNDED_THRICE, "36 rounds", |b, random| {
        let (rows, layer) = (16_500, Linear { weight: random.weight(36 * 256, 64), bias: None });
        activated(b, &random.model(rows, 64), &layer, Activation::Gelu, Model).slice_cols(33 * 256..36 * 256)
    });
}
