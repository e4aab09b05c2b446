//! The bytes that the proxy holds for one client, apart from its socket's.

use crate::charge::ToBrokerCount;
use crate::message::Unfinished;
use crate::settings::Limits;

/// What the sockets at both ends can hold, by Linux's defaults.
const SOCKET_BUFFERS: usize = 10 * 1024 * 1024;

#[derive(Default)]
pub struct Usage {
    backlog: ToBrokerCount,
    /// Publishes that are still arriving.
    unfinished: Unfinished,
    unfinished_count: ToBrokerCount,
    /// What its lanes hold back for a plugin.
    delayed: usize,
    /// The output that its own requests and publishes caused, as opposed to deliveries.
    unread_replies: usize,
}

impl Usage {
    #[inline]
    pub fn backlog(&self) -> usize {
        self.backlog.bytes()
    }

    pub fn unfinished(&self) -> Unfinished {
        self.unfinished
    }

    #[inline]
    pub fn delayed(&self) -> usize {
        self.delayed
    }

    pub fn total(&self) -> usize {
        self.backlog() + self.unfinished.held + self.delayed
    }

    pub fn add_backlog(&mut self, bytes: usize) {
        self.backlog.add(bytes);
    }

    pub fn remove_backlog(&mut self, bytes: usize) {
        self.backlog.remove(bytes);
    }

    pub fn add_unfinished(&mut self, message: Unfinished) {
        self.unfinished.add(message);
        self.unfinished_count.set(self.unfinished.held);
    }

    pub fn remove_unfinished(&mut self, message: Unfinished) {
        self.unfinished.remove(message);
        self.unfinished_count.set(self.unfinished.held);
    }

    pub fn add_delayed(&mut self, bytes: usize) {
        self.delayed += bytes;
    }

    pub fn remove_delayed(&mut self, bytes: usize) {
        self.delayed -= bytes;
    }

    #[inline]
    pub fn add_reply(&mut self, bytes: usize) {
        self.unread_replies += bytes;
    }

    /// Its socket took `count` bytes, of any kind, and has `left` to go.
    pub fn sent(&mut self, count: usize, left: usize) {
        self.unread_replies = self.unread_replies.saturating_sub(count).min(left);
    }

    pub fn has_too_many_replies(&self, limits: &Limits) -> bool {
        self.unread_replies > limits.buffer_per_client
    }

    pub fn unread_replies(&self) -> usize {
        self.unread_replies
    }

    /// Whether the client may be read.
    pub fn has_room(&self, limits: &Limits, is_last_call: bool) -> bool {
        self.backlog() <= limits.buffer_per_client.saturating_add(if is_last_call { SOCKET_BUFFERS } else { 0 })
            && !self.has_too_many_replies(limits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn small(limits: Limits) -> Limits {
        Limits { buffer_per_client: 100, buffer_total: 1000, ..limits }
    }

    #[test]
    fn a_client_with_many_commands_waiting_is_read_only_for_the_last_time() {
        let (mut usage, limits) = (Usage::default(), small(Limits::default()));
        usage.add_backlog(100);
        assert!(usage.has_room(&limits, false));
        usage.add_backlog(1);
        assert!(!usage.has_room(&limits, false) && usage.has_room(&limits, true));
    }

    #[test]
    fn unread_replies_never_exceed_the_output_that_is_left() {
        let (mut usage, limits) = (Usage::default(), small(Limits::default()));
        usage.add_reply(500);
        usage.sent(10, 490);
        assert!(usage.has_too_many_replies(&limits));
        usage.sent(0, 100);
        assert!(!usage.has_too_many_replies(&limits));
    }
}
