//! A broker-side channel. It serves one client channel from its open to its close.
//!
//! The broker drops what it has buffered of a burst when a channel closes, so after a burst the lane
//! lingers. Its client waits for that only if the close has something to requeue or delete, or the
//! broker allows few channels.

use std::time::Duration;

use super::delayed::Delayed;
use super::pending::{Pending, Requester};
use crate::charge::StateCharge;
use crate::frame::{Method, MethodId};
use crate::id::{ChannelId, ClientId, LinkId, Name, Time};
use crate::message::Assembly;
use crate::policy::ChannelMode;
use crate::rabbitmq::qos::Qos;
use crate::rabbitmq::{BURST_GAP, FLUSH_TIME, REOPEN_AFTER_NACK, SHORT_FLUSH_TIME, UNBUFFERED_COMMANDS};

/// For answers before a close, and for the broker's close-ok after a crossing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// For confirms to arrive before a move, after which they are nacked.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Channel(ChannelId),
    /// The channel has moved on. The lane stays open for deliveries that its client holds, or publishes that it may buffer.
    Parked(ChannelId),
    Replay(ClientId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LaneState {
    Open,
    /// Closing: waits for answers, until this time.
    Settling(Time),
    /// Closing: waits for its last fence.
    Fencing(Time),
    /// Closing: left open so that the broker can pass on what it has buffered.
    Lingering(Time),
    /// We have sent channel.close.
    Closing,
    /// The broker's close crossed ours. We hold our close-ok for its, until this time.
    Crossed(Time),
    /// Being removed.
    Ended,
}

/// What a closing lane needs to know of its channel and link.
#[derive(Clone, Copy, Debug, Default)]
pub struct CloseFacts {
    pub awaits_confirms: bool,
    /// The link's end deletes something, or the broker allows few channels.
    pub is_urgent: bool,
    pub link_is_blocked: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CloseStep {
    WaitForBroker,
    WaitUntil(Time),
    /// Cancel these consumers, which also flushes their acks, and fence.
    Flush(Vec<Name>, Time),
    /// Its owner need not wait for the rest.
    LingerAlone(Time),
    SendClose,
    /// The broker's close-ok after a crossing is not coming.
    Finish,
}

pub struct Lane {
    link: LinkId,
    number: u16,
    owner: Option<Owner>,
    state: LaneState,
    mode: ChannelMode,
    qos: Qos,
    pending: Pending,
    delayed: Delayed,
    assembly: Option<Box<Assembly>>,
    last_publish_number: u64,
    settlement_burst: u32,
    settled_at: Time,
    /// When its channel stops waiting for confirms in order to move.
    move_deadline: Option<Time>,
    /// From when its channel would rather publish on a new lane, because the broker nacked on this one.
    reopen_at: Time,
    ever_acked: bool,
    /// Closing it will requeue something.
    holds_deliveries: bool,
    /// Before its close or, while it is parked, before its next settlement.
    consumers_to_cancel: Vec<Name>,
    charge: StateCharge,
}

impl Lane {
    /// With its unanswered requests, its timer and its places in two tables.
    pub const WEIGHT: usize = size_of::<Self>() + 384;
    /// For the moment at which channel.open is sent.
    pub fn new(link: LinkId, number: u16) -> Self {
        let mut pending = Pending::default();
        pending.expect(MethodId::CHANNEL_OPEN_OK, Requester::Lane);
        Self {
            link,
            number,
            owner: None,
            state: LaneState::Open,
            mode: ChannelMode::Plain,
            qos: Qos::default(),
            pending,
            delayed: Delayed::default(),
            assembly: None,
            last_publish_number: 0,
            settlement_burst: 0,
            settled_at: Time::ZERO,
            move_deadline: None,
            reopen_at: Time::MAX,
            ever_acked: false,
            holds_deliveries: false,
            consumers_to_cancel: Vec::new(),
            charge: StateCharge::of(Self::WEIGHT),
        }
    }

    #[inline]
    pub fn link(&self) -> LinkId {
        self.link
    }

    #[inline]
    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn owner(&self) -> Option<Owner> {
        self.owner
    }

    #[inline]
    pub fn channel(&self) -> Option<ChannelId> {
        match self.owner {
            Some(Owner::Channel(channel)) => Some(channel),
            _ => None,
        }
    }

    pub fn parked_for(&self) -> Option<ChannelId> {
        if let Some(Owner::Parked(channel)) = self.owner { Some(channel) } else { None }
    }

    /// Between `Owner::Channel` and `Owner::Parked`.
    pub fn set_parked(&mut self, is_parked: bool) {
        if let Some(channel) = self.channel().or(self.parked_for()) {
            self.replace_owner(Some(if is_parked { Owner::Parked(channel) } else { Owner::Channel(channel) }));
        }
    }

    /// Enough publishes without confirms to have been buffered for a queue that pauses.
    pub fn has_had_many_unconfirmed(&self) -> bool {
        self.pending.published() - self.last_publish_number > UNBUFFERED_COMMANDS.into()
    }

    pub(super) fn replace_owner(&mut self, owner: Option<Owner>) -> Option<Owner> {
        let before = std::mem::replace(&mut self.owner, owner);
        self.charge.set(self.state_weight());
        before
    }

    pub fn is_open(&self) -> bool {
        self.state == LaneState::Open
    }

    /// Nothing is sent on a lane after its close.
    #[inline]
    pub(super) fn takes_frames(&self) -> bool {
        !matches!(self.state, LaneState::Closing | LaneState::Crossed(_) | LaneState::Ended)
    }

    #[inline]
    pub fn mode(&self) -> ChannelMode {
        self.mode
    }

    pub fn set_mode(&mut self, mode: ChannelMode) {
        self.mode = mode;
    }

    pub fn qos_mut(&mut self) -> &mut Qos {
        &mut self.qos
    }

    #[inline]
    pub fn pending(&self) -> &Pending {
        &self.pending
    }

    #[inline]
    pub fn pending_mut(&mut self) -> &mut Pending {
        &mut self.pending
    }

    #[inline]
    pub fn delayed(&self) -> &Delayed {
        &self.delayed
    }

    pub fn delayed_mut(&mut self) -> &mut Delayed {
        &mut self.delayed
    }

    #[inline]
    pub fn is_assembling(&self) -> bool {
        self.assembly.is_some()
    }

    /// The message that is arriving. `Links` keeps count of these.
    pub(super) fn assembly_mut(&mut self) -> &mut Option<Box<Assembly>> {
        &mut self.assembly
    }

    #[cfg(test)]
    pub fn assembly(&self) -> Option<&Assembly> {
        self.assembly.as_deref()
    }

    /// A channel pays for its lane ahead of need, so that it is refused when it opens and not when it is used.
    pub fn state_weight(&self) -> usize {
        if self.channel().is_some() { 0 } else { Self::WEIGHT }
    }

    /// False if the request must not be sent.
    pub(super) fn note_request(&mut self, method: &Method, requester: Requester) -> bool {
        let answer = method.id().answer().filter(|_| self.takes_frames());
        answer.map(|answer| self.pending.expect(answer, requester)).is_some()
    }

    /// False if the settlement must not be sent.
    #[inline]
    pub(super) fn note_settlement(&mut self, now: Time) -> bool {
        if self.takes_frames() {
            let continues = now.saturating_sub(self.settled_at) < BURST_GAP;
            self.settlement_burst = if continues { self.settlement_burst.saturating_add(1) } else { 1 };
            self.settled_at = now;
        }
        self.takes_frames()
    }

    /// The number by which the broker will confirm the next publish.
    #[inline]
    pub fn take_publish_number(&mut self) -> u64 {
        self.last_publish_number += 1;
        self.last_publish_number
    }

    #[inline]
    pub fn note_confirm(&mut self, ack: bool, now: Time) {
        self.ever_acked |= ack;
        if !ack {
            self.reopen_at = self.reopen_at.min(now + REOPEN_AFTER_NACK);
        }
    }

    /// A new lane may fare better than this one, on which the broker has nacked.
    #[inline]
    pub fn is_due_for_reopening(&self, now: Time) -> bool {
        now >= self.reopen_at
    }

    pub fn has_ever_acked(&self) -> bool {
        self.ever_acked
    }

    /// Its channel waits to leave it.
    pub fn start_move(&mut self, now: Time) {
        self.move_deadline.get_or_insert(now + MOVE_TIMEOUT);
    }

    #[inline]
    pub fn is_move_overdue(&self, now: Time) -> bool {
        self.move_deadline.is_some_and(|deadline| now >= deadline)
    }

    pub fn leave_consumers(&mut self, tags: Vec<Name>) {
        self.consumers_to_cancel = tags;
    }

    pub fn take_left_consumers(&mut self) -> Vec<Name> {
        if self.parked_for().is_some() { std::mem::take(&mut self.consumers_to_cancel) } else { Vec::new() }
    }

    pub fn cancel_move(&mut self) {
        self.move_deadline = None;
    }

    pub fn is_being_left(&self) -> bool {
        self.move_deadline.is_some()
    }

    pub fn note_held_delivery(&mut self) {
        self.holds_deliveries = true;
    }

    /// Its link could be closed without dropping anything of this lane's own.
    pub fn is_quiet(&self, awaits_confirms: bool, now: Time) -> bool {
        self.is_open()
            && self.pending.is_empty()
            && self.delayed.is_empty()
            && !self.may_buffer_publishes(awaits_confirms, now)
    }

    fn may_buffer_publishes(&self, awaits_confirms: bool, now: Time) -> bool {
        let all_confirmed = self.mode == ChannelMode::Confirm && !awaits_confirms;
        self.mode != ChannelMode::Transaction && !all_confirmed && self.pending.has_recent_burst(now)
    }

    pub fn may_buffer_settlements(&self, now: Time) -> bool {
        self.mode != ChannelMode::Transaction
            && self.settlement_burst > UNBUFFERED_COMMANDS
            && now < self.settled_at + BURST_GAP
    }

    /// False if its one close has begun already.
    pub(super) fn start_close(&mut self, consumers: Vec<Name>, holds_deliveries: bool, now: Time) -> bool {
        let was_open = self.is_open();
        if was_open {
            (self.state, self.consumers_to_cancel) = (LaneState::Settling(now + ANSWER_TIMEOUT), consumers);
            self.holds_deliveries |= holds_deliveries;
        }
        was_open
    }

    pub(super) fn advance_close(&mut self, facts: CloseFacts, now: Time) -> CloseStep {
        let is_asking = self.pending.is_asking();
        let had_burst = self.may_buffer_publishes(facts.awaits_confirms, now) || self.may_buffer_settlements(now);
        match self.state {
            LaneState::Open | LaneState::Closing | LaneState::Ended => CloseStep::WaitForBroker,
            LaneState::Settling(until) if is_asking && now < until => CloseStep::WaitUntil(until),
            LaneState::Settling(_) if had_burst && !is_asking => {
                self.state = LaneState::Fencing(now + ANSWER_TIMEOUT);
                CloseStep::Flush(std::mem::take(&mut self.consumers_to_cancel), now + ANSWER_TIMEOUT)
            }
            LaneState::Fencing(_) if self.pending.is_empty() => {
                let owner_waits = self.holds_deliveries || facts.is_urgent;
                let until = now + if owner_waits { SHORT_FLUSH_TIME } else { FLUSH_TIME };
                self.state = LaneState::Lingering(until);
                if owner_waits { CloseStep::WaitUntil(until) } else { CloseStep::LingerAlone(until) }
            }
            // A slow broker gets as long as it needs for publishes; heartbeats bound that wait.
            LaneState::Fencing(_) if self.pending.unfenced() > 0 => CloseStep::WaitForBroker,
            LaneState::Fencing(until) | LaneState::Lingering(until) | LaneState::Crossed(until) if now < until => {
                CloseStep::WaitUntil(until)
            }
            LaneState::Settling(_) | LaneState::Fencing(_) | LaneState::Lingering(_) => {
                self.state = LaneState::Closing;
                CloseStep::SendClose
            }
            LaneState::Crossed(_) if facts.link_is_blocked => CloseStep::WaitUntil(now + FLUSH_TIME),
            LaneState::Crossed(_) => CloseStep::Finish,
        }
    }

    pub fn awaits_close_ok(&self) -> bool {
        self.state == LaneState::Closing || self.is_crossed()
    }

    pub fn is_crossed(&self) -> bool {
        matches!(self.state, LaneState::Crossed(_))
    }

    /// Returns until when the broker's close-ok is awaited.
    pub(super) fn cross(&mut self, now: Time) -> Time {
        self.state = LaneState::Crossed(now + ANSWER_TIMEOUT);
        now + ANSWER_TIMEOUT
    }

    /// Stops all sending on it.
    pub fn end(&mut self) {
        self.state = LaneState::Ended;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rabbitmq::FENCE;
    use crate::testing::{declare, id, ms};

    fn open() -> Lane {
        let mut lane = Lane::new(id(1), 1);
        lane.pending.take_answer(MethodId::CHANNEL_OPEN_OK, ms(0));
        lane
    }

    fn step(lane: &mut Lane, now: u64) -> CloseStep {
        lane.advance_close(CloseFacts::default(), ms(now))
    }

    #[test]
    fn it_is_closed_once_and_takes_nothing_after_that() {
        let mut lane = open();
        assert!(lane.start_close(Vec::new(), false, ms(0)) && !lane.start_close(Vec::new(), false, ms(0)));
        assert_eq!([step(&mut lane, 0), step(&mut lane, 0)], [CloseStep::SendClose, CloseStep::WaitForBroker]);
        assert!(!lane.note_request(&FENCE, Requester::Lane) && !lane.note_settlement(ms(0)));
    }

    #[test]
    fn a_close_waits_for_the_answer_to_a_request() {
        let mut lane = open();
        lane.note_request(&declare("q", 0), Requester::Client);
        lane.start_close(Vec::new(), false, ms(0));
        assert_eq!(
            [1, 30_000].map(|now| step(&mut lane, now)),
            [CloseStep::WaitUntil(ms(30_000)), CloseStep::SendClose]
        );
    }

    #[test]
    fn after_a_burst_it_lingers_and_its_owner_waits_only_for_a_requeue() {
        for (holds_deliveries, lingers) in
            [(true, CloseStep::WaitUntil(ms(250))), (false, CloseStep::LingerAlone(ms(1000)))]
        {
            let mut lane = open();
            (0..=UNBUFFERED_COMMANDS).for_each(|_| assert!(lane.note_settlement(ms(0))));
            lane.start_close(vec![Name::default()], holds_deliveries, ms(0));
            assert_eq!(step(&mut lane, 0), CloseStep::Flush(vec![Name::default()], ANSWER_TIMEOUT));
            assert_eq!([0, 1000].map(|now| step(&mut lane, now)), [lingers, CloseStep::SendClose]);
        }
    }

    #[test]
    fn a_crossed_close_is_not_given_up_while_the_broker_does_not_read() {
        let mut lane = open();
        let (until, blocked) = (lane.cross(ms(0)), CloseFacts { link_is_blocked: true, ..CloseFacts::default() });
        assert_eq!(lane.advance_close(blocked, until), CloseStep::WaitUntil(until + FLUSH_TIME));
        assert_eq!(lane.advance_close(CloseFacts::default(), until), CloseStep::Finish);
    }
}
