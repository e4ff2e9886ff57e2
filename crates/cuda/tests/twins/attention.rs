//! Attention, by each of its routes.

use omni_backend::{Attention, Backend, Packing, Precision, Tensor};
use omni_cuda::Cuda;

use crate::harness::{FULL, Inputs, NEIGHBOURING_FP8, ROUNDED_THRICE, assert_close, first_for_races, gpu, gpus};

/// Inputs lie within `bound` of zero, and scores within a few times its square.
fn compare(cases: &[(&[usize], usize, usize, usize)], causal: bool) {
    let gpus = gpus();
    for (gpu, &(lengths, heads, kv_heads, size)) in
        gpus.iter().flat_map(|gpu| cases.iter().map(move |case| (gpu, case)))
    {
        for bound in first_for_races([8.0, 1.5]) {
            twins!(gpu, ROUNDED_THRICE, (lengths, heads, kv_heads, size, bound), |b, random| {
                let (rows, packing) = (lengths.iter().sum(), Packing::new(lengths.iter().copied()));
                let qkv = random.between(rows, (heads + 2 * kv_heads) * size, [-bound, bound], Precision::Model);
                b.attention(&Attention::over(&qkv, heads, size, &packing, causal)).unwrap()
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn causal_with_grouped_keys() {
    compare(&[(&[1], 2, 1, 32), (&[63, 0, 65], 4, 2, 64), (&[21], 32, 8, 128), (&[512], 4, 1, 128)], true);
    compare(&[(&[31, 32, 33, 127, 128, 129, 290], 2, 1, 128), (&[161, 257], 2, 2, 32)], true);
}

/// Pads have queries and no keys. Their keys and values are NaN here, so that reading one shows.
#[test]
#[ignore = "needs a GPU"]
fn causal_with_more_queries_than_keys() {
    for gpu in &gpus() {
        for case @ (rows, real, size) in [(512, 1, 128), (512, 21, 128), (512, 161, 128), (130, 128, 64), (33, 32, 32)]
        {
            twins!(gpu, ROUNDED_THRICE, case, |b, random| {
                let nan = b.upload(&vec![f32::NAN; (rows - real) * 4 * size], 4 * size, Precision::Model).unwrap();
                let kv = b.concat(&[random.model(real, 4 * size), nan], Precision::Model).unwrap().slice_rows(0..real);
                let (k, v) = (kv.slice_cols(0..2 * size), kv.slice_cols(2 * size..4 * size));
                let (q, queries, keys) = (random.model(rows, 8 * size), &Packing::new([rows]), &Packing::new([real]));
                b.attention(&Attention { q, k, v, head_size: size, queries, keys, causal: true }).unwrap()
            });
        }
    }
}

/// The bias is large enough to decide the weights, and its first row belongs to another rank.
#[test]
#[ignore = "needs a GPU"]
fn with_a_bias_by_offset() {
    let cases: [(&[usize], usize, usize, usize); 4] =
        [(&[1], 1, 64, 1), (&[512], 6, 64, 128), (&[31, 0, 33, 129], 3, 32, 7), (&[77], 2, 64, 77)];
    for gpu in &gpus() {
        for case @ ((lengths, heads, size, reach), causal) in cases.into_iter().flat_map(|c| [(c, false), (c, true)]) {
            twins!(gpu, ROUNDED_THRICE, case, |b, random| {
                let packing = Packing::new(lengths.iter().copied());
                let qkv = random.between(packing.rows(), 3 * heads * size, [-1.0, 1.0], Precision::Model);
                let bias = random.between(1 + heads, 2 * reach + 1, [-20.0, 20.0], Precision::Full);
                let op = Attention::over(&qkv, heads, size, &packing, causal);
                b.biased_attention(&op, &bias.slice_rows(1..1 + heads)).unwrap()
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn short_sequences() {
    compare(&[(&[1, 2, 64, 129], 3, 3, 32), (&[1033], 3, 3, 64), (&[32, 96], 5, 5, 128)], false);
}

#[test]
#[ignore = "needs a GPU"]
fn long_sequences() {
    compare(&[(&[1033], 3, 3, 128), (&[1, 600, 0, 127, 1056], 5, 5, 128), (&[570, 190], 40, 40, 128)], false);
}

/// On Hopper these have too few tiles for a wave, or a few more than one or two waves, so their last tiles are in lots.
#[test]
#[ignore = "needs a GPU"]
fn long_keys_are_divided_among_thread_blocks() {
    let gpu = gpu();
    let cases: [(&[usize], &[usize], usize); 5] = [
        (&[200, 0, 7], &[1100, 9, 1025], 2),
        (&[1032], &[4128], 8),
        (&[3140], &[2049], 8),
        (&[1500], &[1500], 36),
        (&[384], &[2100], 21),
    ];
    first_for_races(cases).for_each(|case| attend_partially(&gpu, case));
}

/// In the first case, thread blocks go on from a duet to another tile. The second has less than a block of keys.
#[test]
#[ignore = "needs a GPU"]
fn the_last_rows_of_two_heads_share_a_tile() {
    let gpu = gpu();
    for (queries, keys, heads) in first_for_races([(769, 200, 58), (3136, 40, 8), (3096, 4128, 8)]) {
        attend_partially(&gpu, (&[queries], &[keys], heads));
    }
}

/// Compares the output and the log-sum-exp, for sequences with so many queries and keys, and so many heads.
fn attend_partially(gpu: &Cuda, case @ (queries, keys, heads): (&[usize], &[usize], usize)) {
    let (width, [queries, keys]) = (heads * 128, &[queries, keys].map(|lengths| Packing::new(lengths.iter().copied())));
    for (bound, sums) in first_for_races([(8.0, false), (1.5, false), (1.5, true)]) {
        twins!(gpu, if sums { FULL } else { ROUNDED_THRICE }, (case, bound, sums), |b, random| {
            let [q, k, v] =
                [queries, keys, keys].map(|x| random.between(x.rows(), width, [-bound, bound], Precision::Model));
            let found =
                b.partial_attention(&Attention { q, k, v, head_size: 128, queries, keys, causal: false }).unwrap();
            if sums { found.log_sum_exp } else { found.output }
        });
    }
}

/// The heads' sizes lie in three of the bins of `segments.cuh`, and the rounded rows start and end within a warp's.
#[test]
#[ignore = "needs a GPU"]
fn rows_for_a_layer_in_fp8_are_rounded_and_the_others_left_as_they_are() {
    let (gpu, heads, packing) = (gpu(), 3, Packing::new([1060, 0, 1100]));
    let (rows, width, random) = (packing.rows(), heads * 128, &mut Inputs::new(&gpu));
    let qkv = random.model(rows, 3 * width);
    for (head, bound) in [0.05, 4.0, 300.0].into_iter().enumerate() {
        let values = qkv.slice_cols(2 * width + 128 * head..2 * width + 128 * (head + 1));
        gpu.copy(&[(values, random.between(rows, 128, [-bound / 2.0, bound], Precision::Model))]).unwrap();
    }
    let op = Attention::over(&qkv, heads, 128, &packing, false);
    for quantized in [false, true] {
        let plain = gpu.download(&gpu.rounding_attention(&op, quantized, 0..0).unwrap().values).unwrap();
        for for_fp8 in first_for_races([21..rows - 5, 0..rows]) {
            let found = gpu.rounding_attention(&op, quantized, for_fp8.clone()).unwrap();
            for others in [0..for_fp8.start, for_fp8.end..rows].into_iter().filter(|others| !others.is_empty()) {
                let expected = &plain[others.start * width..others.end * width];
                assert!(gpu.download(&found.values.slice_rows(others)).unwrap() == expected);
            }
            let rounded = gpu.download(&found.in_fp8.expect("Hopper rounds so many rows")).unwrap();
            assert_eq!(rounded.len(), for_fp8.len() * width);
            for (found, expected) in rounded.chunks(128).zip(plain[for_fp8.start * width..].chunks(128)) {
                assert_close(found, expected, NEIGHBOURING_FP8, &format!("{quantized} {for_fp8:?}"));
            }
        }
    }
}

/// One head's output and log-sum-exp in f64, from rows of `[q | k | v]`.
fn exact(qkv: &[&[f32]], size: usize) -> (Vec<f32>, Vec<f32>) {
    let attend = |query: &&[f32]| {
        let dot =
            |key: &[f32]| query.iter().zip(&key[size..2 * size]).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum();
        let scores: Vec<f64> =
            qkv.iter().map(|key| -> f64 { dot(key) }).map(|dot| dot / (size as f64).sqrt()).collect();
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let sum = peak + scores.iter().map(|score| (score - peak).exp()).sum::<f64>().ln();
        let mut mixed = vec![0.0; size];
        for (weight, row) in scores.iter().map(|score| (score - sum).exp()).zip(qkv) {
            mixed.iter_mut().zip(&row[2 * size..]).for_each(|(mixed, &value)| *mixed += weight * f64::from(value));
        }
        (mixed.into_iter().map(|x| x as f32).collect::<Vec<_>>(), sum as f32)
    };
    let (outputs, sums): (Vec<_>, _) = qkv.iter().map(attend).unzip();
    (outputs.concat(), sums)
}

/// With a bound of 30, scores pass 1000.
#[test]
#[ignore = "needs a GPU"]
fn every_length_matches_f64() {
    let (gpus, lengths): (_, Vec<_>) = (gpus(), (1..=200).chain([383, 384, 385, 1056]).collect());
    for (lengths, bound) in lengths.chunks(51).flat_map(|lengths| first_for_races([(lengths, 30.0), (lengths, 1.5)])) {
        let packing = Packing::new(lengths.iter().copied());
        let qkv = |gpu| Inputs::new(gpu).between(packing.rows(), 3 * 128, [-bound, bound], Precision::Model);
        let values = gpus[0].download(&qkv(&gpus[0])).unwrap();
        let values: Vec<_> = values.chunks(3 * 128).collect();
        let expected: Vec<_> = packing.sequences().map(|rows| exact(&values[rows], 128)).collect();
        for gpu in &gpus {
            let found = gpu.partial_attention(&Attention::over(&qkv(gpu), 1, 128, &packing, false)).unwrap();
            let [output, sums] = [found.output, found.log_sum_exp].map(|x| gpu.download(&x).unwrap());
            for (rows, expected) in packing.sequences().zip(&expected) {
                let case = format!("{} tokens to {bound}", rows.len());
                assert_close(&output[128 * rows.start..128 * rows.end], &expected.0, ROUNDED_THRICE, &case);
                assert_close(&sums[rows], &expected.1, FULL, &case);
            }
        }
    }
}

/// Also has more tiles than any GPU has multiprocessors.
#[test]
#[ignore = "needs a GPU"]
fn a_sequence_is_untouched_by_its_neighbours_nan() {
    gpus().iter().for_each(attend_beside_nan);
}

fn attend_beside_nan(gpu: &Cuda) {
    let heads = 150;
    let nan = gpu.upload(&vec![f32::NAN; 70 * 3 * heads * 128], 3 * heads * 128, Precision::Model).unwrap();
    for length in first_for_races([190, 5, 64, 523]) {
        let own = Inputs::new(gpu).model(length, nan.cols());
        let all = gpu.concat(&[nan.clone(), own.clone(), nan.clone()], Precision::Model).unwrap();
        let attend = |qkv, packing| gpu.attention(&Attention::over(qkv, heads, 128, &packing, false)).unwrap();
        let among = attend(&all, Packing::new([70, length, 70])).slice_rows(70..70 + length);
        assert!(gpu.download(&among).unwrap() == gpu.download(&attend(&own, Packing::new([length]))).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_wide_head() {
    let cases: [(&[usize], _, _, _); 4] =
        [(&[1033], 1, 1, 512), (&[4], 1, 1, 512), (&[140], 1, 1, 384), (&[8300], 1, 1, 16)];
    compare(&first_for_races(cases).collect::<Vec<_>>(), false);
}

#[test]
#[ignore = "needs a GPU"]
fn parts_merge_by_their_log_sum_exp() {
    gpus().iter().for_each(merge_parts);
}

fn merge_parts(gpu: &Cuda) {
    let cases = [([5, 70], [[0, 3], [0, 65], [9, 1]], 32), ([131, 601], [[600, 77], [513, 1033], [0, 640]], 128)];
    for (case @ (queries, blocks, size), sums) in
        cases.into_iter().flat_map(|case| first_for_races([(case, false), (case, true)]))
    {
        twins!(gpu, if sums { FULL } else { ROUNDED_THRICE }, (case, sums), |b, random| {
            let queries = &Packing::new(queries);
            let q = random.model(queries.rows(), 3 * size);
            let [first, second, third] = blocks.map(|lengths| {
                let keys = &Packing::new(lengths);
                let kv = random.model(keys.rows(), 6 * size);
                let (k, v) = (kv.slice_cols(0..3 * size), kv.slice_cols(3 * size..6 * size));
                let op = Attention { q: q.clone(), k, v, head_size: size, queries, keys, causal: false };
                b.partial_attention(&op).unwrap()
            });
            let all = b.merge(&b.merge(&first, &second, Precision::Full).unwrap(), &third, Precision::Model).unwrap();
            if sums { all.log_sum_exp } else { all.output }
        });
    }
}
