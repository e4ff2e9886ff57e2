//! Layers that fill Hopper's norming GEMM. `routes/tests.rs` checks which of its kernels each of these shapes takes, on a Hopper
//! with 132 multiprocessors.

use omni_backend::Precision::Model;
use omni_backend::{Backend, Gate, Linear, Modulation, Norm, NormKind, NormingLinear, Tensor, Transport};
use omni_cuda::{EmulatedLinks, Options};

use crate::harness::{Inputs, ROUNDED_THRICE, gpu, gpu_with};

/// What surrounds a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    /// Qwen-Image's: a bias, a gate, and a LayerNorm with a scale and a shift.
    Shifted,
    /// Z-Image's: RMS norms with weights on both sides of the add, a gate through tanh, and a scale.
    Sandwich,
    /// A text encoder's: only a norm with weights.
    Bare,
}

/// A stream after a layer whose input is in pieces of these `widths`, and below it the stream's norm. The values around the stream
/// must stay as they are. Each piece is a view of a wider matrix.
fn added_and_normed<B: Backend>(
    b: &B,
    random: &mut Inputs<'_, B>,
    [rows, width]: [usize; 2],
    widths: &[usize],
    style: Style,
) -> B::Tensor {
    let pieces: Vec<_> = widths.iter().map(|&own| random.uneven(rows, own + 8).slice_cols(8..own + 8)).collect();
    let layer = &random.layer(Model, [width, widths.iter().sum()], style == Style::Shifted);
    // The two halves of a row have unlike means and spreads, so that a tile's own moments are not the row's.
    let halves = [[-1.0, 2.0], [-1.5, 0.5]].map(|range| random.between(rows + 2, width / 2, range, Model));
    let all = b.side_by_side(&halves).unwrap();

    let mut vector = || random.between(1, width, [-1.0, 1.0], Model);
    let mut weighted = |eps| Norm { kind: NormKind::Rms, weight: Some(vector()), eps };
    let (output_norm, norm) = match style {
        Style::Shifted => (None, Norm { kind: NormKind::Layer, weight: None, eps: 0.1 }),
        Style::Sandwich => (Some(weighted(0.02)), weighted(0.1)),
        Style::Bare => (None, weighted(0.1)),
    };
    let gate = Gate { values: vector(), tanh: style == Style::Sandwich };
    let modulation = Modulation { scale: vector(), shift: (style == Style::Shifted).then(vector) };
    let (gate, modulation) = (style != Style::Bare).then_some((&gate, &modulation)).unzip();
    let (stream, output_norm) = (&all.slice_rows(1..1 + rows), output_norm.as_ref());
    let op = NormingLinear { stream, pieces: &pieces, layer, output_norm, gate, norm: &norm, modulation };
    let normed = b.try_norming_linear(&op).unwrap().expect("this GPU's routes leave the norm to a kernel of its own");
    b.concat(&[all, normed], Model).unwrap()
}

/// The cases share a GPU, so each finds the boards as the one before left them. Some pieces end within a step, and the last layer has fewer
/// steps than the kernel has stages.
#[test]
#[ignore = "needs a GPU"]
fn one_wave_of_tiles_adds_to_the_stream_and_normalises_it() {
    let gpu = &gpu();
    let cases: [([usize; 2], &[usize], Style); 6] = [
        ([1032, 3840], &[328, 64, 136], Style::Sandwich),
        ([1024, 3072], &[3080], Style::Shifted),
        ([1020, 3072], &[128, 72, 200], Style::Shifted),
        ([1001, 3072], &[392; 8], Style::Sandwich),
        ([1056, 3840], &[1160], Style::Shifted),
        ([2070, 1536], &[40], Style::Bare),
    ];
    for case @ (shape, widths, style) in cases {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| added_and_normed(b, &mut random, shape, widths, style));
    }
}

/// Each launch may start while the one before it is ending, and uses the boards that that one emptied. The streams are of
/// unlike sizes, so that an earlier launch's moments would show.
#[test]
#[ignore = "needs a GPU"]
fn launches_in_a_row_hand_on_their_boards() {
    // Isolated tensors would be filled between the launches.
    let gpu = &gpu_with(Options::default());
    let (links, message) = (EmulatedLinks::new(gpu, 1e3).unwrap(), Inputs::new(gpu).model(1, 8));
    twins!(gpu, ROUNDED_THRICE, "three launches", |b, random| {
        let (rows, width, inputs) = (1030, 3072, 64);
        let layer = &Linear { weight: random.between(width, inputs, [-0.05, 0.05], Model), bias: None };
        let norm = &Norm { kind: NormKind::Layer, weight: None, eps: 0.1 };
        let streams = [0.5, 2.0, 8.0].map(|size| random.between(rows, width, [-size, 2.0 * size], Model));
        let mut normed = vec![random.model(rows, width)];
        // A slow exchange holds the GPU up until all three are enqueued.
        links.exchange(vec![(1, message.clone())], Vec::new()).and_then(|()| links.wait()).unwrap();
        for stream in &streams {
            let pieces = &[normed[normed.len() - 1].slice_cols(0..inputs)];
            let op = NormingLinear { stream, pieces, layer, output_norm: None, gate: None, norm, modulation: None };
            normed
                .push(b.try_norming_linear(&op).unwrap().expect("this GPU's routes leave the norm to another kernel"));
        }
        b.concat(&normed, Model).unwrap()
    });
}
