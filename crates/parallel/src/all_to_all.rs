//! Filling the [`HeadMatrix`] by an all-to-all of queries, keys and values.
//!
//! A rank projects the other members' heads of its own tokens first. The kernel that normalises and rotates them also packs
//! them, so queries, keys and values leave in one message. While those travel, it projects its own heads. The result of a GEMM
//! for one member needs no packing, so that GEMM may rotate the heads itself.

use std::ops::Range;

use omni_backend::{Backend, Precision, Result, RopeJob, Tensor};

use crate::AttentionInput;
use crate::head_matrix::{HeadMatrix, Projected};

/// This rank's heads of every member's tokens, normalised and rotated.
pub(crate) fn scatter_heads<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<B::Tensor> {
    let (rank, group) = (matrix.rank, inputs[0].tokens.ulysses);
    assert!(inputs.len() <= 2, "attention has one stream or two");
    if group.size == 1 {
        return with_all_heads(matrix, inputs);
    }
    let filled = matrix.empty()?;
    // With batch invariance, every projection is as wide as in a larger pass, which would be gathered and would project one
    // member's heads at a time. An adapter's route depends on that width.
    if rank.backend.is_batch_invariant() && rank.topology.config.gathers_chunks() {
        member_by_member(matrix, &filled, inputs)?;
    } else {
        match send_halves(matrix, &filled, inputs)? {
            Some(text) => fill_own(matrix, &filled, [(0, &inputs[0]), (1, &text)]),
            None => fill_one(matrix, &filled, 0, &inputs[0]),
        }?;
    }
    rank.wait()?;
    Ok(filled)
}

/// Sends a wave for each other member, and then projects this rank's own heads.
fn member_by_member<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<()> {
    for steps in 1..inputs[0].tokens.ulysses.size {
        let parts = inputs.iter().enumerate().map(|(index, input)| Part { index, input, steps: steps..steps + 1 });
        send_wave(matrix, filled, &parts.collect::<Vec<_>>())?;
    }
    fill_own(matrix, filled, inputs.iter().enumerate())
}

/// Sends a wave for each half of the other members. One wave would leave the links idle for long, and more would have GEMMs
/// that are too small. Returns the text, if there is one, with all its heads projected.
pub(crate) fn send_halves<'a, B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    inputs: &[AttentionInput<'a, B::Tensor>],
) -> Result<Option<AttentionInput<'a, B::Tensor>>> {
    let (image, members) = (&inputs[0], inputs[0].tokens.ulysses.size);
    let mut waves = [1..1 + members / 2, 1 + members / 2..members].into_iter().filter(|steps| !steps.is_empty());
    let last = waves.next_back().expect("there is another member");
    for steps in waves {
        send_wave(matrix, filled, &[Part { index: 0, input: image, steps }])?;
    }
    // The text has so few rows that one GEMM for all the members takes little longer than that for one. It joins the last
    // wave, so it is projected while any earlier one travels.
    let text = match inputs.get(1) {
        Some(text) => Some(text.projected((text.project)(text.layout.heads.qkv_columns(1..members + 1))?)),
        None => None,
    };
    let mut parts = vec![Part { index: 0, input: image, steps: last }];
    parts.extend(text.iter().map(|input| Part { index: 1, input, steps: 1..members }));
    send_wave(matrix, filled, &parts)?;
    Ok(text)
}

/// The matrix of a rank that has no Ulysses group, and so nothing to exchange.
fn with_all_heads<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<B::Tensor> {
    let backend = &matrix.rank.backend;
    let [image, text] = inputs else { return inputs[0].own_rotated(backend, None) };
    let filled = matrix.empty()?;
    let fill = |index: usize| fill_one(matrix, &filled, index, &inputs[index]);
    backend.concurrently_if(image.may_overlap && text.may_overlap, || fill(1), || fill(0))?;
    Ok(filled)
}

