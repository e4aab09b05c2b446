//! The deliveries that a client holds, and its acks, nacks and rejects of them.

use std::ops::RangeInclusive;

use super::carryover::{BrokerTag, Carried, Carryover, Match, Outcome};
use crate::charge::StateCharge;
use crate::close_reason::{Checked, CloseReason};
use crate::fingerprint::Fingerprint;
use crate::frame::{Method, MethodId, code, flag};
use crate::id::{ConsumerId, LaneId, Time};
use crate::ledger::{Ledger, Run, Runs, Side};
use crate::policy::Disposition;
use crate::rabbitmq::errors;

/// More than any prefetch allows one consumer.
const MOST_TRACKED: usize = 65_536;
const FINGERPRINT_BYTES: usize = Runs::<(u64, Fingerprint)>::RUN_BYTES;
const UNCOMMITTED_BYTES: usize = 2 * size_of::<Run>();

/// What the core needs of a basic.deliver or basic.get-ok.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub broker_tag: u64,
    pub consumer: Option<ConsumerId>,
    pub is_get: bool,
    pub no_ack: bool,
    /// Of the message as the broker sent it.
    pub fingerprint: Option<Fingerprint>,
}

/// A basic.ack, basic.nack or basic.reject.
#[derive(Clone, Copy, Debug)]
pub struct Settlement {
    id: MethodId,
    tag: u64,
    flags: u8,
    /// The last tag that the client had been given when it sent this, which is as far as tag 0 reaches.
    last_given: u64,
    /// Its tag was found good, and may since have been settled apart from the rest.
    is_checked: bool,
}

impl Settlement {
    /// Of one delivery, in the client's place.
    pub fn of(tag: u64, disposition: Disposition) -> Self {
        let id = if disposition == Disposition::Ack { MethodId::BASIC_ACK } else { MethodId::BASIC_REJECT };
        Self { id, tag, flags: (disposition == Disposition::Requeue).into(), last_given: tag, is_checked: false }
    }

    pub fn checked(self) -> Self {
        Self { is_checked: true, ..self }
    }

    pub fn tags(self) -> RangeInclusive<u64> {
        match (self.is_multiple(), self.tag) {
            (true, 0) => 0..=self.last_given,
            (true, tag) => 0..=tag,
            (false, tag) => tag..=tag,
        }
    }

    pub fn disposition(self) -> Disposition {
        match self.outcome() {
            Some(Outcome::Acked) => Disposition::Ack,
            Some(Outcome::Discarded) => Disposition::Discard,
            None => Disposition::Requeue,
        }
    }

    #[inline]
    pub fn id(self) -> MethodId {
        self.id
    }

    pub fn method(self) -> Method<'static> {
        self.with_tag(self.tag)
    }

    #[inline]
    fn is_multiple(self) -> bool {
        self.id != MethodId::BASIC_REJECT && self.flags & flag::MULTIPLE != 0
    }

    /// None for a requeue.
    fn outcome(self) -> Option<Outcome> {
        match self.id {
            MethodId::BASIC_ACK => Some(Outcome::Acked),
            MethodId::BASIC_NACK if self.flags & flag::NACK_REQUEUE != 0 => None,
            MethodId::BASIC_REJECT if self.flags & flag::REQUEUE != 0 => None,
            _ => Some(Outcome::Discarded),
        }
    }

    fn of_one(self, delivery_tag: u64) -> Method<'static> {
        let flags = if self.is_multiple() { self.flags & !flag::MULTIPLE } else { self.flags };
        Self { flags, ..self }.with_tag(delivery_tag)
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

/// How a settlement is to be passed on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settling {
    pub in_transaction: bool,
    /// The lane may have earlier deliveries that the client has not been given, which a multiple would cover.
    pub has_gaps: bool,
    pub now: Time,
}

