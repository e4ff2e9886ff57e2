//! Attention, and the preparation of its queries and keys.

use omni_backend::{Attention, NormKind, QkNormRope, Result, RopePairs, Tensor};
use rayon::prelude::*;

use crate::matrix::{self, Matrix};
use crate::rows;

/// Queries whose scores are held at once, so that memory grows with the length and not with its square.
const QUERY_BLOCK: usize = 128;

pub(crate) fn qk_norm_rope(qkv: &Matrix, op: &QkNormRope<'_, Matrix>) -> Result<Matrix> {
    let size = op.rotations.cols();
    let (input, rotations, weights) = (qkv.view(), op.rotations.view(), op.weights.map(Matrix::view));
    Matrix::from_rows(qkv.rows(), qkv.cols(), |row, out| {
        out.copy_from_slice(input.row(row));
        for (index, head) in out.chunks_exact_mut(size).take(op.heads + op.kv_heads).enumerate() {
            if let Some(weights) = &weights {
                let weight = weights.row(usize::from(index >= op.heads));
                rows::normalize_in_place(head, NormKind::Rms, Some(weight), op.eps);
            }
            for (pair, &[cos, sin]) in rotations.row(row).as_chunks().0.iter().enumerate() {
                let (i, j) = match op.pairs {
                    RopePairs::Adjacent => (2 * pair, 2 * pair + 1),
                    RopePairs::Halves => (pair, pair + size / 2),
                };
                (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
            }
        }
    })
}

pub(crate) fn attend(op: &Attention<'_, Matrix>) -> Result<Matrix> {
    let (size, width) = (op.head_size, op.q.cols());
    let queries_per_key = width / op.k.cols();
    let mut out = matrix::zeros(op.q.rows() * width)?;
    for sequence in op.packing.sequences().filter(|sequence| !sequence.is_empty()) {
        let head_of =
            |x: &Matrix, head: usize| x.slice_rows(sequence.clone()).slice_cols(head * size..(head + 1) * size);
        for head in 0..width / size {
            let q = head_of(&op.q, head);
            let k = head_of(&op.k, head / queries_per_key).contiguous()?;
            let v_transposed = head_of(&op.v, head / queries_per_key).transposed()?;
            let blocks = out[sequence.start * width..sequence.end * width].par_chunks_mut(QUERY_BLOCK * width);
            blocks.enumerate().try_for_each(|(block, out)| {
                let first = block * QUERY_BLOCK;
                let scores = q.slice_rows(first..first + out.len() / width).times_transposed(&k)?;
                let weights = softmax(&scores, (size as f32).sqrt().recip(), op.causal.then_some(first))?;
                let mixed = weights.times_transposed(&v_transposed)?;
                for (out, row) in out.chunks_exact_mut(width).zip(mixed.view().iter()) {
                    out[head * size..][..size].copy_from_slice(row);
                }
                Ok(())
            })?;
        }
    }
    Matrix::new(out, width)
}

/// The softmax of each row of `scores * scale`. With a `diagonal`, row `i` ignores the columns after `diagonal + i`.
fn softmax(scores: &Matrix, scale: f32, diagonal: Option<usize>) -> Result<Matrix> {
    let input = scores.view();
    Matrix::from_rows(scores.rows(), scores.cols(), |row, out| {
        let seen = &input.row(row)[..diagonal.map_or(out.len(), |diagonal| diagonal + row + 1)];
        let max = seen.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        out.iter_mut().zip(seen).for_each(|(out, score)| *out = ((score - max) * scale).exp());
        let factor = out.iter().copied().map(f64::from).sum::<f64>().recip() as f32;
        out.iter_mut().for_each(|out| *out *= factor);
    })
}
