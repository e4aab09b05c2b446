//! The bytes that the proxy holds for one client, apart from its socket's.

use crate::charge::BacklogCount;
use crate::message::Unfinished;
use crate::settings::Limits;

/// What the sockets at both ends can hold, by Linux's defaults.
const SOCKET_BUFFERS: usize = 10 * 1024 * 1024;

#[derive(Default)]
pub struct Usage {
    backlog: BacklogCount,
    /// Publishes that are still arriving.
    unfinished: Unfinished,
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

    pub fn unfinished_mut(&mut self) -> &mut Unfinished {
        &mut self.unfinished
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

    /// Whether the client may be read. `share` is what memory allows it.
    pub fn has_room(&self, limits: &Limits, is_last_call: bool, share: usize) -> bool {
        self.backlog() <= limits.buffer_per_client.saturating_add(if is_last_call { SOCKET_BUFFERS } else { 0 })
            && self.unread_replies <= limits.buffer_per_client.min(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn small(limits: Limits) -> Limits {
        Limits { buffer_per_client: 100, buffer_total: 1000, ..limits }
    }

    #[test]
    fn a_client_is_not_read_with_many_commands_waiting_or_more_replies_than_its_share() {
        let (mut usage, limits) = (Usage::default(), small(Limits::default()));
        usage.add_backlog(100);
        usage.add_reply(50);
        assert!(usage.has_room(&limits, false, 50) && !usage.has_room(&limits, false, 49));
        usage.add_backlog(1);
        assert!(!usage.has_room(&limits, false, 50) && usage.has_room(&limits, true, 50));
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
