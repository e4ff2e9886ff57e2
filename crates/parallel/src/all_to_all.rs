//! Filling the [`HeadMatrix`] by an all-to-all of queries, keys and values.
//!
//! A rank projects the other members' heads of its own tokens, and sends each its queries, keys and values in one message. While
//! those travel, it projects its own heads.
//!
//! That alone would leave the links idle during the first projection, and then too busy for the second to hide. So in a large
//! enough group, a [few members](crate::Tokens::gathered_members) are sent the tokens themselves beforehand, and project their own heads
//! of those. With four members, both projections then take about as long as the exchange beside them:
//!
//! ```text
//! GPU    | heads of members 1 and 2 | own heads, of own tokens and member 1's | attention
//! links  | tokens to member 3       | heads to members 1 and 2                |
//! ```

use std::ops::Range;

use omni_backend::{Backend, Error, Message, Overlap, Precision, Result, Tensor};

use crate::head_matrix::HeadMatrix;
use crate::qkv::{self, Part, Source};
use crate::{AttentionInput, ExchangeId};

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
        for steps in 1..=group.size {
            let shares: Vec<_> = inputs.iter().map(|input| (input, steps..steps + 1)).collect();
            send_wave(matrix, &filled, &shares)?;
        }
    } else {
        scatter(matrix, &filled, inputs, || Result::Ok(()), false)?;
    }
    rank.wait()?;
    Ok(filled)
}

/// Enqueues all the work and all the exchanges that fill the matrix. `inputs` are the image and any text that is not common.
/// `fill_text` fills in a common one. If both the text and the image may overlap, it is the minor work of a
/// [closed](Overlap::Closed) overlap.
pub(crate) fn scatter<B: Backend, E: From<Error>>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    inputs: &[AttentionInput<'_, B::Tensor>],
    fill_text: impl FnOnce() -> std::result::Result<(), E>,
    text_may_overlap: bool,
) -> std::result::Result<(), E> {
    let (rank, image) = (matrix.rank, &inputs[0]);
    let (backend, members) = (&rank.backend, image.tokens.ulysses.size);
    // The members that are sent their heads, by how many steps on they are. The rest are sent the tokens.
    let mut steps = 1..members - image.tokens.gathered_members;
    let (gathered, arrival) = send_tokens(matrix, image, steps.end..members)?;
    if steps.end == members && members > 2 {
        // No tokens travel, so half the heads leave first to keep the links busy.
        steps.start += members / 2;
        send_wave(matrix, filled, &[(image, 1..steps.start)])?;
    }
    let is_staggered = staggers(backend, image, steps.clone(), &gathered);

    // A text has so few rows that one GEMM for all the members, this one included, takes little longer than that for one.
    let shares: Vec<_> = inputs.iter().zip([steps, 1..members + 1]).collect();
    let send_heads = || send_wave(matrix, filled, &shares).map_err(E::from);
    let fill_image = || Ok(rank.wait_for(arrival).and_then(|()| fill_own(matrix, filled, 0, image, &gathered))?);
    if is_staggered && image.may_overlap {
        let both_projections = || backend.overlap(Overlap::Staggered, fill_image, send_heads);
        return backend.concurrently_if(text_may_overlap, fill_text, both_projections);
    }
    send_heads()?;
    if image.may_overlap && text_may_overlap {
        return backend.concurrently(fill_text, fill_image);
    }
    // The text waits for an exchange, which the image's projection hides.
    if is_staggered { backend.as_minor(fill_image) } else { fill_image() }?;
    backend.as_minor(fill_text)
}

/// Whether the backend [staggers](Backend::staggers_projections) the two projections of an `image`. The first is for the members
/// that are so many `steps` on, and the second is of this rank's tokens and the `gathered` ones.
fn staggers<B: Backend>(
    backend: &B,
    AttentionInput { x, layer, tokens, layout, .. }: &AttentionInput<'_, B::Tensor>,
    steps: Range<usize>,
    gathered: &[Message<B::Tensor>],
) -> bool {
    if gathered.is_empty() || x.precision() != Precision::Model || layer.is_adapted() {
        return false;
    }
    let (group, mut second) = (tokens.ulysses, Vec::new());
    let first: Vec<_> = steps.map(|steps| [x.rows(), layout.heads.qkv_width(group.after(steps))]).collect();
    for member in gathered.iter().map(|&(from, _)| from).chain([group.me]) {
        second.extend(tokens.packing_of(member).sequences().map(|rows| [rows.len(), layout.heads.qkv_width(group.me)]));
    }
    backend.staggers_projections([&first, &second])
}

