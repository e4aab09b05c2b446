//! Everything around the workers: start-up, signals, health, metrics and the control socket.
//!
//! It all runs on the main thread, so none of it can hold up traffic.

mod brokers;
pub mod control;
mod http;
mod lifecycle;
mod metrics;
pub mod plugins;
mod proxy;
mod readiness;
pub mod recording;
mod sockets;
pub mod status;
mod successors;
pub mod tap;
mod tls;
mod verifier;

pub use lifecycle::{check, serve};

/// How long an accept loop sleeps after an error, which usually means that descriptors have run out.
const ACCEPT_PAUSE: std::time::Duration = std::time::Duration::from_millis(100);
