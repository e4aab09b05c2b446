//! A model of RabbitMQ. Where the real one would close a connection over something that the proxy
//! could have known, this one fails the seed. As in the real one, each channel works at its own pace.

mod bindings;
mod channel;
mod exchanges;
mod queues;
mod requests;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Buf, BytesMut};

use super::incidents::Cause;
use super::oracle::{Oracle, user_of};
use super::scenario::{millis, one_in, pick};
use super::topology::Item;
use super::wire::{Unit, Wire};
use crate::Time;
use crate::frame::{Method, MethodId, PROTOCOL_HEADER, Table, code};
use channel::{Channel, Context, Refusal};
pub use exchanges::BUILT_IN_EXCHANGE;
use exchanges::{Binding, Destination, Exchanges};
use queues::{Queue, Queues};

pub const WORK_QUEUES: [&[u8]; 2] = [b"work-a", b"work-b"];
pub const STREAM: &[u8] = b"stream";
pub const STREAM_OFFSET: &str = "x-stream-offset";
pub const PASSWORD: &[u8] = b"password";
pub const BAD_SECRET: &[u8] = b"expired";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Up,
    Refusing,
    /// A dial gets no answer.
    Ignoring,
    /// A dial connects, and then hears nothing.
    Mute,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Header,
    Expecting(MethodId),
    Running,
    /// The broker has sent connection.close.
    Closing,
    /// The proxy has sent connection.close, which is answered when the channels have finished.
    Leaving,
    /// Nothing passes any more, and at this time the broker notices.
    Dying(Time),
    Gone,
}

pub struct Connection {
    pub wire: Wire,
    input: BytesMut,
    pub node: usize,
    pub accepted_at: Time,
    /// What its end means for the clients on it. Empty while nothing has gone wrong.
    pub failures: Vec<Cause>,
    /// Its node has been taken out of rotation.
    pub drained: bool,
    state: State,
    user: Vec<u8>,
    heartbeat: Duration,
    next_beat: Time,
    channels: BTreeMap<u16, Channel>,
    /// The publish at which it stopped reading, in an alarm.
    blocked_at: Option<Unit>,
    /// `input` may hold more units.
    unread: bool,
    /// The one client that it can serve, since it has had an exclusive queue of theirs.
    reserved_for: Option<usize>,
}

pub struct Broker {
    pub nodes: Vec<Node>,
    pub connections: Vec<Connection>,
    pub queues: Queues,
    exchanges: Exchanges,
    pub alarm_since: Option<Time>,
    frame_max: u32,
    channel_max: u16,
    /// The user's limits, over all connections.
    most_connections: usize,
    most_channels: usize,
}

fn illegal(unit: &Unit, why: &str) -> ! {
    panic!("illegal at the broker: {} {why} (channel {})", unit.id(), unit.channel)
}

impl Connection {
    pub fn is_live(&self) -> bool {
        !matches!(self.state, State::Dying(_) | State::Gone)
    }

    pub fn channel_count(&self) -> usize {
        self.channels.len()
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked_at.is_some()
    }

    pub fn is_ending(&self) -> bool {
        self.drained || !self.failures.is_empty()
    }

    /// When the broker finds out that it is dead.
    pub fn noticed_at(&self) -> Option<Time> {
        if let State::Dying(at) = self.state { Some(at) } else { None }
    }

    pub fn wake_times(&self) -> [Time; 3] {
        let noticed_at = self.noticed_at().unwrap_or(Time::MAX);
        [noticed_at, self.wire.delayed_until, if self.is_live() { self.next_beat } else { Time::MAX }]
    }

    /// Any part of what was on the way is lost.
    pub fn reset(&mut self, oracle: &mut Oracle) {
        self.wire.to_core.truncate(oracle.rng.usize(..=self.wire.to_core.len()));
        self.failures.push(Cause::LinkLost);
        self.wire.peer_closed = true;
        self.state = State::Dying(oracle.now + millis(&mut oracle.rng, &[0, 2, 100]));
    }

    pub fn fall_silent(&mut self, oracle: &mut Oracle) {
        self.wire.to_core.truncate(oracle.rng.usize(..=self.wire.to_core.len()));
        self.failures.push(Cause::LinkLost);
        self.state = State::Dying(oracle.now + 3 * self.heartbeat);
    }

    pub fn send_garbage(&mut self) {
        self.failures.push(Cause::LinkLost);
        self.wire.put(b"HTTP/1.1 400 Bad Request");
    }

