//! With batch invariance, an operation gives some rows the same bits alone as among others.
//!
//! The twin here is the GPU itself. A test goes through all its cases, and then names every one that changed.

use std::fmt::Debug;
use std::ops::Range;

use omni_backend::Precision::{Fp8, Int8, Model};
use omni_backend::{
    Activation, Attention, AttentionShape, Backend, Down, Epilogue, Gate, Linear, LinearShape, Modulation, Norm,
    NormKind, Operation, Packing, Precision, QkNormRope, Residual, RopePairs, Shrink, Tensor, Update,
};
use omni_cuda::{Cuda, Generation, GpuTensor, Options};

use crate::harness::{Inputs, gpu_with};

/// The rows of a whole pass, and some of them. Without batch invariance, these counts lead to different kernels.
const ROWS: usize = 4400;
const SOME_ROWS: [Range<usize>; 9] =
    [0..1, 4399..4400, 3..8, 61..81, 130..207, 77..333, 1001..2057, 5..2101, 272..4400];
/// Hopper's own routes, and the portable ones with one of cuBLASLt's kernels for each layer.
const LINEAR_ROUTES: [Option<Generation>; 2] = [None, Some(Generation::Ada)];
/// Inputs, outputs, bias and activation: layers of Qwen-Image and Z-Image, and a SwiGLU that Hopper's GEMM cannot take.
const LAYERS: [(usize, usize, bool, Activation); 7] = [
    (64, 3072, true, Activation::None),
    (3072, 64, true, Activation::None),
    (3840, 3840, false, Activation::None),
    (12_288, 3072, true, Activation::None),
    (3072, 6144, true, Activation::Gelu),
    (3840, 5120, false, Activation::Swiglu),
    (1280, 2 * 3424, true, Activation::Swiglu),
];

fn open(routes: Option<Generation>) -> Cuda {
    gpu_with(Options { routes, batch_invariant: true, isolate_tensors: true, rehearse: true, ..Options::default() })
}

/// The cases that went wrong.
#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn compare(&mut self, gpu: &Cuda, [one, other]: [&GpuTensor; 2], case: impl Debug) {
        let [one, other] = [one, other].map(|x| gpu.download(x).unwrap());
        assert_eq!(one.len(), other.len(), "{case:?}");
        let changed = one.iter().zip(&other).filter(|(one, other)| one != other).count();
        if changed > 0 {
            self.0.push(format!("{case:?}: {changed} of {} values differ or are NaN", one.len()));
        } else if one.iter().all(|&value| value == 0.0) {
            self.0.push(format!("{case:?}: every value is zero"));
        }
    }

    /// Compares what `run` gives for each of [`SOME_ROWS`] with those rows of what it gives for all.
    fn compare_rows(&mut self, gpu: &Cuda, case: impl Debug, run: impl Fn(Range<usize>) -> GpuTensor) {
        let whole = run(0..ROWS);
        for rows in SOME_ROWS {
            self.compare(gpu, [&run(rows.clone()), &whole.slice_rows(rows.clone())], (&case, rows));
        }
    }

    #[track_caller]
    fn assert_none(self) {
        assert!(self.0.is_empty(), "{} cases:\n{}", self.0.len(), self.0.join("\n"));
    }
}

