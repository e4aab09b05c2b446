//! The imports, with the signatures of their generated bindings.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::Action;
pub use super::requests::{broker, calls, hashes, http, names, passwords, subscription, verdicts};
use crate::log::Level;
use crate::views::{ChannelMode, Consumer, Holder};
use crate::{Client, ClientId, Field};

#[derive(Default)]
pub struct Host {
    pub now: Duration,
    pub draws: u64,
    pub log: Vec<(Level, String)>,
    pub metrics: BTreeMap<Series, f64>,
    /// Values with the time at which they expire.
    pub store: BTreeMap<String, (Vec<u8>, Duration)>,
    pub store_size: Option<usize>,
    pub clients: BTreeMap<ClientId, Client>,
    pub consumers: BTreeMap<u64, Holder>,
    pub actions: Vec<Action>,
    pub shadow: bool,
    pub mode: Option<ChannelMode>,
    pub requests: Vec<super::Request>,
    pub tickets: u64,
    pub resumed: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
    pub headers: Vec<Field>,
}

thread_local! {
    static HOST: RefCell<Host> = RefCell::new(Host { clients: [(1, super::client(1))].into(), ..Host::default() });
}

pub fn with<R>(call: impl FnOnce(&mut Host) -> R) -> R {
    HOST.with_borrow_mut(call)
}

type Series = (String, BTreeMap<String, String>);

pub fn series<'a>(name: &str, labels: impl Iterator<Item = (&'a str, &'a str)>) -> Series {
    (name.into(), labels.map(|(name, value)| (name.into(), value.into())).collect())
}

pub mod log {
    use super::{Level, with};

    pub fn write(level: Level, text: &str) {
        with(|host| host.log.push((level, text.into())));
    }
}

pub mod headers {
    use super::{Field, with};

    pub fn get(name: &str) -> Option<crate::Value> {
        with(|host| Field::find(&host.headers, name).cloned())
    }
}

pub mod metrics {
    use super::{Series, series, with};
    use crate::bindings::base::amqplug::plugin::metrics::Label;

    fn key(name: &str, labels: &[Label]) -> Series {
        series(name, labels.iter().map(|label| (label.name.as_str(), label.value.as_str())))
    }

    pub fn count(name: &str, labels: &[Label], by: u64) {
        with(|host| *host.metrics.entry(key(name, labels)).or_default() += by as f64);
    }

    pub fn gauge(name: &str, labels: &[Label], value: f64) {
        with(|host| host.metrics.insert(key(name, labels), value));
    }

    pub fn observe(name: &str, labels: &[Label], _bounds: &[f64], value: f64) {
        count(&format!("{name}_count"), labels, 1);
        with(|host| *host.metrics.entry(key(&format!("{name}_sum"), labels)).or_default() += value);
    }
}

pub mod clock {
    use super::with;

    /// 2025-01-01T00:00:00Z.
    const START: u64 = 1_735_689_600_000;

    pub fn monotonic_micros() -> u64 {
        with(|host| host.now.as_micros() as u64)
    }

    pub fn unix_millis() -> u64 {
        START + monotonic_micros() / 1000
    }
}

pub mod random {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    pub fn secure_bytes(count: u32) -> Vec<u8> {
        (0..count).map(|_| next() as u8).collect()
    }

    /// The same sequence in every run.
    pub fn next() -> u64 {
        super::with(|host| {
            host.draws += 1;
            BuildHasherDefault::<DefaultHasher>::default().hash_one(host.draws)
        })
    }
}

pub mod store {
    use super::{Duration, with};
    use crate::store::StoreError;

    pub fn get(key: &str) -> Option<Vec<u8>> {
        with(|host| host.store.get(key).filter(|(_, expiry)| *expiry > host.now).map(|(value, _)| value.clone()))
    }

