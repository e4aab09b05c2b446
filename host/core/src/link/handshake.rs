//! A link's way from its protocol header to connection.open-ok.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::{LinkState, Role};
use crate::frame::{MIN_FRAME_MAX, Method, PROTOCOL_HEADER, TableBuilder, Value};
use crate::policy::Cause;
use crate::{Core, LinkId, Policy};

/// What we ask of a broker that sets no limit.
const USUAL_FRAME_MAX: u32 = 128 * 1024;
const CAPABILITIES: [&str; 6] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "authentication_failure_close",
];

pub fn capabilities() -> TableBuilder {
    CAPABILITIES.iter().fold(TableBuilder::default(), |all, name| all.with(name, Value::Bool(true)))
}

impl<P: Policy> Core<P> {
    pub fn connected(&mut self, id: LinkId, local_address: Option<SocketAddr>) {
        if let Some(link) = self.links.get_mut(id).filter(|link| link.state == LinkState::Connecting) {
            (link.state, link.local_address) = (LinkState::AwaitingStart, local_address);
            if let Some(address) = local_address {
                link.upstream.loopback.store(address.ip().to_canonical().is_loopback(), Relaxed);
            }
            link.socket.send_bytes(&mut self.actions, PROTOCOL_HEADER);
        }
    }

    pub(super) fn link_handshake(&mut self, id: LinkId, method: Method) {
        let link = &mut self.links[id];
        match (link.state, method) {
            (LinkState::AwaitingStart, Method::ConnectionStart { properties, mechanisms, .. }) => {
                link.offers_plain = mechanisms.split(|&byte| byte == b' ').any(|mechanism| mechanism == b"PLAIN");
                link.state = LinkState::Parked;
                self.upstream_answered(id);
                self.learn_greeting(id, properties);
                self.send_login(id);
            }
            (LinkState::AwaitingTune, Method::ConnectionTune { channel_max, frame_max, heartbeat }) => {
                let Some(pool) = link.pool else { return };
                let wanted = self.settings.pool.heartbeat;
                let heartbeat = if heartbeat == 0 { wanted } else { heartbeat.min(wanted) };
                let largest = self.settings.limits.frame_size.max(USUAL_FRAME_MAX);
                let frame_max = if frame_max == 0 { largest } else { frame_max.clamp(MIN_FRAME_MAX, largest) };
                let channel_max = if channel_max == 0 { u16::MAX } else { channel_max };
                (link.state, link.channel_max, link.socket.frame_max) =
                    (LinkState::Authenticated, channel_max, frame_max);
                link.socket.start_heartbeat(heartbeat, self.now);
                link.socket.send(&mut self.actions, 0, &Method::ConnectionTuneOk { channel_max, frame_max, heartbeat });
                match self.pools[pool].login.vhost {
                    Some(_) => self.send_open(id),
                    None => self.password_accepted(id, pool),
                }
            }
            (LinkState::AwaitingOpenOk, Method::ConnectionOpenOk { .. }) => self.link_opened(id),
            _ => self.drop_link(id, &Cause::Dropped(format!("unexpected {} from the broker", method.id()))),
        }
    }

    /// Sends connection.open on a link that has both an accepted password and a vhost.
    pub(crate) fn send_open(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let vhost = link.pool.and_then(|pool| self.pools[pool].login.vhost.as_deref());
        if let Some(vhost) = vhost.filter(|_| link.state == LinkState::Authenticated) {
            link.state = LinkState::AwaitingOpenOk;
            link.socket.send(&mut self.actions, 0, &Method::ConnectionOpen { vhost, reserved: &[], flags: 0 });
        }
    }

    /// Sends start-ok on a link that has both the broker's greeting and a login.
    pub(crate) fn send_login(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let Some(pool) = link.pool.filter(|_| link.state == LinkState::Parked) else { return };
        let secret = match link.role {
            Role::Private(client) => self.census.clients[client].secret.as_ref().filter(|secret| secret.dials),
            _ => None,
        };
        let login = &self.pools[pool].login;
        let (user, password) = (&login.user[..], secret.map_or(&login.password[..], |secret| &secret.value));
        let (mechanism, response) = if link.offers_plain && !user.contains(&0) && !password.contains(&0) {
            ("PLAIN", [&[0], user, &[0], password].concat())
        } else {
            let fields =
                TableBuilder::default().with("LOGIN", Value::Text(user)).with("PASSWORD", Value::Text(password));
            ("AMQPLAIN", fields.table().0.to_vec())
        };
        let properties = TableBuilder::default()
            .with("product", Value::Text(b"amqplug"))
            .with("version", Value::Text(env!("CARGO_PKG_VERSION").as_bytes()))
            .with("connection_name", Value::Text(link.label.as_deref().unwrap_or(b"amqplug")))
            .with("capabilities", Value::Table(capabilities().table()));
        let (properties, mechanism) = (properties.table(), mechanism.as_bytes());
        (link.state, link.uses_secret) = (LinkState::AwaitingTune, secret.is_some());
        let start_ok = Method::ConnectionStartOk { properties, mechanism, response: &response, locale: b"en_US" };
        link.socket.send(&mut self.actions, 0, &start_ok);
    }
}
