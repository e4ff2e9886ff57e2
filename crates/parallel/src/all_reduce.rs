//! The sum of a term from each member of a group: a reduce-scatter, and then an all-gather.
//!
//! Sums are taken in f32 in a fixed order, so they are the same to the last bit on every rank, with or without
//! [chunks](crate::chunks). With them, one chunk's term travels while the next one's is computed. A small sum sends whole terms,
//! and an [`EnclosedSum`] does so without an exchange of its own.

use std::ops::Range;

use omni_backend::{Backend, Error, Message, Precision, Tensor};

use crate::{ExchangeId, Group, Rank, chunks, split};

/// Up to this many values, every member adds up all the rows: one exchange beats less traffic.
const SMALL_SUM: usize = 1 << 19;

impl<B: Backend> Rank<B> {
    /// The sum of every member's dense `x`.
    pub fn all_reduce(&self, group: Group, x: B::Tensor) -> Result<B::Tensor, Error> {
        if group.size == 1 {
            return Ok(x);
        }
        let sum = self.backend.empty(x.rows(), x.cols(), x.precision())?;
        ChunkSum::start(self, group, &x, sum.clone())?.finish()?;
        self.wait()?;
        Ok(sum)
    }

    /// The sum of a matrix with so many `rows` and `cols` from every member. `term` computes some rows of this rank's, dense
    /// and in the model precision.
    pub fn all_reduce_in_chunks<E: From<Error>>(
        &self,
        group: Group,
        [rows, cols]: [usize; 2],
        term: impl Fn(Range<usize>) -> Result<B::Tensor, E>,
    ) -> Result<B::Tensor, E> {
        let sum = self.backend.empty(rows, cols, Precision::Model)?;
        let mut travelling = None;
        for rows in chunks::cut(rows, chunks::count(&self.topology.config, rows)) {
            let chunk = ChunkSum::start(self, group, &term(rows.clone())?, sum.slice_rows(rows))?;
            travelling.replace(chunk).map(ChunkSum::finish).transpose()?;
        }
        travelling.map(ChunkSum::finish).transpose()?;
        self.wait()?;
        Ok(sum)
    }
}

/// The sum of a few rows from each member of a group. Its terms travel with whichever exchange comes next.
pub struct EnclosedSum<'a, B: Backend>(ChunkSum<'a, B>);

impl<'a, B: Backend> EnclosedSum<'a, B> {
    /// Starts no exchange, so it may be [minor](Backend::concurrently) work. `own` is this rank's dense term.
    pub fn new(rank: &'a Rank<B>, group: Group, own: &B::Tensor, sum: B::Tensor) -> Result<Self, Error> {
        let enclose = |sends, receives| Ok(rank.enclose(group, sends, receives));
        ChunkSum::sent_by(rank, Parts { group, scattered: false }, own, sum, enclose).map(Self)
    }

    /// Waits for the terms, and writes their sum. If no exchange has started since, this starts one, which minor work must not.
    pub fn finish(self) -> Result<(), Error> {
        self.0.finish()
    }
}

/// The sum of one chunk, while its terms travel.
struct ChunkSum<'a, B: Backend> {
    rank: &'a Rank<B>,
    parts: Parts,
    /// Every member's term of this rank's part, end to end.
    terms: B::Tensor,
    exchange: ExchangeId,
    sum: B::Tensor,
}

/// Which rows of a chunk each member adds up.
#[derive(Clone, Copy)]
struct Parts {
    group: Group,
    /// Whether each has a share of its own, rather than all.
    scattered: bool,
}

impl Parts {
    fn of<T: Tensor>(self, x: &T, member: usize) -> T {
        if self.scattered { x.slice_rows(split(x.rows(), self.group.size, member)) } else { x.clone() }
    }
}

impl<'a, B: Backend> ChunkSum<'a, B> {
    fn start(rank: &'a Rank<B>, group: Group, own: &B::Tensor, sum: B::Tensor) -> Result<Self, Error> {
        let parts = Parts { group, scattered: group.size > 2 && own.rows() * own.cols() > SMALL_SUM };
        Self::sent_by(rank, parts, own, sum, |sends, receives| rank.exchange(group, sends, receives))
    }

    /// `send` is given the sends and the receives of the terms.
    fn sent_by(
        rank: &'a Rank<B>,
        parts @ Parts { group, .. }: Parts,
        own: &B::Tensor,
        sum: B::Tensor,
        send: impl FnOnce(Vec<Message<B::Tensor>>, Vec<Message<B::Tensor>>) -> Result<ExchangeId, Error>,
    ) -> Result<Self, Error> {
        let rows = parts.of(own, group.me).rows();
        let terms = rank.backend.empty(group.size * rows, own.cols(), own.precision())?;
        let term = |member: usize| terms.slice_rows(member * rows..(member + 1) * rows);
        let sends = group.others().map(|to| (to, parts.of(own, to))).collect();
        let exchange = send(sends, group.others().map(|from| (from, term(from))).collect())?;
        rank.backend.copy(&[(term(group.me), parts.of(own, group.me))])?;
        Ok(Self { rank, parts, terms, exchange, sum })
    }

    /// Adds up this rank's part, and starts to gather the others'.
    fn finish(self) -> Result<(), Error> {
        let Self { rank, parts: parts @ Parts { group, scattered }, terms, exchange, sum } = self;
        let own = parts.of(&sum, group.me);
        rank.wait_for(exchange)?;
        if own.rows() > 0 {
            rank.backend.sum(&own, &terms)?;
        }
        if scattered {
            let sends = group.others().map(|to| (to, own.clone()));
            rank.exchange(group, sends, group.others().map(|from| (from, parts.of(&sum, from))))?;
        }
        Ok(())
    }
}
