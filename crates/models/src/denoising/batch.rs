//! The sequences of one pass, packed into the residual streams that blocks work on.

use std::ops::Range;

use omni_backend::{Backend, Packing, Precision, Tensor};
use omni_parallel::{Rank, Share, Tokens};

use super::Sequence;
use super::step_cache::Segments;
use crate::Result;
use crate::layers::{Context, ResidualStream};

/// Image and text tokens start in streams of their own. A block asks for the form that it works on, and the first
/// single-stream block joins the two for good. While the text is apart, its stream may be [common](Tokens::common) to the ranks.
/// Outside that stream, a rank has only its share.
pub(crate) struct Batch<'a, B: Backend> {
    packer: Packer<'a, B>,
    /// After the join it has the text too.
    image: ResidualStream<'a, B>,
    text: Text<'a, B>,
}

enum Text<'a, B: Backend> {
    /// No block has read the text yet, so it has not been packed. These are the tokens of each sequence,
    /// unless they are still [as they enter the first block](Sequence::text).
    Untouched(Option<Vec<B::Tensor>>),
    Apart(Box<ResidualStream<'a, B>>),
    Joined,
}

impl<'a, B: Backend> Batch<'a, B> {
    /// `image` has this rank's image tokens of all `sequences`, and `modulation` a row for each. If references have a timestep of
    /// their own, it has two rows for each: that of the references, and that of the other tokens.
    pub(super) fn new(
        rank: &'a Rank<B>,
        sequences: Vec<&'a Sequence<B::Tensor>>,
        image: B::Tensor,
        modulation: B::Tensor,
    ) -> Result<Self> {
        Packer { rank, sequences, modulation }.pack(&[image], None)
    }

    pub(super) fn packer(&self) -> &Packer<'a, B> {
        &self.packer
    }

    /// Cuts `values`, which have the rows of the [image's stream](Self::image), into each sequence's segments.
    pub(super) fn segments(&self, values: &B::Tensor) -> Vec<Segments<B::Tensor>> {
        let cut = |(own, rows): (&&Sequence<B::Tensor>, Range<usize>)| {
            let middle = rows.start + own.image.own.len();
            let text = matches!(self.text, Text::Joined).then(|| values.slice_rows(middle..rows.end));
            [values.slice_rows(rows.start..middle)].into_iter().chain(text).collect()
        };
        self.packer.sequences.iter().zip(self.image.sequences()).map(cut).collect()
    }

    /// Views of each sequence's image tokens and text tokens, as they stand.
    pub(super) fn tokens(&mut self) -> Result<Vec<Segments<B::Tensor>>> {
        self.catch_up()?;
        let values = self.image.values()?;
        let mut tokens = self.segments(&values);
        let texts = match &mut self.text {
            Text::Untouched(texts) => self.packer.shares(texts),
            Text::Apart(text) => self.packer.own_texts(text)?,
            Text::Joined => Vec::new(),
        };
        tokens.iter_mut().zip(texts).for_each(|(own, text)| own.push(text));
        Ok(tokens)
    }

    fn catch_up(&mut self) -> Result<()> {
        if let Text::Apart(text) = &mut self.text { self.image.catch_up_with(text) } else { Ok(()) }
    }

    /// The stream that has the image's tokens.
    pub fn image(&mut self) -> &mut ResidualStream<'a, B> {
        &mut self.image
    }

    /// The image's stream and the text's, for a dual-stream block.
    pub fn image_and_text(&mut self) -> Result<[&mut ResidualStream<'a, B>; 2]> {
        if let Text::Untouched(texts) = &self.text {
            self.text = Text::Apart(Box::new(self.packer.text_stream(texts)?));
        }
        let Text::Apart(text) = &mut self.text else { panic!("a dual-stream block follows a single-stream one") };
        Ok([&mut self.image, text])
    }

    /// One stream in which each sequence's text follows its image, for a single-stream block.
    pub fn joined(&mut self) -> Result<&mut ResidualStream<'a, B>> {
        self.catch_up()?;
        let texts = match std::mem::replace(&mut self.text, Text::Joined) {
            Text::Joined => return Ok(&mut self.image),
            Text::Untouched(texts) => self.packer.shares(&texts),
            Text::Apart(mut text) => self.packer.own_texts(&mut text)?,
        };
        let parts: Vec<_> = by_sequence(&mut self.image)?.into_iter().zip(texts).flat_map(<[_; 2]>::from).collect();
        self.image = self.packer.stream(
            &parts,
            |own| [own.image.length, own.text.length],
            |own| own.rotations.clone(),
            Sequence::own_reference_tokens,
        )?;
        Ok(&mut self.image)
    }
}

fn by_sequence<B: Backend>(stream: &mut ResidualStream<'_, B>) -> Result<Vec<B::Tensor>> {
    let values = stream.values()?;
    Ok(stream.sequences().map(|rows| values.slice_rows(rows)).collect())
}

/// What all streams of a pass are made from.
pub(super) struct Packer<'a, B: Backend> {
    pub rank: &'a Rank<B>,
    pub sequences: Vec<&'a Sequence<B::Tensor>>,
    modulation: B::Tensor,
}

impl<B: Backend> Clone for Packer<'_, B> {
    fn clone(&self) -> Self {
        Self { rank: self.rank, sequences: self.sequences.clone(), modulation: self.modulation.clone() }
    }
}

