//! The events on which a verdict can be deferred: logins, methods, messages and settlements.
//!
//! Each goes through the slots in order. A deferred one comes back with its `Progress`, and goes on from there.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::frame::{MethodId, code};
use amqplug_core::policy::{self, *};

use crate::plugin::bindings::outcomes::{self, Outcome};
use crate::plugin::bindings::{Delivery, clients, messages};
use crate::plugin::context::{CallContext, Subject};
use crate::plugin::convert::{self, PendingMessage, Settled, refusal, span, text};
use crate::plugin::effects::{self, Effects, Marks, Progress, Verdicts};
use crate::plugin::instance::{Instance, MessageAnswer};
use crate::plugin::slot::{Answer, Slot};
use crate::plugin::spec::Mode;
use crate::plugin::stats::Event;

/// The reply for an operation that a plugin could not judge. The cause stays in the log.
fn failed(code: u16, slot: &Slot) -> Reply {
    Reply::new(code, format!("{} - the plugin {} failed", code::name(code), slot.name()))
}

/// The plugin at this place, if this client's events are for it.
#[inline]
fn serving<'a>(slots: &'a mut [Slot], place: usize, client: &ClientInfo) -> Option<&'a mut Slot> {
    slots.get_mut(place).filter(|slot| slot.audience.includes(client))
}

#[cold]
fn defer(slots: &[Slot], context: &CallContext, ticket: Arc<effects::Ticket>, verdicts: Verdicts) -> Ticket {
    let plugin = ticket.plugin.clone();
    let ahead = slots.iter().take_while(|slot| !Arc::ptr_eq(&slot.version.shared, &plugin));
    let asked = ahead.filter(|slot| context.client.is_none_or(|client| slot.audience.includes(client)));
    Progress::defer(context.progress, asked.map(|slot| slot.version.clone()), ticket, verdicts)
}

pub fn login(
    slots: &mut [Slot],
    effects: &mut Effects,
    client: &Arc<ClientInfo>,
    password: &[u8],
    resumed: Resumed,
) -> LoginVerdict {
    let (progress, mut verdicts) = Progress::resume(resumed);
    let context = CallContext { progress: progress.as_deref(), ..CallContext::new(Event::Login, Some(client)) };
    let (mut admission, mut shown) = (verdicts.admission.take().unwrap_or_default(), None);
    for place in 0..slots.len() {
        let Some(slot) = serving(slots, place, client) else { continue };
        if !slot.breaker.is_full() && slot.version.spec.mode == Mode::Enforce {
            admission.delay = admission.delay.max(slot.breaker.login_delay(slot.now(), client));
        }
        if !slot.subscribed.clients {
            continue;
        }
        slot.logged_in.insert(client.id);
        // A plugin that imports this without the grant does not load.
        let (shown, password) =
            (&*shown.get_or_insert_with(|| convert::client(client)), slot.imports("passwords").then_some(password));
        let call = |guest: &mut Instance| {
            guest.host().password = password.map(Vec::from);
            let answer = guest.call(guest.exports.login, (shown,));
            guest.host().password = None;
            Ok(answer?.0)
        };
        let check = |verdict: &mut clients::LoginVerdict| match verdict {
            clients::LoginVerdict::Allow => Ok(Ok((Duration::ZERO, None))),
            clients::LoginVerdict::Delay(millis) => Ok(Ok((span(*millis), None))),
            clients::LoginVerdict::Route(group) => {
                Ok(Ok((Duration::ZERO, Some(convert::short("the group's name", group)?.to_owned()))))
            }
            clients::LoginVerdict::Refuse(reply) => refusal(reply).map(Err),
        };
        match (slot.ask(effects, &context, call, check), effects.names.take()) {
            (Answer::Given(Ok((delay, group))), names) => {
                (admission.delay, admission.group) = (admission.delay.max(delay), admission.group.take().or(group));
                names.into_iter().for_each(|names| admission.names.add(*names));
            }
            (Answer::Given(Err(reply)), _) => return LoginVerdict::Refuse(slot.masked(&reply)),
            (Answer::Ignored | Answer::Absorbed, _) => {}
            (Answer::Refused, _) => return LoginVerdict::Refuse(failed(code::INTERNAL_ERROR, slot)),
            (Answer::Deferred(ticket), _) => {
                return LoginVerdict::Defer(defer(
                    slots,
                    &context,
                    ticket,
                    Verdicts { admission: Some(admission), ..verdicts },
                ));
            }
        }
    }
    LoginVerdict::Allow(*admission)
}

