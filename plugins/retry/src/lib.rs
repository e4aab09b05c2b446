//! Has a message that its consumer keeps failing wait in the broker between tries, and parks it after the last.

mod copy;
mod settings;
mod topology;

use std::time::Duration;

use amqplug_sdk::calls::{CallResult, Context, Disposition, Failure};
use amqplug_sdk::outcomes::{Outcome, Report, Settlement};
use amqplug_sdk::views::ChannelMode;
use amqplug_sdk::{
    ClientId, Delivery, Frames, Message, MessageParts, MessageVerdict, Messages, MethodEvent, MethodVerdict, Outcomes,
    Plugin, Reply, Results, Subscriptions, broker, metrics, store, verdicts, views, warn,
};
use common::routes::Forwarding;
use common::{NOT_FOUND, RESOURCE_LOCKED, keys, note, reserved};
use serde::{Deserialize, Serialize};

use crate::copy::{Copy, FORMAT};
use crate::settings::{OnRedelivery, OnReject, Settings};
use crate::topology::Destination;

/// The channel's later acks wait behind a copy, so a broker that takes no publishes must not hold it up for long.
const COPY_TIMEOUT: Duration = Duration::from_secs(10);
/// A copy that timed out may yet arrive. This keeps such repeats few, and lets consumers empty a broker in an alarm.
const PAUSE_AFTER_TIMEOUT: Duration = Duration::from_secs(30);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// The host's limit is 64 KiB.
const LARGEST_NOTE: usize = 60_000;

struct Retry(Settings);

/// How a deferred event goes on.
#[derive(Serialize, Deserialize)]
enum Step {
    Copied,
    Failed,
    /// The queue is exclusive, so no copy could ever return to it.
    Unfit,
    /// The copy's destination is missing.
    Declare,
}

/// The note of the call that publishes a copy.
#[derive(Serialize, Deserialize)]
struct Attempt {
    queue: String,
    destination: Destination,
    has_declared: bool,
}

impl Plugin for Retry {
    type Settings = Settings;

    fn configure(settings: Settings) -> Result<(Self, Subscriptions), String> {
        settings.check()?;
        let messages = Subscriptions::new().publishes(MessageParts::PROPERTIES).deliveries(MessageParts::PROPERTIES);
        Ok((Self(settings), Forwarding::subscribe(messages)))
    }
}

fn pause_key(client: ClientId) -> String {
    format!("pause:{client}")
}

fn count_failure(reason: &str) {
    metrics::count("failed_total", &[("reason", reason)], 1);
}

/// What became of the copy. None while the current event is deferred for it, and if the client's copies are paused.
fn store_copy(client: ClientId, copy: &Copy, destination: Destination) -> Option<Step> {
    let has_declared = match note::resumed() {
        Some(Step::Declare) => true,
        Some(end) => return Some(end),
        None if store::get(&pause_key(client)).is_some() => {
            count_failure("paused");
            return None;
        }
        None if views::is_shadow() => {
            destination.count();
            return Some(Step::Copied);
        }
        None => false,
    };
    let call = Context::new(client, COPY_TIMEOUT);
    match destination {
        Destination::Wait(delay) => topology::declare_wait(&call, &copy.queue, delay),
        // Only if it is missing, so that operators can declare it as they like.
        Destination::Parked if has_declared => topology::declare_parked(&call, &copy.queue),
        Destination::Parked => {}
    }
    let attempt = Attempt { queue: copy.queue.clone(), destination, has_declared };
    let call = call.ticket(verdicts::defer(2 * COPY_TIMEOUT)).note(note::write(&attempt));
    broker::publish(&call, &copy.publication(destination));
    None
}

