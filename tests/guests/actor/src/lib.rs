//! The puppet's counterpart for verdicts, calls and names, which need grants. Its settings and its log are the puppet's.

use std::sync::OnceLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use amqplug::plugin::calls::{self, CallResult, Context, Disposition};
use amqplug::plugin::log::{self, Level};
use amqplug::plugin::types::Client;
use amqplug::plugin::{broker, http, names, passwords, random, verdicts};
use exports::amqplug::plugin::{clients, frames, lifecycle, messages, outcomes, results};

wit_bindgen::generate!({
    path: "../../../wit",
    inline: "package test:actor; world actor {
        include amqplug:plugin/message-mover@0.1.0;
        include amqplug:plugin/name-mapper@0.1.0;
        import amqplug:plugin/http@0.1.0;
        import amqplug:plugin/passwords@0.1.0;
        export amqplug:plugin/frames@0.1.0;
        export amqplug:plugin/outcomes@0.1.0;
    }",
    generate_all,
    additional_derives: [serde::Serialize, serde::Deserialize],
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    subscribe: lifecycle::Subscriptions,
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    /// An event that is offered again is called `resumed`.
    on: String,
    when: String,
    steps: Vec<Step>,
    verdict: Option<Value>,
}

/// Calls share one context, whose ticket is the one just made or else the result's.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Absorb,
    Defer(u64),
    Resume(String),
    Mark(String, bool),
    Note(String),
    Timeout(u64),
    Wait(u64),
    Publish(Box<broker::Publication>),
    DeclareExchange(broker::Exchange),
    DeclareQueue(broker::Queue),
    BindQueue(broker::Binding),
    BindExchange(broker::Binding),
    Get(String),
    Settle(Disposition),
    Http(http::Request),
    MapNames(Vec<names::Rule>),
    UseLogin(String, String),
    Password,
    SecureBytes(u32),
    Repeat(u32, Box<Step>),
    Panic,
}

static RULES: OnceLock<Vec<Rule>> = OnceLock::new();

fn trace(name: &str, details: &impl Serialize) -> String {
    let details = serde_json::to_string(details).unwrap();
    log::write(Level::Debug, &format!("{name} {details}"));
    details
}

fn about(client: u64) -> Context {
    Context { client, ticket: 0, note: Vec::new(), timeout: 30_000 }
}

fn obey<V: DeserializeOwned>(name: &str, event: &impl Serialize, mut context: Context, receipt: u64) -> Option<V> {
    let (name, details) = match verdicts::resumed() {
        Some(note) => ("resumed", trace("resumed", &json!({ "note": String::from_utf8(note).unwrap(), name: event }))),
        None => (name, trace(name, event)),
    };
    let rule = RULES.get()?.iter().find(|rule| rule.on == name && details.contains(&rule.when))?;
    rule.steps.iter().for_each(|step| step.run(&mut context, receipt));
    rule.verdict.clone().map(|verdict| serde_json::from_value(verdict).unwrap())
}

impl Step {
    fn run(&self, context: &mut Context, receipt: u64) {
        match self {
            Self::Absorb => verdicts::absorb(),
            Self::Defer(timeout) => context.ticket = verdicts::defer(*timeout),
            Self::Resume(note) => verdicts::resume(context.ticket, note.as_bytes()),
            Self::Mark(note, keep) => verdicts::mark(note.as_bytes(), *keep),
            Self::Note(note) => context.note = note.clone().into(),
            Self::Timeout(millis) => context.timeout = *millis,
            Self::Wait(timeout) => calls::wait(&Context { timeout: *timeout, ..context.clone() }),
            Self::Publish(message) => broker::publish(context, message),
            Self::DeclareExchange(exchange) => broker::declare_exchange(context, exchange),
            Self::DeclareQueue(queue) => broker::declare_queue(context, queue),
            Self::BindQueue(binding) => broker::bind_queue(context, binding),
            Self::BindExchange(binding) => broker::bind_exchange(context, binding),
            Self::Get(queue) => broker::get(context, queue),
            Self::Settle(disposition) => broker::settle(context, receipt, *disposition),
            Self::Http(request) => http::send(context, request),
            Self::MapNames(rules) => names::map_names(rules),
            Self::UseLogin(user, password) => names::use_login(user, password.as_bytes()),
            Self::Password => drop(trace("password", &passwords::password().map(|bytes| bytes.len()))),
            Self::SecureBytes(count) => drop(trace("secure_bytes", &random::secure_bytes(*count))),
            Self::Repeat(times, step) => (0..*times).for_each(|_| step.run(context, receipt)),
            Self::Panic => panic!("told to"),
        }
    }
}

struct Actor;

export!(Actor);

impl lifecycle::Guest for Actor {
    fn configure(settings: String) -> Result<lifecycle::Subscriptions, String> {
        let Settings { subscribe, rules } = serde_json::from_str(&settings).map_err(|error| error.to_string())?;
        RULES.get_or_init(|| rules);
        Ok(subscribe)
    }

    fn tick() {
        obey::<()>("tick", &(), about(0), 0);
    }
}

impl clients::Guest for Actor {
    fn login(client: Client) -> clients::LoginVerdict {
        obey("login", &client, about(client.id), 0).unwrap_or(clients::LoginVerdict::Allow)
    }

    fn gone(_: u64) {}
}

impl frames::Guest for Actor {
    fn on_method(event: frames::MethodEvent) -> frames::MethodVerdict {
        obey("method", &event, about(event.client), 0).unwrap_or(frames::MethodVerdict::Forward)
    }
}

impl messages::Guest for Actor {
    fn on_publish(message: messages::Message) -> messages::MessageVerdict {
        obey("publish", &message, about(message.client), 0).unwrap_or(messages::MessageVerdict::Forward)
    }

    fn on_delivery(message: messages::Message, delivery: messages::Delivery) -> messages::MessageVerdict {
        obey("delivery", &(&message, delivery), about(message.client), 0).unwrap_or(messages::MessageVerdict::Forward)
    }
}

impl outcomes::Guest for Actor {
    fn on_settlement(it: outcomes::Settlement) -> Disposition {
        let shown = json!({ "note": String::from_utf8_lossy(&it.note), "disposition": it.disposition });
        obey("settlement", &shown, about(it.client), 0).unwrap_or(it.disposition)
    }

    fn on_outcome(it: outcomes::Report) {
        obey::<()>("outcome", &(String::from_utf8_lossy(&it.note), it.outcome), about(it.client), 0);
    }
}

impl results::Guest for Actor {
    fn on_result(context: Context, result: CallResult) {
        let receipt = if let CallResult::Fetched(fetched) = &result { fetched.receipt } else { 0 };
        let note = String::from_utf8_lossy(&context.note).into_owned();
        obey::<()>("result", &(note, result), Context { timeout: 30_000, ..context }, receipt);
    }
}
