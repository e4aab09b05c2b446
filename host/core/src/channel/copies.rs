//! Copies of the publishes that a broker may not have yet, so that they can be sent again after a loss.

use std::collections::BTreeMap;

use crate::batch::{Batch, LONGEST_BATCH};
use crate::charge::{self, Charge};
use crate::context::Context;
use crate::message::{BOOKKEEPING, Content, Message};

/// Publishes that are in flight at this many losses in a row are taken to be their cause.
const MOST_LOSSES: u8 = 5;

/// Publishes with consecutive numbers in one allocation, since nearly every copy is dropped unused.
struct Packed {
    frames: Box<[u8]>,
    first: u64,
    count: usize,
    /// A bit for each that has not been released, from `first` up.
    open: u64,
}

impl Packed {
    fn new(first: u64, count: usize, frames: Box<[u8]>) -> Self {
        Self { frames, first, count, open: u64::MAX >> (LONGEST_BATCH - count) }
    }

    /// With what its messages would take once they are unpacked.
    fn weight(&self) -> usize {
        self.count * BOOKKEEPING + charge::allocation(self.frames.len())
    }

    fn last(&self) -> u64 {
        self.first + self.count as u64 - 1
    }

    /// The bits of the numbers up to this one.
    fn bits_up_to(&self, number: u64) -> u64 {
        number.min(self.last()).checked_sub(self.first).map_or(0, |place| u64::MAX >> (63 - place))
    }

    fn unpack(self) -> Vec<(u64, Box<Message>)> {
        let open = (0..).zip(Content::all_in(&self.frames)).filter(|(place, _)| self.open >> place & 1 == 1);
        open.map(|(place, content)| (self.first + place, content.into_owned())).collect()
    }
}

#[derive(Default)]
pub struct Copies {
    by_last_number: BTreeMap<u64, Packed>,
    charge: Charge,
    /// Since the broker last took any.
    losses: u8,
}

impl Copies {
    /// Those that `take_all` would give.
    pub fn len(&self) -> u64 {
        self.count_after(0)
    }

    /// Keeps little while memory is short. No client is made to wait for copies.
    #[inline]
    pub fn keep(&mut self, number: u64, content: &Content, cx: &Context) {
        if cx.budget.has_room_for_copy(BOOKKEEPING + content.framed_len(), self.charge.bytes()) {
            self.insert(Packed::new(number, 1, content.to_frames().into()));
        }
    }

    /// They are numbered from `first`.
    pub fn keep_batch(&mut self, first: u64, batch: &Batch, cx: &Context) {
        if cx.budget.has_room_for_copy(batch.len() * BOOKKEEPING + batch.frames().len(), self.charge.bytes()) {
            self.insert(Packed::new(first, batch.len(), batch.frames().into()));
        } else {
            (first..).zip(batch.contents()).for_each(|(number, it)| self.keep(number, &it, cx));
        }
    }

    fn insert(&mut self, copy: Packed) {
        self.charge.add(copy.weight());
        self.by_last_number.insert(copy.last(), copy);
    }

    /// The broker has dealt with `number`, and with `multiple` all before it.
    #[inline]
    pub fn release(&mut self, number: u64, multiple: bool) {
        let last = self.by_last_number.range(number..).next().map_or(number, |(&last, _)| last);
        let numbers = if multiple { 0 } else { number }..=last;
        let spent = self.by_last_number.extract_if(numbers, |_, copy| {
            let earlier = if multiple { 0 } else { copy.bits_up_to(number.saturating_sub(1)) };
            let released = copy.open & copy.bits_up_to(number) & !earlier;
            if released != 0 {
                (copy.open, self.losses) = (copy.open & !released, 0);
            }
            copy.open == 0
        });
        self.charge.remove(spent.map(|(_, copy)| copy.weight()).sum());
        // An emptied map keeps a node, which every idle client would pay for.
        if self.by_last_number.is_empty() {
            self.by_last_number = BTreeMap::new();
        }
    }

    /// Those that `take_all` would give and that follow `number`.
    pub fn count_after(&self, number: u64) -> u64 {
        let later = self.by_last_number.range(number + 1..).filter(|_| self.losses < MOST_LOSSES);
        later.map(|(_, copy)| u64::from((copy.open & !copy.bits_up_to(number)).count_ones())).sum()
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.by_last_number.values().map(Packed::weight).sum()
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// After a loss, in order.
    pub fn take_all(&mut self) -> Vec<(u64, Box<Message>)> {
        let (usable, losses) = (self.len() as usize, self.losses);
        let all = std::mem::take(self).by_last_number;
        self.losses = if usable > 0 { losses + 1 } else { 0 };
        all.into_values().flat_map(Packed::unpack).take(usable).collect()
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
    fn the_publishes_of_a_batch_are_released_one_by_one_and_its_memory_with_the_last() {
        let (fixture, mut copies) = (Fixture::connected(settings()), Copies::default());
        let frames = |number| Content::new(&PUBLISH.to_vec(), &[0, 0], &[number]).to_frames();
        let frames: Vec<_> = (2..=65).flat_map(frames).collect();
        let batch = Batch::scan(&frames, (0, PUBLISH.id()), (LONGEST_BATCH, 4096), |_, _| true);
        keep(&mut copies, 1, &[1], &fixture);
        copies.keep_batch(2, &batch, &fixture.cx);
        keep(&mut copies, 66, &[66], &fixture);
        [(64, false), (61, true), (3, false)].into_iter().for_each(|(number, all)| copies.release(number, all));
        assert_eq!([0, 62, 64, 66].map(|number| copies.count_after(number)), [4, 3, 2, 0]);
        assert_eq!(bodies(&mut copies), [62, 63, 65, 66].map(|number| (number, vec![number as u8])));

        copies.keep_batch(2, &batch, &fixture.cx);
        (2..=65).rev().for_each(|number| copies.release(number, false));
        assert_eq!((copies.len(), crate::charge::held().buffers), (0, 0));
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
