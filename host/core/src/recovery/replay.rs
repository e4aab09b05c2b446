//! The proxy's own requests for a client. They have a lane of their own, so a refusal closes no channel.

use std::collections::{BTreeSet, VecDeque};

use crate::charge::{self, StateCharge};

use super::retry;
use crate::id::{ChannelId, ConsumerId, LaneId, Name, Time};
use crate::journal::{Entry, Journal};
use crate::policy::Reply;
use crate::rabbitmq::replies;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Declare(Entry),
    /// A passive declare of a consumer's queue.
    FindQueue(ChannelId, ConsumerId),
    /// The same for a held consumer, whose queue may have been half created or half deleted the first time.
    FindQueueAgain(ChannelId, ConsumerId),
    /// A passive declare of a queue that only its own client can reach, to learn how many messages it has.
    Count(Name),
}

impl Step {
    fn weight(&self) -> usize {
        size_of::<Self>() + if let Self::Declare(entry) = self { entry.weight() } else { 0 }
    }
}

/// What follows from the broker's refusal of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    GoOn,
    /// An earlier step may have found a queue that has been deleted since, so all are done again.
    StartOver,
    /// With the time since which it has failed.
    GiveUp(Step, Time),
}

/// The default one serves a plugin that resubscribes consumers, and tries each step once.
#[derive(Default)]
pub struct Replay {
    lane: Option<LaneId>,
    steps: VecDeque<Step>,
    /// Each becomes a step at its time, and holds up no other until then.
    second_looks: BTreeSet<(Time, ChannelId, ConsumerId)>,
    /// The consumers of those steps and second looks that were added one by one.
    added: BTreeSet<ConsumerId>,
    charge: StateCharge,
    in_flight: bool,
    not_before: Time,
    is_recovery: bool,
    /// A lane has ended under one of its steps.
    has_lost_lane: bool,
    /// Since when a step has been failing, and how many steps were left at it. After a step is
    /// given up there is no count, and the next failure inherits the time.
    failing: Option<(Time, Option<usize>)>,
}

impl Replay {
    pub fn for_recovery(steps: VecDeque<Step>, not_before: Time) -> Self {
        let mut replay = Self { not_before, is_recovery: true, ..Self::default() };
        replay.start_over(steps);
        replay
    }

    pub fn count(&mut self, queues: impl Iterator<Item = Name>) {
        queues.for_each(|queue| self.push(Step::Count(queue)));
    }

    /// It does nothing but look for the queues of held consumers.
    pub fn only_resubscribes(&self) -> bool {
        !self.is_recovery && self.steps.len() + self.second_looks.len() == self.added.len()
    }

    pub fn weight(&self) -> usize {
        self.steps.iter().map(Step::weight).sum::<usize>() + self.second_looks.len() * size_of::<Step>()
    }

    fn push(&mut self, step: Step) {
        self.charge.add(step.weight());
        self.steps.push_back(step);
    }

    fn pop(&mut self) -> Option<Step> {
        let step = self.steps.pop_front()?;
        self.charge.remove(step.weight());
        charge::shrink(&mut self.steps);
        if let Step::FindQueue(_, consumer) | Step::FindQueueAgain(_, consumer) = step {
            self.added.remove(&consumer);
        }
        Some(step)
    }

    pub fn is_recovery(&self) -> bool {
        self.is_recovery
    }

    /// Looks for the consumer's queue, unless that is yet to be done.
    pub fn find_queue(&mut self, channel: ChannelId, consumer: ConsumerId) {
        if self.added.insert(consumer) {
            self.push(Step::FindQueue(channel, consumer));
        }
    }

    pub fn find_queue_again(&mut self, channel: ChannelId, consumer: ConsumerId, at: Time) {
        if self.added.insert(consumer) {
            self.charge.add(Step::FindQueueAgain(channel, consumer).weight());
            self.second_looks.insert((at, channel, consumer));
        }
    }

    /// Makes steps of the second looks that are due, and says when the next one is.
    pub fn queue_second_looks(&mut self, now: Time) -> Option<Time> {
        while let Some(&(at, channel, consumer)) = self.second_looks.first() {
            if at > now {
                return Some(at);
            }
            self.second_looks.pop_first();
            self.steps.push_back(Step::FindQueueAgain(channel, consumer));
        }
        None
    }

    pub fn start_over(&mut self, steps: VecDeque<Step>) {
        self.steps = steps;
        self.charge.set(self.weight());
    }

    pub fn lane(&self) -> Option<LaneId> {
        self.lane
    }

    /// The step in flight is sent again on the next lane.
    pub fn forget_lane(&mut self, lane: LaneId) {
        if self.lane == Some(lane) {
            self.has_lost_lane |= self.in_flight;
            (self.lane, self.in_flight) = (None, false);
        }
    }

    /// The step that `advance` has come to, unless it is to be tried where its failure touches no other client.
    pub fn unsuspected_step(&self) -> Option<&Step> {
        self.steps.front().filter(|_| !self.has_lost_lane)
    }

    /// When the next step may be sent. None while one is in flight.
    pub fn ready_at(&self) -> Option<Time> {
        (!self.in_flight).then_some(self.not_before)
    }

    /// Drops the steps that have become pointless, and returns the request of the next. None at the end.
    pub fn advance(&mut self, request_for: impl Fn(&Step) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
        loop {
            if let Some(request) = request_for(self.steps.front()?) {
                return Some(request);
            }
            self.pop();
        }
    }

    pub fn sent_on(&mut self, lane: LaneId) {
        (self.lane, self.in_flight) = (Some(lane), true);
    }

    pub fn step_in_flight(&self) -> Option<&Step> {
        self.steps.front().filter(|_| self.in_flight)
    }

