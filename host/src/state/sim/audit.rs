//! What must come true once the faults have stopped, and once the clients have gone.

use std::sync::atomic::Ordering::Relaxed;

use super::faults::Fault;
use super::wire::text;
use super::world::World;
use crate::state::buffer;

impl World {
    /// Every client that is still there has all that it was promised, and the broker has no more.
    pub fn audit_service(&self) -> Result<(), String> {
        self.apps.iter().try_for_each(|app| app.audit(&self.broker, &self.oracle))?;
        match self.broker.consumer_tags().find(|tag| !self.apps.iter().any(|app| app.consumes(tag))) {
            Some(tag) => Err(format!("the broker still has consumer {}, which no client has", text(tag))),
            None => Ok(()),
        }
    }

    /// The one place that looks inside the core, since a leak does not show from outside.
    pub fn audit_emptiness(&self) -> Result<(), String> {
        let (core, shared, metrics) = (&self.core, &self.shared, &self.shared.metrics);
        let upstreams = || self.settings.upstreams();
        let gate_is_held = |upstream: &&std::sync::Arc<crate::state::Upstream>| {
            let entered = upstream.enter_gate();
            if entered {
                upstream.leave_gate();
            }
            !entered
        };
        let left = [
            ("open client sockets", self.apps.iter().filter(|app| !app.is_gone() || !app.wire.core_closed).count()),
            ("clients", core.census.clients.len()),
            ("channels", core.census.channels.len()),
            ("consumers", core.census.consumers.len()),
            ("indexed clients", core.census.client_index.len()),
            ("indexed consumers", core.census.consumer_index.len()),
            ("clients known to the policy", core.policy.present.len()),
            ("lanes", core.lanes.len()),
            ("links", core.links.len()),
            ("open link sockets", self.broker.connections.iter().filter(|it| !it.wire.core_closed).count()),
            ("pools", core.pools.len()),
            ("indexed pools", core.pool_index.len()),
            ("blocked links", core.blocked_links),
            ("queued work", core.work.len()),
            ("timers", core.next_deadline().iter().count()),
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
        ];
        if let Some((what, count)) = left.into_iter().find(|&(_, count)| count > 0) {
            return Err(format!("there are still {count} {what}"));
        }
        assert_eq!(core.is_finished(), self.oracle.had(&[Fault::Shutdown]), "is_finished is wrong");
        Ok(())
    }
}
