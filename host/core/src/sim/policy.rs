//! A native stand-in for the plugins, from none at all to one that decides everything at random.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::broker::STREAM;
use super::deferring::{About, Deferring, Probe};
use super::incidents::{Cause, Incidents, Scope};
use super::oracle::{serial_of, user_of};
use super::scenario::{Holding, SMALL_MESSAGE_LIMIT, Scenario, Telling, millis, one_in, pick};
use crate::batch::{BatchEvent, BatchVerdict, Edited};
use crate::frame::{Method, MethodId, Properties, Table, TableBuilder, Value, code};
use crate::policy::{self, *};
use crate::testing::NoPlugins;
use crate::{Clients, HeaderEdit, Policy, Time};

const TICK: Duration = Duration::from_millis(400);
const RETRIED_FOR: Duration = Duration::from_secs(3);
const HOLDS: [u64; 4] = [0, 1, 50, 1500];

pub struct TestPolicy {
    rng: Rng,
    scenario: Scenario,
    interests: Interests,
    next_tick: Option<Time>,
    actions: VecDeque<PluginAction>,
    /// From the core's number for a client to the simulator's.
    pub present: BTreeMap<u64, usize>,
    /// The clients that it has been told of in a loss, and when, until the world has checked them.
    pub exposed: RefCell<Vec<(usize, Time)>>,
    /// Cases of `MUST_BE_SEEN`, until the world has counted them.
    pub seen: RefCell<Vec<&'static str>>,
    pub deferring: Deferring,
    held: Vec<usize>,
    incidents: Rc<Incidents>,
}

fn refusal() -> Reply {
    Reply::new(403, "by policy")
}

impl TestPolicy {
    pub fn new(mut rng: Rng, scenario: Scenario, incidents: Rc<Incidents>) -> Self {
        let inspects = scenario.refuses || scenario.delays;
        let ways = [Direction::ToBroker, Direction::ToClient].into_iter().filter(|_| inspects && rng.bool());
        let methods = ways.map(|way| (way, MethodId(0, 0))).collect();
        let logins = inspects || rng.bool();
        let mut interests =
            Interests { logins, publishes: inspects && rng.bool(), deliveries: inspects && rng.bool(), methods };
        if scenario.acts {
            (interests.logins, interests.publishes, interests.deliveries) = (true, true, true);
            interests.methods.extend(rng.bool().then_some((Direction::ToBroker, MethodId(0, 0))));
        }
        let next_tick = (inspects || scenario.reaps || scenario.resubscribes).then_some(TICK);
        Self {
            rng,
            scenario,
            interests,
            next_tick,
            actions: VecDeque::new(),
            present: BTreeMap::new(),
            exposed: RefCell::default(),
            seen: RefCell::default(),
            deferring: Deferring::default(),
            held: Vec::new(),
            incidents,
        }
    }

    pub fn stop_refusing_and_delaying(&mut self) {
        (self.scenario.refuses, self.scenario.delays, self.scenario.reaps) = (false, false, false);
        self.scenario.acts = false;
        self.interests = Interests { logins: self.interests.logins, ..Interests::default() };
    }

    fn refuses(&mut self, chances: u32) -> bool {
        self.scenario.refuses && one_in(&mut self.rng, chances)
    }

    fn delays(&mut self, chances: u32) -> bool {
        self.scenario.delays && one_in(&mut self.rng, chances)
    }

    fn acts(&mut self, chances: u32) -> bool {
        self.scenario.acts && one_in(&mut self.rng, chances)
    }

    /// Checks an event that has been deferred before, and may defer it now.
    fn defer(
        &mut self,
        event: (u64, u16, About),
        resumed: Resumed,
        is_unstoppable: bool,
        chances: u32,
    ) -> Option<Ticket> {
        let now = self.incidents.now();
        self.seen.get_mut().extend(Deferring::check(resumed, &event, now, is_unstoppable));
        if !self.acts(chances) {
            return None;
        }
        let (resume_after, wait) = (millis(&mut self.rng, &HOLDS), Duration::from_millis(1000));
        trace!("    the policy defers {event:?} for {resume_after:?}");
        self.record_for(event.0, Scope::Connection, Cause::Delayed, resume_after.min(wait));
        Some(self.deferring.defer(event, now, resume_after, wait))
    }

    fn absorb(&mut self, event: &MessageEvent, about: About) -> MessageVerdict {
        let (scope, what) = match about {
            About::Publish(message) => (Scope::Publish(message), "publish absorbed"),
            About::Delivery(serial) => (Scope::Delivery(serial), "delivery absorbed"),
            _ => unreachable!(),
        };
        trace!("    the policy absorbs {scope:?}");
        self.record(event.client.id, scope, Cause::Absorbed);
        self.seen.get_mut().push(what);
        MessageVerdict::Absorb
    }

