//! Well-formed publishes and requests that can crash a RabbitMQ channel, and with it the whole connection.

use memchr::memmem;

use crate::frame::{Entry, Method, MethodId, Properties, Publish, Value, flag};
use crate::policy::ClientInfo;

/// The pseudo-queue of direct reply-to, and the start of its addresses.
pub const REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";
/// The property flags of `headers`, `correlation_id`, `reply_to`, `expiration`, `message_id`, `type` and `user_id`.
const WORTH_A_LOOK: u16 = 1 << 13 | 1 << 10 | 1 << 9 | 1 << 8 | 1 << 7 | 1 << 5 | 1 << 4;
/// RabbitMQ 4.2 fails on a longer `x-stream-filter-value`.
const LONGEST_FILTER_VALUE: usize = 4096;
/// Leaves room in a reply text for the broker's own words.
const SAFE_TO_QUOTE: usize = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    /// It names a direct reply-to address, which may be made up.
    ReplyTo,
    /// The broker may fail to convert it, or to quote it in an error.
    Unusual,
}

/// `properties` have been checked.
#[inline(always)]
pub fn of_publish(client: &ClientInfo, publish: Publish, properties: &[u8]) -> Option<Hazard> {
    let to_queue = publish.exchange.is_empty() || publish.exchange == b"amq.default";
    // A made-up reply-to address crashes 3.10.
    if to_queue && publish.routing_key.starts_with(REPLY_TO) {
        return Some(Hazard::ReplyTo);
    }
    if !is_text(publish.exchange) || is_unquotable(client, [publish.exchange, publish.routing_key]) {
        return Some(Hazard::Unusual);
    }
    let flags = u16::from_be_bytes(*properties.first_chunk()?);
    if flags & WORTH_A_LOOK == 0 { None } else { of_properties(client, publish.exchange, properties, to_queue) }
}

/// A message for a stream is converted to AMQP 1.0 by the publisher's channel, which cannot convert
/// these. Only the broker knows whether a stream is bound, so each counts wherever it is sent.
fn of_properties(client: &ClientInfo, exchange: &[u8], properties: &[u8], to_queue: bool) -> Option<Hazard> {
    let properties = Properties::parse(properties).ok()?;
    let mut unusual = properties.kind == Some(b"amqp-1.0") || !properties.reply_to.is_none_or(is_text);
    unusual |= [properties.user_id, properties.expiration].into_iter().flatten().any(|it| is_unquotable(client, [it]));
    unusual |= [properties.message_id, properties.correlation_id].into_iter().flatten().any(is_false_uuid);
    for entry in properties.headers.unwrap_or_default().entries() {
        unusual |= match entry.name {
            b"CC" | b"BCC" if to_queue && memmem::find(entry.encoded, REPLY_TO).is_some() => {
                return Some(Hazard::ReplyTo);
            }
            b"CC" | b"BCC" if is_unquotable(client, [exchange, entry.encoded]) => true,
            _ => is_inconvertible(entry),
        };
    }
    unusual.then_some(Hazard::Unusual)
}

fn is_inconvertible(header: Entry) -> bool {
    match header.name {
        b"x-stream-filter-value" => {
            !matches!(header.value, Value::Text(text) if text.len() <= LONGEST_FILTER_VALUE && is_text(text))
        }
        name => name.starts_with(b"x-amqp-1.0-") || header.value.holds_decimal(),
    }
}

/// It makes no publish a hazard, whatever that one's route and client.
pub fn is_harmless_header(header: Entry) -> bool {
    !matches!(header.name, b"CC" | b"BCC") && !is_inconvertible(header)
}

/// RabbitMQ 4.2 fails on some texts that follow this prefix and are no UUID.
fn is_false_uuid(id: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| {
        if matches!(at, 8 | 13 | 18 | 23) { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    id.strip_prefix(b"urn:uuid:").is_some_and(|uuid| uuid.len() != 36 || !uuid.iter().enumerate().all(fits))
}

/// The broker strips these from a queue's name, so the name could stand for any other.
pub fn has_line_break(queue: &[u8]) -> bool {
    queue.iter().any(|byte| matches!(byte, b'\r' | b'\n'))
}

/// While one of these answers is awaited, a basic.cancel crashes 3.10 or is a channel error.
pub fn races_with_cancel(answer: MethodId) -> bool {
    matches!(answer, MethodId::BASIC_CONSUME_OK | MethodId::BASIC_CANCEL_OK | MethodId::TX_COMMIT_OK)
}

/// For the requests that may go on a shared link.
pub fn names_unquotable(client: &ClientInfo, method: Method) -> bool {
    match method {
        Method::QueueDeclare { queue: name, flags, arguments, .. }
        | Method::ExchangeDeclare { exchange: name, flags, arguments, .. } => {
            if flags & flag::PASSIVE != 0 {
                return is_unquotable(client, [name]);
            }
            // A mismatch quotes the value that the broker has, which may be of any length.
            let texts = arguments.entries().filter_map(|entry| match entry.value {
                Value::Text(text) | Value::Bytes(text) => Some(text),
                _ => None,
            });
            !texts
                .chain([name, client.broker_vhost().as_bytes(), client.broker_user().as_bytes()])
                .all(<[u8]>::is_ascii)
        }
        Method::QueueBind { queue: to, exchange: from, routing_key, arguments, .. }
        | Method::ExchangeBind { destination: to, source: from, routing_key, arguments, .. } => {
            let matching = arguments.entries().find(|entry| entry.name == b"x-match");
            is_unquotable(client, [to, from, routing_key, matching.map_or(&[], |entry| entry.encoded)])
        }
        _ => false,
    }
}

/// RabbitMQ 4.2 crashes on cutting an error's text to 255 bytes if that text is not ASCII. The text
/// may quote these parts, the vhost and the user.
#[inline(always)]
pub fn is_unquotable<const N: usize>(client: &ClientInfo, parts: [&[u8]; N]) -> bool {
    let (vhost, user) = (client.broker_vhost(), client.broker_user());
    vhost.len() + user.len() + parts.iter().map(|part| part.len()).sum::<usize>() > SAFE_TO_QUOTE
        && !(vhost.is_ascii() && user.is_ascii() && parts.iter().all(|part| part.is_ascii()))
}

#[inline(always)]
fn is_text(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::TableBuilder;

    fn hazard(exchange: &str, routing_key: &str, properties: Properties) -> Option<Hazard> {
        let publish = Publish { exchange: exchange.as_bytes(), routing_key: routing_key.as_bytes(), flags: 0 };
        of_publish(&ClientInfo::default(), publish, &properties.to_vec())
    }

    #[test]
    fn a_reply_address_counts_only_where_it_names_a_queue() {
        let (address, plain) = ("amq.rabbitmq.reply-to.x", Properties::default());
        let copy = TableBuilder::default().with("BCC", Value::Text(address.as_bytes()));
        assert_eq!(hazard("", address, plain), Some(Hazard::ReplyTo));
        assert_eq!(hazard("", "q", Properties { headers: Some(copy.table()), ..plain }), Some(Hazard::ReplyTo));
        assert_eq!(hazard("events", address, plain), None);
    }

    #[test]
    fn text_is_unquotable_only_if_both_long_and_not_ascii() {
        let keys = ["é".repeat(75), "é".repeat(76), "e".repeat(255)];
        assert_eq!(keys.map(|key| hazard("", &key, Properties::default())), [None, Some(Hazard::Unusual), None]);
    }
}
