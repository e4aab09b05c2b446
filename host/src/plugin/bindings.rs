//! The WIT package as Rust types.

use wasmtime::component::{ComponentType, Lower};

mod generated {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "plugin",
        imports: { "amqplug:plugin/actions": trappable },
        additional_derives: [PartialEq],
    });
}

pub use generated::Plugin as World;
pub use generated::amqplug::plugin::{actions, clock, log, metrics, random, store, types, views};
pub use generated::exports::amqplug::plugin::{channels, clients, frames, lifecycle, links, messages};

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
    pub redelivered: bool,
    #[component(name = "no-ack")]
    pub no_ack: bool,
}
