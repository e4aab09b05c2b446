use amqplug_sdk::{Change, Message, MessageParts, MessageVerdict, Messages, Plugin, Subscriptions, info};

#[derive(serde::Deserialize)]
struct Filter {
    max_size: Option<u64>,
}

impl Plugin for Filter {
    type Settings = Self;

    fn configure(settings: Self) -> Result<(Self, Subscriptions), String> {
        // MessageParts::PROPERTIES adds the headers, and MessageParts::ALL the body too.
        Ok((settings, Subscriptions::new().publishes(MessageParts::ROUTE)))
    }
}

impl Messages for Filter {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        if message.size > self.max_size.unwrap_or(1 << 20) {
            info!("rejected {} bytes for {}", message.size, message.routing_key);
            return MessageVerdict::reject(406, "the message is too large");
        }
        Change::new().set_header("checked-by", "{{name}}").into()
    }
}

amqplug_sdk::export!(Filter: Messages);

#[cfg(test)]
mod tests {
    use amqplug_sdk::testing;

    use super::*;

    #[test]
    fn only_large_messages_are_rejected() {
        let mut filter: Filter = testing::load(r#"{"max_size": 5}"#);
        let mut publish = |body| filter.on_publish(testing::message("", "jobs", &[], body));
        assert!(matches!(publish(&b"12345"[..]), MessageVerdict::Change(_)));
        assert!(matches!(publish(&b"123456"[..]), MessageVerdict::Reject(_)));
    }
}
