//! What several bundled plugins need. It uses only the SDK.

pub mod keys;
pub mod note;
pub mod original;
pub mod reserved;
pub mod routes;
pub mod turn;

use amqplug_sdk::broker::Queue;
use amqplug_sdk::calls::Failure;
use amqplug_sdk::{Field, Millis, Reply};

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const PRECONDITION_FAILED: u16 = 406;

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

/// A queue that passes each message on to `exchange` after `wait`, and keeps it until the next queue has it.
pub fn wait_queue(name: &str, wait: Millis, exchange: &str) -> Queue {
    let arguments = vec![
        Field::new("x-queue-type", "quorum"),
        Field::new("x-message-ttl", wait as i64),
        Field::new("x-dead-letter-exchange", exchange),
        Field::new("x-dead-letter-strategy", "at-least-once"),
        // That strategy needs it.
        Field::new("x-overflow", "reject-publish"),
    ];
    Queue { arguments, ..Queue::durable(name) }
}
