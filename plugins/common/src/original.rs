//! A message as its application knows it, while it waits in a plugin's queues and when it has left them.
//!
//! Some of its parts would be acted on or overwritten there. They travel in one header, a table, which
//! `docs/policies/formats.md` describes.

use amqplug_sdk::{Change, Field, Message, MessageVerdict, Properties, Value};

use crate::reserved;

const CC: &str = "CC";
const DEATHS: &str = "x-death";
/// What the broker writes when it dead-letters a message. RabbitMQ 3 would take an earlier death for a cycle.
const HISTORY: [&str; 7] = [
    DEATHS,
    "x-first-death-queue",
    "x-first-death-reason",
    "x-first-death-exchange",
    "x-last-death-queue",
    "x-last-death-reason",
    "x-last-death-exchange",
];

/// How one plugin marks what is its own.
#[derive(Clone, Copy)]
pub struct Format {
    pub header: &'static str,
    /// For the names of queues and exchanges.
    pub owns: fn(&str) -> bool,
    /// The broker takes a `user_id` only from that user, so it must travel if another login is to publish.
    pub carries_user: bool,
}

pub struct Original {
    format: Format,
    pub exchange: String,
    pub routing_key: String,
    pub properties: Properties,
    /// Those of `HISTORY`, and `CC` if it was [set aside](Self::set_cc_aside).
    headers: Vec<Field>,
    /// The header as it arrived, with the plugin's own entries.
    pub carried: Vec<Field>,
}

fn text<'a>(fields: &'a [Field], name: &str) -> Option<&'a str> {
    Field::find(fields, name)?.as_str()
}

fn put(fields: &mut Vec<Field>, name: &str, value: impl Into<Value>) {
    match fields.iter_mut().find(|field| field.name == name) {
        Some(field) => field.value = value.into(),
        None => fields.push(Field::new(name, value)),
    }
}

fn deaths(headers: &[Field]) -> Vec<Vec<Field>> {
    let entries = Field::find(headers, DEATHS).and_then(Value::to_array).unwrap_or_default();
    entries.iter().filter_map(Value::to_table).collect()
}

impl Format {
    /// A publisher's own copy of the header counts for nothing.
    pub fn of_publish(self, message: &Message) -> Original {
        self.read(message, Vec::new())
    }

    /// For a publish that is not to wait.
    pub fn remove_forged(self, message: &Message) -> MessageVerdict {
        match message.header(self.header) {
            Some(_) => Change::new().remove_header(self.header).into(),
            None => MessageVerdict::Forward,
        }
    }

    pub fn of_delivery(self, message: &Message) -> Original {
        self.read(message, message.header(self.header).and_then(Value::to_table).unwrap_or_default())
    }

    fn read(self, message: &Message, carried: Vec<Field>) -> Original {
        let kept = |name| text(&carried, name).map(String::from);
        let mut properties = message.properties().cloned().unwrap_or_default();
        properties.expiration = properties.expiration.or_else(|| kept("expiration"));
        // Consumers trust it, and whoever publishes past the plugin can write the header.
        let is_vouched_for = self.carries_user && (self.owns)(&message.exchange);
        properties.user_id = properties.user_id.or_else(|| kept("user-id").filter(|_| is_vouched_for));
        // One that its application has dead-lettered since shows that route, as it would have.
        let is_by_name =
            message.exchange.is_empty() && kept("queue").is_some_and(|it| message.routing_key.starts_with(&it));
        // No client publishes to a reserved exchange, and the next plugin would take that as vouching for the header.
        let exchange = kept("exchange").filter(|name| !reserved::is_any(name));
        let route = exchange.zip(kept("routing-key")).filter(|_| is_by_name || (self.owns)(&message.exchange));
        let (exchange, routing_key) = route.unwrap_or_else(|| (message.exchange.clone(), message.routing_key.clone()));
        Original { format: self, exchange, routing_key, properties, headers: self.history(message, &carried), carried }
    }

