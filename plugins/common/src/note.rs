//! Typed notes for tickets, marks, calls and the store.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn write(note: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(note).expect("a note has only types that postcard writes")
}

/// None for a note that another kind of plugin left under this name.
pub fn read<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// The note with which the current event was resumed.
pub fn resumed<T: DeserializeOwned>() -> Option<T> {
    read(&amqplug_sdk::verdicts::resumed()?)
}

pub fn stored<T: DeserializeOwned>(key: &str) -> Option<T> {
    read(&amqplug_sdk::store::get(key)?)
}

/// For what can be found out again, so that a full store only costs time.
pub fn remember(key: &str, note: &impl Serialize, lifetime: std::time::Duration) {
    if amqplug_sdk::store::set(key, &write(note), Some(lifetime)).is_err() {
        amqplug_sdk::store::delete(key);
    }
}
