//! What a client may be shown again after a loss, and which of its settlements a redelivery may stand in for.

use super::incidents::Cause;
use super::oracle::{Delivery, Oracle, Outcome, Ticket};
use crate::Time;

impl Delivery {
    /// A client cannot tell them apart.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        (self.to, self.queue, self.message) == (other.to, other.queue, other.message)
    }
}

impl Oracle {
    /// A settlement has reached the broker for a delivery that its client never saw. True if the client has made
    /// it for an earlier one of that message. Each counts once, or a twin would go unhandled.
    pub fn stand_in(&mut self, serial: usize, outcome: Outcome) -> bool {
        let (earlier, [delivery, ..]) = self.deliveries.split_at_mut(serial) else { unreachable!() };
        let is_owed =
            |it: &&mut Delivery| it.is_twin_of(delivery) && it.asked.contains(&outcome) && !it.is_settled_as_asked;
        let original = earlier.iter_mut().find(is_owed).filter(|_| delivery.is_redelivery && !delivery.received);
        original.map(|original| original.is_settled_as_asked = true).is_some()
    }

    /// An exclusive consumer is attached. In a planned move, another could have started while it held something.
    pub fn check_sole(&mut self, channel: Ticket, tag: &[u8]) {
        let had = |cause| self.channel_had(channel, &[cause], Time::ZERO..=Time::MAX);
        // An empty tag is a new consumer's, and also what basic.get has.
        let holds_any = !tag.is_empty() && self.unsettled(channel).any(|it| it.consumer == tag);
        assert!(
            !holds_any || !had(Cause::HandedOver) || had(Cause::LinkLost),
            "a sole consumer left deliveries behind"
        );
        self.soles.push(channel);
        if self.drained_at.is_some() && self.deliveries.iter().any(|it| it.consumer == tag) {
            self.saw("sole consumer moved");
        }
    }

    /// The deliveries to a channel that the broker awaits a settlement for.
    pub fn unsettled(&self, channel: Ticket) -> impl Iterator<Item = &Delivery> {
        self.deliveries.iter().filter(move |it| it.to == channel && it.outcome.is_none())
    }
}
