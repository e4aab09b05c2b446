//! The proxy's own requests for a client. They have a lane of their own, so a refusal closes no channel.

use std::collections::VecDeque;

use super::retry;
use crate::id::{ChannelId, ConsumerId, LaneId, Time};
use crate::journal::{Entry, Journal};
use crate::policy::Reply;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Declare(Entry),
    /// A passive declare of a consumer's queue.
    FindQueue(ChannelId, ConsumerId),
}

/// What follows from the broker's refusal of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    GoOn,
    /// An earlier step may have found a queue that has been deleted since, so all are done again.
    StartOver,
    GiveUp(Step),
}

/// The default one serves a plugin that resubscribes consumers, and tries each step once.
#[derive(Default)]
pub struct Replay {
    lane: Option<LaneId>,
    steps: VecDeque<Step>,
    in_flight: bool,
    not_before: Time,
    is_recovery: bool,
    /// Since when a step has been failing, and how many steps were left at it. After a step is
    /// given up there is no count, and the next failure inherits the time.
    failing: Option<(Time, Option<usize>)>,
}

impl Replay {
    pub fn for_recovery(steps: VecDeque<Step>, not_before: Time) -> Self {
        Self { steps, not_before, is_recovery: true, ..Self::default() }
    }

    pub fn is_recovery(&self) -> bool {
        self.is_recovery
    }

    pub fn add(&mut self, step: Step) {
        if !self.steps.contains(&step) {
            self.steps.push_back(step);
        }
    }

    pub fn start_over(&mut self, steps: VecDeque<Step>) {
        self.steps = steps;
    }

    pub fn lane(&self) -> Option<LaneId> {
        self.lane
    }

    /// The step in flight is sent again on the next lane.
    pub fn forget_lane(&mut self, lane: LaneId) {
        if self.lane == Some(lane) {
            (self.lane, self.in_flight) = (None, false);
        }
    }

    /// When the next step may be sent. None while one is in flight.
    pub fn ready_at(&self) -> Option<Time> {
        (!self.in_flight).then_some(self.not_before)
    }

    /// Drops the steps that have become pointless, and returns the request of the next. None at the end.
    pub fn next_request(&mut self, request_for: impl Fn(&Step) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
        loop {
            if let Some(request) = request_for(self.steps.front()?) {
                return Some(request);
            }
            self.steps.pop_front();
        }
    }

    pub fn sent_on(&mut self, lane: LaneId) {
        (self.lane, self.in_flight) = (Some(lane), true);
    }

    /// Returns the step that is done.
    pub fn answered(&mut self) -> Option<Step> {
        self.in_flight = false;
        self.steps.pop_front()
    }

    /// `deadline` is the recovery's.
    pub fn refused(&mut self, reply: &Reply, journal: Option<&mut Journal>, now: Time, deadline: Time) -> Refusal {
        if !self.in_flight {
            return Refusal::GoOn;
        }
        if !self.is_recovery {
            self.steps.pop_front();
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
        self.steps.pop_front().map_or(Refusal::GoOn, Refusal::GiveUp)
    }
}
