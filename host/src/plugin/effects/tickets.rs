//! Deferred events, and how far each has come through the chain.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use amqplug_core::policy::{self, ActionKind, Admission, Bookmark, Disposition, PluginAction, Resumed};

use super::marks::Marks;
use crate::plugin::Version;
use crate::plugin::shared::{SharedState, lock};
use crate::plugin::spec::Mode;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Open,
    /// With its note.
    Resumed(Vec<u8>),
    /// The plugin faulted on a result for it.
    Failed,
    /// No version that could resume it is left, so its event is offered as a new one.
    Withdrawn,
}

pub struct Ticket {
    pub id: u64,
    pub plugin: Arc<SharedState>,
    pub client: u64,
    /// 0 for a login.
    pub channel: u16,
    pub timeout: Duration,
    pub state: Mutex<State>,
}

impl Ticket {
    /// Returns what has the core take up its event, unless it had ended before.
    fn end(&self, end: State) -> Option<PluginAction> {
        let mut state = lock(&self.state);
        (*state == State::Open).then(|| {
            *state = end;
            PluginAction { client: self.client, kind: ActionKind::Wake { channel: self.channel } }
        })
    }
}

/// The core keeps each ticket with its event, so one whose event has gone is dead here.
#[derive(Default)]
pub struct Tickets {
    by_id: HashMap<u64, Weak<Ticket>>,
    alive_at_last_sweep: usize,
}

impl Tickets {
    pub fn add(&mut self, ticket: &Arc<Ticket>) {
        if self.by_id.len() > 2 * self.alive_at_last_sweep + 64 {
            self.by_id.retain(|_, ticket| ticket.strong_count() > 0);
            self.by_id.shrink_to(2 * self.by_id.len());
            self.alive_at_last_sweep = self.by_id.len();
        }
        self.by_id.insert(ticket.id, Arc::downgrade(ticket));
    }

    /// A plugin can end only its own.
    pub fn end(&mut self, id: u64, plugin: &Arc<SharedState>, state: State) -> Option<PluginAction> {
        let ticket = self.by_id.get(&id)?.upgrade().filter(|ticket| Arc::ptr_eq(&ticket.plugin, plugin))?;
        self.by_id.remove(&id);
        ticket.end(state)
    }

    pub fn withdraw(&mut self, is_orphan: impl Fn(&Arc<SharedState>) -> bool) -> Vec<PluginAction> {
        let orphans = self.by_id.values().filter_map(Weak::upgrade).filter(|ticket| is_orphan(&ticket.plugin));
        orphans.filter_map(|ticket| ticket.end(State::Withdrawn)).collect()
    }
}

/// What the plugins have said of an event so far. Changes to its frames stay with the core.
#[derive(Default)]
pub struct Verdicts {
    pub hold: Duration,
    pub marks: Option<Box<Marks>>,
    pub admission: Option<Box<Admission>>,
    pub disposition: Option<Disposition>,
}

/// Where a deferred event stands in the chain.
pub struct Progress {
    pub ticket: Arc<Ticket>,
    /// The plugins that are not asked again.
    passed: Vec<Arc<Version>>,
    pub deferrals: u32,
    verdicts: Verdicts,
}

impl Progress {
    #[inline]
    pub fn resume(resumed: Resumed) -> (Option<Box<Self>>, Verdicts) {
        let mut progress = resumed.and_then(|bookmark| (bookmark as Box<dyn Any>).downcast::<Self>().ok());
        let verdicts = progress.as_mut().map(|progress| std::mem::take(&mut progress.verdicts)).unwrap_or_default();
        (progress, verdicts)
    }

    /// Of a plugin and one that runs instead of it, only one has the event.
    pub fn has_passed(&self, plugin: &Version) -> bool {
        self.passed.iter().any(|other| {
            let (one, two) = (&other.spec, &plugin.spec);
            let is_partner =
                one.mode == Mode::Enforce && (one.stands_in_for(&two.name) || two.stands_in_for(&one.name));
            is_partner || Arc::ptr_eq(&other.shared, &plugin.shared)
        })
    }

    /// `ahead` are the plugins before the ticket's that this client's events are for.
    pub fn defer(
        earlier: Option<&Self>,
        ahead: impl Iterator<Item = Arc<Version>>,
        ticket: Arc<Ticket>,
        verdicts: Verdicts,
    ) -> policy::Ticket {
        let mut passed = earlier.map(|earlier| earlier.passed.clone()).unwrap_or_default();
        passed.extend(ahead.filter(|plugin| !earlier.is_some_and(|earlier| earlier.has_passed(plugin))));
        let deferrals =
            earlier.filter(|earlier| Arc::ptr_eq(&earlier.ticket.plugin, &ticket.plugin)).map_or(0, |it| it.deferrals)
                + 1;
        policy::Ticket { wait: ticket.timeout, bookmark: Box::new(Self { ticket, passed, deferrals, verdicts }) }
    }
}

impl Bookmark for Progress {
    fn is_resumed(&self) -> bool {
        *lock(&self.ticket.state) != State::Open
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::Clock;

    #[test]
    fn only_its_plugin_ends_a_ticket_and_dead_ones_do_not_pile_up() {
        let [plugin, other] = ["a", "b"].map(|name| SharedState::offline(name, Clock::manual()));
        let ticket = |id| {
            Arc::new(Ticket {
                id,
                plugin: plugin.clone(),
                client: 1,
                channel: 2,
                timeout: Duration::ZERO,
                state: Mutex::new(State::Open),
            })
        };
        let (mut tickets, kept) = (Tickets::default(), ticket(1));
        tickets.add(&kept);
        (2..10_000).for_each(|id| tickets.add(&ticket(id)));
        assert!(tickets.by_id.len() < 100);
        let ends = [&other, &plugin, &plugin].map(|who| tickets.end(1, who, State::Failed).is_some());
        assert_eq!((ends, lock(&kept.state).clone()), ([false, true, false], State::Failed));
    }
}
