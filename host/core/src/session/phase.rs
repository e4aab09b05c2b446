//! Where a client's connection stands between accept and close.

use std::time::Duration;

use crate::id::Time;

/// For a closed client to answer. Closing sooner could reset the socket before it reads why.
const CLOSE_OK_TIMEOUT: Duration = Duration::from_secs(2);
/// For a client that has left to take the rest of its output.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Handshake,
    Open,
    /// The proxy is shutting down, and reads nothing while answers in flight arrive.
    Draining,
    /// Closed by a shutdown. What it sent before it knew is still passed on.
    ClosedByShutdown,
    /// It sent connection.close, and gets close-ok when the broker has all that it sent.
    ClosedByClient,
    /// It was sent connection.close.
    ClosedByProxy,
    /// Nothing more is said. It is forgotten when its socket and its channels are closed.
    Done,
}

impl Phase {
    /// Neither side has closed the connection.
    #[inline]
    pub fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Draining)
    }

    /// It may still be sent answers.
    #[inline]
    pub fn takes_answers(self) -> bool {
        self.is_open() || self == Self::ClosedByClient
    }

    /// Its publishes and acks are still passed on.
    #[inline]
    pub fn has_live_channels(self) -> bool {
        self.is_open() || self == Self::ClosedByShutdown
    }

    pub fn owes_close_ok(self) -> bool {
        matches!(self, Self::ClosedByProxy | Self::ClosedByShutdown)
    }

    /// Libraries stop their heartbeats when they close.
    pub fn expects_heartbeats(self) -> bool {
        !matches!(self, Self::ClosedByClient | Self::ClosedByProxy)
    }
}

/// A phase and its deadline. Phases only move toward `Done`.
#[derive(Debug)]
pub struct Lifecycle {
    phase: Phase,
    deadline: Time,
}

impl Lifecycle {
    pub fn new(handshake_deadline: Time) -> Self {
        Self { phase: Phase::Handshake, deadline: handshake_deadline }
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// While the handshake waits for a broker, the dial's own deadline applies.
    pub fn suspend_deadline(&mut self) {
        self.deadline = Time::MAX;
    }

    pub fn resume_deadline(&mut self, at: Time) {
        self.deadline = self.deadline.min(at);
    }

    pub fn open(&mut self) {
        *self = Self { phase: Phase::Open, deadline: Time::MAX };
    }

    pub fn drain(&mut self, until: Time) {
        *self = Self { phase: Phase::Draining, deadline: until };
    }

    /// Enters one of the phases after a close. True if that ends the client's channels.
    pub fn close(&mut self, phase: Phase, now: Time) -> bool {
        let before = std::mem::replace(&mut self.phase, phase);
        self.deadline = match phase {
            Phase::ClosedByClient => Time::MAX,
            Phase::Done => now + FLUSH_TIMEOUT,
            _ => now + CLOSE_OK_TIMEOUT,
        };
        before.has_live_channels() && !phase.has_live_channels()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    fn open() -> Lifecycle {
        let mut lifecycle = Lifecycle::new(ms(10));
        lifecycle.open();
        lifecycle
    }

    #[test]
    fn channels_end_once_and_outlast_a_close_for_a_shutdown() {
        let mut lifecycle = open();
        lifecycle.drain(ms(5));
        let phases = [Phase::ClosedByShutdown, Phase::ClosedByProxy, Phase::Done];
        assert_eq!(phases.map(|phase| lifecycle.close(phase, ms(0))), [false, true, false]);
        assert!(!Lifecycle::new(ms(10)).close(Phase::ClosedByProxy, ms(0)));
    }

    #[test]
    fn only_a_client_that_waits_for_the_broker_has_no_deadline() {
        for (phase, deadline) in
            [(Phase::ClosedByClient, Time::MAX), (Phase::ClosedByProxy, ms(2001)), (Phase::Done, ms(5001))]
        {
            let mut lifecycle = open();
            lifecycle.close(phase, ms(1));
            assert_eq!(lifecycle.deadline(), deadline, "{phase:?}");
        }
    }

    #[test]
    fn a_handshake_gets_more_time_only_after_waiting_for_the_broker() {
        let mut lifecycle = Lifecycle::new(ms(10));
        lifecycle.resume_deadline(ms(20));
        assert_eq!(lifecycle.deadline(), ms(10));
        lifecycle.suspend_deadline();
        lifecycle.resume_deadline(ms(20));
        assert_eq!(lifecycle.deadline(), ms(20));
    }
}
