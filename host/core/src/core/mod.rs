//! `Core` finds the client, channel, link or pool that an event is for, and carries out what that returns.
//!
//! A handler changes state and schedules a `Task`, and `run` works the tasks off before a call returns,
//! unless they are so many that other clients would notice.
//! Things are removed only by their own task or frame, so a handler may hold ids throughout. An id that
//! has waited, in the task queue, a timer or the caller's hands, is checked once, in `exists`.

mod batches;
mod broker_input;
mod callers;
mod calls;
mod channels;
#[cfg(test)]
mod invariants;
mod io;
mod links;
mod operate;
mod outages;
mod rationing;
mod shedding;
mod steering;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use crate::batch::{BatchEvent, BatchVerdict};
use crate::channel::handlers::{consume, run};
use crate::channel::{self, Channel};
use crate::client::{self, Client, restore, transfer};
use crate::clients::Clients;
use crate::close_reason::CloseReason;
use crate::context::Context;
use crate::id::{ChannelId, ClientId, Endpoint, Task, Time};
use crate::memory::{Lines, REVIEW_EVERY, Stalls};
use crate::policy::{ActionKind, ClientInfo, Hooks, MessageVerdict, PluginAction};
use crate::pool::{Pools, dial, lifecycle};
use crate::settings::Settings;
use crate::shared::Shared;
use callers::Callers;

const HOUSEKEEPING_EVERY: Duration = Duration::from_secs(1);

/// The whole chain of plugins: its hooks, its batches, and its ticks, in which it may look at the clients.
pub trait Policy: Hooks + 'static {
    /// How many of this client's publishes `batch` takes now. With 0, each goes to `message`.
    fn longest_batch(&self, _client: &ClientInfo) -> usize {
        0
    }

    fn batch(&mut self, event: &BatchEvent) -> BatchVerdict {
        let next = event.with_publish(0, |first| self.message(first, None));
        BatchVerdict { passed: 0, edits: Vec::new(), next: next.unwrap_or(MessageVerdict::Forward) }
    }

    /// Every socket that was ready has had its read.
    fn end_turn(&mut self) {}

    fn next_tick(&self) -> Option<Time> {
        None
    }

    /// For a policy that gets work from other threads, after which it has a tick due.
    fn set_waker(&mut self, _waker: std::task::Waker) {}

    /// Runs the ticks that are due. The policy may swap `clients` away, but must put it back.
    fn tick(&mut self, _now: Time, _clients: &mut Clients) {}
}

pub struct Core<P> {
    clients: Clients,
    pools: Pools,
    lines: Lines,
    stalls: Stalls,
    callers: Callers,
    cx: Context<P>,
}

impl<P: Policy> Core<P> {
    /// `seed` salts the digests of logins, and should be random.
    pub fn new(settings: Arc<Settings>, shared: Arc<Shared>, policy: P, seed: u64) -> Self {
        Self {
            clients: Clients::default(),
            pools: Pools::new(seed),
            lines: Lines::default(),
            stalls: Stalls::default(),
            callers: Callers::default(),
            cx: Context::new(settings, shared, policy),
        }
    }

    /// Sets the time for the calls that follow, and runs what is due.
    pub fn advance(&mut self, now: Time) {
        self.cx.now = self.cx.now.max(now);
        if self.cx.has_deferred_tasks() {
            self.cx.resume_deferred_tasks();
            self.run();
        }
        for _ in 0..self.cx.limits().tasks_at_once {
            let Some(task) = self.cx.timers.pop_due(self.cx.now) else { break };
            match task {
                _ if !self.exists(task) => {}
                Task::Client(id) => self.client_timer(id),
                Task::Channel(id) => self.with_channel(id, run::timer),
                Task::Lane(id) => self.pools.links_mut().run_lane_timer(id, &mut self.cx),
                Task::Link(id) => self.link_timer(id),
                Task::Pool(_) | Task::Housekeeping | Task::Rationing | Task::Shedding => self.cx.schedule(task),
            }
            self.run();
        }
        if self.cx.policy.next_tick().is_some_and(|due| due <= self.cx.now) {
            self.cx.policy.tick(self.cx.now, &mut self.clients);
            self.run();
        }
    }

