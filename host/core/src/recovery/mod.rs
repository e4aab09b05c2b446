//! Holding a client through the loss of its link, and bringing back what it had.

mod errand;
mod loss;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::channel::Command;
use super::client::Notice;
use super::link::LinkState;
use super::policy::{Reply, Restoration};
use super::timers::Timer;
use super::{ClientId, Core, Policy, Shared, Time, Work};

pub use errand::Errand;

/// How long held publishes wait for other clients' queues and bindings, without which they are unroutable.
const TOPOLOGY_WAIT: Duration = Duration::from_millis(500);
/// Those clients may be on other workers, which do not tell this one.
const TOPOLOGY_POLL: Duration = Duration::from_millis(10);

/// Counts as a journal that has yet to be declared again, for as long as it exists.
struct PendingReplay(Arc<Shared>);

impl PendingReplay {
    fn new(shared: &Arc<Shared>) -> Self {
        shared.pending_replays.fetch_add(1, Relaxed);
        Self(shared.clone())
    }
}

impl Drop for PendingReplay {
    fn drop(&mut self) {
        self.0.pending_replays.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    AwaitingBroker,
    /// An errand declares the journal again.
    Replaying,
    /// Its channels run again, and attach their consumers first.
    Attaching,
}

pub struct Recovery {
    stage: Stage,
    since: Time,
    deadline: Time,
    /// What the client is told if the wait ends badly.
    pub reason: Reply,
    needs_replay: bool,
    pending_replay: Option<PendingReplay>,
    /// When its own journal was back.
    replayed_at: Option<Time>,
    /// Otherwise the core began it by itself, for a consumer that would not attach.
    by_policy: bool,
    pub consumers_lost: u32,
}

impl<P: Policy> Core<P> {
    /// Starts a recovery, or starts one again with its first deadline.
    fn hold(&mut self, id: ClientId, reason: &Reply, patience: Duration, by_policy: bool, needs_replay: bool) {
        let interrupted = self.cancel_errand(id);
        let deadline = self.after(patience.min(self.settings.limits.max_hold));
        let has_journal = self.census.clients[id].journal.is_some();
        let recovery = self.census.clients[id].recovery.get_or_insert_with(|| {
            self.shared.metrics.held_clients.inc();
            let (stage, since, reason) = (Stage::AwaitingBroker, self.now, reason.clone());
            Box::new(Recovery {
                stage,
                since,
                deadline,
                reason,
                needs_replay,
                pending_replay: None,
                replayed_at: None,
                by_policy,
                consumers_lost: 0,
            })
        });
        recovery.stage = Stage::AwaitingBroker;
        recovery.needs_replay |= needs_replay || interrupted;
        recovery.pending_replay = (recovery.needs_replay && has_journal).then(|| PendingReplay::new(&self.shared));
        recovery.replayed_at = None;
        recovery.by_policy |= by_policy;
        self.timers.arm(Timer::Client(id), recovery.deadline);
        self.wake(id);
    }

    /// Its channels must wait, because what they use may not exist yet.
    pub(super) fn is_rebuilding(&self, id: ClientId) -> bool {
        self.census.clients[id].recovery.as_ref().is_some_and(|recovery| recovery.stage != Stage::Attaching)
    }

    pub(super) fn advance_recovery(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        let (Some(recovery), Some(pool)) = (&mut client.recovery, client.pool) else { return };
        if self.now >= recovery.deadline {
            let notice = Notice::of(recovery.reason.clone());
            return self.give_up(id, &notice);
        }
        self.timers.arm(Timer::Client(id), recovery.deadline);
        match recovery.stage {
            Stage::AwaitingBroker if self.pools[pool].open_links == 0 && client.secret.is_none() => {
                self.wait_for_shared(id)
            }
            Stage::AwaitingBroker => {
                recovery.stage = Stage::Replaying;
                if std::mem::take(&mut recovery.needs_replay) {
                    self.start_replay(id);
                }
                self.work.push_back(Work::Client(id));
            }
            Stage::Replaying if client.errand.is_none() => {
                recovery.pending_replay = None;
                let patient = self.now < *recovery.replayed_at.get_or_insert(self.now) + TOPOLOGY_WAIT;
                if patient && self.shared.pending_replays.load(Relaxed) > 0 && self.has_waiting_publishes(id) {
                    return self.timers.arm(Timer::Client(id), self.now + TOPOLOGY_POLL);
                }
                self.census.clients[id].recovery.iter_mut().for_each(|recovery| recovery.stage = Stage::Attaching);
                self.wake(id);
            }
            Stage::Replaying => {}
            Stage::Attaching => self.finish_recovery(id),
        }
    }

    fn is_restored(&self, id: ClientId) -> bool {
        let client = &self.census.clients[id];
        let ready = |&(_, id): &(u16, _)| {
            let channel = &self.census.channels[id];
            let has_tried = channel.backlog.is_empty()
                || channel.lanes().next().is_some()
                || client.awaits_all_clear
                || self.is_held(id);
            channel.ending.releasing || (!channel.has_chores && !channel.busy && has_tried)
        };
        !client.wait.is_waiting()
            && client.private.is_none_or(|link| self.links[link].state == LinkState::Open)
            && client.secret.as_ref().is_none_or(|secret| secret.is_settled() || !client.is_present())
            && client.channels.iter().all(ready)
    }

    fn finish_recovery(&mut self, id: ClientId) {
        if !self.is_restored(id) {
            return;
        }
        let present = self.census.clients[id].is_present();
        let Some(recovery) = self.end_recovery(id, if present { "restored" } else { "left" }) else { return };
        let client = &mut self.census.clients[id];
        client.resumed_at = self.now;
        let pause = self.now - recovery.since;
        self.shared.metrics.waits.with_label_values(&["recovery"]).observe(pause.as_secs_f64());
        if present && recovery.by_policy {
            let consumers =
                client.channels.iter().map(|&(_, channel)| self.census.channels[channel].consumers.len() as u32).sum();
            self.policy.restored(&Restoration {
                client: &client.info,
                pause,
                consumers,
                consumers_lost: recovery.consumers_lost,
            });
        }
        self.tell_unblocked(id);
    }

    pub(super) fn end_recovery(&mut self, id: ClientId, outcome: &str) -> Option<Box<Recovery>> {
        self.cancel_errand(id);
        let recovery = self.census.clients[id].recovery.take()?;
        self.shared.metrics.held_clients.dec();
        self.shared.metrics.recoveries.with_label_values(&[outcome]).inc();
        Some(recovery)
    }

    fn has_waiting_publishes(&self, id: ClientId) -> bool {
        let mut channels = self.census.clients[id].channels.iter().map(|&(_, id)| &self.census.channels[id]);
        channels.any(|channel| channel.backlog.iter().any(|command| matches!(command, Command::Publish { .. })))
    }

    /// A client that has left gets nothing back. Its held publishes still wait for the broker, and
    /// for the queues and exchanges that would have outlived it.
    pub(super) fn stop_restoring(&mut self, id: ClientId) {
        if self.has_waiting_publishes(id) {
            return self.census.clients[id].journal.iter_mut().for_each(|journal| journal.abandon_own_queues());
        }
        self.cancel_errand(id);
        if let Some(recovery) = &mut self.census.clients[id].recovery {
            recovery.needs_replay = false;
        }
    }
}
