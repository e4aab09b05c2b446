//! What a granted declare, bind or delete teaches: its client's journal, its pool, and all workers.

use super::Pin;
use crate::frame::{Method, flag};
use crate::state::journal::{self, Binding, Entry, Journal};
use crate::state::pool::Shape;
use crate::state::shared::Fate;
use crate::state::{ChannelId, Core, Policy};

impl<P: Policy> Core<P> {
    pub(super) fn record_topology(&mut self, id: ChannelId, asked: Method, answer: Method) {
        let client = &mut self.census.clients[self.census.channels[id].client];
        let (fates, vhost) = (&self.shared.fates, &client.info.vhost);
        if let (Some(shape), Some(pool)) = (Shape::of(asked), client.pool) {
            self.pools[pool].note_tried(shape);
        }
        if let (Method::QueueDeclare { flags, arguments, .. }, Method::QueueDeclareOk { queue, .. }) = (asked, answer)
            && flags & (flag::PASSIVE | flag::QUEUE_EXCLUSIVE) == 0
        {
            self.shared.known_queues.learn(vhost, queue, journal::traits_of(flags, arguments));
        }
        let Some((entry, fate)) = fate_after(asked, answer) else { return };
        fates.learn(vhost, &entry, fate);
        let has_fragile_end = fate != Fate::Removed && entry.ends().any(|end| fates.of(vhost, &end) == Fate::Fragile);
        if client.journal.is_some() || Journal::starts_with(asked) || has_fragile_end {
            let journal = client.journal.get_or_insert_default();
            let overflowed = journal.overflowed;
            journal.record(asked, answer, has_fragile_end);
            if journal.overflowed && !overflowed {
                tracing::warn!(client = client.info.id, "too much transient topology; this client cannot be recovered");
                self.pin_all(self.census.channels[id].client, Pin::Connection);
            }
        }
    }
}

/// What the request was about, and what has become of that. None if it changed nothing.
fn fate_after(asked: Method, answer: Method) -> Option<(Entry, Fate)> {
    let declared = if Journal::starts_with(asked) { Fate::Fragile } else { Fate::Unknown };
    Some(match (asked, answer) {
        (Method::QueueDeclare { flags, .. } | Method::ExchangeDeclare { flags, .. }, _)
            if flags & flag::PASSIVE != 0 =>
        {
            return None;
        }
        // No other client can use it, so it need not take up room.
        (Method::QueueDeclare { flags, .. }, Method::QueueDeclareOk { queue, .. })
            if flags & flag::QUEUE_EXCLUSIVE != 0 =>
        {
            (Entry::Queue(queue.into()), Fate::Unknown)
        }
        (_, Method::QueueDeclareOk { queue, .. }) => (Entry::Queue(queue.into()), declared),
        (Method::ExchangeDeclare { exchange, .. }, _) => (Entry::Exchange(exchange.into()), declared),
        (Method::QueueDelete { queue, .. }, _) => (Entry::Queue(queue.into()), Fate::Removed),
        (Method::ExchangeDelete { exchange, .. }, _) => (Entry::Exchange(exchange.into()), Fate::Removed),
        (Method::QueueUnbind { .. } | Method::ExchangeUnbind { .. }, _) => {
            (Entry::Binding(Binding::of(asked)?), Fate::Removed)
        }
        _ => (Entry::Binding(Binding::of(asked)?), Fate::Unknown),
    })
}
