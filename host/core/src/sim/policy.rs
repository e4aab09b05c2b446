//! A native stand-in for the plugins, from none at all to one that decides everything by dice.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::scenario::{Holding, Scenario, millis, one_in};
use crate::frame::{Method, MethodId, Properties, Table, Value};
use crate::policy::*;
use crate::{Clients, Policy, Time};

const TICK: Duration = Duration::from_millis(400);
const HOLDS: [u64; 4] = [0, 1, 50, 1500];

struct NoPlugins;

impl Hooks for NoPlugins {}

pub struct TestPolicy {
    rng: Rng,
    scenario: Scenario,
    interests: Interests,
    next_tick: Option<Time>,
    orders: VecDeque<PluginAction>,
    /// From the core's number for a client to the simulator's.
    pub present: BTreeMap<u64, usize>,
    let_go: Rc<RefCell<BTreeSet<usize>>>,
}

fn refusal() -> Reply {
    Reply::new(403, "by policy")
}

impl TestPolicy {
    pub fn new(mut rng: Rng, scenario: Scenario, let_go: Rc<RefCell<BTreeSet<usize>>>) -> Self {
        let curious = scenario.meddles || scenario.dawdles;
        let ways = [Direction::ToBroker, Direction::ToClient].into_iter().filter(|_| curious && rng.bool());
        let methods = ways.map(|way| (way, MethodId(0, 0))).collect();
        let logins = curious || rng.bool();
        let interests =
            Interests { logins, publishes: curious && rng.bool(), deliveries: curious && rng.bool(), methods };
        let next_tick = (curious || scenario.reaps || scenario.resubscribes).then_some(TICK);
        Self { rng, scenario, interests, next_tick, orders: VecDeque::new(), present: BTreeMap::new(), let_go }
    }

    pub fn calm_down(&mut self) {
        (self.scenario.meddles, self.scenario.dawdles, self.scenario.reaps) = (false, false, false);
        self.interests = Interests { logins: self.interests.logins, ..Interests::default() };
    }

    fn meddles(&mut self, chances: u32) -> bool {
        self.scenario.meddles && one_in(&mut self.rng, chances)
    }

    fn dawdles(&mut self, chances: u32) -> bool {
        self.scenario.dawdles && one_in(&mut self.rng, chances)
    }

    fn order(&mut self, client: u64, kind: ActionKind) {
        trace!("    the policy orders for client {client}: {kind:?}");
        self.orders.push_back(PluginAction { client, kind });
    }

    /// Any event can bring any order, about any client.
    fn maybe_order(&mut self, client: u64, channel: u16) {
        if self.dawdles(60) {
            let wait = millis(&mut self.rng, &HOLDS);
            self.order(client, ActionKind::Slow(wait));
        }
        if !self.meddles(40) {
            return;
        }
        let client = self.rng.choice(self.present.keys()).copied().filter(|_| self.rng.bool()).unwrap_or(client);
        let channel = if self.rng.bool() { channel } else { self.rng.u16(0..4) };
        let tag = format!("c{}.{}", self.present.get(&client).unwrap_or(&0), self.rng.u8(..6));
        let kind = match self.rng.u8(..8) {
            0 => ActionKind::CloseClient { reason: refusal() },
            1 | 2 => ActionKind::CloseChannel { channel, reason: refusal() },
            3 => ActionKind::SetPrefetch { channel, prefetch: self.rng.u16(0..3) },
            4 => ActionKind::Resubscribe { channel, tag },
            _ => ActionKind::CancelConsumer { channel, tag, reason: refusal() },
        };
        self.order(client, kind);
    }

    fn dial_plan(&mut self) -> DialPlan {
        let prefer = one_in(&mut self.rng, 3).then(|| self.rng.u8(..4).to_string());
        DialPlan { after: millis(&mut self.rng, &[0, 50, 500, 500]), prefer }
    }

    fn rewrite(&mut self, event: &MessageEvent) -> Box<Rewrite> {
        let properties = Properties { app_id: Some(b"policy"), ..Properties::parse(event.properties).unwrap() };
        Box::new(Rewrite {
            exchange: event.exchange.to_vec(),
            routing_key: event.routing_key.to_vec(),
            properties: if self.meddles(5) { vec![0xff] } else { properties.to_vec() },
            body: self.rng.bool().then(|| event.body.to_vec()),
        })
    }
}

impl Hooks for TestPolicy {
    fn interests(&self) -> Interests {
        self.interests.clone()
    }

    fn login(&mut self, client: &Arc<ClientInfo>) -> LoginVerdict {
        let Some(Value::Int(app)) = Table(&client.properties).get("app") else { panic!("client properties were lost") };
        assert!(self.present.insert(client.id, app as usize).is_none(), "the policy saw one login twice");
        self.maybe_order(client.id, 0);
        if self.meddles(20) {
            LoginVerdict::Refuse(refusal())
        } else if self.dawdles(4) {
            LoginVerdict::Allow { delay: millis(&mut self.rng, &HOLDS), group: None }
        } else {
            NoPlugins.login(client)
        }
    }

