//! Write amqplug plugins in Rust.
//!
//! Implement [`Plugin`] and the traits for the events you want, and name them in [`export!`].
//! Build as a `cdylib` for `wasm32-unknown-unknown`. On any other target the proxy is replaced by
//! the stand-in in `testing`, so `cargo test` works as usual.
//!
//! ```
//! use amqplug_sdk::{Message, MessageParts, MessageVerdict, Messages, Plugin, Subscriptions};
//!
//! #[derive(serde::Deserialize)]
//! struct RequireHeader {
//!     header: String,
//! }
//!
//! impl Plugin for RequireHeader {
//!     type Settings = Self;
//!
//!     fn configure(settings: Self) -> Result<(Self, Subscriptions), String> {
//!         Ok((settings, Subscriptions::new().publishes(MessageParts::PROPERTIES)))
//!     }
//! }
//!
//! impl Messages for RequireHeader {
//!     fn on_publish(&mut self, message: Message) -> MessageVerdict {
//!         match message.header(&self.header) {
//!             Some(_) => MessageVerdict::Forward,
//!             None => MessageVerdict::reject(406, format!("the header {} is missing", self.header)),
//!         }
//!     }
//! }
//!
//! amqplug_sdk::export!(RequireHeader: Messages);
//! ```
//!
//! The event and verdict types are generated from the WIT package, whose records and variants never change.

pub mod actions;
pub mod broker;
pub mod calls;
pub mod clock;
pub mod hashes;
pub mod headers;
pub mod http;
pub mod log;
pub mod metrics;
pub mod names;
pub mod outages;
pub mod outcomes;
pub mod passwords;
pub mod random;
pub mod settings;
pub mod store;
pub mod subscription;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
pub mod verdicts;
pub mod views;

mod batch;
#[doc(hidden)]
pub mod bindings;
#[doc(hidden)]
pub mod export;
mod message;
mod plugin;
mod subscriptions;
mod value;

#[cfg(target_arch = "wasm32")]
use bindings::base::amqplug::plugin as host;
#[cfg(not(target_arch = "wasm32"))]
use testing::host;

pub use bindings::base::amqplug::plugin::types::{
    Client, ClientId, ConsumerRef, Direction, Field, Millis, Reply, Value,
};
pub use bindings::base::exports::amqplug::plugin::lifecycle::{MessageParts, MethodFilter, Subscriptions};
pub use bindings::channels::exports::amqplug::plugin::channels::{
    CancelEvent, CancelVerdict, ChannelState, CloseEvent, CloseOrigin, CloseVerdict,
};
pub use bindings::clients::exports::amqplug::plugin::clients::LoginVerdict;
pub use bindings::frames::exports::amqplug::plugin::frames::{
    Binding, Consume, Deliver, ExchangeDeclare, ExchangeDelete, Get, Method, MethodEvent, MethodVerdict, Publish, Qos,
    QueueDeclare, QueueDeclareOk, QueueDelete, Returned, Settlement,
};
pub use bindings::links::exports::amqplug::plugin::links::{
    Cause, DialFailure, DialPlan, DialVerdict, Exposure, Loss, Recovery, Restoration,
};
pub use bindings::messages::exports::amqplug::plugin::messages::{
    Change, Delivery, Message, MessageVerdict, Metadata, Properties, Rejection,
};
pub use plugin::{Channels, Clients, Frames, Links, Messages, Outages, Outcomes, Plugin, Results};
