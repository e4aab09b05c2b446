//! The truth that neither side of the proxy sees whole: who sent what, and what became of it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::LazyLock;

use fastrand::Rng;

use super::incidents::{Cause, Incidents, Period, Scope};
use super::scenario::Scenario;
use super::topology::{Effect, Item, Topology};
use super::wire::Unit;
use crate::frame::{Properties, Value};
use crate::policy::Terms;
use crate::{Limits, Time};

pub type Coverage = BTreeMap<&'static str, u64>;

/// Without these the checks would pass for want of anything to check.
pub const MUST_BE_SEEN: &[&str] = &[
    "publish acked",
    "a link was rebalanced",
    "a publisher served by the other group",
    "a consumer served by the other group",
    "publish nacked",
    "publish returned",
    "publish outlived its client",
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
    "waited for memory",
    "secret updated",
    "stream read",
    "clients served on two workers",
    "twenty clients served",
    "routed through an exchange",
    "exchange auto-deleted",
    "exchange declared again",
    "queue declared again",
    "queue bound again",
    "exchange bound again",
    "exchange back after a restart",
    "binding back after a restart",
    "binding back on another worker's exchange",
    "bound under a new queue name",
    "removal outlasted a recovery",
    "loss spared a client of its pool",
    "closed at a limit",
    "held publish waited for topology",
    "publish sent again",
    "settled by a redelivery",
    "settled on a drained link",
    "durable topology back after a restart",
    "told of deliveries that are gone",
    "sole consumer moved",
    "told of a lost reply",
    "told of an unknown outcome",
    "told of a refusal",
    "told of a lock that another has",
    "refused step tried again",
    "close answered in an outage",
    "ticket ran out",
    "login resumed",
    "request resumed",
    "publish resumed",
    "delivery resumed",
    "settlement resumed",
    "publish absorbed",
    "publish passed in a batch",
    "waiting publish batched",
    "delivery absorbed",
    "settlement replaced",
    "marked message lost",
    "marked publish confirmed",
    "marked publish returned",
    "marked delivery settled",
];

/// The header with a delivery's serial number. A broker changes it at each redelivery.
pub const SERIAL: &str = "x-delivery-count";

pub const LARGEST_BODY: usize = 700_000;

/// Names one life of one client channel. It travels in the `ticket` field, which the core leaves alone.
pub type Ticket = u16;

pub struct Message {
    /// 0 for one that did not come through the proxy.
    pub author: Ticket,
    pub size: usize,
    /// The exchange and the routing key, unless it is for the default exchange.
    pub route: Option<(Vec<u8>, Vec<u8>)>,
    pub sent_at: Time,
    pub stored_at: Option<Time>,
    pub times_stored: u32,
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

impl Message {
    pub fn is_stored(&self) -> bool {
        self.stored_at.is_some()
    }
}

pub struct Delivery {
    /// When it was sent, or when the proxy gave up its link if that was earlier.
    pub at: Time,
    pub message: usize,
    pub queue: usize,
    pub to: Ticket,
    pub is_redelivery: bool,
    /// The broker has had the client's settlement, for this delivery or for one in its place.
    pub is_settled_as_asked: bool,
    /// Empty for basic.get.
    pub consumer: Vec<u8>,
    pub no_ack: bool,
    pub received: bool,
    /// More than one only after a rollback.
    pub asked: Vec<Outcome>,
    pub outcome: Option<Outcome>,
}

/// Which of a client's channels a ticket names, and for how long.
struct ChannelLife {
    app: usize,
    number: u16,
    from: Time,
    until: Time,
}

#[derive(Clone, Copy)]
pub struct Subscription {
    pub channel: Ticket,
    /// The one that it began under.
    pub prefetch: u16,
    pub since: Time,
}

/// What every actor is handed at its turn.
pub struct Oracle {
    pub rng: Rng,
    pub now: Time,
    pub scenario: Scenario,
    pub limits: Limits,
    /// The broker's.
    pub channel_max: u16,
    pub messages: Vec<Message>,
    pub deliveries: Vec<Delivery>,
    tickets: Vec<ChannelLife>,
    last_handled: BTreeMap<Ticket, usize>,
    /// By tag.
    pub consumers: BTreeMap<Vec<u8>, Subscription>,
    pub incidents: Rc<Incidents>,
    /// The first time that a node was taken out of rotation.
    pub drained_at: Option<Time>,
    /// The latest step of a cutover. From then on any link may be left for the other group.
    pub steering: Option<crate::cutover::Steering>,
    /// The channels that have had an exclusive consumer.
    pub soles: Vec<Ticket>,
    /// By client.
    pub has_left: Vec<bool>,
    pub topology: Topology,
    pub coverage: Coverage,
}

pub fn serial_of(properties: Properties) -> usize {
    let Some(Value::Int(serial)) = properties.headers.and_then(|it| it.get(SERIAL)) else {
        panic!("a delivery lost its serial")
    };
    serial as usize
}

pub fn user_of(app: usize) -> &'static [u8] {
    if app % 4 == 3 { b"other" } else { b"user" }
}

