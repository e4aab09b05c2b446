//! One core before a broker that says yes to everything, for loads too large for the simulator's checks.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use super::wire::content;
use crate::frame::{Frame, Kind, Method, MethodId, PROTOCOL_HEADER, Parsed, Properties, Table, TableBuilder, Value};
use crate::names::Names;
use crate::policy::*;
use crate::testing::{frame, ms, settings, shared};
use crate::{Action, Core, Endpoint, Policy, Settings, Time, rabbitmq};

/// Holds every client through a loss.
#[derive(Default)]
pub struct Holder {
    pub actions: VecDeque<PluginAction>,
    pub calls: VecDeque<Call>,
    pub logins: Vec<Arc<ClientInfo>>,
    pub names: Names,
    /// The requests for the queue `absorbed`.
    pub absorbs: bool,
    keeps_logins: bool,
}

impl Policy for Holder {}

impl Hooks for Holder {
    fn interests(&self) -> Interests {
        Interests {
            methods: self.keeps_logins.then_some((Direction::ToBroker, MethodId(0, 0))).into_iter().collect(),
            ..Interests::default()
        }
    }

    fn login(&mut self, _: &Arc<ClientInfo>, _: &[u8], _: Resumed) -> LoginVerdict {
        LoginVerdict::Allow(Admission { names: self.names.clone(), ..Admission::default() })
    }

    fn method(&mut self, event: &MethodEvent, _: Resumed) -> MethodVerdict {
        assert!(!event.client.is_caller);
        if self.keeps_logins && event.channel == 1 && MethodId::of(event.payload) == MethodId::CHANNEL_OPEN {
            self.logins.push(event.client.clone());
        }
        let is_meant = self.absorbs && Method::parse(event.payload).unwrap().queue() == Some(b"absorbed");
        if is_meant { MethodVerdict::Absorb } else { MethodVerdict::Forward }
    }

    fn next_call(&mut self) -> Option<Call> {
        self.calls.pop_front()
    }

    fn link_lost(&mut self, loss: &Loss) -> Option<RecoveryPlan> {
        assert!(
            !self.keeps_logins || loss.clients.iter().all(|it| self.logins.iter().any(|known| known.id == it.client))
        );
        let hold = loss.clients.iter().map(|it| it.client).collect();
        Some(RecoveryPlan { hold, give_up_after: ms(600_000), dial: DialPlan { after: Duration::ZERO, prefer: None } })
    }

    fn cancel(&mut self, _: &CancelEvent) -> Option<Duration> {
        Some(ms(1000))
    }

    fn terms(&mut self, client: &Arc<ClientInfo>) -> Terms {
        assert!(!client.is_caller);
        Terms { resend_confirmed: true, resend_unconfirmed: false, reattach: true, redeclare_durable: true }
    }

    fn next_action(&mut self) -> Option<PluginAction> {
        self.actions.pop_front()
    }
}

pub struct Rig {
    pub core: Core<Holder>,
    pub now: Time,
    pub links: Vec<Endpoint>,
    /// How many of each method the clients and the broker have been sent.
    pub seen: BTreeMap<String, usize>,
    /// The link and the lane of the last basic.consume.
    pub consuming: Option<(Endpoint, u16)>,
    pub is_down: bool,
    /// The links are cut after so many more answers.
    pub cut_after: Option<usize>,
    /// The payloads of all methods, if it is recording. Then it confirms publishes too.
    pub to_broker: Option<Vec<Vec<u8>>>,
    pub to_clients: Option<Vec<Vec<u8>>>,
    published: BTreeMap<(Endpoint, u16), u64>,
    /// One frame for each turn, as a broker's answers come over a network.
    answers: VecDeque<(Endpoint, Vec<u8>)>,
}

impl Rig {
    pub fn new(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = settings();
        (settings.limits.channels_per_client, settings.pool.heartbeat) = (u16::MAX, 0);
        change(&mut settings);
        let core = Core::new(settings.into(), shared(), Holder::default(), 0);
        let (links, seen, answers) = Default::default();
        Self {
            core,
            now: Time::ZERO,
            links,
            seen,
            consuming: None,
            is_down: false,
            cut_after: None,
            to_broker: None,
            to_clients: None,
            published: BTreeMap::new(),
            answers,
        }
    }

    pub fn recording() -> Self {
        let mut rig = Self { to_broker: Some(Vec::new()), to_clients: Some(Vec::new()), ..Self::new(|_| ()) };
        rig.core.change_policy(|policy| policy.keeps_logins = true);
        rig
    }

