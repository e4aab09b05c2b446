//! Where the core asks for decisions. The types follow the WIT package, which documents them.
//!
//! A policy is the whole chain of plugins. The core checks whatever it returns and caps every wait.
//! The types that serde knows are part of the format of recordings.

mod calls;
mod client;
mod tickets;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::{Body, Method, MethodId, code};
use crate::names::Names;
pub use calls::{Call, CallRequest, CallResult, OwnedMessage};
pub use client::{ClientInfo, Login, Peer, Reply};
pub use tickets::{Bookmark, Disposition, Mark, Outcome, Resumed, SettlementVerdict, Ticket, Watcher};
pub(crate) use tickets::{Deferral, Filtering};

/// The events that plugins can hook. Each default is what happens with no plugin.
pub trait Hooks {
    /// The core asks again after each `Core::change_policy`.
    fn interests(&self) -> Interests {
        Interests::default()
    }

    fn login(&mut self, _client: &Arc<ClientInfo>, _password: &[u8], _resumed: Resumed) -> LoginVerdict {
        LoginVerdict::Allow(Admission::default())
    }

    fn gone(&mut self, _client: &Arc<ClientInfo>) {}

    fn method(&mut self, _event: &MethodEvent, _resumed: Resumed) -> MethodVerdict {
        MethodVerdict::Forward
    }

    fn message(&mut self, _event: &MessageEvent, _resumed: Resumed) -> MessageVerdict {
        MessageVerdict::Forward
    }

    /// A client settles a delivery that has this mark.
    fn settlement(&mut self, event: &SettlementEvent, _mark: &mut dyn Watcher, _resumed: Resumed) -> SettlementVerdict {
        SettlementVerdict::Settle(event.disposition)
    }

    /// The core drains this before each of its own actions.
    fn next_call(&mut self) -> Option<Call> {
        None
    }

    /// A close that takes effect whatever a plugin thinks of it.
    fn close(&mut self, _event: &CloseEvent) {}

    /// A client's channel.close that repeats its own, or names a channel that is not open.
    fn stray_close(&mut self, _event: &CloseEvent) -> CloseVerdict {
        CloseVerdict::Forward
    }

    /// How long to keep a consumer that the broker cancelled.
    fn cancel(&mut self, _event: &CancelEvent) -> Option<Duration> {
        None
    }

    fn link_lost(&mut self, _loss: &Loss) -> Option<RecoveryPlan> {
        None
    }

    fn dial_failed(&mut self, _failure: &DialFailure) -> DialVerdict {
        DialVerdict::Pass
    }

    fn restored(&mut self, _restoration: &Restoration) {}

    /// Asked when a client first does something that they bear on, and again after each `Core::change_policy`.
    fn terms(&mut self, _client: &Arc<ClientInfo>) -> Terms {
        Terms::default()
    }

    fn setback(&mut self, _client: &Arc<ClientInfo>, _setback: &Setback) -> SetbackVerdict {
        SetbackVerdict::Keep
    }

    /// What the calls so far asked for. The core drains this after each frame, so it is hot.
    fn next_action(&mut self) -> Option<PluginAction> {
        None
    }
}

/// What anyone wants. Per-frame events are offered only if wanted, and the rest always.
#[derive(Clone, Debug, Default)]
pub struct Interests {
    /// A login may be refused, delayed or routed, so no broker must see it first.
    pub logins: bool,
    pub publishes: bool,
    pub deliveries: bool,
    /// 0 matches any class or method.
    pub methods: Vec<(Direction, MethodId)>,
}

