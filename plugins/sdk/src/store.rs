//! A key-value store in memory, one for each plugin name. All workers share it, and it outlives
//! faults and swaps. Each call is atomic. With a `lifetime`, an entry expires that long after the write.

use std::time::Duration;

pub use crate::bindings::base::amqplug::plugin::store::StoreError;
use crate::clock::millis;
use crate::host;

pub fn get(key: &str) -> Option<Vec<u8>> {
    host::store::get(key)
}

pub fn set(key: &str, value: &[u8], lifetime: Option<Duration>) -> Result<(), StoreError> {
    host::store::set(key, value, lifetime.map(millis))
}

pub fn delete(key: &str) {
    host::store::delete(key);
}

/// Writes `value` only if the entry is `expected`, where `None` means absent. Says whether it did.
pub fn compare_and_set(
    key: &str,
    expected: Option<&[u8]>,
    value: &[u8],
    lifetime: Option<Duration>,
) -> Result<bool, StoreError> {
    host::store::compare_and_set(key, expected, value, lifetime.map(millis))
}

/// Adds to a little-endian `i64` that starts at 0 and saturates. Returns the sum.
pub fn add(key: &str, amount: i64, lifetime: Option<Duration>) -> Result<i64, StoreError> {
    host::store::add(key, amount, lifetime.map(millis))
}
