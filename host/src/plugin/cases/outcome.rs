//! What came of an event, in the shape that `expect` is written in.

use std::time::Duration;

use amqplug_core::frame::{Body, Method, MethodId, Properties, Table, Value, flag};
use amqplug_core::policy::*;
use serde_json::{Map, Value as Json, json};

use crate::plugin::convert::text;
use crate::plugin::effects::Unsent;

pub fn verdict(name: &str) -> Json {
    json!({ "verdict": name })
}

pub fn merged(mut first: Json, second: Json) -> Json {
    if let (Json::Object(first), Json::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

pub fn duration(span: Duration) -> Json {
    humantime::format_duration(span).to_string().into()
}

fn reply(reply: &Reply) -> Json {
    json!({ "code": reply.code, "text": reply.text })
}

/// What is left out where an outcome is shown.
pub fn is_unset(key: &str, value: &Json) -> bool {
    value.is_null()
        || *value == ""
        || *value == json!({})
        || *value == json!([])
        || (key == "deferrals" && *value == 0)
        || (key == "marked" && *value == false)
}

pub fn login(given: LoginVerdict) -> Json {
    let Admission { delay, group, names } = match given {
        LoginVerdict::Allow(admission) => admission,
        LoginVerdict::Refuse(why) => return merged(verdict("refuse"), reply(&why)),
        LoginVerdict::Defer(_) => return verdict("defer"),
    };
    let head = match group {
        Some(group) => json!({ "verdict": "route", "group": group }),
        None if delay.is_zero() => verdict("allow"),
        None => json!({ "verdict": "delay", "duration": duration(delay) }),
    };
    let rules = names.maps.iter().flat_map(|map| &map.0).map(|rule| {
        let (kind, client, broker) = rule.parts();
        json!({ "kind": kind.name(), "client": client, "broker": broker })
    });
    merged(
        head,
        json!({ "names": Json::from_iter(rules), "vhost": names.vhost, "user": names.login.map(|(user, _)| user) }),
    )
}

pub fn disposition(given: Disposition) -> &'static str {
    match given {
        Disposition::Ack => "ack",
        Disposition::Requeue => "requeue",
        Disposition::Discard => "discard",
    }
}

pub fn call(given: &Unsent) -> Json {
    match given {
        Unsent::Wait(wait) => json!({ "call": "wait", "duration": duration(*wait) }),
        Unsent::Verify(_) => json!({ "call": "verify" }),
        Unsent::Http(callout) => {
            let request = &callout.request;
            let headers: Map<_, _> =
                request.headers().iter().map(|(name, value)| (name.to_string(), bytes(value.as_bytes()))).collect();
            let (method, url) = (request.method().as_str(), request.uri().to_string());
            json!({ "call": "http", "method": method, "url": url, "headers": headers, "body": bytes(request.body()) })
        }
        Unsent::Broker(CallRequest::Publish { message, mandatory }) => {
            let OwnedMessage { exchange, routing_key, properties, body } = message;
            merged(json!({ "call": "publish", "mandatory": mandatory }), parts(exchange, routing_key, properties, body))
        }
        Unsent::Broker(CallRequest::Method(payload)) => {
            merged(json!({ "call": MethodId::of(payload).to_string() }), replacement(payload))
        }
        Unsent::Broker(CallRequest::Settle { receipt, disposition: how }) => {
            json!({ "call": "settle", "receipt": receipt, "disposition": disposition(*how) })
        }
    }
}

pub fn method(given: MethodVerdict) -> Json {
    match given {
        MethodVerdict::Forward => verdict("forward"),
        MethodVerdict::Absorb => verdict("absorb"),
        MethodVerdict::Defer(..) => verdict("defer"),
        MethodVerdict::Refuse(why) => merged(verdict("refuse"), reply(&why)),
        MethodVerdict::Replace(payload) => merged(verdict("replace"), replacement(&payload)),
    }
}

fn replacement(payload: &[u8]) -> Json {
    let binding = |to: &[u8], from: &[u8], key: &[u8], arguments| json!({ "destination": text(to), "source": text(from), "routing_key": text(key), "arguments": table(arguments) });
    let declared = |flags: u8, arguments| json!({ "passive": flags & flag::PASSIVE != 0, "durable": flags & flag::DURABLE != 0, "arguments": table(arguments) });
    match Method::parse(payload) {
        Ok(Method::ExchangeDeclare { exchange, kind, flags, arguments, .. }) => {
            let (auto_delete, internal) =
                (flags & flag::EXCHANGE_AUTO_DELETE != 0, flags & flag::EXCHANGE_INTERNAL != 0);
            let own = json!({ "exchange": text(exchange), "kind": text(kind), "auto_delete": auto_delete, "internal": internal });
            merged(own, declared(flags, arguments))
        }
        Ok(Method::QueueDeclare { queue, flags, arguments, .. }) => {
            let (exclusive, auto_delete) = (flags & flag::QUEUE_EXCLUSIVE != 0, flags & flag::QUEUE_AUTO_DELETE != 0);
            let own = json!({ "queue": text(queue), "exclusive": exclusive, "auto_delete": auto_delete });
            merged(own, declared(flags, arguments))
        }
        Ok(
            Method::ExchangeBind { destination, source, routing_key, arguments, .. }
            | Method::ExchangeUnbind { destination, source, routing_key, arguments, .. },
        ) => binding(destination, source, routing_key, arguments),
        Ok(
            Method::QueueBind { queue, exchange, routing_key, arguments, .. }
            | Method::QueueUnbind { queue, exchange, routing_key, arguments, .. },
        ) => merged(
            json!({ "queue": text(queue), "exchange": text(exchange) }),
            binding(queue, exchange, routing_key, arguments),
        ),
        Ok(Method::BasicGet { queue, .. }) => json!({ "queue": text(queue) }),
        Ok(Method::BasicQos { prefetch, flags, .. }) => {
            json!({ "prefetch": prefetch, "global": flags & flag::QOS_GLOBAL != 0 })
        }
        Ok(Method::BasicConsume { queue, tag, flags, arguments, .. }) => json!({
            "queue": text(queue),
            "tag": text(tag),
            "no_ack": flags & flag::CONSUME_NO_ACK != 0,
            "exclusive": flags & flag::CONSUME_EXCLUSIVE != 0,
            "arguments": table(arguments),
        }),
        _ => json!({}),
    }
}

pub fn close(given: CloseVerdict) -> Json {
    verdict(match given {
        CloseVerdict::Forward => "forward",
        CloseVerdict::Suppress => "suppress",
        CloseVerdict::Answer => "answer",
    })
}

pub fn cancel(hold: Option<Duration>) -> Json {
    hold.map_or_else(|| verdict("forward"), |hold| json!({ "verdict": "hold", "duration": duration(hold) }))
}

/// With only those parts of the message that have changed.
pub fn change(event: &MessageEvent, given: MessageVerdict) -> Json {
    if let MessageVerdict::Forward = given {
        return verdict("forward");
    }
    let is_body_new = matches!(&given, MessageVerdict::Amend { rewrite: Some(rewrite), .. } if rewrite.body.is_some());
    let event = &MessageEvent { body: if is_body_new { event.body } else { Body::Plain(&[]) }, ..*event };
    let (mut outcome, before) = (message(event, given), message(event, MessageVerdict::Forward));
    outcome.as_object_mut().into_iter().for_each(|parts| parts.retain(|key, value| before[key] != *value));
    outcome
}

/// With the message as it goes on.
pub fn message(event: &MessageEvent, given: MessageVerdict) -> Json {
    let (head, rewrite) = match given {
        MessageVerdict::Forward => (verdict("forward"), None),
        MessageVerdict::Absorb => return verdict("absorb"),
        MessageVerdict::Defer(..) => return verdict("defer"),
        MessageVerdict::Amend { rewrite: None, hold, .. } => {
            (json!({ "verdict": "hold", "duration": duration(hold) }), None)
        }
        MessageVerdict::Amend { rewrite, .. } => (verdict("change"), rewrite),
        MessageVerdict::Reject { reply: why, requeue } => {
            return merged(json!({ "verdict": "reject", "requeue": requeue }), reply(&why));
        }
    };
    let Rewrite { exchange, routing_key, properties, body } = rewrite.map_or_else(
        || Rewrite {
            exchange: event.exchange.into(),
            routing_key: event.routing_key.into(),
            properties: event.properties.into(),
            body: None,
        },
        |rewrite| *rewrite,
    );
    merged(head, parts(&exchange, &routing_key, &properties, &body.unwrap_or_else(|| event.body.to_vec())))
}

fn parts(exchange: &[u8], routing_key: &[u8], properties: &[u8], body: &[u8]) -> Json {
    let wire = Properties::parse(properties).unwrap_or_default();
    let mut properties = json!({
        "content_type": wire.content_type.map(text),
        "content_encoding": wire.content_encoding.map(text),
        "delivery_mode": wire.delivery_mode,
        "priority": wire.priority,
        "correlation_id": wire.correlation_id.map(text),
        "reply_to": wire.reply_to.map(text),
        "expiration": wire.expiration.map(text),
        "message_id": wire.message_id.map(text),
        "timestamp": wire.timestamp,
        "kind": wire.kind.map(text),
        "type": wire.kind.map(text),
        "user_id": wire.user_id.map(text),
        "app_id": wire.app_id.map(text),
    });
    if let Json::Object(properties) = &mut properties {
        properties.retain(|_, value| !value.is_null());
    }
    json!({
        "exchange": text(exchange),
        "routing_key": text(routing_key),
        "properties": properties,
        "headers": table(wire.headers.unwrap_or_default()),
        "size": body.len(),
        "body": bytes(body),
    })
}

fn bytes(bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| bytes.into(), Json::from)
}

