//! What the simulator sees of the inside of a core.

use std::sync::atomic::Ordering::Relaxed;

use crate::{Core, Policy, buffer};

impl<P: Policy> Core<P> {
    pub(crate) fn policy(&self) -> &P {
        &self.policy
    }

    /// What must hold whenever a call into the core has returned.
    pub(crate) fn check_invariants(&self) {
        assert!(self.work.is_empty(), "work was left undone");
        assert_eq!(self.census.clients.len(), self.census.client_index.len(), "the index of clients is wrong");
    }

    /// Counts that are all 0 once every client of every worker has gone.
    pub(crate) fn leftovers(&self) -> Vec<(&'static str, usize)> {
        let (shared, metrics) = (&self.shared, &self.shared.metrics);
        let upstreams = || self.settings.upstreams();
        let gate_is_held = |upstream: &&std::sync::Arc<crate::Upstream>| {
            let entered = upstream.enter_gate();
            if entered {
                upstream.leave_gate();
            }
            !entered
        };
        vec![
            ("clients", self.census.clients.len()),
            ("channels", self.census.channels.len()),
            ("consumers", self.census.consumers.len()),
            ("indexed clients", self.census.client_index.len()),
            ("indexed consumers", self.census.consumer_index.len()),
            ("lanes", self.lanes.len()),
            ("links", self.links.len()),
            ("pools", self.pools.len()),
            ("indexed pools", self.pool_index.len()),
            ("blocked links", self.blocked_links),
            ("queued work", self.work.len()),
            ("timers", self.next_deadline().iter().count()),
            ("held bytes", buffer::held()),
            ("counted clients", shared.clients.load(Relaxed)),
            ("counted links", shared.links.load(Relaxed)),
            ("counted bytes", shared.buffered.load(Relaxed)),
            ("links counted for upstreams", upstreams().map(|upstream| upstream.links.load(Relaxed)).sum()),
            ("closed gates", upstreams().filter(gate_is_held).count()),
            ("on the clients gauge", metrics.clients.get() as usize),
            ("on the links gauge", metrics.links.get() as usize),
            ("on the channels gauge", metrics.channels.get() as usize),
            ("on the consumers gauge", metrics.consumers.get() as usize),
            ("on the held clients gauge", metrics.held_clients.get() as usize),
            ("on the blocked links gauge", metrics.blocked_links.get() as usize),
            ("on the buffered bytes gauge", metrics.buffered_bytes.get() as usize),
        ]
    }
}
