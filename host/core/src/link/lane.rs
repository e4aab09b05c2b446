//! A broker-side channel. It serves one client channel from its open to its close.

use std::collections::VecDeque;
use std::time::Duration;

use super::{LinkState, Role};
use crate::channel::{Mode, Qos};
use crate::frame::{Method, MethodId, flag};
use crate::journal::Name;
use crate::message::{Assembly, Content, Message};
use crate::timers::Timer;
use crate::{ChannelId, ClientId, ConsumerId, Core, LaneId, LinkId, Policy, Time, Work};

/// A harmless request. The broker's channel answers in order, so the answer shows that it has
/// handled all that came before.
const FENCE: Method = Method::ChannelFlow { flags: flag::FLOW_ACTIVE };
/// How long a publish without a confirm stays in doubt. Shorter costs slow publishers more frames.
const FENCE_AFTER: Duration = Duration::from_millis(500);
/// A busy lane is also fenced by volume, to see how far behind the broker is.
const FENCE_EVERY: u64 = 512 * 1024;
/// With this much unfenced, a neighbour's request would wait for some thousands of messages.
const SATURATED: u64 = 3 * FENCE_EVERY;
/// The broker's work on a message, in bytes of body.
const MESSAGE_COST: u64 = 512;
const SATURATED_FOR: Duration = Duration::from_secs(1);
/// On RabbitMQ 3.10, a channel that first publishes to a quorum queue while its leader is down nacks
/// for as long as that node stays down. This leaves time for the election before a new one is tried.
const RENEW_AFTER_NACK: Duration = Duration::from_millis(200);
/// Settlements closer together than this are one burst.
pub(super) const BURST_GAP: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Channel(ChannelId),
    /// The proxy's own work for a client.
    Errand(ClientId),
}

/// Whose request an answer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// channel.open, a replayed setting or a fence.
    Routine,
    Client,
    Consume(ConsumerId),
    Cancel(ConsumerId),
    /// A cancel, after which the consumer is to be attached again.
    Suspend(ConsumerId),
    Errand,
}

pub struct Pending {
    pub answer: MethodId,
    pub awaited: Awaited,
    /// The lane's totals when it was sent.
    published: u64,
    load: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneState {
    Open,
    /// Retiring: waits for answers, until this time.
    Settling(Time),
    /// Retiring: waits for its last fence.
    Fencing(Time),
    /// Retiring: left open so that the broker can pass on what it has buffered.
    Lingering(Time),
    /// We have sent channel.close.
    Closing,
    /// The broker's close crossed ours. We hold our close-ok for its, until this time.
    Crossed(Time),
    /// Being removed.
    Ended,
}

/// What the broker sent while a plugin holds a delivery.
pub enum Parked {
    Method(Vec<u8>),
    Message { message: Box<Message>, vetted: bool },
}

impl Parked {
    pub fn weight(&self) -> usize {
        match self {
            Self::Method(payload) => size_of::<Self>() + payload.len(),
            Self::Message { message, .. } => message.weight(),
        }
    }
}

pub struct Lane {
    pub link: LinkId,
    pub number: u16,
    pub owner: Option<Owner>,
    pub state: LaneState,
    pub pending: VecDeque<Pending>,
    pub mode: Mode,
    pub qos: Qos,
    pub confirm_number: u64,
    pub published: u64,
    fenced: u64,
    pub published_at: Time,
    /// When an answer last showed that the broker had handled more of them.
    pub fenced_at: Time,
    /// The cost of all its publishes, and how much of it the broker is known to have handled.
    load: u64,
    fenced_load: u64,
    /// The totals at its last request, which will fence them.
    asked_published: u64,
    asked_load: u64,
    fence_at: Time,
    /// A publish in flight could make the broker close the link.
    pub risky: bool,
    pub settlement_burst: u32,
    pub settled_at: Time,
    /// When its channel stops waiting for confirms in order to move.
    pub leave_by: Option<Time>,
    /// From when its channel would rather publish on a new lane, because the broker nacked on this one.
    pub renew_at: Time,
    pub ever_acked: bool,
    /// Closing it will requeue something.
    pub holds_deliveries: bool,
    pub consumer_tags: Vec<Name>,
    pub assembly: Option<Box<Assembly>>,
    pub parked: VecDeque<Parked>,
    pub parked_until: Time,
}

impl Lane {
    #[inline]
    pub fn unfenced(&self) -> u64 {
        self.published - self.fenced
    }

