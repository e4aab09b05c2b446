//! Reading messages and writing verdicts.

use crate::{Change, Field, Message, MessageVerdict, Properties, Rejection, Reply, Value};

impl Message {
    /// `None` unless the plugin subscribed to properties.
    pub fn properties(&self) -> Option<&Properties> {
        self.metadata.as_ref().map(|metadata| &metadata.properties)
    }

    /// Empty unless the plugin subscribed to properties.
    pub fn headers(&self) -> &[Field] {
        self.metadata.as_ref().map_or(&[], |metadata| &metadata.headers)
    }

    /// The first header of this name. Without a subscription to properties, use [`headers::get`](crate::headers::get).
    pub fn header(&self, name: &str) -> Option<&Value> {
        Field::find(self.headers(), name)
    }

    /// The further routing keys in the `CC` and `BCC` headers. RabbitMQ routes a publish by these
    /// too, so a rule about routing keys that overlooks them is easily dodged.
    pub fn copied_keys(&self) -> impl Iterator<Item = String> {
        let lists = self.headers().iter().filter(|header| header.name == "CC" || header.name == "BCC");
        lists.filter_map(|header| header.value.to_array()).flatten().filter_map(|key| match key {
            Value::Text(key) => Some(key),
            Value::Bytes(key) => Some(String::from_utf8_lossy(&key).into_owned()),
            _ => None,
        })
    }
}

#[allow(clippy::derivable_impls, reason = "the type is generated")]
impl Default for Properties {
    fn default() -> Self {
        Self {
            content_type: None,
            content_encoding: None,
            delivery_mode: None,
            priority: None,
            correlation_id: None,
            reply_to: None,
            expiration: None,
            message_id: None,
            timestamp: None,
            kind: None,
            user_id: None,
            app_id: None,
        }
    }
}

impl Default for Change {
    fn default() -> Self {
        Self::new()
    }
}

impl Change {
    /// A change that changes nothing yet.
    pub fn new() -> Self {
        Self {
            exchange: None,
            routing_key: None,
            properties: None,
            set_headers: Vec::new(),
            remove_headers: Vec::new(),
            body: None,
        }
    }

    /// Adds a header, or replaces the one of this name.
    pub fn set_header(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.set_headers.push(Field::new(name, value));
        self
    }

    pub fn remove_header(mut self, name: impl Into<String>) -> Self {
        self.remove_headers.push(name.into());
        self
    }
}

impl From<Change> for MessageVerdict {
    fn from(change: Change) -> Self {
        Self::Change(change)
    }
}

impl MessageVerdict {
    /// Rejects the message. A delivery is not requeued.
    pub fn reject(code: u16, text: impl Into<String>) -> Self {
        Self::Reject(Rejection { reply: Reply::new(code, text), requeue: false })
    }
}

impl Reply {
    pub fn new(code: u16, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }
}
