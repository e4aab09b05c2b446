//! A random client. It keeps the books that a strict library would, and checks all that it is sent.

mod act;
mod excuses;
mod mistakes;
mod react;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::BytesMut;

use super::broker::Broker;
use super::faults::Fault;
use super::oracle::{Oracle, Outcome, Ticket};
use super::scenario::{one_in, pick};
use super::wire::{Wire, text};
use crate::Time;
use crate::frame::{Method, MethodId, PROTOCOL_HEADER, code};
use act::Verb;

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
    bound: bool,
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
    /// Only a channel error may answer it.
    Forbidden,
}

#[derive(Clone, Debug, Default)]
struct Consumer {
    tag: Vec<u8>,
    /// It has been sent a cancel, or its queue a delete.
    ending: bool,
    queue: Vec<u8>,
    last_delivery: Option<usize>,
    received: i64,
}

#[derive(Default)]
struct Channel {
    ticket: Ticket,
    awaited: VecDeque<(MethodId, Detail)>,
    /// Content frames that other channels' frames may overtake.
    unsent: Vec<Vec<u8>>,
    mode: Mode,
    prefetch: u16,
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
    /// It has earned a channel error.
    slipped: bool,
    recovered: bool,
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
    verbs: Vec<Verb>,
    actions_left: u32,
    next_action: Time,
    /// It does not wait for answers.
    pipelines: bool,
    has_capabilities: bool,
    knows_password: bool,
    frame_max: u32,
    heartbeat: u16,
    next_beat: Time,
    deaf_until: Time,
    channels: BTreeMap<u16, Channel>,
    queues: Vec<Queue>,
    names_used: u32,
    blocked: bool,
    secrets_awaited: u32,
    /// The connection error that it has earned.
    mistake: Option<u16>,
    slipped: bool,
    has_published: bool,
    /// Each message outside a transaction, and how much the core must read to have all of it.
    legacy: Vec<(usize, usize)>,
}

