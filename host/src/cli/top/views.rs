//! The tables of `amqplug top`, each made from two samples. A column's key is part of `--json` output.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::Hash;

use amqplug_core::report::ClientReport;
use amqplug_core::traffic::Totals;
use serde_json::{Map, Value, json};

use crate::admin::overview::{Destination, Overview};
use crate::cli::table::{age, size};

pub struct Sample {
    pub overview: Overview,
    /// They can be many, so they are fetched only for their own view.
    pub clients: Option<Vec<ClientReport>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum View {
    #[value(alias = "login")]
    Logins,
    #[value(alias = "client")]
    Clients,
    #[value(alias = "exchange")]
    Exchanges,
    #[value(alias = "queue")]
    Queues,
    #[value(alias = "plugin")]
    Plugins,
}

pub struct Column {
    pub heading: &'static str,
    key: &'static str,
}

#[derive(Clone)]
pub enum Cell {
    Text(String),
    Count(Option<u64>),
    Rate(f64),
    Bytes(f64),
    Age(u64),
    Seconds(Option<f64>),
}

pub struct Row {
    /// The same from one sample to the next.
    pub id: String,
    /// What its graph shows, and by default what it is sorted by.
    pub activity: f64,
    /// For how long a consumer has been stuck, which comes before any activity.
    pub stalled: u64,
    /// Decides between rows with the same activity.
    delivered: u64,
    pub cells: Vec<Cell>,
}

#[derive(Default)]
pub struct Sheet {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

/// A consumer that is merely slow is not put first.
const STUCK_AFTER_SECONDS: u64 = 5;

impl Cell {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Text(_) => None,
            Self::Count(count) => count.map(|it| it as f64),
            Self::Age(seconds) => Some(seconds as f64),
            Self::Rate(value) | Self::Bytes(value) => Some(value),
            Self::Seconds(seconds) => seconds,
        }
    }

    pub fn text(&self) -> String {
        match *self {
            Self::Text(ref text) => text.clone(),
            Self::Count(Some(count)) => count.to_string(),
            Self::Rate(rate) if rate > 0.0 && rate < 9.95 => format!("{rate:.1}"),
            Self::Rate(rate) => format!("{rate:.0}"),
            Self::Bytes(bytes) => size(bytes as u64),
            Self::Age(seconds) => age(seconds),
            Self::Seconds(Some(seconds)) if seconds < 0.001 => format!("{:.1}us", seconds * 1e6),
            Self::Seconds(Some(seconds)) if seconds < 1.0 => format!("{:.1}ms", seconds * 1e3),
            Self::Seconds(Some(seconds)) => format!("{seconds:.1}s"),
            Self::Count(None) | Self::Seconds(None) => String::new(),
        }
    }

    fn json(&self) -> Value {
        match self {
            Self::Text(text) => json!(text),
            Self::Count(count) => json!(count),
            Self::Age(seconds) => json!(seconds),
            other => json!(other.number()),
        }
    }

    /// Names rise and numbers fall.
    fn order(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Text(own), Self::Text(other)) => own.cmp(other),
            _ => other.number().partial_cmp(&self.number()).unwrap_or(Ordering::Equal),
        }
    }
}

impl Row {
    pub fn texts(&self) -> Vec<String> {
        self.cells.iter().map(Cell::text).collect()
    }
}

impl Sheet {
    /// With no column, those that need a look come first.
    pub fn sort(&mut self, column: Option<usize>, reversed: bool) {
        self.rows.sort_by(|own, other| {
            let by_column = column.map_or(Ordering::Equal, |at| own.cells[at].order(&other.cells[at]));
            let order = by_column.then(other.stalled.cmp(&own.stalled)).then(other.activity.total_cmp(&own.activity));
            let order = order.then(other.delivered.cmp(&own.delivered));
            (if reversed { order.reverse() } else { order }).then_with(|| own.id.cmp(&other.id))
        });
    }

    pub fn json(&self) -> Value {
        let object = |row: &Row| {
            self.columns.iter().zip(&row.cells).map(|(it, cell)| (it.key.into(), cell.json())).collect::<Map<_, _>>()
        };
        self.rows.iter().map(object).collect()
    }

    fn new<const N: usize>(
        columns: [(&'static str, &'static str); N],
        rows: impl Iterator<Item = (Row, [Cell; N])>,
    ) -> Self {
        Self {
            columns: columns.map(|(heading, key)| Column { heading, key }).into(),
            rows: rows.map(|(row, cells)| Row { cells: cells.into(), ..row }).collect(),
        }
    }
}