    fn close(&mut self, code: u16, text: &str, MethodId(class, method): MethodId) {
        self.wire.send(0, Method::ConnectionClose { code, text: text.as_bytes(), class, method });
        (self.state, self.blocked_at, self.unread) = (State::Closing, None, true);
    }

    fn clients(&self, oracle: &Oracle) -> Vec<usize> {
        let owners = self.channels.values().filter_map(|channel| channel.owner);
        let mut clients: Vec<_> = owners.map(|ticket| oracle.app_of(ticket)).chain(self.reserved_for).collect();
        clients.sort_unstable();
        clients.dedup();
        clients
    }

    fn check_sharing(&self, oracle: &Oracle) {
        let clients = self.clients(oracle);
        assert!(clients.iter().all(|&app| user_of(app) == self.user), "a link serves another login's client");
        let consumes = !oracle.scenario.shares_consumers && self.channels.values().any(Channel::consumes);
        assert!(clients.len() < 2 || !(consumes || self.reserved_for.is_some()), "a private link serves {clients:?}");
    }
}

impl Broker {
    pub fn new(oracle: &mut Oracle) -> Self {
        let mut queues = Queues::default();
        WORK_QUEUES.iter().chain([&STREAM]).for_each(|name| queues.ensure_durable(name));
        oracle.channel_max = if oracle.scenario.tight_limits { pick(&mut oracle.rng, &[2, 4, 2047]) } else { 2047 };
        Self {
            nodes: vec![Node::Up; oracle.scenario.nodes],
            connections: Vec::new(),
            queues,
            exchanges: Exchanges::new(),
            alarm_since: None,
            frame_max: pick(&mut oracle.rng, &[8192, 131_072]),
            channel_max: oracle.channel_max,
            most_connections: if oracle.scenario.tight_limits { pick(&mut oracle.rng, &[1, 3, 999, 999]) } else { 999 },
            most_channels: if oracle.scenario.tight_limits { pick(&mut oracle.rng, &[3, 999, 999]) } else { 999 },
        }
    }

    pub fn accept(&mut self, node: usize, wire: Wire, now: Time) {
        self.connections.push(Connection {
            wire,
            input: BytesMut::new(),
            node,
            accepted_at: now,
            failures: if self.nodes[node] == Node::Up { Vec::new() } else { vec![Cause::LinkLost] },
            drained: false,
            state: if self.nodes[node] == Node::Up { State::Header } else { State::Gone },
            user: Vec::new(),
            heartbeat: Duration::ZERO,
            next_beat: Time::MAX,
            channels: BTreeMap::new(),
            blocked_at: None,
            unread: false,
            reserved_for: None,
        });
    }

    pub fn consumer_tags(&self) -> impl Iterator<Item = &[u8]> {
        self.connections.iter().flat_map(|connection| connection.channels.values()).flat_map(Channel::consumer_tags)
    }

    /// A binding whose key is its queue's label must be there under the queue's present name.
    pub fn has(&self, item: &Item) -> bool {
        match item {
            Item::Exchange(name) => self.exchanges.has(name),
            Item::Queue(label) => self.queues.labelled(label).next().is_some(),
            Item::Binding { source, destination, key } => {
                let has = |destination, key: &[u8]| {
                    self.exchanges.bindings.contains(&Binding {
                        source: source.clone(),
                        destination,
                        key: key.to_vec(),
                    })
                };
                match &**destination {
                    Item::Exchange(name) => has(Destination::Exchange(name.clone()), key),
                    destination => self.queues.0.iter().enumerate().any(|(at, queue)| {
                        !queue.deleted
                            && matches!(destination, Item::Queue(label) if *label == queue.label)
                            && has(Destination::Queue(at), if *key == queue.label { &queue.name } else { key })
                    }),
                }
            }
        }
    }

    /// Messages from a publisher that does not use the proxy.
    pub fn feed_a_queue(&mut self, oracle: &mut Oracle) {
        let at = oracle.rng.usize(..self.queues.0.len());
        let is_short = oracle.messages.len() < 100 + 20 * oracle.scenario.apps;
        for _ in 0..if is_short { pick(&mut oracle.rng, &[1, 1, 1, 3, 3, 40]) } else { 0 } {
            let size = if oracle.scenario.large_messages && one_in(&mut oracle.rng, 8) { 200_000 } else { 10 };
            self.queues.0[at].messages.push_back(oracle.new_message(0, size));
        }
    }

