//! A broker's address, and what all workers know of its health.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A reload keeps the same value for an address that stays, so identity is by pointer.
#[derive(Debug, Default)]
pub struct Upstream {
    /// `host:port`, with an IPv6 address in brackets.
    pub name: String,
    /// Its name is a loopback address, or a dial has led to one.
    pub loopback: AtomicBool,
    /// The last dial failed or a link was lost, and no dial has succeeded since.
    pub down: AtomicBool,
    /// Out of rotation.
    pub draining: AtomicBool,
    /// Open links, over all workers.
    pub links: AtomicUsize,
    pub(crate) blocked_links: AtomicUsize,
    probing: AtomicBool,
    /// A dial has failed since it last answered.
    unreachable: AtomicBool,
}

impl Upstream {
    pub fn new(name: String, loopback: bool) -> Self {
        Self { name, loopback: loopback.into(), ..Self::default() }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    /// True if it was down.
    pub fn note_answer(&self) -> bool {
        self.unreachable.store(false, Relaxed);
        self.down.swap(false, Relaxed)
    }

    /// True for the first failed dial, over all workers.
    pub(crate) fn note_unreachable(&self) -> bool {
        !self.unreachable.swap(true, Relaxed)
    }

    /// One dial at a time, over all workers, may try an upstream that is down. False if another is.
    pub(crate) fn try_start_probe(&self) -> bool {
        !self.probing.swap(true, Relaxed)
    }

    pub(crate) fn end_probe(&self) {
        self.probing.store(false, Relaxed);
    }

    #[cfg(test)]
    pub(crate) fn is_being_probed(&self) -> bool {
        self.probing.load(Relaxed)
    }
}
