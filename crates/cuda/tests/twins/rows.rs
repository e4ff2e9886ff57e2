//! GEMMs and the operations between them.

use omni_backend::{
    Activation, Attention, AttentionShape, Backend, Epilogue, Error, Gate, Linear, LinearShape, Modulation, Norm,
    NormKind, Operation, Packing, Precision, QkNormRope, Rescale, Residual, RopeJob, RopePairs, Tensor,
};
use omni_cuda::Options;

use crate::harness::{EXACT, FILLS_HOPPER, FULL, ROUNDED_ONCE, ROUNDED_THRICE, activated, gpu, gpu_with};

#[test]
#[ignore = "needs a GPU"]
fn linear() {
    let gpu = &gpu();
    for case @ (rows, inputs, outputs, bias) in [
        (1, 8, 8, true),
        (1, 256, 4104, true),
        (33, 3840, 64, true),
        (65, 3840, 64, true),
        (257, 72, 200, false),
        (1033, 1032, 776, false),
    ] {
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            let x = random.model(rows + 1, inputs + 8).slice_rows(1..rows + 1).slice_cols(8..inputs + 8);
            let layer = Linear { weight: random.weight(outputs, inputs), bias: bias.then(|| random.model(outputs, 1)) };
            b.linear(&x, &layer, Epilogue::NONE).unwrap()
        });
    }
}

/// On Hopper, these run on the short GEMM, in clusters of each size.
#[test]
#[ignore = "needs a GPU"]
fn short_layers() {
    let gpu = &gpu();
    for (rows, inputs, width) in [
        (1, 8, 8),
        (19, 2560, 2560),
        (64, 136, 200),
        (63, 1032, 6152),
        (32, 328, 72),
        (50, 512, 18_944),
        (7, 448, 1544),
        (33, 384, 136),
        (40, 256, 136),
        (57, 200, 9728),
    ] {
        for case @ (activation, bias, ..) in [Activation::None, Activation::Swiglu]
            .into_iter()
            .flat_map(|activation| [false, true].map(|bias| (activation, bias, rows, inputs, width)))
        {
            twins!(gpu, ROUNDED_THRICE, case, |b, random| {
                let x = random.model(rows + 1, inputs + 8).slice_rows(1..rows + 1).slice_cols(8..inputs + 8);
                let outputs = if activation == Activation::Swiglu { 2 * width } else { width };
                let layer = random.layer(Precision::Model, [outputs, inputs], bias);
                b.linear(&x, &layer, Epilogue { activation, ..Epilogue::NONE }).unwrap()
            });
        }
    }
}

/// On Hopper, these are planned for a few multiprocessors.
#[test]
#[ignore = "needs a GPU"]
fn short_layers_on_the_side_stream() {
    let gpu = &gpu();
    for case @ (rows, inputs, outputs, activation) in
        [(1, 72, 200, Activation::None), (23, 1024, 6144, Activation::Gelu), (128, 6144, 1024, Activation::None)]
    {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| {
            let (x, layer) = (random.model(rows, inputs), random.layer(Precision::Model, [outputs, inputs], true));
            let (epilogue, mut found) = (Epilogue { activation, ..Epilogue::NONE }, None);
            b.concurrently(|| b.linear(&x, &layer, epilogue).map(|y| found = Some(y)), || Ok(())).unwrap();
            found.unwrap()
        });
    }
}

/// On a Hopper with 132 multiprocessors, these are not given cuBLASLt's first suggestion.
#[test]
#[ignore = "needs a GPU"]
fn huge_layers_with_chosen_kernels() {
    let gpu = &gpu();
    for case @ (rows, inputs, outputs) in [(1056, 3840, 3840), (1088, 3840, 3840), (4096, 3072, 9216)] {
        for in_fp8 in [false, true] {
            twins!(gpu, ROUNDED_THRICE, (case, in_fp8), |b, random| {
                let weight = if in_fp8 {
                    random.quantized_weight(Precision::Fp8, outputs, inputs)
                } else {
                    random.weight(outputs, inputs)
                };
                b.linear(&random.model(rows, inputs), &Linear { weight, bias: None }, Epilogue::NONE).unwrap()
            });
        }
    }
}