#[inline]
pub fn method(slots: &mut [Slot], effects: &mut Effects, event: &MethodEvent, resumed: Resumed) -> MethodVerdict {
    let (id, (progress, verdicts)) = (MethodId::of(event.payload), Progress::resume(resumed));
    let about = || id.to_string();
    let context = CallContext {
        progress: progress.as_deref(),
        ..CallContext::new(Event::Method, Some(event.client)).about(&about)
    };
    let (mut replaced, mut prefetch) = (None::<Vec<u8>>, event.prefetch);
    for place in 0..slots.len() {
        let Some(slot) =
            serving(slots, place, event.client).filter(|it| it.subscribed.frames.wants(event.direction, id))
        else {
            continue;
        };
        let event = MethodEvent { payload: replaced.as_deref().unwrap_or(event.payload), prefetch, ..*event };
        let (shown, earlier_actions) = (convert::method_event(&event), effects.actions.len());
        let call = |guest: &mut Instance| Ok(guest.call(guest.exports.on_method, (&shown,))?.0);
        let own = CallContext { subject: Subject::Method(&event), ..context };
        match slot.ask(effects, &own, call, |verdict| convert::method_verdict(&event, verdict)) {
            Answer::Given(MethodVerdict::Replace(payload)) => replaced = Some(payload),
            Answer::Given(MethodVerdict::Refuse(reply)) => return MethodVerdict::Refuse(slot.masked(&reply)),
            Answer::Given(_) | Answer::Ignored => {}
            Answer::Refused => return MethodVerdict::Refuse(failed(code::PRECONDITION_FAILED, slot)),
            Answer::Absorbed => return MethodVerdict::Absorb,
            Answer::Deferred(ticket) => {
                return MethodVerdict::Defer(replaced, defer(slots, &context, ticket, verdicts));
            }
        }
        for action in effects.actions.range(earlier_actions..) {
            if let ActionKind::SetPrefetch { channel, prefetch: new } = action.kind
                && (action.client, channel) == (shown.client, shown.channel)
            {
                prefetch = new;
            }
        }
    }
    replaced.map_or(MethodVerdict::Forward, MethodVerdict::Replace)
}

