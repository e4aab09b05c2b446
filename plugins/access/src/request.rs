//! What a method or a publish amounts to, in the terms that rules are written in.

use std::borrow::Cow;
use std::fmt;

use amqplug_sdk::{Binding, Field, Method, Value};
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Connect,
    Publish,
    /// basic.consume and basic.get.
    Consume,
    Declare,
    /// A passive declare.
    Inspect,
    /// Binding and unbinding.
    Bind,
    Purge,
    Delete,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Publish => "publish",
            Self::Consume => "consume",
            Self::Declare => "declare",
            Self::Inspect => "inspect",
            Self::Bind => "bind",
            Self::Purge => "purge",
            Self::Delete => "delete",
        }
    }

    fn declare(passive: bool) -> Self {
        if passive { Self::Inspect } else { Self::Declare }
    }
}

#[derive(Clone)]
pub enum Name<'a> {
    Exactly(Cow<'a, str>),
    /// Any name that starts like this: the request opens the way to all of them.
    Starting(&'a str),
}

impl<'a> Name<'a> {
    const ANY: Self = Self::Starting("");

    pub fn key(key: &'a str) -> Self {
        Self::Exactly(key.into())
    }

    fn resource(name: &'a str) -> Self {
        Self::Exactly(common::routes::resource(name))
    }

    /// A topic wildcard stands for every key that shares the words before it.
    fn binding_key(key: &'a str) -> Self {
        let literal = key.split('.').take_while(|&word| word != "*" && word != "#").map(|word| word.len() + 1).sum();
        key.get(..literal).map_or(Self::key(key), Self::Starting)
    }
}

#[derive(Clone)]
pub struct Request<'a> {
    pub operation: Operation,
    pub exchange: Option<Name<'a>>,
    pub queue: Option<Name<'a>>,
    pub routing_key: Option<Name<'a>>,
    /// Only a rule that names the queue can deny this. Consumers bind their queues as a matter of
    /// course, without any right to publish.
    pub feeds_queue: bool,
}

impl<'a> Request<'a> {
    pub fn new(operation: Operation) -> Self {
        Self { operation, exchange: None, queue: None, routing_key: None, feeds_queue: false }
    }

    fn on_exchange(operation: Operation, name: &'a str) -> Self {
        Self { exchange: Some(Name::resource(name)), ..Self::new(operation) }
    }

    fn on_queue(operation: Operation, name: &'a str) -> Self {
        Self { queue: Some(Name::resource(name)), ..Self::new(operation) }
    }

    /// The default exchange delivers to the queue that the key names.
    pub fn publish(exchange: &'a str, key: Name<'a>) -> Self {
        let request = Self::on_exchange(Operation::Publish, exchange);
        let is_default = matches!(&request.exchange, Some(Name::Exactly(name)) if name.is_empty());
        Self { queue: is_default.then(|| key.clone()), routing_key: Some(key), ..request }
    }

    fn bind(exchange: &'a str, key: &'a str) -> Self {
        Self { routing_key: Some(Name::binding_key(key)), ..Self::on_exchange(Operation::Bind, exchange) }
    }

    fn bind_queue(Binding { source, destination, routing_key, .. }: &'a Binding) -> Self {
        Self { queue: Some(Name::resource(destination)), ..Self::bind(source, routing_key) }
    }

    /// Everything that must be allowed for this method. One that makes the broker pass messages on
    /// also needs the right to publish where they would go.
    pub fn of(method: &'a Method) -> Vec<Self> {
        match method {
            Method::ExchangeDeclare(declare) => {
                let mut requests = vec![Self::on_exchange(Operation::declare(declare.passive), &declare.exchange)];
                if !declare.passive {
                    let alternates = texts(&declare.arguments, "alternate-exchange");
                    requests.extend(alternates.map(|exchange| Self::forward(exchange, None)));
                }
                requests
            }
            Method::QueueDeclare(declare) => {
                let mut request = Self::on_queue(Operation::declare(declare.passive), &declare.queue);
                if declare.queue.is_empty() {
                    request.queue = Some(Name::Starting("amq.gen-"));
                }
                let mut requests = vec![request];
                if !declare.passive {
                    // An argument given twice leaves the broker's choice unknown, so it counts as any key.
                    let keys: Vec<_> = texts(&declare.arguments, "x-dead-letter-routing-key").collect();
                    let key = if let [Some(key)] = keys[..] { Some(key) } else { None };
                    let exchanges = texts(&declare.arguments, "x-dead-letter-exchange");
                    requests.extend(exchanges.map(|exchange| Self::forward(exchange, key)));
                }
                requests
            }
            Method::ExchangeBind(Binding { source, destination, routing_key, .. }) => vec![
                Self::bind(source, routing_key),
                Self::bind(destination, routing_key),
                // A fanout or headers exchange passes on every key, whatever the binding's is.
                Self::publish(destination, Name::ANY),
            ],
            Method::ExchangeUnbind(Binding { source, destination, routing_key, .. }) => {
                vec![Self::bind(source, routing_key), Self::bind(destination, routing_key)]
            }
            Method::QueueBind(binding) => vec![
                Self::bind_queue(binding),
                Self { feeds_queue: true, ..Self::publish("", Name::resource(&binding.destination)) },
            ],
            Method::QueueUnbind(binding) => vec![Self::bind_queue(binding)],
            Method::ExchangeDelete(delete) => vec![Self::on_exchange(Operation::Delete, &delete.exchange)],
            Method::QueueDelete(delete) => vec![Self::on_queue(Operation::Delete, &delete.queue)],
            Method::QueuePurge(queue) => vec![Self::on_queue(Operation::Purge, queue)],
            Method::BasicConsume(consume) => vec![Self::on_queue(Operation::Consume, &consume.queue)],
            Method::BasicGet(get) => vec![Self::on_queue(Operation::Consume, &get.queue)],
            Method::QueueDeclareOk(_)
            | Method::BasicQos(_)
            | Method::BasicCancel(_)
            | Method::BasicReturn(_)
            | Method::BasicPublish(_)
            | Method::BasicDeliver(_)
            | Method::BasicAck(_)
            | Method::BasicNack(_)
            | Method::BasicReject(_)
            | Method::Raw(_) => Vec::new(),
        }
    }

    /// A publish that the broker would make. What is not known may be anything.
    fn forward(exchange: Option<&'a str>, key: Option<&'a str>) -> Self {
        let key = key.map_or(Name::ANY, Name::key);
        match exchange {
            Some(exchange) => Self::publish(exchange, key),
            None => Self { exchange: Some(Name::ANY), ..Self::publish("", key) },
        }
    }
}

/// The arguments of this name; `None` for one that is not readable as text.
fn texts<'a>(arguments: &'a [Field], name: &'a str) -> impl Iterator<Item = Option<&'a str>> {
    let named = arguments.iter().filter(move |field| field.name == name && field.value != Value::Void);
    named.map(|field| field.value.as_str())
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.operation.name())?;
        for (what, name) in [("exchange", &self.exchange), ("queue", &self.queue), ("routing key", &self.routing_key)] {
            match name {
                Some(Name::Exactly(name)) => write!(f, ", {what} '{name}'")?,
                Some(Name::Starting(start)) => write!(f, ", {what} '{start}*'")?,
                None => {}
            }
        }
        Ok(())
    }
}