impl Oracle {
    pub fn new(rng: Rng, scenario: Scenario, limits: Limits) -> Self {
        Self {
            rng,
            now: Time::ZERO,
            incidents: Rc::new(Incidents::new(scenario.apps)),
            drained_at: None,
            steering: None,
            soles: Vec::new(),
            has_left: vec![false; scenario.apps],
            scenario,
            limits,
            channel_max: 0,
            messages: Vec::new(),
            deliveries: Vec::new(),
            tickets: vec![ChannelLife { app: usize::MAX, number: 0, from: Time::ZERO, until: Time::ZERO }],
            last_handled: BTreeMap::new(),
            consumers: BTreeMap::new(),
            topology: Topology::default(),
            coverage: Coverage::new(),
        }
    }

    pub fn saw(&mut self, what: &'static str) {
        *self.coverage.entry(what).or_default() += 1;
    }

    /// For the channel that has the ticket.
    pub fn record(&self, ticket: Ticket, cause: Cause) {
        let life = &self.tickets[usize::from(ticket)];
        // The broker can fail a channel whose number the client has long since used again.
        let at = self.now.min(life.until);
        self.incidents.record_period(life.app, Scope::Channel(life.number), cause, at..=at);
    }

    /// Whether one of `causes` touched the channel or one of its consumers within `period`.
    pub fn channel_had(&self, ticket: Ticket, causes: &[Cause], period: Period) -> bool {
        let life = &self.tickets[usize::from(ticket)];
        let period = life.from.max(*period.start())..=life.until.min(*period.end());
        ticket != 0
            && self.incidents.find(life.app, causes, period, |scope| match scope {
                Scope::Consumer(tag) => self.consumers.get(tag).is_some_and(|it| it.channel == ticket),
                scope => *scope == Scope::Channel(life.number),
            })
    }

    pub fn was_reaped(&self, tag: &[u8]) -> bool {
        self.consumers.get(tag).is_some_and(|it| {
            let is_it = |scope: &Scope| matches!(scope, Scope::Consumer(other) if other == tag);
            self.incidents.find(self.app_of(it.channel), &[Cause::Reaped], it.since..=self.now, is_it)
        })
    }

    /// The policy rejected the publish.
    pub fn was_rejected(&self, message: usize) -> bool {
        self.had_rejected(self.messages[message].author, &Scope::Publish(message))
    }

    /// The policy rejected the delivery.
    pub fn was_withheld(&self, serial: usize) -> bool {
        self.had_rejected(self.deliveries[serial].to, &Scope::Delivery(serial))
    }

    pub fn was_absorbed(&self, message: usize) -> bool {
        self.had_absorbed(self.messages[message].author, &Scope::Publish(message))
    }

