//! Deliveries that wait for room in a prefetch, part of which is taken by what the client held before a
//! loss or a move. The broker does not count that part.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::id::ConsumerId;
use crate::message::Message;

/// What decides the room of all of a channel's consumers at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Conditions {
    pub is_forced: bool,
    /// The lane is open, and the channel is not winding down.
    pub may_deliver: bool,
    pub has_carried: bool,
    pub global_prefetch: u16,
}

#[derive(Default)]
pub struct Surplus {
    /// Each consumer has its own order, so that none holds up another.
    by_consumer: BTreeMap<ConsumerId, VecDeque<Box<Message>>>,
    /// Those of them that may have room. The rest had none under `conditions`.
    unchecked: BTreeSet<ConsumerId>,
    conditions: Option<Conditions>,
    bytes: usize,
    was_used: bool,
}

crate::lazy::impl_empty!(Surplus);

impl Surplus {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_consumer.is_empty()
    }

    /// Deliveries on this lane may have been passed on out of order.
    #[inline]
    pub fn was_used(&self) -> bool {
        self.was_used
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_any_for(&self, consumer: ConsumerId) -> bool {
        self.by_consumer.contains_key(&consumer)
    }

    pub fn push(&mut self, consumer: ConsumerId, message: Box<Message>) {
        (self.bytes, self.was_used) = (self.bytes + message.weight(), true);
        self.unchecked.insert(consumer);
        self.by_consumer.entry(consumer).or_default().push_back(message);
    }

    /// The consumer holds less than it did, or has ended.
    #[inline]
    pub fn review(&mut self, consumer: Option<ConsumerId>) {
        self.unchecked.extend(consumer.filter(|&consumer| self.has_any_for(consumer)));
    }

    pub fn review_all(&mut self) {
        self.conditions = None;
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.by_consumer.values().flatten().map(|message| message.recount()).sum()
    }

    /// The oldest message of the first consumer that has room.
    pub fn pop(&mut self, conditions: Conditions, has_room: impl Fn(ConsumerId) -> bool) -> Option<Box<Message>> {
        if self.conditions.replace(conditions) != Some(conditions) {
            self.unchecked = self.by_consumer.keys().copied().collect();
        }
        while self.unchecked.first().is_some_and(|&consumer| !has_room(consumer)) {
            self.unchecked.pop_first();
        }
        #[cfg(test)]
        assert!(
            !self.unchecked.is_empty() || !self.by_consumer.keys().take(20).any(|&it| has_room(it)),
            "room went unseen"
        );
        let consumer = *self.unchecked.first()?;
        let messages = self.by_consumer.get_mut(&consumer)?;
        let message = messages.pop_front()?;
        if messages.is_empty() {
            self.unchecked.remove(&consumer);
            self.by_consumer.remove(&consumer);
        }
        self.bytes -= message.weight();
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Content;

    #[test]
    fn a_consumer_without_room_holds_up_no_other() {
        let (mut surplus, [full, free]) = (Surplus::default(), [0, 1].map(ConsumerId::after));
        for (consumer, method) in [(full, 1), (free, 2), (free, 3)] {
            surplus.push(consumer, Content::new(&[method], &[], &[]).into_owned());
        }
        let mut pop = |also: bool| {
            surplus
                .pop(Conditions { is_forced: also, may_deliver: true, has_carried: true, global_prefetch: 0 }, |it| {
                    also || it == free
                })
                .map(|it| it.method()[0])
        };
        assert_eq!([pop(false), pop(false), pop(false), pop(true)], [Some(2), Some(3), None, Some(1)]);
        assert!(surplus.is_empty() && surplus.bytes() == 0 && surplus.was_used());
    }
}
