//! An in-memory stand-in for the proxy, for native unit tests.
//!
//! Each thread, and so each test, has its own log, metrics, store, clock, clients and consumers.
//! Two plugins loaded in one test share them, as two workers share a store.

pub(crate) mod host;
mod requests;

use std::time::Duration;

use self::host::with;
pub use self::requests::Request;
use crate::log::Level;
use crate::views::{ChannelMode, Consumer, ConsumerState, Holder};
use crate::{
    Client, ClientId, ConsumerRef, Direction, Field, Message, Metadata, Method, MethodEvent, Plugin, Properties, Reply,
    Subscriptions, Value,
};

/// Something that a plugin asked for through [`actions`](crate::actions).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Action {
    CancelConsumer { consumer: ConsumerRef, reason: Reply },
    ResubscribeConsumer { consumer: ConsumerRef },
    SetPrefetch { client: ClientId, channel: u16, prefetch: u16 },
    CloseChannel { client: ClientId, channel: u16, reason: Reply },
    CloseClient { client: ClientId, reason: Reply },
}

/// Configures a plugin from settings in JSON, as the proxy does.
pub fn configure<P: Plugin>(json: &str) -> Result<(P, Subscriptions), String> {
    P::configure(crate::settings::from_json(json)?)
}

/// Like [`configure`], for settings that must be good.
#[track_caller]
pub fn load<P: Plugin>(json: &str) -> P {
    configure(json).expect("the plugin refused its settings").0
}

/// Moves both clocks forward.
pub fn advance(by: Duration) {
    with(|host| host.now += by);
}

/// The lines logged since the last call.
pub fn take_log() -> Vec<(Level, String)> {
    with(|host| std::mem::take(&mut host.log))
}

/// The actions asked for since the last call.
pub fn take_actions() -> Vec<Action> {
    with(|host| std::mem::take(&mut host.actions))
}

/// The further verdicts, calls and names asked for since the last call.
pub fn take_requests() -> Vec<Request> {
    with(|host| std::mem::take(&mut host.requests))
}

/// Sets what `verdicts::resumed` says.
pub fn set_resumed(note: Option<&[u8]>) {
    with(|host| host.resumed = note.map(Vec::from));
}

/// Sets what `passwords::password` says.
pub fn set_password(password: &str) {
    with(|host| host.password = Some(password.into()));
}

/// The value of a counter, a gauge, or a histogram's `_sum` or `_count`; 0 if it was never touched.
pub fn metric(name: &str, labels: &[(&str, &str)]) -> f64 {
    with(|host| host.metrics.get(&host::series(name, labels.iter().copied())).copied().unwrap_or(0.0))
}

/// Sets what `views::is_shadow` says.
pub fn set_shadow(shadow: bool) {
    with(|host| host.shadow = shadow);
}

/// Sets what `views::current_mode` says. At first that is `Plain`.
pub fn set_mode(mode: ChannelMode) {
    with(|host| host.mode = Some(mode));
}

/// Caps the bytes of keys and values in the store.
pub fn limit_store(bytes: usize) {
    with(|host| host.store_size = Some(bytes));
}

/// The user `guest` on the vhost `/`, from 127.0.0.1. Client 1 is connected like this from the start.
pub fn client(id: ClientId) -> Client {
    Client {
        id,
        user: "guest".into(),
        vhost: "/".into(),
        address: "127.0.0.1".into(),
        port: 50_000,
        tls: false,
        properties: Vec::new(),
    }
}

/// Makes a client known to [`views`](crate::views), in place of any with its id.
pub fn connect(client: Client) {
    crate::views::clear_cache();
    with(|host| host.clients.insert(client.id, client));
}

/// An active consumer that holds nothing, on channel 1 of the client with the same id.
pub fn consumer(id: u64, queue: &str) -> Consumer {
    Consumer {
        id,
        handle: ConsumerRef { client: id, channel: 1, tag: format!("tag-{id}") },
        queue: queue.into(),
        state: ConsumerState::Active,
        prefetch: 0,
        no_ack: false,
        unacked: 0,
        settled: 0,
        stalled_for: 0,
        stream: false,
        auto_delete: false,
        exclusive: false,
        transactional: false,
        cancel_notify: true,
        not_reading: false,
    }
}

/// Replaces the consumers that [`views`](crate::views) lists.
pub fn set_consumers(consumers: impl IntoIterator<Item = Consumer>) {
    set_holders(consumers.into_iter().map(Holder::from));
}

/// The same, with what only `views::list_holders` shows.
pub fn set_holders(holders: impl IntoIterator<Item = Holder>) {
    with(|host| host.consumers = holders.into_iter().map(|holder| (holder.consumer.id, holder)).collect());
}

/// A message on channel 1 of client 1, with these headers and no other properties.
/// [`headers::get`](crate::headers::get) reads the one that was made last.
pub fn message(exchange: &str, routing_key: &str, headers: &[(&str, Value)], body: &[u8]) -> Message {
    let headers: Vec<_> = headers.iter().map(|(name, value)| Field::new(*name, value.clone())).collect();
    with(|host| host.headers.clone_from(&headers));
    Message {
        client: 1,
        channel: 1,
        exchange: exchange.into(),
        routing_key: routing_key.into(),
        size: body.len() as u64,
        metadata: Some(Metadata { properties: Properties::default(), headers }),
        body: Some(body.to_vec()),
    }
}

/// A method on its way to the broker from channel 1 of client 1. A raw one has the numbers 0.
pub fn method(method: Method) -> MethodEvent {
    let (class_id, method_id) = match method {
        Method::ExchangeDeclare(_) => (40, 10),
        Method::ExchangeDelete(_) => (40, 20),
        Method::ExchangeBind(_) => (40, 30),
        Method::ExchangeUnbind(_) => (40, 40),
        Method::QueueDeclare(_) => (50, 10),
        Method::QueueDeclareOk(_) => (50, 11),
        Method::QueueBind(_) => (50, 20),
        Method::QueuePurge(_) => (50, 30),
        Method::QueueDelete(_) => (50, 40),
        Method::QueueUnbind(_) => (50, 50),
        Method::BasicQos(_) => (60, 10),
        Method::BasicConsume(_) => (60, 20),
        Method::BasicCancel(_) => (60, 30),
        Method::BasicPublish(_) => (60, 40),
        Method::BasicReturn(_) => (60, 50),
        Method::BasicDeliver(_) => (60, 60),
        Method::BasicGet(_) => (60, 70),
        Method::BasicAck(_) => (60, 80),
        Method::BasicReject(_) => (60, 90),
        Method::BasicNack(_) => (60, 120),
        Method::Raw(_) => (0, 0),
    };
    MethodEvent { client: 1, channel: 1, direction: Direction::ToBroker, class_id, method_id, prefetch: 0, method }
}

/// An array of strings, as the `CC` header holds.
pub fn string_array(items: &[&str]) -> Value {
    Value::array(&items.iter().map(|&item| item.into()).collect::<Vec<_>>())
}
