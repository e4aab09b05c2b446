//! One plugin on one worker: calls it, counts, and deals with its faults.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use amqplug_core::Time;
use amqplug_core::batch::{BatchEvent, LONGEST_BATCH};
use amqplug_core::policy::{ActionKind, PluginAction, Reply};
use anyhow::{Result, anyhow};

use super::breaker::Breaker;
use super::context::CallContext;
use super::convert::{GuestVerdict, Routes};
use super::deadline::cpu_time;
use super::effects::{Author, Effects, Progress, Quotas, Requests, State, Ticket, Wish};
use super::fault::Fault;
use super::host::batch::Taken;
use super::host::views::ViewSource;
use super::instance::{Instance, MessageAnswer};
use super::scope::Audience;
use super::shared::lock;
use super::spec::{Mode, OnError};
use super::stats::{Action, Cause, Event, Stats, Verdict};
use super::version::{Subscribed, Version};

/// The least time that a first `configure` gets. It runs off the data path.
const LOAD_DEADLINE: Duration = Duration::from_secs(5);
/// Two clock reads would add a tenth to a call that is quicker than this, so most go untimed.
const QUICK_CALL: Duration = Duration::from_micros(5);
const SAMPLE_EVERY: u32 = 64;
/// One read can hold thousands of messages. After this much of a plugin's time, the rest wait a turn.
const TURN: Duration = Duration::from_millis(10);
const UNTIL_NEXT_TURN: Duration = Duration::from_millis(1);
/// A tick is followed by this many times its length for traffic.
const IDLE_PER_TICK: u32 = 4;

/// Less than this needs no more time than any call has.
const LEAST_FOR_EXTRA_TIME: u64 = 4096;

pub enum Answer<V> {
    Given(V),
    /// The plugin is in shadow mode, or failed and may be skipped.
    Ignored,
    /// It failed, and the operation must fail with it.
    Refused,
    Absorbed,
    Deferred(Arc<Ticket>),
}

impl<V> Answer<V> {
    pub fn given(self) -> Option<V> {
        if let Self::Given(verdict) = self { Some(verdict) } else { None }
    }
}

pub struct Slot {
    pub(super) version: Arc<Version>,
    /// As of the first `configure`. The core has been told, so later instances cannot change it.
    pub subscribed: Subscribed,
    pub(super) audience: Audience,
    stats: Arc<Stats>,
    quotas: Quotas,
    /// None after a rebuild that failed.
    instance: Option<Instance>,
    startup_time: Duration,
    pub(super) breaker: Breaker,
    pub(super) next_tick: Option<Time>,
    /// The clients whose login this plugin saw, and whose leaving it is therefore told of.
    pub(super) logged_in: HashSet<u64>,
    /// The next timed call stands for this many.
    sample_weight: u32,
    until_sample: u32,
    /// Spent in calls in this turn of the worker, since a client was last made to give way.
    turn_used: Duration,
    /// 0 if every publish has to enter it alone.
    longest_batch: usize,
    /// From `ask_batch`, which has timed the call, until `ask`.
    is_in_batch: bool,
}

impl Slot {
    /// Instantiates and configures the plugin for a worker. It blocks, and may run on any thread.
    pub fn start(version: &Arc<Version>, worker: usize) -> Result<Self> {
        let before = cpu_time();
        let started = Instance::start(version, version.spec.deadline.max(LOAD_DEADLINE), true);
        let (instance, wanted, routes) =
            started.map_err(|fault| anyhow!(Fault { text: version.log.clean(&fault.text), ..fault }.in_full()))?;
        let subscribed = Subscribed::check(wanted, routes, &version.code)?;
        let gains_by_batches = subscribed.takes_batches || !subscribed.routes.is_everything();
        let mut slot = Self {
            version: version.clone(),
            longest_batch: if gains_by_batches { LONGEST_BATCH } else { 0 },
            is_in_batch: false,
            subscribed,
            stats: version.shared.stats[worker].clone(),
            instance: None,
            quotas: Quotas::default(),
            audience: Audience::default(),
            startup_time: cpu_time() - before,
            breaker: Breaker::new(version.spec.deadline),
            next_tick: None,
            logged_in: HashSet::new(),
            sample_weight: 1,
            until_sample: 0,
            turn_used: Duration::ZERO,
        };
        slot.set_instance(instance);
        Ok(slot)
    }

