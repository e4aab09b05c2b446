//! Every place in a frame that can hold a name.

use std::borrow::Cow;

use super::rule::{Kind, NameMap, Way, translate};
use crate::frame::{Method, Properties, Table, TableBuilder, Value};

const LONGEST_NAME: usize = 255;

/// Translates one way for one client.
#[derive(Clone, Copy)]
pub struct Translator<'a> {
    pub maps: &'a [NameMap],
    pub way: Way,
    /// Each as the client has it and as the broker does.
    pub user: (&'a str, &'a str),
    pub vhost: (&'a str, &'a str),
}

impl Translator<'_> {
    fn name<'n>(self, kind: Kind, name: &'n [u8]) -> Cow<'n, [u8]> {
        translate(self.maps, self.way, kind, name)
    }

    /// For a place that holds a short string.
    fn short<'n>(self, kind: Kind, name: &'n [u8]) -> Result<Cow<'n, [u8]>, String> {
        match self.name(kind, name) {
            long if long.len() > LONGEST_NAME && self.way == Way::ToBroker => {
                Err(format!("a name of {} bytes is too long once a plugin has mapped it", name.len()))
            }
            long if long.len() > LONGEST_NAME => Ok(name.into()),
            mapped => Ok(mapped),
        }
    }

    /// The binding key that a client means by a queue's name, both as the broker has them.
    pub fn key_for(self, queue: &[u8]) -> Vec<u8> {
        let own = Self { way: Way::ToClient, ..self }.name(Kind::Queue, queue);
        Self { way: Way::ToBroker, ..self }.short(Kind::RoutingKey, &own).map_or_else(|_| queue.into(), Cow::into_owned)
    }

    /// Returns the payload. The error is why the broker cannot be sent it.
    pub fn method(self, mut method: Method) -> Result<Vec<u8>, String> {
        if let Method::QueueDeclare { queue, .. } = method
            && (Self { way: Way::ToClient, ..self }).name(Kind::Queue, &self.name(Kind::Queue, queue)) != queue
        {
            return Err("a plugin has given this queue another name, by which it must be declared".into());
        }
        let (mut new_names, mut new_table, mut new_text) = (Vec::new(), None, None);
        let (names, arguments) = places(&mut method);
        for (kind, name) in names {
            new_names.push(self.short(kind, name)?);
        }
        if let Some(arguments) = arguments {
            new_table = Some(self.arguments(*arguments));
        }
        if let Method::ChannelClose { text, .. } | Method::ConnectionClose { text, .. } = method {
            new_text = Some(self.error_text(text));
        }

        let mut method = method;
        let (names, arguments) = places(&mut method);
        names.into_iter().zip(&new_names).for_each(|((_, place), name)| *place = name);
        arguments.zip(new_table.as_ref()).into_iter().for_each(|(place, table)| *place = table.table());
        if let (Method::ChannelClose { text, .. } | Method::ConnectionClose { text, .. }, Some(new)) =
            (&mut method, &new_text)
        {
            *text = new.as_bytes();
        }
        Ok(method.to_vec())
    }

    /// Returns the method's payload and the properties, both of which have been checked.
    pub fn message(self, payload: &[u8], properties: &[u8]) -> Result<(Vec<u8>, Vec<u8>), String> {
        let mut method = Method::parse(payload).map_err(|why| why.to_string())?;
        let key_kind = Kind::of_key(method.route_mut().map_or(&[], |(exchange, _)| exchange));
        let old = Properties::parse(properties).map_err(|why| why.to_string())?;
        let reply_to = old.reply_to.map(|queue| self.short(Kind::Queue, queue)).transpose()?;
        let headers = old.headers.map(|headers| self.headers(headers, key_kind));
        // The broker checks it against its own login. Many clients may share that, so it has no way back.
        let is_own = self.way == Way::ToBroker && old.user_id == Some(self.user.0.as_bytes());
        let user_id = if is_own { Some(self.user.1.as_bytes()) } else { old.user_id };
        let new = Properties {
            reply_to: reply_to.as_deref(),
            headers: headers.as_ref().map(TableBuilder::table),
            user_id,
            ..old
        };
        Ok((self.method(method)?, new.to_vec()))
    }

    fn arguments(self, table: Table) -> TableBuilder {
        let key_kind = table.text("x-dead-letter-exchange").map_or(Kind::RoutingKey, Kind::of_key);
        rewrite(table, |name, value| match name {
            b"x-dead-letter-exchange" | b"alternate-exchange" => self.value(Kind::Exchange, value),
            b"x-dead-letter-routing-key" => self.value(key_kind, value),
            _ => None,
        })
    }

    fn headers(self, table: Table, key_kind: Kind) -> TableBuilder {
        rewrite(table, |name, value| match name {
            b"CC" | b"BCC" => each(value, |key| self.value(key_kind, key)),
            b"x-death" => each(value, |death| self.death(death)),
            b"x-first-death-queue" | b"x-last-death-queue" => self.value(Kind::Queue, value),
            b"x-first-death-exchange" | b"x-last-death-exchange" => self.value(Kind::Exchange, value),
            _ => None,
        })
    }

    fn death(self, value: Value) -> Option<Vec<u8>> {
        let Value::Table(table) = value else { return None };
        let key_kind = Kind::of_key(table.text("exchange").unwrap_or_default());
        let table = rewrite(table, |name, value| match name {
            b"queue" => self.value(Kind::Queue, value),
            b"exchange" => self.value(Kind::Exchange, value),
            b"routing-keys" => each(value, |key| self.value(key_kind, key)),
            _ => None,
        });
        Some(encoded(Value::Table(table.table())))
    }

    fn value(self, kind: Kind, value: Value) -> Option<Vec<u8>> {
        match value {
            Value::Text(name) => Some(encoded(Value::Text(&self.name(kind, name)))),
            Value::Bytes(name) => Some(encoded(Value::Bytes(&self.name(kind, name)))),
            _ => None,
        }
    }

    /// The broker quotes a name after the word for its kind.
    fn error_text(self, text: &[u8]) -> String {
        let (text, mut before) = (String::from_utf8_lossy(text), "");
        let parts = text.split('\'').map(|part| {
            let kind =
                std::mem::replace(&mut before, part).strip_suffix(' ').and_then(|words| words.rsplit(' ').next());
            let name = |kind| String::from_utf8_lossy(&self.name(kind, part.as_bytes())).into_owned();
            match kind {
                Some("queue") => name(Kind::Queue),
                Some("exchange") => name(Kind::Exchange),
                Some("vhost") if part == self.vhost.1 => self.vhost.0.into(),
                Some("user") if part == self.user.1 => self.user.0.into(),
                _ => part.into(),
            }
        });
        let mut text = parts.collect::<Vec<_>>().join("'");
        text.truncate(text.floor_char_boundary(LONGEST_NAME));
        text
    }
}

