//! One rule, and whether it covers a message.

use amqplug_sdk::settings::{Patterns, Span};
use amqplug_sdk::{Delivery, Message, views};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Delay,
    Nack,
    Redeliver,
    Cancel,
    CloseChannel,
    CloseConnection,
}

impl Action {
    pub fn label(self) -> &'static str {
        match self {
            Self::Delay => "delay",
            Self::Nack => "nack",
            Self::Redeliver => "redeliver",
            Self::Cancel => "cancel",
            Self::CloseChannel => "close_channel",
            Self::CloseConnection => "close_connection",
        }
    }

    pub fn ends_something(self) -> bool {
        matches!(self, Self::Cancel | Self::CloseChannel | Self::CloseConnection)
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Event {
    Publish,
    Delivery,
}

#[derive(Deserialize)]
pub struct Rule {
    pub action: Action,
    pub probability: f64,
    pub max_delay: Option<Span>,
    on: Option<Event>,
    #[serde(default)]
    user: Patterns,
    #[serde(default)]
    vhost: Patterns,
    #[serde(default)]
    exchange: Patterns,
    #[serde(default)]
    routing_key: Patterns,
    queue: Option<Patterns>,
}

impl Rule {
    fn is_for(&self, event: Event) -> bool {
        self.on.is_none_or(|on| on == event)
            && match event {
                Event::Publish => self.queue.is_none() && !matches!(self.action, Action::Redeliver | Action::Cancel),
                Event::Delivery => self.action != Action::Nack,
            }
    }

    pub fn check(&self) -> Result<(), &'static str> {
        if !(0.0..=1.0).contains(&self.probability) {
            Err(".probability: must be from 0 to 1")
        } else if self.max_delay.is_some() && self.action != Action::Delay {
            Err(r#".max_delay: it is only for action = "delay""#)
        } else if !self.is_for(Event::Publish) && !self.is_for(Event::Delivery) {
            Err(": it can never match: nack is for publishes, and redeliver, cancel and queue are for deliveries")
        } else {
            Ok(())
        }
    }

    pub fn covers(&self, message: &Message, delivery: Option<&Delivery>) -> bool {
        self.is_for(if delivery.is_some() { Event::Delivery } else { Event::Publish })
            && self.exchange.matches(&message.exchange)
            && self.routing_key.matches(&message.routing_key)
            && self.queue.as_ref().zip(delivery).is_none_or(|(queues, delivery)| queues.matches(&delivery.queue))
            && views::client(message.client)
                .is_some_and(|it| self.user.matches(&it.user) && self.vhost.matches(&it.vhost))
    }
}