    /// The headers that were carried, and the deaths since then that were not in the plugin's queues.
    fn history(self, message: &Message, carried: &[Field]) -> Vec<Field> {
        let is_own = |death: &[Field], name| text(death, name).is_some_and(self.owns);
        let (own, mut recent): (Vec<_>, Vec<_>) =
            deaths(message.headers()).into_iter().partition(|it| is_own(it, "queue"));
        if own.is_empty() && carried.is_empty() {
            return message.headers().iter().filter(|header| HISTORY.contains(&&*header.name)).cloned().collect();
        }
        let mut headers = Field::find(carried, "headers").and_then(Value::to_table).unwrap_or_default();
        headers.retain(|header| header.name == CC || HISTORY.contains(&&*header.name));
        if recent.is_empty() {
            return headers;
        }
        for death in &mut recent {
            if let Some(exchange) = text(carried, "exchange").filter(|_| is_own(death, "exchange")) {
                put(death, "exchange", exchange);
            }
        }
        for part in ["queue", "reason", "exchange"] {
            let (first, last) = (format!("x-first-death-{part}"), format!("x-last-death-{part}"));
            if let Some(value) = text(&recent[recent.len() - 1], part).filter(|_| text(&headers, &first).is_none()) {
                put(&mut headers, &first, value);
            }
            if let Some(value) = text(&recent[0], part).filter(|_| message.header(&last).is_some()) {
                put(&mut headers, &last, value);
            }
        }
        let all = merged(recent, deaths(&headers));
        put(&mut headers, DEATHS, Value::array(&all.iter().map(|death| Value::table(death)).collect::<Vec<_>>()));
        headers
    }
}

/// The broker keeps one entry for each queue and reason, with a count.
fn merged(mut recent: Vec<Vec<Field>>, earlier: Vec<Vec<Field>>) -> Vec<Vec<Field>> {
    let count = |death: &[Field]| Field::find(death, "count").and_then(Value::as_i64).unwrap_or(1);
    let fresh = recent.len();
    for death in earlier {
        let is_same =
            |other: &&mut Vec<Field>| ["queue", "reason"].iter().all(|part| text(other, part) == text(&death, part));
        match recent[..fresh].iter_mut().find(is_same) {
            Some(same) => {
                let sum = count(same).saturating_add(count(&death));
                put(same, "count", sum);
            }
            None => recent.push(death),
        }
    }
    recent
}

impl Original {
    /// Has `CC` travel in the plugin's header too, where the broker does not route by it.
    pub fn set_cc_aside(&mut self, message: &Message) {
        message.header(CC).into_iter().for_each(|value| put(&mut self.headers, CC, value.clone()));
    }

    /// Only then are the properties replaced, since a plugin is not shown those exactly that are not UTF-8.
    fn has_travelling_properties(&self) -> bool {
        self.properties.expiration.is_some() || (self.format.carries_user && self.properties.user_id.is_some())
    }

    fn stripping(&self) -> Change {
        Change { remove_headers: HISTORY.map(String::from).into(), ..Change::new() }.remove_header(self.format.header)
    }

    /// Makes the message what its consumer expects.
    pub fn restore(&self) -> Change {
        Change {
            exchange: Some(self.exchange.clone()),
            routing_key: Some(self.routing_key.clone()),
            properties: self.has_travelling_properties().then(|| self.properties.clone()),
            set_headers: self.headers.clone(),
            ..self.stripping()
        }
    }

    /// Readies the message for its wait. `own` goes into the header too.
    pub fn pack(&self, own: &[Field]) -> Change {
        let mut properties = self.properties.clone();
        let user = if self.format.carries_user { properties.user_id.take() } else { None };
        let (exchange, routing_key) = (Some(self.exchange.clone()), Some(self.routing_key.clone()));
        let texts = [
            ("exchange", exchange),
            ("routing-key", routing_key),
            ("expiration", properties.expiration.take()),
            ("user-id", user),
        ];
        let mut fields: Vec<_> = texts.into_iter().filter_map(|(name, text)| Some(Field::new(name, text?))).collect();
        fields.extend((!self.headers.is_empty()).then(|| Field::new("headers", Value::table(&self.headers))));
        fields.extend_from_slice(own);
        let change = Change { properties: self.has_travelling_properties().then_some(properties), ..self.stripping() };
        let change = self.headers.iter().fold(change, |change, header| change.remove_header(&header.name));
        change.set_header(self.format.header, Value::table(&fields))
    }
}

