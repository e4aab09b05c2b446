//! Counts by login, exchange and queue: when the workers keep them, and how `/metrics` shows them.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use amqplug_core::report::QueueReport;
use amqplug_core::traffic::{BUCKETS, Key, Kind, Row, Totals};
use prometheus::proto::MetricFamily;
use tokio::sync::Mutex;

use super::proxy::Proxy;
use crate::families::{Families, Reading};

/// For how long counting goes on after `top` or the console last asked, beyond their own interval.
const LEASE: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);
const REVIEW_EVERY: Duration = Duration::from_secs(5);

type Series<T> = (&'static str, &'static str, fn(&T) -> u64);

const LOGIN: &[Series<Totals>] = &[("login_connections_total", "Clients that logged in", |it| it.connections)];
const EXCHANGE: &[Series<Totals>] = &[
    ("exchange_published_total", "Messages published", |it| it.messages),
    ("exchange_published_bytes_total", "Body bytes published", |it| it.bytes),
    ("exchange_returned_total", "Messages that the broker returned", |it| it.returned),
    ("exchange_nacked_total", "Publishes that were nacked", |it| it.nacked),
];
const QUEUE: &[Series<Totals>] = &[
    ("queue_delivered_total", "Messages delivered", |it| it.messages),
    ("queue_delivered_bytes_total", "Body bytes delivered", |it| it.bytes),
    ("queue_redelivered_total", "Deliveries marked as redelivered", |it| it.redelivered),
    ("queue_acked_total", "Deliveries that were acked", |it| it.acked),
    ("queue_nacked_total", "Deliveries that were nacked or rejected", |it| it.nacked),
];
const CONSUMERS: &[Series<QueueReport>] = &[
    ("queue_consumers", "Consumers", |it| it.consumers),
    ("queue_unacked", "Deliveries that await an ack", |it| it.unacked),
    ("queue_stalled_seconds", "The longest that a consumer has had deliveries and acked none", |it| it.stalled_seconds),
];

/// The workers count while the configuration says so, or while somebody is looking.
#[derive(Default)]
pub struct Metering {
    wanted_until: Cell<Option<Instant>>,
    is_on: Mutex<bool>,
}

impl Metering {
    /// For one who will ask again after `interval`.
    pub async fn lease(&self, proxy: &Proxy, interval: Duration) {
        let until = Instant::now() + LEASE + interval.min(LONGEST_INTERVAL);
        self.wanted_until.set(self.wanted_until.get().max(Some(until)));
        self.review(proxy).await;
    }

    pub async fn review(&self, proxy: &Proxy) {
        let mut is_on = self.is_on.lock().await;
        let (is_configured, most) = proxy.with_config(|config| (config.traffic_metrics, config.max_series));
        let is_wanted = is_configured || self.wanted_until.get().is_some_and(|until| Instant::now() < until);
        proxy.shared.traffic.resize(if is_wanted { most } else { 0 });
        if *is_on != is_wanted {
            proxy.on_each_worker(move |core| core.set_metering(is_wanted)).await;
            *is_on = is_wanted;
        }
    }

    pub async fn run(&self, proxy: &Proxy) {
        loop {
            tokio::time::sleep(REVIEW_EVERY).await;
            self.review(proxy).await;
            proxy.shared.traffic.make_room(proxy.started.elapsed());
        }
    }
}

/// What the consumers hold now. Of the queues that have no row, those that have been stalled longest keep their names.
pub async fn consumers(proxy: &Proxy, rows: &[Row]) -> BTreeMap<Key, QueueReport> {
    let known = rows.iter().filter(|row| row.key.kind == Kind::Queue);
    let mut queues: BTreeMap<_, QueueReport> = known.map(|row| (row.key.clone(), QueueReport::default())).collect();
    let known_count = queues.len();
    let mut reports: Vec<_> = proxy.on_each_worker(|core| core.queue_reports()).await.into_iter().flatten().collect();
    reports.sort_by_key(|(_, report)| Reverse(report.stalled_seconds));
    let most = proxy.with_config(|config| config.max_series);
    for (key, report) in reports {
        let room = if report.stalled_seconds > 0 { known_count + most } else { most };
        let key = if queues.len() < room || queues.contains_key(&key) { key } else { Key::other(Kind::Queue) };
        queues.entry(key).or_default().add(report);
    }
    queues
}

pub fn families(rows: &[Row], consumers: &BTreeMap<Key, QueueReport>) -> Vec<MetricFamily> {
    let mut families = Families::default();
    let mut add = |key: &Key, name: &str, help: &str, reading: Reading| {
        let own = match key.kind {
            Kind::Login => None,
            Kind::Exchange => Some(("exchange", &*key.name)),
            Kind::Queue => Some(("queue", &*key.name)),
        };
        let labels = own.into_iter().chain([("user", &*key.user), ("vhost", &*key.vhost)]);
        families.add(&format!("amqplug_{name}"), help, labels, reading);
    };
    for Row { key, totals, .. } in rows {
        let (counters, histogram) = match key.kind {
            Kind::Login => (LOGIN, None),
            Kind::Exchange => (EXCHANGE, Some(("exchange_confirm_seconds", "The time from a publish to its confirm"))),
            Kind::Queue => (QUEUE, Some(("queue_ack_seconds", "The time from a delivery to its ack, nack or reject"))),
        };
        counters.iter().for_each(|(name, help, of)| add(key, name, help, Reading::Counter(of(totals) as f64)));
        if let Some((name, help)) = histogram {
            add(key, name, help, Reading::Histogram(totals.micros as f64 / 1e6, &BUCKETS, &totals.buckets));
        }
    }
    for (key, report) in consumers {
        CONSUMERS.iter().for_each(|(name, help, of)| add(key, name, help, Reading::Gauge(of(report) as f64)));
    }
    families.finish()
}
