//! The `store` import.

use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;

use super::Host;
use crate::plugin::bindings::store::{self, StoreError};
use crate::plugin::convert::span;
use crate::plugin::shared::lock;
use crate::plugin::store::{Access, WriteOptions};

impl Host {
    fn with_store<T>(&self, lifetime: Option<u64>, operation: impl FnOnce(&mut dyn Access, WriteOptions) -> T) -> T {
        let (version, now) = (&self.version, self.version.shared.clock.now());
        let options = WriteOptions { expires: lifetime.map(|millis| now + span(millis)), cap: version.spec.store_size };
        let mut store = lock(&version.shared.store);
        store.expire(now);
        match self.is_on_trial {
            true => operation(&mut lock(&version.draft).over(&store), options),
            false => operation(&mut *store, options),
        }
    }

    fn write_store<T>(
        &self,
        lifetime: Option<u64>,
        operation: impl FnOnce(&mut dyn Access, WriteOptions) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let (version, outcome) = (&self.version, self.with_store(lifetime, operation));
        // Once, and then ever more rarely.
        if matches!(outcome, Err(StoreError::Full))
            && (version.shared.refused_writes.fetch_add(1, Relaxed) + 1).is_power_of_two()
        {
            version
                .log
                .notice(&format!("its store is full at {}, so a write was refused", ByteSize(version.spec.store_size)));
        }
        outcome
    }
}

impl store::Host for Host {
    fn get(&mut self, key: String) -> Option<Vec<u8>> {
        self.with_store(None, |store, _| store.get(&key).map(Vec::from))
    }

    fn set(&mut self, key: String, value: Vec<u8>, lifetime: Option<u64>) -> Result<(), StoreError> {
        self.write_store(lifetime, |store, options| store.set(&key, value, options))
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
        self.write_store(lifetime, |store, options| match store.get(&key) == expected.as_deref() {
            true => store.replace(&key, value, options).map(|()| true),
            false => Ok(false),
        })
    }

    fn add(&mut self, key: String, amount: i64, lifetime: Option<u64>) -> Result<i64, StoreError> {
        self.write_store(lifetime, |store, options| store.add(&key, amount, options))
    }
}
