//! From residual streams to attention's heads, in the form that the streams' tokens call for: whole, in chunks, or with
//! a common text.

use std::ops::Range;

use omni_backend::{Backend, Linear, Overlap, Packing, Precision, Update};
use omni_parallel::{
    Arriving, AttentionInput, CommonText, FillText, GatheredInput, QkvLayer, SharedChunk, Topology, attend_gathered,
    attend_with_common_text,
};

use super::attention::Share;
use super::{Normed, Projection, ResidualStream};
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
    const { assert!(N <= 2, "attention has one stream or two") };
    let shares: Option<Vec<_>> = streams.iter().map(|stream| stream.share).collect();
    let gathers = shares.is_some() && streams.iter().any(|stream| stream.input.stream().tokens.are_chunked());
    let mut streams = streams.into_iter();
    let (image, mut text) = (streams.next().expect("attention has a stream"), streams.next());
    if let Some(shares) = &shares
        && let Some(text) = text.take_if(|text| text.input.stream().is_common())
    {
        return with_common_text(shares, image, text);
    }

    let mut read = read_all(image, text, gathers)?;
    let heads = match shares {
        None => Vec::new(),
        Some(shares) if gathers => in_chunks(&shares, &mut read)?.into_iter().flatten().collect(),
        Some(shares) => whole(&shares, &read)?,
    };
    Ok(paired(read, heads))
}

/// Pairs each chunk of each stream with the next of `heads`, of which a rank without heads has none.
fn paired<B: Backend>(read: Vec<Read<'_, '_, B>>, heads: Vec<Arriving<B::Tensor>>) -> Vec<Vec<Attended<B::Tensor>>> {
    let mut heads = heads.into_iter();
    let chunks =
        |read: Read<'_, '_, B>| read.inputs.into_iter().map(|input| Attended { input, heads: heads.next() }).collect();
    read.into_iter().map(chunks).collect()
}

/// Reads one stream, or an image's and a text's. The text is short, so it goes first and is not held up by the image.
fn read_all<'s, 'a, B: Backend>(
    image: Attending<'s, 'a, B>,
    text: Option<Attending<'s, 'a, B>>,
    gathers: bool,
) -> Result<Vec<Read<'s, 'a, B>>> {
    let backend = image.input.stream().context().backend();
    let may_overlap = text.as_ref().is_some_and(|text| text.input.stream().may_overlap);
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
            // The tables travel with the stream's first chunk.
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

    /// The stream as it enters attention in one chunk, with this rank's `share` of its layers.
    fn entering<'i>(&'i self, Share { qkv, layout, out }: &'i Share<B>) -> AttentionInput<'i, B::Tensor> {
        let stream = self.stream;
        AttentionInput {
            x: &self.inputs[0],
            layer: Box::new(Qkv { projection: qkv, stream }),
            may_overlap: qkv.is_resident(),
            wanted: out.as_ref().map_or(Precision::Model, |out| out.input_precision(stream.context())),
            rotations: &stream.rotations,
            group_rotations: &[],
            tokens: &stream.tokens,
            layout,
        }
    }

    /// The same for attention's first stream, whose tokens other members may gather.
    fn entering_first<'i>(&'i self, share: &'i Share<B>) -> Result<AttentionInput<'i, B::Tensor>> {
        let group_rotations =
            if self.stream.tokens.gathered_members > 0 { self.stream.group_rotations()? } else { &[] };
        Ok(AttentionInput { group_rotations, ..self.entering(share) })
    }
}

/// A stream's QKV projection.
struct Qkv<'s, 'a, B: Backend> {
    projection: &'s Projection<B>,
    stream: &'s ResidualStream<'a, B>,
}

impl<B: Backend> QkvLayer<B::Tensor> for Qkv<'_, '_, B> {
    fn columns(&self, columns: Range<usize>) -> omni_backend::Result<Linear<B::Tensor>> {
        self.projection.linear_for(self.stream.context().backend(), columns)
    }

    fn is_adapted(&self) -> bool {
        self.projection.is_adapted(self.stream.context())
    }

    fn updates(
        &self,
        x: &B::Tensor,
        packing: Option<Packing>,
        columns: &Range<usize>,
    ) -> omni_backend::Result<Vec<Update<B::Tensor>>> {
        let others = packing.map(|packing| self.stream.context_of(packing));
        self.projection.updates(others.as_ref().unwrap_or(self.stream.context()), x, columns)
    }
}

fn whole<B: Backend>(shares: &[&Share<B>], read: &[Read<'_, '_, B>]) -> Result<Vec<Arriving<B::Tensor>>> {
    let mut inputs = vec![read[0].entering_first(shares[0])?];
    inputs.extend(read.get(1).map(|text| text.entering(shares[1])));
    let (rank, causal) = (read[0].stream.context().rank, read[0].stream.causal);
    group_qkv_weights(shares, rank.topology);
    Ok(omni_parallel::attend(rank, &inputs, causal)?)
}

/// With Ulysses, the length of the text decides whether it is projected before the image or after. So if their weights are
/// streamed, both must be on the device at once. Weights whose uses interleave are, so this notes the image's on both sides of the
/// text's.
fn group_qkv_weights<B: Backend>(shares: &[&Share<B>], topology: Topology) {
    if let ([image, text], 2..) = (shares, topology.ulysses().size) {
        [image, text, image].iter().for_each(|share| share.qkv.note_use());
    }
}

/// [`attend`] with a [common](omni_parallel::Tokens::common) text. The terms of its last sum travel with the image's first
/// exchange, so it is read only once that has started.
fn with_common_text<'s, 'a, B: Backend>(
    shares: &[&Share<B>],
    image: Attending<'s, 'a, B>,
    mut text: Attending<'s, 'a, B>,
) -> Result<Vec<Vec<Attended<B::Tensor>>>> {
    let stream = text.input.stream();
    let (rank, tokens, may_overlap) = (stream.context().rank, stream.tokens.clone(), stream.may_overlap);
    let (mut read, mut read_text) = (Vec::new(), None);
    let read_image = || Read::new(image, false).map(|image| read.push(image));
    if may_overlap && shares.iter().all(|share| share.qkv.is_resident()) {
        // The text's projection is minor work too, and closes this overlap.
        rank.backend.overlap(Overlap::Open, || text.input.catch_up(), read_image)?;
    } else {
        rank.backend.concurrently_if(may_overlap, || text.input.catch_up(), read_image)?;
    }
    group_qkv_weights(shares, rank.topology);

    let enter = |fill: FillText<'_, B::Tensor>| {
        Result::Ok(fill(&read_text.insert(Read::new(text, false)?).entering(shares[1]))?)
    };
    let text = CommonText { tokens: &tokens, may_overlap: shares[1].qkv.is_resident(), enter };
    let heads = attend_with_common_text(rank, &read[0].entering_first(shares[0])?, text)?;
    read.extend(read_text);
    Ok(paired(read, heads))
}

fn in_chunks<B: Backend>(shares: &[&Share<B>], read: &mut [Read<'_, '_, B>]) -> Result<Vec<Vec<Arriving<B::Tensor>>>> {
    let rank = read[0].stream.context().rank;
    let inputs = shares.iter().zip(read).map(|(Share { qkv, layout, .. }, Read { stream, sent, .. })| {
        let (stream, chunks) = (*stream, std::mem::take(sent));
        let layer = Box::new(Qkv { projection: qkv, stream });
        Ok(GatheredInput { chunks, layer, rotations: stream.group_rotations()?, tokens: &stream.tokens, layout })
    });
    Ok(attend_gathered(rank, inputs.collect::<Result<_>>()?)?)
}