fn row(id: impl std::fmt::Debug, activity: f64) -> Row {
    Row { id: format!("{id:?}"), activity, stalled: 0, delivered: 0, cells: Vec::new() }
}

fn text(text: &str) -> Cell {
    Cell::Text(text.into())
}

fn mean_time(totals: Totals) -> Cell {
    Cell::Seconds((totals.timed() > 0).then(|| totals.micros as f64 / 1e6 / totals.timed() as f64))
}

/// Each of `now` with what it was before, if it was there.
fn paired<'a, T, K: Eq + Hash>(
    before: &'a [T],
    now: &'a [T],
    key: impl Fn(&'a T) -> K,
) -> impl Iterator<Item = (Option<&'a T>, &'a T)> {
    let before: HashMap<_, _> = before.iter().map(|it| (key(it), it)).collect();
    now.iter().map(move |it| (before.get(&key(it)).copied(), it))
}

fn changes<'a>(before: &'a [Destination], now: &'a [Destination]) -> impl Iterator<Item = (Totals, &'a Destination)> {
    paired(before, now, |it| &it.key)
        .map(|(before, it)| (it.totals.minus(before.map(|it| it.totals).unwrap_or_default()), it))
}

/// The time between two samples, which turns counts into rates.
#[derive(Clone, Copy)]
pub struct Interval(f64);

impl Interval {
    pub fn between(before: &Sample, now: &Sample) -> Self {
        Self(now.overview.uptime_ms.saturating_sub(before.overview.uptime_ms).max(1) as f64 / 1e3)
    }

    pub fn rate(self, count: u64) -> f64 {
        count as f64 / self.0
    }

    fn cell(self, count: u64) -> Cell {
        Cell::Rate(self.rate(count))
    }
}

impl View {
    pub fn sheet(self, before: &Sample, now: &Sample) -> Sheet {
        let interval = Interval::between(before, now);
        match self {
            Self::Logins => logins(&before.overview, &now.overview, interval),
            Self::Clients => clients(before.clients.as_deref(), now.clients.as_deref().unwrap_or_default(), interval),
            Self::Exchanges => exchanges(&before.overview, &now.overview, interval),
            Self::Queues => queues(&before.overview, &now.overview, interval),
            Self::Plugins => plugins(&before.overview, &now.overview, interval),
        }
    }
}

fn logins(before: &Overview, now: &Overview, interval: Interval) -> Sheet {
    let columns = [
        ("USER", "user"),
        ("VHOST", "vhost"),
        ("CONN/S", "connects_per_second"),
        ("PUB/S", "published_per_second"),
        ("BYTES/S", "published_bytes_per_second"),
        ("DELIV/S", "delivered_per_second"),
        ("LATEST CLIENT", "latest_client"),
    ];
    let rows = paired(&before.logins, &now.logins, |it| (&it.user, &it.vhost)).map(|(before, it)| {
        let connects = it.connections.saturating_sub(before.map_or(0, |it| it.connections));
        let published = it.published.minus(before.map(|it| it.published).unwrap_or_default());
        let delivered = it.delivered.messages.saturating_sub(before.map_or(0, |it| it.delivered.messages));
        let cells = [
            text(&it.user),
            text(&it.vhost),
            interval.cell(connects),
            interval.cell(published.messages),
            Cell::Bytes(interval.rate(published.bytes)),
            interval.cell(delivered),
            text(&it.latest),
        ];
        (Row { delivered, ..row((&it.user, &it.vhost), interval.rate(connects + published.messages)) }, cells)
    });
    Sheet::new(columns, rows)
}

/// With no `before`, no rate is known yet.
fn clients(before: Option<&[ClientReport]>, now: &[ClientReport], interval: Interval) -> Sheet {
    let columns = [
        ("ID", "id"),
        ("ADDRESS", "address"),
        ("USER", "user"),
        ("STATE", "state"),
        ("PUB/S", "published_per_second"),
        ("DELIV/S", "delivered_per_second"),
        ("BUFFERED", "buffered_bytes"),
        ("NAME", "name"),
    ];
    let rows = paired(before.unwrap_or(now), now, |it| it.id).map(|(before, it)| {
        let published = it.published.saturating_sub(before.map_or(0, |it| it.published));
        let delivered = it.delivered.saturating_sub(before.map_or(0, |it| it.delivered));
        let cells = [
            Cell::Count(Some(it.id)),
            text(&it.address),
            text(&it.user),
            text(&it.state),
            interval.cell(published),
            interval.cell(delivered),
            Cell::Bytes(it.buffered_bytes as f64),
            text(it.name.as_deref().or(it.product.as_deref()).unwrap_or_default()),
        ];
        (Row { delivered, ..row(it.id, interval.rate(published)) }, cells)
    });
    Sheet::new(columns, rows)
}

