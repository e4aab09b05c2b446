//! Read-only views of the calling worker's clients and consumers.

use std::cell::RefCell;
use std::rc::Rc;

pub use crate::bindings::base::amqplug::plugin::views::{ChannelMode, Consumer, ConsumerQuery, ConsumerState, Holder};
use crate::{Client, ClientId, Field, Value, host};

/// The most entries that one call of [`list_clients`] or [`list_consumers`] returns.
pub const PAGE: u32 = 256;

/// Together these keep the cache of clients near 2 MiB at worst.
const CACHE_SLOTS: u64 = 1024;
const LARGEST_CACHED: usize = 2048;

thread_local! {
    static CACHE: RefCell<Vec<Option<Rc<Client>>>> = const { RefCell::new(Vec::new()) };
    /// The last client that was too large for the cache, and the costliest to look up again.
    static LARGE: RefCell<Option<Rc<Client>>> = const { RefCell::new(None) };
}

/// Who a client is. The answer is cached, so this is cheap enough to call for every message,
/// and may describe a client that has since left.
///
/// During `tick` it finds any client of this worker; during other calls, the client of that event.
pub fn client(id: ClientId) -> Option<Rc<Client>> {
    CACHE.with_borrow_mut(|cache| {
        if cache.is_empty() {
            cache.resize(CACHE_SLOTS as usize, None);
        }
        // Ids are never reused, so an entry cannot go stale.
        let slot = &mut cache[(id % CACHE_SLOTS) as usize];
        if let Some(client) = slot.as_ref().filter(|client| client.id == id) {
            return Some(client.clone());
        }
        if let Some(client) = LARGE.with_borrow(Clone::clone).filter(|client| client.id == id) {
            return Some(client);
        }
        let client = Rc::new(host::views::find_client(id)?);
        if client.user.len() + client.properties.iter().map(heap_size).sum::<usize>() <= LARGEST_CACHED {
            *slot = Some(client.clone());
        } else {
            LARGE.set(Some(client.clone()));
        }
        Some(client)
    })
}

fn heap_size(field: &Field) -> usize {
    let value = match &field.value {
        Value::Text(text) => text.len(),
        Value::Bytes(bytes) | Value::Raw(bytes) => bytes.len(),
        _ => 0,
    };
    size_of::<Field>() + field.name.len() + value
}

#[cfg(not(target_arch = "wasm32"))]
pub(crate) fn clear_cache() {
    CACHE.take();
    LARGE.take();
}

/// Up to `limit` clients with ids above `after`, in order. Empty outside `tick`.
pub fn list_clients(after: ClientId, limit: u32) -> Vec<Client> {
    host::views::list_clients(after, limit)
}

/// One page of consumers, in order of id. Empty outside `tick`.
pub fn list_consumers(query: ConsumerQuery) -> Vec<Consumer> {
    host::views::list_consumers(query)
}

/// Like [`list_consumers`], with whatever else holds deliveries. One that has been stalled for its own timeout
/// passes `stalled_for` too.
pub fn list_holders(query: ConsumerQuery) -> Vec<Holder> {
    host::views::list_holders(query)
}

/// A consumer with no timeout of its own, on a queue that does not expire.
impl From<Consumer> for Holder {
    fn from(consumer: Consumer) -> Self {
        Self { consumer, consuming: true, timeout: None, expires: false }
    }
}

/// Whether the plugin's verdicts and actions are only counted and logged. An instance keeps its mode.
pub fn is_shadow() -> bool {
    host::views::is_shadow()
}

/// The vhost that a client is in at the broker, which [`names`](crate::names) may have changed.
pub fn broker_vhost(id: ClientId) -> Option<String> {
    host::views::broker_vhost(id)
}

/// Of the channel that the current publish or delivery is on.
pub fn current_mode() -> ChannelMode {
    host::views::current_mode()
}

impl Default for ConsumerQuery {
    /// The first full page of all consumers.
    fn default() -> Self {
        Self { after: 0, limit: PAGE, stalled_for: None, state: None }
    }
}
