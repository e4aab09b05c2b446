//! The `store` import.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use amqplug_core::Time;
use bytesize::ByteSize;

use super::Host;
use crate::plugin::bindings::store::{self, StoreError};
use crate::plugin::convert::span;
use crate::plugin::shared::lock;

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
    refusals: u64,
}

#[derive(Clone, Copy)]
struct WriteOptions {
    expires: Option<Time>,
    cap: u64,
}

fn cost(key: &str, value: &[u8]) -> u64 {
    (key.len() + value.len()) as u64 + ENTRY_OVERHEAD
}

impl Store {
    pub fn size(&mut self, now: Time) -> u64 {
        self.expire(now);
        self.size
    }

    fn expire(&mut self, now: Time) {
        while let Some((_, key)) = self.expiries.first().filter(|(expires, _)| *expires <= now) {
            self.delete(&key.clone());
        }
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.entries.get(key).map(|entry| &*entry.value)
    }

    /// Returns the key as it was stored.
    fn delete(&mut self, key: &str) -> Option<Arc<str>> {
        let (key, entry) = self.entries.remove_entry(key)?;
        self.size -= cost(&key, &entry.value);
        if let Some(expires) = entry.expires {
            self.expiries.remove(&(expires, key.clone()));
        }
        Some(key)
    }

    fn set(
        &mut self,
        key: &str,
        value: Vec<u8>,
        WriteOptions { expires, cap }: WriteOptions,
    ) -> Result<(), StoreError> {
        let (old, new) = (self.get(key).map_or(0, |value| cost(key, value)), cost(key, &value));
        // A swap may have lowered the cap; writes that do not grow the store go on.
        if new > old && self.size - old + new > cap {
            self.refusals += 1;
            return Err(StoreError::Full);
        }
        let key = self.delete(key).unwrap_or_else(|| key.into());
        if let Some(expires) = expires {
            self.expiries.insert((expires, key.clone()));
        }
        self.entries.insert(key, Entry { value: value.into(), expires });
        self.size += new;
        Ok(())
    }

    fn add(&mut self, key: &str, amount: i64, options: WriteOptions) -> Result<i64, StoreError> {
        let bytes = self.get(key).map_or(Ok([0; 8]), <[u8; 8]>::try_from).map_err(|_| StoreError::NotANumber)?;
        let sum = i64::from_le_bytes(bytes).saturating_add(amount);
        self.set(key, sum.to_le_bytes().into(), options).map(|()| sum)
    }
}

impl Host {
    fn with_store<T>(&self, lifetime: Option<u64>, operation: impl FnOnce(&mut Store, WriteOptions) -> T) -> T {
        let shared = &self.version.shared;
        let now = shared.clock.now();
        let options =
            WriteOptions { expires: lifetime.map(|millis| now + span(millis)), cap: self.version.spec.store_size };
        let mut store = lock(&shared.store);
        store.expire(now);
        let (before, outcome) = (store.refusals, operation(&mut store, options));
        // Once, and then ever more rarely.
        if store.refusals != before && store.refusals.is_power_of_two() {
            shared.log.notice(&format!("its store is full at {}, so a write was refused", ByteSize(options.cap)));
        }
        outcome
    }
}

impl store::Host for Host {
    fn get(&mut self, key: String) -> Option<Vec<u8>> {
        self.with_store(None, |store, _| store.get(&key).map(Vec::from))
    }

    fn set(&mut self, key: String, value: Vec<u8>, lifetime: Option<u64>) -> Result<(), StoreError> {
        self.with_store(lifetime, |store, options| store.set(&key, value, options))
    }

    fn delete(&mut self, key: String) {
        self.with_store(None, |store, _| store.delete(&key));
    }

    fn compare_and_set(
        &mut self,
        key: String,
        expected: Option<Vec<u8>>,
        value: Vec<u8>,
        lifetime: Option<u64>,
    ) -> Result<bool, StoreError> {
        self.with_store(lifetime, |store, options| {
            if store.get(&key) == expected.as_deref() {
                store.set(&key, value, options).map(|()| true)
            } else {
                Ok(false)
            }
        })
    }

    fn add(&mut self, key: String, amount: i64, lifetime: Option<u64>) -> Result<i64, StoreError> {
        self.with_store(lifetime, |store, options| store.add(&key, amount, options))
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
