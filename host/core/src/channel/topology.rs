//! What a granted declare, bind or delete teaches: its client's journal, its pool, and all workers.

use super::Pin;
use crate::frame::{Method, flag};
use crate::journal::{self, Binding, Entry, FragileEnds, Journal};
use crate::policy::QueueTraits;
use crate::pool::Shape;
use crate::shared::Fate;
use crate::{ChannelId, ClientId, Core, Policy};

impl<P: Policy> Core<P> {
    pub(super) fn queue_traits(&self, client: ClientId, queue: &[u8]) -> QueueTraits {
        let client = &self.census.clients[client];
        let known = self.shared.known_queues.traits(&client.info.vhost, queue);
        let own = client.journal.as_ref().map(|journal| journal.traits(queue)).unwrap_or_default();
        QueueTraits { auto_delete: known.auto_delete || own.auto_delete, exclusive: own.exclusive, ..known }
    }

    pub(super) fn record_topology(&mut self, id: ChannelId, asked: Method, answer: Method) {
        let client = &mut self.census.clients[self.census.channels[id].client];
        let Some(pool) = client.pool.map(|pool| &mut self.pools[pool]) else { return };
        if let Some(shape) = Shape::of(asked) {
            pool.note_tried(shape);
        }
        if let (Method::QueueDeclare { flags, arguments, .. }, Method::QueueDeclareOk { queue, .. }) = (asked, answer)
            && flags & (flag::PASSIVE | flag::QUEUE_EXCLUSIVE) == 0
        {
            self.shared.known_queues.learn(&client.info.vhost, queue, journal::traits_of(flags, arguments));
        }
        let Some((entry, fate)) = fate_after(asked, answer) else { return };
        let (fates, place) = (&self.shared.fates, (&*pool.login.group, &*client.info.vhost));
        fates.learn(place, &entry, fate);
        let mut fragile = FragileEnds::default();
        for end in entry.ends().filter(|_| fate != Fate::Removed) {
            match (fates.of(place, &end), &end) {
                // The bind shows that it has been made again, somewhere else.
                (Fate::Removed, _) => fates.learn(place, &end, Fate::Unknown),
                (Fate::Fragile, Entry::Queue(_)) => fragile.queue = true,
                (Fate::Fragile, _) => fragile.exchange = true,
                (Fate::Unknown, _) => {}
            }
        }
        if client.journal.is_some() || Journal::starts_with(asked) || fragile.queue || fragile.exchange {
            let journal = client.journal.get_or_insert_with(|| Journal::new(self.now));
            let overflowed = journal.overflowed;
            journal.record(asked, answer, fragile);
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
