//! What adapters add to a linear layer, on Hopper's route and on the portable one.

use std::ops::Range;

use omni_backend::Precision::{Fp8, Int8, Model};
use omni_backend::{Activation, Backend, Down, Epilogue, Shrink, Tensor, Update};

use crate::harness::{Inputs, NEIGHBOURING_FP8, ROUNDED_ONCE, ROUNDED_THRICE, gpu, portable_gpu};

const ACTIVATIONS: [Activation; 3] = [Activation::None, Activation::Gelu, Activation::Swiglu];

/// The rows, outputs and rank of an update.
type Rectangle = (Range<usize>, Range<usize>, usize);

/// Each update reads some columns of a wider matrix, as those of stacked layers do.
fn updates<B: Backend>(random: &mut Inputs<B>, rectangles: &[Rectangle]) -> Vec<Update<B::Tensor>> {
    let update = |(rows, outputs, rank): &Rectangle| Update {
        first_row: rows.start,
        first_output: outputs.start,
        shrunk: random.model(rows.len(), rank + 16).slice_cols(8..rank + 8),
        up: random.weight(outputs.len(), *rank),
    };
    rectangles.iter().map(update).collect()
}

/// The results of all `shrinks`, as one row.
fn shrunk<B: Backend>(backend: &B, x: &B::Tensor, shrinks: &[Shrink<B::Tensor>]) -> B::Tensor {
    let parts: Vec<_> = backend.shrink(x, shrinks).unwrap().iter().map(|part| part.reshape(8)).collect();
    backend.concat(&parts, Model).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn inputs_are_shrunk_with_every_tile_of_both_routes() {
    let many: Vec<_> = (0..19).map(|job| (3 * job..3 * job + 5, 8)).collect();
    let cases = [
        (8, vec![(0..1, 8)]),
        (4112, vec![(1..20, 64), (7..40, 24)]),
        (1040, vec![(3..2001, 32), (2001..4100, 24)]),
        (528, vec![(0..4099, 120)]),
        (48, many),
        (16, vec![(5..2100, 8)]),
        (2576, vec![(0..2050, 56), (2050..2051, 8)]),
        (272, vec![(0..1100, 96), (0..1100, 88)]),
        (400, vec![(1..2049, 392)]),
    ];
    let gpus = [gpu(), portable_gpu()];
    for (gpu, (inputs, jobs)) in gpus.iter().flat_map(|gpu| cases.iter().map(move |case| (gpu, case))) {
        for precision in [Model, Fp8].into_iter().filter(|&precision| precision == Model || inputs % 16 == 0) {
            twins!(gpu, ROUNDED_ONCE, (inputs, jobs, precision), |b, random| {
                let rows = jobs.iter().map(|(rows, _)| rows.end).max().unwrap();
                // Both backends round a weight to the same codes.
                let x = if precision == Fp8 {
                    random.quantized_weight(Fp8, rows, *inputs)
                } else {
                    random.model(rows, *inputs)
                };
                let shrink = |(rows, rank): &(Range<usize>, usize)| Shrink {
                    rows: rows.clone(),
                    down: Down::Matrix(random.weight(*rank, *inputs)),
                    scale: 0.75 - (rows.start % 2) as f32 * 2.0,
                };
                shrunk(b, &x, &jobs.iter().map(shrink).collect::<Vec<_>>())
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn runs_of_an_input_are_mixed() {
    let gpu = &gpu();
    for case @ (runs, run, share) in
        [(1, 48, [0, 48]), (5, 16, [0, 80]), (6, 12, [0, 72]), (6, 12, [16, 56]), (4, 32, [40, 104])]
    {
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            let weights = random.model(3, 8).slice_cols(1..1 + runs);
            let shrink = Shrink { rows: 2..37, down: Down::Mix { weights, run, first_input: share[0] }, scale: -0.5 };
            shrunk(b, &random.model(40, share[1] - share[0]), &[shrink])
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn updates_are_added_to_any_rectangle() {
    let (gpu, rows, outputs) = (&gpu(), 77, 208);
    let few = vec![(0..77, 0..208, 8), (5..38, 3..101, 40), (38..39, 104..208, 72)];
    let many: Vec<_> = (0..52).map(|index| (index..index + 20, 4 * index..4 * index + 4, 16)).collect();
    for (rectangles, precision) in [(&few, Model), (&few, Fp8), (&few, Int8), (&many, Model), (&many, Fp8)] {
        for activation in ACTIVATIONS {
            twins!(gpu, ROUNDED_THRICE, (rectangles.len(), precision, activation), |b, random| {
                let (x, layer) = (random.uneven(rows, 48), random.layer(precision, [outputs, 48], true));
                let epilogue = Epilogue { activation, precision: Model };
                b.updated_linear(&x, &layer, &updates(&mut random, rectangles), epilogue).unwrap()
            });
        }
    }
}

/// The layer fills Hopper's own GEMM, and has ragged tiles in every direction.
#[test]
#[ignore = "needs a GPU"]
fn large_layers_are_updated_on_both_routes() {
    let (rows, inputs, outputs) = (1390, 208, 35 * 256);
    let rectangles =
        [(0..700, 0..4480, 32), (0..700, 4480..8960, 24), (700..1390, 1003..6001, 136), (650..651, 8959..8960, 8)];
    // The precision of the layer, its activation, and the precision of its result.
    let cases = [
        (Model, Activation::None, Model),
        (Model, Activation::Gelu, Model),
        (Model, Activation::Swiglu, Model),
        (Fp8, Activation::None, Model),
        (Fp8, Activation::Gelu, Fp8),
        (Fp8, Activation::Swiglu, Model),
        (Fp8, Activation::Swiglu, Fp8),
    ];
    let routes = [("own", &gpu()), ("portable", &portable_gpu())];
    for case @ (precision, activation, rounded) in cases {
        for (route, gpu) in routes {
            let tolerance = if rounded == Fp8 { NEIGHBOURING_FP8 } else { ROUNDED_THRICE };
            twins!(gpu, tolerance, (route, case), |b, random| {
                let layer = random.layer(precision, [outputs, inputs], activation != Activation::Swiglu);
                // The portable route rounds the product before it adds the updates, as diffusers does. Where the two cancel
                // in a gate, SwiGLU magnifies that rounding beyond any bound on the result, so the product is kept small.
                let x = match (route, activation) {
                    ("portable", Activation::Swiglu) => random.between(rows, inputs, [-0.075, 0.1], Model),
                    _ => random.uneven(rows, inputs),
                };
                let epilogue = Epilogue { activation, precision: rounded };
                b.updated_linear(&x, &layer, &updates(&mut random, &rectangles), epilogue).unwrap()
            });
        }
    }
}

/// Tiles of 240 columns fill the GPU with this layer, and each block has two.
#[test]
#[ignore = "needs a GPU"]
fn narrow_tiles_are_updated() {
    let (rows, inputs, outputs) = (1390, 400, 23 * 240);
    let rectangles = [(0..1390, 0..2000, 32), (300..1390, 2000..outputs, 72)];
    for precision in [Model, Fp8] {
        twins!(&gpu(), ROUNDED_THRICE, precision, |b, random| {
            let (x, layer) = (random.uneven(rows, inputs), random.layer(precision, [outputs, inputs], true));
            b.updated_linear(&x, &layer, &updates(&mut random, &rectangles), Epilogue::NONE).unwrap()
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_sequences_fault_reaches_no_other() {
    for (rows, outputs) in [(77, 208), (1390, 35 * 256)] {
        twins!(&gpu(), ROUNDED_THRICE, rows, |b, random| {
            let mut updates = updates(&mut random, &[(0..13, 0..outputs, 8), (13..rows, 0..outputs, 8)]);
            updates[0].shrunk = b.upload(&[f32::NAN; 13 * 8], 8, Model).unwrap();
            let (x, layer) = (random.model(rows, 48), random.layer(Model, [outputs, 48], false));
            b.updated_linear(&x, &layer, &updates, Epilogue::NONE).unwrap().slice_rows(13..rows)
        });
    }
}
