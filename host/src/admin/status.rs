//! The proxy at a glance. The field names are part of `--json` output.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use amqplug_core::{Settings, Upstream};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::WORKER_TIMEOUT;
use super::cutover;
use super::predecessors::OldProcess;
use super::proxy::Proxy;

#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// `serving` or `draining`.
    pub state: String,
    pub uptime_seconds: u64,
    pub workers: usize,
    pub listeners: Vec<String>,
    pub http: Vec<String>,
    pub clients: u64,
    pub held_clients: u64,
    pub channels: u64,
    pub consumers: u64,
    pub links: u64,
    pub blocked_links: u64,
    pub buffered_bytes: u64,
    pub clients_accepted: u64,
    pub published: u64,
    pub published_bytes: u64,
    pub delivered: u64,
    pub delivered_bytes: u64,
    pub upstreams: Vec<UpstreamStatus>,
    // The first release has none of the rest.
    #[serde(default)]
    pub memory_bytes: u64,
    #[serde(default)]
    pub memory_limit_bytes: u64,
    #[serde(default)]
    pub dropped_publishes: u64,
    /// These two are null if a worker is too busy to say.
    pub waiting_publishes: Option<u64>,
    pub memory_waiters: Option<u64>,
    /// Its program file has been replaced or removed, as by a package upgrade.
    #[serde(default)]
    pub binary_replaced: bool,
    #[serde(default)]
    pub cutovers: Vec<cutover::Report>,
    #[serde(default)]
    pub old_processes: Vec<OldProcess>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub name: String,
    pub groups: Vec<String>,
    pub tls: bool,
    /// `up`, `idle` (no link, and no failure known), `down`, `draining` or `drained`.
    pub state: String,
    pub links: usize,
}

pub(super) async fn of(proxy: &Proxy) -> Status {
    let waits = timeout(WORKER_TIMEOUT, proxy.on_each_worker(|core| core.wait_report())).await.ok();
    let (series, current) = (proxy.metrics.snapshot(), proxy.current.borrow());
    let targets = current.brokers.dialer.targets.iter();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        state: if proxy.stopping.get() { "draining" } else { "serving" }.into(),
        uptime_seconds: proxy.started.elapsed().as_secs(),
        workers: proxy.workers.len(),
        listeners: current.listening.names(),
        http: proxy.http_names(),
        clients: series.total("amqplug_clients", None),
        held_clients: series.total("amqplug_held_clients", None),
        channels: series.total("amqplug_channels", None),
        consumers: series.total("amqplug_consumers", None),
        links: series.total("amqplug_links", None),
        blocked_links: series.total("amqplug_blocked_links", None),
        buffered_bytes: series.total("amqplug_buffered_bytes", None),
        clients_accepted: series.total("amqplug_clients_accepted_total", None),
        published: series.total("amqplug_messages_total", Some("to_broker")),
        published_bytes: series.total("amqplug_message_bytes_total", Some("to_broker")),
        delivered: series.total("amqplug_messages_total", Some("to_client")),
        delivered_bytes: series.total("amqplug_message_bytes_total", Some("to_client")),
        upstreams: targets.map(|to| upstream(&to.upstream, to.tls.is_some(), &current.brokers.settings)).collect(),
        memory_bytes: series.total("amqplug_memory_bytes", None),
        memory_limit_bytes: current.config.limits.buffer_total as u64,
        dropped_publishes: series.total("amqplug_dropped_publishes_total", None),
        waiting_publishes: waits.as_ref().map(|all| all.iter().map(|it| it.waiting_publishes).sum()),
        memory_waiters: waits.as_ref().map(|all| all.iter().map(|it| it.memory_waiters).sum()),
        binary_replaced: std::env::current_exe().is_ok_and(|path| path.to_string_lossy().ends_with(" (deleted)")),
        cutovers: proxy.cutovers.reports(proxy),
        old_processes: proxy.predecessors.list(),
    }
}

fn upstream(upstream: &Arc<Upstream>, tls: bool, settings: &Settings) -> UpstreamStatus {
    let links = upstream.links.load(Relaxed);
    let state = match (upstream.draining.load(Relaxed), upstream.down.load(Relaxed), links) {
        (true, _, 0) => "drained",
        (true, _, _) => "draining",
        (_, true, _) => "down",
        (_, _, 0) => "idle",
        _ => "up",
    };
    let groups = settings.groups.iter().filter(|group| group.upstreams.iter().any(|its| Arc::ptr_eq(its, upstream)));
    let groups = groups.map(|group| group.name.to_string()).collect();
    UpstreamStatus { name: upstream.name.clone(), groups, tls, state: state.into(), links }
}
