//! What the plugin keeps in the broker. `docs/policies/formats.md` describes it.
//!
//! A delay is a number of steps. Each binary digit of that has a level: a queue with one TTL, so that no message waits
//! behind a later one, and a headers exchange that sends a message into the queue or on to the level below.

use amqplug_sdk::broker::{self, Binding, Exchange, Queue};
use amqplug_sdk::calls::Context;
use amqplug_sdk::{Field, Millis};
use common::reserved::{DELAY_PREFIX, DELAY_SUFFIX};
use serde::{Deserialize, Serialize};

const STEP: Millis = 250;
const LEVELS: u32 = 25;
/// Some 97 days.
pub const LONGEST_DELAY: Millis = STEP * ((1 << LEVELS) - 1);

const DUE: &str = "amqplug.delay.v1.due";
pub const LONGEST_NAME: usize = 255 - DELAY_SUFFIX.len();
/// The start of the headers that steer a message.
pub const STEERING: &str = "x-amqplug-delay-v1-";
const TARGET: &str = "x-amqplug-delay-v1-to";

/// Delayed publishes go here. That it exists tells every proxy that `exchange` is a delayed one.
pub fn entrance(exchange: &str) -> String {
    [exchange, DELAY_SUFFIX].concat()
}

fn level(number: u32) -> String {
    format!("{DELAY_PREFIX}{number:02}")
}

fn digit(number: u32) -> Field {
    Field::new(format!("{STEERING}{number:02}"), true)
}

/// Rounded up, so that it is never early.
pub fn steering(exchange: &str, delay: Millis) -> Vec<Field> {
    let steps = delay.div_ceil(STEP);
    (0..LEVELS).filter(|number| steps >> number & 1 == 1).map(digit).chain([Field::new(TARGET, exchange)]).collect()
}

fn binding(source: &str, destination: &str, header: Option<Field>) -> Binding {
    let arguments = [Field::new("x-match", "all-with-x")].into_iter().chain(header).collect();
    Binding { source: source.into(), destination: destination.into(), routing_key: String::new(), arguments }
}

fn headers_exchange(name: &str, alternate: Option<&str>) -> Exchange {
    let arguments = alternate.map(|it| Field::new("alternate-exchange", it)).into_iter().collect();
    Exchange { internal: true, arguments, ..Exchange::durable(name, "headers") }
}

/// From the bottom up, so that what exists always leads somewhere.
pub fn declare_levels(call: &Context) {
    // A level would keep a message that no queue takes, and after a few of those pass on no more.
    let arguments = vec![Field::new("x-queue-type", "quorum"), Field::new("x-message-ttl", 0)];
    broker::declare_queue(call, &Queue { arguments, ..Queue::durable(DUE) });
    broker::declare_exchange(call, &headers_exchange(DUE, None));
    broker::bind_queue(call, &binding(DUE, DUE, None));
    for number in 0..LEVELS {
        let (name, below) = (level(number), number.checked_sub(1).map_or(DUE.into(), level));
        broker::declare_queue(call, &common::wait_queue(&name, STEP << number, &below));
        broker::declare_exchange(call, &headers_exchange(&name, Some(&below)));
        broker::bind_queue(call, &binding(&name, &name, Some(digit(number))));
    }
}

/// What a delayed exchange's entrance has in common with it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Delayed {
    pub name: String,
    pub durable: bool,
    pub internal: bool,
}

impl Delayed {
    /// The last call is made with `last`.
    pub fn declare_entrance(&self, call: &Context, last: &Context) {
        let (entrance, &Self { durable, internal, .. }) = (entrance(&self.name), self);
        broker::bind_exchange(call, &binding(DUE, &self.name, Some(Field::new(TARGET, &*self.name))));
        let exchange = headers_exchange(&entrance, Some(&level(LEVELS - 1)));
        broker::declare_exchange(call, &Exchange { durable, internal, auto_delete: true, ..exchange });
        // It matches nothing. It goes with the exchange, and so takes the entrance along.
        broker::bind_exchange(last, &binding(&entrance, &self.name, Some(Field::new(TARGET, false))));
    }
}

pub fn look_for(call: &Context, exchange: &str) {
    broker::declare_exchange(call, &Exchange { passive: true, ..headers_exchange(exchange, None) });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_levels_of_a_delay_add_up_to_it_or_less_than_a_step_more() {
        for delay in [1, 249, 250, 251, 1000, 30 * 86_400_000, u64::from(u32::MAX), LONGEST_DELAY] {
            let fields = steering("x", delay);
            let waited: Millis = (0..LEVELS).filter(|&it| fields.contains(&digit(it))).map(|it| STEP << it).sum();
            assert!((delay..delay + STEP).contains(&waited), "{delay} takes {waited}");
        }
    }
}
