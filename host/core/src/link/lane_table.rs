//! A link's channel numbers, and its spare lane.
//!
//! The broker takes longer to start a channel than to handle a short-lived publisher's one message,
//! so while such publishers come and go, one lane is kept open ahead of need.

use std::collections::VecDeque;
use std::time::Duration;

use crate::id::{LaneId, Time};

/// Two closes this near together foretell another client, for whom a spare then waits this long.
const SPARE_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct LaneTable {
    /// By number, from 1.
    by_number: Vec<Option<LaneId>>,
    free_numbers: VecDeque<u16>,
    used: usize,
    owned: usize,
    spare: Option<LaneId>,
    spare_until: Time,
}

impl LaneTable {
    #[inline]
    pub fn get(&self, number: u16) -> Option<LaneId> {
        *self.by_number.get(usize::from(number).checked_sub(1)?)?
    }

    pub fn iter(&self) -> impl Iterator<Item = LaneId> {
        self.by_number.iter().flatten().copied()
    }

    pub fn ids(&self) -> Vec<LaneId> {
        self.iter().collect()
    }

    /// Without the spare.
    pub fn used(&self) -> usize {
        self.used
    }

    /// Those that still have an owner.
    pub fn owned(&self) -> usize {
        self.owned
    }

    pub fn spare(&self) -> Option<LaneId> {
        self.spare
    }

    pub fn spare_until(&self) -> Time {
        self.spare_until
    }

    /// Gives a new lane its number. It is the spare until it is taken.
    pub fn add_spare(&mut self, id: LaneId) -> u16 {
        let number = self.free_numbers.pop_front().unwrap_or_else(|| {
            self.by_number.push(None);
            self.by_number.len() as u16
        });
        self.by_number[usize::from(number - 1)] = Some(id);
        self.spare = Some(id);
        number
    }

    /// The spare counts as used from now on, with an owner or on its way to be closed.
    pub fn take_spare(&mut self, is_owned: bool) {
        self.used += usize::from(self.spare.take().is_some());
        self.owned += usize::from(is_owned);
    }

    pub fn note_detached(&mut self) {
        self.owned -= 1;
    }

    /// A client's lane has closed. True if that calls for a spare.
    pub fn note_close(&mut self, now: Time) -> bool {
        now < std::mem::replace(&mut self.spare_until, now + SPARE_FOR) && self.spare.is_none()
    }

    pub fn remove(&mut self, number: u16) {
        if self.spare == self.get(number) {
            self.take_spare(false);
        }
        self.by_number[usize::from(number - 1)] = None;
        self.free_numbers.push_back(number);
        self.used -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, ms};

    #[test]
    fn the_number_that_has_been_free_longest_is_used_first() {
        let mut table = LaneTable::default();
        let add = |table: &mut LaneTable| {
            let number = table.add_spare(id(1));
            table.take_spare(false);
            number
        };
        assert_eq!([(); 3].map(|()| add(&mut table)), [1, 2, 3]);
        [2, 1].into_iter().for_each(|number| table.remove(number));
        assert_eq!((table.used(), table.get(0), table.get(2)), (1, None, None));
        assert_eq!([(); 3].map(|()| add(&mut table)), [2, 1, 4]);
    }

    #[test]
    fn two_closes_in_a_row_call_for_one_spare() {
        let mut table = LaneTable::default();
        assert_eq!([1000, 1250, 1499].map(|now| table.note_close(ms(now))), [false, false, true]);
        let number = table.add_spare(id(1));
        assert!(!table.note_close(ms(1500)) && table.used() == 0);
        table.remove(number);
        assert_eq!((table.spare(), table.used()), (None, 0));
    }
}