    /// Begins work on the worker, in place of `old`.
    pub(super) fn take_over(&mut self, old: Option<&mut Self>) {
        self.stats.calls[Event::Configure as usize].add(1);
        self.stats.nanos.add(self.startup_time.as_nanos() as u64);
        self.next_tick = self.subscribed.tick.map(|every| self.now() + every);
        let Some(old) = old else { return };
        self.quotas = old.quotas.clone();
        // Frequent swaps must not put the tick off for ever.
        self.next_tick = self.next_tick.map(|due| old.next_tick.map_or(due, |earlier| earlier.min(due)));
        if self.subscribed.clients {
            self.logged_in = std::mem::take(&mut old.logged_in);
        }
    }

    /// Readies the plugin for a test case: its breaker is reset, its tick is due, and it knows `client`.
    pub(super) fn reset_for_test(&mut self, client: u64) {
        self.breaker = Breaker::new(self.version.spec.deadline);
        self.next_tick = self.next_tick.and(Some(Time::ZERO));
        self.logged_in.extend(self.subscribed.clients.then_some(client));
    }

    pub(super) fn name(&self) -> &str {
        &self.version.spec.name
    }

    pub(super) fn exports(&self, interface: &str) -> bool {
        self.version.code.exports.contains(&interface)
    }

    pub(super) fn imports(&self, interface: &str) -> bool {
        self.version.code.imports_interface(interface)
    }

    /// A reply of the plugin's, as the proxy may log it.
    pub(super) fn masked(&self, reply: &Reply) -> Reply {
        Reply::new(reply.code, self.version.settings.mask.hide_in_reply(&reply.text))
    }

    fn extra_time(&self, context: &CallContext) -> Duration {
        let is_granted = context.given >= LEAST_FOR_EXTRA_TIME
            && context.client.is_some_and(|client| self.breaker.grants_extra_time(self.now(), client));
        if is_granted { self.version.spec.extra_time(context.given) } else { Duration::ZERO }
    }

    pub(super) fn now(&self) -> Time {
        self.version.shared.clock.now()
    }

    fn set_instance(&mut self, mut instance: Instance) {
        if self.subscribed.wants_bodies() || self.imports("broker") {
            instance.allow_bodies(self.version.spec.memory);
        }
        self.instance = Some(instance);
    }

    #[inline]
    fn is_healthy(&self) -> bool {
        self.breaker.is_full() && self.instance.is_some()
    }

    pub(super) fn end_turn(&mut self) {
        self.turn_used = Duration::ZERO;
        // A plugin with few routes may get no call that would do this, and until then there are no batches.
        if !self.breaker.is_full() {
            self.breaker.refill(self.now());
        }
    }

    pub(super) fn longest_batch(&self) -> usize {
        if self.is_healthy() { self.longest_batch } else { 0 }
    }

    /// A plugin that ends its batches early gets short ones, since what it leaves is prepared again.
    pub(super) fn note_batch_end(&mut self, judged: usize) {
        self.longest_batch = (2 * judged).max(self.longest_batch / 2).min(LONGEST_BATCH);
    }