/// What the broker is sent for one settlement.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Settled {
    /// On the channel's lane.
    pub method: Option<Method<'static>>,
    /// Each for one delivery. With no lane, it is the channel's.
    pub singles: Vec<(Option<LaneId>, Method<'static>)>,
}

#[derive(Default)]
pub struct Deliveries {
    /// Those that came in order on the channel's present lane.
    unacked: Ledger,
    /// Of those in `unacked` that are to be recognised after a loss, by the client's tag.
    fingerprints: Runs<(u64, Fingerprint)>,
    /// For `uncommitted`.
    charge: StateCharge,
    carryover: Option<Box<Carryover>>,
    /// Tags up to this one may have been requeued behind the client's back.
    stale_up_to: u64,
    /// The last of the tags that went with a lane, until the client has settled that far. Else 0.
    lost_up_to: u64,
    /// Settled in the open transaction.
    uncommitted: Vec<Run>,
}

crate::lazy::impl_empty!(Deliveries);

impl Deliveries {
    pub fn weight(&self) -> usize {
        let own = self.fingerprints.len() * FINGERPRINT_BYTES + self.uncommitted.len() * UNCOMMITTED_BYTES;
        own + self.unacked.weight() + self.carryover().map_or(0, Carryover::weight)
    }

    pub fn next_tag(&self) -> u64 {
        self.unacked.next()
    }

    /// Returns the client's tag for it.
    #[inline]
    pub fn add(&mut self, arrival: Arrival, lane: LaneId) -> u64 {
        let Arrival { broker_tag, consumer, fingerprint, .. } = arrival;
        if arrival.no_ack {
            return self.unacked.skip();
        }
        if self.unacked.highest_open(Side::Broker) > Some(broker_tag) {
            let tag = self.unacked.skip();
            let carried = Carried { consumer, fingerprint, at: Some((lane, broker_tag)) };
            self.carryover.get_or_insert_default().insert(tag, carried);
            return tag;
        }
        let tag = self.unacked.issue(broker_tag, consumer);
        if let Some(fingerprint) = fingerprint {
            self.fingerprints.push((tag, fingerprint));
        }
        tag
    }

    #[inline]
    pub fn check_size(&self) -> Checked {
        match self.unacked.is_fragmented() {
            true => Err(CloseReason::general(code::PRECONDITION_FAILED, "too many deliveries await their acks")),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn has_room_for_fingerprint(&self) -> bool {
        self.fingerprints.len() + self.carryover().map_or(0, Carryover::size) < MOST_TRACKED
    }

    #[inline]
    pub fn carryover(&self) -> Option<&Carryover> {
        self.carryover.as_deref()
    }

    fn carried(&self) -> impl Iterator<Item = &Carried> {
        self.carryover().into_iter().flat_map(Carryover::held)
    }

    /// The client holds deliveries that the broker may not count against its prefetch.
    #[inline]
    pub fn has_carried(&self) -> bool {
        self.carryover().is_some_and(|carryover| carryover.held().len() > 0)
    }

    /// All that the client holds.
    pub fn unacked(&self) -> u64 {
        self.unacked.open() + self.carryover().map_or(0, |carryover| carryover.held().len() as u64)
    }

    /// How many each consumer keeps from others, in pieces.
    pub fn by_consumer(&self) -> impl Iterator<Item = (Option<ConsumerId>, u64)> {
        let runs = self.unacked.runs().chain(&self.uncommitted).map(|run| (run.consumer, run.len));
        runs.chain(self.carried().map(|carried| (carried.consumer, 1)))
    }

    /// The same for those that the broker has taken back. With `lane`, the channel's, also those that go with it.
    pub fn lost(&self, lane: Option<LaneId>) -> impl Iterator<Item = (Option<ConsumerId>, u64)> {
        let runs = self.unacked.runs().filter(move |_| lane.is_some()).map(|run| (run.consumer, run.len));
        let carried = self.carried().filter(move |it| it.at.is_none_or(|(at, _)| Some(at) == lane));
        runs.chain(carried.map(|carried| (carried.consumer, 1)))
    }

    /// How many of `lost` could be recognised.
    pub fn recognisable(&self, lane: LaneId) -> u64 {
        let carried = self.carried().filter(|it| it.fingerprint.is_some() && it.at.is_none_or(|(at, _)| at == lane));
        (self.fingerprints.len() + carried.count()) as u64
    }

    /// Closing the channel's lane would requeue something.
    pub fn holds_any(&self, lane: LaneId) -> bool {
        !self.unacked.is_empty() || self.has_uncommitted() || self.has_carried_on(lane)
    }

    pub fn has_carried_on(&self, lane: LaneId) -> bool {
        self.carryover().is_some_and(|carryover| carryover.uses(lane))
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
                Some(Settlement { id: method.id(), tag, flags, last_given: self.unacked.last(), is_checked: false })
            }
            _ => None,
        }
    }