    pub fn force_close(&mut self, at: usize, code: u16, oracle: &mut Oracle) {
        if matches!(self.connections[at].state, State::Running | State::Leaving) {
            self.connections[at].failures.push(Cause::LinkLost);
            self.connections[at].failures.extend((code == code::INTERNAL_ERROR).then_some(Cause::InternalError));
            self.connections[at].close(code, "injected fault", MethodId::default());
            self.release(at, oracle);
        }
    }

    /// For good, and under another label. False if nobody has one.
    pub fn take_a_lock(&mut self, oracle: &mut Oracle) -> bool {
        let is_lock = |queue: &&Queue| !queue.deleted && queue.name.starts_with(b"own") && queue.name == queue.label;
        let locks = self.queues.0.iter().filter(is_lock).filter_map(|queue| Some((queue.name.clone(), queue.owner?)));
        let Some((name, at)) =
            oracle.rng.choice(locks.collect::<Vec<_>>()).filter(|&(_, at)| self.connections[at].is_live())
        else {
            return false;
        };
        for app in self.connections[at].clients(oracle) {
            [Cause::LockTaken, Cause::Delayed].into_iter().for_each(|cause| oracle.incidents.begin(app, cause));
        }
        self.connections[at].reset(oracle);
        self.release(at, oracle);
        self.queues.0.push(Queue {
            name,
            label: b"taken".into(),
            owner: Some(usize::MAX),
            durable: true,
            ..Queue::default()
        });
        true
    }

    pub fn stop_node(&mut self, node: usize, state: Node, oracle: &mut Oracle) {
        let orderly = oracle.rng.bool();
        // After a power cut, a connection's end may be found only by its silence.
        let is_silent = !orderly && oracle.rng.bool();
        for at in 0..self.connections.len() {
            if self.connections[at].node == node && self.connections[at].state != State::Gone {
                if orderly {
                    self.force_close(at, code::CONNECTION_FORCED, oracle);
                }
                if is_silent && self.connections[at].is_live() && oracle.rng.bool() {
                    self.connections[at].fall_silent(oracle);
                } else {
                    self.connections[at].reset(oracle);
                }
                self.release(at, oracle);
            }
        }
        self.nodes[node] = state;
        if self.nodes.len() == 1 {
            let forgets_durable = oracle.scenario.restarts_empty;
            self.queues.delete_if(|queue| !queue.durable || (forgets_durable && queue.name.starts_with(b"durable")));
            self.exchanges.restart(&self.queues, oracle);
        }
    }

    pub fn time_out_a_channel(&mut self, at: usize, oracle: &mut Oracle) {
        let connection = &self.connections[at];
        if let Some(&number) = oracle.rng.choice(connection.channels.keys()) {
            self.with_channel(at, number, oracle, Channel::time_out);
        }
    }

    /// Frees what a connection had.
    fn release(&mut self, at: usize, oracle: &mut Oracle) {
        for mut channel in std::mem::take(&mut self.connections[at].channels).into_values() {
            channel.release(&mut self.queues, oracle);
        }
        self.queues.delete_if(|queue| queue.owner == Some(at));
    }

    fn is_ready(&self, connection: &Connection, channel: &Channel) -> bool {
        channel.has_work(&self.queues, connection.state == State::Running && connection.wire.to_core.len() < 300_000)
    }

    pub fn has_work(&self, at: usize, now: Time) -> bool {
        let connection = &self.connections[at];
        let has_input = match connection.state {
            State::Gone => return false,
            State::Dying(noticed_at) => return now >= noticed_at,
            State::Header => connection.wire.from_core.len() >= PROTOCOL_HEADER.len(),
            State::Leaving => true,
            _ if connection.blocked_at.is_some() => self.alarm_since.is_none(),
            _ => connection.unread || !connection.wire.from_core.is_empty(),
        };
        has_input
            || (connection.wire.core_closed && connection.blocked_at.is_none())
            || now >= connection.next_beat
            || connection.channels.values().any(|channel| self.is_ready(connection, channel))
    }

