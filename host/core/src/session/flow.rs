//! The ways in which the proxy makes a client wait, and for how long it has.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::id::{ChannelId, LinkId, Time};
use crate::lazy::Lazy;

#[derive(Debug)]
pub struct Flow {
    /// It has been sent connection.blocked, or would have been.
    blocked: bool,
    /// It is on its pool's list of those that wait for an alarm to end.
    awaits_alarm_end: bool,
    /// The congested link that keeps us from reading.
    stalled_on: Option<LinkId>,
    /// Those whose next message waits for a full link.
    stalled_channels: Lazy<BTreeSet<ChannelId>>,
    /// By a plugin's fault or slowness.
    throttled_until: Time,
    /// When the proxy last stopped making it wait.
    resumed_at: Time,
}

impl Flow {
    pub fn new(now: Time) -> Self {
        Self {
            blocked: false,
            awaits_alarm_end: false,
            stalled_on: None,
            stalled_channels: Lazy::default(),
            throttled_until: Time::ZERO,
            resumed_at: now,
        }
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// True if that is news.
    pub fn block(&mut self) -> bool {
        !std::mem::replace(&mut self.blocked, true)
    }

    /// True if that is news. An alarm that it waits for keeps it blocked.
    pub fn unblock(&mut self) -> bool {
        !self.awaits_alarm_end && std::mem::take(&mut self.blocked)
    }

    pub fn awaits_alarm_end(&self) -> bool {
        self.awaits_alarm_end
    }

    /// True if that is news.
    pub fn await_alarm_end(&mut self) -> bool {
        !std::mem::replace(&mut self.awaits_alarm_end, true)
    }

    pub fn alarm_ended(&mut self) {
        self.awaits_alarm_end = false;
    }

    pub fn stalled_on(&self) -> Option<LinkId> {
        self.stalled_on
    }

    /// True if that is news.
    pub fn stall_on(&mut self, link: LinkId) -> bool {
        self.stalled_on.replace(link) != Some(link)
    }

    pub fn stall_channel(&mut self, channel: ChannelId) {
        self.stalled_channels.insert(channel);
    }

    /// Returns the channels that are to try again.
    pub fn end_stall(&mut self) -> BTreeSet<ChannelId> {
        self.stalled_on = None;
        self.stalled_channels.take()
    }

    /// Zero if it is not throttled.
    #[inline]
    pub fn throttled_until(&self) -> Time {
        self.throttled_until
    }

    pub fn throttle(&mut self, until: Time) {
        self.throttled_until = self.throttled_until.max(until);
    }

    /// True if a throttle has just run out.
    pub fn expire_throttle(&mut self, now: Time) -> bool {
        self.throttled_until <= now && std::mem::take(&mut self.throttled_until) > Time::ZERO
    }

    pub fn note_resumed(&mut self, now: Time) {
        self.resumed_at = now;
    }

    /// The time since `start`, but none from before the proxy last made the client wait.
    pub fn own_time_since(&self, start: Time, now: Time) -> Duration {
        now.saturating_sub(start.max(self.resumed_at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn blocked_and_unblocked_alternate_and_an_alarm_must_end_first() {
        let mut flow = Flow::new(ms(0));
        assert_eq!([flow.unblock(), flow.block(), flow.block()], [false, true, false]);
        flow.await_alarm_end();
        assert!(!flow.unblock());
        flow.alarm_ended();
        assert_eq!([flow.unblock(), flow.unblock()], [true, false]);
    }

    #[test]
    fn the_longer_throttle_counts_and_runs_out_once() {
        let mut flow = Flow::new(ms(0));
        [9, 3].into_iter().for_each(|until| flow.throttle(ms(until)));
        assert_eq!([3, 9, 10].map(|now| flow.expire_throttle(ms(now))), [false, true, false]);
    }

    #[test]
    fn time_that_the_proxy_took_is_not_the_clients() {
        let mut flow = Flow::new(ms(0));
        flow.note_resumed(ms(70));
        assert_eq!([10, 80].map(|start| flow.own_time_since(ms(start), ms(100))), [ms(30), ms(20)]);
    }
}