    pub fn holds(&self, tag: u64) -> bool {
        self.unacked.contains(Side::Client, tag) || self.carryover().is_some_and(|it| it.contains(tag))
    }

    /// It names a tag that the client may settle.
    pub fn knows(&self, settlement: Settlement) -> bool {
        let Settlement { tag, is_checked, .. } = settlement;
        is_checked || (settlement.is_multiple() && tag == 0) || self.holds(tag) || (1..=self.stale_up_to).contains(&tag)
    }

    /// `settled` is told how many of whose deliveries that ends. Nothing is sent for what has been requeued already.
    #[inline]
    pub fn settle(
        &mut self,
        settlement: Settlement,
        Settling { in_transaction, has_gaps, now }: Settling,
        mut settled: impl FnMut(Option<ConsumerId>, u64),
    ) -> Checked<Settled> {
        let multiple = settlement.is_multiple();
        let everything = multiple && settlement.tag == 0;
        let tag = if everything { settlement.last_given } else { settlement.tag };
        let names_carried = self.carryover().is_some_and(|it| it.contains(tag) || (multiple && it.holds_up_to(tag)));
        // A plugin may have had its last delivery settled ahead of the rest.
        let was_held = multiple && settlement.is_checked && tag > self.stale_up_to;
        let is_stale = !(everything || self.holds(tag) || was_held);
        if is_stale && !(1..=self.stale_up_to).contains(&tag) {
            return Err(errors::unknown_delivery_tag(settlement.id, tag));
        }
        let covers_lost = multiple && self.lost_up_to > 0 && tag >= self.lost_up_to;
        // A transaction that lost one of its acks must not be committed without it.
        if in_transaction && (is_stale || covers_lost || names_carried) {
            let detail = "a delivery was requeued and cannot be part of a transaction";
            return Err(CloseReason::error(code::PRECONDITION_FAILED, settlement.id, detail));
        }
        if covers_lost || tag == self.lost_up_to {
            self.lost_up_to = 0;
        }
        let (is_singly, mut singles) = (multiple && (has_gaps || self.has_carried()), Vec::new());
        if let Some(carryover) = self.carryover.as_mut().filter(|_| names_carried) {
            for (_, Carried { consumer, at, .. }) in carryover.settle(tag, multiple, settlement.outcome(), now) {
                singles.extend(at.map(|(lane, tag)| (Some(lane), settlement.of_one(tag))));
                settled(consumer, 1);
            }
            self.tidy();
        }
        let highest = self.unacked.settle(Side::Client, tag, multiple, |run| {
            if in_transaction {
                self.uncommitted.push(run);
                self.charge.add(UNCOMMITTED_BYTES);
            }
            if is_singly {
                singles.extend(run.tags(Side::Broker).map(|tag| (None, settlement.of_one(tag))));
            }
            settled(run.consumer, run.len);
        });
        self.drop_fingerprints(if multiple { 0 } else { tag }..=tag);
        let method = highest.filter(|_| !is_singly).map(|run| settlement.with_tag(run.last(Side::Broker)));
        Ok(Settled { method, singles })
    }

