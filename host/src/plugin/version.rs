//! One compiled file with its settings, and what it subscribes to.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amqplug_core::frame::MethodId;
use amqplug_core::policy::{Direction, Interests};
use anyhow::{Result, bail, ensure};

use super::bindings::lifecycle::{MessageParts, Subscriptions};
use super::bindings::types;
use super::callout::HttpClient;
use super::convert::span;
use super::host::log::Log;
use super::load::Code;
use super::secrets::Mask;
use super::shared::{SharedState, lock};
use super::spec::{PluginSpec, to_json};
use super::store::Draft;
use super::subscribed_routes::SubscribedRoutes;

const MIN_TICK: Duration = Duration::from_millis(10);
const MAX_METHOD_FILTERS: usize = 256;

/// What `configure` is given. It holds the secrets, so it cannot be printed.
#[derive(Clone)]
pub struct Settings {
    pub(super) json: String,
    pub(super) mask: Mask,
}

impl Settings {
    /// Reads the files and the secrets.
    pub fn of(spec: &PluginSpec) -> Result<Self> {
        let mut settings = to_json(&spec.config.clone().into());
        spec.files.fill_in(&mut settings)?;
        let mask = spec.secrets.fill_in(&mut settings)?;
        Ok(Self { json: settings.to_string(), mask })
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        self.json == other.json
    }
}

pub struct Version {
    pub spec: PluginSpec,
    pub settings: Settings,
    pub code: Arc<Code>,
    pub shared: Arc<SharedState>,
    pub(super) log: Log,
    pub(super) http: Arc<HttpClient>,
    /// Rises with each version of its name.
    pub(super) serial: u64,
    pub(super) draft: Mutex<Draft>,
}

impl Version {
    pub fn new(spec: PluginSpec, settings: Settings, code: Arc<Code>, shared: Arc<SharedState>) -> Arc<Self> {
        let log = Log::new(shared.sink.clone(), settings.mask.clone());
        let http = HttpClient::new(&spec.http);
        Arc::new(Self {
            http,
            serial: shared.next_serial(),
            draft: Mutex::default(),
            log,
            spec,
            settings,
            code,
            shared,
        })
    }

    /// Once nothing can stop it from running, what it wrote while it was configured goes into the store.
    pub fn accept(&self) {
        let draft = std::mem::take(&mut *lock(&self.draft));
        draft.commit(&mut lock(&self.shared.store), self.shared.clock.now());
    }
}

/// Checked subscriptions.
#[derive(Clone, Debug)]
pub struct Subscribed {
    pub(super) clients: bool,
    pub(super) frames: Interests,
    pub(super) publishes: Option<MessageParts>,
    pub(super) routes: SubscribedRoutes,
    pub(super) takes_batches: bool,
    pub(super) deliveries: Option<MessageParts>,
    pub(super) closes: bool,
    pub(super) cancels: bool,
    pub links: bool,
    pub(super) outages: bool,
    pub(super) tick: Option<Duration>,
}

impl Subscribed {
    pub(super) fn check(wanted: Subscriptions, routes: SubscribedRoutes, code: &Code) -> Result<Self> {
        let Subscriptions { clients, methods, publishes, deliveries, closes, cancels, links, tick_every } = wanted;
        for (subscription, is_wanted, interface) in [
            ("clients", clients, "clients"),
            ("methods", !methods.is_empty(), "frames"),
            ("publishes", publishes.is_some(), "messages"),
            ("deliveries", deliveries.is_some(), "messages"),
            ("closes", closes, "channels"),
            ("cancels", cancels, "channels"),
            ("links", links, "links"),
        ] {
            if is_wanted && !code.exports.contains(&interface) {
                bail!("it subscribes to {subscription} but does not export the interface {interface}");
            }
        }
        ensure!(publishes.is_some() || routes.is_everything(), "it adds routes but does not subscribe to publishes");
        let tick = tick_every.map(span);
        ensure!(tick.is_none_or(|every| every >= MIN_TICK), "its tick-every is under {MIN_TICK:?}");
        ensure!(methods.len() <= MAX_METHOD_FILTERS, "it has more than {MAX_METHOD_FILTERS} method filters");
        let methods = methods.iter().map(|filter| {
            let direction = match filter.direction {
                types::Direction::ToBroker => Direction::ToBroker,
                types::Direction::ToClient => Direction::ToClient,
            };
            (direction, MethodId(filter.class_id, filter.method_id))
        });
        let frames = Interests {
            logins: clients,
            publishes: publishes.is_some(),
            deliveries: deliveries.is_some(),
            methods: methods.collect(),
        };
        let outages = links && code.exports.contains(&"outages");
        let takes_batches =
            code.exports.contains(&"batches") && publishes.is_some_and(|parts| !parts.properties && !parts.body);
        Ok(Self {
            clients,
            frames,
            publishes,
            routes,
            takes_batches,
            deliveries,
            closes,
            cancels,
            links,
            outages,
            tick,
        })
    }

    pub(super) fn wants_bodies(&self) -> bool {
        [self.publishes, self.deliveries].iter().flatten().any(|parts| parts.body)
    }

    /// One entry for each subscription, for people.
    pub fn describe(&self) -> Vec<String> {
        let flags =
            [("clients", self.clients), ("closes", self.closes), ("cancels", self.cancels), ("links", self.links)];
        let mut entries: Vec<_> = flags.iter().filter(|(_, on)| *on).map(|(name, _)| name.to_string()).collect();
        let messages =
            [("publishes", self.publishes, self.routes.describe()), ("deliveries", self.deliveries, String::new())];
        for (name, parts, routes) in messages {
            entries.extend(parts.map(|parts| match (parts.properties, parts.body) {
                (false, false) => format!("{name}{routes}"),
                (true, false) => format!("{name} with properties{routes}"),
                (false, true) => format!("{name} with body{routes}"),
                (true, true) => format!("{name} with properties and body{routes}"),
            }));
        }
        entries.extend(self.frames.methods.iter().map(|&(direction, id)| {
            let target = if direction == Direction::ToBroker { "broker" } else { "client" };
            match id {
                MethodId(0, 0) => format!("all methods to {target}"),
                MethodId(class, 0) => format!("class {class} to {target}"),
                id => format!("{id} to {target}"),
            }
        }));
        entries.extend(self.tick.map(|every| format!("tick every {}", humantime::format_duration(every))));
        entries
    }
}
