//! WebAssembly plugins: loading, limits, dispatch and state.
//!
//! A `Version` is one compiled file with its settings. All versions of one name have one `SharedState`,
//! which holds the store, the metrics and the log. Each worker has a `Chain` with one `Slot` per
//! plugin, and a slot runs an `Instance`, which it replaces after a fault.

mod bindings;
mod breaker;
mod callout;
pub mod cases;
mod chain;
mod context;
mod convert;
mod deadline;
mod effects;
mod encoded;
mod exposition;
mod fault;
mod grants;
mod hashing;
mod host;
mod https;
mod instance;
mod load;
pub mod order;
pub mod recording;
mod scope;
mod secrets;
mod shared;
mod slot;
mod source;
mod spec;
mod stats;
mod store;
mod subscribed_routes;
mod version;

pub use chain::{Chain, ChainEntry};
pub use exposition::Exposition;
pub use grants::{Grant, HttpTable, Origin};
pub use host::clock::Clock;
pub use load::{Code, Fingerprint, Loader, compile_for_parent, current_digest};
pub use scope::Scope;
pub use secrets::{Files, Secret, Secrets};
pub use shared::SharedState;
pub use slot::Slot;
pub use source::{Pin, Source, name_of_file};
pub use spec::{Mode, OnError, PluginSpec, PluginTable, resolve};
pub use store::Snapshot;
pub use version::{Settings, Subscribed, Version};
