//! Well-formed publishes and requests that can crash a RabbitMQ channel, and with it the whole connection.

use memchr::memmem;

use super::{Pin, REPLY_TO};
use crate::frame::{Method, Properties, Publish, Value};

/// The property flags of `headers`, `reply_to`, `expiration`, `type` and `user_id`.
const WORTH_A_LOOK: u16 = 1 << 13 | 1 << 9 | 1 << 8 | 1 << 5 | 1 << 4;
/// Leaves room in a reply text for the broker's own words, a vhost and a user.
const SAFE_TO_QUOTE: usize = 96;

/// `properties` have been checked.
#[inline(always)]
pub(super) fn pin_for_publish(publish: Publish, properties: &[u8]) -> Option<Pin> {
    let to_queue = publish.exchange.is_empty() || publish.exchange == b"amq.default";
    // A made-up reply-to address crashes 3.10.
    if to_queue && publish.routing_key.starts_with(REPLY_TO) {
        return Some(Pin::ReplyTo);
    }
    if !publish.exchange.is_ascii() && (!is_text(publish.exchange) || is_unquotable(publish.exchange)) {
        return Some(Pin::Unusual);
    }
    let flags = u16::from_be_bytes(*properties.first_chunk()?);
    if flags & WORTH_A_LOOK == 0 { None } else { pin_for_properties(properties, to_queue) }
}

/// A message for a stream is converted to AMQP 1.0 by the publisher's channel, which cannot convert
/// these. Only the broker knows whether a stream is bound, so each counts wherever it is sent.
fn pin_for_properties(properties: &[u8], to_queue: bool) -> Option<Pin> {
    let properties = Properties::parse(properties).ok()?;
    let mut unusual = properties.kind == Some(b"amqp-1.0") || !properties.reply_to.is_none_or(is_text);
    unusual |= properties.user_id.is_some_and(is_unquotable) || properties.expiration.is_some_and(is_unquotable);
    for entry in properties.headers.unwrap_or_default().entries() {
        unusual |= match entry.name {
            b"CC" | b"BCC" if to_queue && memmem::find(entry.encoded, REPLY_TO).is_some() => return Some(Pin::ReplyTo),
            b"x-stream-filter-value" => !matches!(entry.value, Value::Text(text) if is_text(text)),
            name => name.starts_with(b"x-amqp-1.0-") || entry.value.holds_decimal(),
        };
    }
    unusual.then_some(Pin::Unusual)
}

/// For the requests that may go on a shared link.
pub(super) fn names_unquotable(method: Method) -> bool {
    match method {
        Method::QueueDeclare { queue: name, .. } | Method::ExchangeDeclare { exchange: name, .. } => {
            is_unquotable(name)
        }
        Method::QueueBind { queue: to, exchange: from, arguments, .. }
        | Method::ExchangeBind { destination: to, source: from, arguments, .. } => {
            is_unquotable(to) || is_unquotable(from) || arguments.text("x-match").is_some_and(is_unquotable)
        }
        _ => false,
    }
}

/// RabbitMQ 4.2 crashes on cutting an error's text to 255 bytes if that text is not ASCII.
pub(super) fn is_unquotable(bytes: &[u8]) -> bool {
    bytes.len() > SAFE_TO_QUOTE && !bytes.is_ascii()
}

#[inline(always)]
fn is_text(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok()
}
