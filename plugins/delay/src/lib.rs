//! Serves applications written for the `x-delayed-message` exchange on brokers that lack it.

mod known;
mod lookup;
mod topology;

use std::time::Duration;

use amqplug_sdk::broker::Exchange;
use amqplug_sdk::calls::{CallResult, Context};
use amqplug_sdk::settings::Patterns;
use amqplug_sdk::{
    Change, ClientId, Clients, Delivery, Direction, ExchangeDeclare, Field, Frames, Links, Loss, Message, MessageParts,
    MessageVerdict, Messages, Method, MethodEvent, MethodVerdict, Millis, Plugin, Recovery, Reply, Restoration,
    Results, Subscriptions, Value, metrics, views,
};
use common::original::Format;
use common::routes::{self, Forwarding};
use common::{precondition_failed, reserved};
use serde::Deserialize;

use crate::lookup::{Answer, Channel};
use crate::topology::{LONGEST_DELAY, LONGEST_NAME, STEERING};

const KIND: &str = "x-delayed-message";
const DELAY: &str = "x-delay";
const FORMAT: Format = Format { header: "x-amqplug-delay-v1", owns: reserved::is_delays, carries_user: false };
const EXCHANGE_DELETE: (u16, u16) = (40, 20);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delay {
    exchanges: Option<Patterns>,
    at_least_once: Option<Patterns>,
}

impl Plugin for Delay {
    type Settings = Self;

    fn configure(settings: Self) -> Result<(Self, Subscriptions), String> {
        let subscriptions = Forwarding::subscribe(Subscriptions::new())
            .method(Direction::ToBroker, EXCHANGE_DELETE.0, EXCHANGE_DELETE.1)
            .publishes(MessageParts::PROPERTIES)
            .deliveries(MessageParts::PROPERTIES);
        Ok((settings, subscriptions.clients().links()))
    }
}

/// The broker's plugin takes a number of any type or its digits, and delays nothing for one below 1.
fn delay_of(message: &Message) -> Option<Millis> {
    let millis = match message.header(DELAY)? {
        Value::Integer(number) => *number,
        Value::Real(number) => *number as i64,
        Value::Text(digits) => digits.trim().parse::<f64>().ok()? as i64,
        _ => return None,
    };
    Millis::try_from(millis).ok().filter(|&millis| millis > 0)
}

fn can_be_delayed(exchange: &str) -> bool {
    !exchange.is_empty() && !exchange.starts_with("amq.") && exchange.len() <= LONGEST_NAME
}

fn steering_headers(message: &Message) -> impl Iterator<Item = String> {
    message.headers().iter().filter(|header| header.name.starts_with(STEERING)).map(|header| header.name.clone())
}

fn refuse(reason: &str, reply: Reply) -> MessageVerdict {
    metrics::count("refused_total", &[("reason", reason)], 1);
    amqplug_sdk::info!("rejected a publish: {}", reply.text);
    MessageVerdict::reject(reply.code, reply.text)
}

/// The publish stays on its channel, so confirms, transactions and backpressure work as for any other.
fn postpone(message: &Message, exchange: &str, delay: Millis, is_at_least_once: bool) -> MessageVerdict {
    if delay > LONGEST_DELAY {
        return refuse(
            "too_long",
            precondition_failed(format!("{DELAY} is {delay}, and can be {LONGEST_DELAY} at most")),
        );
    }
    metrics::count("delayed_total", &[], 1);
    // As with the broker's plugin, the sign says that it has waited, and keeps a repeat from waiting again.
    let mut change = FORMAT.of_publish(message).pack(&[]).set_header(DELAY, -(delay as i64));
    change.remove_headers.extend(steering_headers(message));
    change.set_headers.extend(topology::steering(exchange, delay, is_at_least_once));
    Change { exchange: Some(topology::entrance(exchange)), ..change }.into()
}

