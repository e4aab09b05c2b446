//! The clients of one worker, and the views of them that plugins get.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;

use crate::channel::{Channel, Consumer, ConsumerState};
use crate::client::{Channels, Client};
use crate::context::Context;
use crate::id::{ClientId, ConsumerId, Time};
use crate::link::{Lane, Owner};
use crate::policy::{ClientInfo, ConsumerQuery, ConsumerStatus, ConsumerView, Peer};
use crate::session::{Session, Sessions};

/// Kept apart from the rest of the core so that it can be lent to a plugin by moving it.
#[derive(Default)]
pub struct Clients {
    /// Boxed, because a slot map never shrinks.
    all: SlotMap<ClientId, Box<Client>>,
    /// By the numbers that plugins and operators see.
    by_number: BTreeMap<u64, ClientId>,
    channels: Channels,
}

impl Sessions for Clients {
    fn session(&mut self, id: ClientId) -> &mut Session {
        self.all[id].session_mut()
    }

    fn find_session(&mut self, id: ClientId) -> Option<&mut Session> {
        crate::steps::count(1);
        self.all.get_mut(id).map(|client| client.session_mut())
    }
}

impl Index<ClientId> for Clients {
    type Output = Client;

    #[inline(always)]
    fn index(&self, id: ClientId) -> &Client {
        crate::steps::count(1);
        &self.all[id]
    }
}

impl IndexMut<ClientId> for Clients {
    #[inline]
    fn index_mut(&mut self, id: ClientId) -> &mut Client {
        &mut self.all[id]
    }
}

impl Clients {
    pub(crate) fn accept(&mut self, peer: Peer, cx: &mut Context) -> ClientId {
        let id = self.all.insert_with_key(|id| Box::new(Client::accept(id, peer, cx)));
        self.by_number.insert(self.all[id].session().info().id, id);
        id
    }

    pub(crate) fn remove(&mut self, id: ClientId) -> Option<Box<Client>> {
        self.all.remove(id).inspect(|client| _ = self.by_number.remove(&client.session().info().id))
    }

    /// For a client that logs in anew, of which plugins may remember anything under its old number.
    pub(crate) fn renumber(&mut self, id: ClientId, number: u64) {
        let session = self.all[id].session_mut();
        self.by_number.remove(&session.info().id);
        session.set_number(number);
        self.by_number.insert(number, id);
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub(crate) fn find(&self, id: ClientId) -> Option<&Client> {
        self.all.get(id).map(|client| &**client)
    }

    pub(crate) fn find_by_number(&self, number: u64) -> Option<ClientId> {
        self.by_number.get(&number).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ClientId, &Client)> {
        self.all.iter().map(|(id, client)| (id, &**client)).inspect(|_| crate::steps::count(1))
    }

    pub(crate) fn ids(&self) -> Vec<ClientId> {
        self.all.keys().collect()
    }

    /// In order of number.
    pub(crate) fn after(&self, number: u64) -> impl Iterator<Item = &Client> {
        self.by_number.range((Excluded(number), Unbounded)).map(|(_, &id)| &self[id])
    }

    #[inline]
    pub(crate) fn channels(&self) -> &Channels {
        &self.channels
    }

    #[inline(always)]
    pub(crate) fn with_channels(&mut self, id: ClientId) -> (&mut Client, &mut Channels) {
        (&mut self.all[id], &mut self.channels)
    }

    pub(crate) fn owner_of(&self, lane: &Lane) -> Option<ClientId> {
        lane.owner().map(|owner| match owner {
            Owner::Channel(channel) | Owner::Parked(channel) => self.channels[channel].client(),
            Owner::Replay(client) => client,
        })
    }

    pub fn client(&self, number: u64) -> Option<&Arc<ClientInfo>> {
        let client = &self.all[self.find_by_number(number)?];
        client.is_known_to_policy().then(|| client.session().info())
    }

    /// Those that are logged in and have not closed.
    pub fn clients_after(&self, after: u64, limit: usize) -> Vec<&Arc<ClientInfo>> {
        self.after(after)
            .map(Client::session)
            .filter(|it| it.is_open() && !it.info().is_caller)
            .take(limit)
            .map(Session::info)
            .collect()
    }

    pub fn consumers(&self, now: Time, query: ConsumerQuery) -> Vec<ConsumerView> {
        let all = self.channels.consumers_after(query.after).map(|(id, consumer, channel)| Observed {
            id,
            consumer,
            channel,
            session: self.all[channel.client()].session(),
            now,
        });
        let is_stalled = |it: &Observed, least: Duration| it.consumer.unacked() > 0 && it.stalled_for() >= least;
        all.filter(|it| (query.all_holders || it.is_consuming()) && !it.session.info().is_caller)
            .filter(|it| query.least_stall(it.consumer.traits()).is_none_or(|least| is_stalled(it, least)))
            .filter(|it| query.status.is_none_or(|status| it.status() == status))
            .take(query.limit)
            .map(|it| it.view())
            .collect()
    }
}

/// A consumer at one moment, with all that bears on its status.
struct Observed<'a> {
    id: ConsumerId,
    consumer: &'a Consumer,
    channel: &'a Channel,
    session: &'a Session,
    now: Time,
}

impl Observed<'_> {
    fn is_consuming(&self) -> bool {
        self.channel.consumers().get(self.id).is_some()
    }

    fn stalled_for(&self) -> Duration {
        match self.consumer.unacked() {
            0 => Duration::ZERO,
            _ => self.session.flow().own_time_since(self.consumer.progress_at(), self.now),
        }
    }

    fn status(&self) -> ConsumerStatus {
        let Self { channel, session, now, .. } = *self;
        // Its acks may be among what we have not read or run, unless that is because it reads nothing itself.
        let acks_may_wait =
            (session.socket().is_paused() || !channel.backlog().is_empty()) && !session.is_not_reading(now);
        match self.consumer.state() {
            _ if !channel.closing().is_open() => ConsumerStatus::Ending,
            ConsumerState::Reaping | ConsumerState::Stopping => ConsumerStatus::Ending,
            ConsumerState::Held(_) => ConsumerStatus::Held,
            ConsumerState::Detached => ConsumerStatus::Waiting,
            ConsumerState::Live | ConsumerState::Full
                if session.is_held() || session.flow().is_blocked() || acks_may_wait =>
            {
                ConsumerStatus::Waiting
            }
            ConsumerState::Live | ConsumerState::Full => ConsumerStatus::Active,
        }
    }

    fn view(&self) -> ConsumerView {
        let Self { id, consumer, channel, session, now } = *self;
        ConsumerView {
            id: id.number(),
            client: session.info().id,
            channel: channel.number(),
            tag: String::from_utf8_lossy(consumer.tag()).into_owned(),
            queue: String::from_utf8_lossy(consumer.queue()).into_owned(),
            status: self.status(),
            prefetch: consumer.qos().per_consumer,
            no_ack: consumer.no_ack(),
            unacked: consumer.unacked(),
            settled: consumer.settled(),
            stalled_for: self.stalled_for(),
            traits: consumer.traits(),
            transactional: channel.is_transactional(),
            cancel_notify: session.understands_cancel(),
            not_reading: session.is_not_reading(now),
            is_consuming: self.is_consuming(),
        }
    }
}
