//! Holds clients through the loss of their link, and paces the dials that bring them back.
//!
//! Every decision follows from its event and the settings, so a swap in mid-outage changes nothing.

mod cause;
mod setbacks;
mod settings;

use std::time::Duration;

use amqplug_sdk::outages::{Setback, SetbackVerdict, Terms};
use amqplug_sdk::settings::Span;
use amqplug_sdk::views::{self, ConsumerQuery, ConsumerState};
use amqplug_sdk::{
    CancelEvent, CancelVerdict, Channels, Client, DialFailure, DialPlan, DialVerdict, Links, Loss, Millis, Outages,
    Plugin, Recovery, Restoration, Subscriptions, actions, info, metrics, random, store, warn,
};

use crate::setbacks::Decision;
use crate::settings::{InDoubt, Redeclare, Settings};

const RESUBSCRIBE_EVERY: Duration = Duration::from_millis(500);

/// An outage brings one event for each link and client. Each kind is logged once in this time.
/// The loss itself and the failed dials are logged by the proxy.
const QUIET_AFTER_EVENT: Duration = Duration::from_secs(5);

struct Reconnect {
    settings: Settings,
    /// The last held consumer that was tried, where there are more than one tick takes.
    cursor: u64,
}

impl Plugin for Reconnect {
    type Settings = Settings;

    fn configure(settings: Settings) -> Result<(Self, Subscriptions), String> {
        settings.check()?;
        for name in ["losses_total", "clients_held_total", "clients_restored_total", "dial_failures_total"] {
            count(name, 0);
        }
        let mut subscriptions = Subscriptions::new().links();
        if settings.resubscribe {
            subscriptions = subscriptions.cancels().tick_every(RESUBSCRIBE_EVERY);
        }
        Ok((Self { settings, cursor: 0 }, subscriptions))
    }

    fn tick(&mut self) {
        let query = ConsumerQuery { after: self.cursor, state: Some(ConsumerState::Held), ..ConsumerQuery::default() };
        let held = views::list_consumers(query);
        for consumer in &held {
            actions::resubscribe_consumer(&consumer.handle);
        }
        self.cursor = held.get(views::PAGE as usize - 1).map_or(0, |last| last.id);
    }
}

impl Reconnect {
    /// Doubles with each failure. The wait is drawn from the upper half, so that proxies drift apart.
    fn backoff(&self, attempt: u32) -> Millis {
        let (least, most) = (self.settings.backoff_min.millis(), self.settings.backoff_max.millis());
        let ceiling = least.saturating_mul(1 << attempt.saturating_sub(1).min(32)).min(most);
        ceiling - random::next() % (ceiling / 2 + 1)
    }
}

impl Links for Reconnect {
    fn lost(&mut self, loss: Loss) -> Option<Recovery> {
        let (upstream, why) = (name(&loss.upstream), cause::describe(&loss.cause));
        count("losses_total", 1);
        let is_final = cause::login_was_deleted(&loss.cause);
        let Settings { give_up_after, keep_unconfirmed, resend_unconfirmed, .. } = self.settings;
        let mut hold = Vec::new();
        for client in &loss.clients {
            if is_final || (client.unconfirmed > 0 && !keep_unconfirmed && !resend_unconfirmed) {
                metrics::count(
                    "clients_closed_total",
                    &[("reason", if is_final { "deleted" } else { "unconfirmed" })],
                    1,
                );
            } else {
                count("clients_held_total", u64::from(!client.held));
                hold.push(client.client);
            }
        }
        if is_final {
            if should_log("deleted", upstream, QUIET_AFTER_EVENT) {
                warn!("closing the clients whose login is gone from {upstream} ({why})");
            }
        } else if hold.len() < loss.clients.len() && should_log("unconfirmed", upstream, QUIET_AFTER_EVENT) {
            warn!("closing clients whose unconfirmed publishes may not have reached {upstream} ({why})");
        }
        let dial = DialPlan { after: random::next() % self.settings.backoff_min.millis(), prefer: None };
        Some(Recovery { hold, give_up_after: give_up_after.millis(), dial })
    }

    fn dial_failed(&mut self, failure: DialFailure) -> DialVerdict {
        let (upstream, why) = (name(&failure.upstream), cause::describe(&failure.cause));
        count("dial_failures_total", 1);
        if cause::login_was_refused(&failure.cause) {
            metrics::count("clients_closed_total", &[("reason", "refused")], failure.held.into());
            if should_log("refused", upstream, QUIET_AFTER_EVENT) {
                warn!("{upstream} refused a login ({why}); closing the clients that waited for it");
            }
            return DialVerdict::GiveUp;
        }
        DialVerdict::Retry(DialPlan { after: self.backoff(failure.attempt), prefer: None })
    }

    fn restored(&mut self, restoration: Restoration) {
        count("clients_restored_total", 1);
        count("pause_milliseconds_total", restoration.pause);
        count("consumers_lost_total", restoration.consumers_lost.into());
        if should_log("restored", "", QUIET_AFTER_EVENT) {
            info!("restoring clients; the first was held for {}", Span::from_millis(restoration.pause));
        }
    }
}

impl Outages for Reconnect {
    fn choose_terms(&mut self, _: Client) -> Option<Terms> {
        let Settings { in_doubt, resend_unconfirmed, reattach, redeclare, .. } = self.settings;
        let (resend_confirmed, redeclare_durable) = (in_doubt == InDoubt::Resend, redeclare == Redeclare::All);
        Some(Terms { resend_confirmed, resend_unconfirmed, reattach, redeclare_durable })
    }

    fn on_setback(&mut self, client: Client, setback: Setback) -> SetbackVerdict {
        let reason = match setbacks::decide(&self.settings, &client, &setback) {
            Decision::Keep => return SetbackVerdict::Keep,
            Decision::Wait(time) => return SetbackVerdict::Wait(time),
            Decision::Tell(reason) => reason,
        };
        metrics::count("clients_closed_total", &[("reason", reason)], 1);
        if should_log("told", reason, QUIET_AFTER_EVENT) {
            let detail = if let Setback::Refused(refusal) = &setback { &*refusal.reply.text } else { reason };
            warn!(
                "closing client {} and any like it, so that it recovers: {} ({detail})",
                client.id,
                setbacks::explain(reason)
            );
        }
        SetbackVerdict::Tell
    }
}

impl Channels for Reconnect {
    fn on_cancel(&mut self, event: CancelEvent) -> CancelVerdict {
        count("consumers_held_total", 1);
        if should_log("cancelled", "", QUIET_AFTER_EVENT) {
            info!("the broker cancelled a consumer of '{}'; holding it until the queue is back", event.queue);
        }
        CancelVerdict::Hold(self.settings.give_up_after.millis())
    }
}

/// An event names no upstream when all of them are out of rotation.
fn name(upstream: &str) -> &str {
    if upstream.is_empty() { "the broker" } else { upstream }
}

fn count(name: &str, by: u64) {
    metrics::count(name, &[], by);
}

/// True for the first caller, on any worker, in each `quiet` period.
fn should_log(kind: &str, upstream: &str, quiet: Duration) -> bool {
    store::compare_and_set(&format!("{kind} {upstream}"), None, &[], Some(quiet)).unwrap_or(true)
}

amqplug_sdk::export!(Reconnect: Links, Outages, Channels);

#[cfg(test)]
mod tests;
