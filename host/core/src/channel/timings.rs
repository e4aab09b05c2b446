//! When a channel's open publishes and deliveries were sent, while traffic is being measured.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::charge::{StateCharge, tree_entry};
use crate::id::Time;
use crate::traffic::Counts;

/// More than any prefetch allows. Further messages are not timed.
const MOST: usize = 65_536;

type Start = (Time, Arc<Counts>);

/// By the client's numbers.
#[derive(Default)]
pub struct Timings {
    open: BTreeMap<u64, Start>,
    charge: StateCharge,
}

impl Timings {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn weight(&self) -> usize {
        self.open.len() * tree_entry::<(u64, Start)>()
    }

    pub fn start(&mut self, number: u64, counts: &Arc<Counts>, now: Time) {
        if self.open.len() < MOST {
            self.open.insert(number, (now, counts.clone()));
            self.charge.set(self.weight());
        }
    }

    /// Observes each one's time, and then passes its counts to `also`.
    pub fn end(&mut self, numbers: RangeInclusive<u64>, now: Time, also: impl Fn(&Counts)) {
        for (_, (since, counts)) in self.open.extract_if(numbers, |_, _| true) {
            counts.observe(now - since);
            also(&counts);
        }
        self.charge.set(self.weight());
    }

    pub fn keep_only(&mut self, is_open: impl Fn(u64) -> bool) {
        self.open.retain(|&number, _| is_open(number));
        self.charge.set(self.weight());
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::testing::ms;

    #[test]
    fn each_message_ends_once_and_their_number_is_bounded() {
        let (mut timings, counts, ended) = (Timings::default(), Arc::default(), Cell::new(0));
        (1..=70_000).for_each(|number| timings.start(number, &counts, ms(0)));
        for numbers in [5..=5, 0..=9, 0..=9] {
            timings.end(numbers, ms(1), |_| ended.set(ended.get() + 1));
        }
        assert_eq!((ended.get(), timings.len()), (9, MOST - 9));
        timings.keep_only(|_| false);
        assert_eq!(crate::charge::held().state, 0);
    }
}
