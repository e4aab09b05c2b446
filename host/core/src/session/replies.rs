//! A client's requests that have had no reply yet, at addresses which end with its link.

use std::collections::BTreeMap;

use crate::id::{Name, Time};

const MOST_ADDRESSES: usize = 256;

#[derive(Default)]
pub struct AwaitedReplies {
    /// How many, and when the latest was sent.
    by_address: BTreeMap<Name, (u64, Time)>,
    /// The latest of those that there was no room for. They count as unanswered.
    forgotten: Option<Time>,
}

impl AwaitedReplies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }

    pub fn note_request(&mut self, address: &[u8], now: Time) {
        if let Some(awaited) = self.by_address.get_mut(address) {
            *awaited = (awaited.0 + 1, now);
            return;
        }
        if self.by_address.len() >= MOST_ADDRESSES {
            self.forgotten = self.latest(|_| true);
            self.by_address.clear();
        }
        self.by_address.insert(address.into(), (1, now));
    }

    pub fn note_reply(&mut self, address: &[u8]) {
        match self.by_address.get_mut(address) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => _ = self.by_address.remove(address),
        }
    }

    /// When the latest was sent, of those whose address passes `is_meant`.
    pub fn latest(&self, is_meant: impl Fn(&[u8]) -> bool) -> Option<Time> {
        let times = self.by_address.iter().filter(|(address, _)| is_meant(address)).map(|(_, &(_, at))| at);
        times.chain(self.forgotten).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_reply_answers_one_request_at_its_own_address() {
        let mut replies = AwaitedReplies::default();
        [(b"a", 1), (b"a", 2), (b"b", 3)].into_iter().for_each(|(address, at)| replies.note_request(address, ms(at)));
        [b"b", b"b", b"a"].into_iter().for_each(|address| replies.note_reply(address));
        assert_eq!((replies.latest(|_| true), replies.latest(|address| address == b"b")), (Some(ms(2)), None));
        replies.note_reply(b"a");
        assert_eq!(replies.latest(|_| true), None);
    }

    #[test]
    fn past_the_bound_requests_count_as_unanswered() {
        let mut replies = AwaitedReplies::default();
        (0..=MOST_ADDRESSES as u64).for_each(|n| replies.note_request(&n.to_be_bytes(), ms(n)));
        assert_eq!((replies.by_address.len(), replies.latest(|_| false)), (1, Some(ms(255))));
    }
}
