//! Deliveries whose tags are out of step with the channel's lane, because they came before a loss or a move.

use std::collections::{BTreeMap, BTreeSet};

use crate::charge::StateCharge;
use crate::fingerprint::Fingerprint;
use crate::id::{ConsumerId, LaneId, Time};

const ENTRY_BYTES: usize = 224;

/// A delivery as the broker knows it.
pub type BrokerTag = (LaneId, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carried {
    pub consumer: Option<ConsumerId>,
    pub fingerprint: Option<Fingerprint>,
    /// None while the broker has taken it back.
    pub at: Option<BrokerTag>,
}

/// What a client did with a message that the broker had taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Acked,
    Discarded,
}

/// What a redelivery turns out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// The client holds it, and can now settle it by the tag that it has.
    Held,
    Settled(Outcome),
}

#[derive(Default)]
pub struct Carryover {
    /// By the client's tag.
    held: BTreeMap<u64, Carried>,
    by_consumer: BTreeSet<(Option<ConsumerId>, u64)>,
    /// Those of `held` that the broker has taken back. Twins are interchangeable.
    lost: BTreeSet<(Fingerprint, u64)>,
    settled: BTreeMap<(Fingerprint, u64), Outcome>,
    /// How many of `held` each lane has.
    lanes: BTreeMap<LaneId, usize>,
    /// When the client last settled any.
    settled_at: Time,
    charge: StateCharge,
}

impl Carryover {
    /// With those that it only remembers.
    pub fn size(&self) -> usize {
        self.held.len() + self.settled.len()
    }

    pub fn held(&self) -> impl ExactSizeIterator<Item = &Carried> {
        self.held.values().inspect(|_| crate::steps::count(1))
    }

    pub fn contains(&self, tag: u64) -> bool {
        self.held.contains_key(&tag)
    }

    pub fn holds_up_to(&self, tag: u64) -> bool {
        self.held.first_key_value().is_some_and(|(&first, _)| first <= tag)
    }

    pub fn uses(&self, lane: LaneId) -> bool {
        self.lanes.contains_key(&lane)
    }

    pub fn settled_at(&self) -> Time {
        self.settled_at
    }

    pub fn remembers_outcomes(&self) -> bool {
        !self.settled.is_empty()
    }

    /// One that the broker has taken back is dropped, unless it can be recognised.
    pub fn insert(&mut self, tag: u64, carried: Carried) {
        match (carried.at, carried.fingerprint) {
            (Some((lane, _)), _) => *self.lanes.entry(lane).or_default() += 1,
            (None, Some(fingerprint)) => _ = self.lost.insert((fingerprint, tag)),
            (None, None) => return,
        }
        self.held.insert(tag, carried);
        self.by_consumer.insert((carried.consumer, tag));
        self.recharge();
    }

    fn remove(&mut self, tag: u64) -> Option<Carried> {
        let carried = self.held.remove(&tag)?;
        self.by_consumer.remove(&(carried.consumer, tag));
        match (carried.at, carried.fingerprint) {
            (Some((lane, _)), _) => {
                self.lanes.entry(lane).and_modify(|count| *count -= 1);
                self.lanes.retain(|_, count| *count > 0);
            }
            (None, fingerprint) => fingerprint.into_iter().for_each(|it| _ = self.lost.remove(&(it, tag))),
        }
        self.recharge();
        Some(carried)
    }

    fn recharge(&mut self) {
        self.charge.set(self.weight());
    }

    pub fn weight(&self) -> usize {
        self.size() * ENTRY_BYTES
    }

    fn remove_all(&mut self, tags: Vec<u64>) -> Vec<(u64, Carried)> {
        tags.into_iter().filter_map(|tag| Some((tag, self.remove(tag)?))).collect()
    }

    pub fn remove_of(&mut self, consumer: ConsumerId, is_meant: impl Fn(&Carried) -> bool) -> Vec<(u64, Carried)> {
        let tags = self.by_consumer.range((Some(consumer), 0)..=(Some(consumer), u64::MAX)).map(|&(_, tag)| tag);
        self.remove_all(tags.filter(|tag| is_meant(&self.held[tag])).collect())
    }

    /// The broker has taken back all that the lane had.
    pub fn lose(&mut self, lane: LaneId) {
        let on_lane = self.held.iter().filter(|(_, it)| it.at.is_some_and(|(at, _)| at == lane));
        for (tag, carried) in self.remove_all(on_lane.map(|(&tag, _)| tag).collect()) {
            self.insert(tag, Carried { at: None, ..carried });
        }
    }

