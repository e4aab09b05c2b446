//! Allows or denies what clients do, by an ordered list of rules, and bounds their prefetch.

mod request;
mod rule;

use std::num::NonZeroU16;
use std::time::Duration;

use amqplug_sdk::{
    Client, ClientId, Clients, Direction, Frames, LoginVerdict, Message, MessageParts, MessageVerdict, Messages,
    Method, MethodEvent, MethodVerdict, Plugin, Qos, Reply, Subscriptions, actions, info, metrics, views, warn,
};
use common::ACCESS_REFUSED;
use serde::Deserialize;

use crate::request::{Name, Operation, Request};
use crate::rule::{Action, Rule};

const EXCHANGE_METHODS: (u16, u16) = (40, 0);
const QUEUE_METHODS: (u16, u16) = (50, 0);
const BASIC_QOS: (u16, u16) = (60, 10);
const BASIC_CONSUME: (u16, u16) = (60, 20);
const BASIC_GET: (u16, u16) = (60, 70);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Access {
    default: Action,
    rules: Vec<Rule>,
    default_prefetch: Option<NonZeroU16>,
    max_prefetch: Option<NonZeroU16>,
}

impl Plugin for Access {
    type Settings = Self;

    fn configure(access: Self) -> Result<(Self, Subscriptions), String> {
        for (index, rule) in access.rules.iter().enumerate() {
            rule.check().map_err(|error| format!("rules[{index}]: {error}"))?;
            if rule.allows_binding_anywhere()
                && !access.rules[..index].iter().any(|earlier| earlier.denies_bindings_of(rule))
                && common::keys::is_news(&format!("warned:{index}"), Duration::from_secs(1))
            {
                warn!(
                    "rules[{index}] allows binding its queues to any exchange, and so reading what is published there; \
                     leave bind out of its operations, and allow that in a rule that names the exchange"
                );
            }
        }
        if access.max_prefetch.is_some() && access.default_prefetch > access.max_prefetch {
            return Err("default_prefetch: must not be above max_prefetch".into());
        }
        let mut subscriptions = Subscriptions::new().clients();
        for (class, method) in [EXCHANGE_METHODS, QUEUE_METHODS, BASIC_QOS, BASIC_CONSUME, BASIC_GET] {
            subscriptions = subscriptions.method(Direction::ToBroker, class, method);
        }
        let denies_publishes = |rule: &Rule| rule.action == Action::Deny && rule.covers(Operation::Publish);
        if access.default == Action::Deny || access.rules.iter().any(denies_publishes) {
            // The headers are needed for CC and BCC.
            subscriptions = subscriptions.publishes(MessageParts::PROPERTIES);
        }
        Ok((access, subscriptions))
    }
}

impl Access {
    /// The first rule that matches decides.
    fn check(&self, client: &Client, request: &Request) -> Result<(), Reply> {
        let found = self.rules.iter().enumerate().find(|(_, rule)| rule.matches(client, request));
        let action = found.map_or(self.default, |(_, rule)| rule.action);
        if action == Action::Allow || (request.feeds_queue && found.is_none()) {
            return Ok(());
        }
        let by = found.map_or("the default".into(), |(index, _)| format!("rules[{index}]"));
        metrics::count("denied_total", &[("operation", request.operation.name())], 1);
        info!("{by} denied user '{}' on vhost '{}' from {}: {request}", client.user, client.vhost, client.address);
        Err(Reply::new(ACCESS_REFUSED, format!("ACCESS_REFUSED - denied by the proxy: {request}")))
    }

    fn check_publish(&self, message: &Message) -> Result<(), Reply> {
        let client = identify(message.client)?;
        let check = |key: &str| self.check(&client, &Request::publish(&message.exchange, Name::key(key)));
        common::routes::keys_of(message).try_for_each(|key| check(&key))
    }

    fn check_method(&self, event: &MethodEvent) -> Result<(), Reply> {
        let client = identify(event.client)?;
        Request::of(&event.method).iter().try_for_each(|request| self.check(&client, request))
    }

    /// What to use in place of this prefetch, if it cannot stand.
    fn bound(&self, prefetch: u16) -> Option<u16> {
        let bound = match prefetch {
            0 => self.default_prefetch.or(self.max_prefetch),
            _ => self.max_prefetch.filter(|max| prefetch > max.get()),
        }?;
        metrics::count("prefetch_set_total", &[], 1);
        Some(bound.get())
    }
}

/// A client that cannot be told from any other gets nothing.
fn identify(client: ClientId) -> Result<std::rc::Rc<Client>, Reply> {
    views::client(client).ok_or_else(|| Reply::new(ACCESS_REFUSED, "ACCESS_REFUSED - unknown client"))
}

impl Clients for Access {
    fn login(&mut self, client: Client) -> LoginVerdict {
        self.check(&client, &Request::new(Operation::Connect))
            .map_or_else(LoginVerdict::Refuse, |()| LoginVerdict::Allow)
    }
}

impl Frames for Access {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict {
        if let Err(reply) = self.check_method(&event) {
            return MethodVerdict::Refuse(reply);
        }
        match event.method {
            // An unlimited prefetch is dealt with when a consumer would get it.
            Method::BasicQos(qos) if qos.prefetch > 0 => {
                if let Some(prefetch) = self.bound(qos.prefetch) {
                    return MethodVerdict::Replace(Method::BasicQos(Qos { prefetch, ..qos }));
                }
            }
            Method::BasicConsume(consume) if !consume.no_ack => {
                if let Some(prefetch) = self.bound(event.prefetch) {
                    actions::set_prefetch(event.client, event.channel, prefetch);
                }
            }
            _ => {}
        }
        MethodVerdict::Forward
    }
}

impl Messages for Access {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        match self.check_publish(&message) {
            Ok(()) => MessageVerdict::Forward,
            Err(reply) => MessageVerdict::reject(reply.code, reply.text),
        }
    }
}

amqplug_sdk::export!(Access: Clients, Frames, Messages);

#[cfg(test)]
mod tests;
