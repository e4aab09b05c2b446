//! WebAssembly plugins: loading, limits, dispatch and state.
//!
//! A `Version` is one compiled file with its settings. All versions of one name have one `SharedState`,
//! which holds the store, the metrics and the log. Each worker has a `Chain` with one `Slot` per
//! plugin, and a slot runs an `Instance`, which it replaces after a fault.

mod bindings;
mod breaker;
pub mod cases;
mod chain;
mod convert;
mod deadline;
mod exposition;
mod fault;
mod host;
mod instance;
mod load;
mod shared;
mod slot;
mod spec;
mod stats;
mod version;

pub use chain::{Chain, ChainEntry};
pub use exposition::Exposition;
pub use host::clock::Clock;
pub use load::{Code, Fingerprint, Loader, compile_for_parent};
pub use shared::SharedState;
pub use slot::Slot;
pub use spec::{Mode, OnError, PluginSpec, PluginTable, Source, name_of_file, resolve};
pub use version::{Subscribed, Version};
