//! Makes the reports that operators ask for.

use std::collections::BTreeMap;

use crate::client::Client;
use crate::clients::Clients;
use crate::id::Time;
use crate::link::{Lane, Link, LinkState, Role};
use crate::policy::{ConsumerQuery, ConsumerView, Direction};
use crate::pool::{Pool, Pools};
use crate::report::{
    ClientReport, ConsumerReport, FlowKey, FlowReport, LaneReport, LinkReport, QueueReport, WaitReport,
};
use crate::session::{LinkClass, Phase, Session};
use crate::traffic::{Key, Kind};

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

pub fn queues(clients: &Clients, now: Time) -> BTreeMap<Key, QueueReport> {
    let mut queues = BTreeMap::<_, QueueReport>::new();
    for (_, consumer, channel) in clients.channels().consumers_after(0) {
        let (session, unacked) = (clients[channel.client()].session(), consumer.unacked());
        let (info, stalled_for) = (session.info(), session.flow().own_time_since(consumer.progress_at(), now));
        if !info.is_caller {
            queues.entry((&info.user, &info.vhost, Kind::Queue.fold(consumer.queue()))).or_default().add(QueueReport {
                consumers: channel.consumers().find(consumer.tag()).is_some().into(),
                unacked,
                stalled_seconds: if unacked > 0 { stalled_for.as_secs() } else { 0 },
                stalled_client: (unacked > 0).then_some(info.id),
            });
        }
    }
    // Two names that are not UTF-8 can have the same key.
    let mut by_key = BTreeMap::<_, QueueReport>::new();
    for ((user, vhost, queue), report) in queues {
        by_key.entry(Key::new(Kind::Queue, user, vhost, queue)).or_default().add(report);
    }
    by_key
}

pub fn flows(pools: &Pools) -> BTreeMap<FlowKey, FlowReport> {
    let key = |pool: &Pool| Some((text(&pool.login().user), text(pool.login().vhost.as_ref()?)));
    let mut flows = BTreeMap::<_, FlowReport>::new();
    for pool in
        pools.ids().into_iter().map(|id| &pools[id]).filter(|it| it.open_links() > 0 || !it.members().is_empty())
    {
        key(pool).into_iter().for_each(|key| flows.entry(key).or_default().clients += pool.members().len() as u64);
    }
    for (id, link) in pools.links().iter().filter(|(_, link)| link.is_open()) {
        if let Some(flow) = pools.of_link(id).and_then(key).and_then(|key| flows.get_mut(&key)) {
            let links = if link.owner().is_some() { &mut flow.private_links } else { &mut flow.shared_links };
            *links.entry(link.upstream().name.clone()).or_default() += 1;
        }
    }
    flows
}

pub fn waits(clients: &Clients, memory_waiters: usize) -> WaitReport {
    let waiting = clients.channels().iter().map(|(_, channel)| channel.backlog().count_publishes());
    WaitReport { waiting_publishes: waiting.sum(), memory_waiters: memory_waiters as u64 }
}
