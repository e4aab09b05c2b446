//! The core's Prometheus series. Every label value comes from a fixed set.

use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry};

use crate::policy::Direction;

pub struct Metrics {
    pub clients: IntGauge,
    pub links: IntGauge,
    pub(crate) channels: IntGauge,
    pub(crate) consumers: IntGauge,
    pub held_clients: IntGauge,
    pub(crate) blocked_links: IntGauge,
    pub(crate) buffered_bytes: IntGauge,
    pub(crate) memory_bytes: IntGauge,
    pub(crate) memory_limit_bytes: IntGauge,
    pub(crate) memory_waits: IntCounter,
    pub(crate) clients_accepted: IntCounter,
    pub(crate) clients_closed: IntCounterVec,
    pub(crate) dials: IntCounterVec,
    pub(crate) links_lost: IntCounterVec,
    pub(crate) pins: IntCounterVec,
    pub(crate) recoveries: IntCounterVec,
    pub(crate) no_ack_gaps: IntCounter,
    pub(crate) dropped_publishes: IntCounter,
    pub(crate) resent_publishes: IntCounter,
    pub(crate) reattached_deliveries: IntCounter,
    waits: HistogramVec,
    /// Toward the broker, then toward clients.
    messages: [IntCounter; 2],
    message_bytes: [IntCounter; 2],
}

/// Per-message counts, kept on the worker and added to the shared series once a turn.
#[derive(Default)]
pub struct MessageCounts {
    messages: [u64; 2],
    bytes: [u64; 2],
}

impl MessageCounts {
    #[inline]
    pub fn count(&mut self, direction: Direction, messages: u64, bytes: u64) {
        self.messages[direction as usize] += messages;
        self.bytes[direction as usize] += bytes;
    }
}

impl Metrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, series: C) -> prometheus::Result<C> {
            registry.register(Box::new(series.clone()))?;
            Ok(series)
        }
        let gauge = |name: &str, help: &str| add(registry, IntGauge::new(name, help)?);
        let counter = |name: &str, help: &str| add(registry, IntCounter::new(name, help)?);
        let labelled =
            |name: &str, help: &str, label: &str| add(registry, IntCounterVec::new(Opts::new(name, help), &[label])?);
        let by_direction = |name: &str, help: &str| {
            let series = labelled(name, help, "direction")?;
            prometheus::Result::Ok(["to_broker", "to_client"].map(|way| series.with_label_values(&[way])))
        };
        let waits = HistogramOpts::new("amqplug_wait_seconds", "How long clients waited, by what they waited for")
            .buckets(vec![0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0, 120.0]);
        let recoveries = labelled("amqplug_recoveries_total", "Held clients whose wait ended", "outcome")?;
        // An alert on a rate misses a series that starts at 1.
        ["restored", "failed", "left"].into_iter().for_each(|outcome| _ = recoveries.with_label_values(&[outcome]));
        Ok(Self {
            clients: gauge("amqplug_clients", "Client connections")?,
            links: gauge("amqplug_links", "Open connections to brokers")?,
            channels: gauge("amqplug_channels", "Client channels")?,
            consumers: gauge("amqplug_consumers", "Consumers")?,
            held_clients: gauge("amqplug_held_clients", "Clients that wait for a recovery")?,
            blocked_links: gauge("amqplug_blocked_links", "Links blocked by a broker alarm")?,
            buffered_bytes: gauge("amqplug_buffered_bytes", "Bytes held for clients and links")?,
            memory_bytes: gauge("amqplug_memory_bytes", "Bytes of buffers and state that the budget counts")?,
            memory_limit_bytes: gauge("amqplug_memory_limit_bytes", "The value of limits.buffer_total")?,
            memory_waits: counter("amqplug_memory_waits_total", "Times that a socket had to wait for memory")?,
            clients_accepted: counter("amqplug_clients_accepted_total", "Client connections accepted")?,
            clients_closed: labelled("amqplug_clients_closed_total", "Clients closed by the proxy", "code")?,
            dials: labelled("amqplug_dials_total", "Attempts to open a link", "outcome")?,
            links_lost: labelled("amqplug_links_lost_total", "Links that ended unasked", "cause")?,
            pins: labelled("amqplug_pins_total", "Channels placed on a private link", "reason")?,
            recoveries,
            no_ack_gaps: counter("amqplug_no_ack_gaps_total", "No-ack consumers that may have missed messages")?,
            dropped_publishes: counter("amqplug_dropped_publishes_total", "Publishes that never reached a broker")?,
            resent_publishes: counter("amqplug_resent_publishes_total", "Publishes sent again after a loss")?,
            reattached_deliveries: counter(
                "amqplug_reattached_deliveries_total",
                "Redeliveries kept from a client that had them",
            )?,
            waits: add(registry, HistogramVec::new(waits, &["for"])?)?,
            messages: by_direction("amqplug_messages_total", "Messages forwarded")?,
            message_bytes: by_direction("amqplug_message_bytes_total", "Body bytes forwarded")?,
        })
    }

    pub(crate) fn observe_wait(&self, what: &str, waited: Duration) {
        self.waits.with_label_values(&[what]).observe(waited.as_secs_f64());
    }

    pub(crate) fn absorb(&self, counts: MessageCounts) {
        for way in 0..2 {
            if counts.messages[way] > 0 {
                self.messages[way].inc_by(counts.messages[way]);
                self.message_bytes[way].inc_by(counts.bytes[way]);
            }
        }
    }
}