    fn record(&self, client: u64, scope: Scope, cause: Cause) {
        self.record_for(client, scope, cause, Duration::ZERO);
    }

    fn record_for(&self, client: u64, scope: Scope, cause: Cause, length: Duration) {
        if let Some(&app) = self.present.get(&client) {
            let now = self.incidents.now();
            self.incidents.record_period(app, scope, cause, now..=now + length);
        }
    }

    fn begin_hold(&mut self, app: usize, length: Duration) {
        let deadline = self.incidents.now() + length;
        let last_second = deadline.saturating_sub(Duration::from_secs(1)).max(self.incidents.now())..=deadline;
        self.incidents.begin(app, Cause::Held);
        self.incidents.record_period(app, Scope::Connection, Cause::HoldEnding, last_second);
        self.incidents.record_period(app, Scope::Connection, Cause::GivenUp, deadline..=Time::MAX);
        self.held.push(app);
    }

    fn end_hold(&mut self, app: usize) {
        self.held.retain(|&other| other != app);
        [Cause::Held, Cause::HoldEnding, Cause::GivenUp].into_iter().for_each(|cause| self.incidents.end(app, cause));
    }

    fn request(&mut self, client: u64, kind: ActionKind) {
        trace!("    the policy asks, for client {client}: {kind:?}");
        match &kind {
            ActionKind::CloseClient { .. } => self.record(client, Scope::Connection, Cause::Refused),
            ActionKind::CloseChannel { channel, .. } => self.record(client, Scope::Channel(*channel), Cause::Refused),
            ActionKind::SetPrefetch { channel, .. } => {
                self.record(client, Scope::Channel(*channel), Cause::PrefetchSet)
            }
            ActionKind::CancelConsumer { tag, .. } => {
                self.record(client, Scope::Consumer(tag.clone().into()), Cause::Reaped)
            }
            ActionKind::Slow(wait) => self.record_for(client, Scope::Connection, Cause::Delayed, *wait),
            ActionKind::Resubscribe { .. } | ActionKind::Wake { .. } => {}
        }
        self.actions.push_back(PluginAction { client, kind });
    }

    /// Any event can bring any action, about any client.
    fn maybe_act(&mut self, client: u64, channel: u16) {
        if self.delays(60) {
            let wait = millis(&mut self.rng, &HOLDS);
            self.request(client, ActionKind::Slow(wait));
        }
        if !self.refuses(40) {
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
        self.request(client, kind);
    }

    fn dial_plan(&mut self) -> DialPlan {
        let prefer = one_in(&mut self.rng, 3).then(|| self.rng.u8(..4).to_string());
        DialPlan { after: millis(&mut self.rng, &[0, 50, 500, 500]), prefer }
    }

    fn record_rejection(&self, event: &MessageEvent) {
        let properties = Properties::parse(event.properties).unwrap();
        let message = match event.delivery {
            Some(_) => Scope::Delivery(serial_of(properties)),
            None => Scope::Publish(usize::from_be_bytes(properties.message_id.unwrap().try_into().unwrap())),
        };
        for scope in [message, Scope::Channel(event.channel)] {
            self.record(event.client.id, scope, Cause::MessageRejected);
        }
    }

    fn rewrite(&mut self, event: &MessageEvent) -> Box<Rewrite> {
        let properties = Properties { app_id: Some(b"policy"), ..Properties::parse(event.properties).unwrap() };
        let is_malformed = self.refuses(5);
        let body = self.rng.bool().then(|| event.body.to_vec());
        let is_too_large =
            self.scenario.tight_limits && body.as_ref().is_some_and(|body| body.len() > SMALL_MESSAGE_LIMIT);
        if is_malformed || is_too_large {
            self.record_rejection(event);
        }
        Box::new(Rewrite {
            exchange: event.exchange.to_vec(),
            routing_key: event.routing_key.to_vec(),
            properties: if is_malformed { vec![0xff] } else { properties.to_vec() },
            body,
        })
    }
}

impl Hooks for TestPolicy {
    fn interests(&self) -> Interests {
        self.interests.clone()
    }

