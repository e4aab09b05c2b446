//! One rule, and whether it speaks for a request.

use std::net::IpAddr;

use amqplug_sdk::Client;
use amqplug_sdk::settings::{OneOrMany, Pattern, Patterns};
use ipnet::IpNet;
use serde::Deserialize;

use crate::request::{Name, Operation, Request};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    #[default]
    Allow,
    Deny,
}

#[derive(Deserialize)]
pub struct Rule {
    pub action: Action,
    #[serde(default)]
    user: Patterns,
    #[serde(default)]
    vhost: Patterns,
    address: Option<OneOrMany<Network>>,
    operation: Option<OneOrMany<Operation>>,
    exchange: Option<Patterns>,
    queue: Option<Patterns>,
    routing_key: Option<Patterns>,
}

impl Rule {
    pub fn covers(&self, operation: Operation) -> bool {
        self.operation.as_ref().is_none_or(|operations| operations.0.contains(&operation))
    }

    pub fn matches(&self, client: &Client, request: &Request) -> bool {
        self.covers(request.operation)
            && (!request.feeds_queue || self.queue.is_some() || self.action == Action::Allow)
            && self.user.matches(&client.user)
            && self.vhost.matches(&client.vhost)
            && self.matches_name(&self.exchange, &request.exchange)
            && self.matches_name(&self.queue, &request.queue)
            && self.matches_name(&self.routing_key, &request.routing_key)
            && self.address.as_ref().is_none_or(|networks| networks.0.iter().any(|net| net.contains(&client.address)))
    }

    /// Of a set of names, a rule must take in all to allow it, and any one to deny it.
    fn matches_name(&self, patterns: &Option<Patterns>, name: &Option<Name>) -> bool {
        let Some(patterns) = patterns else { return true };
        match (name, self.action) {
            (None, _) => false,
            (Some(Name::Exactly(name)), _) => patterns.matches(name),
            (Some(Name::Starting(start)), Action::Allow) => {
                patterns.0.iter().any(|pattern| matches_all(pattern, start))
            }
            (Some(Name::Starting(start)), Action::Deny) => patterns.0.iter().any(|pattern| matches_any(pattern, start)),
        }
    }

    /// It was written for a client's own queues, and so lets that client read whatever is published anywhere.
    pub fn allows_binding_anywhere(&self) -> bool {
        self.action == Action::Allow && self.covers(Operation::Bind) && self.queue.is_some() && self.exchange.is_none()
    }

    /// It stands in the way of every binding that `later` would allow.
    pub fn denies_bindings_of(&self, later: &Self) -> bool {
        let takes_in = |own: &Patterns, other: &Patterns| other.0.iter().all(|pattern| own.matches(pattern.as_str()));
        self.action == Action::Deny
            && self.covers(Operation::Bind)
            && takes_in(&self.user, &later.user)
            && takes_in(&self.vhost, &later.vhost)
            && (self.address.is_none() && self.exchange.is_none() && self.queue.is_none() && self.routing_key.is_none())
    }

    /// Refuses a rule that nothing can match, since one that denies would give false comfort.
    pub fn check(&self) -> Result<(), &'static str> {
        use Operation::*;
        let (exchange, queue, key) = (self.exchange.is_some(), self.queue.is_some(), self.routing_key.is_some());
        let possible = |operation: &Operation| match operation {
            Connect => !exchange && !queue && !key,
            Consume | Purge => !exchange && !key,
            Declare | Inspect | Delete => !(key || exchange && queue),
            Publish => !queue || self.exchange.as_ref().is_none_or(|exchange| exchange.matches("")),
            Bind => true,
        };
        match &self.operation {
            Some(operations) if !operations.0.iter().all(possible) => {
                Err("one of its operations never has all of the exchange, queue and routing_key that it names")
            }
            _ => Ok(()),
        }
    }
}

fn matches_all(pattern: &Pattern, start: &str) -> bool {
    pattern.as_str().ends_with('*') && pattern.matches(start)
}

fn matches_any(pattern: &Pattern, start: &str) -> bool {
    let head = pattern.as_str().split_once('*').map(|(head, _)| head);
    pattern.as_str().starts_with(start)
        || head.is_some_and(|head| start.starts_with(head))
        // The binding key `a.#` takes in `a` itself.
        || start.strip_suffix('.').is_some_and(|bare| pattern.matches(bare))
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
enum Network {
    Unix,
    Ip(IpNet),
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "unix" {
            return Ok(Self::Unix);
        }
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| ip.to_canonical().into()));
        network
            .map(Self::Ip)
            .map_err(|_| format!("expected an IP address, a network such as 10.0.0.0/8, or unix, found `{text}`"))
    }
}

impl Network {
    fn contains(&self, address: &str) -> bool {
        match self {
            Self::Unix => address == "unix",
            // A dual-stack listener sees IPv4 clients as ::ffff:a.b.c.d.
            Self::Ip(network) => address.parse::<IpAddr>().is_ok_and(|ip| network.contains(&ip.to_canonical())),
        }
    }
}
