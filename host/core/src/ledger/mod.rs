//! Open delivery tags or publish numbers, as the client and the broker each count them.

mod runs;

use std::collections::BTreeSet;

pub use runs::Runs;

use crate::charge::{StateCharge, tree_entry};
use crate::id::ConsumerId;

const MOST_RUNS: usize = 1 << 20;

/// Consecutive tags on both sides. Steady traffic needs a single run, however much is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub client: u64,
    pub broker: u64,
    pub len: u64,
    pub consumer: Option<ConsumerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Broker,
}

impl Run {
    fn first(&self, side: Side) -> u64 {
        if side == Side::Client { self.client } else { self.broker }
    }

    fn slice(&self, skip: u64, len: u64) -> Self {
        Self { client: self.client + skip, broker: self.broker + skip, len, ..*self }
    }

    pub fn last(&self, side: Side) -> u64 {
        self.first(side) + (self.len - 1)
    }

    pub fn tags(&self, side: Side) -> impl Iterator<Item = u64> + use<> {
        self.first(side)..=self.last(side)
    }
}

/// Runs in rising order on both sides.
#[derive(Debug, Default)]
pub struct Ledger {
    runs: Runs<Run>,
    last: u64,
    open: u64,
    /// Only while consumers' deliveries are being taken back.
    by_consumer: Option<Box<ByConsumer>>,
}

/// The client's tags of each consumer, up to one tag. Any of them may have been settled since.
#[derive(Debug, Default)]
struct ByConsumer {
    spans: BTreeSet<(ConsumerId, u64, u64)>,
    up_to: u64,
    charge: StateCharge,
}

impl ByConsumer {
    fn weight(&self) -> usize {
        self.spans.len() * tree_entry::<(ConsumerId, u64, u64)>()
    }
}

