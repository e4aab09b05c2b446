//! Rejects publishes that are too large, lack a property or header, or are not well-formed JSON.

use amqplug_sdk::settings::{Patterns, Size};
use amqplug_sdk::{
    Message, MessageParts, MessageVerdict, Messages, Plugin, Properties, Subscriptions, Value, info, metrics, views,
};
use serde::Deserialize;
use serde::de::IgnoredAny;

const PRECONDITION_FAILED: u16 = 406;

type Presence = fn(&Properties) -> bool;

const PROPERTIES: [(&str, Presence); 12] = [
    ("content_type", |p| is_set(&p.content_type)),
    ("content_encoding", |p| is_set(&p.content_encoding)),
    ("delivery_mode", |p| p.delivery_mode.is_some()),
    ("priority", |p| p.priority.is_some()),
    ("correlation_id", |p| is_set(&p.correlation_id)),
    ("reply_to", |p| is_set(&p.reply_to)),
    ("expiration", |p| is_set(&p.expiration)),
    ("message_id", |p| is_set(&p.message_id)),
    ("timestamp", |p| p.timestamp.is_some()),
    ("type", |p| is_set(&p.kind)),
    ("user_id", |p| is_set(&p.user_id)),
    ("app_id", |p| is_set(&p.app_id)),
];

fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Property(String, Presence);

impl TryFrom<String> for Property {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        // The AMQP specification spells these with hyphens, and most libraries with underscores.
        let found = PROPERTIES.iter().find(|(known, _)| *known == name.replace('-', "_"));
        let known = || PROPERTIES.map(|(known, _)| known).join(", ");
        found
            .map(|&(name, test)| Self(name.into(), test))
            .ok_or_else(|| format!("unknown property `{name}`; expected one of: {}", known()))
    }
}

#[derive(Deserialize)]
struct Validate {
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    vhost: Option<Patterns>,
    exchange: Patterns,
    routing_key: Option<Patterns>,
    max_size: Option<Size>,
    required_properties: Vec<Property>,
    required_headers: Vec<String>,
    content_type: Option<Patterns>,
    json: bool,
}

/// The label for the metric, and the text for the publisher.
type Violation = (&'static str, String);

impl Rule {
    fn checks_metadata(&self) -> bool {
        !self.required_properties.is_empty() || !self.required_headers.is_empty() || self.content_type.is_some()
    }

    fn covers(&self, message: &Message) -> bool {
        let in_vhost =
            |vhost: &Patterns| views::client(message.client).is_none_or(|client| vhost.matches(&client.vhost));
        let has_key =
            |keys: &Patterns| keys.matches(&message.routing_key) || message.copied_keys().any(|key| keys.matches(&key));
        self.exchange.matches(&message.exchange)
            && self.routing_key.as_ref().is_none_or(has_key)
            && self.vhost.as_ref().is_none_or(in_vhost)
    }

    fn check(&self, message: &Message) -> Result<(), Violation> {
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
        if self.json {
            let body = message.body.as_deref().unwrap_or_default();
            check_json(body).map_err(|why| ("json", format!("the body is not JSON: {why}")))?;
        }
        Ok(())
    }
}

/// Builds nothing and does not recurse, so neither size nor depth can exhaust the plugin.
fn check_json(body: &[u8]) -> Result<(), String> {
    let text = std::str::from_utf8(body).map_err(|error| error.to_string())?;
    serde_json::from_str::<IgnoredAny>(text).map(drop).map_err(|error| error.to_string())
}

impl Plugin for Validate {
    type Settings = Self;

    fn configure(validate: Self) -> Result<(Self, Subscriptions), String> {
        let rules = &validate.rules;
        if let Some(index) =
            rules.iter().position(|rule| !rule.checks_metadata() && rule.max_size.is_none() && !rule.json)
        {
            let checks = "max_size, required_properties, required_headers, content_type and json";
            return Err(format!("rules[{index}]: expected at least one of {checks}"));
        }
        let parts = MessageParts {
            // Routing keys are also in the CC and BCC headers.
            properties: rules.iter().any(|rule| rule.checks_metadata() || rule.routing_key.is_some()),
            body: rules.iter().any(|rule| rule.json),
        };
        Ok((validate, Subscriptions::new().publishes(parts)))
    }
}

impl Messages for Validate {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        let result = self.rules.iter().filter(|rule| rule.covers(&message)).try_for_each(|rule| rule.check(&message));
        let Err((reason, text)) = result else { return MessageVerdict::Forward };
        metrics::count("rejected_total", &[("reason", reason)], 1);
        let Message { client, exchange, routing_key, .. } = message;
        info!("rejected a publish of client {client} to exchange '{exchange}' with key '{routing_key}': {text}");
        MessageVerdict::reject(PRECONDITION_FAILED, format!("PRECONDITION_FAILED - {text}"))
    }
}

amqplug_sdk::export!(Validate: Messages);

#[cfg(test)]
mod tests;
