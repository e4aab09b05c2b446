//! Spreads new clients over the workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::mpsc;

use super::admit::Newcomer;

/// A worker this far behind with its newcomers gets no more.
const QUEUED_ARRIVALS: usize = 1024;

/// Counts one client toward its worker's load until it is dropped.
pub(super) struct Seat(Arc<AtomicUsize>);

impl Seat {
    fn take(load: &Arc<AtomicUsize>) -> Self {
        load.fetch_add(1, Relaxed);
        Self(load.clone())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(super) type Arrival = (Newcomer, Seat);

/// Lives on the first worker.
pub(super) struct Usher {
    workers: Vec<(Arc<AtomicUsize>, mpsc::Sender<Arrival>)>,
}

impl Usher {
    pub fn new(workers: usize) -> (Self, Vec<mpsc::Receiver<Arrival>>) {
        let (senders, receivers): (Vec<_>, _) = (0..workers).map(|_| mpsc::channel(QUEUED_ARRIVALS)).unzip();
        (Self { workers: senders.into_iter().map(|sender| (Arc::default(), sender)).collect() }, receivers)
    }

    /// Sends `newcomer` to the worker with the fewest clients, or returns it if that is the first.
    pub fn place(&self, newcomer: Newcomer) -> Option<Arrival> {
        let emptiest = self.workers.iter().enumerate().min_by_key(|(_, (load, _))| load.load(Relaxed));
        if let Some((1.., (load, worker))) = emptiest
            && let Ok(room) = worker.try_reserve()
        {
            room.send((newcomer, Seat::take(load)));
            return None;
        }
        Some((newcomer, Seat::take(&self.workers[0].0)))
    }
}
