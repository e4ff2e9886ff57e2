//! Attention on a rank of the adaptive layout while it draws an image by itself.
//!
//! Such a rank has every token, but its projection is still stacked for Ulysses: one block of queries, keys and values
//! for each member. Heads do not depend on each other, so it projects them all at once and attends block by block.

use omni_backend::{Backend, Packing, Precision, Result, Tensor, Unscaled};

use crate::head_matrix::HeadMatrix;
use crate::{AttentionInput, HeadLayout, Heads, Rank, Topology};

/// As [`attend`](crate::attend), for heads that are [spread](Heads::spread) and tokens that are not.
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
    let mut projected = inputs.iter().rev().map(|input| input.projected(backend)).collect::<Result<Vec<_>>>()?;
    projected.reverse();
    let room = |qkv: &Unscaled<B::Tensor>| backend.empty(qkv.raw().rows(), heads.features().len(), Precision::Model);
    let outputs = projected.iter().map(room).collect::<Result<Vec<_>>>()?;

    for ([queries, keys, _], columns) in blocks.into_iter().zip(columns.sequences()) {
        let own = Heads::whole(Topology::SINGLE, queries.len() / heads.size, keys.len() / heads.size, heads.size);
        let layouts = inputs.iter().map(|input| HeadLayout { heads: own.clone(), ..input.layout.clone() });
        let layouts: Vec<_> = layouts.collect();
        let block: Vec<_> = projected.iter().map(|qkv| qkv.slice_cols(columns.clone())).collect();
        let attended = attend_projected(rank, inputs, &layouts, &block, causal)?;
        let places = outputs.iter().map(|output| output.slice_cols(queries.clone()));
        backend.copy(&places.zip(attended).collect::<Vec<_>>())?;
    }
    Ok(outputs)
}

/// Attention with one block of heads. Each of `inputs` has its layout of that block, and its projection for it.
fn attend_projected<B: Backend>(
    rank: &Rank<B>,
    inputs: &[AttentionInput<'_, B::Tensor>],
    layouts: &[HeadLayout<B::Tensor>],
    projections: &[Unscaled<B::Tensor>],
    causal: bool,
) -> Result<Vec<B::Tensor>> {
    let (backend, rope) = (&rank.backend, |index: usize| layouts[index].rope(0, inputs[index].rotations));
    let matrix = HeadMatrix::new(rank, &layouts[0], inputs.iter().map(|input| input.tokens).collect());
    let filled = match projections {
        [only] if layouts[0].quantized => {
            let packing = &inputs[0].tokens.packing;
            return Ok(vec![backend.rope_quantized_attention(only.clone(), &rope(0), packing, 0..0)?.values]);
        }
        [only] => backend.qk_norm_rope(None, only.clone(), &rope(0))?,
        _ => {
            let (filled, mut jobs) = (matrix.empty()?, Vec::new());
            for (index, qkv) in projections.iter().enumerate() {
                let parts = matrix.parts(&filled, index, 0, 0..qkv.raw().rows(), [0, 0], &rope(index));
                jobs.extend(parts.iter().map(|part| part.rope_job(qkv)));
            }
            backend.qk_norm_ropes(&jobs).map(|()| filled)?
        }
    };
    matrix.attend(filled, causal, Precision::Model)?.into_iter().flatten().map(|output| output.wait(rank)).collect()
}
