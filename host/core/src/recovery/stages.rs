//! One client's way back: wait for a broker, replay the journal, attach the consumers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::id::{ChannelId, Time};
use crate::policy::{ClientInfo, Reply, Restoration};
use crate::rabbitmq::replies;
use crate::shared::Shared;

/// How long held publishes wait for other clients' queues and bindings, without which they are unroutable.
const TOPOLOGY_WAIT: Duration = Duration::from_millis(500);
/// Those clients may be on other workers, which do not tell this one.
const TOPOLOGY_POLL: Duration = Duration::from_millis(10);

/// After longer than this without a broker, a planned move is an outage like any other.
const MOVED_WITHIN: Duration = Duration::from_secs(5);
/// For what a client has written while it was not being read.
const LAST_CALL: Duration = Duration::from_millis(250);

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
    AwaitingBroker {
        needs_replay: bool,
    },
    Replaying,
    /// Its own journal is back. Its publishes wait for other clients' until this time.
    AwaitingOthers(Time),
    /// Its channels run again, and attach their consumers first.
    Attaching,
}

/// What a recovery needs to know to take its next step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Situation {
    /// Its pool has an open link, or it dials with a secret of its own.
    pub can_dial: bool,
    pub is_replaying: bool,
    /// Publishes wait in its channels.
    pub has_publishes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    GiveUp(Reply),
    WaitForBroker,
    StartReplay,
    /// There is nothing to replay: ask again.
    Continue,
    WaitForReplay,
    WaitUntil(Time),
    WakeChannels,
    /// End it once the channels have all that they had.
    Finish,
}

pub struct Recovery {
    shared: Arc<Shared>,
    stage: Stage,
    since: Time,
    deadline: Time,
    /// Until when a lock may be a lost link's own, if any was lost.
    unlocked_at: Option<Time>,
    not_before: Time,
    /// When a close or cancel of the client's must have had its answer.
    answer_due: Option<Time>,
    /// The channels on which it has sent one, any of which may have been answered since.
    ending: BTreeSet<ChannelId>,
    /// The client has been closed, and the recovery goes on for its publishes.
    only_keeps_publishes: bool,
    is_reading_last: bool,
    /// It is nothing but a move to another node.
    is_move: bool,
    /// What the client is told if the wait ends badly.
    reason: Reply,
    pending_replay: Option<PendingReplay>,
    /// Otherwise the core began it by itself, for a consumer that would not attach or after a possible restart.
    by_policy: bool,
    consumers_lost: u32,
}

impl Recovery {
    pub fn new(reason: Reply, now: Time, deadline: Time, shared: Arc<Shared>) -> Self {
        shared.metrics.held_clients.inc();
        let stage = Stage::AwaitingBroker { needs_replay: false };
        Self {
            shared,
            stage,
            since: now,
            deadline,
            unlocked_at: None,
            not_before: Time::ZERO,
            answer_due: None,
            ending: BTreeSet::new(),
            only_keeps_publishes: false,
            is_reading_last: false,
            is_move: false,
            reason,
            pending_replay: None,
            by_policy: false,
            consumers_lost: 0,
        }
    }

    /// Goes back to the first stage, and keeps the first deadline.
    pub fn restart(&mut self, needs_replay: bool, has_journal: bool, by_policy: bool) {
        let needs_replay = needs_replay || self.stage == Stage::AwaitingBroker { needs_replay: true };
        self.stage = Stage::AwaitingBroker { needs_replay };
        self.pending_replay = (needs_replay && has_journal).then(|| PendingReplay::new(&self.shared));
        self.by_policy |= by_policy;
        self.is_move = false;
    }

    pub fn note_move(&mut self) {
        self.is_move = true;
    }

    /// Declaring those again could only bring back what an operator has since changed.
    pub fn trusts_durable(&self, now: Time) -> bool {
        self.is_move && self.is_young(now)
    }

    /// It has taken no longer than a planned move may.
    pub fn is_young(&self, now: Time) -> bool {
        now < self.since + MOVED_WITHIN
    }

    /// Nothing is declared or attached before then.
    pub fn put_off(&mut self, until: Time) {
        self.not_before = until;
    }

