//! Spreads new clients over the workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::mpsc;

use super::incoming::Incoming;

/// A worker this far behind with its new clients gets no more.
const QUEUED_ASSIGNMENTS: usize = 1024;

/// Counts one client toward its worker's load until it is dropped.
pub(super) struct LoadGuard(Arc<AtomicUsize>);

impl LoadGuard {
    fn new(load: &Arc<AtomicUsize>) -> Self {
        load.fetch_add(1, Relaxed);
        Self(load.clone())
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(super) type Assignment = (Incoming, LoadGuard);

/// Lives on the first worker.
pub(super) struct Balancer {
    workers: Vec<(Arc<AtomicUsize>, mpsc::Sender<Assignment>)>,
}

impl Balancer {
    pub fn new(workers: usize) -> (Self, Vec<mpsc::Receiver<Assignment>>) {
        let (senders, receivers): (Vec<_>, _) = (0..workers).map(|_| mpsc::channel(QUEUED_ASSIGNMENTS)).unzip();
        (Self { workers: senders.into_iter().map(|sender| (Arc::default(), sender)).collect() }, receivers)
    }

    /// Sends `incoming` to the worker with the fewest clients, or returns it if that is the first.
    pub fn assign(&self, incoming: Incoming) -> Option<Assignment> {
        let emptiest = self.workers.iter().enumerate().min_by_key(|(_, (load, _))| load.load(Relaxed));
        if let Some((1.., (load, worker))) = emptiest
            && let Ok(room) = worker.try_reserve()
        {
            room.send((incoming, LoadGuard::new(load)));
            return None;
        }
        Some((incoming, LoadGuard::new(&self.workers[0].0)))
    }
}