fn table(entries: Table) -> Json {
    Json::Object(entries.entries().map(|entry| (text(entry.name).into(), value(entry.value))).collect::<Map<_, _>>())
}

fn value(given: Value) -> Json {
    match given {
        Value::Void => Json::Null,
        Value::Bool(flag) => flag.into(),
        Value::Int(number) => number.into(),
        Value::Float(number) => number.into(),
        Value::Decimal(scale, digits) => (f64::from(digits) / 10f64.powi(scale.into())).into(),
        Value::Timestamp(seconds) => seconds.into(),
        Value::Text(content) | Value::Bytes(content) => bytes(content),
        Value::Table(entries) => table(entries),
        Value::Array(elements) => Value::elements(elements).map(|(element, _)| value(element)).collect(),
    }
}

fn dial_plan(plan: &DialPlan) -> Json {
    json!({ "after": duration(plan.after), "prefer": plan.prefer })
}

pub fn recovery(plan: Option<RecoveryPlan>) -> Json {
    let Some(RecoveryPlan { hold, give_up_after, dial }) = plan else { return verdict("pass") };
    merged(json!({ "verdict": "recover", "hold": hold, "give_up_after": duration(give_up_after) }), dial_plan(&dial))
}

pub fn dial(given: DialVerdict) -> Json {
    match given {
        DialVerdict::Pass => verdict("pass"),
        DialVerdict::Retry(plan) => merged(verdict("retry"), dial_plan(&plan)),
        DialVerdict::GiveUp => verdict("give-up"),
    }
}

