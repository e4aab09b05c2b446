//! A builder for the events that a plugin wants.

use std::time::Duration;

use crate::clock::millis;
use crate::{Direction, MessageParts, MethodFilter, Subscriptions};

impl MessageParts {
    /// Only the exchange, routing key and size: the cheapest.
    pub const ROUTE: Self = Self { properties: false, body: false };
    /// The properties and headers too.
    pub const PROPERTIES: Self = Self { properties: true, body: false };
    /// The properties, headers and body.
    pub const ALL: Self = Self { properties: true, body: true };
}

impl Default for Subscriptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Subscriptions {
    /// No events at all.
    pub fn new() -> Self {
        Self {
            clients: false,
            methods: Vec::new(),
            publishes: None,
            deliveries: None,
            closes: false,
            cancels: false,
            links: false,
            tick_every: None,
        }
    }

    pub fn clients(self) -> Self {
        Self { clients: true, ..self }
    }

    /// A method by its AMQP numbers. 0 matches any class or any method.
    pub fn method(mut self, direction: Direction, class_id: u16, method_id: u16) -> Self {
        self.methods.push(MethodFilter { direction, class_id, method_id });
        self
    }

    pub fn publishes(self, parts: MessageParts) -> Self {
        Self { publishes: Some(parts), ..self }
    }

    pub fn deliveries(self, parts: MessageParts) -> Self {
        Self { deliveries: Some(parts), ..self }
    }

    pub fn closes(self) -> Self {
        Self { closes: true, ..self }
    }

    pub fn cancels(self) -> Self {
        Self { cancels: true, ..self }
    }

    pub fn links(self) -> Self {
        Self { links: true, ..self }
    }

    /// The interval is at least 10 ms.
    pub fn tick_every(self, interval: Duration) -> Self {
        Self { tick_every: Some(millis(interval)), ..self }
    }
}
