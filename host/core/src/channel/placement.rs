//! Which link a channel belongs on. A shared link carries only what cannot harm its other users.

use std::time::Duration;

use super::{Mode, hazard};
use crate::client::Notice;
use crate::frame::{Method, MethodId, code, flag};
use crate::link::{Class, Owner, Role};
use crate::policy::QueueTraits;
use crate::pool::Shape;
use crate::timers::Timer;
use crate::{ChannelId, ClientId, Core, LaneId, Policy, Time, Work};

/// The pseudo-queue of direct reply-to, and the start of its addresses.
pub const REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";
/// Long enough for a client's burst of declares to need one move.
const PASSING_PIN: Duration = Duration::from_secs(1);
/// Long enough for an application's retry, which is then to meet its error alone.
const SUSPECT_PIN: Duration = Duration::from_secs(60);
/// For confirms to arrive before a move, after which they are nacked.
const MOVE_WAIT: Duration = Duration::from_secs(30);

/// Why a channel needs its client's private link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    Consume,
    Get,
    Transaction,
    Exclusive,
    ReplyTo,
    /// An updated secret, or more exclusive queues than the journal holds.
    Connection,
    UntriedDeclare,
    Delete,
    /// A shared link was closed for a mistake that may have been this channel's.
    Suspect,
    Unusual,
}

impl Pin {
    pub fn label(self) -> &'static str {
        match self {
            Self::Consume => "consume",
            Self::Get => "get",
            Self::Transaction => "transaction",
            Self::Exclusive => "exclusive",
            Self::ReplyTo => "reply_to",
            Self::Connection => "connection",
            Self::UntriedDeclare => "untried_declare",
            Self::Delete => "delete",
            Self::Suspect => "suspect",
            Self::Unusual => "unusual",
        }
    }

    /// Otherwise it leaves nothing behind on the link.
    pub fn lasts(self) -> bool {
        !matches!(self, Self::UntriedDeclare | Self::Delete | Self::Suspect | Self::Unusual)
    }
}

impl<P: Policy> Core<P> {
    pub(super) fn pin_for(&self, id: ChannelId, method: Method) -> Option<Pin> {
        let channel = &self.census.channels[id];
        let client = &self.census.clients[channel.client];
        if let Some(queue) = method.queue() {
            if queue.starts_with(REPLY_TO) {
                return Some(Pin::ReplyTo);
            }
            if client.journal.as_ref().is_some_and(|journal| journal.traits(queue).exclusive) {
                return Some(Pin::Exclusive);
            }
            // The broker strips these, so the name could stand for any of the above.
            if queue.iter().any(|byte| matches!(byte, b'\r' | b'\n')) {
                return Some(Pin::Exclusive);
            }
        }
        match method {
            Method::QueueDeclare { flags, .. } if flags & flag::QUEUE_EXCLUSIVE != 0 => Some(Pin::Exclusive),
            _ if hazard::names_unquotable(&client.info, method) => Some(Pin::Unusual),
            Method::QueueDeclare { .. } | Method::ExchangeDeclare { .. } => {
                let untried = |shape| client.pool.is_none_or(|pool| !self.pools[pool].has_tried(&shape));
                Shape::of(method).is_some_and(untried).then_some(Pin::UntriedDeclare)
            }
            Method::QueueBind { .. }
            | Method::ExchangeBind { .. }
            | Method::BasicQos { .. }
            | Method::ConfirmSelect { .. }
            | Method::ChannelFlow { .. }
            | Method::AccessRequest { .. } => None,
            Method::BasicCancel { .. } if channel.side_lane.is_some() => None,
            Method::BasicConsume { queue, flags, arguments, .. }
                if self.may_share_consumer(id, queue, flags, arguments.0) =>
            {
                None
            }
            Method::BasicConsume { .. } | Method::BasicRecover { .. } => Some(Pin::Consume),
            Method::BasicGet { .. } => Some(Pin::Get),
            Method::TxSelect {} => Some(Pin::Transaction),
            Method::QueueDelete { .. }
            | Method::QueuePurge { .. }
            | Method::QueueUnbind { .. }
            | Method::ExchangeDelete { .. }
            | Method::ExchangeUnbind { .. } => Some(Pin::Delete),
            _ => Some(Pin::Unusual),
        }
    }

    /// Its prefetch bounds what it can be sent, the broker has nothing to choke on, and its queue would
    /// outlive a move to a private link.
    fn may_share_consumer(&self, id: ChannelId, queue: &[u8], flags: u8, arguments: &[u8]) -> bool {
        let channel = &self.census.channels[id];
        self.settings.pool.share_consumers
            && channel.pin != Some(Pin::Suspect)
            && !hazard::is_unquotable(&self.census.clients[channel.client].info, [queue])
            && self.queue_traits(channel.client, queue) == QueueTraits::default()
            && (channel.side_lane.is_some() || !channel.pin.is_some_and(Pin::lasts))
            && flags & flag::CONSUME_NO_ACK == 0
            && arguments.is_empty()
            && channel.qos.per_consumer > 0
            && channel.qos.global == 0
    }