pub fn terms(Terms { resend_confirmed, resend_unconfirmed, reattach, redeclare_durable }: Terms) -> Json {
    json!({
        "verdict": "done",
        "resend_confirmed": resend_confirmed,
        "resend_unconfirmed": resend_unconfirmed,
        "reattach": reattach,
        "redeclare_durable": redeclare_durable,
    })
}

pub fn setback(given: SetbackVerdict) -> Json {
    match given {
        SetbackVerdict::Keep => verdict("keep"),
        SetbackVerdict::Tell => verdict("tell"),
        SetbackVerdict::Wait(wait) => json!({ "verdict": "wait", "duration": duration(wait) }),
    }
}

/// None for what the host asks for by itself.
pub fn action(PluginAction { client, kind }: PluginAction) -> Option<Json> {
    let action = match kind {
        ActionKind::CancelConsumer { channel, tag, reason } => {
            merged(json!({ "action": "cancel-consumer", "channel": channel, "tag": tag }), reply(&reason))
        }
        ActionKind::Resubscribe { channel, tag } => {
            json!({ "action": "resubscribe-consumer", "channel": channel, "tag": tag })
        }
        ActionKind::SetPrefetch { channel, prefetch } => {
            json!({ "action": "set-prefetch", "channel": channel, "prefetch": prefetch })
        }
        ActionKind::CloseChannel { channel, reason } => {
            merged(json!({ "action": "close-channel", "channel": channel }), reply(&reason))
        }
        ActionKind::CloseClient { reason } => merged(json!({ "action": "close-client" }), reply(&reason)),
        ActionKind::Slow(_) | ActionKind::Wake { .. } => return None,
    };
    Some(merged(action, json!({ "client": client })))
}
