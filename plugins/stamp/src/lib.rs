//! Adds headers that say who published a message and when, and starts a trace where there is none.

use amqplug_sdk::settings::{OneOrMany, Patterns};
use amqplug_sdk::{
    Change, Message, MessageParts, MessageVerdict, Messages, Plugin, Subscriptions, Value, clock, metrics, random,
    views,
};
use common::routes;
use serde::Deserialize;

const TRACEPARENT: &str = "traceparent";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Header {
    Address,
    User,
    Vhost,
    Time,
    Traceparent,
}

impl Header {
    /// What follows the prefix. A trace context has none, and is the publisher's to set.
    fn name(self) -> Option<&'static str> {
        match self {
            Self::Address => Some("address"),
            Self::User => Some("user"),
            Self::Vhost => Some("vhost"),
            Self::Time => Some("time"),
            Self::Traceparent => None,
        }
    }
}

#[derive(Deserialize)]
#[serde(default)]
struct Stamp {
    headers: OneOrMany<Header>,
    prefix: String,
    exchange: Patterns,
    routing_key: Patterns,
    sample_ratio: f64,
    remove_elsewhere: bool,
}

impl Default for Stamp {
    fn default() -> Self {
        Self {
            headers: OneOrMany(vec![Header::Address, Header::User, Header::Time, Header::Traceparent]),
            prefix: "x-amqplug-".into(),
            exchange: Patterns::default(),
            routing_key: Patterns::default(),
            sample_ratio: 1.0,
            remove_elsewhere: true,
        }
    }
}

impl Plugin for Stamp {
    type Settings = Self;

    fn configure(stamp: Self) -> Result<(Self, Subscriptions), String> {
        // The most that AMQP promises for a field's name is 128 bytes.
        if stamp.prefix.len() > 120 {
            return Err("prefix: must be at most 120 bytes".into());
        }
        if !(0.0..=1.0).contains(&stamp.sample_ratio) {
            return Err("sample_ratio: must be from 0 to 1".into());
        }
        let reads_headers = stamp.headers.0.contains(&Header::Traceparent)
            || stamp.routing_key != Patterns::default()
            || (stamp.remove_elsewhere && stamp.exchange != Patterns::default());
        let parts = if reads_headers { MessageParts::PROPERTIES } else { MessageParts::ROUTE };
        Ok((stamp, Subscriptions::new().publishes(parts)))
    }
}

impl Stamp {
    fn covers(&self, message: &Message) -> bool {
        self.exchange.matches(&message.exchange) && routes::keys_of(message).any(|key| self.routing_key.matches(&key))
    }

    fn remove_forged(&self, message: &Message) -> MessageVerdict {
        let is_stamp = |name: &str| self.headers.0.iter().any(|header| header.name() == Some(name));
        let forged = message.headers().iter().filter(|it| it.name.strip_prefix(&self.prefix).is_some_and(is_stamp));
        let remove_headers: Vec<_> = forged.map(|header| header.name.clone()).collect();
        if remove_headers.is_empty() || !self.remove_elsewhere {
            return MessageVerdict::Forward;
        }
        metrics::count("removed_total", &[], 1);
        Change { remove_headers, ..Change::new() }.into()
    }

    /// A new W3C trace context. Neither of its ids may be all zeros.
    fn traceparent(&self) -> String {
        let (trace_high, trace_low, parent) = (random::next().max(1), random::next(), random::next().max(1));
        let sampled = f64::from(random::next() as u32) < self.sample_ratio * 2f64.powi(32);
        format!("00-{trace_high:016x}{trace_low:016x}-{parent:016x}-{:02x}", u8::from(sampled))
    }
}

impl Messages for Stamp {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        if !self.covers(&message) {
            return self.remove_forged(&message);
        }
        let client = views::client(message.client).expect("the client of an event can be found");
        let mut change = Change::new();
        for header in &self.headers.0 {
            // A publisher's own header of the same name is replaced, so consumers can trust these.
            let value: Value = match header {
                Header::Address => client.address.as_str().into(),
                Header::User => client.user.as_str().into(),
                Header::Vhost => client.vhost.as_str().into(),
                Header::Time => (clock::unix_millis() as i64).into(),
                Header::Traceparent => {
                    if matches!(message.header(TRACEPARENT), None | Some(Value::Void)) {
                        metrics::count("traces_started_total", &[], 1);
                        change = change.set_header(TRACEPARENT, self.traceparent());
                    }
                    continue;
                }
            };
            change = change.set_header([&self.prefix, header.name().unwrap_or_default()].concat(), value);
        }
        if change.set_headers.is_empty() { MessageVerdict::Forward } else { change.into() }
    }
}

amqplug_sdk::export!(Stamp: Messages);

#[cfg(test)]
mod tests;
