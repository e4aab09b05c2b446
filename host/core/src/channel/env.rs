//! What a channel can reach: its own client's session, its own pool, and the links.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use crate::close_reason::CloseReason;
use crate::context::Context;
use crate::history::Event;
use crate::id::{ChannelId, ConsumerId, Task, Time};
use crate::link::Links;
use crate::pool::Pool;
use crate::session::Session;

/// What a channel needs done to its whole client. The client does it when the channel's call returns.
#[derive(Debug, PartialEq, Eq)]
pub enum Escalation {
    Close(Box<CloseReason>),
    /// The same, for an error in a command: what waits behind that command is dropped.
    CloseAndRelease(Box<CloseReason>),
    /// Close the connection for the first reason, and then fail this channel for the second.
    CloseAndFail(Box<CloseReason>, Box<CloseReason>),
    /// No link can be had, so drop what waits for one.
    GiveUp(Box<CloseReason>),
    PinAllChannels,
}

pub struct Env<'a> {
    pub id: ChannelId,
    pub number: u16,
    pub session: &'a mut Session,
    pub pool: &'a mut Pool,
    pub links: &'a mut Links,
    pub consumer_index: &'a mut ConsumerIndex,
    pub cx: &'a mut Context,
    pub escalation: Option<Escalation>,
}

impl Env<'_> {
    /// The first one counts: each but the pin ends the client.
    #[cold]
    pub fn escalate(&mut self, escalation: Escalation) {
        self.escalation.get_or_insert(escalation);
    }

    pub fn record(&self, event: Event, queue: &[u8]) {
        self.session.record(event.on_channel(self.number, queue), self.cx);
    }

    /// Has the channel try again.
    #[inline]
    pub fn wake(&mut self) {
        self.cx.schedule(Task::Channel(self.id));
    }

    pub fn wake_at(&mut self, at: Time) {
        self.cx.timers.arm(Task::Channel(self.id), at);
    }
}

/// The consumers of a worker in the order in which they began, for paging through them.
#[derive(Default)]
pub struct ConsumerIndex {
    channels: BTreeMap<u64, (ConsumerId, ChannelId)>,
    last: u64,
}

impl ConsumerIndex {
    pub fn insert(&mut self, channel: ChannelId) -> ConsumerId {
        let id = ConsumerId::after(self.last);
        self.last = id.number();
        self.insert_again(id, channel);
        id
    }

    pub fn insert_again(&mut self, id: ConsumerId, channel: ChannelId) {
        self.channels.insert(id.number(), (id, channel));
    }

    pub fn remove(&mut self, id: ConsumerId) {
        self.channels.remove(&id.number());
    }

    pub fn after(&self, number: u64) -> impl Iterator<Item = (ConsumerId, ChannelId)> {
        self.channels.range((Excluded(number), Unbounded)).map(|(_, &entry)| entry)
    }
}
