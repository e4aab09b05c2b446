//! A worker's plugins, asked in order.

mod batches;
mod notices;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use amqplug_core::batch::{BatchEvent, BatchVerdict};
use amqplug_core::frame::MethodId;
use amqplug_core::policy::*;
use amqplug_core::{Clients, Policy, Time};

use super::bindings::{channels, links};
use super::context::CallContext;
use super::convert::{self, span, text};
use super::effects::Effects;
use super::host::views::ViewSource;
use super::instance::Instance;
use super::recording::{self, Recorder};
use super::scope::Audience;
use super::slot::{Answer, Slot};
use super::spec::{Mode, PluginSpec};
use super::stats::Event;

#[derive(Default)]
pub struct Chain {
    pub(super) slots: Vec<Slot>,
    pub(super) effects: Effects,
    next_tick: Option<Time>,
    recorder: Option<Box<Recorder>>,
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
        let can_resume = |slot: &Slot| slot.version.spec.mode == Mode::Enforce && slot.imports("verdicts");
        let is_orphan =
            |plugin: &_| !self.slots.iter().any(|slot| Arc::ptr_eq(&slot.version.shared, plugin) && can_resume(slot));
        let wakes = self.effects.tickets.withdraw(is_orphan);
        self.effects.actions.extend(wakes);
        self.plan_audiences();
        self.plan_tick();
        old
    }

    /// Starts or ends a recording, which has each event before any plugin.
    pub fn record(&mut self, recorder: Option<Recorder>) {
        self.recorder = recorder.map(Box::new);
        self.plan_tick();
    }

    #[inline]
    fn note(&self, client: Option<&Arc<ClientInfo>>, event: impl FnOnce() -> recording::Event) {
        if let Some(recorder) = &self.recorder {
            recorder.note(client, event);
        }
    }

    fn plan_audiences(&mut self) {
        let versions: Vec<_> = self.slots.iter().map(|slot| slot.version.clone()).collect();
        for slot in &mut self.slots {
            let (own, specs) = (&slot.version.spec, || versions.iter().map(|version| &version.spec));
            let within = specs().filter(|spec| spec.name == own.name || own.instead_of.as_ref() == Some(&spec.name));
            let taking = specs().filter(|spec| spec.stands_in_for(&own.name));
            let scope = |spec: &PluginSpec| spec.scope.clone();
            slot.audience = Audience::new(within.map(scope).collect(), taking.map(scope).collect());
        }
    }

    fn plan_tick(&mut self) {
        let views = self.recorder.as_ref().map(|recorder| recorder.next_views);
        self.next_tick = self.slots.iter().filter_map(|slot| slot.next_tick).chain(views).min();
    }

    /// Tells the plugins of one result or outcome, if there is any.
    pub(super) fn deliver_notice(&mut self, now: Time) -> bool {
        self.effects.run_timers(now);
        self.effects
            .inbox
            .pop()
            .map(|notice| notices::deliver_one(&mut self.slots, &mut self.effects, notice))
            .is_some()
    }

    pub(super) fn tick_with(&mut self, now: Time, view_source: &mut Option<Box<ViewSource>>) {
        for slot in self.slots.iter_mut().filter(|slot| slot.next_tick.is_some_and(|due| due <= now)) {
            slot.tick(&mut self.effects, now, view_source);
        }
        self.plan_tick();
    }

    /// The WIT has one function for both kinds of close. Only a stray one's verdict is read, or counted.
    pub(super) fn on_close(&mut self, event: &CloseEvent, is_stray: bool) -> CloseVerdict {
        self.note(Some(event.client), || recording::Event::close(event, is_stray));
        let about = || format!("of channel {}", event.channel);
        let context = CallContext::new(Event::Close, Some(event.client)).about(&about);
        let mut first_opinion = CloseVerdict::Forward;
        for slot in serving(&mut self.slots, event.client).filter(|slot| slot.subscribed.closes) {
            let shown = convert::close_event(event);
            let call = |guest: &mut Instance| {
                let verdict = guest.call(guest.exports.on_close, (&shown,))?.0;
                Ok(if is_stray { verdict } else { channels::CloseVerdict::Forward })
            };
            let answer = slot.ask(&mut self.effects, &context, call, |verdict| Ok(*verdict));
            first_opinion = match (first_opinion, answer.given()) {
                (CloseVerdict::Forward, Some(channels::CloseVerdict::Suppress)) => CloseVerdict::Suppress,
                (CloseVerdict::Forward, Some(channels::CloseVerdict::Answer)) => CloseVerdict::Answer,
                (opinion, _) => opinion,
            };
        }
        first_opinion
    }
}

/// The plugins that this client's events are for.
#[inline]
fn serving<'a>(slots: &'a mut [Slot], client: &'a ClientInfo) -> impl Iterator<Item = &'a mut Slot> {
    slots.iter_mut().filter(|slot| slot.audience.includes(client))
}

