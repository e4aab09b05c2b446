//! One worker's way to its counts.

use std::sync::Arc;

use foldhash::HashMap;

use super::counts::{Count, Counts};
use super::table::{Key, Kind, Table};
use crate::frame;
use crate::policy::ClientInfo;

/// Names that have no row are remembered too, up to this many times the table's size.
const CACHE_FACTOR: usize = 8;
const LONGEST_PART: usize = 255;

pub struct Meter {
    table: Arc<Table>,
    worker: u64,
    is_on: bool,
    generation: u64,
    known: HashMap<Box<[u8]>, Arc<Counts>>,
    key: Vec<u8>,
}

impl Meter {
    pub fn new(table: Arc<Table>) -> Self {
        Self {
            worker: table.add_worker(),
            table,
            is_on: false,
            generation: 0,
            known: HashMap::default(),
            key: Vec::new(),
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn switch(&mut self, on: bool) {
        self.is_on = on;
        self.known = HashMap::default();
    }

    pub fn counts(&mut self, kind: Kind, client: &ClientInfo, name: &[u8]) -> &Arc<Counts> {
        if self.generation != self.table.generation() {
            self.generation = self.table.generation();
            self.known.clear();
        }
        self.key.clear();
        self.key.push(kind as u8);
        for part in [client.user.as_bytes(), client.vhost.as_bytes(), kind.fold(name)] {
            let part = &part[..part.len().min(LONGEST_PART)];
            self.key.push(part.len() as u8);
            self.key.extend_from_slice(part);
        }
        if !self.known.contains_key(&*self.key) {
            let (counts, most) = self.table.counts(Key::new(kind, &client.user, &client.vhost, name), self.worker);
            if self.known.len() > CACHE_FACTOR * most {
                self.known.clear();
            }
            self.known.insert(self.key[..].into(), counts);
        }
        &self.known[&*self.key]
    }

    pub fn count_login(&mut self, client: &ClientInfo) {
        self.counts(Kind::Login, client, &[]).add(Count::Connections, 1);
        self.note_latest(client, false);
    }

    /// It takes the table's lock.
    pub fn note_latest(&self, client: &ClientInfo, has_published: bool) {
        let properties = frame::Table(&client.properties);
        let name = properties.text("connection_name").or(properties.text("product")).unwrap_or_default();
        let host = client.peer.address.map_or_else(|| "unix".into(), |address| address.ip().to_canonical().to_string());
        let latest = format!("{host} {}", String::from_utf8_lossy(&name[..name.len().min(LONGEST_PART)]));
        self.table.note_latest(
            Key::new(Kind::Login, &client.user, &client.vhost, &[]),
            has_published,
            latest.trim_end().into(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_names_neither_grow_it_nor_go_uncounted() {
        let table = Arc::new(Table::default());
        table.resize(3);
        let (mut meter, client) = (Meter::new(table.clone()), ClientInfo::default());
        for number in 0..1000 {
            meter.counts(Kind::Queue, &client, format!("amq.gen-{number}").as_bytes()).add(Count::Messages, 1);
            meter.counts(Kind::Queue, &client, format!("q{number}").as_bytes()).add(Count::Messages, 1);
        }
        let rows: Vec<_> = table.rows().into_iter().map(|row| (row.key.name, row.totals.messages)).collect();
        assert_eq!(rows, [("amq.gen-*", 1000), ("q0", 1), ("q1", 1), ("other", 998)].map(|(it, n)| (it.into(), n)));
        assert!(meter.known.len() <= 3 * CACHE_FACTOR + 1);
    }
}
