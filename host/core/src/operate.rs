//! What plugins and operators order: actions on clients, reloads, drains and the shutdown.

use std::sync::Arc;
use std::time::Duration;

use super::client::{Notice, Phase};
use super::policy::{ActionKind, CloseOrigin, PluginAction};
use super::timers::Timer;
use super::{ChannelId, ClientId, ConsumerId, Core, Policy, Settings, Work};
use crate::frame::code;

const DRAIN_POLL: Duration = Duration::from_millis(20);

impl<P: Policy> Core<P> {
    /// Says whether there were any.
    #[inline]
    pub(super) fn obey_orders(&mut self) -> bool {
        let mut any = false;
        while let Some(order) = self.policy.next_action() {
            self.obey(order);
            any = true;
        }
        any
    }

    fn obey(&mut self, order: PluginAction) -> Option<()> {
        let id = *self.census.client_index.get(&order.client)?;
        match order.kind {
            ActionKind::CancelConsumer { channel, tag, reason } => {
                self.reap(self.find_consumer(id, channel, &tag)?, reason)
            }
            ActionKind::Resubscribe { channel, tag } => self.resubscribe(id, self.find_consumer(id, channel, &tag)?),
            ActionKind::SetPrefetch { channel, prefetch } => {
                let channel = self.find_channel(id, channel)?;
                self.census.channels[channel].qos.per_consumer = prefetch;
            }
            ActionKind::CloseChannel { channel, reason } => {
                let channel =
                    self.census.clients[id].channel(channel).filter(|_| self.census.clients[id].is_present())?;
                self.close_channel(channel, Notice::of(reason), CloseOrigin::Plugin);
            }
            ActionKind::CloseClient { reason } => self.dismiss(id, &Notice::of(reason)),
            ActionKind::Slow(wait) => {
                let until = self.after(wait.min(self.settings.limits.max_hold));
                let client = &mut self.census.clients[id];
                client.slowed_until = client.slowed_until.max(until);
                self.timers.arm(Timer::Client(id), until);
            }
        }
        Some(())
    }

    fn find_channel(&self, client: ClientId, number: u16) -> Option<ChannelId> {
        self.census.clients[client].channel(number).filter(|&channel| !self.census.channels[channel].ending.releasing)
    }

    fn find_consumer(&self, client: ClientId, channel: u16, tag: &str) -> Option<ConsumerId> {
        self.census.channels[self.find_channel(client, channel)?].consumers.get(tag.as_bytes()).copied()
    }

    /// Changes the policy between two events.
    pub fn change_policy<T>(&mut self, change: impl FnOnce(&mut P) -> T) -> T {
        let result = change(&mut self.policy);
        self.interests = self.policy.interests();
        self.run();
        result
    }

    /// Closes a client with 320, if it is on this worker.
    pub fn close_client(&mut self, number: u64) -> bool {
        let id = self.census.client_index.get(&number).copied().filter(|&id| self.census.clients[id].connected);
        if let Some(id) = id {
            self.dismiss(id, &Notice::general(code::CONNECTION_FORCED, "closed by the proxy's operator"));
            self.run();
        }
        id.is_some()
    }

    /// Open connections keep what they have negotiated.
    pub fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.health.retain(|name, _| settings.upstreams().any(|upstream| upstream.name == *name));
        self.settings = settings;
        for client in self.census.clients.keys().collect::<Vec<_>>() {
            self.resume_reading(client);
            // Another group may be other brokers, which have none of what it has done.
            if self.pool_of(client).is_some_and(|pool| self.settings.group(&pool.login.group).is_none()) {
                self.give_up(client, &Notice::general(code::CONNECTION_FORCED, "its upstream group was removed"));
            }
        }
        self.drain_upstreams();
    }

    /// Moves clients off the upstreams whose `draining` flag is set, or that are no longer configured.
    pub fn drain_upstreams(&mut self) {
        for link in self.links.keys().collect::<Vec<_>>() {
            if self.is_out_of_rotation(link) {
                self.drain_link(link);
            }
        }
        self.work.extend(self.pools.keys().map(Work::Pool));
        self.run();
    }

    /// Gives confirms in flight `patience` to arrive, closes clients with 320, then closes links. Idempotent.
    pub fn shut_down(&mut self, patience: Duration) {
        self.stopping = true;
        // A publish that a plugin went on holding would be lost.
        for (id, channel) in self.census.channels.iter_mut().filter(|(_, channel)| channel.held_until > self.now) {
            channel.held_until = self.now;
            self.work.push_back(Work::Channel(id));
        }
        for id in self.census.clients.keys().collect::<Vec<_>>() {
            let client = &mut self.census.clients[id];
            if client.phase == Phase::Handshake || client.recovery.is_some() {
                self.give_up(id, &shutdown_notice());
            } else if client.phase == Phase::Open {
                (client.phase, client.deadline) = (Phase::Draining, self.now + patience);
                client.channel_ids().into_iter().for_each(|channel| self.stop_consumers(channel));
                self.work.push_back(Work::Client(id));
            }
        }
        let unclaimed: Vec<_> = self.links.iter().filter(|(_, link)| link.pool.is_none()).map(|(id, _)| id).collect();
        unclaimed.into_iter().for_each(|link| self.close_link(link));
        self.work.extend(self.pools.keys().map(Work::Pool));
        self.run();
    }

    pub(super) fn advance_draining(&mut self, id: ClientId) {
        let client = &self.census.clients[id];
        let quiet = client.channels.iter().all(|&(_, channel)| {
            let channel = &self.census.channels[channel];
            let closing = channel.ending.releasing && !channel.ending.told;
            channel.ending.told || (!closing && channel.is_idle() && channel.confirms.is_empty())
        });
        if quiet || self.now >= client.deadline {
            self.dismiss_into(id, &shutdown_notice(), Phase::Salvaging);
        } else {
            self.timers.arm(Timer::Client(id), self.now + DRAIN_POLL);
        }
    }

    /// Shut down, with nothing left open.
    pub fn is_finished(&self) -> bool {
        self.stopping && self.census.clients.is_empty() && self.links.is_empty()
    }
}

pub(super) fn shutdown_notice() -> Box<Notice> {
    Notice::general(code::CONNECTION_FORCED, "the proxy is shutting down")
}