impl Hooks for Chain {
    fn interests(&self) -> Interests {
        let mut all = Interests::default();
        if self.recorder.is_some() {
            (all.publishes, all.deliveries) = (true, true);
            all.methods = [Direction::ToBroker, Direction::ToClient].map(|way| (way, MethodId(0, 0))).into();
        }
        for wanted in self.slots.iter().map(|slot| &slot.subscribed.frames) {
            all.logins |= wanted.logins;
            all.publishes |= wanted.publishes;
            all.deliveries |= wanted.deliveries;
            all.methods.extend(&wanted.methods);
        }
        all
    }

    fn login(&mut self, client: &Arc<ClientInfo>, password: &[u8], resumed: Resumed) -> LoginVerdict {
        if resumed.is_none() {
            self.note(Some(client), || recording::Event::Login);
        }
        traffic::login(&mut self.slots, &mut self.effects, client, password, resumed)
    }

    fn gone(&mut self, client: &Arc<ClientInfo>) {
        self.note(Some(client), || recording::Event::Gone);
        let context = CallContext::new(Event::Gone, Some(client));
        for slot in &mut self.slots {
            if slot.logged_in.remove(&client.id) {
                slot.ask(
                    &mut self.effects,
                    &context,
                    |guest| guest.call(guest.exports.gone, (client.id,)),
                    |()| Ok(()),
                );
            }
            slot.breaker.forget(client.id);
        }
    }

    fn method(&mut self, event: &MethodEvent, resumed: Resumed) -> MethodVerdict {
        // The connection class carries secrets, on whatever channel it is sent.
        if MethodId::of(event.payload).0 == MethodId::CONNECTION_CLASS {
            return MethodVerdict::Forward;
        }
        if resumed.is_none() {
            self.note(Some(event.client), || recording::Event::method(event));
        }
        traffic::method(&mut self.slots, &mut self.effects, event, resumed)
    }

    fn message(&mut self, event: &MessageEvent, resumed: Resumed) -> MessageVerdict {
        if let (Some(recorder), None) = (&self.recorder, &resumed) {
            recorder.note_message(event);
        }
        traffic::message(&mut self.slots, &mut self.effects, event, resumed, None)
    }

    fn settlement(&mut self, event: &SettlementEvent, mark: &mut dyn Watcher, resumed: Resumed) -> SettlementVerdict {
        traffic::settlement(&mut self.slots, &mut self.effects, event, mark, resumed)
    }

    #[inline]
    fn next_call(&mut self) -> Option<Call> {
        self.effects.calls.pop_front()
    }

    fn close(&mut self, event: &CloseEvent) {
        self.on_close(event, false);
    }

    fn stray_close(&mut self, event: &CloseEvent) -> CloseVerdict {
        self.on_close(event, true)
    }