    #[inline]
    pub fn channel(&self) -> Option<ChannelId> {
        match self.owner {
            Some(Owner::Channel(channel)) => Some(channel),
            _ => None,
        }
    }

    #[inline]
    pub fn note_confirm(&mut self, ack: bool, now: Time) {
        self.ever_acked |= ack;
        if !ack {
            self.renew_at = self.renew_at.min(now + RENEW_AFTER_NACK);
        }
    }

    /// Nothing is sent on a lane after its close.
    fn takes_frames(&self) -> bool {
        !matches!(self.state, LaneState::Closing | LaneState::Crossed(_) | LaneState::Ended)
    }

    pub fn awaits(&self, awaited: Awaited) -> bool {
        self.pending.iter().any(|pending| pending.awaited == awaited)
    }

    /// Matched by kind, because consume-ok and cancel-ok can be overtaken.
    pub(super) fn take_pending(&mut self, answer: MethodId, now: Time) -> Option<Awaited> {
        let answer = if answer == MethodId::BASIC_GET_EMPTY { MethodId::BASIC_GET_OK } else { answer };
        let at = self.pending.iter().position(|pending| pending.answer == answer)?;
        let pending = self.pending.remove(at)?;
        if pending.published > self.fenced {
            (self.fenced, self.fenced_at) = (pending.published, now);
        }
        self.fenced_load = self.fenced_load.max(pending.load);
        self.risky &= self.unfenced() > 0;
        Some(pending.awaited)
    }

    fn expect(&mut self, answer: MethodId, awaited: Awaited) {
        (self.asked_published, self.asked_load) = (self.published, self.load);
        self.pending.push_back(Pending { answer, awaited, published: self.published, load: self.load });
    }
}

impl<P: Policy> Core<P> {
    /// The caller has checked for room. Frames may follow at once, without waiting for open-ok.
    pub(crate) fn open_lane(&mut self, link_id: LinkId, owner: Owner) -> LaneId {
        let id = self.links[link_id].spare.unwrap_or_else(|| self.open_spare(link_id));
        let link = &mut self.links[link_id];
        link.take_spare();
        link.owned_lanes += 1;
        self.lanes[id].owner = Some(owner);
        id
    }

    pub(super) fn open_spare(&mut self, link_id: LinkId) -> LaneId {
        let link = &mut self.links[link_id];
        let id = self.lanes.insert_with_key(|id| Lane {
            link: link_id,
            number: link.add_spare(id),
            owner: None,
            state: LaneState::Open,
            pending: VecDeque::new(),
            mode: Mode::Plain,
            qos: Qos::default(),
            confirm_number: 0,
            published: 0,
            fenced: 0,
            published_at: Time::ZERO,
            fenced_at: Time::ZERO,
            load: 0,
            fenced_load: 0,
            asked_published: 0,
            asked_load: 0,
            fence_at: Time::MAX,
            risky: false,
            settlement_burst: 0,
            settled_at: Time::ZERO,
            leave_by: None,
            renew_at: Time::MAX,
            ever_acked: false,
            holds_deliveries: false,
            consumer_tags: Vec::new(),
            assembly: None,
            parked: VecDeque::new(),
            parked_until: Time::ZERO,
        });
        let lane = &mut self.lanes[id];
        lane.expect(MethodId::CHANNEL_OPEN_OK, Awaited::Routine);
        link.send(&mut self.actions, lane.number, &Method::ChannelOpen { reserved: &[] });
        id
    }

    pub(crate) fn send_request(&mut self, id: LaneId, method: &Method, awaited: Awaited) {
        let lane = &mut self.lanes[id];
        if let Some(answer) = method.id().answer().filter(|_| lane.takes_frames()) {
            lane.expect(answer, awaited);
            self.links[lane.link].send(&mut self.actions, lane.number, method);
        }
    }

    pub(crate) fn send_setting(&mut self, id: LaneId, method: &Method) {
        match method {
            Method::ConfirmSelect { .. } => self.lanes[id].mode = Mode::Confirm,
            Method::TxSelect {} => self.lanes[id].mode = Mode::Transaction,
            _ => {}
        }
        self.send_request(id, method, Awaited::Routine);
    }