type Places<'m, 'a> = (Vec<(Kind, &'m mut &'a [u8])>, Option<&'m mut Table<'a>>);

/// A method's names, and its arguments if those can hold any.
fn places<'m, 'a>(method: &'m mut Method<'a>) -> Places<'m, 'a> {
    use Kind::{Exchange, Queue, RoutingKey};
    match method {
        Method::ExchangeDeclare { exchange, arguments, .. } => (vec![(Exchange, exchange)], Some(arguments)),
        Method::QueueDeclare { queue, arguments, .. } => (vec![(Queue, queue)], Some(arguments)),
        Method::ExchangeDelete { exchange, .. } => (vec![(Exchange, exchange)], None),
        Method::ExchangeBind { destination, source, routing_key, .. }
        | Method::ExchangeUnbind { destination, source, routing_key, .. } => {
            (vec![(Exchange, destination), (Exchange, source), (RoutingKey, routing_key)], None)
        }
        // Both stand for the last declared queue, which is known by the broker's name.
        Method::QueueBind { queue: [], routing_key: [], exchange, .. }
        | Method::QueueUnbind { queue: [], routing_key: [], exchange, .. } => (vec![(Exchange, exchange)], None),
        Method::QueueBind { queue, exchange, routing_key, .. }
        | Method::QueueUnbind { queue, exchange, routing_key, .. } => {
            (vec![(Queue, queue), (Exchange, exchange), (RoutingKey, routing_key)], None)
        }
        Method::QueueDeclareOk { queue, .. }
        | Method::QueuePurge { queue, .. }
        | Method::QueueDelete { queue, .. }
        | Method::BasicConsume { queue, .. }
        | Method::BasicGet { queue, .. } => (vec![(Queue, queue)], None),
        other => {
            let route =
                other.route_mut().map(|(exchange, key)| vec![(Kind::of_key(exchange), key), (Exchange, exchange)]);
            (route.unwrap_or_default(), None)
        }
    }
}