impl Messages for Retry {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        match reserved::check_publish(&message, reserved::is_retrys) {
            Err(reply) => MessageVerdict::reject(reply.code, reply.text),
            Ok(()) => FORMAT.remove_forged(&message),
        }
    }

    fn on_delivery(&mut self, message: Message, delivery: Delivery) -> MessageVerdict {
        // A stream keeps what is settled, and a transaction's settlements may be rolled back.
        let can_move = !delivery.no_ack
            && topology::can_serve(&delivery.queue)
            && message.header("x-stream-offset").is_none()
            && views::current_mode() != ChannelMode::Transaction;
        let rule = self.0.rule_for(message.client, &delivery.queue).filter(|_| can_move);
        let has_waited = message.header(FORMAT.header).is_some();
        if rule.is_none() && !has_waited {
            return MessageVerdict::Forward;
        }
        let mut original = FORMAT.of_delivery(&message);
        let verdict = if has_waited { original.restore().into() } else { MessageVerdict::Forward };
        let Some(rule) = rule else { return verdict };
        original.set_cc_aside(&message);
        let copy = Copy::new(&original, delivery.queue);
        let mark = note::write(&copy);
        if mark.len() > LARGEST_NOTE || !copy.fits() {
            count_failure("too_large");
            return verdict;
        }
        if delivery.redelivered && rule.on_redelivery == OnRedelivery::Retry {
            match store_copy(message.client, &copy, rule.destination(copy.tries)) {
                Some(Step::Copied) => {
                    verdicts::absorb();
                    return verdict;
                }
                None => return verdict,
                Some(_) => {}
            }
        }
        verdicts::mark_and_keep(mark);
        verdict
    }
}

impl Frames for Retry {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict {
        reserved::check_method(&event.method).map_or_else(MethodVerdict::Refuse, |()| MethodVerdict::Forward)
    }
}

impl Outcomes for Retry {
    fn on_settlement(&mut self, settlement: Settlement) -> Disposition {
        let Settlement { client, disposition, .. } = settlement;
        if disposition == Disposition::Ack || settlement.transactional {
            return disposition;
        }
        let Some(copy) = note::read::<Copy>(&settlement.note) else { return disposition };
        let Some(rule) = self.0.rule_for(client, &copy.queue) else { return disposition };
        let destination = match (disposition, rule.on_reject) {
            (Disposition::Discard, OnReject::Forward) => return disposition,
            (Disposition::Discard, OnReject::Park) => Destination::Parked,
            _ => rule.destination(copy.tries),
        };
        match store_copy(client, &copy, destination) {
            Some(Step::Copied) => Disposition::Ack,
            Some(Step::Unfit) => disposition,
            // The rule is there to keep a rejected message, so that is requeued too.
            _ => Disposition::Requeue,
        }
    }

    fn on_outcome(&mut self, report: Report) {
        if report.outcome == Outcome::Busy {
            count_failure("busy");
        }
    }
}

impl Results for Retry {
    fn on_result(&mut self, context: Context, result: CallResult) {
        // A declare has no note. If it is refused, so is the publish behind it.
        let Some(Attempt { queue, destination, has_declared }) = note::read(&context.note) else { return };
        let step = match result {
            CallResult::Failed(failure) => {
                let reply = if let Failure::Refused(reply) = &failure { Some(reply) } else { None };
                if let Destination::Wait(delay) = destination {
                    topology::forget_wait(context.client, &queue, delay);
                }
                if !has_declared && (failure == Failure::Returned || reply.is_some_and(|it| it.code == NOT_FOUND)) {
                    Step::Declare
                } else {
                    note_failure(context.client, &queue, &failure);
                    // A refusal fails all of the client's open calls, so it may be about another queue.
                    let is_locked =
                        |it: &Reply| it.code == RESOURCE_LOCKED && it.text.contains(&format!("queue '{queue}'"));
                    if reply.is_some_and(is_locked) { Step::Unfit } else { Step::Failed }
                }
            }
            _ => {
                destination.count();
                if destination == Destination::Parked {
                    warn!("parked a message of '{queue}' in '{}'", topology::parked(&queue));
                }
                Step::Copied
            }
        };
        verdicts::resume(context.ticket, note::write(&step));
    }
}

fn note_failure(client: ClientId, queue: &str, failure: &Failure) {
    count_failure(match failure {
        Failure::TimedOut => "timeout",
        Failure::Busy => "busy",
        _ => "refused",
    });
    if *failure == Failure::TimedOut {
        note::remember(&pause_key(client), &(), PAUSE_AFTER_TIMEOUT);
    }
    if keys::is_news(&keys::of_resource("warned", client, queue), WARN_EVERY) {
        warn!("a message of '{queue}' is left to the broker, since its copy failed: {}", common::explain(failure));
    }
}

amqplug_sdk::export!(Retry: Messages, Frames, Outcomes, Results);

#[cfg(test)]
mod tests;
