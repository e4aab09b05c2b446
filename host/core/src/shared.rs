//! The little that workers share. None of it is touched for a single message.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;

use crate::history::History;
use crate::id::Time;
use crate::journal::{Entry, QueueUse};
use crate::memory::Totals;
use crate::metrics::Metrics;
use crate::policy::QueueTraits;
use crate::traffic;
use crate::turns::{Turn, Turns};

/// A worker that waits for a link asks again sooner than this.
const SHORTAGE_LASTS: Duration = Duration::from_secs(1);

pub struct Shared {
    pub metrics: Metrics,
    pub history: Arc<History>,
    pub traffic: Arc<traffic::Table>,
    last_id: AtomicU64,

    pub(crate) clients: AtomicUsize,
    pub(crate) links: AtomicUsize,
    /// In milliseconds: until when some worker counts as waiting at `limits.links`.
    short_of_links_until: AtomicU64,
    pub(crate) memory: Arc<Totals>,
    /// Held clients whose journals are not back yet.
    pub(crate) pending_replays: AtomicUsize,
    /// The queues that have any trait.
    pub(crate) known_queues: Known<QueueTraits>,
    /// Those that have consumers or `x-expires`.
    pub(crate) queue_use: Known<QueueUse>,
    pub(crate) topology: KnownTopology,
    /// When a broker last accepted each login, by a digest with `login_salt`.
    pub(crate) accepted_logins: Known<Option<Time>>,
    /// The same for logins with a token that a broker took only under the name that came with it.
    pub(crate) named_tokens: Known<bool>,
    pub(crate) login_salt: u64,
    /// The declares and binds that brokers have granted, while `auth.admit_in_outage` is on.
    pub(crate) granted: Known<bool>,
    turns: Turns,
}

impl Shared {
    pub fn new(metrics: Metrics) -> Self {
        Self {
            metrics,
            history: Arc::default(),
            traffic: Arc::default(),
            last_id: AtomicU64::new(0),

            clients: AtomicUsize::new(0),
            links: AtomicUsize::new(0),
            short_of_links_until: AtomicU64::new(0),
            memory: Arc::default(),
            pending_replays: AtomicUsize::new(0),
            known_queues: Known::default(),
            queue_use: Known::default(),
            topology: KnownTopology::default(),
            accepted_logins: Known::default(),
            named_tokens: Known::default(),
            login_salt: std::hash::RandomState::new().hash_one(()),
            granted: Known::default(),
            turns: Turns::default(),
        }
    }

    /// Those with the same `login` take turns.
    pub(crate) fn join_line(&self, login: impl Hash) -> Turn {
        self.turns.join(self.granted.hasher.hash_one(login))
    }

    /// The number by which plugins and operators know a client or a link.
    pub(crate) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// False if there are `limit` already.
    pub(crate) fn reserve_client(&self, limit: usize) -> bool {
        reserve(&self.clients, limit)
    }

    /// False if there are `limit` already.
    pub(crate) fn reserve_link(&self, limit: usize) -> bool {
        reserve(&self.links, limit)
    }

    pub(crate) fn has_spare_links(&self, limit: usize) -> bool {
        self.links.load(Relaxed) < limit
    }

    pub(crate) fn note_link_shortage(&self, now: Time) {
        self.short_of_links_until.fetch_max((now + SHORTAGE_LASTS).as_millis() as u64, Relaxed);
    }

    pub(crate) fn short_of_links_until(&self) -> Time {
        Duration::from_millis(self.short_of_links_until.load(Relaxed))
    }

    pub(crate) fn is_short_of_links(&self, limit: usize, now: Time) -> bool {
        now < self.short_of_links_until() && self.links.load(Relaxed) >= limit
    }
}

fn reserve(count: &AtomicUsize, limit: usize) -> bool {
    count.fetch_update(Relaxed, Relaxed, |count| (count < limit).then_some(count + 1)).is_ok()
}

/// What the last request that any client made about a queue, exchange or binding says of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Status {
    #[default]
    Unknown,
    /// A broker would forget it, and its bindings with it.
    Transient,
    Removed,
}

/// For the journals of the clients that did not see it happen. Each kind is kept apart, so that a
/// flood of temporary queues does not push out the exchanges.
#[derive(Default)]
pub(crate) struct KnownTopology {
    exchanges: Known<Status>,
    queues: Known<Status>,
    bindings: Known<Status>,
}

impl KnownTopology {
    fn like(&self, entry: &Entry) -> &Known<Status> {
        match entry {
            Entry::Exchange(_) => &self.exchanges,
            Entry::Queue(_) => &self.queues,
            Entry::Binding(_) | Entry::ReplyBinding(_) => &self.bindings,
        }
    }

    pub fn learn(&self, (group, vhost): (&str, &str), entry: &Entry, status: Status) {
        self.like(entry).learn(vhost, (group, entry), status);
    }

    pub fn status(&self, (group, vhost): (&str, &str), entry: &Entry) -> Status {
        self.like(entry).get(vhost, (group, entry))
    }
}

/// What any client declared lately, because the one who declares a thing is often not the one who uses it.
#[derive(Default)]
pub(crate) struct Known<T> {
    hasher: RandomState,
    /// The newer generation first. When it fills, the older one is forgotten.
    generations: Mutex<[HashMap<u64, T>; 2]>,
}

impl<T: Copy + Default + PartialEq> Known<T> {
    const GENERATION: usize = 7000;

    pub fn learn(&self, vhost: &str, name: impl Hash, value: T) {
        self.update(vhost, name, |_| value);
    }

    pub fn update(&self, vhost: &str, name: impl Hash, change: impl FnOnce(T) -> T) {
        let key = self.hasher.hash_one((vhost, name));
        let mut generations = self.generations.lock().unwrap_or_else(PoisonError::into_inner);
        let value = change(generations[1].remove(&key).or(generations[0].get(&key).copied()).unwrap_or_default());
        if value == T::default() {
            generations[0].remove(&key);
            return;
        }
        if generations[0].len() >= Self::GENERATION {
            generations.swap(0, 1);
            generations[0].clear();
        }
        generations[0].insert(key, value);
    }

    pub fn get(&self, vhost: &str, name: impl Hash) -> T {
        let key = self.hasher.hash_one((vhost, name));
        let generations = self.generations.lock().unwrap_or_else(PoisonError::into_inner);
        generations.iter().find_map(|known| known.get(&key).copied()).unwrap_or_default()
    }
}
