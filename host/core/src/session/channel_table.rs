//! A client's channel numbers.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use crate::charge::StateCharge;
use crate::id::ChannelId;
use crate::lazy::Lazy;

#[derive(Default)]
pub struct ChannelTable {
    max: u16,
    open: BTreeMap<u16, ChannelId>,
    /// The number at which `find` last stopped.
    found_at: Cell<u16>,
    /// Closed for the client, with work left for a broker.
    kept: Lazy<BTreeSet<ChannelId>>,
    /// A bit for each number that has been open.
    ever_opened: Box<[u64]>,
    lasting_pins: u32,
    charge: StateCharge,
}

impl ChannelTable {
    pub fn with_max(max: u16) -> Self {
        Self { max, ..Self::default() }
    }

    pub fn max(&self) -> u16 {
        self.max
    }

    #[inline]
    pub fn get(&self, number: u16) -> Option<ChannelId> {
        self.open.get(&number).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = ChannelId> {
        self.open.values().chain(&*self.kept).copied()
    }

    /// Goes round from where it last found one.
    pub fn find(&self, is_meant: impl Fn(ChannelId) -> bool) -> Option<ChannelId> {
        let mut round = self.open.range(self.found_at.get()..).chain(self.open.range(..self.found_at.get()));
        let found = round.find(|&(_, &id)| is_meant(id)).inspect(|&(&number, _)| self.found_at.set(number));
        found.map(|(_, &id)| id).or_else(|| self.kept.iter().copied().find(|&id| is_meant(id)))
    }

    pub fn len(&self) -> usize {
        self.open.len() + self.kept.len()
    }

    /// What does not go with its channels.
    pub fn weight(&self) -> usize {
        size_of_val(&self.ever_opened[..])
    }

    /// How many have a number, as kept ones do not.
    pub fn numbered(&self) -> usize {
        self.open.len()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.kept.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.numbered() >= self.max.into()
    }

    pub fn insert(&mut self, number: u16, id: ChannelId) {
        self.open.insert(number, id);
        let word = usize::from(number / 64);
        if word >= self.ever_opened.len() {
            self.ever_opened = [&self.ever_opened[..], &vec![0; word + 1 - self.ever_opened.len()]].concat().into();
        }
        self.ever_opened[word] |= 1 << (number % 64);
        self.charge.set(self.weight());
    }

    #[inline]
    pub fn has_kept(&self) -> bool {
        !self.kept.is_empty()
    }

    /// The channel goes on without its number.
    pub fn keep(&mut self, number: u16) {
        let id = self.open.remove(&number);
        self.kept.extend(id);
    }

    pub fn remove(&mut self, number: u16, id: ChannelId, had_lasting_pin: bool) {
        if (self.has_kept() && self.kept.remove(&id)) || self.open.remove(&number).is_some() {
            self.lasting_pins -= u32::from(had_lasting_pin);
        }
    }

    pub fn was_ever_open(&self, number: u16) -> bool {
        self.ever_opened.get(usize::from(number / 64)).is_some_and(|word| word & 1 << (number % 64) != 0)
    }

    pub fn note_lasting_pin(&mut self) {
        self.lasting_pins += 1;
    }

    /// How many channels will stay on the private link until they close.
    pub fn lasting_pins(&self) -> u32 {
        self.lasting_pins
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    #[test]
    fn it_keeps_order_and_remembers_what_was_open() {
        let mut table = ChannelTable::with_max(3);
        [u16::MAX, 1, 64].into_iter().for_each(|number| table.insert(number, id(number.into())));
        assert!(table.is_full() && table.iter().eq([id(1), id(64), id(65_535)]));
        table.remove(64, id(64), false);
        assert_eq!((table.get(1), table.get(64), table.is_full()), (Some(id(1)), None, false));
        assert_eq!([64, 63, 65, u16::MAX].map(|number| table.was_ever_open(number)), [true, false, false, true]);
    }
}
