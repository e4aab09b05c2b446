//! Method frames.

use amqplug_core::frame::{Method, MethodId, OVERHEAD, Table, TableBuilder, flag};
use amqplug_core::policy::{Direction, MethodEvent, MethodVerdict};

use super::table::{self, MAX_FRAME, fields};
use super::{owned, refusal, short_bytes};
use crate::plugin::bindings::frames::{self, Binding};
use crate::plugin::bindings::types::{self, Field};
use crate::plugin::fault::Fault;

pub fn method_event(event: &MethodEvent) -> frames::MethodEvent {
    let MethodId(class_id, method_id) = MethodId::of(event.payload);
    frames::MethodEvent {
        client: event.client.id,
        channel: event.channel,
        direction: match event.direction {
            Direction::ToBroker => types::Direction::ToBroker,
            Direction::ToClient => types::Direction::ToClient,
        },
        class_id,
        method_id,
        prefetch: event.prefetch,
        method: decode_method(event.payload),
    }
}

fn decode_method(payload: &[u8]) -> frames::Method {
    let binding = |destination, source, routing_key, arguments| Binding {
        destination: owned(destination),
        source: owned(source),
        routing_key: owned(routing_key),
        arguments: fields(arguments),
    };
    let settlement = |delivery_tag, multiple: u8, requeue: u8| frames::Settlement {
        delivery_tag,
        multiple: multiple != 0,
        requeue: requeue != 0,
    };
    match Method::parse(payload) {
        Ok(Method::ExchangeDeclare { exchange, kind, flags, arguments, .. }) => {
            frames::Method::ExchangeDeclare(frames::ExchangeDeclare {
                exchange: owned(exchange),
                kind: owned(kind),
                passive: flags & flag::PASSIVE != 0,
                durable: flags & flag::DURABLE != 0,
                auto_delete: flags & flag::EXCHANGE_AUTO_DELETE != 0,
                internal: flags & flag::EXCHANGE_INTERNAL != 0,
                arguments: fields(arguments),
            })
        }
        Ok(Method::ExchangeDelete { exchange, flags, .. }) => frames::Method::ExchangeDelete(frames::ExchangeDelete {
            exchange: owned(exchange),
            if_unused: flags & flag::IF_UNUSED != 0,
        }),
        Ok(Method::ExchangeBind { destination, source, routing_key, arguments, .. }) => {
            frames::Method::ExchangeBind(binding(destination, source, routing_key, arguments))
        }
        Ok(Method::ExchangeUnbind { destination, source, routing_key, arguments, .. }) => {
            frames::Method::ExchangeUnbind(binding(destination, source, routing_key, arguments))
        }
        Ok(Method::QueueDeclare { queue, flags, arguments, .. }) => {
            frames::Method::QueueDeclare(frames::QueueDeclare {
                queue: owned(queue),
                passive: flags & flag::PASSIVE != 0,
                durable: flags & flag::DURABLE != 0,
                exclusive: flags & flag::QUEUE_EXCLUSIVE != 0,
                auto_delete: flags & flag::QUEUE_AUTO_DELETE != 0,
                arguments: fields(arguments),
            })
        }
        Ok(Method::QueueDelete { queue, flags, .. }) => frames::Method::QueueDelete(frames::QueueDelete {
            queue: owned(queue),
            if_unused: flags & flag::IF_UNUSED != 0,
            if_empty: flags & flag::QUEUE_IF_EMPTY != 0,
        }),
        Ok(Method::QueueDeclareOk { queue, messages, consumers }) => {
            frames::Method::QueueDeclareOk(frames::QueueDeclareOk { queue: owned(queue), messages, consumers })
        }
        Ok(Method::QueuePurge { queue, .. }) => frames::Method::QueuePurge(owned(queue)),
        Ok(Method::QueueBind { queue, exchange, routing_key, arguments, .. }) => {
            frames::Method::QueueBind(binding(queue, exchange, routing_key, arguments))
        }
        Ok(Method::QueueUnbind { queue, exchange, routing_key, arguments, .. }) => {
            frames::Method::QueueUnbind(binding(queue, exchange, routing_key, arguments))
        }
        Ok(Method::BasicQos { prefetch, flags, .. }) => {
            frames::Method::BasicQos(frames::Qos { prefetch, global: flags & flag::QOS_GLOBAL != 0 })
        }
        Ok(Method::BasicConsume { queue, tag, flags, arguments, .. }) => {
            frames::Method::BasicConsume(frames::Consume {
                queue: owned(queue),
                tag: owned(tag),
                no_ack: flags & flag::CONSUME_NO_ACK != 0,
                exclusive: flags & flag::CONSUME_EXCLUSIVE != 0,
                arguments: fields(arguments),
            })
        }
        Ok(Method::BasicGet { queue, flags, .. }) => {
            frames::Method::BasicGet(frames::Get { queue: owned(queue), no_ack: flags & flag::GET_NO_ACK != 0 })
        }
        Ok(Method::BasicPublish { exchange, routing_key, flags, .. }) => {
            frames::Method::BasicPublish(frames::Publish {
                exchange: owned(exchange),
                routing_key: owned(routing_key),
                mandatory: flags & flag::PUBLISH_MANDATORY != 0,
            })
        }
        Ok(Method::BasicCancel { tag, .. }) => frames::Method::BasicCancel(owned(tag)),
        Ok(Method::BasicReturn { code, text, exchange, routing_key }) => {
            frames::Method::BasicReturn(frames::Returned {
                reply: types::Reply { code, text: owned(text) },
                exchange: owned(exchange),
                routing_key: owned(routing_key),
            })
        }
        Ok(Method::BasicDeliver { tag, delivery_tag, flags, exchange, routing_key }) => {
            frames::Method::BasicDeliver(frames::Deliver {
                consumer_tag: owned(tag),
                delivery_tag,
                redelivered: flags & flag::REDELIVERED != 0,
                exchange: owned(exchange),
                routing_key: owned(routing_key),
            })
        }
        Ok(Method::BasicAck { delivery_tag, flags }) => {
            frames::Method::BasicAck(settlement(delivery_tag, flags & flag::MULTIPLE, 0))
        }
        Ok(Method::BasicNack { delivery_tag, flags }) => {
            frames::Method::BasicNack(settlement(delivery_tag, flags & flag::MULTIPLE, flags & flag::NACK_REQUEUE))
        }
        Ok(Method::BasicReject { delivery_tag, flags }) => {
            frames::Method::BasicReject(settlement(delivery_tag, 0, flags & flag::REQUEUE))
        }
        _ => frames::Method::Raw(payload.get(4..).unwrap_or_default().into()),
    }
}

