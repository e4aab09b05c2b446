//! What the proxy remembers of exchanges. The broker has the truth, and all of this can be found out again.

use std::time::Duration;

use amqplug_sdk::{ClientId, store};
use common::{keys, note};

use crate::topology::Delayed;

const TRUST_DELAYED: Duration = Duration::from_secs(10);
/// Short, since a message would be early if another proxy has made it a delayed one since.
const TRUST_ORDINARY: Duration = Duration::from_secs(1);
const TRUST_LEVELS: Duration = Duration::from_secs(60);
const KEEP_SHAPE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const MOST_FOR_A_CLIENT: usize = 64;
const LOSSES: &str = "losses";

/// The broker may have come back without its topology.
pub fn doubt_all() {
    // In a full store, entries end by their lifetimes.
    let _ = store::add(LOSSES, 1, None);
}

fn fresh_key(fact: &str, client: ClientId, name: &str) -> String {
    let losses = store::get(LOSSES).and_then(|it| it.try_into().ok()).map_or(0, i64::from_le_bytes);
    keys::of_resource(&format!("{fact}:{losses}"), client, name)
}

pub fn is_delayed(client: ClientId, exchange: &str) -> Option<bool> {
    note::stored(&fresh_key("delayed", client, exchange))
}

/// As it was when it was last known to be delayed.
pub fn shape(client: ClientId, exchange: &str) -> Option<Delayed> {
    note::stored(&keys::of_resource("shape", client, exchange))
}

pub fn note_delayed(client: ClientId, exchange: &Delayed) {
    note::remember(&fresh_key("delayed", client, &exchange.name), &true, TRUST_DELAYED);
    note::remember(&keys::of_resource("shape", client, &exchange.name), exchange, KEEP_SHAPE);
}

pub fn note_ordinary(client: ClientId, exchange: &str) {
    note::remember(&fresh_key("delayed", client, exchange), &false, TRUST_ORDINARY);
}

pub fn forget(client: ClientId, exchange: &str) {
    store::delete(&fresh_key("delayed", client, exchange));
    store::delete(&keys::of_resource("shape", client, exchange));
}

pub fn has_levels(client: ClientId) -> bool {
    store::get(&fresh_key("levels", client, "")).is_some()
}

pub fn note_levels(client: ClientId) {
    note::remember(&fresh_key("levels", client, ""), &(), TRUST_LEVELS);
}

fn declared_key(client: ClientId) -> String {
    format!("declared:{client}")
}

/// The latest delayed exchanges that this client has declared.
pub fn declared_by(client: ClientId) -> Vec<String> {
    note::stored(&declared_key(client)).unwrap_or_default()
}

pub fn note_declared(client: ClientId, exchange: &str) {
    let mut names = declared_by(client);
    names.retain(|name| name != exchange);
    names.insert(0, exchange.into());
    names.truncate(MOST_FOR_A_CLIENT);
    note::remember(&declared_key(client), &names, KEEP_SHAPE);
}

pub fn forget_client(client: ClientId) {
    store::delete(&declared_key(client));
}
