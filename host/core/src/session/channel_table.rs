//! A client's channel numbers.

use crate::id::ChannelId;

#[derive(Default)]
pub struct ChannelTable {
    max: u16,
    /// In order of number.
    open: Vec<(u16, ChannelId)>,
    /// A bit for each number that has been open.
    ever_opened: Vec<u64>,
    lasting_pins: u16,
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
        let at = self.open.binary_search_by_key(&number, |&(number, _)| number).ok()?;
        Some(self.open[at].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = ChannelId> {
        self.open.iter().map(|&(_, id)| id)
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= self.max.into()
    }

    pub fn insert(&mut self, number: u16, id: ChannelId) {
        let at = self.open.partition_point(|&(other, _)| other < number);
        self.open.insert(at, (number, id));
        let word = usize::from(number / 64);
        self.ever_opened.resize(self.ever_opened.len().max(word + 1), 0);
        self.ever_opened[word] |= 1 << (number % 64);
    }

    pub fn remove(&mut self, number: u16, had_lasting_pin: bool) {
        if let Ok(at) = self.open.binary_search_by_key(&number, |&(number, _)| number) {
            self.open.remove(at);
            self.lasting_pins -= u16::from(had_lasting_pin);
        }
    }

    pub fn was_ever_open(&self, number: u16) -> bool {
        self.ever_opened.get(usize::from(number / 64)).is_some_and(|word| word & 1 << (number % 64) != 0)
    }

    pub fn note_lasting_pin(&mut self) {
        self.lasting_pins += 1;
    }

    /// How many channels will stay on the private link until they close.
    pub fn lasting_pins(&self) -> u16 {
        self.lasting_pins
    }
}