impl Messages for Delay {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        if let Err(reply) = reserved::check_publish(&message, reserved::is_delays) {
            return refuse("reserved", reply);
        }
        let exchange = routes::resource(&message.exchange);
        if let Some(delay) = delay_of(&message).filter(|_| can_be_delayed(&exchange)) {
            let [is_listed, is_at_least_once] =
                [&self.exchanges, &self.at_least_once].map(|it| it.as_ref().is_some_and(|it| it.matches(&exchange)));
            let channel = Channel(message.client, message.channel);
            match if views::is_shadow() { Answer::Delayed } else { channel.find(&exchange, is_listed) } {
                Answer::Delayed => return postpone(&message, &exchange, delay, is_at_least_once),
                Answer::Refused(reply) => return MessageVerdict::reject(reply.code, reply.text),
                Answer::Deferred | Answer::Ordinary => {}
            }
        }
        FORMAT.remove_forged(&message)
    }

    fn on_delivery(&mut self, message: Message, _: Delivery) -> MessageVerdict {
        if message.header(FORMAT.header).is_none() {
            return MessageVerdict::Forward;
        }
        metrics::count("delivered_total", &[], 1);
        let mut change = FORMAT.of_delivery(&message).restore();
        change.remove_headers.extend(steering_headers(&message));
        change.into()
    }
}

fn declare(channel: Channel, declare: &ExchangeDeclare) -> Result<MethodVerdict, Reply> {
    let name = routes::resource(&declare.exchange).into_owned();
    let kind = Field::find(&declare.arguments, "x-delayed-type").and_then(Value::as_str).filter(|&kind| kind != KIND);
    let kind = kind.ok_or_else(|| precondition_failed("the argument x-delayed-type must name an exchange type"))?;
    if name.len() > LONGEST_NAME {
        return Err(precondition_failed(format!("a delayed exchange's name can have {LONGEST_NAME} bytes at most")));
    }
    let plain = ExchangeDeclare { kind: kind.into(), ..declare.clone() };
    if !views::is_shadow() {
        let ExchangeDeclare { kind, passive, durable, auto_delete, internal, arguments, .. } = plain.clone();
        let exchange = Exchange { name, kind, passive, durable, auto_delete, internal, arguments };
        match channel.declare(&exchange) {
            Answer::Refused(reply) => return Err(reply),
            Answer::Delayed => known::note_declared(channel.0, &exchange.name),
            Answer::Deferred | Answer::Ordinary => return Ok(MethodVerdict::Forward),
        }
    }
    metrics::count("declared_total", &[], 1);
    Ok(MethodVerdict::Replace(Method::ExchangeDeclare(plain)))
}

fn judge(event: &MethodEvent) -> Result<MethodVerdict, Reply> {
    reserved::check_method(&event.method)?;
    match &event.method {
        Method::ExchangeDeclare(it) if it.passive => {}
        Method::ExchangeDeclare(it) if it.kind == KIND => return declare(Channel(event.client, event.channel), it),
        Method::ExchangeDeclare(it) => known::forget(event.client, &routes::resource(&it.exchange)),
        Method::ExchangeDelete(it) => known::forget(event.client, &routes::resource(&it.exchange)),
        _ => {}
    }
    Ok(MethodVerdict::Forward)
}

impl Frames for Delay {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict {
        judge(&event).unwrap_or_else(MethodVerdict::Refuse)
    }
}

impl Results for Delay {
    fn on_result(&mut self, context: Context, result: CallResult) {
        lookup::on_result(&context, result);
    }
}

impl Clients for Delay {
    fn gone(&mut self, client: ClientId) {
        known::forget_client(client);
    }
}

impl Links for Delay {
    fn lost(&mut self, _: Loss) -> Option<Recovery> {
        known::doubt_all();
        None
    }

    /// The proxy has declared the client's exchanges again, but knows nothing of their entrances.
    fn restored(&mut self, Restoration { client, .. }: Restoration) {
        // A plugin ahead of this one may have kept `lost` from it.
        known::doubt_all();
        let exchanges: Vec<_> =
            known::declared_by(client).iter().filter_map(|name| known::shape(client, name)).collect();
        if !exchanges.is_empty() && !views::is_shadow() {
            let call = Context::new(client, RESTORE_TIMEOUT);
            topology::declare_levels(&call);
            exchanges.iter().for_each(|exchange| exchange.declare_entrance(&call, &call));
        }
    }
}

amqplug_sdk::export!(Delay: Messages, Frames, Results, Clients, Links);

#[cfg(test)]
mod tests;
