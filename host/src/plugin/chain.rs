//! A worker's plugins, asked in order.

use std::sync::Arc;
use std::time::Duration;

use amqplug_core::frame::{MethodId, code};
use amqplug_core::policy::*;
use amqplug_core::{Clients, Policy, Time};

use super::bindings::{Delivery, channels, clients, links, messages};
use super::convert::{self, PendingMessage, refusal, span, text};
use super::host::views::ViewSource;
use super::instance::Instance;
use super::slot::{ActionQueue, Answer, CallContext, Slot};
use super::spec::Mode;
use super::stats::Event;

#[derive(Default)]
pub struct Chain {
    pub(super) slots: Vec<Slot>,
    actions: ActionQueue,
    next_tick: Option<Time>,
}

/// A place in the chain after a swap.
pub enum ChainEntry {
    /// The running plugin of this name stays.
    Kept(String),
    New(Box<Slot>),
}

impl Chain {
    pub fn new(entries: Vec<ChainEntry>) -> Self {
        let mut chain = Self::default();
        chain.rearrange(entries);
        chain
    }

    /// Returns the slots that lost their place, to be dropped off the data path.
    pub fn rearrange(&mut self, entries: Vec<ChainEntry>) -> Vec<Slot> {
        let mut old = std::mem::take(&mut self.slots);
        for entry in entries {
            match entry {
                ChainEntry::Kept(name) => self.slots.extend(old.extract_if(.., |slot| slot.name() == name)),
                ChainEntry::New(mut slot) => {
                    let earlier = old.iter_mut().find(|other| other.name() == slot.name());
                    slot.take_over(earlier);
                    self.slots.push(*slot);
                }
            }
        }
        self.plan_tick();
        old
    }

    fn plan_tick(&mut self) {
        self.next_tick = self.slots.iter().filter_map(|slot| slot.next_tick).min();
    }

    pub(super) fn tick_with(&mut self, now: Time, view_source: &mut Option<Box<ViewSource>>) {
        for slot in self.slots.iter_mut().filter(|slot| slot.next_tick.is_some_and(|due| due <= now)) {
            slot.tick(&mut self.actions, now, view_source);
        }
        self.plan_tick();
    }

    /// The WIT has one function for both kinds of close. Only a stray one's verdict is read, or counted.
    fn on_close(&mut self, event: &CloseEvent, is_stray: bool) -> CloseVerdict {
        let about = || format!("of channel {}", event.channel);
        let context = CallContext { event: Event::Close, client: Some(event.client), delivery: None, about: &about };
        let mut first_opinion = CloseVerdict::Forward;
        for slot in self.slots.iter_mut().filter(|slot| slot.subscribed.closes) {
            let shown = convert::close_event(event);
            let call = |guest: &mut Instance| {
                let verdict = guest.call(guest.exports.on_close, (&shown,))?.0;
                Ok(if is_stray { verdict } else { channels::CloseVerdict::Forward })
            };
            let answer = slot.ask(&mut self.actions, &context, call, |verdict| Ok(*verdict));
            first_opinion = match (first_opinion, answer.given()) {
                (CloseVerdict::Forward, Some(channels::CloseVerdict::Suppress)) => CloseVerdict::Suppress,
                (CloseVerdict::Forward, Some(channels::CloseVerdict::Answer)) => CloseVerdict::Answer,
                (opinion, _) => opinion,
            };
        }
        first_opinion
    }
}

/// The reply for an operation that a plugin could not judge. The cause stays in the log.
fn failed(code: u16, slot: &Slot) -> Reply {
    Reply::new(code, format!("{} - the plugin {} failed", code::name(code), slot.name()))
}

impl Hooks for Chain {
    fn interests(&self) -> Interests {
        let mut all = Interests::default();
        for wanted in self.slots.iter().map(|slot| &slot.subscribed.frames) {
            all.logins |= wanted.logins;
            all.publishes |= wanted.publishes;
            all.deliveries |= wanted.deliveries;
            all.methods.extend(&wanted.methods);
        }
        all
    }