    fn login(&mut self, client: &Arc<ClientInfo>, password: &[u8], resumed: Resumed) -> LoginVerdict {
        let Some(Value::Int(app)) = Table(&client.properties).get("app") else { panic!("client properties were lost") };
        assert_eq!(
            self.present.insert(client.id, app as usize).is_some(),
            resumed.is_some(),
            "the policy saw one login twice"
        );
        if let Some(ticket) = self.defer((client.id, 0, About::Login), resumed, false, 4) {
            return LoginVerdict::Defer(ticket);
        }
        self.maybe_act(client.id, 0);
        if self.refuses(20) {
            self.record(client.id, Scope::Connection, Cause::Refused);
            LoginVerdict::Refuse(refusal())
        } else if self.delays(4) {
            LoginVerdict::Allow(Admission { delay: millis(&mut self.rng, &HOLDS), ..Admission::default() })
        } else {
            NoPlugins.login(client, password, None)
        }
    }

    fn gone(&mut self, client: &Arc<ClientInfo>) {
        let app = self.present.remove(&client.id).expect("the policy saw a client go that was not there");
        self.end_hold(app);
        self.maybe_act(client.id, 1);
    }

    fn method(&mut self, event: &MethodEvent, resumed: Resumed) -> MethodVerdict {
        if event.can_be_deferred()
            && let Some(ticket) =
                self.defer((event.client.id, event.channel, About::Method(event.payload.into())), resumed, false, 10)
        {
            return MethodVerdict::Defer(None, ticket);
        }
        Method::parse_checked(event.payload, 64).expect("the policy was shown a malformed method");
        self.maybe_act(event.client.id, event.channel);
        let ends_all = event.channel == 0 || MethodId::of(event.payload) == MethodId::CHANNEL_OPEN;
        let scope = if ends_all { Scope::Connection } else { Scope::Channel(event.channel) };
        if self.refuses(50) {
            self.record(event.client.id, scope, Cause::Refused);
            MethodVerdict::Refuse(refusal())
        } else if self.refuses(50) {
            self.record(event.client.id, scope, Cause::Refused);
            MethodVerdict::Replace(event.payload[..self.rng.usize(..=event.payload.len())].to_vec())
        } else {
            NoPlugins.method(event, None)
        }
    }

    fn message(&mut self, event: &MessageEvent, resumed: Resumed) -> MessageVerdict {
        self.maybe_act(event.client.id, event.channel);
        let properties = Properties::parse(event.properties).unwrap();
        let about = match event.delivery {
            Some(_) => About::Delivery(serial_of(properties)),
            None => About::Publish(usize::from_be_bytes(properties.message_id.unwrap().try_into().unwrap())),
        };
        let is_unstoppable = event.delivery.is_some_and(|it| it.no_ack);
        if let Some(ticket) = self.defer((event.client.id, event.channel, about.clone()), resumed, is_unstoppable, 8) {
            return MessageVerdict::Defer(None, ticket);
        } else if self.acts(12) && event.delivery.is_none_or(|it| it.queue != STREAM) {
            return self.absorb(event, about);
        }
        let mark = self.acts(2).then(|| self.deferring.mark(about) as Mark);
        if self.refuses(12) {
            self.record_rejection(event);
            MessageVerdict::Reject { reply: refusal(), requeue: self.rng.bool() }
        } else if self.delays(6) || self.refuses(12) {
            let rewrite = self.rng.bool().then(|| self.rewrite(event));
            let hold = millis(&mut self.rng, &HOLDS);
            self.record_for(event.client.id, Scope::Connection, Cause::Delayed, hold);
            MessageVerdict::Amend { rewrite, hold, mark }
        } else if mark.is_some() {
            MessageVerdict::Amend { rewrite: None, hold: Duration::ZERO, mark }
        } else {
            NoPlugins.message(event, None)
        }
    }

    fn settlement(&mut self, event: &SettlementEvent, mark: &mut dyn Watcher, resumed: Resumed) -> SettlementVerdict {
        let About::Delivery(serial) = (&*mark as &dyn std::any::Any).downcast_ref::<Probe>().unwrap().about else {
            panic!("a publish was settled")
        };
        if let Some(ticket) = self.defer((event.client.id, event.channel, About::Settlement(serial)), resumed, false, 5)
        {
            return SettlementVerdict::Defer(ticket);
        } else if !self.acts(4) || event.transactional {
            return NoPlugins.settlement(event, mark, None);
        }
        self.record(event.client.id, Scope::Delivery(serial), Cause::Absorbed);
        self.seen.get_mut().push("settlement replaced");
        SettlementVerdict::Settle(pick(&mut self.rng, &[Disposition::Ack, Disposition::Requeue, Disposition::Discard]))
    }

