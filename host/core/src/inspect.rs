//! Reports and the tap, for operators.

use super::client::{Client, Phase};
use super::link::{Class, Lane, Link, LinkState, Owner, Role};
use super::policy::{ConsumerQuery, Direction};
use super::report::{ClientReport, ConsumerReport, LaneReport, LinkReport, Tapped};
use super::{ClientId, Core, Policy};
use crate::frame::MethodId;

/// What the tap keeps between two calls of `take_tapped`.
const MOST_TAPPED_FRAMES: usize = 4096;
const MOST_TAPPED_BYTES: usize = 1024 * 1024;

#[derive(Default)]
pub(super) struct TapBuffer {
    frames: Vec<Tapped>,
    bytes: usize,
    dropped: u64,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl<P: Policy> Core<P> {
    /// The connected clients with ids above `after`, in order.
    pub fn client_reports(&self, after: u64, limit: usize) -> Vec<ClientReport> {
        self.census
            .after(after)
            .filter(|client| client.connected)
            .take(limit)
            .map(|client| self.client_report(client))
            .collect()
    }

    fn client_report(&self, client: &Client) -> ClientReport {
        let state = match client.phase {
            Phase::Handshake => "handshake",
            Phase::Open if client.recovery.is_some() => "recovering",
            Phase::Open if client.blocked => "blocked",
            Phase::Open => "open",
            _ => "closing",
        };
        let info = &client.info;
        ClientReport {
            id: info.id,
            address: info.peer.address.map_or_else(|| "unix".into(), |address| address.to_string()),
            user: info.user.to_string(),
            vhost: info.vhost.to_string(),
            name: client.name().map(text),
            product: client.property("product").map(text),
            state: state.into(),
            tls: info.peer.tls,
            age_seconds: (self.now - client.since).as_secs(),
            channels: client.channels.len(),
            consumers: client.channels.iter().map(|&(_, channel)| self.census.channels[channel].consumers.len()).sum(),
            private_link: client.private.map(|link| self.links[link].serial),
            published: client.published,
            delivered: client.delivered,
            buffered_bytes: client.buffered_bytes(),
        }
    }

    pub fn link_reports(&self) -> Vec<LinkReport> {
        self.links.values().filter(|link| link.state != LinkState::Ended).map(|link| self.link_report(link)).collect()
    }

    fn link_report(&self, link: &Link) -> LinkReport {
        let role = match link.role {
            Role::Awaited | Role::Spare | Role::Idle => "idle",
            Role::Shared(Class::Publishers) => "shared",
            Role::Shared(Class::Consumers) => "consumers",
            Role::Private(_) => "private",
            Role::Retiring => "retiring",
        };
        let state = match link.state {
            _ if link.is_dialling() => "dialling",
            LinkState::Open if link.blocked => "blocked",
            LinkState::Open => "open",
            _ => "closing",
        };
        let login = link.pool.map(|pool| &self.pools[pool].login);
        LinkReport {
            id: link.serial,
            upstream: link.upstream.name.clone(),
            user: login.map(|login| text(&login.user)).unwrap_or_default(),
            vhost: login.and_then(|login| login.vhost.as_deref()).map(text).unwrap_or_default(),
            role: role.into(),
            state: state.into(),
            local_address: link.local_address.map(|address| address.to_string()),
            age_seconds: (self.now - link.since).as_secs(),
            buffered_bytes: link.socket.outbox.len(),
            channels: link.lane_ids().into_iter().map(|lane| self.lane_report(&self.lanes[lane])).collect(),
        }
    }

    fn lane_report(&self, lane: &Lane) -> LaneReport {
        let channel = lane.channel().map(|channel| &self.census.channels[channel]);
        let client = match lane.owner {
            Some(Owner::Errand(client)) => Some(client),
            _ => channel.map(|channel| channel.client),
        };
        let client = client.map(|client| &self.census.clients[client]);
        LaneReport {
            number: lane.number,
            client: client.map(|client| client.info.id),
            client_name: client.and_then(Client::name).map(text),
            client_channel: channel.map(|channel| channel.number),
            pin: channel.and_then(|channel| channel.pin).map(|pin| pin.label().into()),
        }
    }

    pub fn consumer_reports(&self) -> Vec<ConsumerReport> {
        let views = self.census.consumers(self.now, ConsumerQuery { limit: usize::MAX, ..ConsumerQuery::default() });
        let report = |view: super::policy::ConsumerView| ConsumerReport {
            client: view.client,
            channel: view.channel,
            tag: view.tag,
            queue: view.queue,
            state: view.status,
            prefetch: view.prefetch,
            no_ack: view.no_ack,
            unacked: view.unacked,
            settled: view.settled,
            stalled_seconds: view.stalled_for.as_secs(),
        };
        views.into_iter().map(report).collect()
    }

    pub fn set_tapping(&mut self, on: bool) {
        self.tapped = on.then(|| self.tapped.take().unwrap_or_default());
    }

    /// The frames seen since the last call, and how many more there were no room for.
    pub fn take_tapped(&mut self) -> (Vec<Tapped>, u64) {
        let taken = self.tapped.as_mut().map(std::mem::take).unwrap_or_default();
        (taken.frames, taken.dropped)
    }

    #[inline]
    pub(super) fn tap_from_client(&mut self, id: ClientId, channel: u16, payload: &[u8], body_size: Option<u64>) {
        self.tap(id, channel, Direction::ToBroker, payload, body_size);
    }

    #[inline]
    pub(super) fn tap(
        &mut self,
        id: ClientId,
        channel: u16,
        direction: Direction,
        payload: &[u8],
        body_size: Option<u64>,
    ) {
        let Some(tap) = &mut self.tapped else { return };
        if tap.frames.len() >= MOST_TAPPED_FRAMES || tap.bytes >= MOST_TAPPED_BYTES {
            tap.dropped += 1;
            return;
        }
        let payload = match MethodId::of(payload) {
            MethodId::CONNECTION_START_OK | MethodId::CONNECTION_SECURE_OK | MethodId::UPDATE_SECRET => &payload[..4],
            _ => payload,
        };
        tap.bytes += payload.len();
        let client = self.census.clients[id].info.clone();
        tap.frames.push(Tapped { client, channel, direction, payload: payload.to_vec(), body_size });
    }
}
