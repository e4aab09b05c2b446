//! One worker's core. Every call into it goes through here.

use std::sync::Arc;

use super::policy::TestPolicy;
use crate::{Action, Core, Settings, Shared, buffer};

pub struct Worker {
    core: Core<TestPolicy>,
    /// A real worker has a thread, and so a count of buffered bytes, of its own.
    held_bytes: usize,
}

impl Worker {
    pub fn new(settings: Arc<Settings>, shared: Arc<Shared>, policy: TestPolicy, seed: u64) -> Self {
        Self { core: Core::new(settings, shared, policy, seed), held_bytes: 0 }
    }

    /// For a call that changes the core.
    pub fn step<T>(&mut self, call: impl FnOnce(&mut Core<TestPolicy>) -> T) -> T {
        let outer = buffer::swap_held(self.held_bytes);
        let result = call(&mut self.core);
        self.core.check_invariants();
        self.held_bytes = buffer::swap_held(outer);
        result
    }

    pub fn view<T>(&self, call: impl FnOnce(&Core<TestPolicy>) -> T) -> T {
        let outer = buffer::swap_held(self.held_bytes);
        let result = call(&self.core);
        buffer::swap_held(outer);
        result
    }

    /// Only empties the queue that the last step filled, so there is nothing new to check.
    pub fn next_action(&mut self) -> Option<Action> {
        self.core.next_action()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }
}
