//! One link, from its dial to its close.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::lane_table::LaneTable;
use crate::charge::StateCharge;
use crate::context::Context;
use crate::frame::{MIN_FRAME_MAX, Method, PROTOCOL_HEADER, Table, TableBuilder, Value};
use crate::id::{ClientId, Endpoint, LaneId, LinkId, Name, PoolId, Task, Time};
use crate::message::Unfinished;
use crate::rabbitmq::{self, DEFAULT_FRAME_MAX, Version};
use crate::session::LinkClass;
use crate::socket::Socket;
use crate::upstream::Upstream;

/// Output past this stops us reading from the clients that publish to the link. It is two reads'
/// worth, so that the socket never runs dry while they are resumed.
const CONGESTED_BYTES: usize = 512 * 1024;
const SATURATED_FOR: Duration = Duration::from_secs(1);
/// In half intervals: the two missed heartbeats of the specification.
const HEARTBEAT_TIMEOUT: u8 = 5;
const CAUGHT_UP_AFTER: Duration = Duration::from_secs(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// For answers in flight on a link that is being drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A consumer that has had room for this long has read its queue to the end.
const BACKLOG_GAP: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Connecting,
    AwaitingStart,
    /// Dialled for the server's properties, and waiting for a login to use it.
    AwaitingLogin,
    AwaitingTune,
    /// Dialled to check a password, and waiting for a vhost.
    AwaitingVhost,
    AwaitingOpenOk,
    Open,
    /// We have sent connection.close.
    Closing,
    /// Only its last output remains.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Dialled because clients wait for any link.
    Awaited,
    /// Dialled ahead of need, or to see whether an upstream is back.
    Spare,
    Idle,
    Shared(LinkClass),
    Private(ClientId),
    /// Its owner is done with it, and its last lanes are parked or closing.
    Retiring,
}

/// What a link's timer has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    /// To the dial or the close.
    NoAnswer,
    Silent,
    Idle,
    /// It is this client's and is being drained, and may have fallen quiet.
    Draining(ClientId),
}

pub struct Link {
    id: LinkId,
    /// The number that operators see.
    serial: u64,
    socket: Socket,
    upstream: Arc<Upstream>,
    local_address: Option<SocketAddr>,
    pool: Option<PoolId>,
    state: LinkState,
    role: Role,
    lanes: LaneTable,
    channel_max: u16,
    dialled_at: Time,
    heard_at: Time,
    /// `heard_at` when we first stopped reading it. What is read later may have been sent long before.
    heard_before_pause: Option<Time>,
    /// Since `heard_at`.
    was_paused: bool,
    /// Of the dial, the idle time, the drain or the close.
    deadline: Time,
    /// It is the one dial that may try its upstream.
    is_probe: bool,
    offers_plain: bool,
    version: Version,
    uses_secret: bool,
    /// The connection name that it shows in the broker, if that is a client's.
    name: Option<Name>,
    is_dedicated: bool,
    is_draining: bool,
    is_rebalanced: bool,
    /// While it is drained: since when its client has had a backlog, and when that was last seen.
    backlog: Option<(Time, Time)>,
    /// The broker ended it or answered its close, and so has let go of what it had exclusively.
    is_released: bool,
    /// Its role when the broker blocked it.
    blocked_as: Option<Role>,
    /// Until when, and by which lane.
    saturation: (Time, Option<LaneId>),
    /// Clients that wait for its output to shrink.
    stalled: Vec<ClientId>,
    /// The messages that are arriving on its lanes.
    arriving: Unfinished,
    _charge: StateCharge,
}

impl Link {
    /// With its name, its real socket, its timer and its places in tables.
    pub const WEIGHT: usize = size_of::<Self>() + 1280;
    pub(super) fn new(id: LinkId, upstream: Arc<Upstream>, is_probe: bool, cx: &Context) -> Self {
        Self {
            id,
            serial: cx.shared.next_id(),
            socket: Socket::new(Endpoint::Link(id), MIN_FRAME_MAX),
            upstream,
            local_address: None,
            pool: None,
            state: LinkState::Connecting,
            role: Role::Spare,
            lanes: LaneTable::default(),
            channel_max: 0,
            dialled_at: cx.now,
            heard_at: cx.now,
            heard_before_pause: None,
            was_paused: false,
            deadline: cx.after(cx.settings.pool.connect_timeout),
            is_probe,
            offers_plain: true,
            version: Version::default(),
            uses_secret: false,
            name: None,
            is_dedicated: false,
            is_draining: false,
            is_rebalanced: false,
            backlog: None,
            is_released: false,
            blocked_as: None,
            saturation: (Time::ZERO, None),
            stalled: Vec::new(),
            arriving: Unfinished::default(),
            _charge: StateCharge::of(Self::WEIGHT),
        }
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    #[inline]
    pub fn socket_mut(&mut self) -> &mut Socket {
        &mut self.socket
    }

    pub fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }

