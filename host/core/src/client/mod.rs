//! An application's connection to the proxy.

mod farewell;
mod handshake;
pub(super) mod input;
mod secret;

use std::sync::Arc;

use super::buffer::Charge;
use super::journal::Journal;
use super::link::Class;
use super::policy::{ClientInfo, Reply};
use super::recovery::{Errand, Recovery};
use super::socket::Socket;
use super::{ChannelId, LinkId, PoolId, Time};
use crate::frame::{MethodId, Table, code};

pub use handshake::Handshake;
pub use secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Handshake,
    Open,
    /// The proxy is shutting down, and reads nothing while answers in flight arrive.
    Draining,
    /// Closed by a shutdown. What it sent before it knew is still passed on.
    Salvaging,
    /// It sent connection.close, and gets close-ok when the broker has all it sent.
    Leaving,
    /// It was sent connection.close.
    Dismissed,
    /// Nothing more is said. It is forgotten when its socket and its channels are closed.
    Done,
}

/// The arguments of a channel.close or connection.close.
#[derive(Clone, Debug)]
pub struct Notice {
    pub reply: Reply,
    pub about: MethodId,
}

impl Notice {
    /// Worded as RabbitMQ words its errors.
    #[cold]
    pub fn error(code: u16, about: MethodId, detail: impl std::fmt::Display) -> Box<Self> {
        Box::new(Self { reply: Reply::new(code, format!("{} - {detail}", code::name(code))), about })
    }

    pub fn general(code: u16, detail: impl std::fmt::Display) -> Box<Self> {
        Self::error(code, MethodId::default(), detail)
    }

    pub fn of(reply: Reply) -> Box<Self> {
        Box::new(Self { reply, about: MethodId::default() })
    }

    pub fn received(code: u16, text: &[u8], class: u16, method: u16) -> Box<Self> {
        Box::new(Self { reply: Reply::new(code, String::from_utf8_lossy(text)), about: MethodId(class, method) })
    }
}

pub struct Client {
    pub socket: Socket,
    pub connected: bool,
    /// Its input cannot be parsed any further.
    pub garbled: bool,
    pub phase: Phase,
    /// The end of the present phase, where it has one.
    pub deadline: Time,
    pub since: Time,
    pub info: Arc<ClientInfo>,
    pub handshake: Option<Box<Handshake>>,
    /// It counts toward `limits.clients`.
    pub counted: bool,
    /// The policy has seen its login.
    pub announced: bool,
    pub pool: Option<PoolId>,
    pub understands_cancel: bool,
    pub understands_blocked: bool,
    pub channel_max: u16,
    /// In order of number.
    pub channels: Vec<(u16, ChannelId)>,
    /// A bit for each channel number that has been open.
    ever_opened: Vec<u64>,
    /// It may still be dialling.
    pub private: Option<LinkId>,
    pub wait: Wait,
    pub journal: Option<Box<Journal>>,
    pub secret: Option<Box<Secret>>,
    pub recovery: Option<Box<Recovery>>,
    pub errand: Option<Box<Errand>>,
    /// It has been sent connection.blocked, or would have been.
    pub blocked: bool,
    /// It is on its pool's list of those that wait for an alarm to end.
    pub awaits_all_clear: bool,
    /// The congested link that keeps us from reading.
    pub stalled_on: Option<LinkId>,
    pub slowed_until: Time,
    /// When the proxy last stopped making it wait.
    pub resumed_at: Time,
    /// When its socket last took data, or first had some to take.
    pub wrote_at: Time,
    /// The weight of its channels' backlogs.
    pub backlog_bytes: usize,
    pub assembling_bytes: usize,
    /// The weight of what its lanes hold back.
    pub parked_bytes: usize,
    /// Waiting method frames; messages carry their own charge.
    pub request_charge: Charge,
    /// The output that its own requests and publishes caused, as opposed to deliveries.
    pub unread_replies: usize,
    pub published: u64,
    pub delivered: u64,
}

/// Its place in its pool's queues for a link.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    pub shared: bool,
    pub private: bool,
    pub class: Class,
    pub since: Time,
    pub failed_dials: usize,
}

impl Wait {
    pub fn is_waiting(&self) -> bool {
        self.shared || self.private
    }
}

impl Client {
    pub fn new(socket: Socket, info: ClientInfo, now: Time, deadline: Time) -> Self {
        Self {
            socket,
            connected: true,
            garbled: false,
            phase: Phase::Handshake,
            deadline,
            since: now,
            info: Arc::new(info),
            handshake: Some(Box::default()),
            counted: false,
            announced: false,
            pool: None,
            understands_cancel: false,
            understands_blocked: false,
            channel_max: 0,
            channels: Vec::new(),
            ever_opened: Vec::new(),
            private: None,
            wait: Wait::default(),
            journal: None,
            secret: None,
            recovery: None,
            errand: None,
            blocked: false,
            awaits_all_clear: false,
            stalled_on: None,
            slowed_until: Time::ZERO,
            resumed_at: now,
            wrote_at: now,
            backlog_bytes: 0,
            assembling_bytes: 0,
            parked_bytes: 0,
            request_charge: Charge::default(),
            unread_replies: 0,
            published: 0,
            delivered: 0,
        }
    }

    #[inline]
    pub fn channel(&self, number: u16) -> Option<ChannelId> {
        let at = self.channels.binary_search_by_key(&number, |&(number, _)| number).ok()?;
        Some(self.channels[at].1)
    }

    pub fn channel_ids(&self) -> Vec<ChannelId> {
        self.channels.iter().map(|&(_, id)| id).collect()
    }

    pub fn add_channel(&mut self, number: u16, id: ChannelId) {
        let at = self.channels.partition_point(|&(other, _)| other < number);
        self.channels.insert(at, (number, id));
        let word = usize::from(number / 64);
        self.ever_opened.resize(self.ever_opened.len().max(word + 1), 0);
        self.ever_opened[word] |= 1 << (number % 64);
    }

    pub fn remove_channel(&mut self, number: u16) {
        if let Ok(at) = self.channels.binary_search_by_key(&number, |&(number, _)| number) {
            self.channels.remove(at);
        }
    }

    pub fn has_opened(&self, number: u16) -> bool {
        self.ever_opened.get(usize::from(number / 64)).is_some_and(|word| word & 1 << (number % 64) != 0)
    }

    /// Neither side has closed the connection.
    #[inline]
    pub fn is_present(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    /// It may still be sent answers.
    #[inline]
    pub fn listens(&self) -> bool {
        self.is_present() || self.phase == Phase::Leaving
    }

    /// All of its channels belong on its private link.
    pub fn is_pinned(&self) -> bool {
        self.secret.is_some() || self.journal.as_ref().is_some_and(|journal| journal.overflowed)
    }

    /// Its journal, if a server-named queue has had to change its name.
    #[inline]
    pub fn renames(&self) -> Option<&Journal> {
        self.journal.as_deref().filter(|journal| journal.has_renames())
    }

    pub fn buffered_bytes(&self) -> usize {
        let socket = self.socket.outbox.len() + self.socket.partial_charge.bytes();
        let handshake = self.handshake.as_ref().map_or(0, |handshake| handshake.charge.bytes());
        socket + handshake + self.backlog_bytes + self.assembling_bytes + self.parked_bytes
    }

    pub fn property(&self, name: &str) -> Option<&[u8]> {
        Table(&self.info.properties).text(name).filter(|text| !text.is_empty())
    }

    pub fn name(&self) -> Option<&[u8]> {
        self.property("connection_name")
    }
}
