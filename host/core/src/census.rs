//! The clients, channels and consumers of one worker, and read-only views of them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;

use super::channel::{Channel, Consumer, ConsumerState, Mode};
use super::client::Client;
use super::policy::{ClientInfo, ConsumerQuery, ConsumerStatus, ConsumerView};
use super::{ChannelId, ClientId, ConsumerId, Time};

/// Output that has not moved for this long shows a client that does not read.
const NOT_READING_AFTER: Duration = Duration::from_millis(500);

/// Kept apart from the rest of the core so that it can be lent to a plugin by moving it.
#[derive(Default)]
pub struct Clients {
    pub(super) clients: SlotMap<ClientId, Client>,
    pub(super) channels: SlotMap<ChannelId, Channel>,
    pub(super) consumers: SlotMap<ConsumerId, Consumer>,
    /// By the numbers that plugins and operators see.
    pub(super) client_index: BTreeMap<u64, ClientId>,
    pub(super) consumer_index: BTreeMap<u64, ConsumerId>,
    pub(super) last_consumer: u64,
}

impl Clients {
    pub fn client(&self, id: u64) -> Option<&Arc<ClientInfo>> {
        let client = &self.clients[*self.client_index.get(&id)?];
        client.announced.then_some(&client.info)
    }

    pub(super) fn after(&self, after: u64) -> impl Iterator<Item = &Client> {
        self.client_index.range((Excluded(after), Unbounded)).map(|(_, &id)| &self.clients[id])
    }

    /// Those that are logged in and have not closed.
    pub fn clients_after(&self, after: u64, limit: usize) -> Vec<&Arc<ClientInfo>> {
        self.after(after).filter(|client| client.is_present()).take(limit).map(|client| &client.info).collect()
    }

    pub fn consumers(&self, now: Time, query: ConsumerQuery) -> Vec<ConsumerView> {
        let consumers =
            self.consumer_index.range((Excluded(query.after), Unbounded)).map(|(_, &id)| &self.consumers[id]);
        consumers
            .filter(|consumer| {
                query.stalled_for.is_none_or(|least| consumer.unacked > 0 && self.stalled_for(consumer, now) >= least)
            })
            .filter(|consumer| query.status.is_none_or(|status| self.status(consumer, now) == status))
            .take(query.limit)
            .map(|consumer| self.view(consumer, now))
            .collect()
    }

    /// Time that the proxy made the client wait does not count against it.
    fn stalled_for(&self, consumer: &Consumer, now: Time) -> Duration {
        let client = &self.clients[self.channels[consumer.channel].client];
        let since = consumer.progress_at.max(client.resumed_at);
        if consumer.unacked == 0 { Duration::ZERO } else { now.saturating_sub(since) }
    }

    fn status(&self, consumer: &Consumer, now: Time) -> ConsumerStatus {
        let channel = &self.channels[consumer.channel];
        let client = &self.clients[channel.client];
        // Its acks may be among what we have not read, unless that is because it reads nothing itself.
        let unread = client.socket.paused && !is_not_reading(client, now);
        match consumer.state {
            _ if channel.ending.sealed => ConsumerStatus::Ending,
            ConsumerState::Reaping | ConsumerState::Stopping => ConsumerStatus::Ending,
            ConsumerState::Held(_) => ConsumerStatus::Held,
            ConsumerState::Detached => ConsumerStatus::Waiting,
            ConsumerState::Live if client.recovery.is_some() || client.blocked || unread => ConsumerStatus::Waiting,
            ConsumerState::Live if !channel.backlog.is_empty() && !is_not_reading(client, now) => {
                ConsumerStatus::Waiting
            }
            ConsumerState::Live => ConsumerStatus::Active,
        }
    }

    fn view(&self, consumer: &Consumer, now: Time) -> ConsumerView {
        let channel = &self.channels[consumer.channel];
        let client = &self.clients[channel.client];
        ConsumerView {
            id: consumer.serial,
            client: client.info.id,
            channel: channel.number,
            tag: String::from_utf8_lossy(&consumer.tag).into_owned(),
            queue: String::from_utf8_lossy(&consumer.queue).into_owned(),
            status: self.status(consumer, now),
            prefetch: consumer.qos.per_consumer,
            no_ack: consumer.no_ack(),
            unacked: consumer.unacked,
            settled: consumer.settled,
            stalled_for: self.stalled_for(consumer, now),
            traits: consumer.traits,
            transactional: channel.mode == Mode::Transaction,
            cancel_notify: client.understands_cancel,
            not_reading: is_not_reading(client, now),
        }
    }
}

fn is_not_reading(client: &Client, now: Time) -> bool {
    !client.socket.outbox.is_empty() && now.saturating_sub(client.wrote_at) >= NOT_READING_AFTER
}
