//! Filling the [`HeadMatrix`] by an all-to-all of queries, keys and values.
//!
//! A rank projects the other members' heads of its own tokens first. The kernel that normalises and rotates them also packs
//! them, so queries, keys and values leave in one message. While those travel, it projects its own heads.

use std::ops::Range;

use omni_backend::{Backend, Precision, Result, Tensor};

use crate::AttentionInput;
use crate::head_matrix::{HeadMatrix, Projected};

/// This rank's heads of every member's tokens, normalised and rotated.
pub(crate) fn scatter_heads<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<B::Tensor> {
    let (rank, group) = (matrix.rank, inputs[0].tokens.ulysses);
    if group.size == 1 {
        return with_all_heads(matrix, inputs);
    }
    // With batch invariance, every projection is as wide as in a larger pass, which would be gathered and would project
    // one member's heads at a time. An adapter's route depends on that width.
    if rank.backend.is_batch_invariant() && rank.topology.config.gathers_chunks() {
        let waves = (1..group.size).map(|steps| steps..steps + 1);
        return in_waves(matrix, &inputs.iter().collect::<Vec<_>>(), waves);
    }
    // The other members' heads take two GEMMs: one would leave the links idle for long, and more would be too small.
    let middle = 1 + group.size / 2;
    let waves = [1..middle, middle..group.size];
    let [image, text] = inputs else { return in_waves(matrix, &inputs.iter().collect::<Vec<_>>(), waves) };
    // The text has so few rows that one GEMM for all the members takes little longer than that for one.
    let text = text.projected((text.project)(text.layout.heads.qkv_columns(1..group.size + 1))?);
    in_waves(matrix, &[image, &text], waves)
}

/// The matrix of a rank that has no Ulysses group, and so nothing to exchange.
fn with_all_heads<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<B::Tensor> {
    let backend = &matrix.rank.backend;
    if let [only] = inputs {
        return only.rotated(backend, None);
    }
    let filled = matrix.empty()?;
    let fill = |index: usize| match &matrix.runs(index)[..] {
        [rows] => inputs[index].rotated(backend, Some(&filled.slice_rows(rows.clone()))).map(drop),
        _ => fill_own(matrix, &filled, index, &inputs[index]),
    };
    // The text, which is the last input, comes first either way. Weights are streamed in the order of a dry run, which overlaps.
    match inputs {
        [image, text] if image.may_overlap && text.may_overlap => backend.concurrently(|| fill(1), || fill(0))?,
        _ => (0..inputs.len()).rev().try_for_each(fill)?,
    }
    Ok(filled)
}

/// Sends the other members their heads, with one GEMM and one exchange for each of `waves`. A wave is the members that are
/// so many steps on from this one.
fn in_waves<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[&AttentionInput<'_, B::Tensor>],
    waves: impl IntoIterator<Item = Range<usize>>,
) -> Result<B::Tensor> {
    let (rank, group, filled) = (matrix.rank, inputs[0].tokens.ulysses, matrix.empty()?);
    for wave in waves.into_iter().filter(|wave| !wave.is_empty()) {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (index, input @ AttentionInput { tokens, .. }) in inputs.iter().enumerate() {
            for (to, packed) in pack(&rank.backend, input, wave.clone())? {
                sends.extend(tokens.packing.sequences().map(|rows| (to, packed.slice_rows(rows))));
            }
            for from in wave.clone().map(|steps| group.before(steps)) {
                let pieces = matrix.pieces(&filled, index, from, 0..tokens.packing_of(from).rows());
                receives.extend(pieces.into_iter().map(|piece| (from, piece)));
            }
        }
        rank.exchange(group, sends, receives)?;
    }
    inputs.iter().enumerate().try_for_each(|(index, input)| fill_own(matrix, &filled, index, input))?;
    rank.wait()?;
    Ok(filled)
}

/// Each member of a `wave` that has heads, with those heads of this rank's tokens.
fn pack<B: Backend>(
    backend: &B,
    AttentionInput { project, rotations, tokens, layout, .. }: &AttentionInput<'_, B::Tensor>,
    wave: Range<usize>,
) -> Result<Vec<(usize, B::Tensor)>> {
    let all = layout.heads.qkv_columns(wave.clone());
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let projected = project(all.clone())?;
    let members = wave.map(|steps| (tokens.ulysses.after(steps), layout.heads.qkv_columns(steps..steps + 1)));
    let for_member = |(to, own): (usize, Range<usize>)| {
        let packed = backend.empty(tokens.packing.rows(), own.len(), Precision::Model)?;
        let qkv = projected.slice_cols(own.start - all.start..own.end - all.start);
        Ok((to, backend.qk_norm_rope(Some(&packed), qkv, &layout.rope(to, rotations))?))
    };
    members.filter(|(_, own)| !own.is_empty()).map(for_member).collect()
}

/// Projects this rank's heads of its own tokens, of the input that has this `index`, into `filled`.
fn fill_own<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    index: usize,
    &AttentionInput { ref project, rotations, tokens, layout, .. }: &AttentionInput<'_, B::Tensor>,
) -> Result<()> {
    let (columns, rows) = (layout.heads.own_qkv_columns(), 0..tokens.packing.rows());
    if columns.is_empty() {
        return Ok(());
    }
    let (member, qkv) = (tokens.ulysses.me, project(columns)?);
    matrix.fill(filled, &Projected { input: index, member, rows, qkv, rotations, layout })
}