pub fn method_verdict(event: &MethodEvent, verdict: &frames::MethodVerdict) -> Result<MethodVerdict, Fault> {
    match verdict {
        frames::MethodVerdict::Forward => Ok(MethodVerdict::Forward),
        frames::MethodVerdict::Refuse(reply) => refusal(reply).map(MethodVerdict::Refuse),
        frames::MethodVerdict::Replace(_) if event.direction == Direction::ToClient => {
            Err(Fault::invalid("a method on its way to the client cannot be replaced"))
        }
        frames::MethodVerdict::Replace(new) => replace(event.payload, new).map(MethodVerdict::Replace),
    }
}

/// Overlays `new` on the original, which keeps what the WIT does not show, such as its no-wait bit.
fn replace(original: &[u8], new: &frames::Method) -> Result<Vec<u8>, Fault> {
    let mut table = TableBuilder::default();
    let mut method = Method::parse(original).map_err(Fault::invalid)?;
    match (&mut method, new) {
        (Method::ExchangeDeclare { exchange, kind, flags, arguments, .. }, frames::Method::ExchangeDeclare(new)) => {
            rename([(exchange, &new.exchange), (kind, &new.kind)])?;
            set(flags, [(flag::PASSIVE, new.passive), (flag::DURABLE, new.durable)]);
            set(flags, [(flag::EXCHANGE_AUTO_DELETE, new.auto_delete), (flag::EXCHANGE_INTERNAL, new.internal)]);
            refill(arguments, &new.arguments, &mut table)?;
        }
        (Method::QueueDeclare { queue, flags, arguments, .. }, frames::Method::QueueDeclare(new)) => {
            rename([(queue, &new.queue)])?;
            set(flags, [(flag::PASSIVE, new.passive), (flag::DURABLE, new.durable)]);
            set(flags, [(flag::QUEUE_EXCLUSIVE, new.exclusive), (flag::QUEUE_AUTO_DELETE, new.auto_delete)]);
            refill(arguments, &new.arguments, &mut table)?;
        }
        (
            Method::ExchangeBind { destination: to, source: from, routing_key, arguments, .. },
            frames::Method::ExchangeBind(new),
        )
        | (
            Method::ExchangeUnbind { destination: to, source: from, routing_key, arguments, .. },
            frames::Method::ExchangeUnbind(new),
        )
        | (
            Method::QueueBind { queue: to, exchange: from, routing_key, arguments, .. },
            frames::Method::QueueBind(new),
        )
        | (
            Method::QueueUnbind { queue: to, exchange: from, routing_key, arguments, .. },
            frames::Method::QueueUnbind(new),
        ) => {
            rename([(to, &new.destination), (from, &new.source), (routing_key, &new.routing_key)])?;
            refill(arguments, &new.arguments, &mut table)?;
        }
        (Method::BasicQos { prefetch, flags, .. }, frames::Method::BasicQos(new)) => {
            *prefetch = new.prefetch;
            set(flags, [(flag::QOS_GLOBAL, new.global)]);
        }
        (Method::BasicConsume { queue, tag, flags, arguments, .. }, frames::Method::BasicConsume(new)) => {
            rename([(queue, &new.queue), (tag, &new.tag)])?;
            set(flags, [(flag::CONSUME_NO_ACK, new.no_ack), (flag::CONSUME_EXCLUSIVE, new.exclusive)]);
            refill(arguments, &new.arguments, &mut table)?;
        }
        _ => return Err(Fault::invalid(format_args!("{} cannot be replaced by that method", MethodId::of(original)))),
    }
    // The depth of each new value has been checked; the names have not.
    method.check(u32::MAX).map_err(Fault::invalid)?;
    let payload = method.to_vec();
    if payload.len() > original.len().max(MAX_FRAME - OVERHEAD) {
        return Err(Fault::invalid("the method is too large for one frame"));
    }
    Ok(payload)
}

