//! The server properties that clients are shown. Libraries choose behaviour by the broker's product
//! and version, and ask before they name a vhost, so the first client waits for a dial to learn them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::context::Context;
use crate::frame::{Table, TableBuilder, Value};
use crate::id::{ClientId, LinkId, Task};
use crate::rabbitmq;
use crate::settings::{DEFAULT_GROUP, Settings};
use crate::upstream::Upstream;

#[derive(Default)]
pub struct ServerProperties {
    known: Option<Arc<[u8]>>,
    /// The dial under way, and after it the link that waits for a login.
    link: Option<LinkId>,
    is_dialling: bool,
    waiting: Vec<ClientId>,
}

impl ServerProperties {
    /// The upstreams whose properties are wanted.
    pub fn sources(settings: &Settings) -> impl Iterator<Item = &Arc<Upstream>> {
        let group = settings.group(DEFAULT_GROUP).or(settings.groups.first());
        group.into_iter().flat_map(|group| &group.upstreams).filter(|upstream| !upstream.draining.load(Relaxed))
    }

    pub fn are_known(&self) -> bool {
        self.known.is_some()
    }

    pub fn are_coming(&self) -> bool {
        self.is_dialling && !self.are_known()
    }

    /// With no broker in reach, enough for a client to go on and be told so.
    pub fn table(&self) -> Arc<[u8]> {
        self.known.clone().unwrap_or_else(|| {
            let capabilities = rabbitmq::server_capabilities();
            let properties = TableBuilder::default()
                .with("product", Value::Text(b"amqplug"))
                .with("version", Value::Text(env!("CARGO_PKG_VERSION").as_bytes()))
                .with("capabilities", Value::Table(capabilities.table()));
            properties.table().0.into()
        })
    }

    pub fn link(&self) -> Option<LinkId> {
        self.link
    }

    /// True if a dial is needed.
    pub fn wait(&mut self, client: ClientId) -> bool {
        self.waiting.push(client);
        !self.is_dialling
    }

    /// With None, those who wait go on without a broker's properties.
    pub fn wait_for(&mut self, dial: Option<LinkId>, cx: &mut Context) {
        self.link = dial.or(self.link);
        self.is_dialling = dial.is_some();
        if !self.is_dialling {
            self.waiting.drain(..).for_each(|client| cx.schedule(Task::Client(client)));
        }
    }

    pub fn learn(&mut self, properties: Table, from: &Arc<Upstream>, cx: &mut Context) {
        let is_wanted = !self.are_known() || Self::sources(&cx.settings).any(|source| Arc::ptr_eq(source, from));
        if is_wanted && properties.check(cx.limits().table_depth.max(8)).is_ok() {
            self.known = Some(properties.0.into());
        }
        self.wait_for(None, cx);
    }

    /// None if the link was another. Otherwise whether anyone waits for a second dial.
    pub fn link_ended(&mut self, link: LinkId) -> Option<bool> {
        self.link.take_if(|ours| *ours == link).map(|_| self.are_coming() && !self.waiting.is_empty())
    }
}