/// `answered` is what the first plugin that wants it has said already, at the end of a batch.
#[inline]
pub fn message(
    slots: &mut [Slot],
    effects: &mut Effects,
    event: &MessageEvent,
    resumed: Resumed,
    mut answered: Option<MessageAnswer>,
) -> MessageVerdict {
    let about = || format!("to {:?} with key {:?}", text(event.exchange), text(event.routing_key));
    let kind = if event.delivery.is_some() { Event::Delivery } else { Event::Publish };
    let (progress, mut verdicts) = Progress::resume(resumed);
    let context =
        CallContext { progress: progress.as_deref(), ..CallContext::new(kind, Some(event.client)).about(&about) };
    // It has left its queue and goes to the client whatever is said, so the later plugins must see it.
    let is_unstoppable = event.delivery.is_some_and(|delivery| delivery.no_ack);
    let end = |verdicts: Verdicts, outcome, verdict| {
        verdicts.marks.into_iter().for_each(|marks| marks.end_with(outcome));
        verdict
    };
    let mut pending = PendingMessage::new(event);
    for place in 0..slots.len() {
        let Some(slot) = serving(slots, place, event.client) else { continue };
        let (exchange, routing_key, _) = pending.head();
        let wanted = match event.delivery {
            Some(_) => slot.subscribed.deliveries,
            None => slot.subscribed.publishes.filter(|_| slot.subscribed.routes.includes(exchange, routing_key)),
        };
        let Some(parts) = wanted else { continue };
        pending.prepare(parts);
        let call = |guest: &mut Instance| {
            if let Some(answer) = answered.take() {
                return answer;
            }
            guest.host().offer_headers([pending.head().2]);
            let answer = pending.show(parts, |message| match event.delivery {
                None => guest.on_publish(message),
                Some(policy::Delivery { queue, consumer_tag, delivery_tag, redelivered, no_ack }) => {
                    let (queue, tag) = (text(queue), consumer_tag.map(text));
                    guest.on_delivery(
                        message,
                        Delivery { queue: &queue, consumer_tag: tag.as_deref(), delivery_tag, redelivered, no_ack },
                    )
                }
            });
            guest.host().withdraw_headers();
            answer
        };
        let check = |verdict: &mut Option<Box<messages::MessageVerdict>>| {
            verdict.as_deref_mut().map_or(Ok(MessageVerdict::Forward), |verdict| pending.check(verdict))
        };
        let own = CallContext { subject: Subject::Message(&pending), given: pending.size_of(parts), ..context };
        let answer = slot.ask(effects, &own, call, check);
        if effects.mark.is_some() {
            verdicts.marks.get_or_insert_with(|| Marks::new(effects.inbox.clone())).all.extend(effects.mark.take());
        }
        match answer {
            Answer::Given(MessageVerdict::Amend { rewrite: Some(rewrite), .. }) => pending.apply(rewrite),
            Answer::Given(MessageVerdict::Amend { hold, .. }) => verdicts.hold = verdicts.hold.max(hold),
            Answer::Given(MessageVerdict::Reject { reply, requeue }) if !is_unstoppable => {
                return end(
                    verdicts,
                    Outcome::Rejected,
                    MessageVerdict::Reject { reply: slot.masked(&reply), requeue },
                );
            }
            Answer::Given(_) | Answer::Ignored => {}
            Answer::Absorbed => return end(verdicts, Outcome::Absorbed, MessageVerdict::Absorb),
            Answer::Deferred(ticket) => {
                return MessageVerdict::Defer(pending.into_rewrite(), defer(slots, &context, ticket, verdicts));
            }
            Answer::Refused => {
                let reply = failed(code::PRECONDITION_FAILED, slot);
                if event.delivery.is_some() {
                    // A mere requeue would bring the same message straight back.
                    let kind = ActionKind::CloseChannel { channel: event.channel, reason: reply.clone() };
                    effects.actions.push_back(PluginAction { client: event.client.id, kind });
                }
                if !is_unstoppable {
                    return end(verdicts, Outcome::Rejected, MessageVerdict::Reject { reply, requeue: true });
                }
            }
        }
    }
    match (pending.into_rewrite(), verdicts.marks) {
        (None, None) if verdicts.hold.is_zero() => MessageVerdict::Forward,
        (rewrite, marks) => {
            MessageVerdict::Amend { rewrite, hold: verdicts.hold, mark: marks.map(|marks| marks as Mark) }
        }
    }
}

/// Only the plugins that marked the delivery are asked.
pub fn settlement(
    slots: &mut [Slot],
    effects: &mut Effects,
    event: &SettlementEvent,
    mark: &mut dyn Watcher,
    resumed: Resumed,
) -> SettlementVerdict {
    let (progress, verdicts) = Progress::resume(resumed);
    let context =
        CallContext { progress: progress.as_deref(), ..CallContext::new(Event::Settlement, Some(event.client)) };
    let marks = (mark as &dyn Any).downcast_ref::<Marks>().map_or(&[][..], |marks| &marks.all);
    let mut disposition = verdicts.disposition.unwrap_or(event.disposition);
    for slot in slots.iter_mut().filter(|slot| slot.exports("outcomes")) {
        let Some(mark) = marks.iter().find(|mark| Arc::ptr_eq(&mark.to.plugin, &slot.version.shared)) else { continue };
        let SettlementEvent { client, channel, transactional, .. } = *event;
        let asked = convert::show_disposition(disposition);
        let shown = outcomes::Settlement {
            client: client.id,
            channel,
            note: mark.note.clone(),
            disposition: asked,
            transactional,
        };
        let call =
            |guest: &mut Instance| Ok(Settled { asked, given: guest.call(guest.exports.on_settlement, (&shown,))?.0 });
        let own = CallContext { subject: Subject::Kept { channel, message: mark.message.as_ref() }, ..context };
        match slot.ask(effects, &own, call, |settled| Ok(convert::disposition(settled.given))) {
            Answer::Given(given) => disposition = given,
            Answer::Ignored | Answer::Refused | Answer::Absorbed => {}
            Answer::Deferred(ticket) => {
                return SettlementVerdict::Defer(defer(
                    slots,
                    &context,
                    ticket,
                    Verdicts { disposition: Some(disposition), ..verdicts },
                ));
            }
        }
    }
    SettlementVerdict::Settle(disposition)
}
