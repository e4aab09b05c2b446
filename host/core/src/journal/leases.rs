//! When a client's queues with `x-expires` run out, as far as its own use of them shows.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::id::{Name, Time};

/// Expired ones are looked for whenever there are twice as many as were left, from this many on.
const FEW: usize = 64;

struct Lease {
    length: Duration,
    renewed_at: Time,
    consumers: u32,
}

#[derive(Default)]
pub struct Leases {
    by_queue: BTreeMap<Name, Lease>,
    left_at_last_sweep: usize,
}

impl Leases {
    pub fn declare(&mut self, queue: &[u8], length: Option<Duration>, now: Time) {
        let consumers = self.by_queue.remove(queue).map_or(0, |lease| lease.consumers);
        self.by_queue.extend(length.map(|length| (queue.into(), Lease { length, renewed_at: now, consumers })));
    }

    pub fn renew(&mut self, queue: &[u8], now: Time) {
        self.count_consumers(queue, 0, now);
    }

    pub fn count_consumers(&mut self, queue: &[u8], change: i32, now: Time) {
        if let Some(lease) = self.by_queue.get_mut(queue) {
            (lease.consumers, lease.renewed_at) = (lease.consumers.saturating_add_signed(change), now);
        }
    }

    pub fn remove(&mut self, queue: &[u8]) {
        self.by_queue.remove(queue);
    }

    pub fn is_due_for_sweep(&self) -> bool {
        self.by_queue.len() >= FEW.max(2 * self.left_at_last_sweep)
    }

    pub fn take_expired(&mut self, at: Time) -> Vec<Name> {
        let is_over = |lease: &Lease| lease.consumers == 0 && lease.renewed_at.saturating_add(lease.length) < at;
        let expired = self.by_queue.extract_if(.., |_, lease| is_over(lease)).map(|(queue, _)| queue).collect();
        self.left_at_last_sweep = self.by_queue.len();
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_queue_lives_while_it_is_consumed_and_for_its_time_after_any_use() {
        let mut leases = Leases::default();
        [b"idle", b"used", b"read"].iter().for_each(|queue| leases.declare(*queue, Some(ms(100)), ms(0)));
        leases.renew(b"used", ms(80));
        leases.count_consumers(b"read", 1, ms(0));
        assert_eq!(leases.take_expired(ms(150)), [Name::from(*b"idle")]);
        leases.count_consumers(b"read", -1, ms(900));
        assert_eq!(leases.take_expired(ms(950)), [Name::from(*b"used")]);
        assert_eq!(leases.take_expired(ms(1001)), [Name::from(*b"read")]);
    }
}
