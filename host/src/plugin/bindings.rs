//! The WIT package as Rust types.

use wasmtime::component::{ComponentType, Lower};

mod generated {
    wasmtime::component::bindgen!({
        path: "wit",
        inline: "package amqplug:host; world all { include amqplug:plugin/plugin@0.1.0; export amqplug:plugin/outages@0.1.0;
                export amqplug:plugin/outcomes@0.1.0;
                export amqplug:plugin/results@0.1.0;
                import amqplug:plugin/verdicts@0.1.0;
                import amqplug:plugin/batch-verdicts@0.1.0;
                import amqplug:plugin/headers@0.1.0;
                import amqplug:plugin/subscription@0.1.0;
                import amqplug:plugin/broker@0.1.0;
                import amqplug:plugin/http@0.1.0;
                import amqplug:plugin/hashes@0.1.0;
                import amqplug:plugin/names@0.1.0;
                import amqplug:plugin/passwords@0.1.0;
            }",
        imports: {
            "amqplug:plugin/actions": trappable,
            "amqplug:plugin/verdicts": trappable,
            "amqplug:plugin/calls": trappable,
            "amqplug:plugin/broker": trappable,
            "amqplug:plugin/http.send": trappable,
            "amqplug:plugin/hashes.verify": trappable,
            "amqplug:plugin/names": trappable,
            "amqplug:plugin/subscription": trappable,
            "amqplug:plugin/random.secure-bytes": trappable,
        },
        additional_derives: [PartialEq],
    });
}

pub use generated::All as World;
pub use generated::amqplug::plugin::{
    actions, batch_verdicts, broker, calls, clock, hashes, headers, http, log, metrics, names, passwords, random,
    store, subscription, types, verdicts, views,
};
pub use generated::exports::amqplug::plugin::{
    channels, clients, frames, lifecycle, links, messages, outages, outcomes,
};

pub const PACKAGE: &str = "amqplug:plugin";
pub const VERSION: &str = "0.1.0";

/// `messages.message`, borrowed: the generated type would cost allocations for each message.
#[derive(ComponentType, Lower)]
#[component(record)]
pub struct Message<'a> {
    pub client: u64,
    pub channel: u16,
    pub exchange: &'a str,
    #[component(name = "routing-key")]
    pub routing_key: &'a str,
    pub size: u64,
    pub metadata: Option<&'a messages::Metadata>,
    pub body: Option<&'a [u8]>,
}

/// `messages.delivery`, borrowed.
#[derive(ComponentType, Lower)]
#[component(record)]
pub struct Delivery<'a> {
    pub queue: &'a str,
    #[component(name = "consumer-tag")]
    pub consumer_tag: Option<&'a str>,
    #[component(name = "delivery-tag")]
    pub delivery_tag: u64,
    pub redelivered: bool,
    #[component(name = "no-ack")]
    pub no_ack: bool,
}

/// `screening.packed-route`.
#[derive(ComponentType, Lower)]
#[component(record)]
pub struct PackedRoute {
    #[component(name = "exchange-length")]
    exchange_length: u8,
    #[component(name = "routing-key-length")]
    routing_key_length: u8,
    words: (u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64),
}

impl PackedRoute {
    /// None if the names do not fit.
    #[inline]
    pub fn new(exchange: &str, routing_key: &str) -> Option<Self> {
        let mut words = [[0; 8]; 11];
        let (first, rest) = words.as_flattened_mut().split_at_mut_checked(exchange.len())?;
        first.copy_from_slice(exchange.as_bytes());
        rest.get_mut(..routing_key.len())?.copy_from_slice(routing_key.as_bytes());
        Some(Self {
            exchange_length: exchange.len() as u8,
            routing_key_length: routing_key.len() as u8,
            words: words.map(u64::from_le_bytes).into(),
        })
    }
}