impl Ledger {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open == 0
    }

    pub fn open(&self) -> u64 {
        self.open
    }

    pub fn weight(&self) -> usize {
        self.runs.iter().count() * Runs::<Run>::RUN_BYTES + self.by_consumer.as_ref().map_or(0, |it| it.weight())
    }

    #[inline]
    pub fn highest_open(&self, side: Side) -> Option<u64> {
        self.runs.last().map(|run| run.last(side))
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter()
    }

    /// The run of that one open tag of the client's.
    pub fn get(&self, tag: u64) -> Option<Run> {
        self.find(Side::Client, tag).map(|(_, run)| run.slice(tag - run.client, 1))
    }

    /// Open tags are kept as runs, so only a pathological order of settling leads here.
    #[inline]
    pub fn is_fragmented(&self) -> bool {
        self.runs.len() > MOST_RUNS
    }

    /// The last tag that the client was given or has used.
    #[inline]
    pub fn last(&self) -> u64 {
        self.last
    }

    /// The tag that `skip` or `issue` would give.
    pub fn next(&self) -> u64 {
        self.last + 1
    }

    /// The client's next tag, for something that will not be settled.
    #[inline]
    pub fn skip(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    /// The client's next tag, open until it is settled.
    #[inline]
    pub fn issue(&mut self, broker: u64, consumer: Option<ConsumerId>) -> u64 {
        let client = self.skip();
        self.reissue(client, broker, consumer)
    }

    /// Opens an earlier tag again, which is above all that are open.
    #[inline]
    pub fn reissue(&mut self, client: u64, broker: u64, consumer: Option<ConsumerId>) -> u64 {
        self.open += 1;
        match self.runs.last_mut() {
            Some(run)
                if run.client + run.len == client
                    && broker.checked_sub(run.broker) == Some(run.len)
                    && run.consumer == consumer =>
            {
                run.len += 1;
            }
            _ => self.runs.push(Run { client, broker, len: 1, consumer }),
        }
        client
    }

    #[inline]
    fn find(&self, side: Side, tag: u64) -> Option<(runs::Place, Run)> {
        self.runs.find(|run| run.last(side) < tag).filter(|(_, run)| run.first(side) <= tag)
    }

    #[inline]
    pub fn contains(&self, side: Side, tag: u64) -> bool {
        self.find(side, tag).is_some()
    }

    /// Removes `tag`, and with `multiple` all before it. Returns the highest run removed.
    #[inline]
    pub fn settle(&mut self, side: Side, tag: u64, multiple: bool, mut removed: impl FnMut(Run)) -> Option<Run> {
        let mut highest = None;
        let mut remove = |run: Run, open: &mut u64| {
            highest = Some(run);
            *open -= run.len;
            removed(run);
        };
        while let Some(&run) = self.runs.first().filter(|run| multiple && run.last(side) <= tag) {
            self.runs.remove((0, 0));
            remove(run, &mut self.open);
        }
        if let Some((at, run)) = self.find(side, tag) {
            let before = tag - run.first(side);
            remove(if multiple { run.slice(0, before + 1) } else { run.slice(before, 1) }, &mut self.open);
            match (if multiple { 0 } else { before }, run.len - before - 1) {
                (0, 0) => self.runs.remove(at),
                (_, 0) => self.runs.set(at, run.slice(0, before)),
                (kept, after) => {
                    self.runs.set(at, run.slice(before + 1, after));
                    if kept > 0 {
                        self.runs.insert(at, run.slice(0, before));
                    }
                }
            }
        }
        self.by_consumer.take_if(|index| index.spans.len() > 2 * self.runs.len());
        highest
    }

    pub fn take_all(&mut self) -> Vec<Run> {
        (self.open, self.by_consumer) = (0, None);
        std::mem::take(&mut self.runs).iter().copied().collect()
    }

    /// In order.
    pub fn take_held_by(&mut self, consumer: ConsumerId) -> Vec<Run> {
        let mut index = self.by_consumer.take().unwrap_or_default();
        for run in self.runs.iter_from(|run| run.last(Side::Client) <= index.up_to) {
            index.spans.extend(run.consumer.map(|consumer| (consumer, run.client, run.last(Side::Client))));
        }
        let mut taken = Vec::new();
        for (_, first, last) in index.spans.extract_if((consumer, 0, 0)..=(consumer, u64::MAX, u64::MAX), |_| true) {
            while let Some((at, run)) =
                self.runs.find(|run| run.last(Side::Client) < first).filter(|(_, run)| run.client <= last)
            {
                self.runs.remove(at);
                self.open -= run.len;
                taken.push(run);
            }
        }
        index.up_to = self.last;
        index.charge.set(index.weight());
        self.by_consumer = Some(index).filter(|index| !index.spans.is_empty());
        taken
    }

    /// Opens settled runs again, after a rollback.
    pub fn restore(&mut self, runs: impl IntoIterator<Item = Run>) {
        for run in runs {
            match self.runs.find(|other| other.client < run.client) {
                Some((at, _)) => self.runs.insert(at, run),
                None => self.runs.push(run),
            }
            (self.open, self.by_consumer) = (self.open + run.len, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_map(steps in prop::collection::vec((0..8u8, 0..600u64), 0..1200)) {
            let (mut ledger, mut plain, mut broker) = (Ledger::default(), BTreeMap::new(), 0);
            for (kind, tag) in steps {
                match kind {
                    0 => drop(ledger.skip()),
                    1..=3 => {
                        broker += 1 + u64::from(tag % 7 == 0);
                        let consumer = ConsumerId::after(tag % 3);
                        plain.insert(ledger.issue(broker, Some(consumer)), (broker, consumer));
                    }
                    6 if tag < 20 => {
                        let consumer = ConsumerId::after(tag % 3);
                        let taken = ledger.take_held_by(consumer).into_iter().flat_map(|run| run.tags(Side::Client));
                        prop_assert!(taken.eq(plain.extract_if(.., |_, it| it.1 == consumer).map(|(tag, _)| tag)));
                    }
                    7 => {
                        let mut removed = Vec::new();
                        ledger.settle(Side::Client, tag, tag % 2 == 0, |run| removed.push(run));
                        ledger.restore(removed);
                    }
                    _ => {
                        let (multiple, mut removed) = (kind == 5 && tag < 30, Vec::new());
                        ledger.settle(Side::Client, tag, multiple, |run| {
                            removed.extend(run.tags(Side::Client).zip(run.tags(Side::Broker)));
                        });
                        let from = if multiple { 0 } else { tag };
                        let expected: Vec<_> = plain.extract_if(from..=tag, |_, _| true).map(|(tag, it)| (tag, it.0)).collect();
                        prop_assert_eq!(removed, expected);
                    }
                }
                prop_assert_eq!(ledger.open(), plain.len() as u64);
            }
        }
    }
}
