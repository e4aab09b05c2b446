//! Further verdicts on the current event. After [`absorb`] or [`defer`], what the plugin returns is ignored.
//!
//! The proxy keeps a note with each resumed ticket, mark and call, and hands it back. So a plugin needs
//! no table of its own, and the instance that follows a fault or a swap can carry on.

use std::time::Duration;

pub use crate::bindings::base::amqplug::plugin::verdicts::Ticket;
use crate::clock::millis;
use crate::host;

/// Takes the event over. A publish is confirmed and goes no further, a delivery is acked and not shown,
/// and a request is answered as if it had found nothing.
pub fn absorb() {
    host::verdicts::absorb();
}

/// Puts off the verdict, while the channel waits. It is a fault not to [`resume`] within `timeout`.
pub fn defer(timeout: Duration) -> Ticket {
    host::verdicts::defer(millis(timeout))
}

/// Has the ticket's event offered to this plugin again. It does nothing if the ticket is over.
pub fn resume(ticket: Ticket, note: impl AsRef<[u8]>) {
    host::verdicts::resume(ticket, note.as_ref());
}

/// The note of [`resume`], if the current event is being offered again.
pub fn resumed() -> Option<Vec<u8>> {
    host::verdicts::resumed()
}

/// Has [`Outcomes`](crate::Outcomes) called for the current publish or delivery.
pub fn mark(note: impl AsRef<[u8]>) {
    host::verdicts::mark(note.as_ref(), false);
}

/// The same, and the proxy keeps the message for [`Publication::copy`](crate::broker::Publication::copy).
pub fn mark_and_keep(note: impl AsRef<[u8]>) {
    host::verdicts::mark(note.as_ref(), true);
}