    pub fn work(&mut self, at: usize, oracle: &mut Oracle) {
        let connection = &mut self.connections[at];
        if !connection.is_live() {
            connection.state = State::Gone;
            return self.release(at, oracle);
        }
        if connection.wire.core_closed && connection.blocked_at.is_none() && one_in(&mut oracle.rng, 3) {
            return connection.reset(oracle);
        }
        if oracle.now >= connection.next_beat {
            connection.next_beat = oracle.now + connection.heartbeat;
            connection.wire.beat();
        }
        for _ in 0..pick(&mut oracle.rng, &[1, 4, 60]) {
            if !self.read(at, oracle) {
                break;
            }
        }
        for number in self.connections[at].channels.keys().copied().collect::<Vec<_>>() {
            for _ in 0..pick(&mut oracle.rng, &[0, 1, 4, 60]) {
                let connection = &self.connections[at];
                if !connection.channels.get(&number).is_some_and(|channel| self.is_ready(connection, channel)) {
                    break;
                }
                self.with_channel(at, number, oracle, Channel::work);
            }
        }
        let connection = &mut self.connections[at];
        connection.check_sharing(oracle);
        if connection.state == State::Leaving && connection.channels.values().all(|channel| channel.inbox.is_empty()) {
            connection.channels.values().for_each(|channel| channel.check_buffers(connection.drained, oracle));
            connection
                .channels
                .values()
                .filter(|_| connection.drained)
                .for_each(|channel| channel.check_drained(oracle));
            connection.wire.send(0, Method::ConnectionCloseOk {});
            (connection.state, connection.wire.peer_closed) = (State::Gone, true);
            self.release(at, oracle);
        }
    }

    fn with_channel(
        &mut self,
        at: usize,
        number: u16,
        oracle: &mut Oracle,
        step: fn(&mut Channel, &mut Context) -> Result<(), Refusal>,
    ) {
        let Connection { wire, channels, reserved_for, drained, .. } = &mut self.connections[at];
        let (queues, exchanges, frame_max) = (&mut self.queues, &mut self.exchanges, self.frame_max);
        let mut context = Context {
            connection: at,
            number,
            wire,
            frame_max,
            drained: *drained,
            reserved_for,
            queues,
            exchanges,
            oracle,
        };
        let Some(channel) = channels.get_mut(&number) else { return };
        match step(channel, &mut context) {
            Ok(()) if channel.finished => drop(channels.remove(&number)),
            Ok(()) => {}
            Err(refusal) if refusal.code < 500 => channel.fail(&refusal, &mut context),
            Err(refusal) => self.close_for_mistake(at, &refusal, oracle),
        }
    }

    /// For the mistakes that only a broker can recognise.
    fn close_for_mistake(&mut self, at: usize, refusal: &Refusal, oracle: &mut Oracle) {
        let clients = self.connections[at].clients(oracle);
        assert!(clients.len() < 2, "'{}' ended a link that {clients:?} share", refusal.text);
        oracle.saw("mistake met at the broker");
        self.connections[at].failures.push(Cause::MistakeAtBroker);
        self.connections[at].close(refusal.code, &refusal.text, refusal.about);
        self.release(at, oracle);
    }

