//! What must come true once the faults have stopped, and once the clients have gone.

use super::faults::Fault;
use super::wire::text;
use super::world::World;

impl World {
    /// Every client that is still there has all that it was promised, and the broker has no more.
    pub fn audit_service(&self) -> Result<(), String> {
        self.apps.iter().try_for_each(|app| app.audit(&self.broker, &self.oracle))?;
        match self.broker.consumer_tags().find(|tag| !self.apps.iter().any(|app| app.consumes(tag))) {
            Some(tag) => Err(format!("the broker still has consumer {}, which no client has", text(tag))),
            None => Ok(()),
        }
    }

    /// A leak does not show from outside, so the core is asked.
    pub fn audit_emptiness(&self) -> Result<(), String> {
        let outside = [
            ("open client sockets", self.apps.iter().filter(|app| !app.is_gone() || !app.wire.core_closed).count()),
            ("clients known to the policy", self.core.policy().present.len()),
            ("open link sockets", self.broker.connections.iter().filter(|it| !it.wire.core_closed).count()),
        ];
        if let Some((what, count)) = outside.into_iter().chain(self.core.leftovers()).find(|&(_, count)| count > 0) {
            return Err(format!("there are still {count} {what}"));
        }
        assert_eq!(self.core.is_finished(), self.oracle.had(&[Fault::Shutdown]), "is_finished is wrong");
        Ok(())
    }
}