    fn close(&mut self, event: &CloseEvent) {
        let is_stray = event.origin == CloseOrigin::Client && event.state != ChannelState::Open;
        assert!(!is_stray || event.state == ChannelState::Closing, "the policy had no say in a stray close");
        self.maybe_act(event.client.id, event.channel);
    }

    fn stray_close(&mut self, event: &CloseEvent) -> CloseVerdict {
        let is_stray = event.origin == CloseOrigin::Client && event.state != ChannelState::Open;
        assert!(is_stray, "the policy was asked about a close that takes effect anyway");
        self.maybe_act(event.client.id, event.channel);
        if self.scenario.dedups && event.state != ChannelState::NeverOpened {
            CloseVerdict::Answer
        } else {
            NoPlugins.stray_close(event)
        }
    }

    fn cancel(&mut self, event: &CancelEvent) -> Option<Duration> {
        self.maybe_act(event.client.id, event.channel);
        if !self.scenario.resubscribes {
            return NoPlugins.cancel(event);
        }
        let hold = millis(&mut self.rng, &[0, 1000, 5000]);
        self.record_for(event.client.id, Scope::Channel(event.channel), Cause::ConsumerHeld, hold);
        Some(hold)
    }

    fn link_lost(&mut self, loss: &Loss) -> Option<RecoveryPlan> {
        let give_up_after = match self.scenario.holding {
            Holding::Random => millis(&mut self.rng, &[0, 100, 3000, 60_000]),
            _ => Duration::from_secs(600),
        };
        let mut hold = Vec::new();
        for exposure in loss.clients {
            let app = self.present[&exposure.client];
            self.exposed.get_mut().push((app, self.incidents.now()));
            self.maybe_act(exposure.client, 1);
            let holds = match self.scenario.holding {
                Holding::Nobody => false,
                Holding::Everyone => true,
                Holding::Safe => exposure.unconfirmed == 0,
                Holding::Random => !one_in(&mut self.rng, 5),
            };
            if self.scenario.holding == Holding::Nobody {
                self.incidents.record(app, Scope::Connection, Cause::Abandoned);
            }
            if !holds {
                self.incidents.record(app, Scope::Connection, Cause::NotHeld);
                continue;
            }
            hold.push(exposure.client);
            // A second loss keeps the deadline of the first.
            if !exposure.held || !self.held.contains(&app) {
                self.begin_hold(app, give_up_after);
            }
        }
        trace!("    the policy holds {hold:?} of {:?}", loss.clients);
        match self.scenario.holding {
            Holding::Nobody => NoPlugins.link_lost(loss),
            _ => Some(RecoveryPlan { hold, give_up_after, dial: self.dial_plan() }),
        }
    }

    fn dial_failed(&mut self, failure: &DialFailure) -> DialVerdict {
        let verdict = match self.scenario.holding {
            Holding::Random if one_in(&mut self.rng, 8) => DialVerdict::GiveUp,
            _ if matches!(failure.cause, policy::Cause::Closed(reply) if reply.code != 320)
                && self.scenario.tight_limits =>
            {
                DialVerdict::GiveUp
            }
            _ if self.rng.bool() => DialVerdict::Retry(self.dial_plan()),
            _ => NoPlugins.dial_failed(failure),
        };
        let is_meant = |&&app: &&usize| {
            verdict == DialVerdict::GiveUp && failure.user.is_none_or(|user| user.as_bytes() == user_of(app))
        };
        self.held
            .iter()
            .filter(is_meant)
            .for_each(|&app| self.incidents.record(app, Scope::Connection, Cause::GivenUp));
        let abandoned = self.present.values().filter(is_meant);
        abandoned.for_each(|&app| self.incidents.record(app, Scope::Connection, Cause::Abandoned));
        verdict
    }

    fn restored(&mut self, restoration: &Restoration) {
        self.end_hold(self.present[&restoration.client.id]);
        self.maybe_act(restoration.client.id, 1);
    }

    fn terms(&mut self, _: &Arc<ClientInfo>) -> Terms {
        self.scenario.terms
    }

