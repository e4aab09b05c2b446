//! The plugin's `config` table.

use amqplug_sdk::Client;
use amqplug_sdk::settings::{Patterns, Span};
use serde::Deserialize;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum InDoubt {
    Resend,
    Nack,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Redeclare {
    All,
    Transient,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Hold,
    Tell,
}

#[derive(Deserialize)]
pub struct Rule {
    #[serde(default)]
    user: Patterns,
    #[serde(default)]
    vhost: Patterns,
    #[serde(default)]
    product: Patterns,
    pub queue: Option<Patterns>,
    pub action: Action,
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Settings {
    pub give_up_after: Span,
    pub backoff_min: Span,
    pub backoff_max: Span,
    pub in_doubt: InDoubt,
    pub keep_unconfirmed: bool,
    pub resend_unconfirmed: bool,
    pub reattach: bool,
    pub redeclare: Redeclare,
    pub grace: Span,
    pub reply_timeout: Span,
    pub resubscribe: bool,
    pub rules: Vec<Rule>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            give_up_after: Span::from_millis(60_000),
            backoff_min: Span::from_millis(50),
            backoff_max: Span::from_millis(500),
            in_doubt: InDoubt::Resend,
            keep_unconfirmed: false,
            resend_unconfirmed: false,
            reattach: true,
            redeclare: Redeclare::All,
            grace: Span::from_millis(3000),
            reply_timeout: Span::from_millis(15 * 60_000),
            resubscribe: false,
            rules: Vec::new(),
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        for (key, span) in
            [("give_up_after", self.give_up_after), ("backoff_min", self.backoff_min), ("grace", self.grace)]
        {
            if span.millis() == 0 {
                return Err(format!("{key}: must be above 0"));
            }
        }
        if self.backoff_max.millis() < self.backoff_min.millis() {
            return Err(format!("backoff_min: must not be above backoff_max, which is {}", self.backoff_max));
        }
        Ok(())
    }

    /// The first rule that is for the client and, if it names queues, for one of these.
    pub fn rule_for<'a>(&self, client: &Client, queues: impl Iterator<Item = &'a str> + Clone) -> Option<&Rule> {
        self.rules.iter().find(|rule| {
            rule.user.matches(&client.user)
                && rule.vhost.matches(&client.vhost)
                && rule.product.matches(product(client))
                && rule.queue.as_ref().is_none_or(|patterns| queues.clone().any(|queue| patterns.matches(queue)))
        })
    }
}

pub fn product(client: &Client) -> &str {
    client.property("product").and_then(|value| value.as_str()).unwrap_or_default()
}