    /// For this delivery, or for one that it came in place of.
    pub fn was_settled_by_policy(&self, serial: usize) -> bool {
        let delivery = &self.deliveries[serial];
        let mut twins = (0..self.deliveries.len()).filter(|&other| self.deliveries[other].is_twin_of(delivery));
        self.scenario.acts && twins.any(|twin| self.had_absorbed(delivery.to, &Scope::Delivery(twin)))
    }

    fn had_absorbed(&self, ticket: Ticket, what: &Scope) -> bool {
        self.incidents.find(self.app_of(ticket), &[Cause::Absorbed], Time::ZERO..=self.now, |scope| scope == what)
    }

    fn had_rejected(&self, ticket: Ticket, what: &Scope) -> bool {
        self.incidents
            .find(self.app_of(ticket), &[Cause::MessageRejected], Time::ZERO..=self.now, |scope| scope == what)
    }

    /// A fault had taken the queue away.
    pub fn was_deleted(&self, queue: &[u8], period: Period) -> bool {
        let item = Item::Queue(queue.to_vec());
        queue.starts_with(b"work-") && self.topology.happened(&item, Effect::Removes, period)
    }

    pub fn new_ticket(&mut self, app: usize, number: u16) -> Ticket {
        if let Some(last) = self.last_ticket(app, number) {
            self.tickets[usize::from(last)].until = self.now;
        }
        self.tickets.push(ChannelLife { app, number, from: self.now, until: Time::MAX });
        (self.tickets.len() - 1) as Ticket
    }

    pub fn last_ticket(&self, app: usize, number: u16) -> Option<Ticket> {
        self.tickets.iter().rposition(|life| life.app == app && life.number == number).map(|at| at as Ticket)
    }

    pub fn opened_at(&self, ticket: Ticket) -> Time {
        self.tickets[usize::from(ticket)].from
    }

    pub fn app_of(&self, ticket: Ticket) -> usize {
        self.tickets[usize::from(ticket)].app
    }

    pub fn new_message(&mut self, author: Ticket, size: usize) -> usize {
        self.messages.push(Message {
            author,
            size,
            route: None,
            sent_at: self.now,
            stored_at: None,
            times_stored: 0,
            refused: false,
            committed_with: Vec::new(),
        });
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
        let (Terms { resend_confirmed, resend_unconfirmed, .. }, message) = (self.scenario.terms, &self.messages[id]);
        assert!(!self.was_absorbed(id), "message {id} reached the broker although it was absorbed");
        let (author, is_repeat) = (message.author, message.is_stored() || message.refused);
        if is_repeat {
            let was_lost = self.channel_had(
                author,
                &[Cause::LinkLost, Cause::ChannelFailed, Cause::MistakeAtBroker],
                message.sent_at..=self.now,
            );
            assert!((resend_confirmed || resend_unconfirmed) && was_lost, "message {id} reached the broker twice");
            self.saw("publish sent again");
        }
        self.messages[id].stored_at.get_or_insert(self.now);
        self.messages[id].times_stored += 1;
        if !link_is_lost
            && !is_repeat
            && let Some(before) = self.last_handled.insert(author, id)
        {
            assert!(before < id, "message {id} was overtaken by message {before} of its channel");
        }
    }

    /// A settlement has reached the broker.
    pub fn check_settlement(&mut self, serial: usize, outcome: Outcome) {
        let by_policy = match outcome {
            Outcome::Acked => false,
            Outcome::Requeued => {
                self.deliveries
                    .iter()
                    .any(|it| it.is_twin_of(&self.deliveries[serial]) && self.was_reaped(&it.consumer))
                    || self.was_withheld(serial)
            }
            Outcome::Dropped => self.was_withheld(serial) && !self.deliveries[serial].received,
        };
        self.deliveries[serial].is_settled_as_asked = true;
        if self.stand_in(serial, outcome) {
            return self.saw("settled by a redelivery");
        }
        let asked = &self.deliveries[serial].asked;
        let by_policy = by_policy || self.was_settled_by_policy(serial);
        assert!(by_policy || asked.contains(&outcome), "delivery {serial} was {outcome:?}; its client said {asked:?}");
    }
}
