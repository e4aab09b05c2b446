//! The little that workers share. None of it is touched for a single message.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use foldhash::HashMap;
use foldhash::fast::RandomState;

use super::journal::Entry;
use super::metrics::Metrics;
use super::policy::QueueTraits;

/// One broker address and its health. A reload keeps the same value for an address that stays,
/// so identity is by pointer.
#[derive(Debug, Default)]
pub struct Upstream {
    /// `host:port`, with an IPv6 address in brackets.
    pub name: String,
    /// Its name is a loopback address, or a dial has led to one.
    pub loopback: AtomicBool,
    /// The last dial failed or a link was lost, and no dial has succeeded since.
    pub down: AtomicBool,
    /// Out of rotation.
    pub draining: AtomicBool,
    /// Open links, over all workers.
    pub links: AtomicUsize,
    /// The gate that lets one dial at a time try an upstream that is down.
    probing: AtomicBool,
}

impl Upstream {
    pub fn new(name: String, loopback: bool) -> Self {
        Self { name, loopback: loopback.into(), ..Self::default() }
    }

    pub(super) fn enter_gate(&self) -> bool {
        !self.probing.swap(true, Relaxed)
    }

    pub(super) fn leave_gate(&self) {
        self.probing.store(false, Relaxed);
    }
}

pub struct Shared {
    pub metrics: Metrics,
    pub(super) last_id: AtomicU64,
    pub(super) workers: AtomicUsize,
    pub(super) clients: AtomicUsize,
    pub(super) links: AtomicUsize,
    pub(super) buffered: AtomicUsize,
    /// Held clients whose journals are not back yet.
    pub(super) pending_replays: AtomicUsize,
    /// Streams and auto-delete queues.
    pub(super) known_queues: Known<QueueTraits>,
    pub(super) fates: Fates,
}

impl Shared {
    pub fn new(metrics: Metrics) -> Self {
        Self {
            metrics,
            last_id: AtomicU64::new(0),
            workers: AtomicUsize::new(0),
            clients: AtomicUsize::new(0),
            links: AtomicUsize::new(0),
            buffered: AtomicUsize::new(0),
            pending_replays: AtomicUsize::new(0),
            known_queues: Known::default(),
            fates: Fates::default(),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Fate {
    #[default]
    Unknown,
    /// A broker would forget it, and its bindings with it.
    Fragile,
    Removed,
}

/// For the journals of the clients that did not see it happen. Each kind is kept apart, so that a
/// flood of temporary queues does not push out the exchanges.
#[derive(Default)]
pub(super) struct Fates {
    exchanges: Known<Fate>,
    queues: Known<Fate>,
    bindings: Known<Fate>,
}

impl Fates {
    fn like(&self, entry: &Entry) -> &Known<Fate> {
        match entry {
            Entry::Exchange(_) => &self.exchanges,
            Entry::Queue(_) => &self.queues,
            Entry::Binding(_) | Entry::ReplyBinding(_) => &self.bindings,
        }
    }

    pub fn learn(&self, (group, vhost): (&str, &str), entry: &Entry, fate: Fate) {
        self.like(entry).learn(vhost, (group, entry), fate);
    }

    pub fn of(&self, (group, vhost): (&str, &str), entry: &Entry) -> Fate {
        self.like(entry).traits(vhost, (group, entry))
    }
}

/// What any client declared lately, because the one who declares a thing is often not the one who uses it.
#[derive(Default)]
pub(super) struct Known<T> {
    hasher: RandomState,
    /// The newer generation first. When it fills, the older one is forgotten.
    generations: Mutex<[HashMap<u64, T>; 2]>,
}

impl<T: Copy + Default + PartialEq> Known<T> {
    const GENERATION: usize = 7000;

    pub fn learn(&self, vhost: &str, name: impl Hash, traits: T) {
        let key = self.hasher.hash_one((vhost, name));
        let mut generations = self.generations.lock().unwrap_or_else(PoisonError::into_inner);
        generations[1].remove(&key);
        if traits == T::default() {
            generations[0].remove(&key);
            return;
        }
        if generations[0].len() >= Self::GENERATION {
            generations.swap(0, 1);
            generations[0].clear();
        }
        generations[0].insert(key, traits);
    }

    pub fn traits(&self, vhost: &str, name: impl Hash) -> T {
        let key = self.hasher.hash_one((vhost, name));
        let generations = self.generations.lock().unwrap_or_else(PoisonError::into_inner);
        generations.iter().find_map(|known| known.get(&key).copied()).unwrap_or_default()
    }
}