impl<'a, B: Backend> Packer<'a, B> {
    /// A batch of only the sequences at `places`, which have these [`tokens`](Batch::tokens).
    pub fn repack(&self, places: &[usize], tokens: impl Iterator<Item = Segments<B::Tensor>>) -> Result<Batch<'a, B>> {
        let each = self.modulation.rows() / self.sequences.len();
        let rows: Vec<_> =
            places.iter().map(|place| self.modulation.slice_rows(place * each..(place + 1) * each)).collect();
        let modulation = self.rank.backend.concat(&rows, Precision::Model)?;
        let sequences = places.iter().map(|&place| self.sequences[place]).collect();
        let (images, texts): (Vec<_>, _) = tokens.map(|own| (own[0].clone(), own[1].clone())).unzip();
        Self { rank: self.rank, sequences, modulation }.pack(&images, Some(texts))
    }

    fn pack(self, images: &[B::Tensor], texts: Option<Vec<B::Tensor>>) -> Result<Batch<'a, B>> {
        let image =
            self.stream(images, |own| [own.image.length], Sequence::image_rotations, Sequence::own_reference_tokens)?;
        Ok(Batch { packer: self, image, text: Text::Untouched(texts) })
    }

    /// This rank's share of each of the [untouched](Text::Untouched) `texts`.
    fn shares(&self, texts: &Option<Vec<B::Tensor>>) -> Vec<B::Tensor> {
        texts.clone().unwrap_or_else(|| self.sequences.iter().map(|own| own.text()).collect())
    }

    /// The stream of the [untouched](Text::Untouched) `texts`. Whether it is common depends on the whole pass, so with batch
    /// invariance it never is.
    fn text_stream(&self, texts: &Option<Vec<B::Tensor>>) -> Result<ResidualStream<'a, B>> {
        let (rank, lengths) = (self.rank, || self.sequences.iter().map(|own| own.text.length));
        let Some(tokens) = Tokens::common(rank.topology, lengths()).filter(|_| !rank.backend.is_batch_invariant())
        else {
            return self.stream(&self.shares(texts), |own| [own.text.length], Sequence::text_rotations, |_| 0);
        };
        let wholes = match texts {
            None => self.sequences.iter().map(|own| own.whole_text.clone()).collect(),
            Some(texts) => {
                let shares =
                    texts.iter().cloned().zip(lengths()).map(|(own, total)| Share { own, total, rows_each: 1 });
                rank.all_gather(rank.topology.ulysses(), &shares.collect::<Vec<_>>())?
            }
        };
        let rotations: Vec<_> = self.sequences.iter().map(|own| own.whole_text_rotations.clone()).collect();
        self.stream_of(tokens, &wholes, &rotations, |_| 0)
    }

    /// This rank's share of each sequence in the text's `stream`.
    fn own_texts(&self, stream: &mut ResidualStream<'_, B>) -> Result<Vec<B::Tensor>> {
        let texts = by_sequence(stream)?;
        if !stream.is_common() {
            return Ok(texts);
        }
        Ok(texts
            .iter()
            .zip(&self.sequences)
            .map(|(text, sequence)| text.slice_rows(sequence.text.own.clone()))
            .collect())
    }

    /// A stream of `parts`, end to end. The functions give each sequence's segments in it, their rotary table, and how
    /// many of its rows are references'.
    fn stream<const SEGMENTS: usize>(
        &self,
        parts: &[B::Tensor],
        lengths: fn(&Sequence<B::Tensor>) -> [usize; SEGMENTS],
        rotations: fn(&Sequence<B::Tensor>) -> B::Tensor,
        reference_rows: fn(&Sequence<B::Tensor>) -> usize,
    ) -> Result<ResidualStream<'a, B>> {
        let tokens = Tokens::spread(self.rank.topology, self.sequences.iter().copied().map(lengths));
        let rotations: Vec<_> = self.sequences.iter().copied().map(rotations).collect();
        self.stream_of(tokens, parts, &rotations, reference_rows)
    }

    /// [`stream`](Self::stream), given its `tokens` and each sequence's rotary table.
    fn stream_of(
        &self,
        tokens: Tokens,
        parts: &[B::Tensor],
        rotations: &[B::Tensor],
        reference_rows: fn(&Sequence<B::Tensor>) -> usize,
    ) -> Result<ResidualStream<'a, B>> {
        let (backend, sequences) = (&self.rank.backend, || self.sequences.iter().copied());
        let rotations = backend.concat(rotations, Precision::Full)?;
        let x = backend.concat(parts, Precision::Model)?;
        let cx = if self.modulation.rows() == self.sequences.len() {
            Context::new(self.rank, tokens.packing.clone(), sequences().map(|own| &own.adapters))
        } else {
            // Everything but attention takes the references for a sequence of their own, and so gives them their own row.
            let split = sequences().map(reference_rows).zip(tokens.packing.sequences());
            let packing = Packing::new(split.flat_map(|(references, rows)| [references, rows.len() - references]));
            Context::new(self.rank, packing, sequences().flat_map(|own| [&own.adapters; 2]))
        };
        Ok(ResidualStream::packed(cx, x, tokens, rotations, self.modulation.clone()))
    }
}
