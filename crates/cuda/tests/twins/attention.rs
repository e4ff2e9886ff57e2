//! Attention, by each of its routes.

use omni_backend::{Attention, Backend, Packing, Precision, Tensor};

use crate::harness::{FULL, ROUNDED_THRICE, gpu};

/// Inputs reach to `reach`, and scores to a few times its square.
fn compare(cases: &[(&[usize], usize, usize, usize)], causal: bool) {
    let gpu = &gpu();
    for &(lengths, heads, kv_heads, size) in cases {
        for reach in [1.5, 8.0] {
            twins!(gpu, ROUNDED_THRICE, (lengths, heads, kv_heads, size, reach), |b, random| {
                let (rows, packing) = (lengths.iter().sum(), Packing::new(lengths.iter().copied()));
                let qkv = random.between(rows, (heads + 2 * kv_heads) * size, [-reach, reach], Precision::Model);
                b.attention(&Attention::over(&qkv, heads, size, &packing, causal)).unwrap()
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn causal_with_grouped_keys() {
    compare(&[(&[1], 2, 1, 32), (&[63, 0, 65], 4, 2, 64), (&[21], 32, 8, 128), (&[512], 4, 1, 128)], true);
}

#[test]
#[ignore = "needs a GPU"]
fn short_sequences() {
    compare(&[(&[1, 2, 64, 129], 3, 3, 32), (&[1033], 3, 3, 64), (&[32, 96], 5, 5, 128)], false);
}

#[test]
#[ignore = "needs a GPU"]
fn long_sequences() {
    compare(&[(&[1033], 3, 3, 128), (&[1, 600, 0, 127, 1056], 5, 5, 128)], false);
}

#[test]
#[ignore = "needs a GPU"]
fn one_wide_head() {
    compare(&[(&[4], 1, 1, 512), (&[140], 1, 1, 384), (&[1033], 1, 1, 512), (&[8300], 1, 1, 16)], false);
}

#[test]
#[ignore = "needs a GPU"]
fn parts_merge_by_their_log_sum_exp() {
    let gpu = &gpu();
    let cases = [([5, 70], [[0, 3], [0, 65], [9, 1]], 32), ([131, 601], [[600, 77], [513, 1033], [0, 640]], 128)];
    for (case @ (queries, blocks, size), sums) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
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
