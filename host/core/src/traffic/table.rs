//! The rows of all workers. A worker comes here only for a row that it has not met lately.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::counts::{Counts, Totals};
use crate::rabbitmq::hazards::REPLY_TO;

/// In a full table, a row that has not changed for this long makes room.
const IDLE_AFTER: Duration = Duration::from_secs(300);
const LONGEST_NAME: usize = 255;
const OTHER: &str = "other";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Login,
    Exchange,
    Queue,
}

impl Kind {
    /// Names that the broker makes up are all one.
    #[inline]
    pub(crate) fn fold(self, name: &[u8]) -> &[u8] {
        match self {
            Self::Exchange if name.is_empty() => b"amq.default",
            Self::Queue if name.starts_with(b"amq.gen-") => b"amq.gen-*",
            Self::Queue if name.starts_with(REPLY_TO) => REPLY_TO,
            _ => name,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    pub user: String,
    pub vhost: String,
    /// Empty for a login.
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, user: &str, vhost: &str, name: &[u8]) -> Self {
        let clip = |text: &str| text[..text.floor_char_boundary(LONGEST_NAME)].to_owned();
        Self { kind, user: clip(user), vhost: clip(vhost), name: clip(&String::from_utf8_lossy(kind.fold(name))) }
    }

    /// Each has its own room: the named rows of each kind, the `other` of each login for two of them, and the rest.
    fn shelf(&self) -> usize {
        match self.kind as usize {
            _ if *self == Self::other(self.kind) => 6,
            kind if self.name == OTHER => 3 + kind,
            kind => kind,
        }
    }

    /// Stands for all that there is no room for.
    pub fn other(kind: Kind) -> Self {
        Self::new(kind, OTHER, OTHER, if kind == Kind::Login { b"" } else { OTHER.as_bytes() })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub key: Key,
    pub totals: Totals,
    /// Of a login: the host and name of a client that has lately connected, and of one that has lately published.
    pub latest: [String; 2],
}

#[derive(Default)]
struct Entry {
    by_worker: Vec<(u64, Arc<Counts>)>,
    latest: [String; 2],
    /// Its totals at the last look, and since when they have been so.
    seen: Option<(Totals, Duration)>,
}

impl Entry {
    fn totals(&self) -> Totals {
        self.by_worker.iter().fold(Totals::default(), |sum, (_, counts)| sum.plus(counts.totals()))
    }
}

#[derive(Default)]
struct Entries {
    /// By `Key::shelf`.
    shelves: [BTreeMap<Key, Entry>; 7],
    most: usize,
}

impl Entries {
    /// An exchange or queue that has no room still counts for its login, if there is room for that.
    fn get(&mut self, key: Key) -> &mut Entry {
        let has_room = |key: &Key| {
            let shelf = &self.shelves[key.shelf()];
            shelf.len() < self.most || shelf.contains_key(key)
        };
        let (kind, of_login) = (key.kind, (key.kind != Kind::Login).then(|| Key { name: OTHER.into(), ..key.clone() }));
        let key = [key].into_iter().chain(of_login).find(has_room).unwrap_or_else(|| Key::other(kind));
        self.shelves[key.shelf()].entry(key).or_default()
    }
}

#[derive(Default)]
pub struct Table {
    entries: Mutex<Entries>,
    /// Rises when rows go, so that the workers look theirs up again.
    generation: AtomicU64,
    workers: AtomicU64,
}

impl Table {
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many named rows of each kind it has. Lowering that forgets all of them.
    pub fn resize(&self, most: usize) {
        let mut entries = self.lock();
        if most < entries.most {
            entries.shelves = Default::default();
        }
        if std::mem::replace(&mut entries.most, most) != most {
            self.generation.fetch_add(1, Relaxed);
        }
    }

    pub fn rows(&self) -> Vec<Row> {
        let row = |(key, entry): (&Key, &Entry)| Row {
            key: key.clone(),
            totals: entry.totals(),
            latest: entry.latest.clone(),
        };
        self.lock().shelves.iter().flatten().map(row).collect()
    }

    /// Call it now and then, so that names which are no longer used do not keep new ones out.
    pub fn make_room(&self, now: Duration) {
        let Entries { shelves, most } = &mut *self.lock();
        for entries in shelves {
            let before = entries.len();
            entries.retain(|key, entry| {
                let totals = entry.totals();
                let since = entry.seen.filter(|(seen, _)| *seen == totals).map_or(now, |(_, since)| since);
                entry.seen = Some((totals, since));
                before < *most || now < since + IDLE_AFTER || *key == Key::other(key.kind)
            });
            self.generation.fetch_add((entries.len() < before).into(), Relaxed);
        }
    }

    pub(super) fn add_worker(&self) -> u64 {
        self.workers.fetch_add(1, Relaxed)
    }

    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// Also returns how many rows of a kind there can be.
    pub(super) fn counts(&self, key: Key, worker: u64) -> (Arc<Counts>, usize) {
        let mut entries = self.lock();
        let by_worker = &mut entries.get(key).by_worker;
        let at = by_worker.iter().position(|(owner, _)| *owner == worker).unwrap_or_else(|| {
            by_worker.push((worker, Arc::default()));
            by_worker.len() - 1
        });
        (by_worker[at].1.clone(), entries.most)
    }

    pub(super) fn note_latest(&self, key: Key, has_published: bool, client: String) {
        self.lock().get(key).latest[usize::from(has_published)] = client;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Count;

    fn publish(table: &Table, worker: u64, exchange: &str) {
        table.counts(Key::new(Kind::Exchange, "u", "/", exchange.as_bytes()), worker).0.add(Count::Messages, 1);
    }

    fn published(table: &Table) -> Vec<String> {
        table.rows().iter().map(|row| format!("{} {}", row.key.name, row.totals.messages)).collect()
    }

    #[test]
    fn workers_add_up_and_what_has_no_room_is_other() {
        let table = Table::default();
        table.resize(2);
        [(0, "a"), (1, "a"), (0, ""), (1, "c"), (0, "d"), (1, "")].iter().for_each(|it| publish(&table, it.0, it.1));
        assert_eq!(published(&table), ["a 2", "amq.default 2", "other 2"]);
        for user in ["v", "w", "x"] {
            table.counts(Key::new(Kind::Exchange, user, "/", b"e"), 0).0.add(Count::Messages, 1);
        }
        let users: Vec<_> =
            table.rows()[2..].iter().map(|it| format!("{} {}", it.key.user, it.totals.messages)).collect();
        assert_eq!(users, ["u 2", "v 1", "other 2"]);
    }

    #[test]
    fn an_idle_row_goes_only_when_the_table_is_full() {
        let table = Table::default();
        table.resize(2);
        publish(&table, 0, "idle");
        [0, 1000].into_iter().for_each(|now| table.make_room(Duration::from_secs(now)));
        assert_eq!(published(&table), ["idle 1"]);
        let generation = table.generation();
        ["busy", "late"].into_iter().for_each(|exchange| publish(&table, 0, exchange));
        table.make_room(Duration::from_secs(1001));
        publish(&table, 0, "late");
        assert_eq!(published(&table), ["busy 1", "late 1", "other 1"]);
        assert_ne!(table.generation(), generation);
    }
}
