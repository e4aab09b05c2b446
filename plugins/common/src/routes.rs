//! The ways in which a client can have messages reach an exchange or a queue.

use std::borrow::Cow;

use amqplug_sdk::{Direction, Field, Message, Method, Subscriptions, Value};

/// RabbitMQ strips CR and LF from the names of queues and exchanges, so "sec\nret" is "secret".
pub fn resource(name: &str) -> Cow<'_, str> {
    let breaks = ['\r', '\n'];
    if name.contains(breaks) { name.replace(breaks, "").into() } else { name.into() }
}

/// A request that has the broker pass messages on by itself.
#[derive(Debug, PartialEq)]
pub enum Forwarding<'a> {
    /// By a binding or an `alternate-exchange`. Messages keep their routing keys.
    ToExchange {
        source: Cow<'a, str>,
        exchange: Cow<'a, str>,
    },
    ToQueue {
        source: Cow<'a, str>,
        queue: Cow<'a, str>,
    },
    /// Without a routing key, each message keeps its own. With several, the broker's choice is unknown.
    DeadLetter {
        queue: Cow<'a, str>,
        exchange: Cow<'a, str>,
        routing_keys: Vec<&'a str>,
    },
}

impl<'a> Forwarding<'a> {
    pub fn subscribe(subscriptions: Subscriptions) -> Subscriptions {
        let (exchange_declare, exchange_bind, queue_declare, queue_bind) = ((40, 10), (40, 30), (50, 10), (50, 20));
        [exchange_declare, exchange_bind, queue_declare, queue_bind]
            .into_iter()
            .fold(subscriptions, |all, (class, method)| all.method(Direction::ToBroker, class, method))
    }

    pub fn of(method: &'a Method) -> Vec<Self> {
        match method {
            Method::ExchangeBind(it) => {
                vec![Self::ToExchange { source: resource(&it.source), exchange: resource(&it.destination) }]
            }
            Method::QueueBind(it) => {
                vec![Self::ToQueue { source: resource(&it.source), queue: resource(&it.destination) }]
            }
            Method::ExchangeDeclare(it) if !it.passive => names(&it.arguments, "alternate-exchange")
                .map(|exchange| Self::ToExchange { source: resource(&it.exchange), exchange })
                .collect(),
            Method::QueueDeclare(it) if !it.passive => {
                let keys = || values(&it.arguments, "x-dead-letter-routing-key").filter_map(Value::as_str).collect();
                names(&it.arguments, "x-dead-letter-exchange")
                    .map(|exchange| Self::DeadLetter { queue: resource(&it.queue), exchange, routing_keys: keys() })
                    .collect()
            }
            _ => Vec::new(),
        }
    }
}

fn values<'a>(arguments: &'a [Field], name: &'a str) -> impl Iterator<Item = &'a Value> {
    arguments.iter().filter(move |field| field.name == name).map(|field| &field.value)
}

/// The broker refuses a value of any other type, and one that is not UTF-8 names no exchange.
fn names<'a>(arguments: &'a [Field], name: &'a str) -> impl Iterator<Item = Cow<'a, str>> {
    values(arguments, name).filter_map(Value::as_str).map(resource)
}

/// The routing key and those in `CC` and `BCC`.
pub fn keys_of(message: &Message) -> impl Iterator<Item = Cow<'_, str>> {
    std::iter::once(message.routing_key.as_str().into()).chain(message.copied_keys().map(Cow::Owned))
}

pub fn is_default_exchange(name: &str) -> bool {
    matches!(&*resource(name), "" | "amq.default")
}
