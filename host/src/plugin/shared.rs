//! What belongs to a plugin's name, and so outlives faults and swaps.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::host::clock::Clock;
use super::host::log::Log;
use super::host::metrics::Series;
use super::host::store::Store;
use super::stats::{Count, Stats};

pub struct SharedState {
    pub(super) name: String,
    pub(super) clock: Clock,
    pub(super) log: Log,
    pub(super) store: Mutex<Store>,
    pub(super) series: Mutex<Series>,
    /// One for each worker.
    pub(super) stats: Vec<Arc<Stats>>,
    pub(super) last_fault: Mutex<Option<String>>,
    versions: AtomicU64,
}

impl SharedState {
    pub fn new(name: &str, workers: usize, clock: Clock) -> Arc<Self> {
        Self::with_log(name, workers, clock, Log::Live(name.into()))
    }

    /// For a plugin that runs outside a proxy. Its log is kept for `take_log`.
    pub fn offline(name: &str, clock: Clock) -> Arc<Self> {
        Self::with_log(name, 1, clock, Log::Captured(Mutex::default()))
    }

    fn with_log(name: &str, workers: usize, clock: Clock, log: Log) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            clock,
            log,
            store: Mutex::default(),
            series: Mutex::default(),
            stats: (0..workers).map(|_| Arc::default()).collect(),
            last_fault: Mutex::default(),
            versions: AtomicU64::new(0),
        })
    }

    pub fn take_log(&self) -> Vec<String> {
        self.log.take_captured()
    }

    pub fn calls(&self) -> u64 {
        self.stats.iter().flat_map(|stats| &stats.calls).map(Count::get).sum()
    }

    pub fn faults(&self) -> u64 {
        self.stats.iter().flat_map(|stats| &stats.faults).map(Count::get).sum()
    }

    pub fn last_fault(&self) -> Option<String> {
        lock(&self.last_fault).clone()
    }

    pub fn store_bytes(&self) -> u64 {
        lock(&self.store).size(self.clock.now())
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.versions.fetch_add(1, Relaxed)
    }
}

/// Nothing here leaves its data half changed, so a poisoned lock is as good as any.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