    /// Begins a call that `ask` ends, with this answer and for the publish after those that passed.
    pub(super) fn ask_batch(&mut self, event: &BatchEvent, routes: &Routes) -> Option<(Taken, MessageAnswer)> {
        let (instance, spec) = (self.instance.as_mut()?, &self.version.spec);
        instance.host().start_call(spec.deadline, Some(event.client), event.mode, None);
        // In shadow mode a change is logged, which `ask` does.
        instance.host().batch = Taken::new(routes.places, spec.mode == Mode::Enforce);
        instance.host().offer_headers(event.batch.properties(routes.places));
        let started = Instant::now();
        let answer = instance.on_publishes(event.client.id, event.channel, routes);
        instance.host().withdraw_headers();
        let (took, taken) = (started.elapsed(), std::mem::take(&mut instance.host().batch));
        (self.turn_used, self.is_in_batch) = (self.turn_used + took, true);
        self.stats.nanos.add(took.as_nanos() as u64);
        let ((forwarded, edited), verdicts) = (taken.counts(), &self.stats.verdicts[spec.mode as usize]);
        if forwarded + edited > 0 {
            self.stats.calls[Event::Publish as usize].add(forwarded + edited);
            verdicts[Verdict::Forward as usize].add(forwarded);
            verdicts[Verdict::Change as usize].add(edited);
            self.breaker.record_success(event.client.id);
        }
        Some((taken, answer))
    }

    /// Makes one call. `check` turns the guest's answer into a verdict that the core can trust.
    #[inline]
    pub(super) fn ask<W: GuestVerdict, V>(
        &mut self,
        effects: &mut Effects,
        context: &CallContext,
        call: impl FnOnce(&mut Instance) -> wasmtime::Result<W>,
        check: impl FnOnce(&mut W) -> Result<V, Fault>,
    ) -> Answer<V> {
        let resumed = match context.progress.map(|progress| self.take_up(progress, context)) {
            Some(Err(answer)) => return answer,
            Some(Ok(note)) => note,
            None => None,
        };
        if !self.is_healthy() && !self.try_recover(context) {
            self.stats.skipped.add(1);
            return self.failure();
        }
        let limit = self.version.spec.deadline + self.extra_time(context);
        let Some(instance) = &mut self.instance else { return self.failure() };
        instance.host().start_call(limit, context.client, context.channel_mode(), resumed);
        self.stats.calls[context.event as usize].add(1);
        let ends_batch = std::mem::take(&mut self.is_in_batch);
        let started = (self.until_sample == 0 && !ends_batch).then(Instant::now);
        let mut answer = call(instance);
        let checked_in = instance.host().timer.stop();
        let (has_actions, requests) = (!instance.host().actions.is_empty(), instance.host().requests.take());
        match started {
            Some(started) => self.note_time(started.elapsed(), answer.is_ok()),
            None if ends_batch => {}
            None => {
                self.until_sample -= 1;
                // Any long call checks in, so none escapes by falling between two samples.
                self.turn_used += checked_in.map_or(Duration::ZERO, |since| cpu_time().saturating_sub(since));
            }
        }
        if self.turn_used >= TURN {
            self.give_way(effects, context);
        }
        let returned = match answer {
            Ok(ref mut returned) => returned,
            Err(error) => return self.fail(effects, context, error.into(), checked_in),
        };
        let wish = requests.as_ref().and_then(|requests| requests.wish);
        let checked = wish.is_none().then(|| check(returned)).transpose();
        let (verdict, ticket) = match (checked, requests) {
            (Ok(verdict), None) => (verdict, None),
            (Ok(verdict), Some(requests)) => match self.carry_out(*requests, effects, context) {
                Ok(ticket) => (verdict, ticket),
                Err(fault) => return self.fail(effects, context, fault, checked_in),
            },
            (Err(fault), _) => return self.fail(effects, context, fault, checked_in),
        };
        if let Some(client) = context.traffic_client() {
            self.breaker.record_success(client);
        }
        let mode = self.version.spec.mode;
        if has_actions {
            self.queue_actions(effects);
        }
        let wished = wish.map(|wish| if let Wish::Absorb = wish { Verdict::Absorb } else { Verdict::Defer });
        if let Some(kind) = wished.or_else(|| returned.kind()) {
            self.stats.verdicts[mode as usize][kind as usize].add(1);
            if mode == Mode::Shadow && kind.has_effect() {
                let detail = || if wish.is_none() { returned.detail() } else { String::new() };
                self.version.log.shadow(|| format!("{}: {} {}", context.describe(), kind.name(), detail()));
            }
        }
        match (verdict, ticket) {
            _ if mode == Mode::Shadow => Answer::Ignored,
            (Some(verdict), _) => Answer::Given(verdict),
            (None, Some(ticket)) => Answer::Deferred(ticket),
            (None, None) => Answer::Absorbed,
        }
    }