fn rename<'a, const N: usize>(names: [(&mut &'a [u8], &'a String); N]) -> Result<(), Fault> {
    for (old, new) in names {
        *old = short_bytes("a name", new, Some(old))?;
    }
    Ok(())
}

fn set<const N: usize>(flags: &mut u8, bits: [(u8, bool); N]) {
    for (bit, on) in bits {
        *flags = if on { *flags | bit } else { *flags & !bit };
    }
}

fn refill<'a>(arguments: &mut Table<'a>, new: &[Field], room: &'a mut TableBuilder) -> Result<(), Fault> {
    *room = table::replace(*arguments, new)?;
    *arguments = room.table();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_LOCAL_AND_NO_WAIT: u8 = 1 | 8;

    fn consume(queue: &[u8], flags: u8) -> Vec<u8> {
        Method::BasicConsume { ticket: 7, queue, tag: b"t", flags, arguments: Table(b"\x01ps\x00\x05") }.to_vec()
    }

    fn changed(change: impl FnOnce(&mut frames::Consume)) -> Result<Vec<u8>, Fault> {
        let original = consume(b"q", NO_LOCAL_AND_NO_WAIT | flag::CONSUME_NO_ACK);
        let frames::Method::BasicConsume(mut shown) = decode_method(&original) else { panic!("not decoded") };
        change(&mut shown);
        replace(&original, &frames::Method::BasicConsume(shown))
    }

    #[test]
    fn a_replacement_keeps_what_the_guest_cannot_see() {
        let payload = changed(|new| (new.queue, new.no_ack) = ("other".into(), false)).unwrap();
        assert_eq!(payload, consume(b"other", NO_LOCAL_AND_NO_WAIT));
    }

    #[test]
    fn a_replacement_must_be_a_legal_frame_of_the_same_method() {
        assert!(changed(|new| new.queue = "q".repeat(256)).is_err());
        assert!(changed(|new| new.tag = "\u{ffff}".into()).is_err());
        assert!(replace(&consume(b"q", 0), &frames::Method::QueuePurge("q".into())).is_err());
    }
}
