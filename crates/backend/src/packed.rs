//! A quantised weight that stays as its file stores it, and is [unpacked](crate::Backend::unpack) for each use.
//!
//! The device holds the blocks of each row that the rank needs, copied bit for bit. They travel as *words*: a matrix in
//! [`Precision::Full`] whose values mean nothing, so that loading and streaming treat it as any other weight.

use std::ops::Range;

use crate::{Dtype, Precision};

/// What the words of a packed weight stand for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packed {
    /// The weight's columns.
    pub cols: usize,
    /// The precision that it is unpacked to.
    pub precision: Precision,
    /// Its rows, in order. There are several runs where layers of different types are stacked.
    pub runs: Vec<PackedRun>,
}

/// Consecutive rows of a packed weight that are stored alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackedRun {
    /// Which of the weight's rows they are.
    pub rows: Range<usize>,
    /// The bytes before the first of them.
    pub start: usize,
    /// How each is stored.
    pub format: RowFormat,
}

/// A packed row: its blocks, then padding, and in its last four bytes perhaps an f32 that multiplies its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowFormat {
    /// The type of its blocks.
    pub dtype: Dtype,
    /// The values in its first block that come before its first column. A rank's share may start within a block.
    pub skipped: usize,
    /// Whether it ends in a scale.
    pub scaled: bool,
    /// Its length, a multiple of [`Packed::ALIGNMENT`].
    pub bytes: usize,
}

impl Packed {
    /// Every row starts at a multiple of this many bytes. That is also the width of the matrix of words.
    pub const ALIGNMENT: usize = 16;
    /// Rows are unpacked this many values at a time, so their width and what they skip are multiples of it.
    pub const VECTOR: usize = 8;
    /// The most values in a row, counting the whole of its first and last block. One block of GPU threads holds them.
    pub const WIDEST: usize = 32_768;

    /// The weight's rows.
    pub fn rows(&self) -> usize {
        self.runs.last().map_or(0, |run| run.rows.end)
    }

    /// The size of its words.
    pub fn bytes(&self) -> usize {
        self.runs.last().map_or(0, |run| run.start + run.rows.len() * run.format.bytes)
    }

    /// Adds `count` rows at the end.
    pub(crate) fn push(&mut self, count: usize, format: RowFormat) {
        let (first, start) = (self.rows(), self.bytes());
        match self.runs.last_mut() {
            Some(last) if last.format == format => last.rows.end += count,
            _ => self.runs.push(PackedRun { rows: first..first + count, start, format }),
        }
    }

    /// The weight that some `rows` of this one make, within the same words.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows(), "rows out of range");
        let runs = self.runs.iter().filter_map(|run| {
            let (first, end) = (run.rows.start.max(rows.start), run.rows.end.min(rows.end));
            (first < end).then(|| PackedRun {
                rows: first - rows.start..end - rows.start,
                start: run.start + (first - run.rows.start) * run.format.bytes,
                format: run.format,
            })
        });
        Self { runs: runs.collect(), ..*self }
    }

    /// Decodes one row from the weight's `words`, without rounding it to the weight's precision.
    pub fn read_row(&self, words: &[u8], row: usize, out: &mut [f32]) {
        let PackedRun { rows, start, format } = &self.runs[self.runs.partition_point(|run| run.rows.end <= row)];
        let bytes = &words[start + (row - rows.start) * format.bytes..][..format.bytes];
        let scale = bytes.last_chunk().filter(|_| format.scaled).map_or(1.0, |scale| f32::from_le_bytes(*scale));
        format.dtype.decode(bytes, format.skipped, scale, out);
    }
}

impl RowFormat {
    pub(crate) fn new(dtype: Dtype, skipped: usize, cols: usize, scaled: bool) -> Self {
        let bytes = dtype.bytes_of(0..skipped + cols).len() + if scaled { size_of::<f32>() } else { 0 };
        Self { dtype, skipped, scaled, bytes: bytes.next_multiple_of(Packed::ALIGNMENT) }
    }

    /// The values in the blocks of a row that has so many `cols`.
    pub fn stored_values(&self, cols: usize) -> usize {
        (self.skipped + cols).next_multiple_of(self.dtype.block_values())
    }

    /// Writes a row of these `blocks` into `out`.
    pub(crate) fn write(&self, blocks: &[u8], scale: f32, out: &mut [u8]) {
        let (own, padding) = out.split_at_mut(blocks.len());
        own.copy_from_slice(blocks);
        padding.fill(0);
        if let Some(last) = padding.last_chunk_mut().filter(|_| self.scaled) {
            *last = scale.to_le_bytes();
        }
    }
}