    #[inline]
    fn drop_fingerprints(&mut self, tags: RangeInclusive<u64>) {
        self.fingerprints.remove_range(|(tag, _)| tag < tags.start(), |(tag, _)| tag <= tags.end());
    }

    fn fingerprint(&self, tag: u64) -> Option<Fingerprint> {
        let (_, (found, fingerprint)) = self.fingerprints.find(|&(earlier, _)| earlier < tag)?;
        (found == tag).then_some(fingerprint)
    }

    fn tidy(&mut self) {
        self.carryover.take_if(|carryover| carryover.size() == 0);
    }

    /// For a message that is marked as redelivered. None if it is new to the client.
    pub fn reattach(&mut self, fingerprint: Fingerprint, at: BrokerTag) -> Option<Match> {
        self.carryover.as_mut()?.reattach(fingerprint, at).inspect(|_| self.tidy())
    }

    pub fn forget_outcomes(&mut self) {
        self.carryover.iter_mut().for_each(|carryover| carryover.forget_outcomes());
        self.tidy();
    }

    /// Returns what the transaction settled.
    pub fn commit(&mut self) -> Vec<Run> {
        self.charge.remove(self.uncommitted.len() * UNCOMMITTED_BYTES);
        std::mem::take(&mut self.uncommitted)
    }

    pub fn roll_back(&mut self) {
        let settled = self.commit();
        self.unacked.restore(settled);
    }

    /// The broker has requeued them all at the client's basic.recover.
    pub fn recover(&mut self) {
        self.unacked.take_all();
        self.drop_fingerprints(0..=u64::MAX);
        (self.stale_up_to, self.lost_up_to, self.carryover) = (self.unacked.last(), 0, None);
    }

    /// Each of the deliveries on the channel's lane could be followed on its own.
    pub fn can_park(&self) -> bool {
        self.unacked() <= MOST_TRACKED as u64 && !self.has_uncommitted()
    }

    /// The channel leaves its lane, which stays open for these to be settled on.
    pub fn park(&mut self, lane: LaneId) {
        let tags: Vec<_> = self.unacked.runs().flat_map(|run| run.tags(Side::Client)).collect();
        self.carry_over(tags, lane);
    }

    /// The broker has requeued all that the channel's lane had, and the client does not know.
    pub fn lose(&mut self, lane: LaneId) {
        self.lost_up_to = self.unacked.highest_open(Side::Client).unwrap_or(self.lost_up_to);
        self.carry_over(self.fingerprints.iter().map(|&(tag, _)| tag).collect(), lane);
        self.lose_parked(lane);
    }

    /// The same for a lane that it has left.
    pub fn lose_parked(&mut self, lane: LaneId) {
        self.carryover.iter_mut().for_each(|carryover| carryover.lose(lane));
        self.stale_up_to = self.unacked.last();
        self.tidy();
    }

    /// Empties the ledger, and keeps these of its tags.
    fn carry_over(&mut self, tags: Vec<u64>, lane: LaneId) {
        for Run { client, broker, consumer, .. } in tags.into_iter().filter_map(|tag| self.unacked.get(tag)) {
            let carried = Carried { consumer, fingerprint: self.fingerprint(client), at: Some((lane, broker)) };
            self.carryover.get_or_insert_default().insert(client, carried);
        }
        self.unacked.take_all();
        self.drop_fingerprints(0..=u64::MAX);
    }