#[cfg(test)]
mod tests {
    use amqplug_sdk::testing::message;

    use super::*;

    const FORMAT: Format = Format { header: "kept", owns: |name| name.starts_with("own"), carries_user: true };

    fn death(queue: &str, exchange: &str, count: i64) -> Value {
        let texts = [("queue", queue), ("reason", "expired"), ("exchange", exchange)]
            .map(|(name, text)| Field::new(name, text));
        Value::table(&[&texts[..], &[Field::new("count", count)]].concat())
    }

    fn changed(mut message: Message, change: Change) -> Message {
        let metadata = message.metadata.as_mut().unwrap();
        metadata.properties = change.properties.unwrap();
        metadata.headers.retain(|header| !change.remove_headers.contains(&header.name));
        metadata.headers.extend(change.set_headers);
        Message {
            exchange: change.exchange.unwrap_or(message.exchange),
            routing_key: change.routing_key.unwrap_or(message.routing_key),
            ..message
        }
    }

    fn published() -> Message {
        let headers = [("a", 1.into()), (DEATHS, Value::array(&[death("jobs", "x", 2)])), (HISTORY[1], "jobs".into())];
        let mut message = message("x", "k", &headers, b"");
        let (expiration, user_id) = (Some("5".into()), Some("shop".into()));
        message.metadata.as_mut().unwrap().properties = Properties { expiration, user_id, ..Properties::default() };
        message
    }

    /// What a consumer sees of a message that has waited, and has died in these queues.
    fn delivered(exchange: &str, deaths: &[Value]) -> Message {
        let mut waiting = changed(published(), FORMAT.of_publish(&published()).pack(&[]));
        assert_eq!((waiting.properties(), waiting.header(DEATHS)), (Some(&Properties::default()), None));
        let history = [Field::new(DEATHS, Value::array(deaths)), Field::new(HISTORY[1], "own.wait")];
        waiting.metadata.as_mut().unwrap().headers.extend(history);
        waiting.exchange = exchange.into();
        let change = FORMAT.of_delivery(&waiting).restore();
        changed(waiting, change)
    }

    #[test]
    fn a_message_comes_back_as_it_was() {
        assert_eq!(delivered("own.back", &[death("own.wait", "own.in", 1)]), published());
    }

    #[test]
    fn a_later_death_keeps_its_route_and_adds_to_the_count() {
        let message = delivered("dead", &[death("jobs", "own.back", 1), death("own.wait", "own.in", 1)]);
        assert_eq!(
            (&*message.exchange, message.header(DEATHS)),
            ("dead", Some(&Value::array(&[death("jobs", "x", 3)])))
        );
    }

    #[test]
    fn a_forged_header_cannot_make_a_message_seem_to_have_waited() {
        let route = [("queue", "q"), ("exchange", "amqplug.retry.v1.q.back"), ("routing-key", "k")];
        let carried = Value::table(&route.map(|(name, text)| Field::new(name, text)));
        assert_eq!(FORMAT.of_delivery(&message("", "q", &[("kept", carried)], b"")).exchange, "");
    }

    #[test]
    fn a_forged_header_sets_no_user_and_no_other_header() {
        let stamp = Value::table(&[Field::new("x-amqplug-user", "admin")]);
        let carried = Value::table(&[Field::new("user-id", "admin"), Field::new("headers", stamp)]);
        let forged = message("x", "k", &[("kept", carried)], b"");
        for change in [FORMAT.of_publish(&forged).restore(), FORMAT.of_delivery(&forged).restore()] {
            assert_eq!((change.properties, change.set_headers), (None, Vec::new()));
        }
    }
}
