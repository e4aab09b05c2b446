//! A case's tables as the bytes that a client would have sent.

use amqplug_core::frame::{Method, MethodId, Properties, TableBuilder, Value, flag};
use anyhow::{Context, Result, bail, ensure};

use super::format;

const MAX_BODY: u32 = 512 << 20;

pub fn short(text: &str) -> Result<&[u8]> {
    ensure!(text.len() <= 255, "a name or property of {} bytes is too long for AMQP", text.len());
    Ok(text.as_bytes())
}

pub fn table(entries: &toml::Table) -> Result<TableBuilder> {
    let mut builder = TableBuilder::default();
    for (name, value) in entries {
        builder.push_encoded(short(name)?, &encode(value)?);
    }
    Ok(builder)
}

fn encode(value: &toml::Value) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    match value {
        toml::Value::String(text) => Value::Text(text.as_bytes()).encode(&mut out),
        toml::Value::Integer(number) => Value::Int(*number).encode(&mut out),
        toml::Value::Float(number) if number.is_finite() => Value::Float(*number).encode(&mut out),
        toml::Value::Float(_) => bail!("AMQP tables cannot hold NaN or infinity"),
        toml::Value::Boolean(flag) => Value::Bool(*flag).encode(&mut out),
        toml::Value::Datetime(moment) => {
            let moment = humantime::parse_rfc3339(&moment.to_string()).context("a timestamp must be in UTC")?;
            Value::Timestamp(moment.duration_since(std::time::UNIX_EPOCH)?.as_secs()).encode(&mut out);
        }
        toml::Value::Array(values) => {
            Value::Array(&values.iter().map(encode).collect::<Result<Vec<_>>>()?.concat()).encode(&mut out);
        }
        toml::Value::Table(entries) => Value::Table(table(entries)?.table()).encode(&mut out),
    }
    Ok(out)
}

pub fn body(message: &format::Message) -> Result<Vec<u8>> {
    match (&message.body, message.size) {
        (None, Some(size)) if size > MAX_BODY => bail!("size may be {MAX_BODY} at most"),
        (None, size) => Ok(vec![b'x'; size.unwrap_or(0) as usize]),
        (Some(toml::Value::String(text)), None) => Ok(text.clone().into_bytes()),
        (Some(bytes), None) => bytes.clone().try_into().context("body must be a string or an array of bytes"),
        (Some(_), Some(_)) => bail!("give body or size, not both"),
    }
}