    /// Returns the step that is done.
    pub fn answered(&mut self) -> Option<Step> {
        self.in_flight = false;
        self.pop()
    }

    /// `deadline` is the recovery's.
    pub fn refused(&mut self, reply: &Reply, journal: Option<&mut Journal>, now: Time, deadline: Time) -> Refusal {
        if !self.in_flight {
            return Refusal::GoOn;
        }
        if !self.is_recovery {
            self.pop();
            return Refusal::GoOn;
        }
        // It is there, on a node that is away.
        if let (Some(Step::Declare(entry)), Some(journal)) = (self.steps.front(), &journal)
            && journal.is_durable(entry)
            && replies::is_queue_away(reply)
        {
            self.pop();
            return Refusal::GoOn;
        }
        // The step stays, and now asks for a new queue.
        if let (Some(Step::Declare(Entry::Queue(name))), Some(journal)) = (self.steps.front(), journal)
            && journal.lose_server_named(name)
        {
            return Refusal::GoOn;
        }
        let left = self.steps.len();
        let since = self.failing.filter(|(_, at)| at.is_none_or(|at| at == left)).map_or(now, |(since, _)| since);
        if retry::is_worthwhile(reply, since, now, deadline) {
            (self.failing, self.not_before) = (Some((since, Some(left))), retry::next_try(since, now));
            return Refusal::StartOver;
        }
        self.failing = Some((since, None));
        self.pop().map_or(Refusal::GoOn, |step| Refusal::GiveUp(step, since))
    }

    /// For a step that is not to be given up after all.
    pub fn try_again(&mut self, steps: VecDeque<Step>, failing_since: Time, now: Time) {
        self.start_over(steps);
        self.not_before = retry::next_try(failing_since, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, ms};

    fn exchange(name: &str) -> Step {
        Step::Declare(Entry::Exchange(name.as_bytes().into()))
    }

    fn refuse(replay: &mut Replay, code: u16, now: u64) -> Refusal {
        replay.sent_on(id(1));
        let refusal = replay.refused(&Reply::new(code, "no exchange"), None, ms(now), ms(100_000));
        replay.forget_lane(id(1));
        refusal
    }

    #[test]
    fn one_step_is_in_flight_and_is_sent_again_if_its_lane_ends() {
        let mut replay = Replay::for_recovery([exchange("gone"), exchange("a")].into(), ms(5));
        assert_eq!(replay.advance(|step| (*step == exchange("a")).then(|| vec![1])), Some(vec![1]));
        replay.sent_on(id(1));
        replay.forget_lane(id(2));
        assert_eq!(replay.ready_at(), None);
        replay.forget_lane(id(1));
        assert_eq!((replay.ready_at(), replay.answered()), (Some(ms(5)), Some(exchange("a"))));
        assert_eq!(replay.advance(|_| Some(vec![1])), None);
    }

    #[test]
    fn a_step_is_given_up_in_time_and_the_next_does_not_wait_again() {
        let mut replay = Replay::for_recovery([exchange("a"), exchange("b")].into(), ms(0));
        assert_eq!((refuse(&mut replay, 404, 0), replay.ready_at()), (Refusal::StartOver, Some(ms(25))));
        assert_eq!((refuse(&mut replay, 404, 1999), replay.ready_at()), (Refusal::StartOver, Some(ms(2499))));
        assert_eq!(refuse(&mut replay, 404, 2000), Refusal::GiveUp(exchange("a"), ms(0)));
        assert_eq!(refuse(&mut replay, 404, 2001), Refusal::GiveUp(exchange("b"), ms(0)));
    }

    #[test]
    fn a_lock_is_waited_out_until_the_recovery_is_short_of_time() {
        let mut replay = Replay::for_recovery([exchange("a")].into(), ms(0));
        assert_eq!([60_000, 98_999].map(|now| refuse(&mut replay, 405, now)), [Refusal::StartOver, Refusal::StartOver]);
        assert_eq!(refuse(&mut replay, 405, 99_000), Refusal::GiveUp(exchange("a"), ms(60_000)));
    }

    #[test]
    fn outside_a_recovery_each_step_is_tried_once() {
        let mut replay = Replay::default();
        (0..2).for_each(|_| replay.find_queue(crate::testing::id(1), ConsumerId::after(0)));
        assert_eq!((refuse(&mut replay, 405, 0), replay.answered()), (Refusal::GoOn, None));
    }

    #[test]
    fn each_second_look_waits_for_its_own_time_and_stands_for_further_first_ones() {
        let (mut replay, [patient, hurried]) = (Replay::default(), [0, 1].map(ConsumerId::after));
        replay.find_queue_again(id(1), patient, ms(1000));
        replay.find_queue_again(id(1), hurried, ms(300));
        replay.find_queue(id(1), patient);
        assert_eq!((replay.queue_second_looks(ms(299)), replay.answered()), (Some(ms(300)), None));
        for (now, next, consumer) in [(300, Some(ms(1000)), hurried), (1000, None, patient)] {
            assert_eq!(replay.queue_second_looks(ms(now)), next);
            assert_eq!([replay.answered(), replay.answered()], [Some(Step::FindQueueAgain(id(1), consumer)), None]);
        }
    }

    #[test]
    fn a_count_does_not_wait_for_a_second_look() {
        let (mut replay, queue) = (Replay::default(), Name::from(&b"q"[..]));
        replay.find_queue_again(id(1), ConsumerId::after(0), ms(900));
        replay.count([queue.clone()].into_iter());
        assert!(!replay.only_resubscribes());
        assert_eq!((replay.answered(), replay.only_resubscribes()), (Some(Step::Count(queue)), true));
    }
}
