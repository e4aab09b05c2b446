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
    /// Of a login: the address and name of a client that has lately connected or published.
    pub latest: String,
}

#[derive(Default)]
struct Entry {
    by_worker: Vec<(u64, Arc<Counts>)>,
    latest: String,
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
    by_kind: [BTreeMap<Key, Entry>; 3],
    most: usize,
}

impl Entries {
    fn get(&mut self, key: Key) -> &mut Entry {
        let (entries, other) = (&mut self.by_kind[key.kind as usize], Key::other(key.kind));
        let has_room =
            entries.contains_key(&key) || entries.len() - usize::from(entries.contains_key(&other)) < self.most;
        entries.entry(if has_room { key } else { other }).or_default()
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

    /// How many rows of each kind it has beside `other`. Lowering that forgets all of them.
    pub fn resize(&self, most: usize) {
        let mut entries = self.lock();
        if most < entries.most {
            entries.by_kind = Default::default();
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
        self.lock().by_kind.iter().flatten().map(row).collect()
    }

    /// Call it now and then, so that names which are no longer used do not keep new ones out.
    pub fn make_room(&self, now: Duration) {
        let Entries { by_kind, most } = &mut *self.lock();
        for entries in by_kind {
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

    pub(super) fn note_latest(&self, key: Key, client: String) {
        self.lock().get(key).latest = client;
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
        assert_eq!(published(&table), ["other 2", "a 2", "amq.default 2"]);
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
        assert_eq!(published(&table), ["other 1", "busy 1", "late 1"]);
        assert_ne!(table.generation(), generation);
    }
}
