//! What is counted of one login, exchange or queue.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The upper bounds, in seconds, for the time to a confirm and from a delivery to its ack.
pub const BUCKETS: [f64; 12] = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 1800.0];

#[derive(Clone, Copy)]
pub enum Count {
    Connections,
    Messages,
    Bytes,
    Returned,
    Redelivered,
    Acked,
    Nacked,
    Micros,
}

/// One worker writes it, so it needs no locked instruction.
#[derive(Default)]
pub struct Counts {
    values: [AtomicU64; Count::Micros as usize + 1],
    buckets: [AtomicU64; BUCKETS.len() + 1],
}

#[inline]
fn add(value: &AtomicU64, amount: u64) {
    value.store(value.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Counts {
    #[inline]
    pub fn add(&self, what: Count, amount: u64) {
        add(&self.values[what as usize], amount);
    }

    pub fn get(&self, what: Count) -> u64 {
        self.values[what as usize].load(Relaxed)
    }

    pub fn observe(&self, took: Duration) {
        add(&self.buckets[BUCKETS.partition_point(|&bound| bound < took.as_secs_f64())], 1);
        self.add(Count::Micros, took.as_micros() as u64);
    }

    pub(super) fn totals(&self) -> Totals {
        let [connections, messages, bytes, returned, redelivered, acked, nacked, micros] =
            self.values.each_ref().map(|value| value.load(Relaxed));
        let buckets = self.buckets.each_ref().map(|value| value.load(Relaxed));
        Totals { connections, messages, bytes, returned, redelivered, acked, nacked, micros, buckets }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub connections: u64,
    /// Published to an exchange, or delivered from a queue.
    pub messages: u64,
    pub bytes: u64,
    pub returned: u64,
    pub redelivered: u64,
    /// By the broker for an exchange, and by the consumers for a queue.
    pub acked: u64,
    pub nacked: u64,
    /// The sum of the times in `buckets`.
    pub micros: u64,
    /// Not cumulative. The last is for all that took longer than the last of `BUCKETS`.
    pub buckets: [u64; BUCKETS.len() + 1],
}

impl Totals {
    pub fn timed(&self) -> u64 {
        self.buckets.iter().sum()
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    fn combine(self, other: Self, both: fn(u64, u64) -> u64) -> Self {
        Self {
            connections: both(self.connections, other.connections),
            messages: both(self.messages, other.messages),
            bytes: both(self.bytes, other.bytes),
            returned: both(self.returned, other.returned),
            redelivered: both(self.redelivered, other.redelivered),
            acked: both(self.acked, other.acked),
            nacked: both(self.nacked, other.nacked),
            micros: both(self.micros, other.micros),
            buckets: std::array::from_fn(|at| both(self.buckets[at], other.buckets[at])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_goes_into_the_first_bucket_that_holds_it() {
        let counts = Counts::default();
        [0, 1000, 1001, 7_200_000_000].into_iter().for_each(|micros| counts.observe(Duration::from_micros(micros)));
        let totals = counts.totals();
        assert_eq!((totals.buckets[0], totals.buckets[1], totals.buckets[BUCKETS.len()]), (2, 1, 1));
        assert_eq!((totals.timed(), totals.micros), (4, 7_200_002_001));
        assert_eq!(totals.plus(totals).minus(totals), totals);
    }
}