/// After a rehearsal, a small product is given one of the kernels that it loaded.
#[test]
#[ignore = "needs a GPU"]
fn results_are_right_after_a_rehearsal() {
    let gpu = &gpu_with(Options { rehearse: true, ..Options::default() });
    let linear = |precision| Operation::Linear {
        shape: LinearShape { inputs: 512, outputs: 1536, precision, bias: true, epilogue: Epilogue::NONE },
        beside_exchange: false,
        is_minor: false,
    };
    let head =
        AttentionShape { heads: 1, kv_heads: 1, head_size: 512, causal: false, partial: false, quantized: false };
    gpu.rehearse(&[linear(Precision::Model), linear(Precision::Fp8), Operation::Attention(head)]).unwrap();
    for rows in [64, 59, 160, 155, 2500, 160] {
        twins!(gpu, ROUNDED_THRICE, ("FP8", rows), |b, random| {
            let layer = Linear {
                weight: random.quantized_weight(Precision::Fp8, 1536, 512),
                bias: Some(random.model(1536, 1)),
            };
            b.linear(&random.model(rows, 512), &layer, Epilogue::NONE).unwrap()
        });
        twins!(gpu, ROUNDED_ONCE, rows, |b, random| {
            let layer = Linear { weight: random.weight(1536, 512), bias: Some(random.model(1536, 1)) };
            b.linear(&random.model(rows, 512), &layer, Epilogue::NONE).unwrap()
        });
        twins!(gpu, ROUNDED_THRICE, ("wide head", rows), |b, random| {
            b.attention(&Attention::over(&random.model(rows, 1536), 1, 512, &Packing::new([rows]), false)).unwrap()
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn activations() {
    let gpu = &gpu();
    for case @ (rows, inputs, outputs) in [(1, 8, 8), (37, 200, 520), (1033, 1032, 776), FILLS_HOPPER] {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| {
            let (x, weight) = (random.model(rows, inputs), random.weight(2 * outputs, inputs));
            activated(b, &x, &Linear { weight, bias: None }, Activation::Swiglu, Precision::Model)
        });
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            let layer = Linear { weight: random.weight(outputs, inputs), bias: Some(random.model(outputs, 1)) };
            activated(b, &random.model(rows, inputs), &layer, Activation::Gelu, Precision::Model)
        });
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            b.silu(&random.between(rows, outputs, [-120.0, 120.0], Precision::Model)).unwrap()
        });
        // The negative tail is where the tanh approximation would be told from the exact GELU.
        for range in [[-120.0, 120.0], [-3.0, 3.0], [-3.5, -2.5]] {
            twins!(gpu, ROUNDED_ONCE, (case, range), |b, random| {
                b.gelu(&random.between(rows, outputs, range, Precision::Model)).unwrap()
            });
            twins!(gpu, ROUNDED_ONCE, (case, range), |b, random| {
                b.quick_gelu(&random.between(rows, outputs, range, Precision::Model)).unwrap()
            });
        }
        twins!(gpu, ROUNDED_ONCE, case, |b, random| b.gated_gelu(&random.model(rows, 2 * outputs)).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn add_and_norm_in_every_combination() {
    let gpu = &gpu();
    let kinds = [NormKind::Rms, NormKind::Layer];
    for (width, options) in
        [8, 200, 3840, 4104].into_iter().flat_map(|width| (0..12).map(move |options| (width, options)))
    {
        let (kind, dressed, result) = (kinds[options % 2], options / 2 % 2 == 1, options / 4);
        let packing = &Packing::new([3, 0, 1, 9]);
        twins!(gpu, ROUNDED_ONCE, (width, kind, dressed, result), |b, random| {
            let (x, output, modulation) =
                (random.model(13, width), random.model(13, width), random.model(4, 3 * width));
            let mut norm = || Norm { kind, weight: dressed.then(|| random.model(1, width)), eps: 0.01 };
            let (before, after) = (norm(), norm());
            let gate = Gate { values: modulation.slice_cols(0..width), tanh: kind == NormKind::Rms };
            let residual = Residual {
                output: output.into(),
                second_output: (dressed && kind == NormKind::Layer).then(|| random.model(x.rows(), width).into()),
                norm: dressed.then_some(after),
                gate: dressed.then_some(gate),
            };
            let shift = (kind == NormKind::Layer).then(|| modulation.slice_cols(2 * width..3 * width));
            let scale = dressed.then(|| Modulation { scale: modulation.slice_cols(width..2 * width), shift });
            match result {
                0 => b.norm(&x, &before, scale.as_ref(), packing, Precision::Model).unwrap(),
                1 => b.add(&x, &residual, packing).unwrap(),
                _ => {
                    let (sum, normed) =
                        b.add_norm(&x, &residual, &before, scale.as_ref(), packing, Precision::Model).unwrap();
                    b.concat(&[sum, normed], Precision::Model).unwrap()
                }
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn qk_norm_rope() {
    let gpu = &gpu();
    for (heads, kv_heads, size, normed) in
        [(3, 3, 32, true), (4, 2, 64, false), (30, 30, 128, true), (70, 7, 128, true)]
    {
        for pairs in [RopePairs::Adjacent, RopePairs::Halves] {
            twins!(gpu, ROUNDED_ONCE, (heads, size, pairs), |b, random| {
                let (weights, rotations) = (normed.then(|| random.model(2, size)), &random.full(21, size));
                let op = QkNormRope { heads, kv_heads, weights: weights.as_ref(), eps: 0.01, rotations, pairs };
                let width = (heads + 2 * kv_heads) * size;
                let (qkv, packed) = (
                    random.model(21, width + 8).slice_cols(8..width + 8),
                    b.empty(21, width, Precision::Model).unwrap(),
                );
                b.qk_norm_rope(Some(&packed), qkv.clone().into(), &op).unwrap();
                b.qk_norm_rope(None, qkv.clone().into(), &op).unwrap();
                b.concat(&[packed, qkv], Precision::Model).unwrap()
            });
        }
    }
}

/// More jobs than one launch takes, of which the largest is not the first, and one has no rows.
#[test]
#[ignore = "needs a GPU"]
fn several_projections_are_normalised_and_rotated_at_once() {
    const SIZE: usize = 128;
    let packing = Packing::new([3, 0, 40, 1, 2, 7, 1, 1, 9, 4]);
    twins!(&gpu(), ROUNDED_ONCE, "ten jobs", |b, random| {
        let (weights, rotations) = ([random.model(2, SIZE), random.model(2, SIZE)], &random.full(packing.rows(), SIZE));
        // What no job writes must stay as it is.
        let all = random.model(packing.rows(), 3 * 7 * SIZE);
        let job = |(index, rows): (usize, std::ops::Range<usize>)| {
            let (heads, weights, pairs) = (1 + index % 7, weights.get(index % 3), RopePairs::Adjacent);
            let (out, qkv) = (all.slice_rows(rows.clone()), random.model(rows.len(), 3 * heads * SIZE));
            let op = QkNormRope { heads, kv_heads: heads, weights, eps: 0.01, rotations, pairs };
            RopeJob { out: out.slice_cols(0..qkv.cols()), qkv: qkv.into(), rows, op }
        };
        b.qk_norm_ropes(&packing.sequences().enumerate().map(job).collect::<Vec<_>>()).unwrap();
        all
    });
}

#[test]
#[ignore = "needs a GPU"]
fn sampler_arithmetic() {
    let gpu = &gpu();
    for rows in [1, 1033] {
        for rescale in [Rescale::None, Rescale::AtMost(1.0), Rescale::AtMost(100.0), Rescale::EachRow] {
            twins!(gpu, FULL, (rows, rescale), |b, random| {
                b.guide(&random.model(rows, 64), &random.model(rows, 64), 4.0, rescale).unwrap()
            });
        }
        twins!(gpu, FULL, rows, |b, random| b
            .add_scaled(&random.full(rows, 64), &random.model(rows, 64), -0.3)
            .unwrap());
        for operand_rows in [1, rows] {
            twins!(gpu, FULL, (rows, operand_rows), |b, random| {
                let (factor, addend) = (random.full(operand_rows, 64), random.full(operand_rows, 64));
                b.multiply_add(&random.full(rows, 64), &factor, &addend).unwrap()
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn distances_of_rows() {
    let gpu = &gpu();
    for case @ (rows, cols) in [(1, 8), (37, 288), (1033, 3072)] {
        twins!(gpu, FULL, case, |b, random| b.distances(&random.full(rows, cols), &random.full(rows, cols)).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn concat_converts_and_gathers_views() {
    let gpu = &gpu();
    for precision in [Precision::Model, Precision::Full] {
        twins!(gpu, EXACT, precision, |b, random| {
            let wide = random.model(40, 72).slice_cols(8..32);
            b.concat(&[random.full(3, 24), wide.slice_rows(5..5), wide.slice_rows(5..38)], precision).unwrap()
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn many_copies_and_sums() {
    let gpu = &gpu();
    twins!(gpu, EXACT, "copies", |b, random| {
        b.concat(&(0..40).map(|rows| random.model(rows * 7, 24)).collect::<Vec<_>>(), Precision::Model).unwrap()
    });
    twins!(gpu, ROUNDED_ONCE, "sum", |b, random| {
        let out = b.empty(37, 200, Precision::Model).unwrap();
        b.sum(&out, &random.model(3 * 37, 200)).unwrap();
        out
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_width_that_the_kernels_cannot_take_is_refused() {
    let gpu = gpu();
    let x = gpu.upload(&[1.0; 12], 12, Precision::Model).unwrap();
    assert!(matches!(gpu.silu(&x), Err(Error::Unsupported(message)) if message.contains("12 wide")));
}
