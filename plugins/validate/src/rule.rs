//! One rule: which messages it covers, what they must be like, and which routes would get past it.

use amqplug_sdk::settings::{Patterns, Size};
use amqplug_sdk::{ClientId, Message, MessageParts, Value, views};
use common::routes::{self, Forwarding};
use serde::Deserialize;

use crate::json::{self, Schema};
use crate::property::Property;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Rule {
    vhost: Option<Patterns>,
    exchange: Option<Patterns>,
    routing_key: Option<Patterns>,
    queue: Option<Patterns>,
    trusted_sources: Option<Patterns>,
    max_size: Option<Size>,
    required_properties: Vec<Property>,
    required_headers: Vec<String>,
    content_type: Option<Patterns>,
    json: bool,
    schema: Option<Schema>,
}

/// The label for the metric, and the text for the publisher.
pub type Violation = (&'static str, String);

fn has(patterns: &Option<Patterns>, name: &str) -> bool {
    patterns.as_ref().is_some_and(|patterns| patterns.matches(name))
}

fn has_all(patterns: &Option<Patterns>) -> bool {
    patterns.as_ref().is_none_or(|it| it.0.iter().any(|pattern| pattern.as_str() == "*"))
}

impl Rule {
    fn checks_metadata(&self) -> bool {
        !self.required_properties.is_empty() || !self.required_headers.is_empty() || self.content_type.is_some()
    }

    pub fn check_settings(&self) -> Result<(), &'static str> {
        if !self.checks_metadata() && self.max_size.is_none() && !self.parts().body {
            Err(
                "expected at least one of max_size, required_properties, required_headers, content_type, json and schema",
            )
        } else if self.queue.is_some() && self.routing_key.is_some() && self.exchange.is_none() {
            Err("with a queue, routing_key needs an exchange to apply to")
        } else {
            Ok(())
        }
    }

    pub fn parts(&self) -> MessageParts {
        // Routing keys are also in the CC and BCC headers.
        let properties = self.checks_metadata() || self.routing_key.is_some() || self.queue.is_some();
        MessageParts { properties, body: self.json || self.schema.is_some() }
    }

    fn is_for(&self, client: ClientId) -> bool {
        self.vhost.as_ref().is_none_or(|vhost| views::client(client).is_none_or(|client| vhost.matches(&client.vhost)))
    }

    fn has_exchange(&self, name: &str) -> bool {
        self.exchange.as_ref().map_or(self.queue.is_none(), |exchanges| exchanges.matches(name))
    }

    /// None stands for any key.
    fn has_route(&self, exchange: &str, key: Option<&str>) -> bool {
        let matches = |patterns: &Patterns| key.is_none_or(|key| patterns.matches(key));
        let names_queue = |queues: &Patterns| key.is_none_or(|key| queues.matches(&routes::resource(key)));
        (self.has_exchange(exchange) && self.routing_key.as_ref().is_none_or(matches))
            || (routes::is_default_exchange(exchange) && self.queue.as_ref().is_some_and(names_queue))
    }

    pub fn covers(&self, message: &Message) -> bool {
        let exchange = routes::resource(&message.exchange);
        routes::keys_of(message).any(|key| self.has_route(&exchange, Some(&key))) && self.is_for(message.client)
    }

    /// The source and the target, if messages that this rule has not seen would reach what it covers.
    pub fn bypass<'a>(&self, client: ClientId, forwarding: &'a Forwarding) -> Option<(&'a str, &'a str)> {
        let (source, target, is_bypass) = match forwarding {
            Forwarding::ToExchange { source, exchange } => {
                (source, &**exchange, self.has_exchange(exchange) && !self.has_exchange(source))
            }
            Forwarding::ToQueue { source, queue } => (
                source,
                &**queue,
                has(&self.queue, queue) && !(self.has_exchange(source) && has_all(&self.routing_key)),
            ),
            Forwarding::DeadLetter { queue, exchange, routing_keys } => {
                let routing_key = if let [key] = routing_keys[..] { Some(key) } else { None };
                let sees_all = self.has_exchange("") && has_all(&self.exchange);
                let was_seen =
                    has(&self.queue, queue) || (sees_all && (routing_key.is_none() || has_all(&self.routing_key)));
                let target = routing_key.filter(|_| routes::is_default_exchange(exchange)).unwrap_or(exchange);
                (queue, target, self.has_route(exchange, routing_key) && !was_seen)
            }
        };
        (is_bypass && !has(&self.trusted_sources, source) && self.is_for(client)).then_some((source, target))
    }

    pub fn check(&self, message: &Message) -> Result<(), Violation> {
        if let Some(Size(max)) = self.max_size.filter(|max| message.size > max.0) {
            return Err(("size", format!("the body has {} bytes, and the limit is {max}", message.size)));
        }
        let properties = message.properties();
        if let Some(Property(name, _)) =
            self.required_properties.iter().find(|wanted| !properties.is_some_and(wanted.1))
        {
            return Err(("property", format!("the property {name} is missing")));
        }
        let is_missing = |name: &&String| matches!(message.header(name), None | Some(Value::Void));
        if let Some(name) = self.required_headers.iter().find(is_missing) {
            return Err(("header", format!("the header {name} is missing")));
        }
        let content_type = properties.and_then(|properties| properties.content_type.as_deref()).unwrap_or("");
        if self.content_type.as_ref().is_some_and(|allowed| !allowed.matches(content_type)) {
            return Err(("content_type", format!("the content type '{content_type}' is not allowed")));
        }
        let body = message.body.as_deref().unwrap_or_default();
        let not_json = |why: &dyn std::fmt::Display| ("json", format!("the body is not JSON: {why}"));
        match &self.schema {
            Some(schema) => {
                let value = serde_json::from_slice(body).map_err(|why| not_json(&why))?;
                schema.check(&value).map_err(|why| ("schema", why))
            }
            None if self.json => json::check(body).map_err(|why| not_json(&why)),
            None => Ok(()),
        }
    }
}
