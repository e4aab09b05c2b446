//! What the workers tell each other of their memory.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::levels::Line;
use super::shedding::Survey;
use crate::charge::Held;
use crate::id::Time;

#[derive(Default)]
pub struct Totals {
    buffers: AtomicUsize,
    state: AtomicUsize,
    to_broker: AtomicUsize,
    /// See `Levels`.
    pub(super) largest: AtomicUsize,
    /// A turn is granted under this lock, so that two workers never give out the same memory.
    workers: Mutex<Vec<WorkerReport>>,
}

#[derive(Default)]
pub(super) struct WorkerReport {
    /// Since when the first of each of its lines has waited.
    pub first: BTreeMap<Line, Time>,
    pub survey: Survey,
}

impl Totals {
    #[inline]
    pub fn held(&self) -> Held {
        let [buffers, state, to_broker] = [&self.buffers, &self.state, &self.to_broker].map(|it| it.load(Relaxed));
        Held { buffers, state, to_broker }
    }

    /// One worker's part has changed.
    pub(super) fn replace(&self, before: Held, after: Held) {
        self.buffers.fetch_add(after.buffers.wrapping_sub(before.buffers), Relaxed);
        self.state.fetch_add(after.state.wrapping_sub(before.state), Relaxed);
        self.to_broker.fetch_add(after.to_broker.wrapping_sub(before.to_broker), Relaxed);
    }

    pub(super) fn workers(&self) -> MutexGuard<'_, Vec<WorkerReport>> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