impl Interests {
    #[inline]
    pub fn wants(&self, direction: Direction, id: MethodId) -> bool {
        self.methods.iter().any(|&(way, MethodId(class, method))| {
            way == direction && (class == 0 || class == id.0) && (method == 0 || method == id.1)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    ToBroker,
    ToClient,
}

pub enum LoginVerdict {
    Allow(Admission),
    Refuse(Reply),
    Defer(Ticket),
}

#[derive(Debug, Default)]
pub struct Admission {
    pub delay: Duration,
    pub group: Option<String>,
    pub names: Names,
}

pub struct MethodEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub direction: Direction,
    pub prefetch: u16,
    /// A checked method frame's payload, class and method numbers included.
    pub payload: &'a [u8],
}

impl MethodEvent<'_> {
    /// The proxy can answer it in the broker's place.
    pub fn can_be_absorbed(&self) -> bool {
        self.direction == Direction::ToBroker && Method::parse(self.payload).ok().and_then(local_answer).is_some()
    }

    pub fn can_be_deferred(&self) -> bool {
        let is_request = matches!(MethodId::of(self.payload), MethodId::BASIC_CONSUME | MethodId::QUEUE_DECLARE);
        (self.direction == Direction::ToBroker && is_request) || self.can_be_absorbed()
    }
}

/// The answer to a request that a plugin has absorbed. None if it would say more than the proxy knows.
pub(crate) fn local_answer(request: Method) -> Option<Method> {
    Some(match request {
        Method::ExchangeDeclare { .. } => Method::ExchangeDeclareOk {},
        Method::ExchangeDelete { .. } => Method::ExchangeDeleteOk {},
        Method::ExchangeBind { .. } => Method::ExchangeBindOk {},
        Method::ExchangeUnbind { .. } => Method::ExchangeUnbindOk {},
        Method::QueueDeclare { queue: queue @ [_, ..], .. } => {
            Method::QueueDeclareOk { queue, messages: 0, consumers: 0 }
        }
        Method::QueueBind { .. } => Method::QueueBindOk {},
        Method::QueueUnbind { .. } => Method::QueueUnbindOk {},
        Method::QueuePurge { .. } => Method::QueuePurgeOk { messages: 0 },
        Method::QueueDelete { .. } => Method::QueueDeleteOk { messages: 0 },
        Method::BasicQos { .. } => Method::BasicQosOk {},
        Method::BasicGet { .. } => Method::BasicGetEmpty { reserved: &[] },
        _ => return None,
    })
}

pub enum MethodVerdict {
    Forward,
    /// Another payload for the same method.
    Replace(Vec<u8>),
    Refuse(Reply),
    Absorb,
    /// With the replacement that it has so far.
    Defer(Option<Vec<u8>>, Ticket),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelMode {
    #[default]
    Plain,
    Confirm,
    Transaction,
}

pub struct MessageEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub mode: ChannelMode,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    /// The checked property flags and list; see `frame::Properties`.
    pub properties: &'a [u8],
    pub size: u64,
    pub body: Body<'a>,
    /// None for a publish.
    pub delivery: Option<Delivery<'a>>,
}

#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    pub queue: &'a [u8],
    pub consumer_tag: Option<&'a [u8]>,
    pub delivery_tag: u64,
    pub redelivered: bool,
    pub no_ack: bool,
}

pub struct SettlementEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub disposition: Disposition,
    pub transactional: bool,
}

pub enum MessageVerdict {
    Forward,
    /// Forward after `hold`, which may be zero.
    Amend {
        rewrite: Option<Box<Rewrite>>,
        hold: Duration,
        mark: Option<Mark>,
    },
    Reject {
        reply: Reply,
        requeue: bool,
    },
    Absorb,
    /// With the changes that it has so far.
    Defer(Option<Box<Rewrite>>, Ticket),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewrite {
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub properties: Vec<u8>,
    /// None keeps the body.
    pub body: Option<Vec<u8>>,
}

pub struct CloseEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub origin: CloseOrigin,
    pub state: ChannelState,
    pub reply: &'a Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CloseOrigin {
    Client,
    Broker,
    ClientGone,
    Plugin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelState {
    Open,
    Closing,
    Closed,
    NeverOpened,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseVerdict {
    Forward,
    Suppress,
    Answer,
}

pub struct CancelEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub tag: &'a [u8],
    pub queue: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Closed(Reply),
    Dropped(String),
    Silent,
    Drained,
}

impl Cause {
    pub(crate) fn timed_out() -> Self {
        Self::Dropped("no answer within pool.connect_timeout".into())
    }

    /// The broker's reply, if it closed the link over something that was sent on it.
    pub(crate) fn protocol_error(&self) -> Option<&Reply> {
        match self {
            Self::Closed(reply) if reply.code != code::CONNECTION_FORCED => Some(reply),
            _ => None,
        }
    }

