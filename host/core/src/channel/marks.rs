//! The messages of a channel whose outcome a plugin wants to know. Dropping a mark says that it is lost.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::frame::{Method, flag};
use crate::message::Content;
use crate::policy::{Mark, Outcome};
use crate::returns::Returns;

/// By the client's numbers. The policy bounds how many there are.
#[derive(Default)]
pub struct Marks {
    publishes: BTreeMap<u64, Mark>,
    returns: Returns,
    deliveries: BTreeMap<u64, Mark>,
    /// Some of `deliveries` may have been taken from the client.
    is_stale: bool,
}

impl Marks {
    pub fn add_publish(&mut self, number: u64, mark: Mark, mandatory: Option<&Content>) {
        mandatory.into_iter().for_each(|content| self.returns.expect(number, content));
        self.publishes.insert(number, mark);
    }

    pub fn note_return(&mut self, content: &Content) {
        self.returns.note(content);
    }

    /// For what the client is sent. Without `by_broker`, the proxy does not know the outcome.
    pub fn note_confirm(&mut self, confirm: &Method, by_broker: bool) {
        let (Method::BasicAck { delivery_tag, flags } | Method::BasicNack { delivery_tag, flags }) = *confirm else {
            return;
        };
        let first = if flags & flag::MULTIPLE != 0 { 0 } else { delivery_tag };
        for (number, mark) in self.publishes.extract_if(first..=delivery_tag, |_, _| true) {
            match (self.returns.take(number), confirm) {
                _ if !by_broker => {}
                (true, _) => mark.end(Outcome::Returned),
                (false, Method::BasicAck { .. }) => mark.end(Outcome::Confirmed),
                (false, _) => mark.end(Outcome::Nacked),
            }
        }
    }

    pub fn add_delivery(&mut self, tag: u64, mark: Mark) {
        self.deliveries.insert(tag, mark);
    }

    pub fn take_first_delivery(&mut self, tags: RangeInclusive<u64>) -> Option<(u64, Mark)> {
        self.deliveries.extract_if(tags, |_, _| true).next()
    }

    /// True if that is news, and `drop_stale` is to follow. It is put off, since many such may come in a row.
    pub fn note_stale(&mut self) -> bool {
        !self.deliveries.is_empty() && !std::mem::replace(&mut self.is_stale, true)
    }

    pub fn drop_stale(&mut self, is_held: impl Fn(u64) -> bool) {
        if std::mem::take(&mut self.is_stale) {
            self.deliveries.retain(|&tag, _| is_held(tag));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::policy::Watcher;

    struct Probe(u64, mpsc::Sender<(u64, Outcome)>);

    impl Watcher for Probe {
        fn end(self: Box<Self>, outcome: Outcome) {
            self.1.send((self.0, outcome)).unwrap();
        }
    }

    #[test]
    fn a_confirm_ends_the_marks_that_it_covers() {
        let (mut marks, (sender, outcomes)) = (Marks::default(), mpsc::channel());
        (1..=5).for_each(|number| marks.add_publish(number, Box::new(Probe(number, sender.clone())), None));
        marks.note_confirm(&Method::BasicNack { delivery_tag: 2, flags: 0 }, true);
        marks.note_confirm(&Method::BasicNack { delivery_tag: 3, flags: 0 }, false);
        marks.note_confirm(&Method::BasicAck { delivery_tag: 4, flags: flag::MULTIPLE }, true);
        let expected = [(2, Outcome::Nacked), (1, Outcome::Confirmed), (4, Outcome::Confirmed)];
        assert_eq!((outcomes.try_iter().collect::<Vec<_>>(), marks.publishes.len()), (expected.into(), 1));
    }
}
