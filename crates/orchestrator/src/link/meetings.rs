//! An all-gather of cards among a replica's ranks, who have no other way to reach each other yet.
//!
//! A replica has one meeting at a time. That of a new epoch sends away whoever still waits in the old one.

use std::collections::HashMap;

use omni_core::RankId;
use omni_proto::worker::Card;
use parking_lot::Mutex;
use tokio::sync::watch;

pub struct Meetings {
    ranks: usize,
    by_replica: Mutex<HashMap<usize, Meeting>>,
}

struct Meeting {
    epoch: u64,
    cards: watch::Sender<Vec<Option<Card>>>,
}

impl Meetings {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, by_replica: Mutex::default() }
    }

    /// Waits for the cards of all ranks. There are none for a rank that is unknown or has been overtaken.
    pub async fn attend(&self, id: RankId, card: Card) -> Option<Vec<Card>> {
        let mut cards = self.hand_in(id, card)?;
        let cards = cards.wait_for(|cards| cards.iter().all(Option::is_some)).await.ok()?;
        cards.iter().cloned().collect()
    }

    fn hand_in(&self, id: RankId, card: Card) -> Option<watch::Receiver<Vec<Option<Card>>>> {
        let open = || Meeting { epoch: id.epoch, cards: watch::Sender::new(vec![None; self.ranks]) };
        let mut meetings = self.by_replica.lock();
        let meeting = meetings.entry(id.replica).or_insert_with(open);
        if meeting.epoch < id.epoch {
            *meeting = open();
        }
        (meeting.epoch == id.epoch && id.rank < self.ranks).then(|| {
            meeting.cards.send_modify(|cards| cards[id.rank] = Some(card));
            meeting.cards.subscribe()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_ranks_of_one_epoch_meet() {
        let meetings = Meetings::new(2);
        let card = |port| Card { port, ..Card::default() };
        let attend = |rank, epoch, port| meetings.attend(RankId { replica: 0, rank, epoch }, card(port));
        let all = tokio::join!(attend(0, 0, 1), attend(1, 1, 2), attend(1, 0, 3), attend(2, 1, 4), attend(0, 1, 5));
        let met = Some(vec![card(5), card(2)]);
        assert_eq!(all, (None, met.clone(), None, None, met));
    }
}