pub fn properties(message: &format::Message) -> Result<Vec<u8>> {
    fn text(value: &Option<String>) -> Result<Option<&[u8]>> {
        value.as_deref().map(short).transpose()
    }
    let (given, headers) = (&message.properties, message.headers.as_ref().map(table).transpose()?);
    let properties = Properties {
        content_type: text(&given.content_type)?,
        content_encoding: text(&given.content_encoding)?,
        headers: headers.as_ref().map(TableBuilder::table),
        delivery_mode: given.delivery_mode,
        priority: given.priority,
        correlation_id: text(&given.correlation_id)?,
        reply_to: text(&given.reply_to)?,
        expiration: text(&given.expiration)?,
        message_id: text(&given.message_id)?,
        timestamp: given.timestamp,
        kind: text(&given.kind)?.or(text(&given.r#type)?),
        user_id: text(&given.user_id)?,
        app_id: text(&given.app_id)?,
        cluster_id: None,
    };
    Ok(properties.to_vec())
}

pub fn method(given: &format::Method) -> Result<Vec<u8>> {
    let mut ids = (20..=90).flat_map(|class| (10..=120).map(move |method| MethodId(class, method)));
    let id = ids.find(|id| id.name() == Some(&given.name));
    let id =
        id.with_context(|| format!("{:?} is not the name of a channel's method, like \"queue.declare\"", given.name))?;
    let numbered = |arguments: &[u8]| [&id.0.to_be_bytes(), &id.1.to_be_bytes(), arguments].concat();
    if let Some(raw) = &given.raw {
        let payload = numbered(raw);
        Method::parse_checked(&payload, 64).with_context(|| format!("raw is not the arguments of {id}"))?;
        return Ok(payload);
    }

    let bits = |bits: &[(u8, bool)]| bits.iter().filter(|(_, on)| *on).map(|(bit, _)| bit).sum::<u8>();
    let declared = bits(&[(flag::PASSIVE, given.passive), (flag::DURABLE, given.durable)]);
    let (builder, ticket, flags) = (table(&given.arguments)?, 0, 0);
    let (arguments, routing_key) = (builder.table(), short(&given.routing_key)?);
    // A binding may be written with the WIT's names or with AMQP's.
    let queue = short(if given.queue.is_empty() { &given.destination } else { &given.queue })?;
    let exchange = short(if given.exchange.is_empty() { &given.source } else { &given.exchange })?;
    let (destination, source) = (queue, exchange);
    let (if_unused, multiple, delivery_tag) =
        ((flag::IF_UNUSED, given.if_unused), (flag::MULTIPLE, given.multiple), given.delivery_tag);
    let method = match id {
        MethodId::EXCHANGE_DECLARE => {
            let own =
                bits(&[(flag::EXCHANGE_AUTO_DELETE, given.auto_delete), (flag::EXCHANGE_INTERNAL, given.internal)]);
            Method::ExchangeDeclare { ticket, exchange, kind: short(&given.kind)?, flags: declared | own, arguments }
        }
        MethodId::EXCHANGE_DELETE => Method::ExchangeDelete { ticket, exchange, flags: bits(&[if_unused]) },
        MethodId::EXCHANGE_BIND => Method::ExchangeBind { ticket, destination, source, routing_key, flags, arguments },
        MethodId::EXCHANGE_UNBIND => {
            Method::ExchangeUnbind { ticket, destination, source, routing_key, flags, arguments }
        }
        MethodId::QUEUE_DECLARE => {
            let own = bits(&[(flag::QUEUE_EXCLUSIVE, given.exclusive), (flag::QUEUE_AUTO_DELETE, given.auto_delete)]);
            Method::QueueDeclare { ticket, queue, flags: declared | own, arguments }
        }
        MethodId::QUEUE_DELETE => {
            Method::QueueDelete { ticket, queue, flags: bits(&[if_unused, (flag::QUEUE_IF_EMPTY, given.if_empty)]) }
        }
        MethodId::QUEUE_PURGE => Method::QueuePurge { ticket, queue, flags },
        MethodId::QUEUE_BIND => Method::QueueBind { ticket, queue, exchange, routing_key, flags, arguments },
        MethodId::QUEUE_UNBIND => Method::QueueUnbind { ticket, queue, exchange, routing_key, arguments },
        MethodId::BASIC_QOS => Method::BasicQos {
            prefetch_size: 0,
            prefetch: given.prefetch,
            flags: bits(&[(flag::QOS_GLOBAL, given.global)]),
        },
        MethodId::BASIC_CONSUME => {
            let flags = bits(&[(flag::CONSUME_NO_ACK, given.no_ack), (flag::CONSUME_EXCLUSIVE, given.exclusive)]);
            Method::BasicConsume { ticket, queue, tag: short(&given.tag)?, flags, arguments }
        }
        MethodId::BASIC_GET => Method::BasicGet { ticket, queue, flags: bits(&[(flag::GET_NO_ACK, given.no_ack)]) },
        MethodId::BASIC_PUBLISH => {
            let flags = bits(&[(flag::PUBLISH_MANDATORY, given.mandatory)]);
            Method::BasicPublish { ticket, exchange, routing_key, flags }
        }
        MethodId::BASIC_DELIVER => {
            let (tag, flags) = (short(&given.consumer_tag)?, bits(&[(flag::REDELIVERED, given.redelivered)]));
            Method::BasicDeliver { tag, delivery_tag, flags, exchange, routing_key }
        }
        MethodId::QUEUE_DECLARE_OK => {
            Method::QueueDeclareOk { queue, messages: given.messages, consumers: given.consumers }
        }
        MethodId::BASIC_CANCEL => Method::BasicCancel { tag: short(&given.tag)?, flags },
        MethodId::BASIC_RETURN => {
            Method::BasicReturn { code: given.code, text: short(&given.text)?, exchange, routing_key }
        }
        MethodId::BASIC_ACK => Method::BasicAck { delivery_tag, flags: bits(&[multiple]) },
        MethodId::BASIC_NACK => {
            Method::BasicNack { delivery_tag, flags: bits(&[multiple, (flag::NACK_REQUEUE, given.requeue)]) }
        }
        MethodId::BASIC_REJECT => Method::BasicReject { delivery_tag, flags: bits(&[(flag::REQUEUE, given.requeue)]) },
        // Every other method has a form in which all its arguments are zero or empty.
        _ => {
            let mut blanks = (0..32).map(|len| numbered(&vec![0; len]));
            return blanks.find(|payload| Method::parse(payload).is_ok()).context("this method needs raw");
        }
    };
    Ok(method.to_vec())
}