    /// Removes `tag`, and with `multiple` all before it. There is no `outcome` for a requeue, which a loss has done already.
    pub fn settle(&mut self, tag: u64, multiple: bool, outcome: Option<Outcome>, now: Time) -> Vec<(u64, Carried)> {
        let tags: Vec<_> = self.held.range(if multiple { 0 } else { tag }..=tag).map(|(&tag, _)| tag).collect();
        let removed = self.remove_all(tags);
        for &(tag, carried) in &removed {
            self.settled_at = now;
            if let (None, Some(fingerprint), Some(outcome)) = (carried.at, carried.fingerprint, outcome) {
                self.settled.insert((fingerprint, tag), outcome);
            }
        }
        self.recharge();
        removed
    }

    /// For a message that is marked as redelivered. None if it is new to the client.
    pub fn reattach(&mut self, fingerprint: Fingerprint, at: BrokerTag) -> Option<Match> {
        let twins = (fingerprint, 0)..=(fingerprint, u64::MAX);
        if let Some((_, outcome)) = self.settled.extract_if(twins.clone(), |_, _| true).next() {
            self.recharge();
            return Some(Match::Settled(outcome));
        }
        let &(_, tag) = self.lost.range(twins).next()?;
        let carried = self.remove(tag)?;
        self.insert(tag, Carried { at: Some(at), ..carried });
        Some(Match::Held)
    }

    /// Those messages have gone to other consumers, or are gone.
    pub fn forget_outcomes(&mut self) {
        self.settled.clear();
        self.recharge();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, ms};

    /// Tags 1 and 2 are twins, and lane 1 had all three.
    fn after_a_loss() -> Carryover {
        let mut carryover = Carryover::default();
        for (tag, content) in [(1, 10), (2, 10), (3, 30)] {
            let fingerprint = Some(Fingerprint::numbered(content));
            carryover.insert(tag, Carried { consumer: None, fingerprint, at: Some((id(1), tag)) });
        }
        carryover.lose(id(1));
        carryover
    }

    fn redeliver(carryover: &mut Carryover, content: u64, broker_tag: u64) -> Option<Match> {
        carryover.reattach(Fingerprint::numbered(content), (id(2), broker_tag))
    }

    #[test]
    fn each_delivery_is_matched_once_in_any_order() {
        let mut carryover = after_a_loss();
        let matches = [30, 10, 99, 10, 10].into_iter().zip(1..).map(|(it, tag)| redeliver(&mut carryover, it, tag));
        assert!(matches.eq([Some(Match::Held), Some(Match::Held), None, Some(Match::Held), None]));
        let settled = carryover.settle(3, true, Some(Outcome::Acked), ms(1));
        assert!(settled.iter().map(|(_, it)| it.at.unwrap().1).eq([2, 4, 1]));
        assert_eq!((carryover.size(), carryover.uses(id(2)), crate::charge::held().state), (0, false, 0));
    }

    #[test]
    fn a_settlement_made_meanwhile_meets_its_redelivery_unless_it_was_a_requeue() {
        let mut carryover = after_a_loss();
        carryover.settle(1, false, Some(Outcome::Discarded), ms(1));
        carryover.settle(3, false, None, ms(2));
        assert_eq!(redeliver(&mut carryover, 10, 1), Some(Match::Settled(Outcome::Discarded)));
        assert_eq!(redeliver(&mut carryover, 10, 2), Some(Match::Held));
        assert_eq!((redeliver(&mut carryover, 30, 3), carryover.settled_at()), (None, ms(2)));
    }

    #[test]
    fn a_forgotten_outcome_is_not_applied() {
        let mut carryover = after_a_loss();
        carryover.settle(3, false, Some(Outcome::Acked), ms(1));
        carryover.forget_outcomes();
        assert_eq!(redeliver(&mut carryover, 30, 1), None);
    }

    #[test]
    fn a_loss_drops_what_cannot_be_recognised_and_spares_other_lanes() {
        let mut carryover = Carryover::default();
        (1..=2).for_each(|tag| {
            carryover.insert(tag, Carried { consumer: None, fingerprint: None, at: Some((id(tag), 1)) })
        });
        carryover.lose(id(1));
        assert!(!carryover.contains(1) && carryover.contains(2) && carryover.uses(id(2)));
    }
}
