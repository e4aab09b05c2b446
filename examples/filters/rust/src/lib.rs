//! Sends a share of the messages for one routing key to another, to try a new consumer on real work.

use amqplug_sdk::{
    Change, Message, MessageParts, MessageVerdict, Messages, Plugin, Subscriptions, clock, info, metrics, random,
    subscription,
};

#[derive(serde::Deserialize)]
struct Canary {
    from: String,
    to: String,
    percent: u64,
}

impl Plugin for Canary {
    type Settings = Self;

    fn configure(canary: Self) -> Result<(Self, Subscriptions), String> {
        if canary.percent > 100 {
            return Err("percent: must be from 0 to 100".into());
        }
        info!("sending {}% of {} to {}", canary.percent, canary.from, canary.to);
        // The proxy then forwards all other publishes by itself.
        subscription::add_route("*", &canary.from);
        Ok((canary, Subscriptions::new().publishes(MessageParts::ROUTE)))
    }
}

impl Messages for Canary {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        if message.routing_key != self.from || random::next() % 100 >= self.percent {
            return MessageVerdict::Forward;
        }
        metrics::count("diverted_total", &[], 1);
        let change = Change { routing_key: Some(self.to.clone()), ..Change::new() };
        change.set_header("x-diverted-at", clock::unix_millis() as i64).into()
    }
}

amqplug_sdk::export!(Canary: Messages);
