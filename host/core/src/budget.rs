//! One worker's part in keeping all workers within `limits.buffer_total`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::buffer;
use crate::id::Time;
use crate::shared::Shared;

/// A client that holds less is never the one to go when memory runs short.
pub const HARMLESS_BYTES: usize = 64 * 1024;
/// Leaves time for the memory of one closed client to be freed before the next is chosen.
const SHED_GAP: Duration = Duration::from_millis(1);

pub struct Budget {
    shared: Arc<Shared>,
    /// This worker's part of `Shared::buffered`.
    reported: usize,
    next_shed: Time,
}

impl Budget {
    pub fn new(shared: Arc<Shared>) -> Self {
        shared.workers.fetch_add(1, Relaxed);
        Self { shared, reported: 0, next_shed: Time::ZERO }
    }

    /// Over all workers, with what this one has not reported yet.
    pub fn used(&self) -> usize {
        (self.shared.buffered.load(Relaxed) + buffer::held()).saturating_sub(self.reported)
    }

    /// Small changes are not worth a write to shared memory.
    #[inline]
    pub fn report_large_change(&mut self) {
        if buffer::held().abs_diff(self.reported) > HARMLESS_BYTES {
            self.report();
        }
    }

    pub fn report(&mut self) {
        let held = buffer::held();
        let change = held.wrapping_sub(std::mem::replace(&mut self.reported, held));
        self.shared.buffered.fetch_add(change, Relaxed);
        self.shared.metrics.buffered_bytes.add(change as i64);
    }

    /// The shared figure must come to rest at the truth, and spare buffers must be freed.
    #[inline]
    pub fn needs_housekeeping(&self) -> bool {
        self.reported > 0 || buffer::has_surplus()
    }

    /// The limit is passed and this worker holds more than its share.
    #[inline]
    pub fn must_shed(&self, limit: usize, now: Time) -> bool {
        let held = buffer::held();
        held > HARMLESS_BYTES
            && self.shared.buffered.load(Relaxed) > limit
            && held > limit / self.shared.workers.load(Relaxed).max(1)
            && now >= self.next_shed
    }

    pub fn note_shed(&mut self, now: Time) {
        self.next_shed = now + SHED_GAP;
    }
}