    fn cancel(&mut self, event: &CancelEvent) -> Option<Duration> {
        self.note(Some(event.client), || recording::Event::cancel(event));
        let about = || format!("on queue {:?}", text(event.queue));
        let context = CallContext::new(Event::Cancel, Some(event.client)).about(&about);
        let mut longest = None;
        for slot in serving(&mut self.slots, event.client).filter(|slot| slot.subscribed.cancels) {
            let shown = convert::cancel_event(event);
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.on_cancel, (&shown,))?.0);
            let answer = slot.ask(&mut self.effects, &context, call, |verdict| Ok(*verdict));
            if let Some(channels::CancelVerdict::Hold(millis)) = answer.given() {
                longest = longest.max(Some(span(millis)));
            }
        }
        longest
    }

    fn link_lost(&mut self, loss: &Loss) -> Option<RecoveryPlan> {
        self.note(None, || recording::Event::lost(loss));
        let about = || format!("at {}", loss.upstream);
        let context = CallContext::new(Event::Lost, None).about(&about);
        let (mut undecided, mut joint) = (loss.clients.to_vec(), None::<RecoveryPlan>);
        for slot in self.slots.iter_mut().filter(|slot| slot.subscribed.links) {
            let is_its_own = |it: &&Exposure| slot.audience.includes_id(it.client, loss.user, loss.vhost);
            let (own, others): (Vec<_>, Vec<_>) = undecided.iter().partition(is_its_own);
            if own.is_empty() && !slot.audience.is_everyone() {
                continue;
            }
            let loss = &Loss { clients: &own, ..*loss };
            let shown = convert::loss(loss);
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.lost, (&shown,))?.0);
            let check = |plan: &mut Option<_>| plan.as_ref().map(|plan| convert::recovery(loss, plan)).transpose();
            let Some(plan) = slot.ask(&mut self.effects, &context, call, check).given().flatten() else { continue };
            joint = Some(RecoveryPlan::joined(joint, plan));
            undecided = others;
            if undecided.is_empty() {
                break;
            }
        }
        joint
    }

    fn dial_failed(&mut self, failure: &DialFailure) -> DialVerdict {
        self.note(None, || recording::Event::dial_failed(failure));
        let about = || format!("at {}", failure.upstream);
        let context = CallContext::new(Event::DialFailed, None).about(&about);
        let shown = convert::dial_failure(failure);
        let login = failure.user.zip(failure.vhost);
        let concerns = |slot: &Slot| login.is_none_or(|(user, vhost)| slot.audience.may_include(user, vhost));
        let opinion = self.slots.iter_mut().filter(|slot| slot.subscribed.links && concerns(slot)).find_map(|slot| {
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.dial_failed, (&shown,))?.0);
            let check = |verdict: &mut links::DialVerdict| match verdict {
                links::DialVerdict::Pass => Ok(None),
                links::DialVerdict::Retry(plan) => convert::dial_plan(plan).map(DialVerdict::Retry).map(Some),
                links::DialVerdict::GiveUp => Ok(Some(DialVerdict::GiveUp)),
            };
            slot.ask(&mut self.effects, &context, call, check).given().flatten()
        });
        opinion.unwrap_or(DialVerdict::Pass)
    }

    fn restored(&mut self, restoration: &Restoration) {
        let Restoration { client, pause, consumers, consumers_lost } = *restoration;
        self.note(Some(client), || recording::Event::Restored { pause, consumers, consumers_lost });
        let context = CallContext::new(Event::Restored, Some(restoration.client));
        let shown = convert::restoration(restoration);
        for slot in serving(&mut self.slots, restoration.client).filter(|slot| slot.subscribed.links) {
            slot.ask(&mut self.effects, &context, |guest| guest.call(guest.exports.restored, (shown,)), |()| Ok(()));
        }
    }

    fn terms(&mut self, client: &Arc<ClientInfo>) -> Terms {
        self.note(Some(client), || recording::Event::Terms);
        let context = CallContext::new(Event::Terms, Some(client));
        let opinion = serving(&mut self.slots, client).filter(|slot| slot.subscribed.outages).find_map(|slot| {
            let shown = convert::client(client);
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.choose_terms, (&shown,))?.0);
            slot.ask(&mut self.effects, &context, call, |terms| Ok(terms.map(convert::terms))).given().flatten()
        });
        opinion.unwrap_or_default()
    }

    fn setback(&mut self, client: &Arc<ClientInfo>, setback: &Setback) -> SetbackVerdict {
        self.note(Some(client), || recording::Event::Setback(Box::new(setback.clone())));
        let context = CallContext::new(Event::Setback, Some(client));
        let opinion = serving(&mut self.slots, client).filter(|slot| slot.subscribed.outages).find_map(|slot| {
            let shown = (convert::client(client), convert::setback(setback));
            let call = |guest: &mut Instance| Ok(guest.call(guest.exports.on_setback, (&shown.0, &shown.1))?.0);
            match slot.ask(&mut self.effects, &context, call, |verdict| Ok(convert::setback_verdict(*verdict))) {
                Answer::Given(opinion) => opinion,
                Answer::Ignored | Answer::Absorbed | Answer::Deferred(_) => None,
                Answer::Refused => Some(SetbackVerdict::Tell),
            }
        });
        opinion.unwrap_or(SetbackVerdict::Keep)
    }

    #[inline]
    fn next_action(&mut self) -> Option<PluginAction> {
        self.effects.actions.pop_front()
    }
}

impl Policy for Chain {
    fn longest_batch(&self, client: &ClientInfo) -> usize {
        if self.recorder.is_some() { 0 } else { batches::longest(&self.slots, client) }
    }

    fn batch(&mut self, event: &BatchEvent) -> BatchVerdict {
        batches::judge(&mut self.slots, &mut self.effects, event)
    }

    #[inline]
    fn end_turn(&mut self) {
        self.slots.iter_mut().for_each(Slot::end_turn);
    }

    #[inline]
    fn next_tick(&self) -> Option<Time> {
        self.next_tick.into_iter().chain(self.effects.next_due()).min()
    }

    fn set_waker(&mut self, waker: std::task::Waker) {
        self.effects.inbox.set_waker(waker);
    }

    fn tick(&mut self, now: Time, clients: &mut Clients) {
        self.effects.run_timers(now);
        notices::deliver(&mut self.slots, &mut self.effects);
        if self.next_tick.is_none_or(|due| due > now) {
            return;
        }
        if let Some(recorder) = self.recorder.as_mut().filter(|recorder| recorder.next_views <= now) {
            recorder.note_views(now, clients);
        }
        let mut view_source = Some(Box::new(ViewSource::Live(Box::new(std::mem::take(clients)), now)));
        self.tick_with(now, &mut view_source);
        if let Some(ViewSource::Live(borrowed, _)) = view_source.map(|view_source| *view_source) {
            *clients = *borrowed;
        }
    }
}