    /// Gives the time since 1970, by which tokens expire.
    pub fn set_unix_time(&mut self, time: Duration) {
        self.cx.epoch = time.saturating_sub(self.cx.now);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let at_once = self.cx.has_deferred_tasks().then_some(self.cx.now);
        let others = [self.cx.timers.next(), self.cx.policy.next_tick(), self.callers.first_due().map(|(due, _)| due)];
        at_once.or_else(|| others.into_iter().flatten().min())
    }

    /// Publishes counters and hands out the memory that has been freed. Call it before the turn's last actions.
    pub fn end_turn(&mut self) {
        let cx = &mut self.cx;
        cx.shared.metrics.absorb(std::mem::take(&mut cx.counts));
        cx.policy.end_turn();
        cx.budget.refresh();
        // Another worker that needs one of its links cannot wake it.
        let is_needed = cx.budget.needs_housekeeping() || !cx.losses.is_empty() || !self.pools.links().is_empty();
        if is_needed && !cx.timers.is_armed(Task::Housekeeping) {
            cx.timers.arm(Task::Housekeeping, cx.now + HOUSEKEEPING_EVERY);
        }
        self.serve_lines();
        if self.is_short_of_memory() && !self.cx.timers.is_armed(Task::Shedding) {
            self.cx.timers.arm(Task::Shedding, self.cx.now + REVIEW_EVERY);
        }
    }

    #[inline]
    fn exists(&self, task: Task) -> bool {
        match task {
            Task::Client(id) => self.clients.find(id).is_some(),
            Task::Channel(id) => self.clients.channels().contains(id),
            Task::Lane(id) => self.pools.links().has_lane(id),
            Task::Link(id) => self.pools.links().find(id).is_some(),
            Task::Pool(id) => self.pools.contains(id),
            Task::Housekeeping | Task::Rationing | Task::Shedding => true,
        }
    }

    #[inline]
    fn is_connected(&self, endpoint: Endpoint) -> bool {
        match endpoint {
            Endpoint::Client(id) => self.exists(Task::Client(id)) && self.clients[id].is_connected(),
            Endpoint::Link(id) => self.exists(Task::Link(id)),
        }
    }

    #[inline(always)]
    fn with_client<T>(&mut self, id: ClientId, act: impl FnOnce(&mut Client, &mut client::Env) -> T) -> T {
        let (client, channels) = self.clients.with_channels(id);
        act(client, &mut client::Env { channels, pools: &mut self.pools, cx: &mut self.cx })
    }

    #[inline(always)]
    fn with_channel<T>(&mut self, id: ChannelId, act: impl FnOnce(&mut Channel, &mut channel::Env) -> T) -> T {
        let (client, channels) = self.clients.with_channels(self.clients.channels()[id].client());
        client.with_channel(id, &mut client::Env { channels, pools: &mut self.pools, cx: &mut self.cx }, act)
    }

    #[inline]
    fn run(&mut self) {
        self.apply_plugin_actions();
        let mut done = 0;
        while let Some(task) = self.cx.next_task() {
            if self.exists(task) {
                done += self.run_task(task);
                self.apply_plugin_actions();
            }
            if done >= self.cx.limits().tasks_at_once {
                return self.cx.defer_tasks();
            }
        }
    }

    /// Returns how many tasks it was worth.
    fn run_task(&mut self, task: Task) -> usize {
        match task {
            Task::Client(id) => self.review_client(id),
            Task::Channel(id) => return 1 + self.run_channel(id),
            Task::Lane(id) => self.review_lane(id),
            Task::Link(id) => self.link_timer(id),
            Task::Pool(id) => self.review_pool(id),
            Task::Rationing => {
                self.cx.budget.refresh();
                self.serve_lines();
            }
            Task::Shedding => self.review_memory(),
            Task::Housekeeping => {
                self.cx.budget.keep_house();
                self.cx.shrink();
                self.cx.flush_losses();
                dial::relieve_shortage(&mut self.pools, &mut self.clients, &mut self.cx);
            }
        }
        1
    }