    /// For a client that has left.
    pub fn skip_replay(&mut self) {
        if let Stage::AwaitingBroker { needs_replay } = &mut self.stage {
            *needs_replay = false;
        }
    }

    /// Its channels must wait, because what they use may not exist yet.
    pub fn is_rebuilding(&self) -> bool {
        self.stage != Stage::Attaching
    }

    pub fn awaits_broker(&self) -> bool {
        matches!(self.stage, Stage::AwaitingBroker { .. })
    }

    /// Only then does `Situation::has_publishes` matter, which is costly to find.
    pub fn may_wait_for_others(&self) -> bool {
        matches!(self.stage, Stage::Replaying | Stage::AwaitingOthers(_))
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    pub fn note_loss(&mut self, unlocked_at: Time) {
        self.unlocked_at = self.unlocked_at.max(Some(unlocked_at));
    }

    /// For trying again what the broker has refused so. Whoever has lost a lock to another is to hear of it soon.
    pub fn deadline_for(&self, refusal: &Reply) -> Time {
        self.unlocked_at.filter(|_| replies::is_lock(refusal)).map_or(self.deadline, |at| at.min(self.deadline))
    }

    /// When `advance` or `take_overdue_answer` next has something to say by the clock alone.
    pub fn next_deadline(&self) -> Time {
        self.deadline.min(self.answer_due.unwrap_or(Time::MAX))
    }

    /// The client has sent a close or a cancel. Only an outage keeps those waiting for long.
    pub fn owe_answer_by(&mut self, at: Time, is_first: bool) {
        if self.by_policy && !self.only_keeps_publishes {
            self.answer_due = self.answer_due.filter(|_| !is_first).or(Some(at));
        }
    }

    pub fn note_ending(&mut self, channels: impl IntoIterator<Item = ChannelId>) {
        self.ending.extend(channels);
    }

    /// Whether any of the channels that were noted still `is_ending`.
    pub fn any_is_ending(&mut self, is_ending: impl Fn(ChannelId) -> bool) -> bool {
        while self.ending.first().is_some_and(|&channel| !is_ending(channel)) {
            self.ending.pop_first();
        }
        !self.ending.is_empty()
    }

    /// True once, when the time for that answer is up.
    pub fn take_overdue_answer(&mut self, now: Time) -> bool {
        self.answer_due.take_if(|due| *due <= now).is_some()
    }

    /// Goes on without its client, until `max_hold` after its start. False if that time has come.
    pub fn keep_publishes(&mut self, max_hold: Duration, now: Time) -> bool {
        (self.only_keeps_publishes, self.answer_due) = (true, None);
        self.deadline = self.since.saturating_add(max_hold);
        now < self.deadline
    }

    /// Its time is up, and the client takes for sent what is still in its socket. True, once, if that is read first.
    pub fn read_last(&mut self, now: Time) -> bool {
        let is_first = !std::mem::replace(&mut self.is_reading_last, true);
        if is_first {
            self.deadline = now + LAST_CALL;
        }
        is_first
    }

    #[inline]
    pub fn is_reading_last(&self) -> bool {
        self.is_reading_last
    }

    pub fn only_keeps_publishes(&self) -> bool {
        self.only_keeps_publishes
    }

    pub fn reason(&self) -> &Reply {
        &self.reason
    }

    pub fn note_lost_consumer(&mut self) {
        self.consumers_lost += 1;
    }

    pub fn advance(&mut self, situation: Situation, now: Time) -> Next {
        if now >= self.deadline {
            return Next::GiveUp(self.reason.clone());
        }
        if self.stage == Stage::Replaying && !situation.is_replaying {
            (self.stage, self.pending_replay) = (Stage::AwaitingOthers(now + TOPOLOGY_WAIT), None);
        }
        match self.stage {
            Stage::AwaitingBroker { .. } if !situation.can_dial => Next::WaitForBroker,
            Stage::AwaitingBroker { .. } if now < self.not_before => Next::WaitUntil(self.not_before),
            Stage::AwaitingBroker { needs_replay } => {
                self.stage = Stage::Replaying;
                if needs_replay { Next::StartReplay } else { Next::Continue }
            }
            Stage::Replaying => Next::WaitForReplay,
            Stage::AwaitingOthers(until)
                if now < until && self.shared.pending_replays.load(Relaxed) > 0 && situation.has_publishes =>
            {
                Next::WaitUntil(now + TOPOLOGY_POLL)
            }
            Stage::AwaitingOthers(_) => {
                self.stage = Stage::Attaching;
                Next::WakeChannels
            }
            Stage::Attaching => Next::Finish,
        }
    }

    pub fn duration(&self, now: Time) -> Duration {
        now - self.since
    }

    /// What the policy is told at the end, if it asked for this recovery.
    pub fn report<'a>(&self, client: &'a Arc<ClientInfo>, consumers: u32, now: Time) -> Option<Restoration<'a>> {
        let (pause, consumers_lost) = (self.duration(now), self.consumers_lost);
        self.by_policy.then_some(Restoration { client, pause, consumers, consumers_lost })
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        self.shared.metrics.held_clients.dec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ms, shared};

    const UP: Situation = Situation { can_dial: true, is_replaying: false, has_publishes: false };

    fn held(needs_replay: bool, shared: &Arc<Shared>) -> Recovery {
        let mut recovery = Recovery::new(Reply::new(320, "lost"), ms(0), ms(60_000), shared.clone());
        recovery.restart(needs_replay, true, true);
        recovery
    }

    #[test]
    fn channels_wait_for_the_broker_and_then_for_the_journal() {
        let mut recovery = held(true, &shared());
        for (situation, next) in [
            (Situation::default(), Next::WaitForBroker),
            (UP, Next::StartReplay),
            (Situation { is_replaying: true, ..UP }, Next::WaitForReplay),
            (UP, Next::WakeChannels),
        ] {
            assert!(recovery.is_rebuilding());
            assert_eq!(recovery.advance(situation, ms(1)), next);
        }
        assert_eq!((recovery.is_rebuilding(), recovery.advance(UP, ms(1))), (false, Next::Finish));
    }

    #[test]
    fn one_that_is_put_off_waits_whether_or_not_it_has_a_replay() {
        for (needs_replay, next) in [(true, Next::StartReplay), (false, Next::Continue)] {
            let mut recovery = held(needs_replay, &shared());
            recovery.put_off(ms(1000));
            assert_eq!([999, 1000].map(|now| recovery.advance(UP, ms(now))), [Next::WaitUntil(ms(1000)), next]);
        }
    }

    #[test]
    fn a_second_loss_keeps_the_first_deadline_and_a_replay_that_was_due() {
        let mut recovery = held(true, &shared());
        recovery.restart(false, true, true);
        assert_eq!(recovery.advance(UP, ms(59_999)), Next::StartReplay);
        assert_eq!(recovery.advance(UP, ms(60_000)), Next::GiveUp(Reply::new(320, "lost")));
    }

    #[test]
    fn publishes_wait_briefly_for_other_clients_journals() {
        let (shared, publishing) = (shared(), Situation { has_publishes: true, ..UP });
        let other = held(true, &shared);
        let [mut patient, mut overdue, mut idle] = [(); 3].map(|()| held(false, &shared));
        for recovery in [&mut patient, &mut overdue, &mut idle] {
            assert_eq!(recovery.advance(UP, ms(0)), Next::Continue);
            assert_eq!(recovery.advance(publishing, ms(0)), Next::WaitUntil(TOPOLOGY_POLL));
        }
        assert_eq!(idle.advance(UP, ms(1)), Next::WakeChannels);
        assert_eq!(overdue.advance(publishing, TOPOLOGY_WAIT), Next::WakeChannels);
        drop(other);
        assert_eq!(patient.advance(publishing, ms(1)), Next::WakeChannels);
        assert_eq!(shared.metrics.held_clients.get(), 3);
    }

    #[test]
    fn the_policy_hears_only_of_a_recovery_that_it_asked_for() {
        let (mut recovery, client) = (Recovery::new(Reply::new(404, ""), ms(1), ms(9), shared()), Arc::default());
        recovery.restart(true, false, false);
        recovery.note_lost_consumer();
        assert!(recovery.report(&client, 0, ms(5)).is_none());
        recovery.restart(true, false, true);
        assert_eq!(recovery.report(&client, 0, ms(5)).map(|it| (it.pause, it.consumers_lost)), Some((ms(4), 1)));
    }
}
