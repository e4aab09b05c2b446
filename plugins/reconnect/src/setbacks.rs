//! When a client is told of a loss. Hiding one is fair only while the proxy does all that the client's library would have.

use amqplug_sdk::outages::{Gone, Holding, Item, Refusal, Setback, Stake};
use amqplug_sdk::{Client, Millis};

use crate::settings::{Action, InDoubt, Redeclare, Settings, product};

/// Redeliveries that are coming have come by then.
const REDELIVERED_WITHIN: Millis = 250;
/// Libraries reconnect every 5 s or so, and another client may be about to declare a binding's exchange again.
const BINDING_TIMEOUT: Millis = 12_000;
/// By then a broker has missed the heartbeats of a link that ended on our side alone, and let go of its locks.
const LOCK_TIMEOUT: Millis = 44_000;
const NOT_FOUND: u16 = 404;

/// Libraries that drop what they hold at a loss, each with the most deliveries that are all in hand. Held, they would
/// work on the rest while another consumer does too. Celery keeps even one for later.
const DROPPING_LIBRARIES: [(&str, u64); 3] = [("py-amqp", 0), ("Bunny", 1), ("AMQPLib", 1)];
/// dramatiq holds delayed jobs unacked, and does not name itself.
const DELAY_QUEUE_SUFFIX: &str = ".DQ";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Keep,
    Wait(Millis),
    /// With the `reason` of `clients_closed_total`.
    Tell(&'static str),
}

pub fn decide(settings: &Settings, client: &Client, setback: &Setback) -> Decision {
    let (holdings, refused): (&[Holding], _) = match setback {
        Setback::LinkLost(Stake { holdings, .. }) | Setback::DeliveriesGone(Gone { holdings, .. }) => (holdings, None),
        Setback::Refused(refusal) => (&[], (refusal.item != Item::Exchange).then_some(&*refusal.name)),
    };
    // A planned move takes nothing from a client but the queues that end with its link.
    let is_planned = matches!(setback, Setback::LinkLost(Stake { planned: true, .. }));
    let is_touched = |it: &&Holding| !is_planned || it.exclusive || it.auto_delete || it.deliveries > 0;
    let queues = holdings.iter().filter(is_touched).map(|it| &*it.queue).chain(refused);
    let is_spared = is_planned && queues.clone().next().is_none();
    match (settings.rule_for(client, queues).map(|rule| rule.action), setback) {
        (Some(Action::Tell), _) if !is_spared => Decision::Tell("rule"),
        (Some(Action::Hold), Setback::LinkLost(stake)) => of_publishes(settings, stake),
        (Some(Action::Hold), Setback::Refused(refusal)) if is_lock(refusal) && refusal.waited < LOCK_TIMEOUT => {
            Decision::Wait(LOCK_TIMEOUT - refusal.waited)
        }
        (Some(Action::Hold), _) => Decision::Keep,
        (_, Setback::LinkLost(stake)) => at_loss(settings, client, stake),
        (_, Setback::DeliveriesGone(gone)) => of_gone(settings, client, gone),
        (_, Setback::Refused(refusal)) => of_refusal(refusal),
    }
}

fn of_publishes(settings: &Settings, stake: &Stake) -> Decision {
    let would_nack = stake.uncopied_confirmed > 0 && settings.in_doubt == InDoubt::Resend;
    let would_lose = stake.uncopied_unconfirmed > 0 && !settings.keep_unconfirmed;
    if would_nack || would_lose { Decision::Tell("unconfirmed") } else { Decision::Keep }
}

fn at_loss(settings: &Settings, client: &Client, stake: &Stake) -> Decision {
    if stake.request_age.is_some_and(|age| age < settings.reply_timeout.millis()) {
        Decision::Tell("reply")
    } else if stake.unrepeatable > 0 {
        // Libraries recover from a lost connection, and take a closed channel for the application's mistake.
        Decision::Tell("outcome")
    } else if stake.planned && stake.holdings.iter().any(|it| (it.exclusive || it.auto_delete) && it.deliveries > 0) {
        Decision::Tell("backlog")
    } else if stake.unrecorded_topology && settings.redeclare == Redeclare::All {
        Decision::Tell("topology")
    } else if drops_its_work(client, &stake.holdings) {
        Decision::Tell("library")
    } else if settings.reattach && stake.untracked_deliveries > 0 {
        Decision::Tell("deliveries")
    } else {
        of_publishes(settings, stake)
    }
}

/// Nobody else can be given what came from an exclusive queue.
fn shared(holdings: &[Holding]) -> impl Iterator<Item = &Holding> + Clone {
    holdings.iter().filter(|it| it.deliveries > 0 && !it.exclusive)
}

fn drops_its_work(client: &Client, holdings: &[Holding]) -> bool {
    let count: u64 = shared(holdings).map(|it| it.deliveries).sum();
    DROPPING_LIBRARIES.iter().any(|&(name, in_hand)| name == product(client) && count > in_hand)
        || shared(holdings).any(|it| it.queue.ends_with(DELAY_QUEUE_SUFFIX))
}

fn of_gone(settings: &Settings, client: &Client, gone: &Gone) -> Decision {
    let count: u64 = shared(&gone.holdings).map(|it| it.deliveries).sum();
    let grace = settings.grace.millis();
    if gone.waited < REDELIVERED_WITHIN {
        Decision::Wait(REDELIVERED_WITHIN - gone.waited)
    } else if drops_its_work(client, &gone.holdings) {
        Decision::Tell("library")
    } else if shared(&gone.holdings).any(|it| it.single_active_consumer) || (count > 1 && gone.idle_for >= grace) {
        Decision::Tell("deliveries")
    } else if count > 1 {
        Decision::Wait(grace - gone.idle_for)
    } else {
        Decision::Keep
    }
}

fn is_lock(refusal: &Refusal) -> bool {
    matches!((refusal.item, refusal.reply.code), (Item::Queue, 405) | (Item::Consumer, 403))
}

fn of_refusal(refusal: &Refusal) -> Decision {
    match BINDING_TIMEOUT.saturating_sub(refusal.waited) {
        left @ 1.. if refusal.item == Item::Binding && refusal.reply.code == NOT_FOUND => Decision::Wait(left),
        _ => Decision::Tell("not_restored"),
    }
}

/// For the log.
pub fn explain(reason: &str) -> &'static str {
    match reason {
        "rule" => "a rule says so",
        "reply" => "a reply that it awaits cannot reach it",
        "outcome" => "a transaction or a request of its own has an unknown outcome",
        "backlog" => "a queue that it has not read to the end cannot be moved",
        "topology" => "it has declared more than can be restored",
        "library" => "its library has to drop the deliveries that it holds",
        "deliveries" => "deliveries that it holds may go to another consumer",
        "unconfirmed" => "publishes in doubt cannot be sent again",
        _ => "the broker refuses something that it had",
    }
}

#[cfg(test)]
mod tests;
