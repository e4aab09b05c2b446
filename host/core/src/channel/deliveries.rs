//! The deliveries that a client holds, and its acks, nacks and rejects of them.

use std::collections::VecDeque;

use crate::close_reason::{Checked, CloseReason};
use crate::frame::{Method, MethodId, code, flag};
use crate::id::ConsumerId;
use crate::ledger::{Ledger, Run, Side};
use crate::rabbitmq::errors;

/// What the core needs of a basic.deliver or basic.get-ok.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub broker_tag: u64,
    pub consumer: Option<ConsumerId>,
    pub is_get: bool,
    pub no_ack: bool,
}

/// A basic.ack, basic.nack or basic.reject.
#[derive(Clone, Copy, Debug)]
pub struct Settlement {
    id: MethodId,
    tag: u64,
    flags: u8,
    /// The last tag that the client had been given when it sent this, which is as far as tag 0 reaches.
    last_given: u64,
}

impl Settlement {
    #[inline]
    pub fn id(self) -> MethodId {
        self.id
    }

    pub fn method(self) -> Method<'static> {
        self.with_tag(self.tag)
    }

    #[inline]
    fn with_tag(self, delivery_tag: u64) -> Method<'static> {
        let flags = self.flags;
        match self.id {
            MethodId::BASIC_ACK => Method::BasicAck { delivery_tag, flags },
            MethodId::BASIC_NACK => Method::BasicNack { delivery_tag, flags },
            _ => Method::BasicReject { delivery_tag, flags },
        }
    }
}

#[derive(Default)]
pub struct Deliveries {
    unacked: Ledger,
    /// Tags up to this one may have been requeued behind the client's back.
    stale_up_to: u64,
    /// The last of the tags that went with a lane, until the client has settled that far. Else 0.
    lost_up_to: u64,
    /// Settled in the open transaction.
    uncommitted: Vec<Run>,
}

impl Deliveries {
    pub fn next_tag(&self) -> u64 {
        self.unacked.next()
    }

    /// Returns the client's tag for it.
    #[inline]
    pub fn add(&mut self, arrival: Arrival) -> u64 {
        if arrival.no_ack { self.unacked.skip() } else { self.unacked.issue(arrival.broker_tag, arrival.consumer) }
    }

    #[inline]
    pub fn check_size(&self) -> Checked {
        match self.unacked.is_fragmented() {
            true => Err(CloseReason::general(code::PRECONDITION_FAILED, "too many deliveries await their acks")),
            false => Ok(()),
        }
    }

    pub fn unacked(&self) -> u64 {
        self.unacked.open()
    }

    /// Closing the lane would requeue something.
    pub fn holds_any(&self) -> bool {
        !self.unacked.is_empty() || self.has_uncommitted()
    }

    #[inline]
    pub fn has_uncommitted(&self) -> bool {
        !self.uncommitted.is_empty()
    }

    /// The settlement that the client means by sending `method` now, if it is one.
    #[inline]
    pub fn settlement(&self, method: Method) -> Option<Settlement> {
        match method {
            Method::BasicAck { delivery_tag: tag, flags }
            | Method::BasicNack { delivery_tag: tag, flags }
            | Method::BasicReject { delivery_tag: tag, flags } => {
                Some(Settlement { id: method.id(), tag, flags, last_given: self.unacked.last() })
            }
            _ => None,
        }
    }

    /// Returns the method for the broker, or None if all that it names has been requeued already.
    #[inline]
    pub fn settle(
        &mut self,
        settlement: Settlement,
        in_transaction: bool,
        mut settled: impl FnMut(Run),
    ) -> Checked<Option<Method<'static>>> {
        let multiple = settlement.id != MethodId::BASIC_REJECT && settlement.flags & flag::MULTIPLE != 0;
        let everything = multiple && settlement.tag == 0;
        let tag = if everything { settlement.last_given } else { settlement.tag };
        let is_stale = !everything && !self.unacked.contains(Side::Client, tag);
        if is_stale && !(1..=self.stale_up_to).contains(&tag) {
            return Err(errors::unknown_delivery_tag(settlement.id, tag));
        }
        let covers_lost = multiple && self.lost_up_to > 0 && tag >= self.lost_up_to;
        // A transaction that lost one of its acks must not be committed without it.
        if in_transaction && (is_stale || covers_lost) {
            let detail = "a delivery was requeued and cannot be part of a transaction";
            return Err(CloseReason::error(code::PRECONDITION_FAILED, settlement.id, detail));
        }
        if covers_lost || tag == self.lost_up_to {
            self.lost_up_to = 0;
        }
        let highest = self.unacked.settle(Side::Client, tag, multiple, |run| {
            if in_transaction {
                self.uncommitted.push(run);
            }
            settled(run);
        });
        Ok(highest.map(|run| settlement.with_tag(run.last(Side::Broker))))
    }

    /// Returns what the transaction settled.
    pub fn commit(&mut self) -> Vec<Run> {
        std::mem::take(&mut self.uncommitted)
    }

    pub fn roll_back(&mut self) {
        self.unacked.restore(std::mem::take(&mut self.uncommitted));
    }

    /// The broker has requeued them all at the client's basic.recover.
    pub fn recover(&mut self) {
        self.unacked.take_all();
        (self.stale_up_to, self.lost_up_to) = (self.unacked.last(), 0);
    }

    /// The broker has requeued them all, and the client does not know.
    pub fn lose_all(&mut self) {
        self.lost_up_to = self.unacked.highest_open().unwrap_or(self.lost_up_to);
        self.unacked.take_all();
        self.stale_up_to = self.unacked.last();
    }

    /// Takes a consumer's deliveries from the client, and returns their tags at the broker.
    pub fn take_back(&mut self, consumer: ConsumerId) -> impl Iterator<Item = u64> + use<> {
        let runs: VecDeque<Run> = self.unacked.take_held_by(consumer);
        self.stale_up_to = self.stale_up_to.max(runs.back().map_or(0, |run| run.last(Side::Client)));
        runs.into_iter().flat_map(|run| run.tags(Side::Broker))
    }
}