fn encoded(value: Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    bytes
}

/// `change` gives an entry's new value as on the wire. The others keep their bytes.
fn rewrite(table: Table, change: impl Fn(&[u8], Value) -> Option<Vec<u8>>) -> TableBuilder {
    let mut new = TableBuilder::default();
    for entry in table.entries() {
        new.push_encoded(entry.name, change(entry.name, entry.value).as_deref().unwrap_or(entry.encoded));
    }
    new
}

/// The same for the elements of an array.
fn each(array: Value, change: impl Fn(Value) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    let Value::Array(elements) = array else { return None };
    let elements = Value::elements(elements).flat_map(|(value, old)| change(value).unwrap_or_else(|| old.into()));
    Some(encoded(Value::Array(&elements.collect::<Vec<_>>())))
}

#[cfg(test)]
mod tests {
    use super::super::Rule;
    use super::*;

    fn with<T>(way: Way, call: impl FnOnce(Translator) -> T) -> T {
        let rules = [(Kind::Queue, "q.*"), (Kind::Exchange, "x.*"), (Kind::RoutingKey, "k.*")];
        let maps = [NameMap(rules.map(|(kind, broker)| Rule::new(kind, "*", broker).unwrap()).into())];
        call(Translator { maps: &maps, way, user: ("app", "shared"), vhost: ("/", "real") })
    }

    fn texts(names: &[(&str, &str)]) -> TableBuilder {
        names.iter().fold(TableBuilder::default(), |table, (name, text)| table.with(name, Value::Text(text.as_bytes())))
    }

    #[test]
    fn a_dead_letter_key_is_a_queue_on_the_default_exchange() {
        let declare = |queue: &str, exchange, key| {
            let arguments =
                texts(&[("x-dead-letter-routing-key", key), ("x-dead-letter-exchange", exchange), ("other", "a")]);
            Method::QueueDeclare { ticket: 0, queue: queue.as_bytes(), flags: 0, arguments: arguments.table() }.to_vec()
        };
        let mapped = |payload: Vec<u8>| with(Way::ToBroker, |it| it.method(Method::parse(&payload).unwrap()));
        assert_eq!(mapped(declare("a", "", "b")), Ok(declare("q.a", "", "q.b")));
        assert_eq!(mapped(declare("", "d", "b")), Ok(declare("", "x.d", "k.b")));
        assert!(mapped(declare(&"a".repeat(254), "", "b")).unwrap_err().contains("too long"));
    }

    #[test]
    fn a_message_comes_back_as_it_was_sent() {
        let message = |[exchange, key, queue, user]: [&str; 4]| {
            let keys = encoded(Value::Text(key.as_bytes()));
            let death = texts(&[("queue", queue), ("exchange", exchange)]).with("routing-keys", Value::Array(&keys));
            let deaths = encoded(Value::Table(death.table()));
            let headers = texts(&[("x-first-death-queue", queue)])
                .with("CC", Value::Array(&keys))
                .with("x-death", Value::Array(&deaths));
            let properties = Properties {
                headers: Some(headers.table()),
                reply_to: Some(queue.as_bytes()),
                user_id: Some(user.as_bytes()),
                ..Properties::default()
            };
            let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
            (Method::BasicPublish { ticket: 0, exchange, routing_key, flags: 0 }.to_vec(), properties.to_vec())
        };
        let mapped =
            |way, (method, properties): (Vec<u8>, Vec<u8>)| with(way, |it| it.message(&method, &properties)).unwrap();
        assert_eq!(mapped(Way::ToBroker, message(["e", "a", "b", "app"])), message(["x.e", "k.a", "q.b", "shared"]));
        assert_eq!(mapped(Way::ToBroker, message(["", "a", "b", "other"])), message(["", "q.a", "q.b", "other"]));
        assert_eq!(mapped(Way::ToClient, message(["x.e", "k.a", "q.b", "shared"])), message(["e", "a", "b", "shared"]));
    }

    #[test]
    fn an_error_quotes_the_names_of_the_client() {
        let text = b"access to queue 'q.a' in vhost 'real' refused for user 'shared', and no exchange 'x.b' or 'q.c'";
        let expected = "access to queue 'a' in vhost '/' refused for user 'app', and no exchange 'b' or 'q.c'";
        assert_eq!(with(Way::ToClient, |it| it.error_text(text)), expected);
    }
}
