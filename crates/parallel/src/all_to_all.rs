//! Filling the [`HeadMatrix`] by an all-to-all of queries, keys and values.
//!
//! A rank projects the other members' heads of its own tokens first. The kernel that normalises and rotates them also packs
//! them, so queries, keys and values leave in one message. While those travel, it projects its own heads.

use std::ops::Range;

use omni_backend::{Backend, Packing, Precision, Result, Tensor, Unscaled};

use crate::AttentionInput;
use crate::head_matrix::{HeadMatrix, Projected};

/// This rank's heads of every member's tokens, normalised and rotated.
pub(crate) fn scatter_heads<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<B::Tensor> {
    let (rank, heads, group) = (matrix.rank, &inputs[0].layout.heads, inputs[0].tokens.ulysses);
    if let ([input], 1) = (inputs, group.size) {
        return input.rotated(&rank.backend, None);
    }

    let filled = matrix.empty()?;
    // The projection's columns for the member one step on, two steps on, and so on round to this one.
    let columns = Packing::new((1..=group.size).map(|steps| heads.qkv_width(group.after(steps))));
    // The other members' heads take two GEMMs: one would leave the links idle for long, and more would be too small.
    let middle = 1 + group.size / 2;
    let mut waves = vec![1..middle, middle..group.size];
    // A larger pass would be gathered, and project one member's heads at a time. An adapter's route depends on that width.
    if rank.backend.is_batch_invariant() && rank.topology.config.gathers_chunks() {
        waves = (1..group.size).map(|steps| steps..steps + 1).collect();
    }
    for wave in waves.into_iter().filter(|wave| !wave.is_empty()) {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (index, input @ AttentionInput { tokens, .. }) in inputs.iter().enumerate() {
            for (steps, qkv) in project_for(input, wave.clone(), &columns)? {
                let to = group.after(steps);
                let packed = rank.backend.empty(tokens.packing.rows(), heads.qkv_width(to), Precision::Model)?;
                rank.backend.qk_norm_rope(Some(&packed), qkv, &input.layout.rope(to, input.rotations))?;
                sends.extend(tokens.packing.sequences().map(|rows| (to, packed.slice_rows(rows))));
            }
            for from in wave.clone().map(|steps| group.before(steps)) {
                let pieces = matrix.pieces(&filled, index, from, 0..tokens.packing_of(from).rows());
                receives.extend(pieces.into_iter().map(|piece| (from, piece)));
            }
        }
        rank.exchange(group, sends, receives)?;
    }
    for (index, input @ &AttentionInput { rotations, tokens, layout, .. }) in inputs.iter().enumerate() {
        if group.size == 1
            && let [rows] = &matrix.runs(index)[..]
        {
            input.rotated(&rank.backend, Some(&filled.slice_rows(rows.clone())))?;
            continue;
        }
        for (_, qkv) in project_for(input, group.size..group.size + 1, &columns)? {
            let rows = 0..tokens.packing.rows();
            matrix.fill(&filled, &Projected { input: index, member: group.me, rows, qkv, rotations, layout })?;
        }
    }
    rank.wait()?;
    Ok(filled)
}

/// One GEMM for the members that are `wave` steps on from this one. Returns the steps and the columns of each member that
/// has heads.
fn project_for<T: Tensor>(
    input: &AttentionInput<'_, T>,
    wave: Range<usize>,
    columns: &Packing,
) -> Result<Vec<(usize, Unscaled<T>)>> {
    let all = columns.sequence(wave.start - 1).start..columns.sequence(wave.end - 2).end;
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let projected = (input.project)(all.clone())?;
    let own = wave.map(|steps| (steps, columns.sequence(steps - 1))).filter(|(_, own)| !own.is_empty());
    Ok(own.map(|(steps, own)| (steps, projected.slice_cols(own.start - all.start..own.end - all.start))).collect())
}
