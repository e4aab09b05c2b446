//! Stream queues, whose consumers have an offset and can only ack.

use std::time::Duration;

use crate::frame::{Method, MethodId, Properties, Table, TableBuilder, Value, flag};

const OFFSET: &str = "x-stream-offset";

/// The arguments of a basic.consume say where in a stream to start.
pub fn names_offset(arguments: Table) -> bool {
    arguments.get(OFFSET).is_some()
}

pub fn starts_at_end(arguments: Table) -> bool {
    matches!(arguments.get(OFFSET), None | Some(Value::Text(b"next")))
}

/// A stream takes neither a consumer without acks nor one without a prefetch.
pub fn takes_consumer(no_ack: bool, prefetch: u16) -> bool {
    !no_ack && prefetch > 0
}

/// From a delivery's properties.
pub fn offset_of(properties: &[u8]) -> Option<i64> {
    match Properties::parse(properties).ok()?.headers?.get(OFFSET)? {
        Value::Int(offset) => Some(offset),
        _ => None,
    }
}

pub fn starting_after(arguments: Table, offset: i64) -> TableBuilder {
    starting_at(arguments, Value::Int(offset.saturating_add(1)))
}

/// The broker takes an age in whole seconds, so this may start a little earlier.
pub fn starting_ago(arguments: Table, age: Duration) -> TableBuilder {
    starting_at(arguments, Value::Text(format!("{}s", age.as_secs() + 1).as_bytes()))
}

fn starting_at(arguments: Table, start: Value) -> TableBuilder {
    TableBuilder::filtered(arguments, |name| name != OFFSET.as_bytes()).with(OFFSET, start)
}

pub fn takes_settlement(id: MethodId) -> bool {
    id == MethodId::BASIC_ACK
}

/// Gives a delivery back. A stream keeps its messages anyway, and on 3.10 a nack there closes the connection.
/// From 4.3 on, a reject would count toward a quorum queue's delivery limit.
pub fn requeue(delivery_tag: u64, from_stream: bool) -> Method<'static> {
    match from_stream {
        true => Method::BasicAck { delivery_tag, flags: 0 },
        false => Method::BasicNack { delivery_tag, flags: flag::NACK_REQUEUE },
    }
}
