//! The way into the history for what happens outside the core. Like the log, it belongs to the process.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use amqplug_core::history::{Event, History};

static HISTORY: OnceLock<Arc<History>> = OnceLock::new();

pub fn keep_in(history: Arc<History>) {
    HISTORY.get_or_init(|| history);
}

/// A command that does not serve has no history.
pub fn record(event: Event) {
    if let Some(history) = HISTORY.get() {
        history.record(event, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    }
}
