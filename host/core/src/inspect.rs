//! Makes the reports that operators ask for.

use crate::client::Client;
use crate::clients::Clients;
use crate::id::Time;
use crate::link::{Lane, Link, LinkState, Role};
use crate::policy::{ConsumerQuery, ConsumerView, Direction};
use crate::pool::Pools;
use crate::report::{ClientReport, ConsumerReport, LaneReport, LinkReport};
use crate::session::{LinkClass, Phase, Session};

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn clients(after: u64, limit: usize, clients: &Clients, pools: &Pools, now: Time) -> Vec<ClientReport> {
    let report = |client: &Client| {
        let (session, info) = (client.session(), client.session().info());
        let state = match session.phase() {
            Phase::Handshake => "handshake",
            Phase::Open if session.is_held() => "recovering",
            Phase::Open if session.flow().is_blocked() => "blocked",
            Phase::Open => "open",
            _ => "closing",
        };
        ClientReport {
            id: info.id,
            address: info.peer.address.map_or_else(|| "unix".into(), |address| address.to_string()),
            user: info.user.to_string(),
            vhost: info.vhost.to_string(),
            name: session.name().map(text),
            product: session.property("product").map(text),
            state: state.into(),
            tls: info.peer.tls,
            age_seconds: (now - client.accepted_at()).as_secs(),
            channels: session.channels().numbered(),
            consumers: clients.channels().count_consumers(session),
            private_link: session.membership().private_link().map(|link| pools.links()[link].serial()),
            published: session.message_count(Direction::ToBroker),
            delivered: session.message_count(Direction::ToClient),
            buffered_bytes: client.buffered_bytes(),
        }
    };
    clients.after(after).filter(|client| client.is_connected()).take(limit).map(report).collect()
}

pub fn links(clients: &Clients, pools: &Pools, now: Time) -> Vec<LinkReport> {
    let report = |link: &Link| {
        let role = match link.role() {
            Role::Awaited | Role::Spare | Role::Idle => "idle",
            Role::Shared(LinkClass::Publishers) => "shared",
            Role::Shared(LinkClass::Consumers) => "consumers",
            Role::Private(_) => "private",
            Role::Retiring => "retiring",
        };
        let state = match link.state() {
            _ if link.is_dialling() => "dialling",
            LinkState::Open if link.is_blocked() => "blocked",
            LinkState::Open => "open",
            _ => "closing",
        };
        let login = link.pool().map(|pool| pools[pool].login());
        LinkReport {
            id: link.serial(),
            upstream: link.upstream().name.clone(),
            user: login.map(|login| text(&login.user)).unwrap_or_default(),
            vhost: login.and_then(|login| login.vhost.as_deref()).map(text).unwrap_or_default(),
            role: role.into(),
            state: state.into(),
            local_address: link.local_address().map(|address| address.to_string()),
            age_seconds: (now - link.dialled_at()).as_secs(),
            buffered_bytes: link.socket().unsent(),
            channels: link.lanes().ids().into_iter().map(|id| lane(&pools.links()[id], clients)).collect(),
        }
    };
    pools.links().iter().map(|(_, link)| link).filter(|link| link.state() != LinkState::Ended).map(report).collect()
}

fn lane(lane: &Lane, clients: &Clients) -> LaneReport {
    let channel = lane.channel().or(lane.parked_for()).map(|channel| &clients.channels()[channel]);
    let session = clients.owner_of(lane).map(|client| clients[client].session());
    LaneReport {
        number: lane.number(),
        client: session.map(|session| session.info().id),
        client_name: session.and_then(Session::name).map(text),
        client_channel: channel.map(|channel| channel.number()),
        pin: channel.and_then(|channel| channel.placement().pin()).map(|pin| pin.label().into()),
    }
}

pub fn consumers(clients: &Clients, now: Time) -> Vec<ConsumerReport> {
    let report = |view: ConsumerView| ConsumerReport {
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
    let all = ConsumerQuery { limit: usize::MAX, ..ConsumerQuery::default() };
    clients.consumers(now, all).into_iter().map(report).collect()
}
