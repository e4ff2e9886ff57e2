//! Ring attention (Liu et al., "Ring Attention with Blockwise Transformers", 2023).
//!
//! Queries stay where they are. Each rank's keys and values travel round the ring, the next block arriving while this
//! one is attended to, and the results are merged by their log-sum-exp in f32.

use std::ops::Range;

use omni_backend::{Attention, AttentionOutput, Backend, Packing, Partial, Precision, Result, Tensor};

use crate::{Group, Rank};

/// `op` has this rank's queries, keys and values, and `packings` says where the sequences lie in each member's keys.
pub(crate) fn attend<B: Backend>(
    rank: &Rank<B>,
    ring: Group,
    op: Attention<'_, B::Tensor>,
    packings: &[Packing],
    quantized: bool,
) -> Result<B::Tensor> {
    let backend = &rank.backend;
    let partial = |op: &Attention<'_, B::Tensor>| {
        if quantized { backend.quantized_attention(op) } else { backend.partial_attention(op) }
    };
    assert!(!op.causal, "a ring does not keep the tokens in order");
    let width = op.k.cols();
    let empty = |member: usize| backend.empty(packings[member].rows(), 2 * width, Precision::Model);
    let halves = |block: &B::Tensor| (block.slice_cols(0..width), block.slice_cols(width..2 * width));
    let mut block = empty(ring.me)?;
    let (k, v) = halves(&block);
    backend.copy(&[(k, op.k), (v, op.v)])?;

    let mut merged: Option<Partial<B::Tensor>> = None;
    for steps in 0..ring.size {
        let next = (steps + 1 < ring.size).then(|| empty(ring.before(steps + 1))).transpose()?;
        if let Some(next) = &next {
            rank.exchange(ring, [(ring.after(1), block.clone())], [(ring.before(1), next.clone())])?;
        }
        let ((k, v), keys) = (halves(&block), &packings[ring.before(steps)]);
        let part = partial(&Attention { q: op.q.clone(), k, v, keys, ..op })?;
        let precision = if next.is_some() { Precision::Full } else { Precision::Model };
        merged = Some(match merged {
            Some(earlier) => backend.merge(&earlier, &part, precision)?,
            None => part,
        });
        rank.wait()?;
        block = next.unwrap_or(block);
    }
    Ok(merged.expect("a ring has members").output)
}

/// [`Backend::rounding_attention`] without a ring, in as many operations as its sequences need. Queries and keys are packed alike.
pub(crate) fn attend_alone<B: Backend>(
    backend: &B,
    op: &Attention<'_, B::Tensor>,
    quantized: bool,
    for_fp8: Range<usize>,
) -> Result<AttentionOutput<B::Tensor>> {
    if op.queries.sequences().len() <= Packing::MAX_SEQUENCES {
        return backend.rounding_attention(op, quantized, for_fp8);
    }
    let sequences: Vec<_> = op.queries.sequences().collect();
    let outputs = sequences.chunks(Packing::MAX_SEQUENCES).map(|some| {
        let (rows, packing) = (some[0].start..some[some.len() - 1].end, Packing::new(some.iter().map(|own| own.len())));
        let [q, k, v] = [&op.q, &op.k, &op.v].map(|x| x.slice_rows(rows.clone()));
        let some = Attention { q, k, v, queries: &packing, keys: &packing, head_size: op.head_size, causal: op.causal };
        Ok(backend.rounding_attention(&some, quantized, 0..0)?.values)
    });
    Ok(backend.concat(&outputs.collect::<Result<Vec<_>>>()?, Precision::Model)?.into())
}