    fn setback(&mut self, client: &Arc<ClientInfo>, setback: &Setback) -> SetbackVerdict {
        trace!("    the policy hears, of client {}: {setback:?}", client.id);
        let (is_worthwhile, what) = match setback {
            // There may have been no memory for their fingerprints.
            Setback::LinkLost(stake) if stake.untracked_deliveries > 0 && self.scenario.tight_limits => {
                (true, "told of a loss")
            }
            Setback::LinkLost(stake) if stake.request_age.is_some() => (self.rng.bool(), "told of a lost reply"),
            Setback::LinkLost(stake) if stake.unrepeatable > 0 => (true, "told of an unknown outcome"),

            Setback::LinkLost(stake) => {
                (stake.uncopied_unconfirmed > 0 && self.scenario.terms.resend_unconfirmed, "told of a loss")
            }
            Setback::DeliveriesGone { .. } => (true, "told of deliveries that are gone"),
            Setback::Refused { reply, .. } if reply.code == code::RESOURCE_LOCKED => {
                (true, "told of a lock that another has")
            }
            Setback::Refused { .. } => (true, "told of a refusal"),
        };
        let verdict = match (self.scenario.telling, setback) {
            (Telling::Never, _) => SetbackVerdict::Keep,
            (Telling::Always, Setback::DeliveriesGone { waited, .. }) if *waited < TICK => SetbackVerdict::Wait(TICK),
            // Other refusals than a lock's are rare, and most would have passed at the next try.
            (_, Setback::Refused { reply, .. }) if reply.code != code::RESOURCE_LOCKED && self.rng.u8(..4) > 0 => {
                SetbackVerdict::Tell
            }
            (Telling::Always, Setback::Refused { waited, .. }) if *waited < RETRIED_FOR => SetbackVerdict::Wait(TICK),
            (Telling::Always, _) if is_worthwhile => SetbackVerdict::Tell,
            (Telling::Always, _) => SetbackVerdict::Keep,
            (Telling::Random, _) => {
                pick(&mut self.rng, &[SetbackVerdict::Keep, SetbackVerdict::Tell, SetbackVerdict::Wait(TICK)])
            }
        };
        match (verdict, setback) {
            (SetbackVerdict::Tell, _) => self.seen.get_mut().push(what),
            (SetbackVerdict::Wait(_), Setback::Refused { .. }) => self.seen.get_mut().push("refused step tried again"),
            _ => return verdict,
        }

        let cause = if verdict == SetbackVerdict::Tell { Cause::GivenUp } else { Cause::Delayed };
        self.record_for(
            client.id,
            Scope::Connection,
            cause,
            if cause == Cause::Delayed { RETRIED_FOR } else { Duration::ZERO },
        );
        verdict
    }

    fn next_action(&mut self) -> Option<PluginAction> {
        self.actions.pop_front()
    }
}

impl Policy for TestPolicy {
    fn longest_batch(&self, client: &ClientInfo) -> usize {
        [0, 2, 64][client.id as usize % 3]
    }

    fn batch(&mut self, event: &BatchEvent) -> BatchVerdict {
        let (mut passed, mut edits) = (0, Vec::new());
        while let Some(next) = event.with_publish(passed, |publish| self.message(publish, None)) {
            if !matches!(next, MessageVerdict::Forward) || !self.actions.is_empty() {
                return BatchVerdict { passed, edits, next };
            }
            let edit = HeaderEdit::new(TableBuilder::default().with("seen", Value::Void), Vec::new());
            // Only the copies of waiting publishes are on channel 0.
            let has_waited = event.batch.frames()[1..3] == [0, 0];
            self.seen.get_mut().push(if has_waited { "waiting publish batched" } else { "publish passed in a batch" });
            edits.extend(edit.filter(|_| self.rng.bool()).map(|edit| Edited { places: 1 << passed, edit }));
            passed += 1;
        }
        BatchVerdict { passed, edits, next: MessageVerdict::Forward }
    }

    fn next_tick(&self) -> Option<Time> {
        self.next_tick.filter(|_| !self.present.is_empty()).into_iter().chain(self.deferring.next_due()).min()
    }

    fn tick(&mut self, now: Time, clients: &mut Clients) {
        self.actions.extend(self.deferring.resume_due(now));
        if self.next_tick.is_none_or(|due| due > now) {
            return;
        }
        self.next_tick = Some(now + TICK);
        for view in clients.consumers(now, ConsumerQuery { limit: usize::MAX, ..ConsumerQuery::default() }) {
            let (channel, tag) = (view.channel, view.tag);
            self.maybe_act(view.client, channel);
            match view.status {
                ConsumerStatus::Held => self.request(view.client, ActionKind::Resubscribe { channel, tag }),
                ConsumerStatus::Active if self.scenario.reaps && view.stalled_for > TICK => {
                    let kind = match view.not_reading {
                        true => ActionKind::CloseClient { reason: refusal() },
                        false => ActionKind::CancelConsumer { channel, tag, reason: refusal() },
                    };
                    self.request(view.client, kind);
                }
                _ => {}
            }
        }
    }
}
