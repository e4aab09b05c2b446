//! What belongs to a plugin's name, and so outlives faults and swaps.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::fault::Fault;
use super::host::clock::Clock;
use super::host::log::Sink;
use super::host::metrics::Series;
use super::stats::{Count, Stats, Verdict};
use super::store::{Snapshot, Store};

static LAST_ID: AtomicU64 = AtomicU64::new(0);

pub struct SharedState {
    pub(super) id: u64,
    pub(super) name: String,
    pub(super) clock: Clock,
    pub(super) sink: Arc<Sink>,
    pub(super) store: Mutex<Store>,
    pub(super) refused_writes: AtomicU64,
    pub(super) series: Mutex<Series>,
    /// One for each worker.
    pub(super) stats: Vec<Arc<Stats>>,
    pub(super) last_fault: Mutex<Option<Fault>>,
    versions: AtomicU64,
}

impl SharedState {
    pub fn new(name: &str, workers: usize, clock: Clock) -> Arc<Self> {
        Self::with_log(name, workers, clock, Sink::Live(name.into()))
    }

    /// For a plugin that runs outside a proxy. Its log is kept for `take_log`.
    pub fn offline(name: &str, clock: Clock) -> Arc<Self> {
        Self::with_log(name, 1, clock, Sink::Captured(Mutex::default()))
    }

    fn with_log(name: &str, workers: usize, clock: Clock, sink: Sink) -> Arc<Self> {
        Arc::new(Self {
            id: LAST_ID.fetch_add(1, Relaxed),
            name: name.into(),
            clock,
            sink: Arc::new(sink),
            refused_writes: AtomicU64::new(0),
            store: Mutex::default(),
            series: Mutex::default(),
            stats: (0..workers).map(|_| Arc::default()).collect(),
            last_fault: Mutex::default(),
            versions: AtomicU64::new(0),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn take_log(&self) -> Vec<String> {
        self.sink.take_captured()
    }

    pub fn calls(&self) -> u64 {
        self.stats.iter().flat_map(|stats| &stats.calls).map(Count::get).sum()
    }

    pub fn faults(&self) -> u64 {
        self.stats.iter().flat_map(|stats| &stats.faults).map(Count::get).sum()
    }

    pub fn time_spent(&self) -> Duration {
        Duration::from_nanos(self.stats.iter().map(|stats| stats.nanos.get()).sum())
    }

    /// Those that it has given, in either mode.
    pub fn verdicts(&self) -> BTreeMap<String, u64> {
        let total = |index: usize| self.stats.iter().flat_map(|it| &it.verdicts).map(|it| it[index].get()).sum::<u64>();
        let counts = Verdict::NAMES.iter().enumerate().map(|(index, name)| (name.to_string(), total(index)));
        counts.filter(|(_, count)| *count > 0).collect()
    }

    pub fn skipped(&self) -> u64 {
        self.stats.iter().map(|stats| stats.skipped.get()).sum()
    }

    pub fn last_fault(&self) -> Option<Fault> {
        lock(&self.last_fault).clone()
    }

    pub fn store_bytes(&self) -> u64 {
        lock(&self.store).size(self.clock.now())
    }

    pub fn snapshot(&self) -> Snapshot {
        lock(&self.store).snapshot(self.clock.now())
    }

    pub fn inherit(&self, snapshot: Snapshot, last: bool) {
        lock(&self.store).inherit(snapshot, self.clock.now(), last);
    }

    pub fn stop_inheriting(&self) {
        lock(&self.store).stop_inheriting();
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.versions.fetch_add(1, Relaxed)
    }
}

/// Nothing here leaves its data half changed, so a poisoned lock is as good as any.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