fn exchanges(before: &Overview, now: &Overview, interval: Interval) -> Sheet {
    let columns = [
        ("EXCHANGE", "exchange"),
        ("USER", "user"),
        ("VHOST", "vhost"),
        ("PUB/S", "published_per_second"),
        ("BYTES/S", "published_bytes_per_second"),
        ("RETURN/S", "returned_per_second"),
        ("NACK/S", "nacked_per_second"),
        ("CONFIRM", "mean_confirm_seconds"),
    ];
    let rows = changes(&before.exchanges, &now.exchanges).map(|(new, Destination { key, .. })| {
        let cells = [
            text(&key.name),
            text(&key.user),
            text(&key.vhost),
            interval.cell(new.messages),
            Cell::Bytes(interval.rate(new.bytes)),
            interval.cell(new.returned),
            interval.cell(new.nacked),
            mean_time(new),
        ];
        (row(key, interval.rate(new.messages)), cells)
    });
    Sheet::new(columns, rows)
}

fn queues(before: &Overview, now: &Overview, interval: Interval) -> Sheet {
    let columns = [
        ("QUEUE", "queue"),
        ("USER", "user"),
        ("VHOST", "vhost"),
        ("STALLED", "stalled_seconds"),
        ("CLIENT", "stalled_client"),
        ("UNACKED", "unacked"),
        ("DELIV/S", "delivered_per_second"),
        ("ACK TIME", "mean_ack_seconds"),
        ("CONSUMERS", "consumers"),
        ("REDELIV/S", "redelivered_per_second"),
        ("NACK/S", "nacked_per_second"),
    ];
    let rows = changes(&before.queues, &now.queues).map(|(new, Destination { key, consumers, .. })| {
        let cells = [
            text(&key.name),
            text(&key.user),
            text(&key.vhost),
            Cell::Age(consumers.stalled_seconds),
            Cell::Count(consumers.stalled_client.filter(|_| consumers.stalled_seconds > 0)),
            Cell::Count(Some(consumers.unacked)),
            interval.cell(new.messages),
            mean_time(new),
            Cell::Count(Some(consumers.consumers)),
            interval.cell(new.redelivered),
            interval.cell(new.nacked),
        ];
        let stalled = Some(consumers.stalled_seconds).filter(|&it| it >= STUCK_AFTER_SECONDS).unwrap_or(0);
        (Row { stalled, ..row(key, interval.rate(new.messages)) }, cells)
    });
    Sheet::new(columns, rows)
}

fn plugins(before: &Overview, now: &Overview, interval: Interval) -> Sheet {
    let columns = [
        ("PLUGIN", "plugin"),
        ("MODE", "mode"),
        ("CALLS/S", "calls_per_second"),
        ("PER CALL", "mean_call_seconds"),
        ("CPU%", "cpu_percent"),
        ("FAULTS", "faults"),
        ("VERDICTS", "verdicts"),
    ];
    let rows = paired(&before.plugins, &now.plugins, |it| &it.name).map(|(before, it)| {
        let calls = it.calls.saturating_sub(before.map_or(0, |it| it.calls));
        let seconds = (it.call_seconds - before.map_or(0.0, |it| it.call_seconds)).max(0.0);
        let verdicts: Vec<_> = it.verdicts.iter().map(|(verdict, count)| format!("{verdict} {count}")).collect();
        let cells = [
            text(&it.name),
            text(it.mode.name()),
            interval.cell(calls),
            Cell::Seconds((calls > 0).then(|| seconds / calls as f64)),
            Cell::Rate(100.0 * seconds / interval.0),
            Cell::Count(Some(it.faults)),
            text(&verdicts.join(", ")),
        ];
        (row(&it.name, interval.rate(calls)), cells)
    });
    Sheet::new(columns, rows)
}
