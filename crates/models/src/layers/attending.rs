//! From residual streams to attention's heads, in the form that the streams' tokens call for: whole or in chunks.

use omni_backend::{Backend, Precision};
use omni_parallel::{Arriving, AttentionInput, GatheredInput, ProjectRotated, SharedChunk, attend_gathered};

use super::attention::Share;
use super::{Normed, ResidualStream};
use crate::Result;

/// One stream that enters attention.
pub(super) struct Attending<'s, 'a, B: Backend> {
    /// `None` on a tensor-parallel rank that has no heads.
    pub share: Option<&'s Share<B>>,
    pub input: Normed<'s, 'a, B>,
    pub precision: Precision,
}

/// One chunk of a stream, after attention.
pub(super) struct Attended<T> {
    /// What the projection read.
    pub input: T,
    /// What this rank's share of the output layer reads, if it has heads.
    pub heads: Option<Arriving<T>>,
}

/// Attention over `streams` as one sequence. Returns each chunk of each stream.
pub(super) fn attend<B: Backend, const N: usize>(
    streams: [Attending<'_, '_, B>; N],
) -> Result<Vec<Vec<Attended<B::Tensor>>>> {
    let shares: Option<Vec<_>> = streams.iter().map(|stream| stream.share).collect();
    let gathers = shares.is_some() && streams.iter().any(|stream| stream.input.stream().tokens.are_chunked());
    let mut read = read_all(streams, gathers)?;

    let heads = match shares {
        None => Vec::new(),
        Some(shares) if gathers => in_chunks(&shares, &mut read)?,
        Some(shares) => whole(&shares, &read)?.into_iter().map(|only| vec![only]).collect(),
    };
    let mut heads = heads.into_iter().flatten();
    let chunks =
        |read: Read<'_, '_, B>| read.inputs.into_iter().map(|input| Attended { input, heads: heads.next() }).collect();
    Ok(read.into_iter().map(chunks).collect())
}

/// Reads one stream, or an image's and a text's. The text is short, so it goes first and is not held up by the image.
fn read_all<'s, 'a, B: Backend, const N: usize>(
    streams: [Attending<'s, 'a, B>; N],
    gathers: bool,
) -> Result<Vec<Read<'s, 'a, B>>> {
    const { assert!(N <= 2, "attention has one stream or two") };
    let mut streams = streams.into_iter();
    let (image, text) = (streams.next().expect("attention has a stream"), streams.next());
    let backend = image.input.stream().context().backend();
    let may_overlap = text.as_ref().is_some_and(|text| text.input.stream().postpones);
    assert!(!(may_overlap && gathers), "concurrent work must not send chunks");
    let (mut read_image, mut read_text) = (None, None);
    let minor = || text.map(|text| Read::new(text, gathers)).transpose().map(|read| read_text = read);
    let major = || Read::new(image, gathers).map(|read| read_image = Some(read));
    // Text in chunks does its layers here and needs the whole GPU, but `concurrently_if` would count it as minor work.
    if may_overlap { backend.concurrently(minor, major) } else { minor().and_then(|()| major()) }?;
    Ok(read_image.into_iter().chain(read_text).collect())
}

/// A stream that has been read.
struct Read<'s, 'a, B: Backend> {
    stream: &'s ResidualStream<'a, B>,
    /// This rank's rows of each chunk.
    inputs: Vec<B::Tensor>,
    /// The same on their way to the other ranks, if they are gathered.
    sent: Vec<SharedChunk<B::Tensor>>,
}

impl<'s, 'a, B: Backend> Read<'s, 'a, B> {
    fn new(Attending { input, precision, .. }: Attending<'s, 'a, B>, gathers: bool) -> Result<Self> {
        if gathers {
            // The first call waits for all earlier exchanges, so it comes before this stream's chunks are sent.
            input.stream().group_rotations()?;
        }
        let tokens = gathers.then(|| input.stream().tokens.clone());
        let (chunks, stream) = input.read(precision, |chunk, cx, x| {
            let sent = tokens.as_ref().map(|tokens| SharedChunk::send(cx.rank, tokens, chunk, x.clone()));
            Ok((x, sent.transpose()?))
        })?;
        let (inputs, sent): (_, Vec<_>) = chunks.into_iter().unzip();
        Ok(Self { stream, inputs, sent: sent.into_iter().flatten().collect() })
    }
}

fn whole<B: Backend>(shares: &[&Share<B>], read: &[Read<'_, '_, B>]) -> Result<Vec<Arriving<B::Tensor>>> {
    let inputs = shares.iter().zip(read).map(|(Share { qkv, layout, out }, Read { stream, inputs, .. })| {
        let project = Box::new(move |outputs| qkv.unscaled(stream.context(), &inputs[0], outputs));
        let rotated: ProjectRotated<'_, _> =
            Box::new(move |out, rope| qkv.rotated(stream.context(), out, &inputs[0], rope));
        AttentionInput {
            project,
            project_rotated: Some(rotated),
            may_overlap: qkv.is_resident(),
            wanted: out.as_ref().map_or(Precision::Model, |out| out.input_precision(stream.context())),
            rotations: &stream.rotations,
            tokens: &stream.tokens,
            layout,
        }
    });
    let first = read[0].stream;
    Ok(omni_parallel::attend(first.context().rank, &inputs.collect::<Vec<_>>(), first.causal)?)
}

fn in_chunks<B: Backend>(shares: &[&Share<B>], read: &mut [Read<'_, '_, B>]) -> Result<Vec<Vec<Arriving<B::Tensor>>>> {
    let rank = read[0].stream.context().rank;
    let inputs = shares.iter().zip(read).map(|(Share { qkv, layout, .. }, Read { stream, sent, .. })| {
        let (stream, chunks) = (*stream, std::mem::take(sent));
        let project =
            Box::new(move |x: &B::Tensor, packing, outputs| qkv.unscaled(&stream.context_of(packing), x, outputs));
        Ok(GatheredInput { chunks, project, rotations: stream.group_rotations()?, tokens: &stream.tokens, layout })
    });
    Ok(attend_gathered(rank, inputs.collect::<Result<_>>()?)?)
}