    fn gone(&mut self, client: &Arc<ClientInfo>) {
        assert!(self.present.remove(&client.id).is_some(), "the policy saw a client go that was not there");
        self.maybe_order(client.id, 1);
    }

    fn method(&mut self, event: &MethodEvent) -> MethodVerdict {
        Method::parse_checked(event.payload, 64).expect("the policy was shown a malformed method");
        self.maybe_order(event.client.id, event.channel);
        if self.meddles(50) {
            MethodVerdict::Refuse(refusal())
        } else if self.meddles(50) {
            MethodVerdict::Replace(event.payload[..self.rng.usize(..=event.payload.len())].to_vec())
        } else {
            NoPlugins.method(event)
        }
    }

    fn message(&mut self, event: &MessageEvent) -> MessageVerdict {
        self.maybe_order(event.client.id, event.channel);
        if self.meddles(12) {
            MessageVerdict::Reject { reply: refusal(), requeue: self.rng.bool() }
        } else if self.dawdles(6) || self.meddles(12) {
            let rewrite = self.rng.bool().then(|| self.rewrite(event));
            MessageVerdict::Amend { rewrite, hold: millis(&mut self.rng, &HOLDS) }
        } else {
            NoPlugins.message(event)
        }
    }

    fn close(&mut self, event: &CloseEvent) {
        let is_stray = event.origin == CloseOrigin::Client && event.state != ChannelState::Open;
        assert!(!is_stray || event.state == ChannelState::Closing, "the policy had no say in a stray close");
        self.maybe_order(event.client.id, event.channel);
    }

    fn stray_close(&mut self, event: &CloseEvent) -> CloseVerdict {
        let is_stray = event.origin == CloseOrigin::Client && event.state != ChannelState::Open;
        assert!(is_stray, "the policy was asked about a close that takes effect anyway");
        self.maybe_order(event.client.id, event.channel);
        if self.scenario.dedups && event.state != ChannelState::NeverOpened {
            CloseVerdict::Answer
        } else {
            NoPlugins.stray_close(event)
        }
    }

    fn cancel(&mut self, event: &CancelEvent) -> Option<Duration> {
        self.maybe_order(event.client.id, event.channel);
        if self.scenario.resubscribes { Some(millis(&mut self.rng, &[0, 1000, 5000])) } else { NoPlugins.cancel(event) }
    }

    fn link_lost(&mut self, loss: &Loss) -> Option<RecoveryPlan> {
        let mut hold = Vec::new();
        for exposure in loss.clients {
            self.maybe_order(exposure.client, 1);
            match self.scenario.holding {
                Holding::Faithful if exposure.unconfirmed == 0 => hold.push(exposure.client),
                Holding::Fickle if !one_in(&mut self.rng, 5) => hold.push(exposure.client),
                _ => self.let_go.borrow_mut().extend(self.present.get(&exposure.client)),
            }
        }
        trace!("    the policy holds {hold:?} of {:?}", loss.clients);
        let give_up_after = match self.scenario.holding {
            Holding::Nobody => return NoPlugins.link_lost(loss),
            Holding::Faithful => Duration::from_secs(600),
            Holding::Fickle => millis(&mut self.rng, &[0, 100, 3000, 60_000]),
        };
        Some(RecoveryPlan { hold, give_up_after, dial: self.dial_plan() })
    }

    fn dial_failed(&mut self, failure: &DialFailure) -> DialVerdict {
        match self.scenario.holding {
            Holding::Fickle if one_in(&mut self.rng, 8) => DialVerdict::GiveUp,
            _ if matches!(failure.cause, Cause::Closed(reply) if reply.code != 320) && self.scenario.cramped => {
                DialVerdict::GiveUp
            }
            _ if self.rng.bool() => DialVerdict::Retry(self.dial_plan()),
            _ => NoPlugins.dial_failed(failure),
        }
    }

    fn restored(&mut self, restoration: &Restoration) {
        self.maybe_order(restoration.client.id, 1);
    }

    fn next_action(&mut self) -> Option<PluginAction> {
        self.orders.pop_front()
    }
}

impl Policy for TestPolicy {
    fn next_tick(&self) -> Option<Time> {
        self.next_tick.filter(|_| !self.present.is_empty())
    }

    fn tick(&mut self, now: Time, census: &mut Clients) {
        self.next_tick = Some(now + TICK);
        for view in census.consumers(now, ConsumerQuery { limit: usize::MAX, ..ConsumerQuery::default() }) {
            let (channel, tag) = (view.channel, view.tag);
            self.maybe_order(view.client, channel);
            match view.status {
                ConsumerStatus::Held => self.order(view.client, ActionKind::Resubscribe { channel, tag }),
                ConsumerStatus::Active if self.scenario.reaps && view.stalled_for > TICK => {
                    let kind = match view.not_reading {
                        true => ActionKind::CloseClient { reason: refusal() },
                        false => ActionKind::CancelConsumer { channel, tag, reason: refusal() },
                    };
                    self.order(view.client, kind);
                }
                _ => {}
            }
        }
    }
}
