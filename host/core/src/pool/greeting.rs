//! The server properties that clients are shown. Libraries choose behaviour by the broker's product
//! and version, and ask before they name a vhost, so the first client waits for a dial to learn them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::frame::{Table, TableBuilder, Value};
use crate::{ClientId, Core, DEFAULT_GROUP, LinkId, Policy, Upstream, Work};

#[derive(Default)]
pub struct Greeting {
    properties: Option<Arc<[u8]>>,
    /// The dial under way, and after it the link that waits for a login.
    link: Option<LinkId>,
    dialling: bool,
    waiting: Vec<ClientId>,
}

impl Greeting {
    pub fn is_known(&self) -> bool {
        self.properties.is_some()
    }

    pub fn is_awaited(&self) -> bool {
        self.dialling && !self.is_known()
    }

    /// With no broker in reach, enough for a client to go on and be told so.
    pub fn properties(&self) -> Arc<[u8]> {
        self.properties.clone().unwrap_or_else(|| {
            let capabilities = crate::link::capabilities().with("per_consumer_qos", Value::Bool(true));
            let properties = TableBuilder::default()
                .with("product", Value::Text(b"amqplug"))
                .with("version", Value::Text(env!("CARGO_PKG_VERSION").as_bytes()))
                .with("capabilities", Value::Table(capabilities.table()));
            properties.table().0.into()
        })
    }
}

impl<P: Policy> Core<P> {
    fn greeting_upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        let group = self.settings.group(DEFAULT_GROUP).or(self.settings.groups.first());
        group.into_iter().flat_map(|group| &group.upstreams).filter(|upstream| !upstream.draining.load(Relaxed))
    }

    pub(crate) fn await_greeting(&mut self, client: ClientId) {
        self.greeting.waiting.push(client);
        if !self.greeting.dialling && !self.dial_for_greeting(true) {
            self.greet_waiting();
        }
    }

    fn dial_for_greeting(&mut self, even_if_down: bool) -> bool {
        let rank = |upstream: &&Arc<Upstream>| {
            let failed_at = self.health.get(&upstream.name).and_then(|health| health.failed_at);
            (upstream.down.load(Relaxed), failed_at, upstream.links.load(Relaxed))
        };
        let upstream =
            self.greeting_upstreams().min_by_key(rank).filter(|upstream| even_if_down || !upstream.down.load(Relaxed));
        let Some(upstream) = upstream.cloned().filter(|_| !self.stopping && self.reserve_link()) else { return false };
        (self.greeting.link, self.greeting.dialling) = (Some(self.start_dial(upstream, false)), true);
        true
    }

    fn greet_waiting(&mut self) {
        self.greeting.dialling = false;
        self.work.extend(self.greeting.waiting.drain(..).map(Work::Client));
    }

    pub(crate) fn learn_greeting(&mut self, link: LinkId, properties: Table) {
        let preferred = self.greeting_upstreams().any(|upstream| Arc::ptr_eq(upstream, &self.links[link].upstream));
        if (preferred || !self.greeting.is_known()) && properties.check(self.settings.limits.table_depth.max(8)).is_ok()
        {
            self.greeting.properties = Some(properties.0.into());
        }
        self.greet_waiting();
    }

    pub(crate) fn greeting_dial_ended(&mut self, link: LinkId) {
        if self.greeting.link.take_if(|ours| *ours == link).is_some() {
            let wanted = self.greeting.is_awaited() && !self.greeting.waiting.is_empty();
            if !(wanted && self.dial_for_greeting(false)) {
                self.greet_waiting();
            }
        }
    }

    /// The link that was dialled for a greeting, if no login has used it and it suits.
    pub(super) fn take_greeting_link(&self, candidates: &[Arc<Upstream>]) -> Option<LinkId> {
        let link = self.links.get(self.greeting.link?).filter(|link| link.pool.is_none() && link.is_dialling())?;
        self.greeting.link.filter(|_| candidates.iter().any(|upstream| Arc::ptr_eq(upstream, &link.upstream)))
    }
}