    pub(crate) fn sync_qos(&mut self, id: LaneId, wanted: Qos) {
        for (global, prefetch) in [(false, wanted.per_consumer), (true, wanted.global)] {
            let qos = &mut self.lanes[id].qos;
            // A global limit is lifted by a per-consumer request: where global qos is denied, the
            // broker would take a global 0 as a per-consumer 0.
            let differs = if global {
                qos.global != prefetch
            } else {
                qos.per_consumer != prefetch || (qos.global > 0 && wanted.global == 0)
            };
            if differs {
                qos.apply(prefetch, global);
                self.send_setting(id, &Method::BasicQos { prefetch_size: 0, prefetch, flags: global.into() });
            }
        }
    }

    pub(crate) fn send_settlement(&mut self, id: LaneId, method: &Method) {
        let lane = &mut self.lanes[id];
        if lane.takes_frames() {
            let continues = self.now.saturating_sub(lane.settled_at) < BURST_GAP;
            lane.settlement_burst = if continues { lane.settlement_burst.saturating_add(1) } else { 1 };
            lane.settled_at = self.now;
            self.links[lane.link].send(&mut self.actions, lane.number, method);
        }
    }

    #[inline(always)]
    pub(crate) fn send_publish(&mut self, id: LaneId, content: Content) {
        let lane = &mut self.lanes[id];
        let link = &mut self.links[lane.link];
        let behind = lane.load - lane.fenced_load;
        lane.published += 1;
        lane.published_at = self.now;
        lane.load += content.size + MESSAGE_COST;
        if link.state == LinkState::Open {
            let frame_max = link.socket.frame_max;
            link.socket.write(&mut self.actions, |outbox| content.write_to(outbox, lane.number, frame_max));
        }
        if lane.mode == Mode::Plain && lane.fence_at == Time::MAX {
            lane.fence_at = self.now + FENCE_AFTER;
            self.timers.arm(Timer::Lane(id), lane.fence_at);
        }
        if lane.load - lane.asked_load >= FENCE_EVERY && matches!(link.role, Role::Shared(_)) {
            if behind >= SATURATED || link.is_congested() {
                (link.saturated_until, link.flooder) = (self.now + SATURATED_FOR, Some(id));
            }
            self.fence(id);
        }
    }

    /// Makes sure that some answer is coming which covers every publish so far.
    pub(crate) fn fence(&mut self, id: LaneId) {
        let lane = &self.lanes[id];
        // In a transaction the commit is the fence, and nothing may be sent while that waits.
        if lane.published > lane.asked_published && lane.mode != Mode::Transaction {
            self.send_fence(id);
        }
    }

    pub(super) fn send_fence(&mut self, id: LaneId) {
        self.send_request(id, &FENCE, Awaited::Routine);
    }

    pub(crate) fn lane_timer(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        if lane.fence_at <= self.now {
            lane.fence_at = Time::MAX;
            self.fence(id);
        }
        self.timers.arm(Timer::Lane(id), self.lanes[id].fence_at);
        self.expire_spare(id);
        self.work.push_back(Work::Lane(id));
    }

    /// Parts a lane from its owner, who hears nothing more of it.
    pub(crate) fn disown_lane(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        let Some(owner) = lane.owner.take() else { return };
        self.links[lane.link].owned_lanes -= 1;
        let client = match owner {
            Owner::Channel(channel_id) => {
                let channel = &mut self.census.channels[channel_id];
                channel.lane.take_if(|lane| *lane == id);
                channel.side_lane.take_if(|lane| *lane == id);
                self.work.push_back(Work::Channel(channel_id));
                channel.client
            }
            Owner::Errand(client) => client,
        };
        let state = &mut self.census.clients[client];
        state.parked_bytes -= lane.parked.drain(..).map(|parked| parked.weight()).sum::<usize>();
        if let Some(errand) = state.errand.as_mut().filter(|errand| errand.lane == Some(id)) {
            errand.lose_lane();
        }
        self.work.push_back(Work::Client(client));
    }

    /// Forgets a lane whose close handshake is complete, or whose link is gone.
    pub(crate) fn free_lane(&mut self, id: LaneId) {
        self.disown_lane(id);
        self.timers.cancel(Timer::Lane(id));
        if let Some(lane) = self.lanes.remove(id) {
            let link = &mut self.links[lane.link];
            let was_full = !link.has_room(self.settings.pool.max_channels);
            link.remove_lane(lane.number);
            if link.state == LinkState::Open {
                self.lane_freed(lane.link, was_full);
            }
        }
    }
}