/// What a wave sends of one input: the heads of the members that are so many `steps` on from this one.
struct Part<'i, 'a, T> {
    index: usize,
    input: &'i AttentionInput<'a, T>,
    steps: Range<usize>,
}

/// Projects each of `parts` with one GEMM, and starts one exchange of them all. What it receives goes to `filled`.
fn send_wave<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    parts: &[Part<'_, '_, B::Tensor>],
) -> Result<()> {
    let (rank, group) = (matrix.rank, parts[0].input.tokens.ulysses);
    let (mut jobs, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new());
    for Part { index, input, steps } in parts {
        let mut send = |to, heads: &B::Tensor| {
            sends.extend(input.tokens.packing.sequences().map(|rows| (to, heads.slice_rows(rows))));
        };
        // Where there is a text too, one launch rotates the heads of both.
        let is_one_product = parts.len() == 1 && steps.len() == 1;
        if is_one_product && !input.layout.heads.qkv_columns(steps.clone()).is_empty() {
            send(group.after(steps.start), &input.rotated(&rank.backend, None, steps.start)?);
        } else {
            for (to, job) in packing_jobs(&rank.backend, input, steps.clone())? {
                send(to, &job.out);
                jobs.push(job);
            }
        }
        for from in steps.clone().map(|steps| group.before(steps)) {
            let pieces = matrix.pieces(filled, *index, from, 0..input.tokens.packing_of(from).rows());
            receives.extend(pieces.into_iter().map(|piece| (from, piece)));
        }
    }
    rank.backend.qk_norm_ropes(&jobs)?;
    rank.exchange(group, sends, receives).map(drop)
}

/// Projects the heads of the members that are so many `steps` on. Returns each member that has any, with the job that
/// turns them into its message.
fn packing_jobs<'a, B: Backend>(
    backend: &B,
    &AttentionInput { ref project, rotations, tokens, layout, .. }: &AttentionInput<'a, B::Tensor>,
    steps: Range<usize>,
) -> Result<Vec<(usize, RopeJob<'a, B::Tensor>)>> {
    let (all, rows) = (layout.heads.qkv_columns(steps.clone()), tokens.packing.rows());
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let projected = project(all.clone())?;
    let members = steps.map(|steps| (tokens.ulysses.after(steps), layout.heads.qkv_columns(steps..steps + 1)));
    let for_member = |(to, own): (usize, Range<usize>)| {
        let out = backend.empty(rows, own.len(), Precision::Model)?;
        let qkv = projected.slice_cols(own.start - all.start..own.end - all.start);
        Ok((to, RopeJob { out, qkv, rows: 0..rows, op: layout.rope(to, rotations) }))
    };
    members.filter(|(_, own)| !own.is_empty()).map(for_member).collect()
}

/// Projects this rank's heads of its own tokens into `filled`, for each of `inputs`, which come with their indices.
fn fill_own<'i, 'a: 'i, B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    inputs: impl IntoIterator<Item = (usize, &'i AttentionInput<'a, B::Tensor>)>,
) -> Result<()> {
    let mut projections = Vec::new();
    for (input, &AttentionInput { ref project, rotations, tokens, layout, .. }) in inputs {
        let (columns, member, rows) = (layout.heads.own_qkv_columns(), tokens.ulysses.me, 0..tokens.packing.rows());
        if !columns.is_empty() {
            projections.push(Projected { input, member, rows, qkv: project(columns)?, rotations, layout });
        }
    }
    matrix.fill(filled, &projections)
}

/// [`fill_own`] for one input. If its rows lie together, its GEMM may rotate them into their place.
pub(crate) fn fill_one<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    index: usize,
    input: &AttentionInput<'_, B::Tensor>,
) -> Result<()> {
    match &matrix.runs(index)[..] {
        [rows] if filled.cols() > 0 => {
            input.own_rotated(&matrix.rank.backend, Some(&filled.slice_rows(rows.clone()))).map(drop)
        }
        _ => fill_own(matrix, filled, [(index, input)]),
    }
}
