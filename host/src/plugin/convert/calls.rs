//! Broker calls and their results.

use std::sync::Arc;

use amqplug_core::frame::{Properties, code};
use amqplug_core::policy::{CallResult, Disposition, OwnedMessage};

use super::message::{changed_properties, metadata};
use super::{owned, short, show_reply};
use crate::plugin::bindings::broker::Publication;
use crate::plugin::bindings::calls::{self, Declared, Failure, Fetched};
use crate::plugin::bindings::{messages, types};
use crate::plugin::fault::Fault;

/// The WIT has the same record in two interfaces, since an import cannot use the types of an export.
macro_rules! properties_as {
    ($from:ident, $to:ident, $value:expr) => {
        properties_as!(@ $from, $to, $value, content_type content_encoding delivery_mode priority correlation_id reply_to
            expiration message_id timestamp kind user_id app_id)
    };
    (@ $from:ident, $to:ident, $value:expr, $($name:ident)*) => {{
        let $from::Properties { $($name),* } = $value;
        $to::Properties { $($name),* }
    }};
}

pub fn check_lengths(message: &Publication) -> Result<(), Fault> {
    short("the exchange", &message.exchange)?;
    short("the routing key", &message.routing_key)?;
    let Some(it) = &message.properties else { return Ok(()) };
    let texts = [
        &it.content_type,
        &it.content_encoding,
        &it.correlation_id,
        &it.reply_to,
        &it.expiration,
        &it.message_id,
        &it.kind,
        &it.user_id,
        &it.app_id,
    ];
    texts.into_iter().flatten().try_for_each(|text| short("a property", text).map(drop))
}

pub fn publication(given: Publication, current: impl FnOnce() -> Option<OwnedMessage>) -> Result<OwnedMessage, Fault> {
    let Publication { exchange, routing_key, copy, properties, set_headers, remove_headers, body, .. } = given;
    let mut base = match copy {
        true => {
            current().ok_or_else(|| Fault::invalid("there is no message to copy; a mark keeps one only if asked to"))?
        }
        false => OwnedMessage { properties: Properties::default().to_vec(), ..OwnedMessage::default() },
    };
    // It means the publisher's channel, so the broker would refuse it on any other.
    if let Ok(old @ Properties { reply_to: Some(b"amq.rabbitmq.reply-to"), .. }) = Properties::parse(&base.properties) {
        base.properties = Properties { reply_to: None, ..old }.to_vec();
    }
    let properties = properties.map(|properties| properties_as!(calls, messages, properties));
    let change =
        messages::Change { exchange: None, routing_key: None, properties, set_headers, remove_headers, body: None };
    Ok(OwnedMessage {
        exchange: exchange.into(),
        routing_key: routing_key.into(),
        properties: changed_properties(&base.properties, &change)?,
        body: body.map_or(base.body, Arc::new),
    })
}

/// With the message that it has fetched.
pub fn call_result(result: CallResult) -> (calls::CallResult, Option<OwnedMessage>) {
    let failed = calls::CallResult::Failed;
    let shown = match result {
        CallResult::Done => calls::CallResult::Done,
        CallResult::Declared { queue, messages, consumers } => {
            calls::CallResult::Declared(Declared { queue, messages, consumers })
        }
        CallResult::Empty => calls::CallResult::Empty,
        CallResult::Nacked => failed(Failure::Nacked),
        CallResult::Returned => failed(Failure::Returned),
        CallResult::Refused(reply) => failed(Failure::Refused(show_reply(&reply))),
        CallResult::TimedOut => failed(Failure::TimedOut),
        CallResult::Got { receipt, redelivered, message } => {
            let messages::Metadata { properties, headers } = metadata(&message.properties);
            let (exchange, routing_key, body) =
                (owned(&message.exchange), owned(&message.routing_key), message.body.to_vec());
            let properties = properties_as!(messages, calls, properties);
            let fetched = Fetched { receipt, exchange, routing_key, redelivered, properties, headers, body };
            return (calls::CallResult::Fetched(fetched), Some(message));
        }
    };
    (shown, None)
}

pub fn no_such_client() -> types::Reply {
    types::Reply {
        code: code::NOT_FOUND,
        text: "NOT_FOUND - the call names no client that the plugin can see now".into(),
    }
}

pub fn disposition(given: calls::Disposition) -> Disposition {
    match given {
        calls::Disposition::Ack => Disposition::Ack,
        calls::Disposition::Requeue => Disposition::Requeue,
        calls::Disposition::Discard => Disposition::Discard,
    }
}

pub fn show_disposition(disposition: Disposition) -> calls::Disposition {
    match disposition {
        Disposition::Ack => calls::Disposition::Ack,
        Disposition::Requeue => calls::Disposition::Requeue,
        Disposition::Discard => calls::Disposition::Discard,
    }
}
