//! The protocol core of amqplug. Bytes, events and the time go in; bytes, actions and a deadline come out.
//!
//! **This crate is internal to amqplug.** Its API changes without notice, in any release.
//!
//! `docs/architecture.md` in the repository shows how the modules fit together.

pub mod batch;
mod buffer;
mod caller;
mod channel;
mod charge;
mod client;
mod clients;
mod close_reason;
mod context;
mod core;
pub mod cutover;
mod fingerprint;
pub mod frame;
mod header_edit;
pub mod history;
mod id;
mod inspect;
mod journal;
mod lazy;
mod ledger;
mod link;
mod loss_log;
mod memory;
mod message;
mod metrics;
pub mod names;
pub mod policy;
mod pool;
mod rabbitmq;
mod recovery;
pub mod report;
mod returns;
mod session;
mod settings;
mod shared;
#[cfg(test)]
mod sim;
mod socket;
mod steps;
mod survey;
mod tap;
#[cfg(test)]
mod testing;
mod timers;
pub mod traffic;
mod turns;
mod upstream;

pub use charge::{Charge, StateCharge};
pub use clients::Clients;
pub use header_edit::HeaderEdit;
pub use id::{ClientId, Endpoint, LinkId, Time};
pub use metrics::Metrics;
pub use policy::{Hooks, Peer};
pub use settings::*;
pub use shared::Shared;
pub use socket::Action;
pub use tap::Tapped;
pub use upstream::Upstream;

pub use crate::core::{Core, Policy};