/// Starts to send this rank's tokens to the members that are so many `steps` on. Returns the members that it gets tokens from,
/// each with the place of those, and the exchange.
fn send_tokens<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    &AttentionInput { x, tokens, layout, .. }: &AttentionInput<'_, B::Tensor>,
    steps: Range<usize>,
) -> Result<(Vec<Message<B::Tensor>>, ExchangeId)> {
    if steps.is_empty() {
        return Ok(Default::default());
    }
    let (rank, group) = (matrix.rank, tokens.ulysses);
    let room = |from| Ok((from, rank.backend.empty(tokens.packing_of(from).rows(), x.cols(), x.precision())?));
    let has_heads = |member: usize| layout.heads.qkv_width(member) > 0;
    let senders = steps.clone().map(|steps| group.before(steps)).filter(|_| has_heads(group.me));
    let gathered = senders.map(room).collect::<Result<Vec<_>>>()?;
    let sends = steps.map(|steps| group.after(steps)).filter(|&to| has_heads(to)).map(|to| (to, x.clone()));
    Ok((gathered.clone(), rank.exchange(group, sends, gathered)?))
}

/// For each of the matrix's first inputs, projects the heads of the members that are so many steps on. Then starts one exchange
/// of them all. What it receives goes to `filled`, as do this rank's own heads, which are a whole round of steps on.
fn send_wave<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    shares: &[(&AttentionInput<'_, B::Tensor>, Range<usize>)],
) -> Result<()> {
    let (rank, group) = (matrix.rank, shares[0].0.tokens.ulysses);
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for (index, (AttentionInput { x, layer, rotations, tokens, layout, .. }, all_steps)) in shares.iter().enumerate() {
        let (columns, mut parts) = (layout.heads.qkv_columns(all_steps.clone()), Vec::new());
        for steps in all_steps.clone() {
            let (to, from, own) = (group.after(steps), group.before(steps), layout.heads.qkv_columns(steps..steps + 1));
            let (corner, rope) = ([0, own.start - columns.start], layout.rope(to, rotations));
            if to == group.me {
                parts.extend(matrix.parts(filled, index, to, 0..x.rows(), corner, &rope));
                continue;
            }
            let out = rank.backend.empty(x.rows(), own.len(), Precision::Model)?;
            sends.extend(tokens.packing.sequences().map(|rows| (to, out.slice_rows(rows))));
            parts.extend((!own.is_empty()).then_some(Part { out, corner, first_rotation: 0, rope }));
            let pieces = matrix.pieces(filled, index, from, 0..tokens.packing_of(from).rows());
            receives.extend(pieces.into_iter().map(|piece| (from, piece)));
        }
        qkv::project(&rank.backend, &**layer, columns, vec![Source { x: *x, packing: None, parts }])?;
    }
    rank.exchange(group, sends, receives).map(drop)
}

/// The matrix of a rank that has no Ulysses group, and so nothing to exchange.
fn with_all_heads<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
) -> Result<B::Tensor> {
    let backend = &matrix.rank.backend;
    let [image, text] = inputs else { return inputs[0].rotated(backend) };
    let filled = matrix.empty()?;
    let fill = |index: usize| fill_own(matrix, &filled, index, &inputs[index], &[]);
    backend.concurrently_if(image.may_overlap && text.may_overlap, || fill(1), || fill(0))?;
    Ok(filled)
}

/// Projects this rank's heads of the input at `index` into `filled`: of its own tokens, and of those `gathered` from other members.
pub(crate) fn fill_own<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    index: usize,
    &AttentionInput { x, ref layer, rotations, group_rotations, tokens, layout, .. }: &AttentionInput<'_, B::Tensor>,
    gathered: &[Message<B::Tensor>],
) -> Result<()> {
    let me = tokens.ulysses.me;
    let others = gathered.iter().map(|&(from, ref x)| (from, x, Some(tokens.packing_of(from)), &group_rotations[from]));
    let sources = [(me, x, None, rotations)].into_iter().chain(others).map(|(member, x, packing, rotations)| Source {
        x,
        packing,
        parts: matrix.parts(filled, index, member, 0..x.rows(), [0, 0], &layout.rope(me, rotations)),
    });
    qkv::project(&matrix.rank.backend, &**layer, layout.heads.own_qkv_columns(), sources.collect())
}