/// Calls `check` with each of [`LAYERS`] in each precision and on each route, with an input and a name for the case.
fn each_layer(mut check: impl FnMut(&Cuda, &mut Inputs<Cuda>, &GpuTensor, &Linear<GpuTensor>, Epilogue, String)) {
    for routes in LINEAR_ROUTES {
        let gpu = &open(routes);
        let random = &mut Inputs::new(gpu);
        for shape @ (inputs, outputs, bias, activation) in LAYERS {
            let (x, epilogue) = (random.uneven(ROWS, inputs), Epilogue { activation, precision: Model });
            for precision in [Model, Fp8, Int8] {
                let layer = random.layer(precision, [outputs, inputs], bias);
                check(gpu, random, &x, &layer, epilogue, format!("{routes:?} {precision:?} {shape:?}"));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_layers_ignore_other_rows_and_other_outputs() {
    let mut faults = Faults::default();
    each_layer(|gpu, _, x, layer, epilogue, case| {
        faults.compare_rows(gpu, &case, |rows| gpu.linear(&x.slice_rows(rows), layer, epilogue).unwrap());
        if epilogue == Epilogue::NONE {
            let whole = gpu.linear(x, layer, epilogue).unwrap();
            for outputs in [0..whole.cols() / 2, whole.cols() / 4..whole.cols()] {
                let some = gpu.linear(x, &layer.outputs(outputs.clone()), epilogue).unwrap();
                faults.compare(gpu, [&some, &whole.slice_cols(outputs.clone())], (&case, "outputs", outputs));
            }
        }
    });
    faults.assert_none();
}

#[test]
#[ignore = "needs a GPU"]
fn huge_updated_layers_ignore_other_rows() {
    let mut faults = Faults::default();
    each_layer(|gpu, random, x, layer, epilogue, case| {
        let halves = [(0, 32), (layer.weight.rows() / 2, 72)].map(|(first_output, rank)| {
            (first_output, random.model(ROWS, rank), random.weight(layer.weight.rows() / 2, rank))
        });
        faults.compare_rows(gpu, case, |rows| {
            let updates = halves.clone().map(|(first_output, shrunk, up)| Update {
                first_row: 0,
                first_output,
                shrunk: shrunk.slice_rows(rows.clone()),
                up,
            });
            gpu.updated_linear(&x.slice_rows(rows), layer, &updates, epilogue).unwrap()
        });
    });
    faults.assert_none();
}

#[test]
#[ignore = "needs a GPU"]
fn huge_inputs_are_shrunk_alike_among_other_rows() {
    let mut faults = Faults::default();
    for routes in LINEAR_ROUTES {
        let gpu = &open(routes);
        let random = &mut Inputs::new(gpu);
        for x in [random.uneven(ROWS, 3072), random.quantized_weight(Fp8, ROWS, 3072)] {
            for rank in [8, 32, 192] {
                let down = Down::Matrix(random.weight(rank, x.cols()));
                faults.compare_rows(gpu, (routes, x.precision(), rank), |rows| {
                    gpu.shrink(&x, &[Shrink { rows, down: down.clone(), scale: 0.8 }]).unwrap().remove(0)
                });
            }
        }
    }
    faults.assert_none();
}

/// A server rehearses, and `generate` does not.
#[test]
#[ignore = "needs a GPU"]
fn huge_rehearsals_change_no_bit() {
    let mut faults = Faults::default();
    for routes in LINEAR_ROUTES {
        let (fresh, rehearsed) = (open(routes), open(routes));
        let shape = LinearShape { inputs: 3072, outputs: 1536, precision: Model, bias: true, epilogue: Epilogue::NONE };
        let head =
            AttentionShape { heads: 1, kv_heads: 1, head_size: 512, causal: false, partial: false, quantized: false };
        rehearsed
            .rehearse(&[
                Operation::Linear { shape, beside_exchange: false, is_minor: false },
                Operation::Attention(head),
            ])
            .unwrap();
        for rows in [1, 19, 59, 333, 1500] {
            let [one, other] = [&fresh, &rehearsed].map(|gpu| {
                let random = &mut Inputs::new(gpu);
                let (x, layer) = (random.model(rows, 3072), random.layer(Model, [1536, 3072], true));
                let qkv = gpu.linear(&x, &layer, Epilogue::NONE).unwrap();
                let attended = gpu.attention(&Attention::over(&qkv, 1, 512, &Packing::new([rows]), false)).unwrap();
                [qkv, attended].map(|x| gpu.download(&x).unwrap())
            });
            for ((one, other), name) in one.iter().zip(&other).zip(["layer", "wide head"]) {
                let [one, other] = [one, other].map(|values| fresh.upload(values, 8, Precision::Full).unwrap());
                faults.compare(&fresh, [&one, &other], (routes, name, rows));
            }
        }
    }
    faults.assert_none();
}

/// A neighbour's step cache parts the two.
#[test]
#[ignore = "needs a GPU"]
fn an_add_and_a_norm_give_the_same_bits_apart_as_fused() {
    let (gpu, mut faults, packing) = (&open(None), Faults::default(), &Packing::new([3, 0, 1, 9]));
    let (random, width) = (&mut Inputs::new(gpu), 3840);
    for (kind, two_outputs) in [(NormKind::Rms, false), (NormKind::Layer, false), (NormKind::Layer, true)] {
        let (x, norm) = (random.model(13, width), Norm { kind, weight: Some(random.model(1, width)), eps: 0.01 });
        let residual = Residual {
            output: random.model(13, width).into(),
            second_output: two_outputs.then(|| random.model(13, width).into()),
            norm: (kind == NormKind::Rms).then(|| norm.clone()),
            gate: Some(Gate { values: random.model(4, width), tanh: kind == NormKind::Rms }),
        };
        let by = Modulation { scale: random.model(4, width), shift: Some(random.model(4, width)) };
        let sum = gpu.add(&x, &residual, packing).unwrap();
        for precision in [Model, Fp8, Int8] {
            let normed = gpu.norm(&sum, &norm, Some(&by), packing, precision).unwrap();
            let fused = gpu.add_norm(&x, &residual, &norm, Some(&by), packing, precision).unwrap();
            faults.compare(gpu, [&sum, &fused.0], ("sum", kind, two_outputs, precision));
            faults.compare(gpu, [&normed, &fused.1], ("norm", kind, two_outputs, precision));
        }
    }
    faults.assert_none();
}

/// A thread takes several rows in turn, so a row's place decides which instructions it meets.
#[test]
#[ignore = "needs a GPU"]
fn heads_are_rotated_alike_among_other_rows() {
    let (gpu, mut faults) = (&open(None), Faults::default());
    let random = &mut Inputs::new(gpu);
    let (qkv, weights, rotations) = (random.model(ROWS, 3 * 256), random.model(2, 128), random.full(ROWS, 128));
    for pairs in [RopePairs::Adjacent, RopePairs::Halves] {
        faults.compare_rows(gpu, pairs, |rows| {
            let (out, rotations) =
                (gpu.empty(rows.len(), qkv.cols(), Model).unwrap(), &rotations.slice_rows(rows.clone()));
            let op = QkNormRope { heads: 2, kv_heads: 2, weights: Some(&weights), eps: 1e-6, rotations, pairs };
            gpu.qk_norm_rope(Some(&out), qkv.slice_rows(rows).into(), &op).unwrap()
        });
    }
    faults.assert_none();
}

#[test]
#[ignore = "needs a GPU"]
fn attention_ignores_other_sequences() {
    let (mut faults, packing) = (Faults::default(), Packing::new([37, 700, 1, 300, 129]));
    let cases = [(None, false), (None, true), (Some(Generation::Ampere), false), (Some(Generation::Blackwell), false)];
    for case @ (routes, quantized) in cases {
        let gpu = &open(routes);
        // Scores this far apart raise the running maximum often, which the rows of a warp do together.
        let qkv = Inputs::new(gpu).between(packing.rows(), 3 * 256, [-4.0, 4.0], Model);
        let attend = |qkv: &GpuTensor, packing: &Packing| {
            let op = Attention::over(qkv, 2, 128, packing, false);
            if quantized { gpu.quantized_attention(&op) } else { gpu.partial_attention(&op) }.unwrap()
        };
        let all = attend(&qkv, &packing);
        for rows in packing.sequences() {
            let alone = attend(&qkv.slice_rows(rows.clone()), &Packing::new([rows.len()]));
            faults.compare(gpu, [&alone.output, &all.output.slice_rows(rows.clone())], (case, &rows));
            let log_sum_exp = all.log_sum_exp.slice_cols(rows.clone());
            faults.compare(gpu, [&alone.log_sum_exp, &log_sum_exp], (case, "log-sum-exp", rows));
        }
    }
    faults.assert_none();
}
