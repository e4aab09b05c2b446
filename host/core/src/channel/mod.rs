//! A channel as its client sees it. It outlives the lanes that carry it.

mod consumer;
mod delivery;
mod hazard;
mod placement;
mod publish;
mod release;
mod request;
mod run;
mod settle;
mod topology;
mod vetting;

use std::collections::{BTreeMap, VecDeque};

use super::client::Notice;
use super::journal::Name;
use super::ledger::{Ledger, Run};
use super::message::{Assembly, Message};
use super::{ClientId, ConsumerId, LaneId, Time};

pub use consumer::{Consumer, ConsumerState};
pub use placement::{Pin, REPLY_TO};
pub use request::Request;
pub use settle::Settlement;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Plain,
    Confirm,
    Transaction,
}

/// Prefetch counts; 0 is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Qos {
    pub per_consumer: u16,
    pub global: u16,
}

impl Qos {
    pub fn apply(&mut self, prefetch: u16, global: bool) {
        // In RabbitMQ a per-consumer limit clears the global one.
        *self = if global { Self { global: prefetch, ..*self } } else { Self { per_consumer: prefetch, global: 0 } };
    }
}

/// Something from the client that waits for its turn.
pub enum Command {
    Publish {
        message: Box<Message>,
        vetted: bool,
    },
    Request(Request),
    Settle(Settlement),
    /// Always the last.
    Release,
}

impl Command {
    fn weight(&self) -> usize {
        match self {
            Self::Publish { message, .. } => message.weight(),
            Self::Request(request) => size_of::<Self>() + request.payload.len(),
            Self::Settle(_) | Self::Release => size_of::<Self>(),
        }
    }
}

/// How far a channel's close has come.
#[derive(Default)]
pub struct Ending {
    /// It takes nothing new from the client.
    pub sealed: bool,
    /// The client has sent channel.close.
    pub asked: bool,
    pub answers_owed: u8,
    /// Its lanes are retiring.
    pub releasing: bool,
    /// The channel.close that the client gets once they have.
    pub notice: Option<Box<Notice>>,
    /// The client has it, and owes a close-ok.
    pub told: bool,
    /// It was denied a frame, after which it would misread any other but a close.
    pub muted: bool,
}

pub struct Channel {
    pub client: ClientId,
    pub number: u16,
    pub lane: Option<LaneId>,
    /// With `pool.share_consumers`, the lane of its consumers, on a link that carries no publishes.
    pub side_lane: Option<LaneId>,
    pub pin: Option<Pin>,
    /// When a passing pin ends.
    pub pinned_until: Time,
    pub backlog: VecDeque<Command>,
    /// The client's request that awaits its answer. Nothing overtakes or follows it.
    pub request: Option<Box<Request>>,
    /// A consume or cancel of our own awaits its answer.
    pub busy: bool,
    /// Some consumer has to be attached or cancelled.
    pub has_chores: bool,
    /// The end of a plugin's hold.
    pub held_until: Time,
    pub assembly: Option<Box<Assembly>>,
    pub mode: Mode,
    pub qos: Qos,
    pub last_queue: Option<Name>,
    pub confirms: Ledger,
    pub unacked: Ledger,
    /// Delivery tags up to this one may have been taken from the client behind its back.
    pub stale_tags: u64,
    /// The last of the tags that went with a lane, until the client has settled that far. Else 0.
    pub lost_up_to: u64,
    pub consumers: BTreeMap<Name, ConsumerId>,
    /// The open transaction has publishes or settlements.
    pub tx_dirty: bool,
    pub tx_settled: Vec<Run>,
    pub ending: Ending,
}

impl Channel {
    pub fn new(client: ClientId, number: u16) -> Self {
        Self {
            client,
            number,
            lane: None,
            side_lane: None,
            pin: None,
            pinned_until: Time::MAX,
            backlog: VecDeque::new(),
            request: None,
            busy: false,
            has_chores: false,
            held_until: Time::ZERO,
            assembly: None,
            mode: Mode::Plain,
            qos: Qos::default(),
            last_queue: None,
            confirms: Ledger::default(),
            unacked: Ledger::default(),
            stale_tags: 0,
            lost_up_to: 0,
            consumers: BTreeMap::new(),
            tx_dirty: false,
            tx_settled: Vec::new(),
            ending: Ending::default(),
        }
    }

    #[inline]
    pub fn consuming_lane(&self) -> Option<LaneId> {
        self.side_lane.or(self.lane)
    }

    pub fn lanes(&self) -> impl Iterator<Item = LaneId> + use<> {
        self.lane.into_iter().chain(self.side_lane)
    }

    /// Nothing is queued, and no request or consumer awaits an answer.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.request.is_none() && !self.busy && !self.has_chores
    }
}
