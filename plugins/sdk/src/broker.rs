//! Calls to the broker under a client's login. The plugin's table needs `grant = ["broker"]`.
//!
//! A plugin's calls for one client run in order, and no plugin sees them. After a lost link they are
//! made again until their timeout, so a publish can arrive twice.

pub use crate::bindings::base::amqplug::plugin::broker::{Binding, Exchange, Publication, Queue};
use crate::calls::{Context, Disposition};
use crate::{Field, Value, host};

impl Publication {
    pub fn new(exchange: impl Into<String>, routing_key: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self { copy: false, body: Some(body.into()), ..Self::copy(exchange, routing_key) }
    }

    /// Of the current message, byte for byte: the one being judged, a kept one, or a fetched one.
    pub fn copy(exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            mandatory: false,
            copy: true,
            properties: None,
            set_headers: Vec::new(),
            remove_headers: Vec::new(),
            body: None,
        }
    }

    /// It fails with `Returned` if no queue takes it.
    pub fn mandatory(self) -> Self {
        Self { mandatory: true, ..self }
    }

    pub fn set_header(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.set_headers.push(Field::new(name, value));
        self
    }
}

impl Exchange {
    pub fn durable(name: impl Into<String>, kind: impl Into<String>) -> Self {
        let (name, kind) = (name.into(), kind.into());
        Self { name, kind, passive: false, durable: true, auto_delete: false, internal: false, arguments: Vec::new() }
    }
}

impl Queue {
    pub fn durable(name: impl Into<String>) -> Self {
        Self { name: name.into(), passive: false, durable: true, auto_delete: false, arguments: Vec::new() }
    }
}

/// Its result is the broker's confirm.
pub fn publish(context: &Context, message: &Publication) {
    host::broker::publish(context, message);
}

pub fn declare_exchange(context: &Context, exchange: &Exchange) {
    host::broker::declare_exchange(context, exchange);
}

pub fn declare_queue(context: &Context, queue: &Queue) {
    host::broker::declare_queue(context, queue);
}

pub fn bind_queue(context: &Context, binding: &Binding) {
    host::broker::bind_queue(context, binding);
}

pub fn bind_exchange(context: &Context, binding: &Binding) {
    host::broker::bind_exchange(context, binding);
}

/// The message is requeued unless [`settle`] follows within this call's timeout.
pub fn get(context: &Context, queue: &str) {
    host::broker::get(context, queue);
}

pub fn settle(context: &Context, receipt: u64, disposition: Disposition) {
    host::broker::settle(context, receipt, disposition);
}
