//! Rejects publishes that are too large, lack a property or header, or are not the JSON that a rule asks for.

#[cfg(target_family = "wasm")]
mod entropy;
mod json;
mod property;
mod rule;

use amqplug_sdk::{
    Frames, Message, MessageParts, MessageVerdict, Messages, MethodEvent, MethodVerdict, Plugin, Reply, Subscriptions,
    info, metrics,
};
use common::routes::Forwarding;
use common::{ACCESS_REFUSED, PRECONDITION_FAILED};
use serde::Deserialize;

use crate::rule::Rule;

#[derive(Deserialize)]
struct Validate {
    rules: Vec<Rule>,
}

impl Plugin for Validate {
    type Settings = Self;

    fn configure(validate: Self) -> Result<(Self, Subscriptions), String> {
        let mut parts = MessageParts::ROUTE;
        for (index, rule) in validate.rules.iter().enumerate() {
            rule.check_settings().map_err(|error| format!("rules[{index}]: {error}"))?;
            parts.properties |= rule.parts().properties;
            parts.body |= rule.parts().body;
        }
        Ok((validate, Forwarding::subscribe(Subscriptions::new().publishes(parts))))
    }
}

impl Messages for Validate {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        let result = self.rules.iter().filter(|rule| rule.covers(&message)).try_for_each(|rule| rule.check(&message));
        let Err((reason, text)) = result else { return MessageVerdict::Forward };
        metrics::count("rejected_total", &[("reason", reason)], 1);
        let Message { client, exchange, routing_key, .. } = message;
        info!("rejected a publish of client {client} to exchange '{exchange}' with key '{routing_key}': {text}");
        MessageVerdict::reject(PRECONDITION_FAILED, format!("PRECONDITION_FAILED - {text}"))
    }
}

impl Frames for Validate {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict {
        for forwarding in Forwarding::of(&event.method) {
            let mut rules = self.rules.iter().enumerate();
            if let Some((index, (source, target))) =
                rules.find_map(|(at, it)| Some((at, it.bypass(event.client, &forwarding)?)))
            {
                metrics::count("bypasses_refused_total", &[], 1);
                let text = format!("messages of '{source}' would reach '{target}' without being validated");
                info!(
                    "rules[{index}] refused client {}: {text}; list the source in trusted_sources to allow it",
                    event.client
                );
                return MethodVerdict::Refuse(Reply::new(
                    ACCESS_REFUSED,
                    format!("ACCESS_REFUSED - denied by the proxy: {text}"),
                ));
            }
        }
        MethodVerdict::Forward
    }
}

amqplug_sdk::export!(Validate: Messages, Frames);

#[cfg(test)]
mod tests;
