//! A random client. It keeps the books that a strict library would, and checks all that it is sent.

mod act;
mod audit;
mod exchanges;
mod excuses;
mod holdings;
mod mistakes;
mod react;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::BytesMut;

use super::broker::Broker;
use super::oracle::{Oracle, Ticket};
use super::scenario::{one_in, pick};
use super::topology::Item;
use super::wire::Wire;
use crate::Time;
use crate::frame::{Method, MethodId, PROTOCOL_HEADER, code};
use act::Operation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Expecting(MethodId),
    Open,
    /// It has sent connection.close.
    Leaving,
    Gone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Plain,
    Confirm,
    Transaction,
}

/// A queue that the client declared for itself.
#[derive(Clone, Debug)]
struct Queue {
    name: Vec<u8>,
    label: Vec<u8>,
    flags: u8,
    /// The one channel that has used it, or 0 after several have.
    used_by: Ticket,
    since: Time,
}

/// What an answer must say, or what it settles.
#[derive(Debug)]
enum Detail {
    Nothing,
    Named(Vec<u8>),
    Declared(Queue),
    Consumer(Consumer),
    Get {
        no_ack: bool,
    },
    Committed(Vec<usize>),
    /// Of topology, and when it was asked for.
    Change(Item, Time),
    /// Only a channel error may answer it.
    Forbidden,
}

#[derive(Clone, Debug, Default)]
struct Consumer {
    tag: Vec<u8>,
    /// It has been sent a cancel, or its queue a delete.
    ending: bool,
    queue: Vec<u8>,
    /// The client's auto-delete queue, which ends with it.
    own_queue: Option<Queue>,
    last_delivery: Option<usize>,
    received: i64,
    since: Time,
}

#[derive(Default)]
struct Channel {
    ticket: Ticket,
    awaited: VecDeque<(MethodId, Detail)>,
    /// Content frames that other channels' frames may overtake.
    unsent: Vec<Vec<u8>>,
    mode: Mode,
    prefetch: u16,
    had_global_prefetch: bool,
    last_queue: Option<Vec<u8>>,
    /// The messages that a close-ok vouches for.
    published: Vec<usize>,
    last_publish: u64,
    unconfirmed: BTreeMap<u64, usize>,
    uncommitted: Vec<usize>,
    consumers: Vec<Consumer>,
    last_tag: u64,
    /// By delivery tag, the delivery's serial number.
    unacked: BTreeMap<u64, usize>,
    settled_in_transaction: Vec<(u64, usize)>,
    /// Closes that await their close-ok.
    closes: u8,
    /// The proxy has closed it too.
    crossed: bool,
    recovered: bool,
    has_cancelled: bool,
    /// It has been sent basic.cancel.
    has_lost_consumer: bool,
    has_asked_without_waiting: bool,
    /// It has consumed from a stream, and so only acks.
    streams: bool,
    /// When it was last answered, or began to wait.
    progress_at: Time,
}

pub struct App {
    index: usize,
    pub wire: Wire,
    input: BytesMut,
    state: State,
    operations: Vec<Operation>,
    actions_left: u32,
    next_action: Time,
    /// It does not wait for answers.
    pipelines: bool,
    has_capabilities: bool,
    knows_password: bool,
    frame_max: u32,
    heartbeat: u16,
    next_beat: Time,
    reads_from: Time,
    channels: BTreeMap<u16, Channel>,
    queues: Vec<Queue>,
    names_used: u32,
    blocked: bool,
    secrets_awaited: u32,
    pub has_own_secret: bool,
    /// The connection error that it has earned.
    mistake: Option<u16>,
    connected_at: Time,
    opened_at: Time,
    published_at: Option<Time>,
    /// When a recovery last gave up one of its consumers.
    consumer_lost_at: Option<Time>,
    /// When it sent connection.close, and when the proxy did.
    left_at: Time,
    closed_at: Option<Time>,
    /// Since when it has awaited the answer to some close or cancel, or last did.
    ending_since: Time,
    most_channels: usize,
    /// The most bytes of messages that it has had under way at once.
    most_unfinished: u64,
    /// Each message outside a transaction, and how much the core must read to have all of it.
    sent_whole: Vec<(usize, usize, Mode)>,
}

