//! Layers that fill Hopper's transposed GEMM. `routes/tests.rs` checks which of its kernels each of these shapes takes.

use omni_backend::Precision::{Full, Model};
use omni_backend::{Activation, Backend, Linear, Overlap, QkNormRope, RopePairs, RotatedJob, Tensor, Transport};
use omni_cuda::EmulatedLinks;

use crate::harness::{Inputs, ROUNDED_ONCE, ROUNDED_THRICE, activated, first_for_races, gpu};

/// The last tiles are ragged, and so is the last step. One layer has fewer steps than the kernel has stages. In two, some tiles
/// are narrow.
#[test]
#[ignore = "needs a GPU"]
fn layers_of_a_few_rows_apply_swiglu() {
    for case @ (rows, inputs, width) in
        first_for_races([(1043, 328, 160 * 64), (1085, 72, 65 * 64), (1032, 200, 160 * 64)])
    {
        twins!(&gpu(), ROUNDED_THRICE, case, |b, random| {
            let layer = Linear { weight: random.weight(2 * width, inputs), bias: None };
            activated(b, &random.uneven(rows, inputs), &layer, Activation::Swiglu, Model)
        });
    }
}

/// Jobs of about so many `rows` and with so many `heads`, each with its own tokens and its own place in the result. The values around
/// those places must stay as they are.
fn rotated_at_once<B: Backend>(
    b: &B,
    random: &mut Inputs<'_, B>,
    rows: usize,
    heads: &[usize],
    inputs: usize,
    is_staggered: bool,
) -> B::Tensor {
    let all = random.model(heads.len() * (rows + 3), 3 * 128 * heads[heads.len() - 1] + 16);
    let rope = |index: usize| (random.model(2, 128), random.between(rows - index % 2 * 2, 128, [-0.25, 0.25], Full));
    let ropes: Vec<_> = (0..heads.len()).map(rope).collect();
    let job = |index: usize| {
        let ((weights, rotations), heads, pairs) = (&ropes[index], heads[index], RopePairs::Adjacent);
        let (first, width) = (index * (rows + 3) + 1, 3 * 128 * heads);
        RotatedJob {
            out: all.slice_rows(first..first + rotations.rows()).slice_cols(8..8 + width),
            x: random.uneven(rotations.rows(), inputs),
            layer: random.layer(Model, [width, inputs], index == 0),
            rope: QkNormRope { heads, kv_heads: heads, weights: Some(weights), eps: 0.01, rotations, pairs },
        }
    };
    let jobs: Vec<_> = (0..heads.len()).map(job).collect();
    let project = || b.try_rotated_linears(&jobs).map(|ran| assert!(ran, "this GPU's routes project them one by one"));
    if is_staggered { b.overlap(Overlap::Staggered, project, || Ok(())) } else { project() }.unwrap();
    all
}

/// An odd number of heads leaves a cluster's last tile empty.
#[test]
#[ignore = "needs a GPU"]
fn several_projections_are_normalised_and_rotated_at_once() {
    let gpu = &gpu();
    let cases: [(usize, &[usize], usize); 8] = [
        (695, &[10, 11], 392),
        (1220, &[7, 7], 72),
        (995, &[10, 11], 200),
        (525, &[20, 21], 200),
        (805, &[11, 11], 328),
        (835, &[11, 11], 200),
        (980, &[11, 11], 64),
        (830, &[4; 8], 136),
    ];
    for case @ (rows, heads, inputs) in first_for_races(cases) {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| rotated_at_once(b, &mut random, rows, heads, inputs, false));
    }
}

/// In the second case, a column's last tile has no tokens for its second half.
#[test]
#[ignore = "needs a GPU"]
fn a_staggered_projection_halves_its_last_tiles() {
    let gpu = &gpu();
    let links = EmulatedLinks::new(gpu, 1e9).unwrap();
    links.exchange(vec![(1, Inputs::new(gpu).model(1, 8))], Vec::new()).unwrap();
    for rows in first_for_races([1032, 900]) {
        twins!(gpu, ROUNDED_THRICE, rows, |b, random| rotated_at_once(b, &mut random, rows, &[8, 8], 328, true));
    }
    links.wait().unwrap();
}

/// The tokens are too many to stay in L2, so they make two bands, of which the second is lower.
#[test]
#[ignore = "needs a GPU"]
fn huge_inputs_are_multiplied_in_bands() {
    twins!(&gpu(), ROUNDED_ONCE, "two bands", |b, random| {
        let pieces = [random.model(2305, 3904), random.model(2305, 64)];
        b.linear_of_pieces(&pieces, &random.layer(Model, [24 * 128, 3968], true)).unwrap().raw().clone()
    });
}

/// The pieces are of unlike widths, and some end within a step. One is a view of a wider matrix.
#[test]
#[ignore = "needs a GPU"]
fn a_layer_reads_its_input_in_pieces() {
    for case @ (rows, outputs, bias) in
        first_for_races([(1035, 24 * 128, true), (1050, 31 * 128, false), (1032, 31 * 128, true)])
    {
        twins!(&gpu(), ROUNDED_ONCE, case, |b, random| {
            let pieces = [random.uneven(rows, 128), random.model(rows, 88).slice_cols(8..80), random.model(rows, 200)];
            b.linear_of_pieces(&pieces, &random.layer(Model, [outputs, 400], bias)).unwrap().raw().clone()
        });
    }
}
