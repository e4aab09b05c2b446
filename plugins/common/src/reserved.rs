//! The queues and exchanges that plugins keep in the broker. A client that could fill them would get past the broker's
//! permissions and the other policies.

use amqplug_sdk::{Message, Method, Reply};

use crate::ACCESS_REFUSED;
use crate::routes::{self, Forwarding};

pub const RETRY_PREFIX: &str = "amqplug.retry.v1.";
pub const DELAY_PREFIX: &str = "amqplug.delay.v1.";
pub const DELAY_SUFFIX: &str = ".amqplug-delay-v1";

pub fn is_retrys(name: &str) -> bool {
    name.starts_with(RETRY_PREFIX)
}

pub fn is_delays(name: &str) -> bool {
    name.starts_with(DELAY_PREFIX) || name.ends_with(DELAY_SUFFIX)
}

pub fn is_any(name: &str) -> bool {
    is_retrys(name) || is_delays(name)
}

fn check(name: &str, is_reserved: fn(&str) -> bool) -> Result<(), Reply> {
    match is_reserved(&routes::resource(name)) {
        true => Err(Reply::new(ACCESS_REFUSED, format!("ACCESS_REFUSED - only the proxy may route to '{name}'"))),
        false => Ok(()),
    }
}

/// On any exchange a key may come to name a queue, when the message is dead-lettered to the default one.
pub fn check_publish(message: &Message, is_reserved: fn(&str) -> bool) -> Result<(), Reply> {
    check(&message.exchange, is_reserved)?;
    routes::keys_of(message).try_for_each(|key| check(&key, is_reserved))
}

/// For the names of both plugins, since one may pass a declare to the broker before the other has seen it.
pub fn check_method(method: &Method) -> Result<(), Reply> {
    let check = |name: &str| check(name, is_any);
    Forwarding::of(method).iter().try_for_each(|forwarding| match forwarding {
        Forwarding::DeadLetter { exchange, routing_keys, .. } => {
            check(exchange).and_then(|()| routing_keys.iter().try_for_each(|key| check(key)))
        }
        Forwarding::ToExchange { exchange: target, .. } | Forwarding::ToQueue { queue: target, .. } => check(target),
    })
}

#[cfg(test)]
mod tests {
    use amqplug_sdk::testing::{message, string_array};
    use amqplug_sdk::{Binding, Field, QueueDeclare};

    use super::*;

    const OURS: &str = "amqplug.retry.v1.q.5ms";

    fn dead_lettering(exchange: &str, keys: &[&str]) -> Method {
        let keys = keys.iter().map(|&key| Field::new("x-dead-letter-routing-key", key));
        let arguments = keys.chain([Field::new("x-dead-letter-exchange", exchange)]).collect();
        let (passive, durable, exclusive, auto_delete) = (false, true, false, false);
        Method::QueueDeclare(QueueDeclare { queue: "q".into(), passive, durable, exclusive, auto_delete, arguments })
    }

    #[test]
    fn no_publish_names_what_is_reserved() {
        let (copy, broken) = ([("BCC", string_array(&[OURS]))], OURS.replace("retry", "re\ntry"));
        let publishes =
            [(OURS, "k", &[][..]), ("", &broken, &[]), ("x", "k", &copy), ("x", OURS, &[]), ("x", "k", &[])];
        let refused = publishes
            .map(|(exchange, key, headers)| check_publish(&message(exchange, key, headers, b""), is_retrys).is_err());
        assert_eq!(refused, [true, true, true, true, false]);
    }

    #[test]
    fn no_route_leads_into_what_is_reserved() {
        let binding =
            Binding { destination: OURS.into(), source: "x".into(), routing_key: "".into(), arguments: vec![] };
        let methods = [
            Method::ExchangeBind(binding.clone()),
            Method::QueueBind(binding),
            dead_lettering("x.amqplug-delay-v1", &[]),
            dead_lettering("x", &["k", OURS]),
            dead_lettering("", &["k"]),
        ];
        assert_eq!(methods.map(|method| check_method(&method).is_err()), [true, true, true, true, false]);
    }
}
