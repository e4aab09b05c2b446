//! Confirms and drops a publish whose id the broker has already confirmed on the same route.

use std::time::Duration;

use amqplug_sdk::calls::{self, CallResult, Context};
use amqplug_sdk::outcomes::{Outcome, Report};
use amqplug_sdk::settings::{Patterns, Span};
use amqplug_sdk::views::ChannelMode;
use amqplug_sdk::{
    Message, MessageParts, MessageVerdict, Messages, Outcomes, Plugin, Results, Subscriptions, Value, metrics, random,
    store, verdicts, views,
};
use common::{keys, note, routes};
use serde::{Deserialize, Serialize};

/// An id's entry is this once it is confirmed. Until then it is the token of the publish that is under way.
const STORED: &[u8] = &[];
/// A message that is sent back from a parked or dead-letter queue is no repeat, though it may look like an
/// earlier one in every byte. Its sender is about to ack the only other copy.
const FAILURES: [&str; 2] = [common::TRIES, "x-death"];
/// The first publish may be on another worker, so its outcome shows only in the store.
const FIRST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(50);
/// The host allows 64 deferrals, and each takes another publish of the id that failed.
const MOST_WAITS: u8 = 60;

#[derive(Deserialize)]
#[serde(default)]
struct Deduplicate {
    window: Span,
    header: Option<String>,
    exchange: Patterns,
    routing_key: Patterns,
    max_wait: Span,
}

impl Default for Deduplicate {
    fn default() -> Self {
        let (exchange, routing_key) = Default::default();
        Self {
            window: Span::from_millis(60_000),
            header: None,
            exchange,
            routing_key,
            max_wait: Span::from_millis(300_000),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Claim {
    key: String,
    token: [u8; 8],
}

#[derive(Serialize, Deserialize)]
struct Wait {
    claim: Claim,
    waits: u8,
}

impl Plugin for Deduplicate {
    type Settings = Self;

    fn configure(settings: Self) -> Result<(Self, Subscriptions), String> {
        for (key, span) in [("window", settings.window), ("max_wait", settings.max_wait)] {
            if span.0.is_zero() {
                return Err(format!("{key}: must be more than 0"));
            }
        }
        if settings.header.as_ref().is_some_and(String::is_empty) {
            return Err("header: must not be empty; leave it out to use message_id".into());
        }
        Ok((settings, Subscriptions::new().publishes(MessageParts::PROPERTIES)))
    }
}

impl Deduplicate {
    fn id_of(&self, message: &Message) -> Option<Vec<u8>> {
        let id = match self.header.as_ref().map(|name| message.header(name)) {
            None => message.properties()?.message_id.clone()?.into(),
            Some(Some(Value::Text(text))) => text.clone().into(),
            Some(Some(Value::Bytes(bytes) | Value::Raw(bytes))) => {
                return Some(bytes.clone()).filter(|it| !it.is_empty());
            }
            Some(Some(Value::Integer(number))) => number.to_string().into_bytes(),
            Some(_) => return None,
        };
        Some(id).filter(|id| !id.is_empty() && is_exact(id))
    }

    fn key_of(&self, message: &Message) -> Option<String> {
        let id = self.id_of(message)?;
        let route = [views::broker_vhost(message.client)?.into(), message.exchange.as_str().into()];
        let route: Vec<_> = route.into_iter().chain(routes::keys_of(message)).collect();
        let parts = || route.iter().map(|part| part.as_bytes());
        parts().all(is_exact).then(|| keys::digest(parts().chain([&id[..]])))
    }

    fn wait_for(&self, message: &Message, wait: Wait) {
        if wait.waits == 1 {
            metrics::count("waited_total", &[], 1);
        }
        if !views::is_shadow() {
            let ticket = verdicts::defer(self.max_wait.0 + Duration::from_secs(5));
            calls::wait(&Context::new(message.client, FIRST_POLL).ticket(ticket).note(note::write(&wait)));
        }
    }
}

/// A plugin is shown U+FFFD for bytes that are not UTF-8, so two such ids could look the same.
fn is_exact(text: &[u8]) -> bool {
    !text.windows(3).any(|bytes| bytes == "\u{fffd}".as_bytes())
}

fn unchecked(reason: &str) {
    metrics::count("unchecked_total", &[("reason", reason)], 1);
}

impl Messages for Deduplicate {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        if !self.exchange.matches(&message.exchange)
            || !routes::keys_of(&message).any(|key| self.routing_key.matches(&key))
        {
            return MessageVerdict::Forward;
        }
        if FAILURES.iter().any(|name| message.header(name).is_some()) {
            unchecked("sent_back");
            return MessageVerdict::Forward;
        }
        let Some(key) = self.key_of(&message) else {
            unchecked("no_id");
            return MessageVerdict::Forward;
        };
        loop {
            match store::get(&key) {
                Some(entry) if entry == STORED => {
                    metrics::count("dropped_total", &[], 1);
                    verdicts::absorb();
                }
                Some(token) => match (note::resumed().unwrap_or(0), token.try_into()) {
                    (waits @ ..MOST_WAITS, Ok(token)) => {
                        self.wait_for(&message, Wait { claim: Claim { key, token }, waits: waits + 1 });
                    }
                    _ => unchecked("busy"),
                },
                None if views::current_mode() != ChannelMode::Confirm => unchecked("no_confirms"),
                None => {
                    let token = random::next().to_le_bytes();
                    match store::compare_and_set(&key, None, &token, Some(self.max_wait.0)) {
                        Ok(true) => verdicts::mark(note::write(&Claim { key, token })),
                        // Another worker was first.
                        Ok(false) => continue,
                        Err(_) => unchecked("store_full"),
                    }
                }
            }
            return MessageVerdict::Forward;
        }
    }
}

impl Claim {
    fn is_open(&self) -> bool {
        store::get(&self.key).is_some_and(|entry| entry == self.token)
    }
}

impl Results for Deduplicate {
    fn on_result(&mut self, context: Context, _: CallResult) {
        match note::read::<Wait>(&context.note) {
            Some(wait) if wait.claim.is_open() => {
                let timeout = (2 * context.timeout).min(SLOWEST_POLL.as_millis() as u64);
                calls::wait(&Context { timeout, ..context });
            }
            wait => verdicts::resume(context.ticket, note::write(&wait.map_or(0, |wait| wait.waits))),
        }
    }
}

impl Outcomes for Deduplicate {
    fn on_outcome(&mut self, report: Report) {
        let Some(claim) = note::read::<Claim>(&report.note) else { return };
        match report.outcome {
            Outcome::Confirmed if store::set(&claim.key, STORED, Some(self.window.0)).is_ok() => {
                return metrics::count("stored_total", &[], 1);
            }
            Outcome::Confirmed => unchecked("store_full"),
            Outcome::Busy => unchecked("busy"),
            _ => {}
        }
        if claim.is_open() {
            store::delete(&claim.key);
        }
    }
}

amqplug_sdk::export!(Deduplicate: Messages, Results, Outcomes);

#[cfg(test)]
mod tests;
