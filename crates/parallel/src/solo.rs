//! Attention on a rank of the adaptive layout while it draws an image by itself.
//!
//! Such a rank has every token, but its projection is still stacked for Ulysses: one block of queries, keys and values
//! for each member. Heads do not depend on each other, so it projects them all at once and attends block by block.

use omni_backend::{Backend, Packing, Precision, Result, Tensor, Unscaled};

use crate::{AttentionInput, HeadLayout, Heads, Rank, Topology, attend};

/// As [`attend`], for heads that are [spread](Heads::spread) and tokens that are not.
pub(crate) fn attend_by_block<B: Backend>(
    rank: &Rank<B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
    causal: bool,
) -> Result<Vec<B::Tensor>> {
    let (backend, heads) = (&rank.backend, &inputs[0].layout.heads);
    let blocks: Vec<_> = heads.weight_rows().filter(|[queries, ..]| !queries.is_empty()).collect();
    let columns = Packing::new(blocks.iter().map(|block| block.iter().map(|rows| rows.len()).sum()));
    // The text, which is the last input, comes first. A rank that shares an image has its weights streamed in that order, or
    // else together.
    let mut projected =
        inputs.iter().rev().map(|input| (input.project)(0..columns.rows())).collect::<Result<Vec<_>>>()?;
    projected.reverse();
    let room = |qkv: &Unscaled<B::Tensor>| backend.empty(qkv.raw().rows(), heads.features().len(), Precision::Model);
    let outputs = projected.iter().map(room).collect::<Result<Vec<_>>>()?;

    for ([queries, keys, _], columns) in blocks.into_iter().zip(columns.sequences()) {
        let own = Heads::whole(Topology::SINGLE, queries.len() / heads.size, keys.len() / heads.size, heads.size);
        let layouts = inputs.iter().map(|input| HeadLayout { heads: own.clone(), ..input.layout.clone() });
        let layouts: Vec<_> = layouts.collect();
        let block = inputs.iter().zip(&projected).zip(&layouts).map(|((input, qkv), layout)| AttentionInput {
            layout,
            ..input.projected(qkv.slice_cols(columns.clone()))
        });
        let attended = attend(rank, &block.collect::<Vec<_>>(), causal)?;
        let attended = attended.into_iter().map(|output| output.wait(rank)).collect::<Result<Vec<_>>>()?;
        let places = outputs.iter().map(|output| output.slice_cols(queries.clone()));
        backend.copy(&places.zip(attended).collect::<Vec<_>>())?;
    }
    Ok(outputs)
}
