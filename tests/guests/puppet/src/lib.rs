//! A plugin that does what its settings say. It has every interface and uses every import.
//!
//! Each event is logged as JSON at debug level. The first rule for it, if any, runs its steps and
//! gives its verdict. Subscriptions and verdicts are the WIT's own types, as serde writes them.

mod steps;

use std::sync::OnceLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use amqplug::plugin::log::{self, Level};
use amqplug::plugin::types::Client;
use exports::amqplug::plugin::{channels, clients, frames, lifecycle, links, messages, screening};
use steps::{Step, Target};

wit_bindgen::generate!({
    path: "../../../wit",
    inline: "package test:puppet;
        world puppet { include amqplug:plugin/plugin@0.1.0; export amqplug:plugin/screening@0.1.0; }",
    generate_all,
    additional_derives: [serde::Serialize, serde::Deserialize],
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    subscribe: lifecycle::Subscriptions,
    #[serde(default)]
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    on: String,
    /// A part of the event's JSON.
    #[serde(default)]
    when: String,
    #[serde(default)]
    steps: Vec<Step>,
    verdict: Option<Value>,
}

static RULES: OnceLock<Vec<Rule>> = OnceLock::new();

fn trace(name: &str, details: &impl Serialize) -> String {
    let details = serde_json::to_string(details).unwrap();
    log::write(Level::Debug, &format!("{name} {details}"));
    details
}

fn obey<V: DeserializeOwned>(name: &str, event: &impl Serialize, target: Target) -> Option<V> {
    let details = trace(name, event);
    let rule = RULES.get()?.iter().find(|rule| rule.on == name && details.contains(&rule.when))?;
    rule.steps.iter().for_each(|step| step.run(target));
    rule.verdict.clone().map(|verdict| serde_json::from_value(verdict).unwrap())
}

struct Puppet;

export!(Puppet);

impl lifecycle::Guest for Puppet {
    fn configure(settings: String) -> Result<lifecycle::Subscriptions, String> {
        std::panic::set_hook(Box::new(|panic| log::write(Level::Error, &panic.to_string())));
        let Settings { subscribe, rules } = serde_json::from_str(&settings).map_err(|error| error.to_string())?;
        RULES.get_or_init(|| rules);
        obey::<String>("configure", &(), Target::default()).map_or(Ok(subscribe), Err)
    }

    fn tick() {
        obey::<()>("tick", &(), Target::default());
    }
}

impl clients::Guest for Puppet {
    fn login(client: Client) -> clients::LoginVerdict {
        obey("login", &client, Target { client: client.id, channel: 0 }).unwrap_or(clients::LoginVerdict::Allow)
    }

    fn gone(client: u64) {
        obey::<()>("gone", &client, Target { client, channel: 0 });
    }
}

impl frames::Guest for Puppet {
    fn on_method(event: frames::MethodEvent) -> frames::MethodVerdict {
        let target = Target { client: event.client, channel: event.channel };
        obey("method", &event, target).unwrap_or(frames::MethodVerdict::Forward)
    }
}

fn judge(name: &str, message: &messages::Message, event: &impl Serialize) -> messages::MessageVerdict {
    let target = Target { client: message.client, channel: message.channel };
    let verdict = obey(name, event, target);
    steps::take_unspeakable().or(verdict).unwrap_or(messages::MessageVerdict::Forward)
}

/// A long body is shown by its length and sum.
fn abridge(message: &mut messages::Message) -> Value {
    let long = message.body.take_if(|body| body.len() > 64);
    json!(long.map(|body| [body.len(), body.iter().map(|&byte| usize::from(byte)).sum()]))
}

impl messages::Guest for Puppet {
    fn on_publish(mut message: messages::Message) -> messages::MessageVerdict {
        let long_body = abridge(&mut message);
        judge("publish", &message, &json!({ "message": message, "long_body": long_body }))
    }

    fn on_delivery(mut message: messages::Message, delivery: messages::Delivery) -> messages::MessageVerdict {
        let long_body = abridge(&mut message);
        judge("delivery", &message, &json!({ "message": message, "long_body": long_body, "delivery": delivery }))
    }
}

impl screening::Guest for Puppet {
    fn screen_publish(client: u64, channel: u16, route: screening::PackedRoute, size: u64) -> bool {
        let bytes = <[u64; 11]>::from(route.words).map(u64::to_le_bytes).concat();
        let (exchange, rest) = str::from_utf8(&bytes).unwrap().split_at(route.exchange_length.into());
        let routing_key = &rest[..route.routing_key_length.into()];
        obey("screen", &(client, channel, exchange, routing_key, size), Target { client, channel }).unwrap_or(false)
    }
}

impl channels::Guest for Puppet {
    fn on_close(event: channels::CloseEvent) -> channels::CloseVerdict {
        let target = Target { client: event.client, channel: event.channel };
        obey("close", &event, target).unwrap_or(channels::CloseVerdict::Forward)
    }

    fn on_cancel(event: channels::CancelEvent) -> channels::CancelVerdict {
        let target = Target { client: event.consumer.client, channel: event.consumer.channel };
        obey("cancel", &event, target).unwrap_or(channels::CancelVerdict::Forward)
    }
}

impl links::Guest for Puppet {
    /// A rule cannot know the clients' ids, so its plan holds them all.
    fn lost(loss: links::Loss) -> Option<links::Recovery> {
        let hold = loss.clients.iter().map(|exposure| exposure.client).collect();
        obey("lost", &loss, Target::default()).map(|plan| links::Recovery { hold, ..plan })
    }

    fn dial_failed(failure: links::DialFailure) -> links::DialVerdict {
        obey("dial_failed", &failure, Target::default()).unwrap_or(links::DialVerdict::Pass)
    }

    fn restored(restoration: links::Restoration) {
        obey::<()>("restored", &restoration, Target { client: restoration.client, channel: 0 });
    }
}
