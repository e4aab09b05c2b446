//! When a client's queues with `x-expires` run out.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::id::{Name, Time};

/// Expired ones are looked for whenever there are twice as many as were left, from this many on.
const FEW: usize = 64;

/// How a queue is used, by one client or by all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueUse {
    consumers: u32,
    last_at: Time,
}

impl QueueUse {
    /// After a declare or a get, or with `consumers` more of them.
    pub fn renewed(self, consumers: i32, now: Time) -> Self {
        Self { consumers: self.consumers.saturating_add_signed(consumers), last_at: now }
    }

    pub fn has_consumers(self) -> bool {
        self.consumers > 0
    }

    fn keeps_alive(self, lease: Duration, at: Time) -> bool {
        self.has_consumers() || (self.last_at > Time::ZERO && self.last_at.saturating_add(lease) >= at)
    }
}

#[derive(Default)]
pub struct Leases {
    /// With the client's own use, which others' declares cannot push out of the shared record.
    by_queue: BTreeMap<Name, (Duration, QueueUse)>,
    left_at_last_sweep: usize,
}

impl Leases {
    pub fn declare(&mut self, queue: &[u8], length: Option<Duration>, now: Time) {
        let own = self.by_queue.remove(queue).unwrap_or_default().1.renewed(0, now);
        self.by_queue.extend(length.map(|length| (queue.into(), (length, own))));
    }

    pub fn renew(&mut self, queue: &[u8], consumers: i32, now: Time) {
        self.by_queue.get_mut(queue).into_iter().for_each(|(_, own)| *own = own.renewed(consumers, now));
    }

    pub fn remove(&mut self, queue: &[u8]) {
        self.by_queue.remove(queue);
    }

    pub fn is_due_for_sweep(&self) -> bool {
        self.by_queue.len() >= FEW.max(2 * self.left_at_last_sweep)
    }

    pub fn take_expired(&mut self, at: Time, by_anyone: impl Fn(&[u8]) -> QueueUse) -> Vec<Name> {
        let is_over = |queue: &Name, &mut (length, own): &mut (Duration, QueueUse)| {
            !own.keeps_alive(length, at) && !by_anyone(queue).keeps_alive(length, at)
        };
        let expired = self.by_queue.extract_if(.., is_over).map(|(queue, _)| queue).collect();
        self.left_at_last_sweep = self.by_queue.len();
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_queue_lives_while_anyone_consumes_it_and_for_its_time_after_any_use() {
        let mut leases = Leases::default();
        [b"idle", b"used", b"read", b"lent"].iter().for_each(|queue| leases.declare(*queue, Some(ms(100)), ms(1)));
        let others =
            |queue: &[u8]| if queue == b"lent" { QueueUse::default().renewed(1, ms(1)) } else { QueueUse::default() };
        leases.renew(b"used", 0, ms(80));
        leases.renew(b"read", 1, ms(1));
        assert_eq!(leases.take_expired(ms(150), others), [Name::from(*b"idle")]);
        leases.renew(b"read", -1, ms(900));
        assert_eq!(leases.take_expired(ms(950), others), [Name::from(*b"used")]);
        assert_eq!(leases.take_expired(ms(1001), others), [Name::from(*b"read")]);
    }
}