    pub(crate) fn pin(&mut self, id: ChannelId, pin: Pin) {
        let channel = &mut self.census.channels[id];
        if channel.pin.is_some_and(Pin::lasts) {
            return;
        }
        let still_suspect = channel.pin == Some(Pin::Suspect) && !pin.lasts();
        let pin = if still_suspect { Pin::Suspect } else { pin };
        if channel.pin.replace(pin) != Some(pin) {
            self.shared.metrics.pins.with_label_values(&[pin.label()]).inc();
        }
        channel.pinned_until = match pin {
            _ if still_suspect => channel.pinned_until.max(self.now + PASSING_PIN),
            Pin::Suspect => self.now + SUSPECT_PIN,
            _ if pin.lasts() => Time::MAX,
            _ => self.now + PASSING_PIN,
        };
        self.timers.arm(Timer::Channel(id), channel.pinned_until);
    }

    pub(crate) fn pin_all(&mut self, client: ClientId, pin: Pin) {
        for channel in self.census.clients[client].channel_ids() {
            self.pin(channel, pin);
            self.evict_shared_consumers(channel);
            self.work.push_back(Work::Channel(channel));
        }
    }

    pub(super) fn expire_pin(&mut self, id: ChannelId) {
        let cautious = self.pool_of(self.census.channels[id].client).is_some_and(|pool| pool.cautious_until > self.now);
        let channel = &mut self.census.channels[id];
        if channel.pinned_until <= self.now {
            // The command that set the pin may still be waiting for its link.
            let still_needed = channel.request.is_some() || (channel.lane.is_none() && !channel.backlog.is_empty());
            if cautious || still_needed {
                channel.pinned_until = self.now + PASSING_PIN;
            } else {
                (channel.pin, channel.pinned_until) = (None, Time::MAX);
            }
        }
        self.timers.arm(Timer::Channel(id), channel.pinned_until);
    }

    /// The lane for the channel's next publish or request, or None if it has to wait for one.
    #[inline(always)]
    pub(super) fn main_lane(&mut self, id: ChannelId) -> Option<LaneId> {
        let channel = &self.census.channels[id];
        if let Some(lane) = channel.lane {
            let link = &self.links[self.lanes[lane].link];
            // With publishes in flight it stays even on a link that is saturated, as a flooder's own is.
            if (link.is_calm(self.now) || (!link.draining && self.has_publishes_in_flight(id, lane)))
                && self.now < self.lanes[lane].renew_at
                && channel.pin.is_some() == matches!(link.role, Role::Private(_))
                && self.census.clients[channel.client].recovery.is_none()
            {
                return Some(lane);
            }
        }
        self.place(id)
    }

    fn place(&mut self, id: ChannelId) -> Option<LaneId> {
        let client = self.census.channels[id].client;
        if self.is_rebuilding(client) {
            return None;
        }
        if let Some(lane) = self.census.channels[id].lane {
            if !self.is_misplaced(id, lane) && !self.would_rather_leave(id, lane) && !self.needs_renewal(id, lane) {
                self.lanes[lane].leave_by = None;
                // A draining private link is falling quiet, so only an open transaction may go on.
                return (!self.links[self.lanes[lane].link].draining || self.census.channels[id].tx_dirty)
                    .then_some(lane);
            }
            if !self.leave_lane(id, lane) {
                return None;
            }
        }
        if self.pool_of(client).is_some_and(|pool| pool.cautious_until > self.now) {
            self.pin(id, Pin::Suspect);
        }
        let link = match self.census.channels[id].pin {
            Some(_) => self.room_on_private_link(client)?,
            None => self.shared_link(client, Class::Publishers)?,
        };
        let lane = self.open_lane(link, Owner::Channel(id));
        let channel = &mut self.census.channels[id];
        channel.lane = Some(lane);
        match channel.mode {
            Mode::Plain => {}
            Mode::Confirm => self.send_setting(lane, &Method::ConfirmSelect { flags: 0 }),
            Mode::Transaction => self.send_setting(lane, &Method::TxSelect {}),
        }
        Some(lane)
    }

    /// The lane that the channel's consumers are on or are to go on.
    pub(super) fn lane_for_consumers(&mut self, id: ChannelId) -> Option<LaneId> {
        let channel = &self.census.channels[id];
        let client = channel.client;
        if channel.side_lane.is_none() && channel.pin.is_some_and(Pin::lasts) {
            return self.main_lane(id);
        }
        if self.is_rebuilding(client) || !self.main_lane_is_fenced(id) {
            return None;
        }
        if let Some(lane) = self.census.channels[id].side_lane {
            return (!self.links[self.lanes[lane].link].draining).then_some(lane);
        }
        if self.pool_of(client).is_some_and(|pool| pool.cautious_until > self.now) {
            self.pin(id, Pin::Consume);
            return self.main_lane(id);
        }
        if let Some(lane) = self.census.channels[id].lane.filter(|&lane| self.lanes[lane].published == 0) {
            self.leave_lane(id, lane);
        }
        let link = self.shared_link(client, Class::Consumers)?;
        let lane = self.open_lane(link, Owner::Channel(id));
        self.census.channels[id].side_lane = Some(lane);
        Some(lane)
    }