    fn login(&mut self, client: &Arc<ClientInfo>) -> LoginVerdict {
        let context = CallContext { event: Event::Login, client: Some(client), delivery: None, about: &String::new };
        let (mut delay, mut group, mut shown) = (Duration::ZERO, None, None);
        for slot in &mut self.slots {
            if !slot.breaker.is_full() && slot.version.spec.mode == Mode::Enforce {
                delay = delay.max(slot.breaker.login_delay(slot.now(), client));
            }
            if !slot.subscribed.clients {
                continue;
            }
            slot.logged_in.insert(client.id);
            let shown = &*shown.get_or_insert_with(|| convert::client(client));
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.login, (shown,))?.0);
            let check = |verdict: &mut clients::LoginVerdict| {
                let allow = |delay, group| Ok(LoginVerdict::Allow { delay, group });
                match verdict {
                    clients::LoginVerdict::Allow => allow(Duration::ZERO, None),
                    clients::LoginVerdict::Delay(millis) => allow(span(*millis), None),
                    clients::LoginVerdict::Route(group) => {
                        allow(Duration::ZERO, Some(convert::short("the group's name", group)?.into()))
                    }
                    clients::LoginVerdict::Refuse(reply) => refusal(reply).map(LoginVerdict::Refuse),
                }
            };
            match slot.ask(&mut self.actions, &context, call, check) {
                Answer::Given(LoginVerdict::Allow { delay: wait, group: route }) => {
                    (delay, group) = (delay.max(wait), group.or(route));
                }
                Answer::Given(refused) => return refused,
                Answer::Ignored => {}
                Answer::Refused => return LoginVerdict::Refuse(failed(code::INTERNAL_ERROR, slot)),
            }
        }
        LoginVerdict::Allow { delay, group }
    }

    fn gone(&mut self, client: &Arc<ClientInfo>) {
        let context = CallContext { event: Event::Gone, client: Some(client), delivery: None, about: &String::new };
        for slot in &mut self.slots {
            if slot.logged_in.remove(&client.id) {
                slot.ask(
                    &mut self.actions,
                    &context,
                    |guest| guest.call(guest.exports.gone, (client.id,)),
                    |()| Ok(()),
                );
            }
            slot.breaker.forget(client.id);
        }
    }

    fn method(&mut self, event: &MethodEvent) -> MethodVerdict {
        let id = MethodId::of(event.payload);
        // The connection class carries secrets, on whatever channel it is sent.
        if id.0 == MethodId::CONNECTION_CLASS {
            return MethodVerdict::Forward;
        }
        let context =
            CallContext { event: Event::Method, client: Some(event.client), delivery: None, about: &|| id.to_string() };
        let (mut replaced, mut prefetch) = (None::<Vec<u8>>, event.prefetch);
        for slot in self.slots.iter_mut().filter(|slot| slot.subscribed.frames.wants(event.direction, id)) {
            let event = MethodEvent { payload: replaced.as_deref().unwrap_or(event.payload), prefetch, ..*event };
            let (shown, earlier_actions) = (convert::method_event(&event), self.actions.len());
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.on_method, (&shown,))?.0);
            match slot.ask(&mut self.actions, &context, call, |verdict| convert::method_verdict(&event, verdict)) {
                Answer::Given(MethodVerdict::Forward) | Answer::Ignored => {}
                Answer::Given(MethodVerdict::Replace(payload)) => replaced = Some(payload),
                Answer::Given(refused) => return refused,
                Answer::Refused => return MethodVerdict::Refuse(failed(code::PRECONDITION_FAILED, slot)),
            }
            for action in self.actions.range(earlier_actions..) {
                if let ActionKind::SetPrefetch { channel, prefetch: new } = action.kind
                    && (action.client, channel) == (shown.client, shown.channel)
                {
                    prefetch = new;
                }
            }
        }
        replaced.map_or(MethodVerdict::Forward, MethodVerdict::Replace)
    }

    fn message(&mut self, event: &MessageEvent) -> MessageVerdict {
        let about = || format!("to {:?} with key {:?}", text(event.exchange), text(event.routing_key));
        let kind = if event.delivery.is_some() { Event::Delivery } else { Event::Publish };
        let context = CallContext {
            event: kind,
            client: Some(event.client),
            delivery: event.delivery.and(Some(event)),
            about: &about,
        };
        // It has left its queue and goes to the client whatever is said, so the later plugins must see it.
        let is_unstoppable = event.delivery.is_some_and(|delivery| delivery.no_ack);
        let (mut pending, mut hold) = (PendingMessage::new(event), Duration::ZERO);
        for slot in &mut self.slots {
            let wanted = if event.delivery.is_some() { slot.subscribed.deliveries } else { slot.subscribed.publishes };
            let Some(parts) = wanted else { continue };
            pending.prepare(parts);
            let call = |guest: &mut Instance| {
                pending.show(parts, |message| match event.delivery {
                    None => guest.on_publish(message),
                    Some(delivery) => {
                        let (queue, tag) = (text(delivery.queue), delivery.consumer_tag.map(text));
                        let (delivery_tag, redelivered, no_ack) =
                            (delivery.delivery_tag, delivery.redelivered, delivery.no_ack);
                        let delivery =
                            Delivery { queue: &queue, consumer_tag: tag.as_deref(), delivery_tag, redelivered, no_ack };
                        guest.on_delivery(message, delivery)
                    }
                })
            };
            let check = |verdict: &mut Option<Box<messages::MessageVerdict>>| {
                verdict.as_deref_mut().map_or(Ok(MessageVerdict::Forward), |verdict| pending.check(verdict))
            };
            match slot.ask(&mut self.actions, &context, call, check) {
                Answer::Given(MessageVerdict::Forward) | Answer::Ignored => {}
                Answer::Given(MessageVerdict::Amend { rewrite: Some(rewrite), .. }) => pending.apply(rewrite),
                Answer::Given(MessageVerdict::Amend { hold: wait, .. }) => hold = hold.max(wait),
                Answer::Given(MessageVerdict::Reject { .. }) if is_unstoppable => {}
                Answer::Given(rejected) => return rejected,
                Answer::Refused => {
                    let reply = failed(code::PRECONDITION_FAILED, slot);
                    if event.delivery.is_some() {
                        // A mere requeue would bring the same message straight back.
                        let kind = ActionKind::CloseChannel { channel: event.channel, reason: reply.clone() };
                        self.actions.push_back(PluginAction { client: event.client.id, kind });
                    }
                    if !is_unstoppable {
                        return MessageVerdict::Reject { reply, requeue: true };
                    }
                }
            }
        }
        match pending.into_rewrite() {
            None if hold.is_zero() => MessageVerdict::Forward,
            rewrite => MessageVerdict::Amend { rewrite, hold },
        }
    }

    fn close(&mut self, event: &CloseEvent) {
        self.on_close(event, false);
    }

    fn stray_close(&mut self, event: &CloseEvent) -> CloseVerdict {
        self.on_close(event, true)
    }

    fn cancel(&mut self, event: &CancelEvent) -> Option<Duration> {
        let about = || format!("on queue {:?}", text(event.queue));
        let context = CallContext { event: Event::Cancel, client: Some(event.client), delivery: None, about: &about };
        let mut longest = None;
        for slot in self.slots.iter_mut().filter(|slot| slot.subscribed.cancels) {
            let shown = convert::cancel_event(event);
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.on_cancel, (&shown,))?.0);
            let answer = slot.ask(&mut self.actions, &context, call, |verdict| Ok(*verdict));
            if let Some(channels::CancelVerdict::Hold(millis)) = answer.given() {
                longest = longest.max(Some(span(millis)));
            }
        }
        longest
    }

    fn link_lost(&mut self, loss: &Loss) -> Option<RecoveryPlan> {
        let context = CallContext {
            event: Event::Lost,
            client: None,
            delivery: None,
            about: &|| format!("at {}", loss.upstream),
        };
        let shown = convert::loss(loss);
        self.slots.iter_mut().filter(|slot| slot.subscribed.links).find_map(|slot| {
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.lost, (&shown,))?.0);
            let check = |plan: &mut Option<_>| plan.as_ref().map(|plan| convert::recovery(loss, plan)).transpose();
            slot.ask(&mut self.actions, &context, call, check).given().flatten()
        })
    }

    fn dial_failed(&mut self, failure: &DialFailure) -> DialVerdict {
        let about = || format!("at {}", failure.upstream);
        let context = CallContext { event: Event::DialFailed, client: None, delivery: None, about: &about };
        let shown = convert::dial_failure(failure);
        let opinion = self.slots.iter_mut().filter(|slot| slot.subscribed.links).find_map(|slot| {
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.dial_failed, (&shown,))?.0);
            let check = |verdict: &mut links::DialVerdict| match verdict {
                links::DialVerdict::Pass => Ok(None),
                links::DialVerdict::Retry(plan) => convert::dial_plan(plan).map(DialVerdict::Retry).map(Some),
                links::DialVerdict::GiveUp => Ok(Some(DialVerdict::GiveUp)),
            };
            slot.ask(&mut self.actions, &context, call, check).given().flatten()
        });
        opinion.unwrap_or(DialVerdict::Pass)
    }

    fn restored(&mut self, restoration: &Restoration) {
        let context = CallContext {
            event: Event::Restored,
            client: Some(restoration.client),
            delivery: None,
            about: &String::new,
        };
        let shown = convert::restoration(restoration);
        for slot in self.slots.iter_mut().filter(|slot| slot.subscribed.links) {
            slot.ask(&mut self.actions, &context, |guest| guest.call(guest.exports.restored, (shown,)), |()| Ok(()));
        }
    }

    fn terms(&mut self, client: &Arc<ClientInfo>) -> Terms {
        let context = CallContext { event: Event::Terms, client: Some(client), delivery: None, about: &String::new };
        let opinion = self.slots.iter_mut().filter(|slot| slot.subscribed.outages).find_map(|slot| {
            let shown = convert::client(client);
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.choose_terms, (&shown,))?.0);
            slot.ask(&mut self.actions, &context, call, |terms| Ok(terms.map(convert::terms))).given().flatten()
        });
        opinion.unwrap_or_default()
    }

    fn setback(&mut self, client: &Arc<ClientInfo>, setback: &Setback) -> SetbackVerdict {
        let context = CallContext { event: Event::Setback, client: Some(client), delivery: None, about: &String::new };
        let opinion = self.slots.iter_mut().filter(|slot| slot.subscribed.outages).find_map(|slot| {
            let shown = (convert::client(client), convert::setback(setback));
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.on_setback, (&shown.0, &shown.1))?.0);
            match slot.ask(&mut self.actions, &context, call, |verdict| Ok(convert::setback_verdict(*verdict))) {
                Answer::Given(opinion) => opinion,
                Answer::Ignored => None,
                Answer::Refused => Some(SetbackVerdict::Tell),
            }
        });
        opinion.unwrap_or(SetbackVerdict::Keep)
    }

    #[inline]
    fn next_action(&mut self) -> Option<PluginAction> {
        self.actions.pop_front()
    }
}

impl Policy for Chain {
    #[inline]
    fn next_tick(&self) -> Option<Time> {
        self.next_tick
    }

    fn tick(&mut self, now: Time, clients: &mut Clients) {
        let mut view_source = Some(Box::new(ViewSource::Live(Box::new(std::mem::take(clients)), now)));
        self.tick_with(now, &mut view_source);
        if let Some(ViewSource::Live(borrowed, _)) = view_source.map(|view_source| *view_source) {
            *clients = *borrowed;
        }
    }
}
