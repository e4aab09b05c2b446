//! Sockets, threads and the clock.

mod dial;
mod handle;

use std::sync::Arc;
use std::time::Instant;

pub use dial::{Dialer, Target};
pub use handle::{Listener, ListeningSocket, TapBatch, WorkerConfig, WorkerHandle};

use crate::state::{Policy, Shared};

/// Starts one thread for each policy. The core's `Time` counts from `epoch`.
pub fn spawn_workers<P: Policy + Send + 'static>(
    _policies: Vec<P>,
    _config: WorkerConfig,
    _shared: Arc<Shared>,
    _epoch: Instant,
) -> std::io::Result<Vec<WorkerHandle<P>>> {
    todo!()
}
