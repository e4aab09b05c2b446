//! Where the core asks for decisions. The types follow the WIT package, which documents them.
//!
//! A policy is the whole chain of plugins. The core checks whatever it returns and caps every wait.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::frame::{Body, MethodId, code};

/// The events that plugins can hook. Each default is what happens with no plugin.
pub trait Hooks {
    /// The core asks again after each `Core::change_policy`.
    fn interests(&self) -> Interests {
        Interests::default()
    }

    fn login(&mut self, _client: &Arc<ClientInfo>) -> LoginVerdict {
        LoginVerdict::Allow { delay: Duration::ZERO, group: None }
    }

    fn gone(&mut self, _client: &Arc<ClientInfo>) {}

    fn method(&mut self, _event: &MethodEvent) -> MethodVerdict {
        MethodVerdict::Forward
    }

    fn message(&mut self, _event: &MessageEvent) -> MessageVerdict {
        MessageVerdict::Forward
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToBroker,
    ToClient,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub code: u16,
    pub text: String,
}

impl Reply {
    pub fn new(code: u16, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }
}

/// Where a client connects from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peer {
    /// None on a Unix socket. With the PROXY protocol, the address that its header gave.
    pub address: Option<SocketAddr>,
    pub tls: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ClientInfo {
    pub id: u64,
    pub peer: Peer,
    pub user: Box<str>,
    pub vhost: Box<str>,
    /// The checked entries of its client properties; see `frame::Table`.
    pub properties: Box<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoginVerdict {
    Allow { delay: Duration, group: Option<String> },
    Refuse(Reply),
}

pub struct MethodEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub direction: Direction,
    pub prefetch: u16,
    /// A checked method frame's payload, class and method numbers included.
    pub payload: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MethodVerdict {
    Forward,
    /// Another payload for the same method.
    Replace(Vec<u8>),
    Refuse(Reply),
}

pub struct MessageEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MessageVerdict {
    Forward,
    /// Forward after `hold`, which may be zero.
    Amend {
        rewrite: Option<Box<Rewrite>>,
        hold: Duration,
    },
    Reject {
        reply: Reply,
        requeue: bool,
    },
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseOrigin {
    Client,
    Broker,
    ClientGone,
    Plugin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

#[derive(Clone, Debug, PartialEq, Eq)]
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

#[derive(Clone, Copy, Debug, Default)]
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
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub queue: String,
    /// Those that the broker has taken back.
    pub deliveries: u64,
    pub traits: QueueTraits,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Exchange,
    Queue,
    Binding,
    Consumer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueTraits {
    pub stream: bool,
    pub auto_delete: bool,
    pub exclusive: bool,
    pub single_active_consumer: bool,
    /// It has `x-expires`.
    pub expires: bool,
    pub consumer_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerStatus {
    Active,
    Waiting,
    Held,
    Ending,
}

#[derive(Clone, Debug)]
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
