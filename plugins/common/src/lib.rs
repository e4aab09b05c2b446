//! What several bundled plugins need. It uses only the SDK.

pub mod keys;
pub mod note;
pub mod original;
pub mod reserved;
pub mod routes;
pub mod turn;

use amqplug_sdk::broker::Queue;
use amqplug_sdk::calls::Failure;
use amqplug_sdk::settings::Patterns;
use amqplug_sdk::{ClientId, Field, Millis, Reply, views};

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const RESOURCE_LOCKED: u16 = 405;
pub const PRECONDITION_FAILED: u16 = 406;

/// The header in which `retry` tells consumers how often a message has failed.
pub const TRIES: &str = "x-amqplug-retry-v1-tries";

pub fn precondition_failed(why: impl std::fmt::Display) -> Reply {
    Reply::new(PRECONDITION_FAILED, format!("PRECONDITION_FAILED - {why}"))
}

/// Why a call failed, for a log line or a reply.
pub fn explain(failure: &Failure) -> &str {
    match failure {
        Failure::Refused(reply) => &reply.text,
        Failure::Unreachable(why) => why,
        Failure::Nacked => "the broker nacked it",
        Failure::Returned => "no queue took it",
        Failure::TimedOut => "no answer came in time",
        Failure::Busy => "the plugin has too much open",
        Failure::Shadow => "the plugin is in shadow mode",
    }
}

/// For a rule's `vhost`, which may be left out.
pub fn is_in_vhost(client: ClientId, vhosts: &Option<Patterns>) -> bool {
    vhosts.as_ref().is_none_or(|vhosts| views::client(client).is_some_and(|client| vhosts.matches(&client.vhost)))
}

/// A quorum queue whose messages expire after `wait`, with further arguments.
pub fn expiring_queue(name: &str, wait: Millis, further: &[(&str, &str)]) -> Queue {
    let mut arguments = vec![Field::new("x-queue-type", "quorum"), Field::new("x-message-ttl", wait as i64)];
    arguments.extend(further.iter().map(|&(name, value)| Field::new(name, value)));
    Queue { arguments, ..Queue::durable(name) }
}

/// A queue that passes each message on to `exchange` after `wait`, and keeps it until the next queue has it.
pub fn wait_queue(name: &str, wait: Millis, exchange: &str) -> Queue {
    let arguments = [
        ("x-dead-letter-exchange", exchange),
        ("x-dead-letter-strategy", "at-least-once"),
        // That strategy needs it.
        ("x-overflow", "reject-publish"),
    ];
    expiring_queue(name, wait, &arguments)
}
