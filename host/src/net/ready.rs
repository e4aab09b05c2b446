//! What has woken a worker. It stands in for a task per connection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use amqplug_core::Endpoint;

/// The sockets that have something to do. Only its worker's thread uses it; the lock is there because a `Waker` must be `Sync`.
pub(super) struct ReadyQueue {
    endpoints: Mutex<Vec<Endpoint>>,
    worker: Waker,
}

impl ReadyQueue {
    pub fn new(worker: Waker) -> Arc<Self> {
        Arc::new(Self { endpoints: Mutex::default(), worker })
    }

    /// Moves the queue into the empty `batch`.
    pub fn take(&self, batch: &mut Vec<Endpoint>) {
        std::mem::swap(&mut *self.endpoints(), batch);
    }

    fn push(&self, endpoint: Endpoint) {
        let mut endpoints = self.endpoints();
        endpoints.push(endpoint);
        if endpoints.len() == 1 {
            self.worker.wake_by_ref();
        }
    }

    fn endpoints(&self) -> MutexGuard<'_, Vec<Endpoint>> {
        self.endpoints.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Puts one socket on the queue, at most once.
pub(super) struct Notifier {
    endpoint: Endpoint,
    queued: AtomicBool,
    queue: Arc<ReadyQueue>,
}

impl Notifier {
    pub fn new(endpoint: Endpoint, queue: &Arc<ReadyQueue>) -> Arc<Self> {
        Arc::new(Self { endpoint, queued: AtomicBool::new(false), queue: queue.clone() })
    }

    /// Call it before serving the socket.
    pub fn rearm(&self) {
        self.queued.store(false, Ordering::Release);
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            self.queue.push(self.endpoint);
        }
    }
}

/// Wakes a worker and remembers it, so that what is seldom ready need not be polled in every turn.
pub(super) struct Flag {
    is_raised: AtomicBool,
    worker: Waker,
}

impl Flag {
    pub fn raised(worker: Waker) -> Arc<Self> {
        Arc::new(Self { is_raised: AtomicBool::new(true), worker })
    }

    /// If it is raised, lowers it and returns the waker to poll with.
    pub fn take(self: &Arc<Self>) -> Option<Waker> {
        let was_raised = self.is_raised.load(Ordering::Relaxed) && self.is_raised.swap(false, Ordering::AcqRel);
        was_raised.then(|| self.clone().into())
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.is_raised.store(true, Ordering::Release);
        self.worker.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_taken_once_for_any_number_of_wakes_and_passes_them_on() {
        let worker = Flag::raised(Waker::noop().clone());
        let flag = Flag::raised(worker.take().unwrap());
        let waker = flag.take().unwrap();
        assert!(flag.take().is_none() && worker.take().is_none());
        waker.wake_by_ref();
        waker.wake();
        assert!(flag.take().is_some() && flag.take().is_none() && worker.take().is_some());
    }
}
