//! Filling the [`HeadMatrix`] from tokens that travel in [chunks](crate::chunks), for slow links.
//!
//! The members of a Ulysses group send each other attention's input instead of its queries, keys and values, and each
//! projects its own heads of all the tokens. The arithmetic is the same, and there are two gains:
//!
//! - A chunk can leave as soon as the layers before have finished it, so it travels while they work on the next.
//! - Between two members, the traffic is two thirds of an all-to-all's. An input that is rounded to 8 bits for the
//!   projection travels in that form, which halves its traffic and loses nothing.

use std::iter;

use omni_backend::{Backend, Packing, Precision, Result, Tensor};

use crate::head_matrix::HeadMatrix;
use crate::qkv::{self, Source};
use crate::{Arriving, ExchangeId, HeadLayout, QkvLayer, Rank, Tokens};

/// One chunk of a matrix that has a row for each token, on its way between the members of a Ulysses group.
pub struct SharedChunk<T> {
    own: T,
    /// The other members' rows of the chunk, end to end.
    others: T,
    exchange: ExchangeId,
}

impl<T: Tensor> SharedChunk<T> {
    /// Starts to trade this rank's rows of a `chunk` of `tokens` for the other members'. All must have one precision.
    pub fn send(rank: &Rank<impl Backend<Tensor = T>>, tokens: &Tokens, chunk: usize, own: T) -> Result<Self> {
        let (group, places) = (tokens.ulysses, places_of_others(tokens, chunk));
        let others = rank.backend.empty(places.rows(), own.cols(), own.precision())?;
        let receives = group.others().zip(places.sequences()).map(|(from, rows)| (from, others.slice_rows(rows)));
        let exchange = rank.exchange(group, group.others().map(|to| (to, own.clone())), receives)?;
        Ok(Self { own, others, exchange })
    }
}

/// Where each other member's rows lie in [`SharedChunk::others`].
fn places_of_others(tokens: &Tokens, chunk: usize) -> Packing {
    Packing::new(tokens.ulysses.others().map(|member| tokens.chunk_of(member, chunk).len()))
}

/// The rotary table of each member of the Ulysses group, given this rank's `own`. The others arrive with the next exchange, and
/// so no later than the tokens that they are for.
pub fn gather_rotations<B: Backend>(rank: &Rank<B>, tokens: &Tokens, own: &B::Tensor) -> Result<Vec<B::Tensor>> {
    let group = tokens.ulysses;
    let table = |member| match member == group.me {
        true => Ok(own.clone()),
        false => rank.backend.empty(tokens.packing_of(member).rows(), own.cols(), own.precision()),
    };
    let tables = (0..group.size).map(table).collect::<Result<Vec<_>>>()?;
    let receives = group.others().map(|from| (from, tables[from].clone()));
    rank.enclose(group, group.others().map(|to| (to, own.clone())), receives);
    Ok(tables)
}

/// One stream of tokens entering attention in chunks. See [`AttentionInput`](crate::AttentionInput).
pub struct GatheredInput<'a, T> {
    /// What the projection reads, for each of the [chunks](Tokens::chunks).
    pub chunks: Vec<SharedChunk<T>>,
    /// The stream's projection.
    pub layer: Box<dyn QkvLayer<T> + 'a>,
    /// From [`gather_rotations`].
    pub rotations: &'a [T],
    /// Which rank holds which tokens.
    pub tokens: &'a Tokens,
    /// The stream's heads.
    pub layout: &'a HeadLayout<T>,
}

impl<T: Tensor> GatheredInput<'_, T> {
    /// Whether all the members' tokens go through one GEMM. That reads the weights once, which is most of the work for a
    /// stream that is too short for chunks. [`Backend::concat`] cannot join tokens in 8 bits.
    fn is_projected_whole(&self) -> bool {
        matches!(&self.chunks[..], [only] if only.own.precision() == Precision::Model)
    }
}

/// As [`attend`](crate::attend), with an output for each chunk of each input. The last input should have been sent first.
pub fn attend_gathered<B: Backend>(
    rank: &Rank<B>,
    inputs: Vec<GatheredInput<'_, B::Tensor>>,
) -> Result<Vec<Vec<Arriving<B::Tensor>>>> {
    let matrix = HeadMatrix::new(rank, inputs[0].layout, inputs.iter().map(|input| input.tokens).collect());
    let (group, qkv) = (inputs[0].tokens.ulysses, matrix.empty()?);
    let members: Vec<_> = iter::once(group.me).chain(group.others()).collect();
    // This rank's own tokens are here already, so projecting them hides the transfer of the last chunk.
    for (index, input) in inputs.iter().enumerate().rev().filter(|(_, input)| !input.is_projected_whole()) {
        for (chunk, SharedChunk { own, .. }) in input.chunks.iter().enumerate() {
            fill(&matrix, &qkv, (index, input), chunk, &members[..1], own)?;
        }
    }
    for (index, input) in inputs.iter().enumerate().rev() {
        for (chunk, SharedChunk { own, others, exchange }) in input.chunks.iter().enumerate() {
            rank.wait_for(*exchange)?;
            let (members, x) = match input.is_projected_whole() {
                true => (&members[..], rank.backend.concat(&[own.clone(), others.clone()], Precision::Model)?),
                false => (&members[1..], others.clone()),
            };
            fill(&matrix, &qkv, (index, input), chunk, members, &x)?;
        }
    }
    drop(inputs);
    matrix.attend(qkv, false, Precision::Model)
}

/// Projects this rank's heads of `x`, which is one `chunk` of the tokens of these `members`, into `filled`.
fn fill<B: Backend>(
    matrix: &HeadMatrix<'_, B>,
    filled: &B::Tensor,
    (index, input): (usize, &GatheredInput<'_, B::Tensor>),
    chunk: usize,
    members: &[usize],
    x: &B::Tensor,
) -> Result<()> {
    let &GatheredInput { ref layer, rotations, tokens, layout, .. } = input;
    if x.rows() == 0 {
        return Ok(());
    }
    let rows_of = |member: usize| tokens.chunk_of(member, chunk);
    let packings: Vec<_> = members.iter().map(|&own| tokens.packing_of(own).slice_rows(rows_of(own))).collect();
    let packing = Packing::new(packings.iter().flat_map(Packing::sequences).map(|rows| rows.len()));
    let places = Packing::new(packings.iter().map(Packing::rows));
    let parts = members.iter().zip(places.sequences()).flat_map(|(&member, place)| {
        let rope = layout.rope(tokens.ulysses.me, &rotations[member]);
        matrix.parts(filled, index, member, rows_of(member), [place.start, 0], &rope)
    });
    let source = Source { x, packing: Some(packing), parts: parts.collect() };
    qkv::project(&matrix.rank.backend, &**layer, layout.heads.own_qkv_columns(), vec![source])
}
