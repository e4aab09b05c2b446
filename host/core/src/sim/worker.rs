//! One worker's core. Every call into it goes through here.

use std::sync::Arc;

use super::policy::TestPolicy;
use crate::charge::{self, Held};
use crate::{Action, Core, Settings, Shared};

pub struct Worker {
    core: Core<TestPolicy>,
    /// A real worker has a thread, and so a count of buffered bytes, of its own.
    held: Held,
}

impl Worker {
    pub fn new(settings: Arc<Settings>, shared: Arc<Shared>, policy: TestPolicy, seed: u64) -> Self {
        Self { core: Core::new(settings, shared, policy, seed), held: Held::default() }
    }

    /// For a call that changes the core.
    pub fn step<T>(&mut self, call: impl FnOnce(&mut Core<TestPolicy>) -> T) -> T {
        let outer = charge::swap_held(self.held);
        let result = call(&mut self.core);
        self.core.check_invariants();
        self.held = charge::swap_held(outer);
        result
    }

    pub fn view<T>(&self, call: impl FnOnce(&Core<TestPolicy>) -> T) -> T {
        let outer = charge::swap_held(self.held);
        let result = call(&self.core);
        charge::swap_held(outer);
        result
    }

    /// This policy makes no calls, so it only empties the queue that the last step filled.
    pub fn next_action(&mut self) -> Option<Action> {
        self.core.next_action()
    }

    pub fn held(&self) -> Held {
        self.held
    }
}