    /// An ack on the side lane must not overtake a publish on the main one.
    pub(super) fn main_lane_is_fenced(&mut self, id: ChannelId) -> bool {
        let Some(lane) = self.census.channels[id].lane.filter(|&lane| self.lanes[lane].unfenced() > 0) else {
            return true;
        };
        self.fence(lane);
        false
    }

    /// For a channel that now needs all of its work on one lane. What its consumers hold is redelivered.
    pub(super) fn evict_shared_consumers(&mut self, id: ChannelId) {
        let channel = &self.census.channels[id];
        if let Some(lane) = channel.side_lane.filter(|_| !channel.ending.releasing) {
            self.strip_lane(id, lane, false);
            self.retire_lane(lane, Vec::new(), true);
        }
    }

    /// In place of a nack or a reject, which on 3.10 would end the link of a stream's consumer.
    pub(super) fn unshare_stream(&mut self, id: ChannelId) {
        self.pin(id, Pin::Consume);
        self.evict_shared_consumers(id);
    }

    fn is_misplaced(&self, id: ChannelId, lane: LaneId) -> bool {
        let link = &self.links[self.lanes[lane].link];
        let private = matches!(link.role, Role::Private(_));
        // Leaving takes an answer, and none comes while the client leaves its deliveries unread.
        if private && link.socket.paused {
            return false;
        }
        self.census.channels[id].pin.is_some() != private || (link.draining && !private)
    }

    /// A channel with nothing in flight gets away from a neighbour's alarm or flood.
    fn would_rather_leave(&self, id: ChannelId, lane: LaneId) -> bool {
        let link = &self.links[self.lanes[lane].link];
        let flooded = link.is_saturated(self.now) && link.flooder != Some(lane);
        matches!(link.role, Role::Shared(_))
            && !self.has_publishes_in_flight(id, lane)
            && (link.blocked || (flooded && link.pool.is_some_and(|pool| self.has_calmer_link(pool))))
    }

    /// A lasting pin means that the lane may hold consumers and deliveries. Only a lane that has never
    /// worked is worth making its publisher wait for the outstanding confirms.
    fn needs_renewal(&self, id: ChannelId, lane: LaneId) -> bool {
        self.now >= self.lanes[lane].renew_at
            && !self.census.channels[id].pin.is_some_and(Pin::lasts)
            && !(self.lanes[lane].ever_acked && self.has_publishes_in_flight(id, lane))
    }

    #[inline]
    pub(crate) fn has_publishes_in_flight(&self, id: ChannelId, lane: LaneId) -> bool {
        let channel = &self.census.channels[id];
        channel.lane == Some(lane)
            && match channel.mode {
                Mode::Plain => self.lanes[lane].unfenced() > 0,
                Mode::Confirm => !channel.confirms.is_empty(),
                Mode::Transaction => channel.tx_dirty,
            }
    }

    /// False while the broker may not have all that was sent on the lane.
    fn leave_lane(&mut self, id: ChannelId, lane: LaneId) -> bool {
        if self.has_publishes_in_flight(id, lane) {
            let state = &mut self.lanes[lane];
            let deadline = *state.leave_by.get_or_insert(self.now + MOVE_WAIT);
            let overdue = self.now >= deadline && !self.links[state.link].blocked;
            if !overdue || self.census.channels[id].mode != Mode::Confirm {
                self.timers.arm(Timer::Channel(id), self.now + PASSING_PIN);
                self.fence(lane);
                return false;
            }
            self.nack_unconfirmed(id);
        }
        self.disown_lane(lane);
        self.retire_lane(lane, Vec::new(), false);
        true
    }

    /// An idle channel lets go of a lane that it would have to leave anyway, so its link can be freed.
    pub(super) fn tidy_lane(&mut self, id: ChannelId) {
        if let Some(lane) = self.census.channels[id].lane.filter(|&lane| self.is_misplaced(id, lane)) {
            self.leave_lane(id, lane);
        }
    }

    /// A method or header cannot be cut, and one that is too long would end the link.
    #[inline]
    pub(super) fn fits_link(&mut self, id: ChannelId, lane: LaneId, payload_len: usize, about: MethodId) -> bool {
        let frame_max = self.links[self.lanes[lane].link].socket.frame_max;
        let fits = payload_len <= frame_max as usize;
        if !fits {
            let detail = format!("frame_too_large: {payload_len} bytes is over the broker's frame_max of {frame_max}");
            self.mistake(id, &Notice::error(code::FRAME_ERROR, about, detail));
        }
        fits
    }
}
