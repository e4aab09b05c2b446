//! What the plugin keeps in the broker. `docs/policies/formats.md` describes it.
//!
//! A delay is a number of steps. Each binary digit of that has a level: a queue with one TTL, so that no message waits
//! behind a later one, and a headers exchange that sends a message into the queue or on to the level below.
//!
//! The levels dead-letter at least once, but only to each other. Toward applications' queues that would stall: the
//! broker keeps a message for good whose queue was deleted as it arrived, and after 32 of those passes on no more. So
//! the last step is taken in a queue that dead-letters at most once, unless the settings ask for the other.

use amqplug_sdk::broker::{self, Binding, Exchange, Queue};
use amqplug_sdk::calls::Context;
use amqplug_sdk::{Field, Millis};
use common::reserved::{DELAY_PREFIX, DELAY_SUFFIX};
use serde::{Deserialize, Serialize};

const STEP: Millis = 250;
const LEVELS: u32 = 25;
/// Some 97 days.
pub const LONGEST_DELAY: Millis = STEP * ((1 << LEVELS) - 1);

const AT_LEAST_ONCE: &str = "amqplug.delay.v1.at-least-once";
const AT_MOST_ONCE: &str = "amqplug.delay.v1.at-most-once";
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

fn at_least_once() -> Field {
    Field::new(format!("{STEERING}at-least-once"), true)
}

/// Rounded up, so that it is never early. `delay` is more than 0.
pub fn steering(exchange: &str, delay: Millis, is_at_least_once: bool) -> Vec<Field> {
    let steps = delay.div_ceil(STEP) - 1;
    let digits = (0..LEVELS).filter(|number| steps >> number & 1 == 1).map(digit);
    digits.chain(is_at_least_once.then(at_least_once)).chain([Field::new(TARGET, exchange)]).collect()
}

fn binding(source: &str, destination: &str, header: Option<Field>) -> Binding {
    let arguments = [Field::new("x-match", "all-with-x")].into_iter().chain(header).collect();
    Binding { source: source.into(), destination: destination.into(), routing_key: String::new(), arguments }
}

fn headers_exchange(name: &str, alternate: Option<&str>) -> Exchange {
    let arguments = alternate.map(|it| Field::new("alternate-exchange", it)).into_iter().collect();
    Exchange { internal: true, arguments, ..Exchange::durable(name, "headers") }
}

/// A queue, and an exchange of its name that sends it the messages with `header` and the others to `next`.
fn declare_stage(call: &Context, queue: &Queue, header: Option<Field>, next: Option<&str>) {
    broker::declare_queue(call, queue);
    broker::declare_exchange(call, &headers_exchange(&queue.name, next));
    broker::bind_queue(call, &binding(&queue.name, &queue.name, header));
}

/// From the bottom up, so that what exists always leads somewhere.
pub fn declare_levels(call: &Context) {
    // Dead-lettering at least once also keeps a message that no queue takes.
    declare_stage(call, &common::expiring_queue(DUE, 0, &[]), Some(at_least_once()), None);
    // The strategy is the default, but a broker's policy must not change it.
    let to_due = [("x-dead-letter-exchange", DUE), ("x-dead-letter-strategy", "at-most-once")];
    // The wait here gives applications' queues a moment to start before an overdue backlog reaches them.
    declare_stage(call, &common::expiring_queue(AT_MOST_ONCE, STEP, &to_due), None, None);
    declare_stage(call, &common::wait_queue(AT_LEAST_ONCE, STEP, DUE), Some(at_least_once()), Some(AT_MOST_ONCE));
    for number in 0..LEVELS {
        let below = number.checked_sub(1).map_or(AT_LEAST_ONCE.into(), level);
        declare_stage(
            call,
            &common::wait_queue(&level(number), STEP << number, &below),
            Some(digit(number)),
            Some(&below),
        );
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
    fn the_levels_of_a_delay_and_the_last_step_add_up_to_it_or_less_than_a_step_more() {
        for delay in [1, 249, 250, 251, 1000, 30 * 86_400_000, u64::from(u32::MAX), LONGEST_DELAY] {
            let fields = steering("x", delay, false);
            let waited: Millis = (0..LEVELS).filter(|&it| fields.contains(&digit(it))).map(|it| STEP << it).sum();
            assert!((delay..delay + STEP).contains(&(waited + STEP)), "{delay} takes {waited}");
        }
    }
}
