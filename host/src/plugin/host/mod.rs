//! What a guest can reach: one module for each import.

mod actions;
pub mod batch;
mod calls;
pub mod clock;
mod headers;
pub mod log;
mod memory;
pub mod metrics;
mod names;
mod store;
mod verdicts;
pub mod views;
pub mod wasi;

use std::sync::Arc;
use std::time::Duration;

use amqplug_core::policy::{ChannelMode, ClientInfo, PluginAction};

use super::bindings::{random, subscription, types};
use super::deadline::CallTimer;
use super::effects::Requests;
use super::fault::Fault;
use super::scope::Audience;
use super::subscribed_routes::SubscribedRoutes;
use super::version::Version;

const LONGEST_NOTE: usize = 64 << 10;
const MOST_REQUESTS: usize = 1024;
const MOST_RANDOM_BYTES: u32 = 64 << 10;

/// The host's side of one instance.
pub struct Host {
    version: Arc<Version>,
    pub timer: CallTimer,
    pub memory: memory::Budget,
    /// The client of the running call.
    pub client: Option<Arc<ClientInfo>>,
    /// Of the running call's channel, if it is about a message.
    pub mode: ChannelMode,
    /// Present during a tick.
    pub view_source: Option<Box<views::ViewSource>>,
    /// Whom the views show.
    pub audience: Audience,
    /// Its version may yet be refused, so its writes to the store go to a draft.
    pub is_on_trial: bool,
    /// Present during `configure`.
    pub routes: Option<SubscribedRoutes>,
    /// What the running call has asked for.
    pub actions: Vec<PluginAction>,
    pub requests: Option<Box<Requests>>,
    pub batch: batch::Taken,
    /// None if the plugin does not import them.
    headers: Option<headers::HeaderTables>,
    /// The note with which the running call's event was resumed.
    pub resumed: Option<Vec<u8>>,
    /// During a login, if the plugin may read it.
    pub password: Option<Vec<u8>>,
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
            mode: ChannelMode::Plain,
            view_source: None,
            audience: Audience::default(),
            is_on_trial: false,
            routes: None,
            actions: Vec::new(),
            requests: None,
            batch: batch::Taken::default(),
            headers: version.code.imports_interface("headers").then(Default::default),
            resumed: None,
            password: None,
            wasi: wasi::Sandbox::new(version.clone()),
            last_error: None,
            // With a manual clock everything is to repeat.
            random: if let clock::Clock::Running(_) = version.shared.clock {
                fastrand::Rng::new()
            } else {
                fastrand::Rng::with_seed(0)
            },
            version,
        }
    }

    #[inline]
    pub fn start_call(
        &mut self,
        limit: Duration,
        client: Option<&Arc<ClientInfo>>,
        mode: ChannelMode,
        resumed: Option<Vec<u8>>,
    ) {
        (self.timer.limit, self.mode, self.resumed) = (limit, mode, resumed);
        if self.client.as_ref().map(Arc::as_ptr) != client.map(Arc::as_ptr) {
            self.client = client.cloned();
        }
    }

    /// For one more request, with this note and this many further bytes.
    fn requests(&mut self, note: &[u8], bytes: usize) -> Result<&mut Requests, Fault> {
        let requests = self.requests.get_or_insert_default();
        requests.bytes += (note.len() + bytes) as u64;
        if note.len() > LONGEST_NOTE {
            Err(Fault::invalid("a note is longer than 64 KiB"))
        } else if requests.calls.len() + requests.resumes.len() >= MOST_REQUESTS {
            Err(Fault::invalid(format_args!("more than {MOST_REQUESTS} calls and resumes at once")))
        } else if requests.bytes > self.version.spec.memory {
            Err(Fault::invalid("its calls are larger than its memory"))
        } else {
            Ok(requests)
        }
    }
}

impl types::Host for Host {}

impl subscription::Host for Host {
    fn add_route(&mut self, exchange: String, routing_key: String) -> wasmtime::Result<()> {
        let routes =
            self.routes.as_mut().ok_or_else(|| Fault::invalid("subscription.add-route works only during configure"))?;
        Ok(routes.add(exchange, routing_key)?)
    }
}

impl random::Host for Host {
    fn next(&mut self) -> u64 {
        self.random.u64(..)
    }

    fn secure_bytes(&mut self, count: u32) -> wasmtime::Result<Vec<u8>> {
        if count > MOST_RANDOM_BYTES {
            return Err(Fault::invalid("more than 64 KiB of random bytes at once").into());
        }
        let mut bytes = vec![0; count as usize];
        crate::crypto::provider()
            .secure_random
            .fill(&mut bytes)
            .map_err(|_| Fault::invalid("the system has no random numbers"))?;
        Ok(bytes)
    }
}
