//! After a restart, held publishes wait a while for the topology of other clients, on any worker.

use std::time::Duration;

use super::incidents::Cause::{self, *};
use super::topology::Item;
use super::world::World;
use crate::Time;

const WAIT: Duration = Duration::from_millis(500);

/// Who and what was held when the broker came back.
pub struct HeldPublishes {
    since: Time,
    apps: Vec<usize>,
    messages: Vec<usize>,
}

impl World {
    fn had(&self, app: usize, causes: &[Cause], since: Time) -> bool {
        self.oracle.incidents.find(app, causes, since..=self.oracle.now, |_| true)
    }

    pub fn note_held_publishes(&mut self) {
        let now = self.oracle.now;
        let has_noticed =
            |app| self.had(app, &[PoolLost], self.ongoing.restarted_at) && !self.had(app, &[Restart], now);
        let is_held = |&app: &usize| self.apps[app].is_open() && self.had(app, &[Held], now) && has_noticed(app);
        let apps: Vec<_> = (0..self.apps.len()).filter(is_held).collect();
        // The wait of a client with a secret of its own begins at the loss, and so may be over.
        let authors = apps.iter().filter(|&&app| !self.apps[app].has_own_secret);
        let mut messages: Vec<_> = authors.flat_map(|&app| self.apps[app].publishes_read()).collect();
        messages.retain(|&message| !self.oracle.messages[message].is_stored());
        self.held_publishes = Some(HeldPublishes { since: now, apps, messages });
    }

    /// Once the first of them has reached the broker.
    pub fn check_held_publishes(&mut self) {
        let first =
            |held: &HeldPublishes| held.messages.iter().copied().find(|&it| self.oracle.messages[it].is_stored());
        let Some(message) = self.held_publishes.as_ref().and_then(first) else { return };
        let Some(held) = self.held_publishes.take().filter(|held| self.oracle.now < held.since + WAIT) else { return };
        let ends = [
            NotHeld,
            GivenUp,
            Refused,
            Evicted,
            OwnError,
            Reaped,
            Shutdown,
            BrokerLimit,
            LinkLimit,
            BufferLimit,
            LinkLost,
        ];
        for app in held.apps.into_iter().filter(|&app| !self.had(app, &ends, held.since)).collect::<Vec<_>>() {
            let items = self.apps[app]
                .promised(&self.oracle)
                .filter(|(item, since)| *since < held.since && item.ends().is_empty());
            let items: Vec<Item> = items.map(|(item, _)| item).collect();
            for item in items {
                assert!(self.broker.has(&item), "held message {message} did not wait for client {app}'s {item}");
                self.oracle.saw("held publish waited for topology");
            }
        }
    }
}