/// Writes a basic.deliver or basic.get-ok with another delivery tag.
pub fn retag(payload: &[u8], tag: u64, out: &mut Vec<u8>) {
    out.clear();
    if let Ok(mut method) = Method::parse(payload) {
        if let Method::BasicDeliver { delivery_tag, .. } | Method::BasicGetOk { delivery_tag, .. } = &mut method {
            *delivery_tag = tag;
        }
        method.encode(out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Holding client tags 1 to `count`, which are 101 and so on at the broker.
    fn holding(count: u64) -> Deliveries {
        let mut deliveries = Deliveries::default();
        (1..=count).for_each(|tag| assert_eq!(deliveries.add(arrival(100 + tag, tag % 2)), tag));
        deliveries
    }

    fn arrival(broker_tag: u64, consumer: u64) -> Arrival {
        Arrival { broker_tag, consumer: Some(ConsumerId::after(consumer)), is_get: false, no_ack: false }
    }

    fn ack(delivery_tag: u64, flags: u8) -> Method<'static> {
        Method::BasicAck { delivery_tag, flags }
    }

    fn settle(
        deliveries: &mut Deliveries,
        method: Method,
        in_transaction: bool,
    ) -> Result<Option<Method<'static>>, String> {
        let settlement = deliveries.settlement(method).unwrap();
        deliveries.settle(settlement, in_transaction, drop).map_err(|reason| reason.reply.text)
    }

    #[test]
    fn a_settlement_gets_the_brokers_tag_and_counts_once() {
        let mut deliveries = holding(3);
        assert_eq!(settle(&mut deliveries, ack(2, flag::MULTIPLE), false), Ok(Some(ack(102, flag::MULTIPLE))));
        assert_eq!(deliveries.unacked(), 1);
        assert!(settle(&mut deliveries, ack(2, 0), false).unwrap_err().ends_with("unknown delivery tag 2"));
    }

    #[test]
    fn the_requeue_bit_of_a_reject_does_not_mean_multiple() {
        let mut deliveries = holding(3);
        settle(&mut deliveries, Method::BasicReject { delivery_tag: 3, flags: flag::REQUEUE }, false).unwrap();
        assert_eq!(deliveries.unacked(), 2);
    }

    #[test]
    fn tag_zero_reaches_only_what_the_client_had_been_given() {
        let mut deliveries = holding(2);
        let everything = deliveries.settlement(ack(0, flag::MULTIPLE)).unwrap();
        deliveries.add(arrival(103, 0));
        assert_eq!(deliveries.settle(everything, false, drop), Ok(Some(ack(102, flag::MULTIPLE))));
        assert_eq!(deliveries.unacked(), 1);
    }

    #[test]
    fn a_late_ack_of_a_lost_delivery_is_dropped_and_tags_go_on() {
        let mut deliveries = holding(2);
        deliveries.lose_all();
        assert_eq!(deliveries.add(arrival(1, 0)), 3);
        assert_eq!(settle(&mut deliveries, ack(2, 0), false), Ok(None));
        assert_eq!(settle(&mut deliveries, ack(3, 0), false), Ok(Some(ack(1, 0))));
    }

    #[test]
    fn a_transaction_cannot_settle_a_lost_delivery() {
        for method in [ack(2, 0), ack(3, flag::MULTIPLE)] {
            let mut deliveries = holding(2);
            deliveries.lose_all();
            deliveries.add(arrival(1, 0));
            assert!(settle(&mut deliveries, method, true).unwrap_err().contains("part of a transaction"));
        }
    }

    #[test]
    fn a_rollback_opens_tags_again_and_a_commit_does_not() {
        let mut deliveries = holding(1);
        settle(&mut deliveries, ack(1, 0), true).unwrap();
        assert!(deliveries.holds_any() && deliveries.unacked() == 0);
        deliveries.roll_back();
        settle(&mut deliveries, ack(1, 0), true).unwrap();
        assert_eq!((deliveries.commit().len(), deliveries.holds_any()), (1, false));
    }

    #[test]
    fn taking_back_one_consumers_deliveries_leaves_the_others() {
        let mut deliveries = holding(4);
        assert!(deliveries.take_back(ConsumerId::after(1)).eq([101, 103]));
        assert_eq!(settle(&mut deliveries, ack(3, 0), false), Ok(None));
        assert_eq!(settle(&mut deliveries, ack(2, 0), false), Ok(Some(ack(102, 0))));
    }
}