    /// For an event that has been deferred. Returns the note to call the plugin with, or the answer if it is not to be called.
    #[cold]
    fn take_up<V>(&self, progress: &Progress, context: &CallContext) -> Result<Option<Vec<u8>>, Answer<V>> {
        if !Arc::ptr_eq(&progress.ticket.plugin, &self.version.shared) {
            return if progress.has_passed(&self.version) { Err(Answer::Ignored) } else { Ok(None) };
        }
        match std::mem::replace(&mut *lock(&progress.ticket.state), State::Withdrawn) {
            State::Resumed(note) => return Ok(Some(note)),
            State::Withdrawn => return Ok(None),
            State::Failed => {}
            State::Open => {
                self.report(&Fault::new(Cause::Deadline, "it did not resume its ticket in time"), &context.describe())
            }
        }
        Err(self.failure())
    }

    #[cold]
    fn carry_out(
        &self,
        requests: Requests,
        effects: &mut Effects,
        context: &CallContext,
    ) -> Result<Option<Arc<Ticket>>, Fault> {
        requests.carry_out(
            &Author { version: &self.version, quotas: &self.quotas, stats: &self.stats },
            context,
            effects,
        )
    }

    pub(super) fn tick(&mut self, effects: &mut Effects, now: Time, view_source: &mut Option<Box<ViewSource>>) {
        let (before, mut failed, audience) = (cpu_time(), false, self.audience.clone());
        let call = |instance: &mut Instance| {
            instance.host().audience = audience;
            instance.host().view_source = view_source.take();
            let answer = instance.call(instance.exports.tick, ());
            *view_source = instance.host().view_source.take();
            failed = answer.is_err();
            answer
        };
        self.ask(effects, &CallContext::new(Event::Tick, None), call, |()| Ok(()));
        let rest = if failed { self.breaker.backoff(self.now()) } else { (cpu_time() - before) * IDLE_PER_TICK };
        // Counted from the end of the call, so that a slow tick leaves time for traffic.
        self.next_tick = self.subscribed.tick.map(|every| self.now().max(now) + every.max(rest));
    }

    #[cold]
    fn give_way(&mut self, effects: &mut Effects, context: &CallContext) {
        self.turn_used = Duration::ZERO;
        if let Some(client) = context.traffic_client() {
            effects.actions.push_back(PluginAction { client, kind: ActionKind::Slow(UNTIL_NEXT_TURN) });
        }
    }

    fn note_time(&mut self, took: Duration, succeeded: bool) {
        self.turn_used += took;
        // A fault says nothing about the calls that went untimed before it.
        let weight = if succeeded { self.sample_weight } else { 1 };
        self.stats.nanos.add(took.as_nanos() as u64 * u64::from(weight));
        self.sample_weight = if took < QUICK_CALL { SAMPLE_EVERY } else { 1 };
        self.until_sample = self.sample_weight - 1;
    }

