//! The properties that a rule can require.

use amqplug_sdk::Properties;
use serde::Deserialize;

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
pub struct Property(pub String, pub Presence);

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
