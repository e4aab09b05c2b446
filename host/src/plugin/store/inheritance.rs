//! A store on its way to the process that takes over in an upgrade.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::Time;
use serde::{Deserialize, Serialize};

use super::{Access, Store};
use crate::plugin::encoded::Encoded;

/// Processes of different versions exchange this, so it can only gain optional fields.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Each key with its value, and the milliseconds that it has left.
    entries: Vec<(String, Encoded, Option<u64>)>,
}

/// Tells what this process has made of the entries that it inherited.
#[derive(Default)]
pub(super) struct Inheritance {
    untouched: HashSet<Arc<str>>,
    touched: HashSet<Arc<str>>,
}

impl Inheritance {
    pub fn note_write(&mut self, key: &str) {
        self.touched.extend(self.untouched.take(key));
    }
}

impl Store {
    pub fn snapshot(&mut self, now: Time) -> Snapshot {
        self.expire(now);
        let left = |expires: Time| (expires - now).as_millis() as u64;
        let entries = self.entries.iter();
        Snapshot {
            entries: entries
                .map(|(key, it)| (key.to_string(), Encoded(it.value.to_vec()), it.expires.map(left)))
                .collect(),
        }
    }

    /// Takes the predecessor's entries, but for those that this process has written or deleted itself.
    /// After the `last` snapshot it forgets which those are.
    pub fn inherit(&mut self, snapshot: Snapshot, now: Time, last: bool) {
        self.expire(now);
        let Inheritance { untouched, touched } = self.inheritance.take().map(|boxed| *boxed).unwrap_or_default();
        untouched.iter().for_each(|key| self.delete(key));
        let mut untouched = HashSet::new();
        for (key, Encoded(value), left) in snapshot.entries {
            if !touched.contains(&*key) && self.get(&key).is_none() {
                self.insert(&key, value.into(), left.map(|millis| now + Duration::from_millis(millis)));
                untouched.extend((!last).then(|| key.into()));
            }
        }
        self.inheritance = (!last).then(|| Box::new(Inheritance { untouched, touched }));
    }

    /// For a predecessor that has ended without a last snapshot.
    pub fn stop_inheriting(&mut self) {
        self.inheritance = None;
    }
}

#[cfg(test)]
mod tests {
    use super::super::WriteOptions;
    use super::*;

    fn set(store: &mut Store, keys: &[&str], value: u8) {
        keys.iter().for_each(|key| store.set(key, vec![value], WriteOptions { expires: None, cap: 1000 }).unwrap());
    }

    #[test]
    fn the_last_snapshot_brings_what_the_successor_has_not_touched() {
        let (mut old, mut new) = (Store::default(), Store::default());
        set(&mut old, &["changed", "both", "dropped by old", "dropped by new"], 1);
        new.inherit(old.snapshot(Time::ZERO), Time::ZERO, false);
        set(&mut old, &["changed", "both", "added", "added by both"], 2);
        old.delete("dropped by old");
        set(&mut new, &["both", "added by both"], 3);
        new.delete("dropped by new");
        new.inherit(old.snapshot(Time::ZERO), Time::ZERO, true);
        let keys = ["changed", "added", "both", "added by both", "dropped by old", "dropped by new"];
        assert_eq!(
            keys.map(|key| new.get(key).map(|value| value[0])),
            [Some(2), Some(2), Some(3), Some(3), None, None]
        );
        assert!(new.inheritance.is_none());
    }

    #[test]
    fn an_entry_keeps_the_time_that_it_had_left() {
        let (mut old, mut new) = (Store::default(), Store::default());
        old.insert("key", [].into(), Some(Time::from_secs(110)));
        new.inherit(old.snapshot(Time::from_secs(100)), Time::from_secs(1), true);
        assert_eq!([10, 11].map(|second| new.size(Time::from_secs(second)) > 0), [true, false]);
    }
}