    pub fn log_in(&mut self, user: &str, channels: u16) -> Endpoint {
        let client = Endpoint::Client(self.core.accept(Peer::default()));
        self.send_bytes(client, PROTOCOL_HEADER);
        let (capabilities, response) = (rabbitmq::capabilities(), format!("\0{user}\0p").into_bytes());
        let properties = TableBuilder::default().with("capabilities", Value::Table(capabilities.table()));
        let properties = properties.table();
        self.send(
            client,
            0,
            Method::ConnectionStartOk { properties, mechanism: b"PLAIN", response: &response, locale: b"" },
        );
        self.send(client, 0, Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 0 });
        self.send(client, 0, Method::ConnectionOpen { vhost: b"/", reserved: &[], flags: 0 });
        (1..=channels).for_each(|channel| self.send(client, channel, Method::ChannelOpen { reserved: &[] }));
        client
    }

    pub fn send(&mut self, from: Endpoint, channel: u16, method: Method) {
        self.send_bytes(from, &frame(channel, method));
    }

    pub fn send_message(&mut self, from: Endpoint, channel: u16, method: Method, body: &[u8]) {
        let frames = content(channel, Properties::default(), body, 131_072);
        self.send_bytes(from, &[frame(channel, method), frames.concat()].concat());
    }

    pub fn deliver(&mut self, tag: &str, delivery_tag: u64) {
        let (link, lane) = self.consuming.unwrap();
        let method =
            Method::BasicDeliver { tag: tag.as_bytes(), delivery_tag, flags: 0, exchange: b"", routing_key: b"q" };
        self.send_message(link, lane, method, &delivery_tag.to_be_bytes());
    }

    pub fn send_bytes(&mut self, from: Endpoint, bytes: &[u8]) {
        self.core.receive(from, bytes);
        self.settle();
    }

    pub fn cut_links(&mut self) {
        for link in std::mem::take(&mut self.links) {
            self.core.ended(link, "reset");
        }
        self.settle();
    }

    pub fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.now = self.core.next_deadline().map_or(until, |due| due.clamp(self.now, until));
            self.settle();
        }
    }

    pub fn count(&self, method: &str) -> usize {
        self.seen.get(method).copied().unwrap_or(0)
    }

    pub fn settle(&mut self) {
        loop {
            self.core.advance(self.now);
            self.core.end_turn();
            while let Some(action) = self.core.next_action() {
                self.act(action);
            }
            match self.answers.pop_front() {
                Some(_) if self.cut_after.take_if(|left| *left == 0).is_some() => {
                    self.answers.clear();
                    std::mem::take(&mut self.links).into_iter().for_each(|link| self.core.ended(link, "reset"));
                }
                Some((link, answer)) => {
                    self.cut_after = self.cut_after.map(|left| left - 1);
                    self.core.receive(link, &answer);
                }
                None if self.core.next_deadline().is_some_and(|due| due <= self.now) => {}
                None => return self.answers = VecDeque::new(),
            }
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Dial(link, _) if self.is_down => self.core.ended(Endpoint::Link(link), "refused"),
            Action::Dial(link, _) => {
                self.links.push(Endpoint::Link(link));
                self.core.connected(link, None);
            }
            Action::Write(to) => {
                let mut bytes = Vec::new();
                while self.core.output_len(to) > 0 {
                    let mut slices = [IoSlice::new(&[])];
                    self.core.output(to, &mut slices);
                    bytes.extend_from_slice(&slices[0]);
                    let count = slices[0].len();
                    self.core.sent(to, count);
                }
                self.take(to, &bytes);
            }
            Action::Read(_) | Action::Close(_) | Action::Reset(_) => {}
        }
    }

    fn take(&mut self, at: Endpoint, mut bytes: &[u8]) {
        if bytes == PROTOCOL_HEADER {
            let start = Method::ConnectionStart {
                major: 0,
                minor: 9,
                properties: Table::default(),
                mechanisms: b"PLAIN",
                locales: b"",
            };
            return self.answers.push_back((at, frame(0, start)));
        }
        while let Parsed::Frame(Frame { kind, channel, payload }, rest) = Frame::parse(bytes, u32::MAX).unwrap() {
            bytes = rest;
            if kind == Kind::Method {
                let method = Method::parse(payload).unwrap();
                *self.seen.entry(method.id().to_string()).or_default() += 1;
                if method.id() == MethodId::BASIC_CONSUME {
                    self.consuming = Some((at, channel));
                }
                let log = if matches!(at, Endpoint::Link(_)) { &mut self.to_broker } else { &mut self.to_clients };
                log.iter_mut().for_each(|log| log.push(payload.into()));
                match method {
                    Method::ChannelOpen { .. } => _ = self.published.remove(&(at, channel)),
                    Method::ConfirmSelect { .. } if self.to_broker.is_some() => {
                        _ = self.published.insert((at, channel), 0)
                    }
                    Method::BasicPublish { .. } if let Some(count) = self.published.get_mut(&(at, channel)) => {
                        *count += 1;
                        self.answers
                            .push_back((at, frame(channel, Method::BasicAck { delivery_tag: *count, flags: 0 })));
                    }
                    _ => {}
                }
                let answer = answer(method).filter(|_| matches!(at, Endpoint::Link(_)));
                self.answers.extend(answer.map(|answer| (at, frame(channel, answer))));
            }
        }
    }
}

fn answer(request: Method) -> Option<Method> {
    Some(match request {
        Method::ConnectionStartOk { .. } => Method::ConnectionTune { channel_max: 0, frame_max: 0, heartbeat: 0 },
        Method::ConnectionOpen { .. } => Method::ConnectionOpenOk { reserved: &[] },
        Method::ConnectionClose { .. } => Method::ConnectionCloseOk {},
        Method::ChannelOpen { .. } => Method::ChannelOpenOk { reserved: &[] },
        Method::ChannelFlow { flags } => Method::ChannelFlowOk { flags },
        Method::ChannelClose { .. } => Method::ChannelCloseOk {},
        Method::ExchangeDeclare { .. } => Method::ExchangeDeclareOk {},
        Method::ExchangeDelete { .. } => Method::ExchangeDeleteOk {},
        Method::QueueDeclare { queue, .. } => Method::QueueDeclareOk { queue, messages: 0, consumers: 0 },
        Method::QueueBind { .. } => Method::QueueBindOk {},
        Method::QueueDelete { .. } => Method::QueueDeleteOk { messages: 0 },
        Method::BasicQos { .. } => Method::BasicQosOk {},
        Method::BasicConsume { tag, .. } => Method::BasicConsumeOk { tag },
        Method::BasicCancel { tag, flags: 0 } => Method::BasicCancelOk { tag },
        Method::ConfirmSelect { .. } => Method::ConfirmSelectOk {},
        _ => return None,
    })
}