    /// The broker may have gone, and with it all that is not durable.
    pub(crate) fn may_be_restart(&self) -> bool {
        self.protocol_error().is_none() && *self != Self::Drained
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Closed(reply) => &reply.text,
            Self::Dropped(reason) => reason,
            Self::Silent => "its heartbeats stopped",
            Self::Drained => "it was taken out of rotation",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Exposure {
    pub client: u64,
    pub unconfirmed: u64,
    pub awaiting_confirm: u64,
    pub unacked: u64,
    pub consumers: u32,
    pub transactions: u32,
    pub held: bool,
}

pub struct Loss<'a> {
    pub upstream: &'a str,
    pub user: &'a str,
    pub vhost: &'a str,
    pub cause: &'a Cause,
    pub clients: &'a [Exposure],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DialPlan {
    pub after: Duration,
    pub prefer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryPlan {
    pub hold: Vec<u64>,
    pub give_up_after: Duration,
    pub dial: DialPlan,
}

impl RecoveryPlan {
    /// With a plan for other clients of the same link. The first that holds any says how to dial.
    pub fn joined(earlier: Option<Self>, later: Self) -> Self {
        match earlier {
            Some(first) if !first.hold.is_empty() => Self {
                give_up_after: first.give_up_after.max(later.give_up_after),
                hold: [first.hold, later.hold].concat(),
                dial: first.dial,
            },
            _ => later,
        }
    }
}

pub struct DialFailure<'a> {
    pub upstream: &'a str,
    pub candidates: Vec<&'a str>,
    pub user: Option<&'a str>,
    pub vhost: Option<&'a str>,
    pub cause: &'a Cause,
    pub attempt: u32,
    pub held: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DialVerdict {
    Pass,
    Retry(DialPlan),
    GiveUp,
}

pub struct Restoration<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub pause: Duration,
    pub consumers: u32,
    pub consumers_lost: u32,
}

/// What the core keeps for a client, in order to make a loss good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub resend_confirmed: bool,
    pub resend_unconfirmed: bool,
    pub reattach: bool,
    pub redeclare_durable: bool,
}

/// What a client has of one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub queue: String,
    /// Those that the broker has taken back.
    pub deliveries: u64,
    pub traits: QueueTraits,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stake {
    pub is_planned: bool,
    pub holdings: Vec<Holding>,
    pub uncopied_confirmed: u64,
    pub uncopied_unconfirmed: u64,
    pub untracked_deliveries: u64,
    pub has_unrecorded_topology: bool,
    /// Open transactions, and requests that cannot be made twice. Each costs its channel if the client is kept.
    pub unrepeatable: u64,
    /// Of its latest request whose reply can no longer reach it.
    pub request_age: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    Exchange,
    Queue,
    Binding,
    Consumer,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setback {
    /// The client is about to be held.
    LinkLost(Stake),
    /// It holds deliveries that have not come back to it.
    DeliveriesGone { holdings: Vec<Holding>, waited: Duration, idle_for: Duration },
    /// The broker will not take something back. A binding or a consumer goes by the name of its destination or queue.
    Refused { item: Item, name: String, reply: Reply, waited: Duration },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetbackVerdict {
    Keep,
    Tell,
    Wait(Duration),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PluginAction {
    pub client: u64,
    pub kind: ActionKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ActionKind {
    CancelConsumer {
        channel: u16,
        tag: String,
        reason: Reply,
    },
    Resubscribe {
        channel: u16,
        tag: String,
    },
    SetPrefetch {
        channel: u16,
        prefetch: u16,
    },
    CloseChannel {
        channel: u16,
        reason: Reply,
    },
    CloseClient {
        reason: Reply,
    },
    /// The client's events made a plugin fault or work long: its next, in both directions, wait this long.
    Slow(Duration),
    /// A ticket of this channel, or with 0 of the login, has been resumed.
    Wake {
        channel: u16,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueTraits {
    pub stream: bool,
    pub auto_delete: bool,
    pub exclusive: bool,
    pub single_active_consumer: bool,
    /// It has `x-expires`.
    pub expires: bool,
    pub consumer_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerStatus {
    Active,
    Waiting,
    Held,
    Ending,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerView {
    pub id: u64,
    pub client: u64,
    pub channel: u16,
    pub tag: String,
    pub queue: String,
    pub status: ConsumerStatus,
    pub prefetch: u16,
    pub no_ack: bool,
    pub unacked: u64,
    pub settled: u64,
    pub stalled_for: Duration,
    pub traits: QueueTraits,
    pub transactional: bool,
    pub cancel_notify: bool,
    pub not_reading: bool,
    /// False for basic.get, and for a consumer that has ended.
    pub is_consuming: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ConsumerQuery {
    pub after: u64,
    pub limit: usize,
    pub stalled_for: Option<Duration>,
    pub status: Option<ConsumerStatus>,
    /// Also what holds deliveries and is no consumer, and whatever is past a consumer timeout of its own.
    pub all_holders: bool,
}

impl ConsumerQuery {
    pub fn least_stall(&self, traits: QueueTraits) -> Option<Duration> {
        let own = traits.consumer_timeout.filter(|_| self.all_holders);
        self.stalled_for.map(|least| own.map_or(least, |own| own.min(least)))
    }
}
