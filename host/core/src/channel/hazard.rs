//! Well-formed publishes and requests that can crash a RabbitMQ channel, and with it the whole connection.

use memchr::memmem;

use super::{Pin, REPLY_TO};
use crate::frame::{Method, Properties, Publish, Value, flag};
use crate::policy::ClientInfo;

/// The property flags of `headers`, `reply_to`, `expiration`, `type` and `user_id`.
const WORTH_A_LOOK: u16 = 1 << 13 | 1 << 9 | 1 << 8 | 1 << 5 | 1 << 4;
/// Leaves room in a reply text for the broker's own words.
const SAFE_TO_QUOTE: usize = 150;

/// `properties` have been checked.
#[inline(always)]
pub(super) fn pin_for_publish(client: &ClientInfo, publish: Publish, properties: &[u8]) -> Option<Pin> {
    let to_queue = publish.exchange.is_empty() || publish.exchange == b"amq.default";
    // A made-up reply-to address crashes 3.10.
    if to_queue && publish.routing_key.starts_with(REPLY_TO) {
        return Some(Pin::ReplyTo);
    }
    if !is_text(publish.exchange) || is_unquotable(client, [publish.exchange, publish.routing_key]) {
        return Some(Pin::Unusual);
    }
    let flags = u16::from_be_bytes(*properties.first_chunk()?);
    if flags & WORTH_A_LOOK == 0 { None } else { pin_for_properties(client, publish.exchange, properties, to_queue) }
}

/// A message for a stream is converted to AMQP 1.0 by the publisher's channel, which cannot convert
/// these. Only the broker knows whether a stream is bound, so each counts wherever it is sent.
fn pin_for_properties(client: &ClientInfo, exchange: &[u8], properties: &[u8], to_queue: bool) -> Option<Pin> {
    let properties = Properties::parse(properties).ok()?;
    let mut unusual = properties.kind == Some(b"amqp-1.0") || !properties.reply_to.is_none_or(is_text);
    unusual |= [properties.user_id, properties.expiration].into_iter().flatten().any(|it| is_unquotable(client, [it]));
    for entry in properties.headers.unwrap_or_default().entries() {
        unusual |= match entry.name {
            b"CC" | b"BCC" if to_queue && memmem::find(entry.encoded, REPLY_TO).is_some() => return Some(Pin::ReplyTo),
            b"CC" | b"BCC" if is_unquotable(client, [exchange, entry.encoded]) => true,
            b"x-stream-filter-value" => !matches!(entry.value, Value::Text(text) if is_text(text)),
            name => name.starts_with(b"x-amqp-1.0-") || entry.value.holds_decimal(),
        };
    }
    unusual.then_some(Pin::Unusual)
}

/// For the requests that may go on a shared link.
pub(super) fn names_unquotable(client: &ClientInfo, method: Method) -> bool {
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
            !texts.chain([name, client.vhost.as_bytes(), client.user.as_bytes()]).all(<[u8]>::is_ascii)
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
pub(super) fn is_unquotable<const N: usize>(client: &ClientInfo, parts: [&[u8]; N]) -> bool {
    let quoted = || parts.into_iter().chain([client.vhost.as_bytes(), client.user.as_bytes()]);
    quoted().map(<[u8]>::len).sum::<usize>() > SAFE_TO_QUOTE && !quoted().all(<[u8]>::is_ascii)
}

#[inline(always)]
fn is_text(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok()
}
