//! The limits that all workers share: when one is really met, and that memory is then taken back.

use std::time::Duration;

use super::incidents::{Cause, Scope};
use super::worker::Worker;
use super::world::World;
use crate::Core;

/// What a worker may have taken or freed without telling the others.
const UNREPORTED_BYTES: usize = 64 * 1024;
/// A client with no more unread output is never closed for it.
pub const HARMLESS_BYTES: usize = 64 * 1024;
const SHED_EVERY: Duration = Duration::from_millis(1);

impl World {
    /// Counts from outside, so that a core which miscounts has no excuse.
    pub fn note_limits(&mut self) {
        let limits = self.settings.limits.clone();
        let sockets = self.broker.connections.iter().filter(|connection| !connection.wire.core_closed).count();
        self.set_global(Cause::LinkLimit, sockets + self.dials.len() + self.hanging_dials.len() >= limits.links);
        let bytes: usize = self.workers.iter().map(|worker| worker.held_bytes() + UNREPORTED_BYTES).sum();
        self.set_global(Cause::BufferLimit, bytes > limits.buffer_total / 4 * 3);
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

    /// Past `limits.buffer_total`, a worker with more than its share must close a client that does not read.
    pub fn end_turn(&mut self, worker: usize) {
        let (total, held) = (self.settings.limits.buffer_total, self.workers[worker].held_bytes());
        // The others report at the end of their own turns.
        self.held_after_turn[worker] = held;
        let held_by = |(at, worker): (usize, &Worker)| worker.held_bytes().min(self.held_after_turn[at]);
        let reported: usize =
            self.workers.iter().enumerate().map(|it| held_by(it).saturating_sub(UNREPORTED_BYTES)).sum();
        let mut wires = self.apps.iter().map(|app| &app.wire).filter(|wire| wire.worker == worker);
        let must_shed = reported > total
            && held > total / self.workers.len()
            && wires.any(|wire| self.workers[worker].view(|core| core.output_len(wire.endpoint)) > HARMLESS_BYTES);
        let is_due = must_shed && self.oracle.now >= self.shed_at[worker] + SHED_EVERY;
        if !must_shed {
            // A search that finds nobody to close also puts off the next.
            self.shed_at[worker] = self.oracle.now;
        }
        self.step(worker, Core::end_turn);
        self.held_after_turn[worker] = self.workers[worker].held_bytes();
        if self.workers[worker].held_bytes() == held {
            assert!(!is_due, "worker {worker} frees nothing although the workers hold over {reported} bytes");
        } else {
            self.shed_at[worker] = self.oracle.now;
            self.oracle.saw("memory taken back");
        }
    }
}
