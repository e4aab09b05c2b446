//! The wait of a consumer that the broker has cancelled, until a plugin has had it attached again.

use crate::id::Time;
use crate::rabbitmq::QUEUE_SETTLES_WITHIN;

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    until: Time,
    was_refused: bool,
}

impl Hold {
    pub fn new(until: Time) -> Self {
        Self { until, was_refused: false }
    }

    /// When the client is told.
    pub fn until(&self) -> Time {
        self.until
    }

    /// When a queue that has just been found is to be looked for again. A hold that is nearly over still gets that look.
    pub fn second_look_at(&self, now: Time) -> Time {
        now + QUEUE_SETTLES_WITHIN.min((self.until.max(now) - now) / 2)
    }

    /// A queue was found, but took no consumer. That interrupts the client's other consumers, so the
    /// second time ends the hold.
    pub fn note_refusal(&mut self, now: Time) {
        if std::mem::replace(&mut self.was_refused, true) {
            self.until = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn the_second_look_takes_at_most_half_of_the_time_that_is_left() {
        let hold = Hold::new(ms(60_000));
        assert_eq!([100, 59_800, 60_001].map(|now| hold.second_look_at(ms(now))), [1100, 59_900, 60_001].map(ms));
    }

    #[test]
    fn the_second_refusal_ends_the_hold() {
        let mut hold = Hold::new(ms(60_000));
        hold.note_refusal(ms(2000));
        assert_eq!(hold.until(), ms(60_000));
        hold.note_refusal(ms(4000));
        assert_eq!(hold.until(), ms(4000));
    }
}
