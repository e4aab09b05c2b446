//! The forms that a queue.declare can be given.

use amqplug_sdk::settings::{Pattern, Patterns, Span};
use amqplug_sdk::{ClientId, Field, QueueDeclare, Value, views};
use serde::Deserialize;

const TYPE: &str = "x-queue-type";
const EXPIRES: &str = "x-expires";
const DELIVERY_LIMIT: &str = "x-delivery-limit";
const DAY: u64 = 24 * 60 * 60 * 1000;

#[derive(Deserialize)]
#[serde(default)]
pub struct Settings {
    expires: Span,
    keep_global_qos: Patterns,
    rules: Vec<Rule>,
}

impl Default for Settings {
    fn default() -> Self {
        // Celery raises its prefetch for each task that it holds until later. Only a global one
        // reaches a running consumer.
        let keep_global_qos = Patterns(vec![Pattern::new("py-amqp")]);
        Self { expires: Span::from_millis(DAY), keep_global_qos, rules: Vec::new() }
    }
}

#[derive(Deserialize)]
struct Rule {
    queue: Patterns,
    vhost: Option<Patterns>,
    #[serde(rename = "type")]
    kind: Kind,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Classic,
    Quorum,
}

fn is_transient(declare: &QueueDeclare) -> bool {
    !declare.durable && !declare.exclusive
}

fn argument<'a>(declare: &'a QueueDeclare, name: &str) -> Option<&'a Value> {
    Field::find(&declare.arguments, name)
}

pub fn gets_expiry(declare: &QueueDeclare) -> bool {
    is_transient(declare) && argument(declare, EXPIRES).is_none()
}

/// The feature that this argument asks for, if RabbitMQ 4.3 refuses it.
fn removed(argument: &Field) -> Option<&'static str> {
    match &*argument.name {
        "x-queue-mode" => Some("queue_mode"),
        "x-queue-version" if argument.value == Value::Integer(1) => Some("queue_version_1"),
        "x-queue-master-locator" => Some("queue_master_locator"),
        _ => None,
    }
}

pub fn features(declare: &QueueDeclare) -> impl Iterator<Item = &'static str> {
    is_transient(declare).then_some("transient_queue").into_iter().chain(declare.arguments.iter().filter_map(removed))
}

fn can_be_quorum(declare: &QueueDeclare) -> bool {
    let text = |name| argument(declare, name).and_then(Value::as_str);
    !(declare.queue.is_empty() || declare.exclusive || declare.auto_delete)
        && text(TYPE).is_none_or(|kind| kind == "classic")
        && argument(declare, "x-max-priority").is_none()
        && text("x-overflow") != Some("reject-publish-dlx")
}

fn supply(declare: &mut QueueDeclare, name: &str, value: impl Into<Value>) {
    if argument(declare, name).is_none() {
        declare.arguments.push(Field::new(name, value));
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        let is_valid = (1000..=3_650 * DAY).contains(&self.expires.millis());
        if is_valid { Ok(()) } else { Err("expires: must be from 1s to 3650 days".into()) }
    }

    /// A quorum queue takes no consumer under a global prefetch.
    pub fn keeps_global_qos(&self, client: ClientId) -> bool {
        let Some(client) = views::client(client) else { return false };
        let makes_quorum = |it: &Rule| it.kind == Kind::Quorum && common::is_in_vhost(client.id, &it.vhost);
        client.property("product").and_then(Value::as_str).is_some_and(|product| self.keep_global_qos.matches(product))
            && !self.rules.iter().any(makes_quorum)
    }

    /// The preferred one first. The client's own is not among them.
    pub fn forms(&self, client: ClientId, declare: &QueueDeclare) -> Vec<QueueDeclare> {
        let rule =
            self.rules.iter().find(|it| it.queue.matches(&declare.queue) && common::is_in_vhost(client, &it.vhost));
        let is_quorum = rule.is_some_and(|rule| rule.kind == Kind::Quorum) && can_be_quorum(declare);
        let accepted = self.accepted(declare);
        let quorum = is_quorum.then(|| quorum(declare, accepted.clone()));
        quorum.into_iter().chain([accepted]).filter(|form| form != declare).collect()
    }

    fn accepted(&self, declare: &QueueDeclare) -> QueueDeclare {
        let mut form = declare.clone();
        form.arguments.retain(|argument| removed(argument).is_none());
        if is_transient(declare) {
            form.durable = true;
            // Also for an auto-delete one, which would otherwise stay for good after a restart of the broker.
            supply(&mut form, EXPIRES, self.expires.millis() as i64);
            // A vhost's default type is only for durable queues.
            supply(&mut form, TYPE, "classic");
        }
        form
    }
}

fn quorum(declare: &QueueDeclare, mut form: QueueDeclare) -> QueueDeclare {
    form.arguments.retain(|argument| ![TYPE, "x-queue-version"].contains(&&*argument.name));
    supply(&mut form, TYPE, "quorum");
    // RabbitMQ 4 would drop a message after 20 deliveries, which a classic queue never does.
    supply(&mut form, DELIVERY_LIMIT, i32::MAX);
    if let Some(locator) = argument(declare, "x-queue-master-locator").and_then(Value::as_str) {
        supply(&mut form, "x-queue-leader-locator", if locator == "client-local" { locator } else { "balanced" });
    }
    form
}
