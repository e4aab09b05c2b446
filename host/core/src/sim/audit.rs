//! What must come true once the faults have stopped, and once the clients have gone.

use super::incidents::Cause;
use super::scenario::GROUPS;
use super::topology::{Effect, Item};
use super::wire::text;
use super::world::World;
use crate::cutover::{Counts, Query};
use crate::{Core, Time};

impl World {
    /// Every client that is still there has all that it was promised, and the broker has no more.
    pub fn audit_service(&self) -> Result<(), String> {
        self.apps.iter().try_for_each(|app| app.audit(&self.broker, &self.oracle))?;
        let Counts { moving, held_up, .. } = self.survey();
        if self.oracle.steering.as_ref().is_some_and(|steering| moving > if steering.hurry { 0 } else { held_up }) {
            return Err("a client has not reached the group that a cutover wants it in".into());
        }
        match self.broker.consumer_tags().find(|tag| !self.apps.iter().any(|app| app.consumes(tag))) {
            Some(tag) => Err(format!("the broker still has consumer {}, which no client has", text(tag))),
            None => Ok(()),
        }
    }

    /// A leak does not show from outside, so the cores are asked.
    pub fn audit_emptiness(&self) -> Result<(), String> {
        let policies = self.workers.iter().map(|worker| worker.view(|core| core.policy().present.len()));
        let outside = [
            ("open client sockets", self.apps.iter().filter(|app| !app.is_gone() || !app.wire.core_closed).count()),
            ("clients known to a policy", policies.sum()),
            (
                "tickets and marks",
                self.workers.iter().map(|worker| worker.view(|core| core.policy().deferring.open())).sum(),
            ),
            ("open link sockets", self.broker.connections.iter().filter(|it| !it.wire.core_closed).count()),
        ];
        let inside = self.workers.iter().flat_map(|worker| worker.view(Core::leftovers));
        if let Some((what, count)) = outside.into_iter().chain(inside).find(|&(_, count)| count > 0) {
            return Err(format!("there are still {count} {what}"));
        }
        for worker in &self.workers {
            assert_eq!(worker.view(Core::is_finished), self.is_shutting_down(), "is_finished is wrong");
        }
        Ok(())
    }

    fn survey(&self) -> Counts {
        let [from, to] = GROUPS.map(String::from);
        let query = Query { vhost: "/".into(), from, to, declared_since: Time::ZERO, after: 0, limit: usize::MAX };
        let mut counts = Counts::default();
        self.workers.iter().for_each(|worker| counts.add(worker.view(|core| core.survey(&query)).counts));
        counts
    }

    fn note_cutover(&mut self) {
        let Counts { publishers, consumers, .. } = self.survey();
        if publishers.new > 0 {
            self.oracle.saw("a publisher served by the other group");
        }
        if consumers.new > 0 {
            self.oracle.saw("a consumer served by the other group");
        }
    }

    /// Counts what `audit_service` has just found in order.
    pub fn note_coverage(&mut self) {
        let served = |worker| self.apps.iter().filter(|app| app.wire.worker == worker && !app.is_gone()).count();
        let (first, second) = (served(0), served(1));
        if first > 0 && second > 0 {
            self.oracle.saw("clients served on two workers");
        }
        if first + second >= 20 {
            self.oracle.saw("twenty clients served");
        }
        self.note_cutover();
        let (oracle, mut seen) = (&self.oracle, Vec::new());
        let (topology, had) =
            (&oracle.topology, |app, cause, since| oracle.incidents.find(app, &[cause], since..=oracle.now, |_| true));
        for (index, app) in self.apps.iter().enumerate() {
            for (item, since) in app.promised(oracle).filter(|&(_, since)| had(index, Cause::Restart, since)) {
                let expired = |item: &Item| topology.happened(item, Effect::Expires, since..=oracle.now);
                let is_remote = |client: usize| self.apps[client].wire.worker != app.wire.worker;
                let by_others = |end: &Item| {
                    expired(end)
                        && topology.promised_since(end, index).is_none()
                        && topology.standing(end).iter().any(|it| it.client.is_some_and(is_remote))
                };
                seen.extend(expired(&item).then_some("exchange back after a restart"));
                let is_durable = matches!(&item, Item::Exchange(name) if name.ends_with(b"durable"));
                seen.extend((is_durable && expired(&item)).then_some("durable topology back after a restart"));
                seen.extend(item.ends().iter().any(expired).then_some("binding back after a restart"));
                seen.extend(item.ends().iter().any(by_others).then_some("binding back on another worker's exchange"));
            }
        }
        for item in topology.items().filter(|item| topology.is_removed(item, &oracle.incidents)) {
            let last = topology.requests(item, Effect::Removes).map(|it| it.answered).max().unwrap_or(Time::MAX);
            let mut owners = topology.requests(item, Effect::Creates).filter_map(|it| it.client);
            seen.extend(
                (last < Time::MAX && owners.any(|app| had(app, Cause::Held, last)))
                    .then_some("removal outlasted a recovery"),
            );
        }
        seen.into_iter().for_each(|what| self.oracle.saw(what));
    }
}
