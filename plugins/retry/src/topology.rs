//! What the plugin keeps in the broker. `docs/policies/formats.md` describes it.
//!
//! Each queue has wait queues of its own, so one that is full or gone holds up no other. A copy travels through
//! fanout exchanges under its own routing key, by which the queue's dead-letter exchange may route it later.

use std::time::Duration;

use amqplug_sdk::broker::{self, Binding, Exchange, Queue};
use amqplug_sdk::calls::Context;
use amqplug_sdk::{ClientId, Millis, metrics, store};
use common::keys;
use common::reserved::{self, RETRY_PREFIX};
use serde::{Deserialize, Serialize};

const PARKED: &str = ".parked";
/// With the prefix and the longest suffix, a name must fit in 255 bytes.
const LONGEST_QUEUE: usize = 220;
const DECLARE_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Destination {
    Wait(Millis),
    Parked,
}

impl Destination {
    pub fn count(self) {
        metrics::count(if self == Self::Parked { "parked_total" } else { "retried_total" }, &[], 1);
    }
}

/// The broker lets nobody declare a name that starts with `amq.`.
pub fn can_serve(queue: &str) -> bool {
    !(reserved::is_retrys(queue) || queue.ends_with(PARKED) || queue.starts_with("amq.") || queue.len() > LONGEST_QUEUE)
}

pub fn parked(queue: &str) -> String {
    [queue, PARKED].concat()
}

/// Of the wait queue and of the exchange before it. It neither starts nor ends like the queue's own name, so that a
/// broker's policy for that does not expire it.
pub fn wait(queue: &str, delay: Millis) -> String {
    format!("{RETRY_PREFIX}{queue}.{delay}ms")
}

fn bind(call: &Context, source: &str, queue: &str) {
    let (source, destination) = (source.into(), queue.into());
    broker::bind_queue(call, &Binding { source, destination, routing_key: String::new(), arguments: Vec::new() });
}

pub fn declare_wait(call: &Context, queue: &str, delay: Millis) {
    let (wait, back) = (wait(queue, delay), format!("{RETRY_PREFIX}{queue}.back"));
    // The binding goes with the queue, and nothing would show that it is missing.
    broker::declare_exchange(call, &Exchange { internal: true, ..Exchange::durable(&back, "fanout") });
    bind(call, &back, queue);
    if keys::is_news(&declared_key(call.client, &wait), DECLARE_EVERY) {
        broker::declare_queue(call, &common::wait_queue(&wait, delay, &back));
        broker::declare_exchange(call, &Exchange::durable(&wait, "fanout"));
        bind(call, &wait, &wait);
    }
}

pub fn forget_wait(client: ClientId, queue: &str, delay: Millis) {
    store::delete(&declared_key(client, &wait(queue, delay)));
}

/// For each client, since only its own calls are known to run behind its declares.
fn declared_key(client: ClientId, wait: &str) -> String {
    format!("declared:{client}:{wait}")
}

pub fn declare_parked(call: &Context, queue: &str) {
    broker::declare_queue(call, &Queue::durable(parked(queue)));
}
