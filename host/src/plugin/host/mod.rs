//! What a guest can reach: one module for each import.

mod actions;
pub mod clock;
pub mod log;
mod memory;
pub mod metrics;
pub mod store;
pub mod views;
pub mod wasi;

use std::sync::Arc;

use amqplug_core::policy::{ClientInfo, PluginAction};

use super::bindings::{random, types};
use super::deadline::CallTimer;
use super::version::Version;

/// The host's side of one instance.
pub struct Host {
    version: Arc<Version>,
    pub timer: CallTimer,
    pub memory: memory::Budget,
    /// The client of the running call.
    pub client: Option<Arc<ClientInfo>>,
    /// Present during a tick.
    pub view_source: Option<Box<views::ViewSource>>,
    /// What the running call has asked for.
    pub actions: Vec<PluginAction>,
    pub wasi: wasi::Sandbox,
    /// The latest error that the guest logged. A panic hook writes its message just before the trap.
    pub last_error: Option<(std::time::Instant, String)>,
    random: fastrand::Rng,
}

impl Host {
    pub fn new(version: Arc<Version>) -> Self {
        Self {
            timer: CallTimer::new(version.code.ticker.clone(), version.spec.deadline),
            memory: memory::Budget::new(version.spec.memory),
            client: None,
            view_source: None,
            actions: Vec::new(),
            wasi: wasi::Sandbox::new(version.shared.clone()),
            last_error: None,
            random: fastrand::Rng::new(),
            version,
        }
    }
}

impl types::Host for Host {}

impl random::Host for Host {
    fn next(&mut self) -> u64 {
        self.random.u64(..)
    }
}
