//! A client's requests that have had no reply yet, at addresses which end with its link.

use std::collections::BTreeMap;

use crate::charge::{StateCharge, allocation, tree_entry};
use crate::id::{Name, Time};

const MOST_REQUESTS: usize = 1024;

#[derive(Default)]
pub struct AwaitedReplies {
    /// When each was sent, by its address, its correlation id and a serial number.
    requests: BTreeMap<(Name, Name, u64), Time>,
    last_serial: u64,
    /// The latest of those that there was no room for. They count as unanswered.
    forgotten: Option<Time>,
    charge: StateCharge,
}

fn weight(address: &[u8], id: &[u8]) -> usize {
    tree_entry::<((Name, Name, u64), Time)>() + allocation(address.len()) + allocation(id.len())
}

crate::lazy::impl_empty!(AwaitedReplies);

impl AwaitedReplies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn weight(&self) -> usize {
        self.requests.keys().map(|(address, id, _)| weight(address, id)).sum()
    }

    pub fn forget_all(&mut self) {
        self.forgotten = self.latest(|_| true);
        self.requests.clear();
        self.charge.set(0);
    }

    pub fn note_request(&mut self, address: &[u8], id: &[u8], now: Time) {
        if self.requests.len() >= MOST_REQUESTS {
            self.forget_all();
        }
        self.charge.add(weight(address, id));
        self.last_serial += 1;
        self.requests.insert((address.into(), id.into(), self.last_serial), now);
    }

    /// It answers the latest request with that id, since an earlier one may have been given up long ago.
    /// One that matches none answers a request without an id, as where servers reply with the request's message_id.
    pub fn note_reply(&mut self, address: &[u8], id: &[u8]) {
        let latest = |id: &[u8]| {
            let key = |serial| (Name::from(address), Name::from(id), serial);
            self.requests.range(key(0)..=key(u64::MAX)).next_back().map(|(key, _)| key.clone())
        };
        if let Some(key) = latest(id).or_else(|| latest(b"")) {
            self.requests.remove(&key);
            self.charge.remove(weight(&key.0, &key.1));
        }
    }

    /// When the latest was sent, of those whose address passes `is_meant`.
    pub fn latest(&self, is_meant: impl Fn(&[u8]) -> bool) -> Option<Time> {
        let times = self.requests.iter().filter(|((address, ..), _)| is_meant(address)).map(|(_, &at)| at);
        times.chain(self.forgotten).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_reply_answers_its_own_request_once() {
        let mut replies = AwaitedReplies::default();
        [(b"a", b"1"), (b"a", b"2"), (b"b", b"1")]
            .iter()
            .zip(1..)
            .for_each(|(it, at)| replies.note_request(it.0, it.1, ms(at)));
        [(b"b", b"1"), (b"a", b"2"), (b"a", b"2")].iter().for_each(|it| replies.note_reply(it.0, it.1));
        assert_eq!((replies.latest(|_| true), replies.latest(|address| address == b"b")), (Some(ms(1)), None));
    }

    #[test]
    fn without_ids_later_requests_do_not_keep_a_lost_one_young() {
        let mut replies = AwaitedReplies::default();
        [1, 900].into_iter().for_each(|at| replies.note_request(b"a", b"", ms(at)));
        replies.note_reply(b"a", b"");
        assert_eq!(replies.latest(|_| true), Some(ms(1)));
        replies.note_reply(b"a", b"its message_id");
        assert!(replies.is_empty());
    }

    #[test]
    fn past_the_bound_requests_count_as_unanswered() {
        let mut replies = AwaitedReplies::default();
        (0..=MOST_REQUESTS as u64).for_each(|n| replies.note_request(b"a", b"", ms(n)));
        assert_eq!((replies.requests.len(), replies.latest(|_| false)), (1, Some(ms(1023))));
    }
}
