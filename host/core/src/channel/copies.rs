//! Copies of the publishes that a broker may not have yet, so that they can be sent again after a loss.

use std::collections::BTreeMap;

use crate::charge::{self, Charge};
use crate::context::Context;
use crate::message::{BOOKKEEPING, Content, Message};

/// Publishes that are in flight at this many losses in a row are taken to be their cause.
const MOST_LOSSES: u8 = 5;

/// A message in one allocation, since nearly every copy is dropped unused.
struct Packed {
    bytes: Box<[u8]>,
    method_len: usize,
    properties_len: usize,
}

impl Packed {
    fn of(content: &Content) -> Self {
        let mut bytes = Vec::with_capacity(packed_len(content));
        bytes.extend_from_slice(content.method);
        bytes.extend_from_slice(content.properties);
        content.body().pieces().for_each(|piece| bytes.extend_from_slice(piece));
        Self { bytes: bytes.into(), method_len: content.method.len(), properties_len: content.properties.len() }
    }

    fn weight(&self) -> usize {
        BOOKKEEPING + charge::allocation(self.bytes.len())
    }

    fn unpack(self) -> Box<Message> {
        let (method, rest) = self.bytes.split_at(self.method_len);
        let (properties, body) = rest.split_at(self.properties_len);
        Content::new(method, properties, body).into_owned()
    }
}

fn packed_len(content: &Content) -> usize {
    content.method.len() + content.properties.len() + content.size as usize
}

#[derive(Default)]
pub struct Copies {
    by_number: BTreeMap<u64, Packed>,
    charge: Charge,
    /// Since the broker last took any.
    losses: u8,
}

impl Copies {
    /// Those that `take_all` would give.
    pub fn len(&self) -> u64 {
        if self.losses < MOST_LOSSES { self.by_number.len() as u64 } else { 0 }
    }

    /// Keeps little while memory is short. No client is made to wait for copies.
    #[inline]
    pub fn keep(&mut self, number: u64, content: &Content, cx: &Context) {
        if cx.budget.has_room_for_copy(BOOKKEEPING + packed_len(content), self.charge.bytes()) {
            let copy = Packed::of(content);
            self.charge.add(copy.weight());
            self.by_number.insert(number, copy);
        }
    }

    /// The broker has dealt with `number`, and with `multiple` all before it.
    #[inline]
    pub fn release(&mut self, number: u64, multiple: bool) {
        let first = if multiple { 0 } else { number };
        for (_, copy) in self.by_number.extract_if(first..=number, |_, _| true) {
            self.charge.remove(copy.weight());
            self.losses = 0;
        }
        // An emptied map keeps a node, which every idle client would pay for.
        if self.by_number.is_empty() {
            self.by_number = BTreeMap::new();
        }
    }

    /// Those that `take_all` would give and that follow `number`.
    pub fn count_after(&self, number: u64) -> u64 {
        self.len().min(self.by_number.range(number + 1..).count() as u64)
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.by_number.values().map(Packed::weight).sum()
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// After a loss, in order.
    pub fn take_all(&mut self) -> Vec<(u64, Box<Message>)> {
        let (usable, losses) = (self.len() as usize, self.losses);
        let all = std::mem::take(self).by_number;
        self.losses = if usable > 0 { losses + 1 } else { 0 };
        all.into_iter().take(usable).map(|(number, copy)| (number, copy.unpack())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, PUBLISH, settings};
    use crate::{Limits, Settings};

    fn keep(copies: &mut Copies, number: u64, body: &[u8], fixture: &Fixture) {
        copies.keep(number, &Content::new(&PUBLISH.to_vec(), &[0, 0], body), &fixture.cx);
    }

    fn bodies(copies: &mut Copies) -> Vec<(u64, Vec<u8>)> {
        copies.take_all().into_iter().map(|(number, mut it)| (number, it.content().body().to_vec())).collect()
    }

    #[test]
    fn what_is_not_released_comes_back_whole_and_in_order() {
        let (fixture, mut copies) = (Fixture::connected(settings()), Copies::default());
        (1..=5).for_each(|number| keep(&mut copies, number, &[number as u8; 3], &fixture));
        copies.release(4, false);
        copies.release(2, true);
        assert_eq!(bodies(&mut copies), [(3, vec![3; 3]), (5, vec![5; 3])]);
        assert_eq!(crate::charge::held().buffers, 0);
    }

    #[test]
    fn copies_stop_at_their_share_of_the_budget() {
        let limits = Limits { buffer_total: 40_000, uncounted_state: 0, ..Limits::default() };
        let (fixture, mut copies) = (Fixture::connected(Settings { limits, ..settings() }), Copies::default());
        (1..=5).for_each(|number| keep(&mut copies, number, &[0; 3500], &fixture));
        assert_eq!(copies.len(), 2);
        let (mut modest, _flood) = (Copies::default(), Charge::of(15_000));
        (1..=5).for_each(|number| keep(&mut modest, number, &[0; 100], &fixture));
        assert_eq!(modest.len(), 2, "its share");
    }

    #[test]
    fn a_publish_that_ends_every_link_is_not_sent_for_ever() {
        let (fixture, mut copies) = (Fixture::connected(settings()), Copies::default());
        let mut is_sent_again = || {
            keep(&mut copies, 1, b"poison", &fixture);
            !bodies(&mut copies).is_empty()
        };
        assert_eq!(std::iter::from_fn(|| is_sent_again().then_some(())).take(100).count(), usize::from(MOST_LOSSES));
    }
}