    fn queue_actions(&mut self, effects: &mut Effects) {
        let requested = self.instance.as_mut().map(|instance| std::mem::take(&mut instance.host().actions));
        let mode = self.version.spec.mode;
        for action in requested.into_iter().flatten() {
            let label = match action.kind {
                ActionKind::CancelConsumer { .. } => Action::CancelConsumer,
                ActionKind::Resubscribe { .. } => Action::ResubscribeConsumer,
                ActionKind::SetPrefetch { .. } => Action::SetPrefetch,
                ActionKind::CloseChannel { .. } => Action::CloseChannel,
                ActionKind::CloseClient { .. } => Action::CloseClient,
                ActionKind::Slow(_) | ActionKind::Wake { .. } => continue,
            };
            self.stats.actions[mode as usize][label as usize].add(1);
            match mode {
                Mode::Enforce => effects.actions.push_back(action),
                Mode::Shadow => self.version.log.shadow(|| format!("client {}: {}", action.client, label.name())),
            }
        }
    }

    fn failure<V>(&self) -> Answer<V> {
        match (self.version.spec.mode, self.version.spec.on_error) {
            (Mode::Enforce, OnError::Refuse) => Answer::Refused,
            _ => Answer::Ignored,
        }
    }

    /// `checked_in` is the CPU time at which the call was first seen running.
    #[cold]
    fn fail<V>(
        &mut self,
        effects: &mut Effects,
        context: &CallContext,
        fault: Fault,
        checked_in: Option<Duration>,
    ) -> Answer<V> {
        let since = checked_in.unwrap_or_else(cpu_time);
        let extra_used = (cpu_time() - since).saturating_sub(self.version.spec.deadline).min(self.extra_time(context));
        let fault = match self.instance.take() {
            Some(mut instance) => instance.explain(fault),
            None => fault,
        };
        self.report(&fault, &context.describe());
        self.rebuild();
        let (now, client) = (self.now(), context.client.filter(|_| context.event != Event::Gone));
        self.breaker.record_fault(now, (cpu_time() - since).saturating_sub(extra_used), client.map(Arc::as_ref));
        client.into_iter().for_each(|client| self.breaker.record_wasted_extra_time(now, extra_used, client));
        context.delivery().into_iter().for_each(|message| self.breaker.record_poison(message));
        if let (Some(client), Mode::Enforce) = (client, self.version.spec.mode) {
            effects
                .actions
                .push_back(PluginAction { client: client.id, kind: ActionKind::Slow(self.breaker.backoff(now)) });
        }
        self.failure()
    }

    fn report(&self, fault: &Fault, during: &str) {
        let version = &self.version;
        self.stats.faults[fault.cause as usize].add(1);
        *lock(&version.shared.last_fault) = Some(Fault { text: version.log.clean(&fault.text), ..fault.clone() });
        version.log.fault(fault, during);
    }

    fn rebuild(&mut self) {
        let before = cpu_time();
        self.stats.calls[Event::Configure as usize].add(1);
        let limit = Duration::from_millis((self.version.spec.deadline + self.startup_time * 4).as_millis() as u64);
        let started = Instance::start(&self.version, limit, false);
        self.stats.nanos.add((cpu_time() - before).as_nanos() as u64);
        match started {
            Ok((instance, ..)) => self.set_instance(instance),
            Err(fault) => self.report(&fault, "restart"),
        }
    }

    /// Says whether a plugin that has failed lately is to be called.
    #[cold]
    fn try_recover(&mut self, context: &CallContext) -> bool {
        let now = self.now();
        self.breaker.refill(now);
        let is_poison = context.delivery().is_some_and(|message| self.breaker.is_poison(message));
        if is_poison || !self.breaker.admits(now, context.client.map(|client| client.id)) {
            // Once, and then ever more rarely.
            if (self.stats.skipped.get() + 1).is_power_of_two() {
                self.version.log.set_aside(&context.describe());
            }
            return false;
        }
        if self.instance.is_none() && self.breaker.is_full() {
            let before = cpu_time();
            self.rebuild();
            self.breaker.record_fault(self.now(), cpu_time() - before, None);
        }
        self.instance.is_some()
    }
}