    pub fn leads_to_any(&self, upstreams: &[Arc<Upstream>]) -> bool {
        upstreams.iter().any(|upstream| Arc::ptr_eq(upstream, &self.upstream))
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local_address
    }

    /// None until a login takes over a link that was dialled for the server's properties.
    pub fn pool(&self) -> Option<PoolId> {
        self.pool
    }

    #[inline]
    pub fn state(&self) -> LinkState {
        self.state
    }

    #[inline]
    pub fn role(&self) -> Role {
        self.role
    }

    #[inline]
    pub fn owner(&self) -> Option<ClientId> {
        if let Role::Private(client) = self.role { Some(client) } else { None }
    }

    pub fn set_role(&mut self, role: Role) {
        self.role = role;
    }

    pub fn name(&self) -> Option<&[u8]> {
        self.name.as_deref()
    }

    #[inline]
    pub fn lanes(&self) -> &LaneTable {
        &self.lanes
    }

    pub(super) fn lanes_mut(&mut self) -> &mut LaneTable {
        &mut self.lanes
    }

    pub fn channel_max(&self) -> u16 {
        self.channel_max
    }

    /// For how many more lanes. `cap` is the operator's limit for a shared link.
    pub fn room(&self, cap: u16) -> usize {
        usize::from(self.channel_max.min(cap.max(1))).saturating_sub(self.lanes.used())
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn dialled_at(&self) -> Time {
        self.dialled_at
    }

    pub fn heard_at(&self) -> Time {
        self.heard_at
    }

    pub fn heard(&mut self, now: Time) {
        // What piled up in a pause comes at once, so after a quiet spell the input is current again.
        if !std::mem::take(&mut self.was_paused) && now >= self.heard_at + CAUGHT_UP_AFTER {
            self.heard_before_pause = None;
        }
        self.heard_at = now;
    }

    /// The last time at which its broker is known to have been there.
    pub fn known_alive_at(&self) -> Time {
        self.heard_before_pause.unwrap_or(self.heard_at)
    }

    /// We have left input unread, for which a broker ends a connection in time.
    pub fn is_behind(&self) -> bool {
        self.heard_before_pause.is_some()
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.socket.set_paused(paused);
        if paused {
            self.was_paused = true;
            self.heard_before_pause.get_or_insert(self.heard_at);
        }
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == LinkState::Open
    }

    pub fn is_dialling(&self) -> bool {
        !matches!(self.state, LinkState::Open | LinkState::Closing | LinkState::Ended)
    }

    /// It waits half-way through its handshake for someone to want it.
    pub fn is_half_open(&self) -> bool {
        matches!(self.state, LinkState::AwaitingLogin | LinkState::AwaitingVhost)
    }

    /// Closing it takes nothing from anyone.
    pub fn is_unused(&self) -> bool {
        (self.role == Role::Idle && self.is_open()) || self.is_half_open()
    }

    /// It logged in with its owner's updated secret, which proves nothing about the pool's password.
    pub fn uses_secret(&self) -> bool {
        self.uses_secret
    }

    /// It has had an exclusive queue or an updated secret, and so serves nobody else.
    pub fn is_dedicated(&self) -> bool {
        self.is_dedicated
    }

    pub fn dedicate(&mut self) {
        self.is_dedicated = true;
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// It is drained although its upstream stays in rotation.
    pub fn is_rebalanced(&self) -> bool {
        self.is_rebalanced
    }

    pub fn note_rebalance(&mut self) {
        self.is_rebalanced = true;
    }

    pub fn note_released(&mut self) {
        self.is_released = true;
    }

    /// It is over for the proxy, and the broker may not know that.
    pub fn is_abandoned(&self) -> bool {
        self.state == LinkState::Ended && !self.is_released
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.blocked_as.is_some()
    }

    pub fn block(&mut self) {
        self.blocked_as = Some(self.role);
    }

    /// Returns the role in which it was blocked, if it was.
    pub fn unblock(&mut self) -> Option<Role> {
        self.blocked_as.take()
    }

    /// Nothing speaks against putting more on it.
    #[inline]
    pub fn is_healthy(&self, now: Time) -> bool {
        !self.is_blocked() && !self.is_draining && !self.is_saturated(now)
    }

    /// A flood that the broker has stopped reading sends nothing more, and is a flood all the same.
    #[inline]
    fn is_saturated(&self, now: Time) -> bool {
        self.saturation.0 > now || self.is_congested()
    }

    pub fn is_saturated_by_others(&self, lane: LaneId, now: Time) -> bool {
        self.is_saturated(now) && self.saturation.1 != Some(lane)
    }

    pub(super) fn note_saturation(&mut self, lane: LaneId, now: Time) {
        self.saturation = (now + SATURATED_FOR, Some(lane));
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.socket.unsent() > CONGESTED_BYTES
    }

    /// Those who add to its output are to wait. That is sooner while memory is short.
    #[inline]
    pub fn is_full(&self, cx: &Context) -> bool {
        self.socket.unsent() > CONGESTED_BYTES.min(cx.budget.share())
    }

    pub fn unfinished(&self) -> Unfinished {
        self.socket.unfinished(self.arriving)
    }

    pub(super) fn arriving_mut(&mut self) -> &mut Unfinished {
        &mut self.arriving
    }

    pub(super) fn add_stalled(&mut self, client: ClientId) {
        self.stalled.push(client);
    }

    pub(super) fn take_stalled(&mut self) -> Vec<ClientId> {
        std::mem::take(&mut self.stalled)
    }

    /// Nothing is sent on a link after its close.
    #[inline]
    pub fn send(&mut self, channel: u16, method: &Method, cx: &mut Context) {
        if self.is_open() {
            self.socket.send(&mut cx.actions, channel, method);
        }
    }

    /// Gives a dial its purpose. A half-open link gets a new deadline for the rest of its handshake.
    pub fn assign(&mut self, pool: PoolId, role: Role, name: Option<Name>, cx: &Context) {
        (self.pool, self.role, self.name) = (Some(pool), role, name);
        if self.is_half_open() {
            self.deadline = cx.after(cx.settings.pool.connect_timeout);
        }
    }

    pub fn leave_pool(&mut self) -> Option<PoolId> {
        self.pool.take()
    }

    pub fn end_probe(&mut self) {
        if std::mem::take(&mut self.is_probe) {
            self.upstream.end_probe();
        }
    }

    pub fn connected(&mut self, local_address: Option<SocketAddr>, cx: &mut Context) {
        if self.state != LinkState::Connecting {
            return;
        }
        (self.state, self.local_address) = (LinkState::AwaitingStart, local_address);
        if let Some(address) = local_address {
            self.upstream.loopback.store(address.ip().to_canonical().is_loopback(), Relaxed);
        }
        self.socket.send_bytes(&mut cx.actions, PROTOCOL_HEADER);
    }

    /// The broker's connection.start.
    pub fn started(&mut self, properties: Table, mechanisms: &[u8]) {
        self.version = Version::of(properties);
        self.offers_plain = mechanisms.split(|&byte| byte == b' ').any(|mechanism| mechanism == b"PLAIN");
        self.state = LinkState::AwaitingLogin;
    }

    /// `secret` is its owner's, if that replaces the password.
    pub fn send_login(&mut self, user: &[u8], password: &[u8], secret: Option<&[u8]>, cx: &mut Context) {
        let password = secret.unwrap_or(password);
        let (mechanism, response) = if self.offers_plain && !user.contains(&0) && !password.contains(&0) {
            ("PLAIN", [&[0], user, &[0], password].concat())
        } else {
            let fields =
                TableBuilder::default().with("LOGIN", Value::Text(user)).with("PASSWORD", Value::Text(password));
            ("AMQPLAIN", fields.table().0.to_vec())
        };
        let properties = TableBuilder::default()
            .with("product", Value::Text(b"amqplug"))
            .with("version", Value::Text(env!("CARGO_PKG_VERSION").as_bytes()))
            .with("connection_name", Value::Text(self.name().unwrap_or(b"amqplug")))
            .with("capabilities", Value::Table(rabbitmq::capabilities().table()));
        let (properties, mechanism) = (properties.table(), mechanism.as_bytes());
        (self.state, self.uses_secret) = (LinkState::AwaitingTune, secret.is_some());
        let start_ok = Method::ConnectionStartOk { properties, mechanism, response: &response, locale: b"en_US" };
        self.socket.send(&mut cx.actions, 0, &start_ok);
    }

    /// Answers the broker's connection.tune, in which 0 stands for no limit.
    pub fn tune(&mut self, channel_max: u16, frame_max: u32, heartbeat: u16, cx: &mut Context) {
        let wanted = cx.settings.pool.heartbeat;
        let heartbeat = if heartbeat == 0 { wanted } else { heartbeat.min(wanted) };
        let largest = cx.limits().frame_size.max(DEFAULT_FRAME_MAX);
        let frame_max = if frame_max == 0 { largest } else { frame_max.clamp(MIN_FRAME_MAX, largest) };
        let channel_max = if channel_max == 0 { u16::MAX } else { channel_max };
        (self.state, self.channel_max) = (LinkState::AwaitingVhost, channel_max);
        self.socket.set_frame_max(frame_max);
        self.socket.start_heartbeat(heartbeat, cx.now);
        self.socket.send(&mut cx.actions, 0, &Method::ConnectionTuneOk { channel_max, frame_max, heartbeat });
    }

    pub fn send_open(&mut self, vhost: &[u8], cx: &mut Context) {
        self.state = LinkState::AwaitingOpenOk;
        self.socket.send(&mut cx.actions, 0, &Method::ConnectionOpen { vhost, reserved: &[], flags: 0 });
    }

    /// The broker's connection.open-ok.
    pub fn opened(&mut self, cx: &mut Context) {
        (self.state, self.deadline) = (LinkState::Open, Time::MAX);
        self.is_dedicated |= self.uses_secret;
        self.upstream.links.fetch_add(1, Relaxed);
        cx.metrics().links.inc();
        cx.timers.cancel(Task::Link(self.id));
        cx.timers.arm(Task::Link(self.id), self.socket.next_tick());
        tracing::debug!(link = self.serial, upstream = self.upstream.name, "link open");
    }

    /// Its timer finds it idle after this long.
    pub fn idle_for(&mut self, time: Duration, cx: &mut Context) {
        self.deadline = cx.after(time);
        cx.timers.arm(Task::Link(self.id), self.deadline);
    }

    /// False if it is not open, or is being drained already.
    pub fn start_drain(&mut self) -> bool {
        self.is_open() && !std::mem::replace(&mut self.is_draining, true)
    }

    /// Returns since when a drain has met a backlog, unless none has shown for a while.
    pub fn watch_backlog(&mut self, shows: bool, now: Time) -> Option<Time> {
        // The first look may fall between an ack and the next delivery.
        let (since, seen_at) = self.backlog.get_or_insert((now, now));
        *seen_at = if shows { now } else { *seen_at };
        (now < *seen_at + BACKLOG_GAP).then_some(*since)
    }

    pub fn restart_drain_timeout(&mut self, now: Time) {
        self.deadline = now + DRAIN_TIMEOUT;
    }

    /// Stops counting as open or dialling, which happens once, whoever ends it first.
    pub fn withdraw(&mut self, next: LinkState, cx: &mut Context) {
        if self.is_open() {
            self.upstream.links.fetch_sub(1, Relaxed);
            cx.metrics().links.dec();
        }
        if !matches!(std::mem::replace(&mut self.state, next), LinkState::Closing | LinkState::Ended) {
            cx.shared.links.fetch_sub(1, Relaxed);
        }
        self.deadline = cx.now + CLOSE_TIMEOUT;
        cx.timers.arm(Task::Link(self.id), self.deadline);
    }

    /// Sends the heartbeat that is due, and sets the timer for what is not.
    pub fn run_timer(&mut self, cx: &mut Context) -> Option<Timeout> {
        if self.is_open() {
            self.socket.tick(&mut cx.actions, cx.now);
            if self.socket.silent_for() >= HEARTBEAT_TIMEOUT {
                return Some(Timeout::Silent);
            }
            cx.timers.arm(Task::Link(self.id), self.socket.next_tick());
        }
        let timeout = match self.role {
            _ if !self.is_open() => Timeout::NoAnswer,
            Role::Private(client) if self.is_draining => return Some(Timeout::Draining(client)),
            Role::Idle => Timeout::Idle,
            _ => return None,
        };
        if cx.now < self.deadline {
            cx.timers.arm(Task::Link(self.id), self.deadline);
            return None;
        }
        Some(timeout)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{Fixture, ms, settings};

    #[test]
    fn input_after_a_pause_dates_the_broker_only_once_it_has_caught_up() {
        let mut fixture = Fixture::with_links(0, settings());
        let id = fixture.open_link();
        let link = &mut fixture.pools.links_mut()[id];
        link.heard(ms(10));
        link.set_paused(true);
        link.set_paused(false);
        for (heard_at, alive_at) in [(5000, 10), (5001, 10), (7000, 7000), (7001, 7001)] {
            link.heard(ms(heard_at));
            assert_eq!(link.known_alive_at(), ms(alive_at));
        }
    }
}
