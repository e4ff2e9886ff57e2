//! The ranks that together hold one copy of the model.
//!
//! All get the same rounds in the same order, and a round is over when the slowest has finished it.

use omni_core::Round;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// One round running and one waiting behind it. More would gain nothing, and delay cancellations and newcomers.
const ROUNDS_IN_FLIGHT: u64 = 2;

#[derive(Clone, Default)]
struct Rank {
    link: Option<UnboundedSender<Round>>,
    /// Bytes of weights read, and in all.
    loading: (u64, u64),
    loaded: bool,
    rounds_done: u64,
}

pub struct Replica {
    ranks: Vec<Rank>,
    rounds_sent: u64,
}

impl Replica {
    pub fn new(ranks: usize) -> Self {
        Self { ranks: vec![Rank::default(); ranks], rounds_sent: 0 }
    }

    /// Gives a rank its stream of rounds, unless there is no such rank or it is taken.
    pub fn attach(&mut self, rank: usize) -> Option<UnboundedReceiver<Round>> {
        let vacant = self.ranks.get_mut(rank).filter(|rank| rank.link.is_none())?;
        let (link, rounds) = unbounded_channel();
        vacant.link = Some(link);
        Some(rounds)
    }

    /// Ends every rank's stream.
    pub fn hang_up(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.link = None);
    }

    /// Notes a rank's progress, and returns the replica's.
    pub fn loading(&mut self, rank: usize, done: u64, total: u64) -> (u64, u64) {
        self.ranks[rank].loading = (done, total);
        self.ranks.iter().fold((0, 0), |(done, total), rank| (done + rank.loading.0, total + rank.loading.1))
    }

    /// Notes that a rank has loaded, and returns whether all have.
    pub fn loaded(&mut self, rank: usize) -> bool {
        self.ranks[rank].loaded = true;
        self.ranks.iter().all(|rank| rank.loaded)
    }

    pub fn round_done(&mut self, rank: usize) {
        self.ranks[rank].rounds_done += 1;
    }

    pub fn is_idle(&self) -> bool {
        self.ranks.iter().all(|rank| rank.rounds_done == self.rounds_sent)
    }

    pub fn wants_round(&self) -> bool {
        self.ranks.iter().all(|rank| rank.rounds_done + ROUNDS_IN_FLIGHT > self.rounds_sent)
    }

    pub fn send(&mut self, round: &Round) {
        self.rounds_sent += 1;
        for link in self.ranks.iter().filter_map(|rank| rank.link.as_ref()) {
            // A closed link is noticed where its reports are read.
            link.send(round.clone()).ok();
        }
    }
}