    /// Takes a consumer's deliveries from the client, and returns where the broker has them. With no lane, it is the channel's.
    pub fn take_back(&mut self, consumer: ConsumerId) -> impl Iterator<Item = (Option<LaneId>, u64)> + use<> {
        let runs = self.unacked.take_held_by(consumer);
        runs.iter().for_each(|run| self.drop_fingerprints(run.client..=run.last(Side::Client)));
        self.stale_up_to = self.stale_up_to.max(runs.last().map_or(0, |run| run.last(Side::Client)));
        let carried = self.drop_carried(consumer, |_| true);
        let carried = carried.into_iter().filter_map(|(_, it)| it.at).map(|(lane, tag)| (Some(lane), tag));
        carried.chain(runs.into_iter().flat_map(|run| run.tags(Side::Broker)).map(|tag| (None, tag)))
    }

    /// Its client has been told that the consumer is over, and may drop what it had. So those that come again are shown.
    pub fn forget_lost(&mut self, consumer: ConsumerId) {
        self.drop_carried(consumer, |it| it.at.is_none());
    }

    fn drop_carried(&mut self, consumer: ConsumerId, is_meant: impl Fn(&Carried) -> bool) -> Vec<(u64, Carried)> {
        let dropped =
            self.carryover.as_mut().map(|carryover| carryover.remove_of(consumer, is_meant)).unwrap_or_default();
        self.stale_up_to = self.stale_up_to.max(dropped.last().map_or(0, |&(tag, _)| tag));
        self.tidy();
        dropped
    }
}

/// Writes a basic.deliver or basic.get-ok with another delivery tag.
pub fn retag(payload: &[u8], tag: u64, out: &mut Vec<u8>) {
    out.clear();
    out.extend_from_slice(payload);
    set_tag(out, tag);
}

