//! Between the core's types and the WIT's. Whatever comes from a guest is checked here.

mod calls;
mod events;
mod message;
mod method;
mod outages;
mod routes;
mod table;
mod verdict;

use std::borrow::Cow;
use std::time::Duration;

use amqplug_core::frame::code;
use amqplug_core::policy::Reply;

pub use calls::*;
pub use events::*;
pub use message::PendingMessage;
pub use method::{method_event, method_verdict};
pub use outages::{setback, setback_verdict, terms};
pub use routes::Routes;
pub use table::{field_value, header_edit, new_table};
pub use verdict::{GuestVerdict, Settled};

use super::bindings::types;
use super::fault::Fault;

const MAX_SHORT: usize = 255;
/// Longer than any wait that the core serves, and short enough to add to any clock.
const LONGEST_SPAN: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

pub fn span(millis: u64) -> Duration {
    Duration::from_millis(millis).min(LONGEST_SPAN)
}

pub fn millis(span: Duration) -> u64 {
    span.as_millis() as u64
}

#[inline]
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    // Validating alone is several times quicker than the lossy conversion.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

fn owned(bytes: &[u8]) -> String {
    text(bytes).into_owned()
}

pub fn short<'a>(what: &str, value: &'a str) -> Result<&'a str, Fault> {
    if value.len() > MAX_SHORT {
        return Err(Fault::invalid(format_args!("{what} is {} bytes long; the most is {MAX_SHORT}", value.len())));
    }
    Ok(value)
}

/// The bytes of a short string: the `original` ones if the guest returned what it was shown.
fn short_bytes<'a>(what: &str, value: &'a str, original: Option<&'a [u8]>) -> Result<&'a [u8], Fault> {
    match original {
        Some(original) if text(original) == value => Ok(original),
        _ => short(what, value).map(str::as_bytes),
    }
}

pub fn refusal(reply: &types::Reply) -> Result<Reply, Fault> {
    if reply.code == code::SUCCESS {
        return Err(Fault::invalid("a refusal cannot have the reply code 200"));
    }
    reason(reply)
}

/// The reply of an action, which may also be an orderly close.
pub fn reason(reply: &types::Reply) -> Result<Reply, Fault> {
    if !matches!(reply.code, code::SUCCESS | 300..=599) {
        return Err(Fault::invalid(format_args!("the reply code {} is not between 300 and 599", reply.code)));
    }
    let text = &reply.text[..reply.text.floor_char_boundary(MAX_SHORT)];
    // RabbitMQ closes a connection that sends it either of these.
    Ok(Reply::new(reply.code, text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")))
}

fn show_reply(reply: &Reply) -> types::Reply {
    types::Reply { code: reply.code, text: reply.text.clone() }
}