    /// Says whether there may be more.
    fn read(&mut self, at: usize, oracle: &mut Oracle) -> bool {
        let channels: usize = self.connections.iter().map(|connection| connection.channels.len()).sum();
        let connection = &mut self.connections[at];
        if connection.state == State::Header {
            if connection.wire.from_core.len() >= PROTOCOL_HEADER.len() {
                assert!(connection.wire.from_core.starts_with(PROTOCOL_HEADER), "a link began with no protocol header");
                connection.wire.from_core.advance(PROTOCOL_HEADER.len());
                let (properties, mechanisms, locales) = (Table::default(), b"PLAIN", b"en_US");
                connection
                    .wire
                    .send(0, Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales });
                connection.state = State::Expecting(MethodId::CONNECTION_START_OK);
            }
            return false;
        }
        if !connection.is_live() || (connection.blocked_at.is_some() && self.alarm_since.is_some()) {
            return false;
        }
        let resumed = connection.blocked_at.take().inspect(|_| connection.wire.send(0, Method::ConnectionUnblocked {}));
        let unit = resumed.or_else(|| connection.wire.next_unit(&mut connection.input, self.frame_max));
        connection.unread = unit.is_some();
        let Some(unit) = unit else { return false };
        match (connection.state, unit.id()) {
            (State::Closing, MethodId::CONNECTION_CLOSE_OK) => connection.reset(oracle),
            (State::Closing, _) => {}
            (State::Expecting(wanted), id) if id == wanted && unit.channel == 0 => self.handshake(at, &unit, oracle),
            (State::Running, MethodId::BASIC_PUBLISH) if self.alarm_since.is_some() => {
                connection.wire.send(0, Method::ConnectionBlocked { reason: b"low on memory" });
                connection.blocked_at = Some(unit);
            }
            (State::Running, _) if unit.channel == 0 => self.connection_method(at, &unit, oracle),
            (State::Running, MethodId::CHANNEL_OPEN) if channels >= self.most_channels => {
                connection.close(code::NOT_ALLOWED, "NOT_ALLOWED - user channel limit is reached", unit.id());
                connection.failures.extend([Cause::LinkLost, Cause::BrokerLimit]);
                self.release(at, oracle);
            }
            (State::Running, _) => self.channel_unit(at, unit),
            (state, _) => illegal(&unit, &format!("in state {state:?}")),
        }
        true
    }

    fn handshake(&mut self, at: usize, unit: &Unit, oracle: &Oracle) {
        let running = self.connections.iter().filter(|connection| connection.state == State::Running).count();
        let (connection, channel_max, frame_max) = (&mut self.connections[at], self.channel_max, self.frame_max);
        match unit.method() {
            Method::ConnectionStartOk { response, .. } => {
                let parts: Vec<_> = response.split(|&byte| byte == 0).collect();
                if parts[2] != PASSWORD {
                    return connection.close(code::ACCESS_REFUSED, "ACCESS_REFUSED - login", MethodId::default());
                }
                connection.user = parts[1].to_vec();
                connection.wire.send(0, Method::ConnectionTune { channel_max, frame_max, heartbeat: 60 });
                connection.state = State::Expecting(MethodId::CONNECTION_TUNE_OK);
            }
            Method::ConnectionTuneOk { channel_max: channels, frame_max: frames, heartbeat } => {
                if !(1..=channel_max).contains(&channels) || !(8192..=frame_max).contains(&frames) {
                    illegal(unit, "outside the offer");
                }
                connection.heartbeat = Duration::from_secs(heartbeat.into());
                connection.next_beat = oracle.now + connection.heartbeat;
                connection.state = State::Expecting(MethodId::CONNECTION_OPEN);
            }
            _ if running >= self.most_connections => {
                connection.failures.push(Cause::BrokerLimit);
                connection.close(code::NOT_ALLOWED, "NOT_ALLOWED - user connection limit is reached", unit.id());
            }
            _ => {
                connection.wire.send(0, Method::ConnectionOpenOk { reserved: &[] });
                connection.state = State::Running;
            }
        }
    }

    fn connection_method(&mut self, at: usize, unit: &Unit, oracle: &mut Oracle) {
        let connection = &mut self.connections[at];
        match unit.method() {
            Method::ConnectionClose { .. } => connection.state = State::Leaving,
            Method::UpdateSecret { secret: BAD_SECRET, .. } => {
                self.close_for_mistake(
                    at,
                    &Refusal::new(code::NOT_ALLOWED, unit.id(), "the secret was refused"),
                    oracle,
                );
            }
            Method::UpdateSecret { reason, .. } => {
                let app = usize::from(reason[0]);
                assert!(connection.reserved_for.replace(app).is_none_or(|it| it == app), "a secret on another's link");
                connection.wire.send(0, Method::UpdateSecretOk {});
            }
            _ => illegal(unit, "on channel 0"),
        }
    }

    fn channel_unit(&mut self, at: usize, unit: Unit) {
        let channels = &mut self.connections[at].channels;
        let is_full = channels.len() >= self.channel_max.into();
        match (unit.id(), channels.get_mut(&unit.channel)) {
            (MethodId::CHANNEL_OPEN, Some(_)) => illegal(&unit, "on an open channel"),
            (MethodId::CHANNEL_OPEN, None) if is_full => illegal(&unit, "past channel_max"),
            (MethodId::CHANNEL_OPEN, None) => channels.entry(unit.channel).or_default().inbox.push_back(unit),
            (_, None) => illegal(&unit, "on a closed channel"),
            (MethodId::CHANNEL_CLOSE_OK, Some(channel)) if !channel.failed => illegal(&unit, "with no close"),
            (MethodId::CHANNEL_CLOSE_OK, Some(channel)) if channel.close_received && !channel.inbox.is_empty() => {
                illegal(&unit, "before the answer to a crossing close, which it can destroy")
            }
            (MethodId::CHANNEL_CLOSE_OK, Some(_)) => drop(channels.remove(&unit.channel)),
            (_, Some(channel)) if channel.close_received => illegal(&unit, "after a close"),
            (id, Some(channel)) => {
                channel.close_received = id == MethodId::CHANNEL_CLOSE;
                channel.inbox.push_back(unit);
            }
        }
    }
}
