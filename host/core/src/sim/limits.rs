//! The limits that all workers share: when one is really met, and that memory stays within its own.

use super::incidents::{Cause, Scope};
use super::world::World;

/// What a worker may have taken or freed without telling the others.
const UNREPORTED_BYTES: usize = 64 * 1024;
/// The largest message, and one read on each worker in buffers that are half empty.
const OVERSHOOT: usize = 1536 * 1024;

impl World {
    /// Counts from outside, so that a core which miscounts has no excuse.
    pub fn note_limits(&mut self) {
        let limits = self.settings.limits.clone();
        let sockets = self.broker.connections.iter().filter(|connection| !connection.wire.core_closed).count();
        self.set_global(Cause::LinkLimit, sockets + self.dials.len() + self.hanging_dials.len() >= limits.links);
        let bytes: usize = self.workers.iter().map(|it| it.held().buffers + it.held().state).sum();
        let unreported = self.workers.len() * UNREPORTED_BYTES;
        self.set_global(Cause::BufferLimit, bytes + unreported > limits.buffer_total / 16 * 7);
        let metrics = &self.shared.metrics;
        if metrics.memory_waits.get() > 0 {
            self.oracle.coverage.insert("waited for memory", 1);
        }
        assert!(bytes <= limits.buffer_total + OVERSHOOT, "the workers hold {bytes} bytes");
    }

    /// Before a core reads from a client that is logging in.
    pub fn note_client_limit(&self, app: usize) {
        let is_counted = |&other: &usize| {
            let wire = &self.apps[other].wire;
            !wire.core_closed
                || self.workers[wire.worker].view(|core| core.policy().present.values().any(|&it| it == other))
        };
        if (0..self.apps.len()).filter(is_counted).count() > self.settings.limits.clients {
            self.oracle.incidents.record(app, Scope::Connection, Cause::ClientLimit);
        }
    }
}