    /// Takes every step that the client's state allows.
    fn review_client(&mut self, id: ClientId) {
        if self.clients[id].is_in_handshake() {
            if let Some(input) = self.with_client(id, Client::advance_handshake) {
                self.hold_if_admitted_in_outage(id);
                self.feed(Endpoint::Client(id), &input);
            }
            return;
        }
        if let Some(link) = self.with_client(id, transfer::advance) {
            lifecycle::drain(&mut self.pools, link, &mut self.clients, &mut self.cx);
        }
        self.with_client(id, Client::send_secret);
        self.with_client(id, restore::advance);
        lifecycle::review_private_link(
            &mut self.pools,
            id,
            self.clients[id].is_replaying(),
            &mut self.clients,
            &mut self.cx,
        );
        if self.with_client(id, Client::advance_close) {
            self.with_client(id, |client, env| client.end_recovery("left", env));
            self.clients.remove(id).into_iter().for_each(|client| client.forget(&mut self.pools, &mut self.cx));
        }
    }

    fn client_timer(&mut self, id: ClientId) {
        if self.with_client(id, Client::run_heartbeat) {
            self.with_client(id, Client::run_deadline);
            self.limit_wait_for_link(id);
            self.clients[id].session_mut().run_throttle(&mut self.cx);
            self.cx.schedule(Task::Client(id));
        }
    }

    /// Follows each frame, command and task, so that what a plugin asks for comes before the next.
    #[inline(always)]
    fn apply_plugin_actions(&mut self) {
        while let Some(action) = self.cx.policy.next_action() {
            self.apply_plugin_action(action);
        }
    }

    /// Plugins name things by number, and what they name may have gone.
    #[cold]
    fn apply_plugin_action(&mut self, action: PluginAction) -> Option<()> {
        let client = self.clients.find_by_number(action.client)?;
        let (session, channels) = (self.clients[client].session(), self.clients.channels());
        let running = |number| session.channels().get(number).filter(|&id| !channels[id].closing().is_released());
        let consumer = |number, tag: &str| {
            running(number).and_then(|id| Some((id, channels[id].consumers().find(tag.as_bytes())?)))
        };
        match action.kind {
            ActionKind::CancelConsumer { channel, tag, reason } => {
                let (channel, id) = consumer(channel, &tag)?;
                self.with_channel(channel, |channel, env| consume::reap(channel, id, reason, env));
            }
            ActionKind::Resubscribe { channel, tag } => {
                let (channel, id) = consumer(channel, &tag)?;
                self.with_client(client, |client, env| restore::resubscribe(client, channel, id, env));
            }
            ActionKind::SetPrefetch { channel, prefetch } => {
                self.with_channel(running(channel)?, |channel, _| channel.set_prefetch(prefetch));
            }
            ActionKind::CloseChannel { channel, reason } => {
                let id = session.channels().get(channel).filter(|_| session.is_open())?;
                self.with_channel(id, |channel, env| consume::close_for_plugin(channel, reason, env));
            }
            ActionKind::CloseClient { reason } => self.close(client, &CloseReason::of(reason)),
            ActionKind::Wake { channel } => {
                // A channel that was closed in an outage has given up its number.
                if session.channels().has_kept() || channel == 0 {
                    session.wake(&mut self.cx);
                }
                let id = session.channels().get(channel)?;
                self.cx.schedule(Task::Channel(id));
                channels[id].placement().lanes().for_each(|lane| self.cx.schedule(Task::Lane(lane)));
            }
            ActionKind::Slow(wait) => self.clients[client].session_mut().throttle(wait, &mut self.cx),
        }
        Some(())
    }

    fn close(&mut self, id: ClientId, reason: &CloseReason) {
        self.with_client(id, |client, env| client.close(reason, env));
    }

    fn give_up(&mut self, id: ClientId, reason: &CloseReason) {
        self.with_client(id, |client, env| client.give_up(reason, env));
    }
}
