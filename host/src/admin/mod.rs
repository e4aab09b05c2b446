//! Everything around the workers: start-up, signals, health, metrics and the control socket.
//!
//! It all runs on the main thread, so none of it can hold up traffic.

mod advice;
mod brokers;
mod console;
pub mod control;
pub mod cutover;
pub mod events;
mod http;
mod lifecycle;
mod metrics;
pub mod overview;
pub mod plugins;
mod predecessors;
mod proxy;
mod readiness;
pub mod rebalance;
mod recent;
pub mod recording;
mod service;
mod sockets;
pub mod status;
mod successors;
pub mod tap;
mod tls;
mod traffic;
mod verifier;

pub use lifecycle::{check, probe_upstreams, serve};

/// How long an accept loop sleeps after an error, which usually means that descriptors have run out.
const ACCEPT_PAUSE: std::time::Duration = std::time::Duration::from_millis(100);
/// The status and the metrics are wanted most when a worker is stuck, so they then go without its part.
const WORKER_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);
