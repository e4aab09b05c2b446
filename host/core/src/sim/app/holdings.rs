//! What a client holds, against what the broker has given out.

use super::{App, Channel, Mode};
use crate::Time;

use crate::sim::incidents::Cause::*;
use crate::sim::oracle::{Delivery, Oracle};
use crate::sim::scenario::Telling;

impl Channel {
    fn held<'a>(&'a self, oracle: &'a Oracle) -> impl Iterator<Item = &'a Delivery> {
        self.unacked.values().map(|&serial| &oracle.deliveries[serial])
    }

    /// The proxy follows each of its deliveries through a loss.
    fn is_followed(&self, oracle: &Oracle) -> bool {
        let ends = [Reaped, MessageRejected, Refused, ChannelFailed, OwnError, ConsumerHeld];
        oracle.scenario.terms.reattach
            && self.mode != Mode::Transaction
            && !(self.recovered || self.streams || self.has_lost_consumer)
            && !oracle.channel_had(self.ticket, &ends, Time::ZERO..=Time::MAX)
    }

    fn is_full_for(&self, delivery: &Delivery, oracle: &Oracle) -> bool {
        let held = self.held(oracle).filter(|it| it.consumer == delivery.consumer).count();
        let has_other_limit =
            self.had_global_prefetch || oracle.channel_had(self.ticket, &[PrefetchSet], Time::ZERO..=Time::MAX);
        let prefetch = oracle.consumers.get(&delivery.consumer).map_or(0, |it| it.prefetch);
        held > 0 && (has_other_limit || (1..=held).contains(&prefetch.into()))
    }
}

impl App {
    /// Before the client takes a delivery.
    pub(super) fn check_delivery(&self, channel: &Channel, serial: usize, oracle: &Oracle) {
        let delivery = &oracle.deliveries[serial];
        if delivery.no_ack || !channel.is_followed(oracle) {
            return;
        }
        // On a parked lane's loss the redelivery can come first. So it can on the link that replaces a silent one.
        let has_moved = oracle.channel_had(channel.ticket, &[HandedOver, ConsumersMoved], Time::ZERO..=Time::MAX);
        let is_held = channel.held(oracle).any(|it| it.is_twin_of(delivery));
        let has_twins = oracle.messages[delivery.message].times_stored > 1;
        assert!(
            !is_held || has_twins || has_moved,
            "client {} was given message {} while it held it",
            self.index,
            delivery.message
        );
        let is_exact =
            !channel.had_global_prefetch && !oracle.channel_had(channel.ticket, &[PrefetchSet], Time::ZERO..=Time::MAX);
        // What waits goes ahead of any cancel-ok, and does not wait at all past limits.buffer_per_client.
        let may_overrun = has_moved
            || channel.has_cancelled
            || self.had(&[Shutdown], Time::ZERO..=oracle.now, oracle)
            || oracle.scenario.faults.iter().any(|it| it.cancels_consumers())
            || oracle.scenario.tight_limits
            || oracle.scenario.large_messages;
        assert!(
            !is_exact || may_overrun || !channel.is_full_for(delivery, oracle),
            "client {} holds more than its prefetch",
            self.index
        );
    }

    /// Once the faults have stopped. Says what is amiss.
    pub(super) fn audit_holdings(&self, channel: &Channel, oracle: &Oracle) -> Option<String> {
        let held = |of: &Delivery| channel.held(oracle).filter(|it| it.is_twin_of(of)).count();
        let unsettled = |of: &Delivery| oracle.unsettled(channel.ticket).filter(|it| it.is_twin_of(of)).count();
        let is_missing = |it: &&Delivery| !it.received && unsettled(it) > held(it) && !channel.is_full_for(it, oracle);
        if let Some(delivery) = oracle.unsettled(channel.ticket).find(is_missing) {
            return Some(format!("has not been given message {}, which the broker delivered", delivery.message));
        }
        let must_be_told = oracle.scenario.telling == Telling::Always && channel.is_followed(oracle);
        let gone = channel.held(oracle).find(|it| must_be_told && held(it) > unsettled(it));
        gone.map(|delivery| format!("holds message {}, which the broker has taken back", delivery.message))
    }
}
