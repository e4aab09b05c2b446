//! A plugin's key-value store.

mod draft;
mod inheritance;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use amqplug_core::Time;

use super::bindings::store::StoreError;
pub use draft::Draft;
use inheritance::Inheritance;
pub use inheritance::Snapshot;

/// What an entry is charged beyond its key and value.
const ENTRY_OVERHEAD: u64 = 64;

struct Entry {
    value: Box<[u8]>,
    expires: Option<Time>,
}

#[derive(Default)]
pub struct Store {
    entries: HashMap<Arc<str>, Entry>,
    expiries: BTreeSet<(Time, Arc<str>)>,
    size: u64,
    /// Present until the process that this one replaces has ended.
    inheritance: Option<Box<Inheritance>>,
}

#[derive(Clone, Copy)]
pub struct WriteOptions {
    pub expires: Option<Time>,
    pub cap: u64,
}

impl WriteOptions {
    /// A swap may have lowered the cap; writes that do not grow the store go on.
    fn check_room(self, size: u64, old: u64, new: u64) -> Result<(), StoreError> {
        if new > old && size + (new - old) > self.cap { Err(StoreError::Full) } else { Ok(()) }
    }
}

fn cost(key: &str, value: &[u8]) -> u64 {
    (key.len() + value.len()) as u64 + ENTRY_OVERHEAD
}

/// What a guest can do to a store, or to a draft of one.
pub trait Access {
    fn get(&self, key: &str) -> Option<&[u8]>;

    fn set(&mut self, key: &str, value: Vec<u8>, options: WriteOptions) -> Result<(), StoreError>;

    fn delete(&mut self, key: &str);

    /// The write of a compare-and-set that has matched.
    fn replace(&mut self, key: &str, value: Vec<u8>, options: WriteOptions) -> Result<(), StoreError> {
        self.set(key, value, options)
    }

    fn add(&mut self, key: &str, amount: i64, options: WriteOptions) -> Result<i64, StoreError> {
        let sum = self.number(key)?.saturating_add(amount);
        self.set(key, sum.to_le_bytes().into(), options).map(|()| sum)
    }

    fn number(&self, key: &str) -> Result<i64, StoreError> {
        let bytes = self.get(key).map_or(Ok([0; 8]), <[u8; 8]>::try_from);
        bytes.map(i64::from_le_bytes).map_err(|_| StoreError::NotANumber)
    }
}

impl Store {
    pub fn size(&mut self, now: Time) -> u64 {
        self.expire(now);
        self.size
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((_, key)) = self.expiries.first().filter(|(expires, _)| *expires <= now) {
            self.remove(&key.clone());
        }
    }

    /// Returns the key as it was stored.
    fn remove(&mut self, key: &str) -> Option<Arc<str>> {
        let (key, entry) = self.entries.remove_entry(key)?;
        self.size -= cost(&key, &entry.value);
        if let Some(expires) = entry.expires {
            self.expiries.remove(&(expires, key.clone()));
        }
        Some(key)
    }

    fn insert(&mut self, key: &str, value: Box<[u8]>, expires: Option<Time>) {
        self.inheritance.iter_mut().for_each(|inheritance| inheritance.note_write(key));
        let key = self.remove(key).unwrap_or_else(|| key.into());
        self.size += cost(&key, &value);
        if let Some(expires) = expires {
            self.expiries.insert((expires, key.clone()));
        }
        self.entries.insert(key, Entry { value, expires });
    }
}

impl Access for Store {
    fn get(&self, key: &str) -> Option<&[u8]> {
        self.entries.get(key).map(|entry| &*entry.value)
    }

    fn set(&mut self, key: &str, value: Vec<u8>, options: WriteOptions) -> Result<(), StoreError> {
        options.check_room(self.size, self.get(key).map_or(0, |old| cost(key, old)), cost(key, &value))?;
        self.insert(key, value.into(), options.expires);
        Ok(())
    }

    fn delete(&mut self, key: &str) {
        self.inheritance.iter_mut().for_each(|inheritance| inheritance.note_write(key));
        self.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(expires: Option<u64>) -> WriteOptions {
        WriteOptions { expires: expires.map(Time::from_secs), cap: 200 }
    }

    #[test]
    fn expiry_frees_room_and_follows_the_latest_write() {
        let mut store = Store::default();
        store.set("a", vec![0; 30], options(Some(1))).unwrap();
        store.set("b", vec![0; 30], options(Some(1))).unwrap();
        assert_eq!(store.set("c", vec![], options(None)), Err(StoreError::Full));
        store.set("b", vec![1], options(None)).unwrap();
        assert_eq!(store.size(Time::from_secs(1)), 66);
        assert_eq!((store.get("a"), store.get("b")), (None, Some(&[1][..])));
        assert!(store.expiries.is_empty());
    }

    #[test]
    fn a_refused_write_keeps_the_old_value() {
        let mut store = Store::default();
        store.set("a", vec![7], options(None)).unwrap();
        assert_eq!(store.set("a", vec![0; 200], options(None)), Err(StoreError::Full));
        assert_eq!(store.add("a", 1, options(None)), Err(StoreError::NotANumber));
        assert_eq!(store.get("a"), Some(&[7][..]));
    }

    #[test]
    fn sums_saturate() {
        let mut store = Store::default();
        assert_eq!(store.add("n", i64::MAX, options(None)), Ok(i64::MAX));
        assert_eq!(store.add("n", 1, options(None)), Ok(i64::MAX));
    }
}
