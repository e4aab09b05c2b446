//! The callers of one worker.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::caller::Caller;
use crate::id::{ClientId, Time};
use crate::policy::Call;

/// The numbers of the client and of the plugin.
pub type Key = (u64, u64);

#[derive(Default)]
pub struct Callers {
    /// Each with when it is due.
    all: BTreeMap<Key, (Caller, Time)>,
    due: BTreeSet<(Time, Key)>,
    by_id: HashMap<ClientId, Key>,
    last_call: u64,
}

impl Callers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[cfg(test)]
    pub fn entries(&self) -> usize {
        self.all.len() + self.due.len() + self.by_id.len()
    }

    /// How many of the core's clients are callers.
    pub fn connected(&self) -> usize {
        self.by_id.len()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.all.keys().copied().collect()
    }

    pub fn find(&self, id: ClientId) -> Option<Key> {
        self.by_id.get(&id).copied()
    }

    pub fn get(&self, key: Key) -> Option<&Caller> {
        self.all.get(&key).map(|(caller, _)| caller)
    }

    pub fn add(&mut self, call: Call, deadline: Time) -> Key {
        let key = (call.client.id, call.author);
        self.last_call += 1;
        let (caller, _) = self.all.entry(key).or_insert_with(|| (Caller::new(call.client.clone()), Time::MAX));
        caller.add(self.last_call, call, deadline);
        key
    }

    /// Lends a caller to one who needs the rest of the core too.
    pub fn take(&mut self, key: Key) -> Option<Caller> {
        let (caller, due) = self.all.remove(&key)?;
        self.due.remove(&(due, key));
        caller.id().into_iter().for_each(|id| _ = self.by_id.remove(&id));
        Some(caller)
    }

    pub fn put_back(&mut self, key: Key, caller: Caller, due: Time) {
        self.by_id.extend(caller.id().map(|id| (id, key)));
        self.due.insert((due, key));
        self.all.insert(key, (caller, due));
    }

    #[inline]
    pub fn first_due(&self) -> Option<(Time, Key)> {
        self.due.first().copied()
    }
}
