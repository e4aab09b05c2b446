//! What is measured: the tables, their columns and their rows.

use std::path::Path;

use anyhow::Result;

use crate::client::Acks;
use crate::contender::{Amqplug, Contender, Program};
use crate::delay::ROUND_TRIP;
use crate::latency;
use crate::loads::{Cost, Trial};
use crate::options::Options;

const KIB: usize = 1024;
const MB: usize = 1_000_000;
const ACK_PER_100: Acks = Acks::Every { deliveries: 100, prefetch: 500 };
const ACK_PER_10: Acks = Acks::Every { deliveries: 10, prefetch: 50 };

const ACCESS: (&str, &str) = ("access", "{ rules = [{ action = 'deny', operation = 'publish', queue = 'secret.*' }] }");
const DELAY: (&str, &str) = ("delay", "{}");
const RETRY: (&str, &str) = ("retry", "{ rules = [{ queue = '*', delays = ['1h'] }] }");
/// Each covers the load's messages, and lets them all pass.
const POLICIES: [(&str, &str); 10] = [
    ("rate-limit", "{ rules = [{ messages = 100_000_000 }] }"),
    ACCESS,
    (
        "validate",
        "{ rules = [{ schema = { required = ['id'], properties.items.items.properties.count.minimum = 1 } }] }",
    ),
    ("stamp", "{}"),
    ("compat", "{}"),
    RETRY,
    DELAY,
    ("deduplicate", "{ window = '5s' }"),
    (
        "login",
        "{ passwords = 'guest:$2y$04$XuJDbNOpSeJjHLp6f4w7U.uPoS3AQMhbk7crCXjHVwx0I57POvTwy', \
           rules = [{ broker_user = 'guest', broker_password = 'guest' }] }",
    ),
    ("chaos", "{ rules = [{ action = 'delay', probability = 0 }] }"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Broker {
    RabbitMq,
    DistantRabbitMq,
    Null,
}

/// How the columns after a given one are set against it.
#[derive(Clone, Copy)]
pub enum Comparison {
    Absent,
    RatioTo(usize),
    DifferenceTo(usize),
}

pub struct Table {
    pub name: &'static str,
    pub broker: Broker,
    pub columns: Vec<Contender>,
    pub comparison: Comparison,
    pub workloads: Vec<Workload>,
}

/// Gives one figure for each row.
type Load = fn(&Trial) -> Result<Vec<f64>>;

pub struct Workload {
    pub name: &'static str,
    pub count: u64,
    pub rows: &'static [&'static str],
    pub load: Load,
    /// Each round starts the proxy anew, and the count is never lowered for a slow one.
    pub from_cold: bool,
}

fn workload(name: &'static str, count: u64, rows: &'static [&'static str], load: Load) -> Workload {
    Workload { name, count, rows, load, from_cold: false }
}

fn from_cold(workload: Workload) -> Workload {
    Workload { from_cold: true, ..workload }
}

fn cpu_micros(cost: Cost) -> Vec<f64> {
    vec![cost.cpu_seconds * 1e6]
}

fn millions_a_second(cost: Cost) -> Vec<f64> {
    vec![1e-6 / cost.seconds]
}

pub fn tables(options: &Options, cache: &Path) -> Vec<Table> {
    let plain = Amqplug {
        binary: options.amqplug.clone(),
        under: options.under.clone(),
        cache: Some(cache.to_owned()),
        ..Amqplug::default()
    };
    let amqplug = |name: &str, amqplug: Amqplug| Contender::new(name, Program::Amqplug(amqplug));
    let with_workers = |name, workers| amqplug(name, Amqplug { workers: Some(workers), ..plain.clone() });
    let over_tls =
        |column: &Contender| Contender { name: format!("{}, TLS", column.name), tls: true, ..column.clone() };

    let (haproxy, default) = (Contender::new("HAProxy", Program::Haproxy), amqplug("amqplug", plain.clone()));
    let mut everyone = vec![Contender::new("Direct", Program::Direct), haproxy.clone(), default.clone()];
    everyone.extend(options.others.iter().map(|binary| {
        let name = binary.file_name().unwrap_or_default().to_string_lossy();
        Contender::new(&name, Program::Other(binary.clone(), options.other_arguments.clone()))
    }));
    let mut filters = vec![amqplug("No filter", plain.clone())];
    filters.extend(
        options
            .filters
            .iter()
            .map(|(name, filter)| amqplug(name, Amqplug { filter: Some(filter.clone()), ..plain.clone() })),
    );
    let with_policies = |name, policies| amqplug(name, Amqplug { policies, ..plain.clone() });
    let mut policies = vec![amqplug("Defaults", plain.clone())];
    policies.extend(POLICIES.map(|policy| with_policies(policy.0, vec![policy])));
    let caches =
        vec![amqplug("Empty cache", Amqplug { cache: None, ..plain.clone() }), amqplug("Warm cache", plain.clone())];
    let counting =
        vec![amqplug("Off", plain.clone()), amqplug("On", Amqplug { counts_traffic: true, ..plain.clone() })];
    let workers = vec![with_workers("1 worker", 1), with_workers("2 workers", 2)];
    let tls = vec![default.clone(), over_tls(&default), over_tls(&haproxy)];

    let table = |name, broker, columns, comparison, workloads| Table { name, broker, columns, comparison, workloads };
    use {Broker::*, Comparison::*};
    vec![
        table("rabbitmq", RabbitMq, everyone.clone(), RatioTo(1), against_rabbitmq()),
        table("latency", RabbitMq, everyone.clone(), RatioTo(1), latencies()),
        table("swaps", RabbitMq, vec![with_policies("amqplug with access", vec![ACCESS])], Absent, swaps()),
        table("churn", RabbitMq, everyone.clone(), RatioTo(0), churn()),
        table("distance", DistantRabbitMq, everyone.clone(), Absent, distance()),
        table("ceiling", Null, everyone.clone(), RatioTo(1), ceiling(&[1, 100])),
        table("memory", Null, everyone[1..].to_vec(), RatioTo(0), memory()),
        table("scale", Null, vec![with_workers("amqplug, 2 workers", 2)], Absent, scale()),
        table("filters", Null, filters, DifferenceTo(0), filtered()),
        table("policies", RabbitMq, policies, DifferenceTo(0), judged()),
        table("waiting", RabbitMq, vec![with_policies("delay and retry", vec![DELAY, RETRY])], Absent, waiting()),
        table("traffic", Null, counting, DifferenceTo(0), counted()),
        table("workers", Null, workers, RatioTo(0), ceiling(&[100])),
        table("tls", Null, tls, RatioTo(0), encrypted()),
        table("start-up", Null, caches, Absent, start_up()),
    ]
}

fn against_rabbitmq() -> Vec<Workload> {
    vec![
        workload("publish", 100_000, &["CPU per 256 B publish, pipelined (µs)"], |t| t.publish(1).map(cpu_micros)),
        workload("confirmed", 60_000, &["The same with confirms, up to 1,000 awaited (µs)"], |t| {
            t.publish_confirmed().map(cpu_micros)
        }),
        workload("deliver", 40_000, &["CPU per 256 B delivery, prefetch 500, one ack per 100 (µs)"], |t| {
            t.deliver(1, ACK_PER_100).map(cpu_micros)
        }),
        workload("large", 2_000, &["CPU per 64 KiB message, in and out (µs)"], |t| {
            t.in_and_out(64 * KIB, ACK_PER_10).map(cpu_micros)
        }),
        workload("round-trip", 4_000, &["One request's round trip (µs)"], |t| Ok(vec![t.round_trip()?.seconds * 1e6])),
        workload("short-lived", 300, &["Connect, publish, close channel, close (ms)"], |t| {
            Ok(vec![t.short_lived()?.seconds * 1e3])
        }),
    ]
}

/// Two seconds of them.
const TIMED_PUBLISHES: u64 = 4_000;

fn latencies() -> Vec<Workload> {
    let alone = &["Alone: median (ms)", "Alone: 99th percentile (ms)", "Alone: 99.9th percentile (ms)"];
    let flooded = &[
        "Beside a flood: median (ms)",
        "Beside a flood: 99th percentile (ms)",
        "Beside a flood: 99.9th percentile (ms)",
    ];
    vec![
        workload("alone", TIMED_PUBLISHES, alone, latency::alone),
        workload("flood", TIMED_PUBLISHES, flooded, latency::beside_flood),
    ]
}

fn swaps() -> Vec<Workload> {
    let steady = &["No swaps: median (ms)", "No swaps: 99th percentile (ms)", "No swaps: 99.9th percentile (ms)"];
    let swapped = &["Swaps: median (ms)", "Swaps: 99th percentile (ms)", "Swaps: 99.9th percentile (ms)"];
    vec![
        workload("steady", TIMED_PUBLISHES, steady, latency::alone),
        workload("swapped", TIMED_PUBLISHES, swapped, |t| latency::during_swaps(t, ACCESS.0)),
    ]
}

fn churn() -> Vec<Workload> {
    vec![workload("eight", 1_200, &["Short-lived publishers a second, eight at a time"], |t| {
        Ok(vec![1.0 / t.short_lived_together(8)?.seconds])
    })]
}

fn distance() -> Vec<Workload> {
    let rows = &["A short-lived publisher, 20 ms from the broker (ms)", "The same, in round trips"];
    vec![workload("short-lived", 7, rows, |t| {
        let seconds = t.short_lived()?.seconds;
        Ok(vec![seconds * 1e3, seconds / ROUND_TRIP.as_secs_f64()])
    })]
}

fn ceiling(clients: &[usize]) -> Vec<Workload> {
    const COUNT: u64 = 2_000_000;
    let mut workloads = Vec::new();
    if clients.contains(&1) {
        workloads.extend([
            workload("publish-1", COUNT, &["256 B publishes, 1 client (million/s)"], |t| {
                t.publish(1).map(millions_a_second)
            }),
            workload("deliver-1", COUNT, &["256 B deliveries, 1 client (million/s)"], |t| {
                t.deliver(1, Acks::None).map(millions_a_second)
            }),
        ]);
    }
    if clients.contains(&100) {
        workloads.extend([
            workload("publish-100", COUNT, &["256 B publishes, 100 clients (million/s)"], |t| {
                t.publish(100).map(millions_a_second)
            }),
            workload("deliver-100", COUNT, &["256 B deliveries, 100 clients (million/s)"], |t| {
                t.deliver(100, Acks::None).map(millions_a_second)
            }),
        ]);
    }
    workloads
}

fn memory() -> Vec<Workload> {
    let rows = &["Memory per idle client with a channel (KiB)", "The same, after a confirmed publish (KiB)"];
    vec![from_cold(workload("idle", 5_000, rows, |t| t.idle().map(|idle| vec![idle.kib_opened, idle.kib_used])))]
}

fn scale() -> Vec<Workload> {
    let idle_rows = &["Links for 10,000 idle clients that have each published", "Their CPU (% of a core)"];
    vec![
        from_cold(workload("idle", 10_000, idle_rows, |t| {
            t.idle().map(|idle| vec![idle.links as f64, idle.cpu_share * 100.0])
        })),
        workload("clients-100", 600_000, &["CPU per confirmed 256 B publish, 100 clients (µs)"], |t| {
            t.take_turns(100).map(cpu_micros)
        }),
        workload("clients-10000", 600_000, &["CPU per confirmed 256 B publish, 10,000 clients (µs)"], |t| {
            t.take_turns(10_000).map(cpu_micros)
        }),
        workload("size-1", 400, &["CPU per MB, in and out, in 1 MB messages (µs)"], |t| {
            t.in_and_out(MB, ACK_PER_10).map(cpu_micros)
        }),
        workload("size-10", 40, &["CPU per MB, in and out, in 10 MB messages (µs)"], |t| {
            Ok(vec![t.in_and_out(10 * MB, ACK_PER_10)?.cpu_seconds * 1e6 / 10.0])
        }),
    ]
}

fn filtered() -> Vec<Workload> {
    vec![workload("publish", 1_000_000, &["CPU per 256 B publish (µs)"], |t| t.publish(1).map(cpu_micros))]
}

fn judged() -> Vec<Workload> {
    vec![
        workload("publish", 20_000, &["CPU per confirmed 256 B publish (µs)"], |t| t.orders().map(cpu_micros)),
        workload("deliver", 20_000, &["CPU per 256 B delivery (µs)"], |t| t.deliver(1, ACK_PER_100).map(cpu_micros)),
    ]
}

fn counted() -> Vec<Workload> {
    vec![
        workload("publish", 2_000_000, &["CPU per 256 B publish (µs)"], |t| t.publish(1).map(cpu_micros)),
        workload("confirmed", 600_000, &["CPU per confirmed 256 B publish, 100 clients (µs)"], |t| {
            t.take_turns(100).map(cpu_micros)
        }),
        workload("deliver", 1_000_000, &["CPU per 256 B delivery, one ack per 100 (µs)"], |t| {
            t.deliver(1, ACK_PER_100).map(cpu_micros)
        }),
    ]
}

fn waiting() -> Vec<Workload> {
    vec![
        from_cold(workload(
            "delayed",
            100_000,
            &["CPU per delayed publish (µs)", "A short delay's lateness, with 100,000 waiting (ms)"],
            |t| t.delayed().map(|(cost, late)| vec![cost.cpu_seconds * 1e6, late * 1e3]),
        )),
        workload(
            "retried",
            1_000,
            &["CPU per delivery that is nacked and copied (µs)", "Such deliveries a second, on one channel"],
            |t| t.retried().map(|cost| vec![cost.cpu_seconds * 1e6, 1.0 / cost.seconds]),
        ),
    ]
}

fn encrypted() -> Vec<Workload> {
    vec![
        workload("publish", 1_000_000, &["CPU per 256 B publish (µs)"], |t| t.publish(1).map(cpu_micros)),
        workload("large", 2_000, &["CPU per 64 KiB message, in and out (µs)"], |t| {
            t.in_and_out(64 * KIB, ACK_PER_10).map(cpu_micros)
        }),
        workload("short-lived", 300, &["CPU per short-lived publisher (µs)"], |t| t.short_lived().map(cpu_micros)),
    ]
}

fn start_up() -> Vec<Workload> {
    let rows = &["From start to a first client's open channel (ms)", "Resident memory then (MiB)"];
    vec![from_cold(workload("default", 1, rows, |t| {
        t.start_up().map(|(seconds, kib)| vec![seconds * 1e3, kib / 1024.0])
    }))]
}
