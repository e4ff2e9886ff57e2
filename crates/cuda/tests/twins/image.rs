//! The VAE's operations.

use omni_backend::{Backend, Conv, Error, Fade, FeatureMap, GroupNorm, Patches, Precision, Tensor};
use omni_cpu::CPU;

use crate::harness::{EXACT, FULL, Inputs, ROUNDED_ONCE, ROUNDED_THRICE, assert_close, gpu, gpus};

#[test]
#[ignore = "needs a GPU"]
fn unpatchify_and_upsample() {
    let gpu = &gpu();
    for case @ (height, width) in [(1, 1), (5, 7), (33, 2)] {
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            let patches = Patches { rows: height, cols: width, side: 2 };
            b.unpatchify(&random.full(height * width, 64), patches, 2.7, 0.1).unwrap().values
        });
        twins!(gpu, EXACT, case, |b, random| {
            b.upsample(&FeatureMap { values: random.model(height * width, 24), height, width }).unwrap().values
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn upload_pixels() {
    let gpu = &gpu();
    // The largest is sent in two pieces.
    for pixels in [1, 1033, 6_000_001] {
        let rgb: Vec<u8> = (0..3 * pixels).map(|index: u32| (index % 257) as u8).collect();
        twins!(gpu, ROUNDED_ONCE, pixels, |b, _random| b.upload_pixels(&rgb).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn posterior() {
    let gpu = &gpu();
    // The last two ranges reach past each end of the log-variance's clamp.
    for case @ (rows, cols, side, channels, range) in [
        (1, 1, 2, 16, [-3.0, 3.0]),
        (33, 7, 2, 16, [-3.0, 3.0]),
        (5, 3, 1, 8, [-40.0, -28.0]),
        (2, 9, 2, 32, [18.0, 30.0]),
    ] {
        for is_mean in [true, false] {
            twins!(gpu, FULL, (case, is_mean), |b, random| {
                let x = random.between(rows * cols * side * side, 2 * channels, range, Precision::Model);
                let affine = random.between(2, channels, [0.5, 3.0], Precision::Full);
                let posterior = b.posterior(&x, Patches { rows, cols, side }, &affine).unwrap();
                if is_mean { posterior.mean } else { posterior.deviation }
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn conv() {
    gpus().iter().for_each(convolve);
}

fn convolve(gpu: &omni_cuda::Cuda) {
    for case @ (height, width, inputs, outputs, side, residual) in [
        (2, 2, 16, 32, 3, false),
        (10, 14, 8, 8, 3, true),
        (48, 80, 8, 128, 3, false),
        (21, 37, 8, 96, 3, false),
        (37, 21, 128, 8, 3, false),
        (37, 21, 256, 128, 1, false),
        (18, 70, 128, 256, 3, true),
        (150, 131, 96, 192, 3, true),
        (1, 33, 200, 96, 1, true),
        (1, 1, 8, 40, 3, true),
        (17, 15, 40, 72, 3, false),
        (32, 16, 64, 64, 3, true),
        // On Hopper, these and the one of 150 rows are too large for low tiles.
        (83, 197, 24, 8, 3, false),
        (7, 1090, 72, 136, 1, true),
    ] {
        twins!(gpu, ROUNDED_THRICE, case, |b, random| {
            let x = FeatureMap { values: random.model(height * width, inputs), height, width };
            let conv =
                Conv { weight: random.weight(outputs, side * side * inputs), bias: random.model(outputs, 1), side };
            let residual = residual.then(|| random.model(height * width, outputs));
            b.conv(&x, &conv, residual.as_ref()).unwrap().values
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn conv_after_upsampling() {
    for gpu in &gpus() {
        for case @ (height, width, inputs, outputs) in
            [(1, 1, 8, 40), (17, 15, 40, 72), (16, 32, 128, 128), (75, 66, 96, 192)]
        {
            twins!(gpu, ROUNDED_THRICE, case, |b, random| {
                let x = FeatureMap { values: random.model(height * width, inputs), height, width };
                let conv = Conv { weight: random.weight(outputs, 9 * inputs), bias: random.model(outputs, 1), side: 3 };
                b.upsampled_conv(x, &conv).unwrap().values
            });
        }
    }
}

/// A 4096x4096 picture's largest map. Its rows repeat, so its last rows must equal those of a much shorter one.
#[test]
#[ignore = "needs a GPU"]
fn huge_maps_are_indexed_in_64_bits() {
    for gpu in gpus() {
        let mut random = Inputs::new(&gpu);
        let conv = Conv { weight: random.weight(128, 9 * 256), bias: random.model(128, 1), side: 3 };
        let enlarging = Conv { weight: random.weight(256, 9 * 256), bias: random.model(256, 1), side: 3 };
        let (seed, weights) = (random.model(32 * 32, 256), random.model(1, 128));
        let last_rows = |height: usize| {
            let mut x = FeatureMap { values: seed.slice_rows(32 * (32 - height)..32 * 32), height, width: 32 };
            (0..6).for_each(|_| x = gpu.upsample(&x).unwrap());
            let x = gpu.upsampled_conv(x, &enlarging).unwrap();
            let out = gpu.pixel_norm(&gpu.conv(&x, &conv, None).unwrap().values, &weights, true).unwrap();
            gpu.download(&out.slice_rows(out.rows() - 2 * 4096..out.rows())).unwrap()
        };
        assert_close(&last_rows(32), &last_rows(1), ROUNDED_THRICE, "4096x4096");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn group_norm() {
    let gpu = &gpu();
    for case @ (pixels, channels, groups, silu) in
        [(4, 8, 2, true), (35, 24, 4, false), (9001, 128, 32, true), (1033, 512, 32, true)]
    {
        twins!(gpu, FULL, case, |b, random| b.moments(&random.model(pixels, channels), 2 * pixels).unwrap());
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            let x = random.model(pixels, channels);
            let norm = GroupNorm {
                groups,
                weight: random.model(1, channels),
                bias: random.model(1, channels),
                eps: 0.01,
                silu,
            };
            b.group_norm(&x, &b.moments(&x, x.rows()).unwrap(), &norm).unwrap()
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pixels_are_rounded_alike_and_must_be_finite() {
    let gpu = &gpu();
    let [mut expected, mut found] = [[0; 3 * 1033], [1; 3 * 1033]];
    CPU.pixels(&Inputs::new(&CPU).model(1033, 8), &mut expected).unwrap();
    gpu.pixels(&Inputs::new(gpu).model(1033, 8), &mut found).unwrap();
    assert_eq!(found, expected);
    let pinned = &mut vec![0; 1 << 20].leak()[..expected.len()];
    gpu.pin(pinned);
    gpu.pixels(&Inputs::new(gpu).model(1033, 8), pinned).unwrap();
    assert_eq!(pinned, expected);
    for bad in [f32::NAN, f32::INFINITY] {
        let mut values = [0.0; 16];
        values[10] = bad;
        assert!(matches!(
            gpu.pixels(&gpu.upload(&values, 8, Precision::Model).unwrap(), &mut [0; 6]),
            Err(Error::NotFinite)
        ));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn fade() {
    let gpu = &gpu();
    for fade in [Fade::Down, Fade::Across { channels: 8 }] {
        twins!(gpu, ROUNDED_ONCE, fade, |b, random| {
            let tile = random.model(21, 80);
            b.fade(&tile.slice_rows(0..13).slice_cols(0..56), &random.model(13, 56), fade).unwrap();
            tile
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pixel_norm() {
    let gpu = &gpu();
    for case @ (pixels, channels, silu) in [(1, 8, true), (1033, 96, true), (35, 384, false), (7, 1032, true)] {
        twins!(gpu, ROUNDED_ONCE, case, |b, random| {
            b.pixel_norm(&random.model(pixels, channels), &random.model(1, channels), silu).unwrap()
        });
    }
}

/// A strip's halo is read, and need not be written.
#[test]
#[ignore = "needs a GPU"]
fn some_rows_of_a_convolution() {
    let (height, width) = (34, 21);
    for gpu in &gpus() {
        for rows in [1..33, 0..33, 1..34, 20..21] {
            twins!(gpu, ROUNDED_THRICE, rows, |b, random| {
                let x = FeatureMap { values: random.model(height * width, 24), height, width };
                let conv = Conv { weight: random.weight(40, 9 * 24), bias: random.model(40, 1), side: 3 };
                let out = b.conv_for_rows(&x, &conv, Some(&random.model(height * width, 40)), rows.clone()).unwrap();
                out.values.slice_rows(rows.start * width..rows.end * width)
            });
        }
    }
}