/// The same in place. `payload` has been parsed.
#[inline]
pub fn set_tag(payload: &mut [u8], tag: u64) {
    const IDS: usize = 4;
    let consumer_tag = if MethodId::of(payload) == MethodId::BASIC_DELIVER { 1 + usize::from(payload[IDS]) } else { 0 };
    payload[IDS + consumer_tag..][..size_of::<u64>()].copy_from_slice(&tag.to_be_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    /// Holding client tags 1 to `count`, which are 101 and so on at the broker, on lane 1.
    fn holding(count: u64) -> Deliveries {
        let mut deliveries = Deliveries::default();
        (1..=count).for_each(|tag| assert_eq!(deliveries.add(arrival(100 + tag, tag % 2), id(1)), tag));
        deliveries
    }

    /// The same with fingerprints, after the loss of that lane.
    fn holding_lost(count: u64) -> Deliveries {
        let mut deliveries = Deliveries::default();
        for tag in 1..=count {
            deliveries.add(Arrival { fingerprint: Some(Fingerprint::numbered(tag)), ..arrival(100 + tag, 0) }, id(1));
        }
        deliveries.lose(id(1));
        deliveries
    }

    fn arrival(broker_tag: u64, consumer: u64) -> Arrival {
        Arrival {
            broker_tag,
            consumer: Some(ConsumerId::after(consumer)),
            is_get: false,
            no_ack: false,
            fingerprint: None,
        }
    }

    fn singles(deliveries: &mut Deliveries, method: Method, has_gaps: bool) -> Vec<(Option<LaneId>, Method<'static>)> {
        let how = Settling { has_gaps, ..Settling::default() };
        let settled = deliveries.settle(deliveries.settlement(method).unwrap(), how, |_, _| ()).unwrap();
        assert_eq!(settled.method, None);
        settled.singles
    }

    #[test]
    fn a_multiple_ack_reaches_reattached_deliveries_and_no_others() {
        let mut deliveries = holding_lost(3);
        for (content, broker_tag) in [(3, 1), (1, 2)] {
            assert_eq!(deliveries.reattach(Fingerprint::numbered(content), (id(2), broker_tag)), Some(Match::Held));
        }
        assert_eq!(deliveries.add(arrival(3, 0), id(2)), 4);
        assert_eq!(singles(&mut deliveries, ack(2, flag::MULTIPLE), false), [(Some(id(2)), ack(2, 0))]);
        let rest = singles(&mut deliveries, ack(4, flag::MULTIPLE), false);
        assert_eq!(rest, [(Some(id(2)), ack(1, 0)), (None, ack(3, 0))]);
        assert_eq!(deliveries.reattach(Fingerprint::numbered(2), (id(2), 4)), Some(Match::Settled(Outcome::Acked)));
        assert!(deliveries.carryover().is_none() && crate::charge::held().state == 0);
    }

    #[test]
    fn a_multiple_ack_passes_over_a_delivery_that_came_earlier_and_was_given_later() {
        let mut deliveries = holding(2);
        assert_eq!(singles(&mut deliveries, ack(1, flag::MULTIPLE), true), [(None, ack(101, 0))]);
        assert_eq!(deliveries.add(arrival(100, 0), id(1)), 3);
        assert_eq!(singles(&mut deliveries, ack(2, flag::MULTIPLE), false), [(None, ack(102, 0))]);
        assert_eq!(singles(&mut deliveries, ack(3, 0), false), [(Some(id(1)), ack(100, 0))]);
    }

    #[test]
    fn parked_deliveries_are_settled_on_their_own_lane() {
        let mut deliveries = holding(1);
        deliveries.park(id(1));
        assert!(deliveries.has_carried_on(id(1)) && !deliveries.holds_any(id(2)));
        assert_eq!(deliveries.lost(Some(id(2))).count(), 0);
        assert_eq!(singles(&mut deliveries, ack(1, 0), false), [(Some(id(1)), ack(101, 0))]);
        assert!(!deliveries.has_carried_on(id(1)));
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
        let settled = deliveries.settle(settlement, Settling { in_transaction, ..Settling::default() }, |_, _| ());
        settled.map(|settled| settled.method).map_err(|reason| reason.reply.text)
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
        deliveries.add(arrival(103, 0), id(1));
        let settled = deliveries.settle(everything, Settling::default(), |_, _| ()).unwrap();
        assert_eq!(settled.method, Some(ack(102, flag::MULTIPLE)));
        assert_eq!(deliveries.unacked(), 1);
    }

    #[test]
    fn a_late_ack_of_a_lost_delivery_is_dropped_and_tags_go_on() {
        let mut deliveries = holding(2);
        deliveries.lose(id(1));
        assert_eq!(deliveries.add(arrival(1, 0), id(2)), 3);
        assert_eq!(settle(&mut deliveries, ack(2, 0), false), Ok(None));
        assert_eq!(settle(&mut deliveries, ack(3, 0), false), Ok(Some(ack(1, 0))));
    }

    #[test]
    fn a_transaction_cannot_settle_a_lost_delivery() {
        for method in [ack(2, 0), ack(3, flag::MULTIPLE)] {
            let mut deliveries = holding(2);
            deliveries.lose(id(1));
            deliveries.add(arrival(1, 0), id(2));
            assert!(settle(&mut deliveries, method, true).unwrap_err().contains("part of a transaction"));
        }
    }

    #[test]
    fn a_rollback_opens_tags_again_and_a_commit_does_not() {
        let mut deliveries = holding(1);
        settle(&mut deliveries, ack(1, 0), true).unwrap();
        assert!(deliveries.holds_any(id(1)) && deliveries.unacked() == 0);
        deliveries.roll_back();
        settle(&mut deliveries, ack(1, 0), true).unwrap();
        assert_eq!((deliveries.commit().len(), deliveries.holds_any(id(1))), (1, false));
    }

    #[test]
    fn taking_back_one_consumers_deliveries_leaves_the_others() {
        let mut deliveries = holding(4);
        assert!(deliveries.take_back(ConsumerId::after(1)).eq([(None, 101), (None, 103)]));
        assert_eq!(settle(&mut deliveries, ack(3, 0), false), Ok(None));
        assert_eq!(settle(&mut deliveries, ack(2, 0), false), Ok(Some(ack(102, 0))));
    }
}
