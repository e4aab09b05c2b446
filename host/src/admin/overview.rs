//! All that `amqplug top` and the console show at one moment. Counts only rise, and the reader makes rates of them.

use std::collections::BTreeMap;
use std::time::Duration;

use amqplug_core::report::{FlowReport, QueueReport};
use amqplug_core::traffic::{Key, Kind, Totals};
use serde::{Deserialize, Serialize};

use super::plugins::PluginReport;
use super::proxy::Proxy;
use super::status::{self, Status};
use super::traffic;

#[derive(Serialize, Deserialize)]
pub struct Overview {
    pub uptime_ms: u64,
    pub status: Status,
    pub logins: Vec<Login>,
    pub exchanges: Vec<Destination>,
    pub queues: Vec<Destination>,
    pub flows: Vec<Flow>,
    pub plugins: Vec<PluginReport>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub vhost: String,
    /// The host and name of a recent client: of a publisher, unless the login connects more often than it publishes.
    pub latest: String,
    pub connections: u64,
    pub published: Totals,
    pub delivered: Totals,
}

#[derive(Serialize, Deserialize)]
pub struct Destination {
    #[serde(flatten)]
    pub key: Key,
    pub totals: Totals,
    #[serde(flatten)]
    pub consumers: QueueReport,
}

#[derive(Serialize, Deserialize)]
pub struct Flow {
    pub user: String,
    pub vhost: String,
    #[serde(flatten)]
    pub report: FlowReport,
}

/// `interval` is when the caller will ask again.
pub(super) async fn of(proxy: &Proxy, interval: Duration) -> Overview {
    proxy.metering.lease(proxy, interval).await;
    let (status, rows) = (status::of(proxy).await, proxy.shared.traffic.rows());
    let uptime_ms = proxy.started.elapsed().as_millis() as u64;
    let consumers = traffic::consumers(proxy, &rows).await;
    let (mut logins, mut exchanges, mut delivered) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
    let mut latest = BTreeMap::new();
    for row in rows {
        let (user, vhost) = (row.key.user.clone(), row.key.vhost.clone());
        let login = logins.entry((user.clone(), vhost.clone())).or_insert(Login { user, vhost, ..Login::default() });
        match row.key.kind {
            Kind::Login => {
                login.connections = row.totals.connections;
                latest.insert((row.key.user, row.key.vhost), row.latest);
            }
            Kind::Exchange => {
                login.published = login.published.plus(row.totals);
                exchanges.push(Destination { key: row.key, totals: row.totals, consumers: QueueReport::default() });
            }
            Kind::Queue => {
                login.delivered = login.delivered.plus(row.totals);
                delivered.insert(row.key, row.totals);
            }
        }
    }
    for (key, [connected, published]) in latest {
        if let Some(login) = logins.get_mut(&key) {
            let is_publisher = 2 * login.published.messages > login.connections && !published.is_empty();
            login.latest = if is_publisher { published } else { connected };
        }
    }
    let queue = |(key, consumers)| Destination { totals: delivered.remove(&key).unwrap_or_default(), key, consumers };
    Overview {
        uptime_ms,
        status,
        logins: logins.into_values().collect(),
        exchanges,
        queues: consumers.into_iter().map(queue).collect(),
        flows: flows(proxy).await,
        plugins: proxy.plugins.reports(),
    }
}

/// Those with the most clients.
async fn flows(proxy: &Proxy) -> Vec<Flow> {
    let mut all = BTreeMap::<_, FlowReport>::new();
    for (key, report) in proxy.on_each_worker(|core| core.flow_reports()).await.into_iter().flatten() {
        let sum = all.entry(key).or_default();
        sum.clients += report.clients;
        for (sum, links) in
            [(&mut sum.shared_links, report.shared_links), (&mut sum.private_links, report.private_links)]
        {
            links.into_iter().for_each(|(upstream, count)| *sum.entry(upstream).or_default() += count);
        }
    }
    let mut flows: Vec<_> = all.into_iter().map(|((user, vhost), report)| Flow { user, vhost, report }).collect();
    flows.sort_by_key(|flow| std::cmp::Reverse(flow.report.clients));
    flows.truncate(proxy.with_config(|config| config.max_series));
    flows
}
