//! Copies a worker's events for a recording. It never waits: what finds no room is counted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use amqplug_core::policy::{ClientInfo, ConsumerQuery, MessageEvent};
use amqplug_core::{Clients, Time};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::format::{Event, Views};
use crate::plugin::scope::{Audience, Scope};

/// For the events of all workers that wait to be written.
const ROOM: usize = 8 << 20;
const LARGEST_BODY: u64 = ROOM as u64 / 2;
const VIEWS_EVERY: Duration = Duration::from_secs(1);
const MOST_IN_VIEWS: usize = 1000;

pub struct Recorded {
    pub at: Instant,
    pub client: Option<Arc<ClientInfo>>,
    /// Those that its views name.
    pub others: Vec<Arc<ClientInfo>>,
    pub event: Event,
    _room: OwnedSemaphorePermit,
}

/// The end at which the recorders' events come out.
pub struct Feed {
    events: mpsc::UnboundedReceiver<Recorded>,
    dropped: Arc<AtomicU64>,
}

impl Feed {
    /// None once all recorders are gone. It can be cancelled.
    pub async fn next(&mut self) -> Option<Vec<Recorded>> {
        let mut batch = Vec::new();
        (self.events.recv_many(&mut batch, 256).await > 0).then_some(batch)
    }

    pub fn take_dropped(&self) -> u64 {
        self.dropped.swap(0, Relaxed)
    }
}

pub struct Recorder {
    worker: usize,
    audience: Audience,
    bodies: bool,
    room: Arc<Semaphore>,
    events: mpsc::UnboundedSender<Recorded>,
    dropped: Arc<AtomicU64>,
    pub(in crate::plugin) next_views: Time,
}

impl Recorder {
    pub fn for_workers(workers: usize, scope: &Scope, bodies: bool) -> (Vec<Self>, Feed) {
        let (sender, events) = mpsc::unbounded_channel();
        let (room, dropped) = (Arc::new(Semaphore::new(ROOM)), Arc::<AtomicU64>::default());
        let recorder = |worker| Self {
            worker,
            audience: Audience::new(vec![scope.clone()], Vec::new()),
            bodies,
            room: room.clone(),
            events: sender.clone(),
            dropped: dropped.clone(),
            next_views: Time::ZERO,
        };
        ((0..workers).map(recorder).collect(), Feed { events, dropped })
    }

    #[cold]
    pub(in crate::plugin) fn note(&self, client: Option<&Arc<ClientInfo>>, event: impl FnOnce() -> Event) {
        if client.is_some_and(|client| !self.audience.includes(client)) {
            return;
        }
        let mut event = event();
        let is_wanted = match &mut event {
            Event::Lost { user, vhost, clients, .. } => {
                clients.retain(|exposure| self.audience.includes_id(exposure.client, user, vhost));
                !clients.is_empty()
            }
            Event::DialFailed(dial) => dial
                .user
                .as_ref()
                .zip(dial.vhost.as_ref())
                .is_none_or(|(user, vhost)| self.audience.may_include(user, vhost)),
            _ => true,
        };
        if is_wanted {
            self.send(client.cloned(), Vec::new(), event);
        }
    }

    #[cold]
    pub(in crate::plugin) fn note_message(&self, event: &MessageEvent) {
        let with_body = self.bodies && event.size <= LARGEST_BODY;
        if with_body && event.size > self.room.available_permits() as u64 && self.audience.includes(event.client) {
            self.dropped.fetch_add(1, Relaxed);
        } else {
            self.note(Some(event.client), || Event::message(event, with_body));
        }
    }

    pub(in crate::plugin) fn note_views(&mut self, now: Time, all: &Clients) {
        self.next_views = now + VIEWS_EVERY;
        let mut consumers =
            all.consumers(now, ConsumerQuery { limit: MOST_IN_VIEWS, all_holders: true, ..ConsumerQuery::default() });
        let owners = consumers.iter().filter_map(|consumer| all.client(consumer.client));
        let mut clients: Vec<_> = owners
            .chain(all.clients_after(0, MOST_IN_VIEWS))
            .filter(|client| self.audience.includes(client))
            .cloned()
            .collect();
        clients.sort_by_key(|client| client.id);
        clients.dedup_by_key(|client| client.id);
        let ids: Vec<_> = clients.iter().map(|client| client.id).collect();
        consumers.retain(|consumer| ids.binary_search(&consumer.client).is_ok());
        self.send(None, clients, Event::Views(Views { worker: self.worker, clients: ids, consumers }));
    }

    fn send(&self, client: Option<Arc<ClientInfo>>, others: Vec<Arc<ClientInfo>>, event: Event) {
        let Ok(_room) = self.room.clone().try_acquire_many_owned(event.weight().min(ROOM) as u32) else {
            self.dropped.fetch_add(1, Relaxed);
            return;
        };
        // Without a feed, this recorder is about to be removed.
        let _ = self.events.send(Recorded { at: Instant::now(), client, others, event, _room });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_finds_no_room_is_counted_and_room_comes_back() {
        let (recorders, mut feed) = Recorder::for_workers(2, &Scope::default(), false);
        let fits = ROOM / Event::Login.weight();
        (0..fits + 7).for_each(|n| recorders[n % 2].note(None, || Event::Login));
        assert_eq!((feed.events.len(), feed.take_dropped()), (fits, 7));
        feed.events.try_recv().unwrap();
        recorders[0].note(None, || Event::Login);
        assert_eq!((feed.events.len(), feed.take_dropped()), (fits, 0));
    }
}