    pub fn set(key: &str, value: &[u8], lifetime: Option<u64>) -> Result<(), StoreError> {
        with(|host| {
            host.store.retain(|_, (_, expiry)| *expiry > host.now);
            let others = host.store.iter().filter(|(other, _)| *other != key);
            let used: usize = others.map(|(key, (value, _))| key.len() + value.len()).sum();
            if host.store_size.is_some_and(|size| used + key.len() + value.len() > size) {
                return Err(StoreError::Full);
            }
            let expiry = lifetime.map_or(Duration::MAX, |millis| host.now + Duration::from_millis(millis));
            host.store.insert(key.into(), (value.to_vec(), expiry));
            Ok(())
        })
    }

    pub fn delete(key: &str) {
        with(|host| host.store.remove(key));
    }

    pub fn compare_and_set(
        key: &str,
        expected: Option<&[u8]>,
        value: &[u8],
        lifetime: Option<u64>,
    ) -> Result<bool, StoreError> {
        if get(key).as_deref() != expected {
            return Ok(false);
        }
        set(key, value, lifetime).map(|()| true)
    }

    pub fn add(key: &str, amount: i64, lifetime: Option<u64>) -> Result<i64, StoreError> {
        let bytes = get(key).map_or(Ok([0; 8]), |value| value.try_into().map_err(|_| StoreError::NotANumber))?;
        let sum = i64::from_le_bytes(bytes).saturating_add(amount);
        set(key, &sum.to_le_bytes(), lifetime).map(|()| sum)
    }
}

pub mod views {
    use std::ops::Bound::{Excluded, Unbounded};

    use super::{Client, ClientId, Consumer, Holder, with};
    use crate::views::{ChannelMode, ConsumerQuery, PAGE};

    pub fn is_shadow() -> bool {
        with(|host| host.shadow)
    }

    pub fn broker_vhost(id: ClientId) -> Option<String> {
        find_client(id).map(|client| client.vhost)
    }

    pub fn current_mode() -> ChannelMode {
        with(|host| host.mode.unwrap_or(ChannelMode::Plain))
    }

    pub fn find_client(id: ClientId) -> Option<Client> {
        with(|host| host.clients.get(&id).cloned())
    }

    pub fn list_clients(after: ClientId, limit: u32) -> Vec<Client> {
        with(|host| {
            let later = host.clients.range((Excluded(after), Unbounded));
            later.take(limit.min(PAGE) as usize).map(|(_, client)| client.clone()).collect()
        })
    }

    pub fn list_consumers(query: ConsumerQuery) -> Vec<Consumer> {
        page(query, false).into_iter().map(|holder| holder.consumer).collect()
    }

    pub fn list_holders(query: ConsumerQuery) -> Vec<Holder> {
        page(query, true)
    }

    fn page(query: ConsumerQuery, all_holders: bool) -> Vec<Holder> {
        let is_past = |it: &Holder, limit: Option<u64>| limit.is_some_and(|limit| it.consumer.stalled_for >= limit);
        with(|host| {
            (host.consumers.range((Excluded(query.after), Unbounded)).map(|(_, holder)| holder))
                .filter(|it| all_holders || it.consuming)
                .filter(|it| is_past(it, query.stalled_for.or(Some(0))) || (all_holders && is_past(it, it.timeout)))
                .filter(|it| query.state.is_none_or(|state| it.consumer.state == state))
                .take(query.limit.min(PAGE) as usize)
                .cloned()
                .collect()
        })
    }
}

pub mod actions {
    use super::{Action, ClientId, with};
    use crate::{ConsumerRef, Reply};

    fn record(action: Action) {
        with(|host| host.actions.push(action));
    }

    pub fn cancel_consumer(consumer: &ConsumerRef, reason: &Reply) {
        record(Action::CancelConsumer { consumer: consumer.clone(), reason: reason.clone() });
    }

    pub fn resubscribe_consumer(consumer: &ConsumerRef) {
        record(Action::ResubscribeConsumer { consumer: consumer.clone() });
    }

    pub fn set_prefetch(client: ClientId, channel: u16, prefetch: u16) {
        record(Action::SetPrefetch { client, channel, prefetch });
    }

    pub fn close_channel(client: ClientId, channel: u16, reason: &Reply) {
        record(Action::CloseChannel { client, channel, reason: reason.clone() });
    }

    pub fn close_client(client: ClientId, reason: &Reply) {
        record(Action::CloseClient { client, reason: reason.clone() });
    }
}
