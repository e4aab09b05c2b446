//! The queue of sockets that have something to do. It stands in for a task per connection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use amqplug_core::Endpoint;
use atomic_waker::AtomicWaker;

/// Only its worker's thread uses it. The lock is there because a `Waker` must be `Sync`.
#[derive(Default)]
pub(super) struct ReadyQueue {
    endpoints: Mutex<Vec<Endpoint>>,
    worker: AtomicWaker,
}

impl ReadyQueue {
    /// Moves the queue into the empty `batch`, and wakes `worker` when there is more.
    pub fn take(&self, batch: &mut Vec<Endpoint>, worker: &Waker) {
        self.worker.register(worker);
        std::mem::swap(&mut *self.endpoints(), batch);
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
            self.queue.endpoints().push(self.endpoint);
            self.queue.worker.wake();
        }
    }
}
