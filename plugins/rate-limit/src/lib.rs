//! Slows logins and publishes down to a rate that all workers share. It never refuses or drops.

mod budget;

use std::time::Duration;

use amqplug_sdk::settings::{Patterns, Size, Span};
use amqplug_sdk::{
    Client, Clients, LoginVerdict, Message, MessageParts, MessageVerdict, Messages, Millis, Plugin, Subscriptions,
    clock, metrics, views, warn,
};
use serde::Deserialize;

use crate::budget::Budget;

/// Holds are whole milliseconds; with a smaller burst, their rounding would eat into the rate.
const MIN_BURST: Duration = Duration::from_millis(10);
/// A user name is chosen by a client that has not yet proved anything.
const MAX_NAME_IN_KEY: usize = 255;

#[derive(Deserialize)]
struct Settings {
    rules: Vec<Rule>,
    max_login_delay: Option<Span>,
}

#[derive(Deserialize)]
struct Rule {
    #[serde(default)]
    user: Patterns,
    #[serde(default)]
    vhost: Patterns,
    #[serde(default)]
    per: Per,
    connections: Option<f64>,
    messages: Option<f64>,
    bytes: Option<Size>,
    burst: Option<Span>,
}

/// Who shares one budget.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Per {
    #[default]
    User,
    Vhost,
    Address,
    Rule,
}

#[derive(Clone, Copy)]
enum Limit {
    Connections,
    Messages,
    Bytes,
}

impl Limit {
    const ALL: [Self; 3] = [Self::Connections, Self::Messages, Self::Bytes];

    fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Messages => "messages",
            Self::Bytes => "bytes",
        }
    }
}

impl Rule {
    fn rate(&self, limit: Limit) -> Option<f64> {
        match limit {
            Limit::Connections => self.connections,
            Limit::Messages => self.messages,
            Limit::Bytes => self.bytes.map(|size| size.0 as f64),
        }
    }

    fn burst(&self) -> Duration {
        self.burst.map_or(Duration::from_secs(1), |burst| burst.0)
    }

    fn scope<'a>(&self, client: &'a Client) -> &'a str {
        let name = match self.per {
            Per::User => &client.user,
            Per::Vhost => &client.vhost,
            Per::Address => &client.address,
            Per::Rule => "",
        };
        &name[..name.floor_char_boundary(MAX_NAME_IN_KEY)]
    }

    fn check(&self) -> Result<(), String> {
        if let Some(limit) = Limit::ALL.iter().find(|&&limit| self.rate(limit).is_some_and(|rate| rate <= 0.0)) {
            return Err(format!(".{}: must be above 0", limit.name()));
        }
        if Limit::ALL.iter().all(|&limit| self.rate(limit).is_none()) {
            return Err(": expected at least one of connections, messages and bytes".into());
        }
        if self.burst() < MIN_BURST { Err(".burst: must be at least 10ms".into()) } else { Ok(()) }
    }
}

struct RateLimit {
    rules: Vec<Rule>,
    max_login_delay: Duration,
    shadow: bool,
    warned_of_full_store: bool,
}

impl Plugin for RateLimit {
    type Settings = Settings;

    fn configure(Settings { rules, max_login_delay }: Settings) -> Result<(Self, Subscriptions), String> {
        for (index, rule) in rules.iter().enumerate() {
            rule.check().map_err(|error| format!("rules[{index}]{error}"))?;
        }
        let mut subscriptions = Subscriptions::new();
        if rules.iter().any(|rule| rule.connections.is_some()) {
            subscriptions = subscriptions.clients();
        }
        if rules.iter().any(|rule| rule.messages.is_some() || rule.bytes.is_some()) {
            subscriptions = subscriptions.publishes(MessageParts::ROUTE);
        }
        let max_login_delay = max_login_delay.map_or(Duration::from_secs(5), |span| span.0);
        Ok((Self { rules, max_login_delay, shadow: views::is_shadow(), warned_of_full_store: false }, subscriptions))
    }
}

impl RateLimit {
    /// Charges every rule that covers the client, and returns the longest wait that any asks for.
    fn charge(&mut self, client: &Client, amounts: &[(Limit, u64)], max_wait: Duration) -> Option<Millis> {
        let mut longest: Option<(Duration, Limit)> = None;
        for (index, rule) in self.rules.iter().enumerate() {
            if !rule.user.matches(&client.user) || !rule.vhost.matches(&client.vhost) {
                continue;
            }
            for &(limit, amount) in amounts {
                let Some(rate) = rule.rate(limit) else { continue };
                // With the rate in the key, a changed limit does not inherit what was owed under the old one.
                let key = format!("{index} {} {:x} {}", limit.name(), rate.to_bits(), rule.scope(client));
                match (Budget { key: &key, rate, burst: rule.burst(), max_wait, shadow: self.shadow }).spend(amount) {
                    Ok(wait) if wait > longest.map_or(Duration::ZERO, |(wait, _)| wait) => {
                        longest = Some((wait, limit))
                    }
                    Ok(_) => {}
                    Err(_) => {
                        metrics::count("store_full_total", &[], 1);
                        if !std::mem::replace(&mut self.warned_of_full_store, true) {
                            warn!("the store is full, so some clients are not being limited; raise store_size");
                        }
                    }
                }
            }
        }
        let (wait, limit) = longest?;
        let wait = clock::millis(wait);
        metrics::count("delayed_total", &[("limit", limit.name())], 1);
        metrics::count("delay_milliseconds_total", &[("limit", limit.name())], wait);
        Some(wait)
    }
}

impl Clients for RateLimit {
    fn login(&mut self, client: Client) -> LoginVerdict {
        let wait = self.charge(&client, &[(Limit::Connections, 1)], self.max_login_delay);
        wait.map_or(LoginVerdict::Allow, LoginVerdict::Delay)
    }
}

impl Messages for RateLimit {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        // A held channel sends nothing more, so what publishers owe needs no cap.
        let amounts = [(Limit::Messages, 1), (Limit::Bytes, message.size)];
        let wait = views::client(message.client).and_then(|client| self.charge(&client, &amounts, Duration::MAX));
        wait.map_or(MessageVerdict::Forward, MessageVerdict::Hold)
    }
}

amqplug_sdk::export!(RateLimit: Clients, Messages);

#[cfg(test)]
mod tests;
