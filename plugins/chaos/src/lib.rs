//! For staging: does to clients, by rule and by chance, what a broker may do to them. It loses no message.

mod endings;
mod rule;

use std::time::Duration;

use amqplug_sdk::calls::Disposition;
use amqplug_sdk::outcomes::{Outcome, Report, Settlement};
use amqplug_sdk::views::ChannelMode;
use amqplug_sdk::{
    ClientId, Clients, ConsumerRef, Delivery, Direction, Frames, Message, MessageParts, MessageVerdict, Messages,
    Method, MethodEvent, MethodVerdict, Millis, Outcomes, Plugin, Subscriptions, metrics, random, store, verdicts,
    views, warn,
};
use serde::Deserialize;
use siphasher::sip::SipHasher13;

use crate::endings::Endings;
use crate::rule::{Action, Rule};

const QUEUE_DECLARE: (u16, u16) = (50, 10);
const TICK: Duration = Duration::from_millis(20);
/// The mark of a delivery that is only followed. One whose ack is to be lost has an empty mark.
const REDELIVERY: &[u8] = &[1];
const DEFAULT_MAX_DELAY: Millis = 1000;

#[derive(Deserialize)]
struct Settings {
    seed: Option<u64>,
    rules: Vec<Rule>,
}

struct Chaos {
    seed: u64,
    rules: Vec<Rule>,
    /// Present if a rule cancels or closes.
    endings: Option<Endings>,
}

impl Plugin for Chaos {
    type Settings = Settings;

    fn configure(Settings { seed, rules }: Settings) -> Result<(Self, Subscriptions), String> {
        for (index, rule) in rules.iter().enumerate() {
            rule.check().map_err(|error| format!("rules[{index}]{error}"))?;
        }
        let seed = seed.unwrap_or_else(shared_seed);
        if common::keys::is_news(&format!("announced:{seed}"), Duration::from_secs(1)) {
            warn!("faults are injected on purpose, with seed = {seed}");
        }
        // A stream's deliveries show by a header.
        let mut subscriptions =
            Subscriptions::new().publishes(MessageParts::ROUTE).deliveries(MessageParts::PROPERTIES);
        let endings = rules.iter().any(|rule| rule.action.ends_something()).then(Endings::default);
        if endings.is_some() {
            subscriptions =
                subscriptions.clients().method(Direction::ToBroker, QUEUE_DECLARE.0, QUEUE_DECLARE.1).tick_every(TICK);
        }
        Ok((Self { seed, rules, endings }, subscriptions))
    }

    fn tick(&mut self) {
        self.endings.iter_mut().for_each(Endings::carry_out);
    }
}

/// The same for all workers.
fn shared_seed() -> u64 {
    let fresh = random::next() >> 32;
    let _ = store::compare_and_set("seed", None, &fresh.to_le_bytes(), None);
    store::get("seed").and_then(|bytes| bytes.try_into().ok()).map_or(fresh, u64::from_le_bytes)
}

fn count(action: Action, is_done: bool) {
    metrics::count(if is_done { "injected_total" } else { "spared_total" }, &[("action", action.label())], 1);
}

impl Chaos {
    /// The first rule that hits, and a further number from 0 to 1. It depends only on the seed and on how many
    /// messages each rule has covered.
    fn draw(&self, message: &Message, delivery: Option<&Delivery>) -> Option<(&Rule, f64)> {
        (0..).zip(&self.rules).filter(|(_, rule)| rule.covers(message, delivery)).find_map(|(index, rule)| {
            let number = store::add(&format!("draws:{}:{index}", self.seed), 1, None).ok()?;
            let bits = SipHasher13::new_with_keys(self.seed, index).hash(&number.to_le_bytes());
            let [chance, share] = [bits >> 32, bits].map(|bits| f64::from(bits as u32) / 2f64.powi(32));
            (chance < rule.probability).then_some((rule, share))
        })
    }

    fn on_message(&mut self, message: &Message, delivery: Option<&Delivery>) -> MessageVerdict {
        let mode = views::current_mode();
        let is_unacknowledged = delivery.map_or(mode == ChannelMode::Plain, |delivery| delivery.no_ack);
        match &mut self.endings {
            Some(endings) if is_unacknowledged => endings.spare(message.client),
            Some(endings) if delivery.is_some_and(|delivery| delivery.redelivered) => {
                endings.count_redeliveries_held(message.client, 1);
                verdicts::mark(REDELIVERY);
            }
            _ => {}
        }
        let Some((rule, share)) = self.draw(message, delivery) else { return MessageVerdict::Forward };
        // Each redelivery counts toward a quorum queue's limit, so none leads to another.
        let is_fresh = !is_unacknowledged && delivery.is_none_or(|delivery| !delivery.redelivered);
        let tag = delivery.and_then(|delivery| delivery.consumer_tag.clone());
        let (action, max_delay) = (rule.action, rule.max_delay.map_or(DEFAULT_MAX_DELAY, |span| span.millis()));
        let is_possible = match action {
            Action::Delay => true,
            Action::Nack => mode == ChannelMode::Confirm,
            Action::Redeliver => is_fresh && message.header("x-stream-offset").is_none(),
            Action::Cancel => is_fresh && tag.is_some(),
            Action::CloseChannel | Action::CloseConnection => is_fresh,
        };
        if !is_possible || !action.ends_something() {
            count(action, is_possible);
        }
        match (action, &mut self.endings) {
            _ if !is_possible => {}
            (Action::Delay, _) => return MessageVerdict::Hold((share * max_delay as f64).ceil() as Millis),
            (Action::Nack, _) => {
                return MessageVerdict::reject(406, "PRECONDITION_FAILED - nacked by the chaos plugin");
            }
            (Action::Redeliver, _) => verdicts::mark([]),
            (_, endings) => {
                let target =
                    ConsumerRef { client: message.client, channel: message.channel, tag: tag.unwrap_or_default() };
                endings.iter_mut().for_each(|endings| endings.plan(action, target.clone()));
            }
        }
        MessageVerdict::Forward
    }
}

impl Messages for Chaos {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        self.on_message(&message, None)
    }

    fn on_delivery(&mut self, message: Message, delivery: Delivery) -> MessageVerdict {
        self.on_message(&message, Some(&delivery))
    }
}

impl Outcomes for Chaos {
    /// As if the ack had been lost.
    fn on_settlement(&mut self, settlement: Settlement) -> Disposition {
        match settlement.disposition {
            Disposition::Ack if settlement.note != REDELIVERY => Disposition::Requeue,
            other => other,
        }
    }

    fn on_outcome(&mut self, report: Report) {
        match &mut self.endings {
            Some(endings) if report.note == REDELIVERY && report.outcome == Outcome::Busy => {
                endings.spare(report.client)
            }
            Some(endings) if report.note == REDELIVERY => endings.count_redeliveries_held(report.client, -1),
            _ => {}
        }
    }
}

impl Frames for Chaos {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict {
        if let (Method::QueueDeclare(declare), Some(endings)) = (&event.method, &mut self.endings)
            && declare.exclusive
        {
            endings.spare(event.client);
        }
        MethodVerdict::Forward
    }
}

impl Clients for Chaos {
    fn gone(&mut self, client: ClientId) {
        self.endings.iter().for_each(|endings| endings.forget(client));
    }
}

amqplug_sdk::export!(Chaos: Messages, Outcomes, Frames, Clients);

#[cfg(test)]
mod tests;
