//! How to make the copy of a delivery. It is worked out at the delivery, since a settlement does not show the message.

use amqplug_sdk::broker::Publication;
use amqplug_sdk::{Field, Properties, Value};
use common::original::{Format, Original};
use common::{TRIES, reserved};
use serde::{Deserialize, Serialize};

use crate::topology::{self, Destination};

pub const FORMAT: Format = Format { header: "x-amqplug-retry-v1", owns: reserved::is_retrys, carries_user: true };
/// A quorum queue's count is of the original's deliveries.
const COUNTERS: [&str; 2] = ["x-delivery-count", "x-acquired-count"];

#[derive(Serialize, Deserialize)]
pub struct Copy {
    pub queue: String,
    /// Those that have failed, if this one does.
    pub tries: u32,
    routing_key: String,
    properties: Option<Replacement>,
    /// The plugin's header, as on the wire.
    header: Vec<u8>,
    remove_headers: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Replacement(#[serde(with = "PropertiesNote")] Properties);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Properties")]
struct PropertiesNote {
    content_type: Option<String>,
    content_encoding: Option<String>,
    delivery_mode: Option<u8>,
    priority: Option<u8>,
    correlation_id: Option<String>,
    reply_to: Option<String>,
    expiration: Option<String>,
    message_id: Option<String>,
    timestamp: Option<u64>,
    kind: Option<String>,
    user_id: Option<String>,
    app_id: Option<String>,
}

impl Copy {
    pub fn new(original: &Original, queue: String) -> Self {
        let carried = |name| Field::find(&original.carried, name);
        let earlier = carried("tries").and_then(Value::as_i64).and_then(|tries| u32::try_from(tries).ok());
        // A message that was dead-lettered to another queue starts anew there.
        let earlier = earlier.filter(|_| carried("queue").and_then(Value::as_str) == Some(&queue));
        let tries = earlier.unwrap_or(0).saturating_add(1);
        let mut change = original.pack(&[Field::new("queue", &*queue), Field::new("tries", i64::from(tries))]);
        let Some(Field { value: Value::Raw(header), .. }) = change.set_headers.pop() else {
            unreachable!("pack sets one table")
        };
        let (routing_key, properties) = (original.routing_key.clone(), change.properties.map(Replacement));
        Self { queue, tries, routing_key, properties, header, remove_headers: change.remove_headers }
    }

    /// A plugin is shown three bytes for each one that is not UTF-8, and cannot pass on more than 255.
    pub fn fits(&self) -> bool {
        let properties = self.properties.iter().flat_map(|Replacement(it)| {
            [
                &it.content_type,
                &it.content_encoding,
                &it.correlation_id,
                &it.reply_to,
                &it.message_id,
                &it.kind,
                &it.app_id,
            ]
        });
        properties.flatten().chain([&self.routing_key]).all(|text| text.len() <= 255)
    }

    pub fn publication(&self, destination: Destination) -> Publication {
        let copy = match destination {
            Destination::Wait(delay) => Publication::copy(topology::wait(&self.queue, delay), &self.routing_key),
            Destination::Parked => Publication::copy("", topology::parked(&self.queue)),
        };
        let remove_headers = self.remove_headers.iter().cloned().chain(COUNTERS.map(String::from)).collect();
        Publication { properties: self.properties.as_ref().map(|it| it.0.clone().into()), remove_headers, ..copy }
            .set_header(FORMAT.header, Value::Raw(self.header.clone()))
            .set_header(TRIES, i64::from(self.tries))
            .mandatory()
    }
}
