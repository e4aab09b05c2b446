//! Open delivery tags or publish numbers, as the client and the broker each count them.

use std::collections::VecDeque;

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
    runs: VecDeque<Run>,
    last: u64,
}

impl Ledger {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn open(&self) -> u64 {
        self.runs.iter().map(|run| run.len).sum()
    }

    #[inline]
    pub fn highest_open(&self, side: Side) -> Option<u64> {
        self.runs.back().map(|run| run.last(side))
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter()
    }

    /// The run of that one open tag of the client's.
    pub fn get(&self, tag: u64) -> Option<Run> {
        self.find(Side::Client, tag).map(|at| self.runs[at].slice(tag - self.runs[at].client, 1))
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
        match self.runs.back_mut() {
            Some(run)
                if run.client + run.len == client
                    && broker.checked_sub(run.broker) == Some(run.len)
                    && run.consumer == consumer =>
            {
                run.len += 1;
            }
            _ => self.runs.push_back(Run { client, broker, len: 1, consumer }),
        }
        client
    }

    #[inline]
    fn find(&self, side: Side, tag: u64) -> Option<usize> {
        let at = self.runs.partition_point(|run| run.last(side) < tag);
        self.runs.get(at).is_some_and(|run| run.first(side) <= tag).then_some(at)
    }

    #[inline]
    pub fn contains(&self, side: Side, tag: u64) -> bool {
        self.find(side, tag).is_some()
    }

    /// Removes `tag`, and with `multiple` all before it. Returns the highest run removed.
    #[inline]
    pub fn settle(&mut self, side: Side, tag: u64, multiple: bool, mut removed: impl FnMut(Run)) -> Option<Run> {
        let mut highest = None;
        let mut remove = |run: Run| {
            highest = Some(run);
            removed(run);
        };
        while let Some(run) = self.runs.pop_front_if(|run| multiple && run.last(side) <= tag) {
            remove(run);
        }
        if let Some(at) = self.find(side, tag) {
            let run = self.runs[at];
            let before = tag - run.first(side);
            remove(if multiple { run.slice(0, before + 1) } else { run.slice(before, 1) });
            match run.len - before - 1 {
                0 => drop(self.runs.remove(at)),
                after => self.runs[at] = run.slice(before + 1, after),
            }
            if !multiple && before > 0 {
                self.runs.insert(at, run.slice(0, before));
            }
        }
        highest
    }

    pub fn take_all(&mut self) -> VecDeque<Run> {
        std::mem::take(&mut self.runs)
    }

    pub fn take_held_by(&mut self, consumer: ConsumerId) -> VecDeque<Run> {
        let taken;
        (taken, self.runs) = self.take_all().into_iter().partition(|run| run.consumer == Some(consumer));
        taken
    }

    /// Opens settled runs again, after a rollback.
    pub fn restore(&mut self, runs: impl IntoIterator<Item = Run>) {
        self.runs.extend(runs);
        self.runs.make_contiguous().sort_unstable_by_key(|run| run.client);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_map(steps in prop::collection::vec((0..6u8, 0..60u64), 0..200)) {
            let (mut ledger, mut plain, mut broker) = (Ledger::default(), BTreeMap::new(), 0);
            for (kind, tag) in steps {
                match kind {
                    0 => drop(ledger.skip()),
                    1..=3 => {
                        broker += 1 + u64::from(tag % 7 == 0);
                        plain.insert(ledger.issue(broker, None), broker);
                    }
                    _ => {
                        let (multiple, mut removed) = (kind == 5, Vec::new());
                        ledger.settle(Side::Client, tag, multiple, |run| {
                            removed.extend(run.tags(Side::Client).zip(run.tags(Side::Broker)));
                        });
                        let from = if multiple { 0 } else { tag };
                        let expected: Vec<_> = plain.extract_if(from..=tag, |_, _| true).collect();
                        prop_assert_eq!(removed, expected);
                    }
                }
                prop_assert_eq!(ledger.open(), plain.len() as u64);
            }
        }
    }
}