impl App {
    pub fn new(index: usize, mut wire: Wire, oracle: &mut Oracle) -> Self {
        let rng = &mut oracle.rng;
        trace!("  {wire} is client {index}");
        wire.put(PROTOCOL_HEADER);
        Self {
            index,
            wire,
            input: BytesMut::new(),
            state: State::Expecting(MethodId::CONNECTION_START),
            operations: Operation::mix(rng, &oracle.scenario),
            actions_left: if oracle.scenario.message_heavy { 50 } else { pick(rng, &[6, 20, 40]) },
            next_action: Time::ZERO,
            pipelines: rng.bool(),
            has_capabilities: !one_in(rng, 5),
            knows_password: !one_in(rng, 30),
            frame_max: pick(rng, &[4096, 131_072]),
            heartbeat: pick(rng, &[0, 0, 4, 60]),
            next_beat: Time::MAX,
            reads_from: Time::ZERO,
            channels: BTreeMap::new(),
            queues: Vec::new(),
            names_used: 0,
            blocked: false,
            secrets_awaited: 0,
            has_own_secret: false,
            mistake: None,
            connected_at: oracle.now,
            opened_at: Time::MAX,
            published_at: None,
            consumer_lost_at: None,
            left_at: Time::MAX,
            closed_at: None,
            ending_since: Time::MAX,
            most_channels: 0,
            most_unfinished: 0,
            sent_whole: Vec::new(),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.state == State::Gone
    }

    pub fn is_logging_in(&self) -> bool {
        self.state == State::Expecting(MethodId::CONNECTION_TUNE)
    }

    pub fn channel_numbers(&self) -> impl Iterator<Item = u16> {
        self.channels.keys().copied()
    }

    /// By `auth.admit_in_outage`, it may have been let in and held at once.
    pub fn may_be_admitted_unchecked(&self, at: Time, oracle: &Oracle) -> bool {
        oracle.scenario.admits_in_outage && at <= self.opened_at
    }

    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Those that the core has read whole.
    pub fn publishes_read(&self) -> impl Iterator<Item = usize> {
        self.sent_whole.iter().filter(|&&(_, end, _)| end <= self.wire.read_by_core).map(|&(message, ..)| message)
    }

    fn is_ending(&self) -> bool {
        let cancels = |channel: &Channel| channel.awaited.iter().any(|(id, _)| *id == MethodId::BASIC_CANCEL_OK);
        self.state == State::Leaving || self.channels.values().any(|channel| channel.closes > 0 || cancels(channel))
    }

    pub fn has_plans(&self) -> bool {
        self.actions_left > 0 && !matches!(self.state, State::Leaving | State::Gone)
    }

    pub fn consumes(&self, tag: &[u8]) -> bool {
        !self.is_gone() && self.channels.values().flat_map(|channel| &channel.consumers).any(|it| it.tag == tag)
    }

    pub fn stop_acting(&mut self) {
        self.actions_left = 0;
        if self.is_gone() {
            return;
        }
        self.channels.keys().copied().collect::<Vec<_>>().into_iter().for_each(|number| self.flush(number));
    }

    pub fn wake_times(&self) -> [Time; 4] {
        let next_action = if self.has_plans() { self.next_action } else { Time::MAX };
        [self.wire.delayed_until, next_action, self.next_beat, self.reads_from]
    }

    fn may_act(&self, now: Time) -> bool {
        let answered = || self.channels.values().all(|channel| channel.awaited.is_empty() && channel.closes == 0);
        self.state == State::Open && self.actions_left > 0 && now >= self.next_action && (self.pipelines || answered())
    }

    pub fn has_work(&self, now: Time) -> bool {
        let has_input = now >= self.reads_from && (self.wire.core_closed || !self.wire.from_core.is_empty());
        !self.is_gone() && (has_input || now >= self.next_beat || self.may_act(now))
    }

    pub fn work(&mut self, broker: &Broker, oracle: &mut Oracle) {
        if oracle.now >= self.next_beat {
            self.next_beat = oracle.now + Duration::from_secs(self.heartbeat.into());
            self.wire.beat();
        }
        if oracle.now >= self.reads_from && !one_in(&mut oracle.rng, 4) {
            while !self.is_gone()
                && let Some(unit) = self.wire.next_unit(&mut self.input, self.frame_max)
            {
                let sent_at = self.wire.sent_at(oracle.now);
                self.react(&unit, sent_at, broker, oracle);
            }
            if self.wire.core_closed && !self.is_gone() {
                assert!(self.excuses_hang_up(oracle), "client {} was dropped without a word", self.index);
                self.hang_up();
            }
        }
        if matches!(self.state, State::Expecting(_)) && one_in(&mut oracle.rng, 300) {
            self.crash(oracle);
        }
        while self.may_act(oracle.now) {
            let was_ending = self.is_ending();
            self.act(oracle);
            if !was_ending && self.is_ending() {
                self.ending_since = oracle.now;
            }
            if oracle.rng.bool() {
                break;
            }
        }
    }

    fn flush(&mut self, number: u16) {
        let Some(channel) = self.channels.get_mut(&number).filter(|channel| !channel.unsent.is_empty()) else { return };
        channel.unsent.drain(..).for_each(|frame| self.wire.put(&frame));
        let counts = channel.mode != Mode::Transaction && !self.wire.peer_closed && !self.wire.core_closed;
        if let Some(&message) = channel.published.last().filter(|_| counts) {
            self.sent_whole.push((message, self.wire.read_by_core + self.wire.to_core.len(), channel.mode));
        }
    }

    fn send(&mut self, number: u16, method: Method) {
        self.flush(number);
        self.wire.send(number, method);
    }

    fn hang_up(&mut self) {
        trace!("    {} hangs up", self.wire);
        (self.state, self.wire.peer_closed, self.next_beat) = (State::Gone, true, Time::MAX);
    }

    fn crash(&mut self, oracle: &mut Oracle) {
        self.wire.to_core.truncate(oracle.rng.usize(..=self.wire.to_core.len()));
        // A machine that loses power sends no FIN, and only heartbeats show that it is gone.
        let vanishes = self.state == State::Open && self.heartbeat == 4 && oracle.rng.bool();
        self.hang_up();
        self.wire.peer_closed = !vanishes;
    }

    pub fn leave(&mut self, oracle: &mut Oracle) {
        oracle.has_left[self.index] = true;
        if self.state == State::Open && !one_in(&mut oracle.rng, 4) {
            self.stop_acting();
            if !self.is_ending() {
                self.ending_since = oracle.now;
            }
            self.send(0, Method::ConnectionClose { code: code::SUCCESS, text: b"bye", class: 0, method: 0 });
            (self.state, self.next_beat, self.left_at) = (State::Leaving, Time::MAX, oracle.now);
        } else if !self.is_gone() {
            self.crash(oracle);
        }
    }
}
