//! The channels of all clients of a worker, and what a client can reach.

use std::ops::{Index, IndexMut};

use slotmap::SlotMap;

use crate::channel::{self, Channel, Consumer, ConsumerIndex, Escalation};
use crate::context::Context;
use crate::id::{ChannelId, ConsumerId};
use crate::pool::Pools;
use crate::session::Session;

/// A client touches only its own channels, and nothing of other clients.
pub struct Env<'a> {
    pub channels: &'a mut Channels,
    pub pools: &'a mut Pools,
    pub cx: &'a mut Context,
}

impl Env<'_> {
    /// Returns what `act` does, and what the channel needs done to its whole client.
    #[inline(always)]
    pub fn enter_channel<T>(
        &mut self,
        id: ChannelId,
        session: &mut Session,
        act: impl FnOnce(&mut Channel, &mut channel::Env) -> T,
    ) -> (T, Option<Escalation>) {
        let (channel, consumer_index) = (&mut self.channels.all[id], &mut self.channels.consumer_index);
        let ((pool, links), number) = (self.pools.with_links(channel.pool()), channel.number());
        let mut env = channel::Env { id, number, session, pool, links, consumer_index, cx: self.cx, escalation: None };
        (act(channel, &mut env), env.escalation)
    }
}

#[derive(Default)]
pub struct Channels {
    /// Boxed, because a slot map never shrinks.
    all: SlotMap<ChannelId, Box<Channel>>,
    consumer_index: ConsumerIndex,
}

impl Index<ChannelId> for Channels {
    type Output = Channel;

    #[inline(always)]
    fn index(&self, id: ChannelId) -> &Channel {
        crate::steps::count(1);
        &self.all[id]
    }
}

impl IndexMut<ChannelId> for Channels {
    #[inline]
    fn index_mut(&mut self, id: ChannelId) -> &mut Channel {
        &mut self.all[id]
    }
}

impl Channels {
    pub fn contains(&self, id: ChannelId) -> bool {
        self.all.contains_key(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ChannelId, &Channel)> {
        self.all.iter().map(|(id, channel)| (id, &**channel))
    }

    pub fn insert(&mut self, channel: Channel) -> ChannelId {
        self.all.insert(Box::new(channel))
    }

    pub fn remove(&mut self, id: ChannelId) -> Option<Box<Channel>> {
        self.all.remove(id)
    }

    /// In order of number.
    pub fn of(&self, session: &Session) -> impl Iterator<Item = &Channel> {
        session.channels().iter().map(|id| &self[id])
    }

    pub fn consumers_of(&self, session: &Session) -> impl Iterator<Item = (ChannelId, ConsumerId, &Consumer)> {
        let channels = session.channels().iter();
        channels.flat_map(|channel| self[channel].consumers().iter().map(move |(id, it)| (channel, id, it)))
    }

    /// Whether any of them passes `is_meant`. It looks first where it last found one, so that asking again after
    /// each channel's change does not cost the square of their number.
    pub fn any(&self, session: &Session, is_meant: impl Fn(&Channel) -> bool) -> bool {
        session.channels().find(|id| is_meant(&self[id])).is_some()
    }

    pub fn count_consumers(&self, session: &Session) -> usize {
        self.of(session).map(|channel| channel.consumers().len()).sum()
    }

    pub fn have_waiting_publishes(&self, session: &Session) -> bool {
        session.usage().backlog() > 0 && self.any(session, |channel| channel.backlog().has_publishes())
    }

    /// For a client that has closed.
    pub fn have_work_left(&self, session: &Session) -> bool {
        self.of(session).any(|channel| !channel.closing().is_released() && channel.backlog().has_work_before_release())
    }

    /// For ids that have waited in a replay: the consumer may have gone, and its channel too.
    pub fn find_consumer(&self, channel: ChannelId, id: ConsumerId) -> Option<&Consumer> {
        self.all.get(channel)?.consumers().get(id)
    }

    /// Of all clients, in the order in which they began, and with whatever else holds deliveries.
    pub fn consumers_after(&self, number: u64) -> impl Iterator<Item = (ConsumerId, &Consumer, &Channel)> {
        let entries = self.consumer_index.after(number);
        entries.filter_map(|(id, channel)| Some((id, self.all[channel].consumers().holder(id)?, &self[channel])))
    }

    #[cfg(test)]
    pub fn indexed_consumers(&self) -> usize {
        self.consumer_index.after(0).count()
    }
}
