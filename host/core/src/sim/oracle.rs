//! The truth that neither side of the proxy sees whole: who sent what, and what became of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::LazyLock;

use fastrand::Rng;

use super::faults::Fault;
use super::scenario::Scenario;
use super::wire::Unit;
use crate::Time;

pub type Sightings = BTreeMap<&'static str, u64>;

/// Without these the checks would pass for want of anything to check.
pub const MUST_BE_SEEN: [&str; 17] = [
    "publish acked",
    "publish nacked",
    "publish returned",
    "delivery acked",
    "transaction committed",
    "close vouched for a publish",
    "closes crossed at the broker",
    "closes crossed at a client",
    "repeated close answered",
    "mistake refused",
    "mistake met at the broker",
    "client blocked",
    "consumer attached again",
    "consumer cancelled",
    "reading paused",
    "secret updated",
    "stream read",
];

pub const LARGEST_BODY: usize = 700_000;

/// Names one life of one client channel. It travels in the `ticket` field, which the core leaves alone.
pub type Ticket = u16;

pub struct Message {
    /// 0 for one that did not come through the proxy.
    pub author: Ticket,
    pub size: usize,
    pub in_broker: bool,
    /// The broker or the proxy has nacked it.
    pub refused: bool,
    /// All of its transaction, once the commit has been sent.
    pub committed_with: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Acked,
    Requeued,
    Dropped,
}

pub struct Delivery {
    pub message: usize,
    pub to: Ticket,
    /// Empty for basic.get.
    pub consumer: Vec<u8>,
    pub no_ack: bool,
    pub received: bool,
    /// More than one only after a rollback.
    pub asked: Vec<Outcome>,
    pub outcome: Option<Outcome>,
}

/// What every actor is handed at its turn.
pub struct Oracle {
    pub rng: Rng,
    pub now: Time,
    pub scenario: Scenario,
    pub messages: Vec<Message>,
    pub deliveries: Vec<Delivery>,
    /// The client of each ticket.
    tickets: Vec<usize>,
    last_handled: BTreeMap<Ticket, usize>,
    /// By tag: the channel, and the prefetch that it began under.
    pub consumers: BTreeMap<Vec<u8>, (Ticket, u16)>,
    pub happened: BTreeSet<Fault>,
    /// The broker has closed some channel, and so has dropped what followed on it.
    pub channel_failed: bool,
    /// The clients that the policy chose not to hold.
    pub let_go: Rc<RefCell<BTreeSet<usize>>>,
    pub sightings: Sightings,
}

pub fn user_of(app: usize) -> &'static [u8] {
    if app % 4 == 3 { b"other" } else { b"user" }
}

impl Oracle {
    pub fn new(rng: Rng, scenario: Scenario) -> Self {
        Self {
            rng,
            now: Time::ZERO,
            scenario,
            messages: Vec::new(),
            deliveries: Vec::new(),
            tickets: vec![usize::MAX],
            last_handled: BTreeMap::new(),
            consumers: BTreeMap::new(),
            happened: BTreeSet::new(),
            channel_failed: false,
            let_go: Rc::default(),
            sightings: Sightings::new(),
        }
    }

    pub fn saw(&mut self, what: &'static str) {
        *self.sightings.entry(what).or_default() += 1;
    }

    pub fn had(&self, faults: &[Fault]) -> bool {
        faults.iter().any(|fault| self.happened.contains(fault))
    }

    pub fn lost_a_link(&self) -> bool {
        use Fault::*;
        self.had(&[Reset, ForcedClose, InternalError, Silence, Garbage, Outage, Drain])
    }

    /// Nothing has happened that may cost a client anything that it sent.
    pub fn is_peaceful(&self) -> bool {
        let ended = self.had(&[Fault::Shutdown, Fault::Eviction]);
        !(ended || self.lost_a_link() || self.channel_failed || self.scenario.meddles || self.scenario.cramped)
    }

    /// Deliveries may have gone back to their queue behind a client's back.
    pub fn may_have_requeued(&self) -> bool {
        !self.is_peaceful() || self.scenario.reaps || self.scenario.shares_consumers
    }

    pub fn new_ticket(&mut self, app: usize) -> Ticket {
        self.tickets.push(app);
        (self.tickets.len() - 1) as Ticket
    }

    pub fn app_of(&self, ticket: Ticket) -> usize {
        self.tickets[usize::from(ticket)]
    }

    pub fn new_message(&mut self, author: Ticket, size: usize) -> usize {
        self.messages.push(Message { author, size, in_broker: false, refused: false, committed_with: Vec::new() });
        self.messages.len() - 1
    }

    pub fn body(&self, message: usize) -> &'static [u8] {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut rng = Rng::with_seed(0);
            (0..LARGEST_BODY + 256).map(|_| rng.u8(..)).collect()
        });
        &NOISE[message % 256..][..self.messages[message].size]
    }

    /// The message that a unit carries, which must be intact.
    pub fn identify(&self, unit: &Unit) -> usize {
        let id = unit.properties().message_id.and_then(|id| id.try_into().ok()).expect("a message lost its id");
        let message = usize::from_be_bytes(id);
        assert!(unit.body == self.body(message), "the body of message {message} was damaged");
        message
    }

    /// The tail of a link that the proxy has given up can arrive after what was sent on the next one.
    pub fn store(&mut self, id: usize, link_is_lost: bool) {
        let message = &mut self.messages[id];
        assert!(!std::mem::replace(&mut message.in_broker, true), "message {id} reached the broker twice");
        if !link_is_lost && let Some(before) = self.last_handled.insert(message.author, id) {
            assert!(before < id, "message {id} was overtaken by message {before} of its channel");
        }
    }

    /// A settlement has reached the broker.
    pub fn check_settlement(&self, serial: usize, outcome: Outcome) {
        let by_policy = match outcome {
            Outcome::Acked => false,
            Outcome::Requeued => self.scenario.reaps || self.scenario.meddles,
            Outcome::Dropped => self.scenario.meddles && !self.deliveries[serial].received,
        };
        let asked = &self.deliveries[serial].asked;
        assert!(by_policy || asked.contains(&outcome), "delivery {serial} was {outcome:?}; its client said {asked:?}");
    }
}