impl App {
    pub fn new(index: usize, mut wire: Wire, oracle: &mut Oracle) -> Self {
        let rng = &mut oracle.rng;
        wire.put(PROTOCOL_HEADER);
        Self {
            index,
            wire,
            input: BytesMut::new(),
            state: State::Expecting(MethodId::CONNECTION_START),
            verbs: Verb::repertoire(rng),
            actions_left: pick(rng, &[6, 20, 40]),
            next_action: Time::ZERO,
            pipelines: rng.bool(),
            has_capabilities: !one_in(rng, 5),
            knows_password: !one_in(rng, 30),
            frame_max: pick(rng, &[4096, 131_072]),
            heartbeat: pick(rng, &[0, 0, 4, 60]),
            next_beat: Time::MAX,
            deaf_until: Time::ZERO,
            channels: BTreeMap::new(),
            queues: Vec::new(),
            names_used: 0,
            blocked: false,
            secrets_awaited: 0,
            mistake: None,
            slipped: false,
            has_published: false,
            legacy: Vec::new(),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.state == State::Gone
    }

    pub fn has_plans(&self) -> bool {
        self.actions_left > 0 && !matches!(self.state, State::Leaving | State::Gone)
    }

    pub fn consumes(&self, tag: &[u8]) -> bool {
        !self.is_gone() && self.channels.values().flat_map(|channel| &channel.consumers).any(|it| it.tag == tag)
    }

    pub fn calm_down(&mut self) {
        self.actions_left = 0;
        if self.is_gone() {
            return;
        }
        self.channels.keys().copied().collect::<Vec<_>>().into_iter().for_each(|number| self.flush(number));
    }

    pub fn wake_times(&self) -> [Time; 4] {
        let next_action = if self.has_plans() { self.next_action } else { Time::MAX };
        [self.wire.delayed_until, next_action, self.next_beat, self.deaf_until]
    }

    fn may_act(&self, now: Time) -> bool {
        let answered = || self.channels.values().all(|channel| channel.awaited.is_empty() && channel.closes == 0);
        self.state == State::Open && self.actions_left > 0 && now >= self.next_action && (self.pipelines || answered())
    }

    pub fn has_work(&self, now: Time) -> bool {
        let has_input = now >= self.deaf_until && (self.wire.core_closed || !self.wire.from_core.is_empty());
        !self.is_gone() && (has_input || now >= self.next_beat || self.may_act(now))
    }

    pub fn work(&mut self, broker: &Broker, oracle: &mut Oracle) {
        if oracle.now >= self.next_beat {
            self.next_beat = oracle.now + Duration::from_secs(self.heartbeat.into());
            self.wire.beat();
        }
        if oracle.now >= self.deaf_until && !one_in(&mut oracle.rng, 4) {
            while !self.is_gone()
                && let Some(unit) = self.wire.next_unit(&mut self.input, self.frame_max)
            {
                self.react(&unit, broker, oracle);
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
            self.act(oracle);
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
            self.legacy.push((message, self.wire.read_by_core + self.wire.to_core.len()));
        }
    }

    fn send(&mut self, number: u16, method: Method) {
        self.flush(number);
        self.wire.send(number, method);
    }

    fn hang_up(&mut self) {
        trace!("    {:?} hangs up", self.wire.endpoint);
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
        if self.state == State::Open && !one_in(&mut oracle.rng, 4) {
            self.calm_down();
            self.send(0, Method::ConnectionClose { code: code::SUCCESS, text: b"bye", class: 0, method: 0 });
            (self.state, self.next_beat) = (State::Leaving, Time::MAX);
        } else if !self.is_gone() {
            self.crash(oracle);
        }
    }

    /// Says what it is still waiting for.
    pub fn audit(&self, broker: &Broker, oracle: &Oracle) -> Result<(), String> {
        let lacks = |what: String| Err(format!("client {} {what}", self.index));
        match self.state {
            State::Gone => return Ok(()),
            State::Open if self.blocked => return lacks("is still blocked".into()),
            State::Open if self.secrets_awaited > 0 => return lacks("awaits update-secret-ok".into()),
            State::Open if self.mistake.is_some() && oracle.is_peaceful() => return lacks("goes unpunished".into()),
            State::Open => {}
            state => return lacks(format!("is still {state:?}")),
        }
        for (number, channel) in &self.channels {
            if let Some((answer, _)) = channel.awaited.front() {
                return lacks(format!("awaits {answer} on channel {number}"));
            } else if channel.closes > 0 || !channel.unconfirmed.is_empty() {
                return lacks(format!("awaits a close-ok or confirms {:?} on channel {number}", channel.unconfirmed));
            }
            for consumer in channel.consumers.iter().filter(|consumer| !consumer.ending) {
                let count = broker.consumer_tags().filter(|&tag| tag == consumer.tag).count();
                // A client without the capability is told nothing of a deleted queue, as by the broker.
                if count != 1 && (self.has_capabilities || !oracle.had(&[Fault::QueueDeleted, Fault::Outage])) {
                    return lacks(format!("has consumer {}, which the broker has {count} times", text(&consumer.tag)));
                }
            }
            let is_missing = |delivery: &&super::oracle::Delivery| {
                delivery.to == channel.ticket && !delivery.received && delivery.outcome.is_none()
            };
            if let Some(delivery) = oracle.deliveries.iter().find(is_missing) {
                return lacks(format!("has not been given message {}, which the broker delivered", delivery.message));
            }
        }
        for queue in self.queues.iter().filter(|queue| !self.may_have_lost(queue, oracle)) {
            if !broker.queues.labelled(&queue.label).any(|found| found.bound || !queue.bound) {
                return lacks(format!("lacks its queue {} or that queue's binding", text(&queue.label)));
            }
        }
        Ok(())
    }

    /// However it left, the whole messages that the proxy read from it have reached the broker.
    pub fn check_legacy(&self, oracle: &Oracle) {
        if oracle.is_peaceful() && self.mistake.is_none() && !self.slipped && !self.may_lose_channels(oracle) {
            for &(message, _) in self.legacy.iter().filter(|&&(_, end)| end <= self.wire.read_by_core) {
                let sent = &oracle.messages[message];
                assert!(sent.in_broker || sent.refused, "message {message} of client {} vanished", self.index);
            }
        }
    }

    /// At a close-ok.
    fn check_closed(&self, channel: &Channel, oracle: &mut Oracle) {
        if !self.excuses_lost_publishes(oracle) && channel.mode != Mode::Transaction {
            for &message in &channel.published {
                let sent = &oracle.messages[message];
                assert!(sent.in_broker || sent.refused, "close-ok came while the broker lacks message {message}");
                oracle.saw("close vouched for a publish");
            }
        }
        if oracle.may_have_requeued() || self.slipped || self.mistake.is_some() {
            return;
        }
        for (serial, delivery) in oracle.deliveries.iter().enumerate().filter(|(_, it)| it.to == channel.ticket) {
            let wanted = delivery.asked.last().copied().unwrap_or(Outcome::Requeued);
            let is_exact = !delivery.no_ack && !channel.recovered && channel.mode != Mode::Transaction;
            let fits = delivery.outcome.is_some_and(|outcome| outcome == wanted || !is_exact);
            assert!(fits, "close-ok came while delivery {serial} is {:?} and not {wanted:?}", delivery.outcome);
        }
    }
}
