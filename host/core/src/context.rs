//! What every part of a worker's core may use: the time, the settings, the scheduler and the plugins.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use crate::cutover::{Rule, Watch};
use crate::history::Event;
use crate::id::{Task, Time};
use crate::loss_log::LossLog;
use crate::memory::{Budget, Growth};
use crate::metrics::{MessageCounts, Metrics};
use crate::policy::{Deferral, Hooks, Interests, Ticket};
use crate::settings::{Limits, Settings};
use crate::shared::Shared;
use crate::socket::Actions;
use crate::tap::Tap;
use crate::timers::Timers;
use crate::traffic::Meter;

/// It holds nothing of any client, channel or link. Only `Core` knows the policy's type.
pub struct Context<P: ?Sized = dyn Hooks> {
    pub now: Time,
    pub stopping: bool,
    pub settings: Arc<Settings>,
    pub shared: Arc<Shared>,
    pub actions: Actions,
    pub timers: Timers,
    pub budget: Budget,
    pub counts: MessageCounts,
    pub losses: LossLog,
    pub tap: Tap,
    pub meter: Meter,
    /// By vhost.
    pub(crate) cutovers: BTreeMap<String, Arc<Rule>>,
    pub(crate) watches: Vec<Watch>,
    pub interests: Interests,
    /// Rises with each change of the policy, from 1.
    pub policy_version: u32,
    /// A secret of this worker's.
    pub fingerprint_key: [u64; 4],
    /// The time since 1970 at which `now` was zero.
    pub epoch: Duration,
    /// For rewriting a method or a batch without allocating.
    pub scratch: Vec<u8>,
    ready: VecDeque<Task>,
    /// The rest of long work.
    deferred: VecDeque<Task>,
    pub policy: P,
}

impl<P: Hooks> Context<P> {
    pub fn new(settings: Arc<Settings>, shared: Arc<Shared>, policy: P) -> Self {
        Self {
            now: Time::ZERO,
            stopping: false,
            budget: Budget::new(shared.memory.clone(), &shared.metrics, &settings.limits),
            meter: Meter::new(shared.traffic.clone()),
            cutovers: BTreeMap::new(),
            watches: Vec::new(),
            settings,
            shared,
            actions: Actions::new(),
            timers: Timers::default(),
            counts: MessageCounts::default(),
            losses: LossLog::default(),
            tap: Tap::default(),
            interests: policy.interests(),
            policy_version: 1,
            fingerprint_key: [0, 1, 2, 3].map(|part| RandomState::new().hash_one(part)),
            epoch: Duration::ZERO,
            scratch: Vec::new(),
            ready: VecDeque::new(),
            deferred: VecDeque::new(),
            policy,
        }
    }
}

impl<P: ?Sized> Context<P> {
    /// Has the task run before the present call into the core returns or, if there is much to do, in a turn soon after.
    #[inline]
    pub fn schedule(&mut self, task: Task) {
        crate::steps::count(1);
        self.ready.push_back(task);
    }

    #[inline]
    pub fn next_task(&mut self) -> Option<Task> {
        self.ready.pop_front()
    }

    pub fn defer_tasks(&mut self) {
        self.deferred.append(&mut self.ready);
    }

    #[inline]
    pub fn has_deferred_tasks(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Takes up a part, with room for what that leads to.
    pub fn resume_deferred_tasks(&mut self) {
        let count = self.deferred.len().min(self.limits().tasks_at_once.div_ceil(4));
        self.ready.extend(self.deferred.drain(..count));
    }

    #[cfg(test)]
    pub fn has_tasks(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Gives back the room that a burst has left in its queues.
    pub fn shrink(&mut self) {
        crate::charge::shrink(&mut self.ready);
        crate::charge::shrink(&mut self.deferred);
        crate::charge::shrink(&mut self.actions);
        self.timers.shrink();
    }

    pub fn after(&self, wait: Duration) -> Time {
        self.now.saturating_add(wait)
    }

    /// The end of a wait that a plugin has asked for.
    pub fn after_hold(&self, wait: Duration) -> Time {
        self.after(wait.min(self.limits().max_hold))
    }

    pub(crate) fn defer(&self, ticket: Ticket) -> Box<Deferral> {
        Deferral::new(ticket, self.now, self.limits().max_hold)
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    #[inline]
    pub fn has_memory_for(&self, growth: Growth) -> bool {
        self.budget.levels().admits(growth)
    }

    #[cold]
    pub fn record(&self, event: Event) {
        self.shared.history.record(event, self.epoch + self.now);
    }

    pub fn flush_losses(&mut self) {
        self.losses.flush().into_iter().for_each(|event| self.record(event));
    }

    pub fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }
}
