//! A lane's unanswered requests, and what their answers show of the publishes sent before them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::frame::MethodId;
use crate::id::{ConsumerId, Time};
use crate::rabbitmq::{FLUSH_TIME, MESSAGE_COST, SHORT_FLUSH_TIME};

/// How long a publish without a confirm stays in doubt. Shorter costs slow publishers more frames.
const FENCE_AFTER: Duration = Duration::from_millis(500);
/// A busy lane is also fenced by volume, to see how far behind the broker is.
const FENCE_EVERY: u64 = 512 * 1024;
/// With this much unfenced, a neighbour's request would wait for some thousands of messages.
const FAR_BEHIND: u64 = 3 * FENCE_EVERY;
const FENCES_IN_FLIGHT: u64 = 4;

/// Whose request an answer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requester {
    /// channel.open, a replayed setting or a fence.
    Lane,
    Client,
    Attach(ConsumerId),
    Cancel(ConsumerId),
    /// A cancel, after which the consumer is to be attached again.
    Suspend(ConsumerId),
    Replay,
}

/// The publishes on a lane up to some moment.
#[derive(Clone, Copy, Default)]
struct Totals {
    count: u64,
    /// What they cost the broker.
    load: u64,
}

struct Request {
    answer: MethodId,
    requester: Requester,
    follows: Totals,
}

pub struct Pending {
    requests: VecDeque<Request>,
    /// Those of `requests` that are not the lane's own.
    asking: u32,
    sent: Totals,
    /// Those that the last request will fence.
    asked: Totals,
    /// Those that the broker is known to have handled.
    fenced: Totals,
    checked_load: u64,
    sent_at: Time,
    fenced_at: Time,
    next_fence: Time,
    /// A publish in flight could make the broker close the link.
    has_hazard: bool,
}

impl Default for Pending {
    fn default() -> Self {
        Self {
            requests: VecDeque::new(),
            asking: 0,
            sent: Totals::default(),
            asked: Totals::default(),
            fenced: Totals::default(),
            checked_load: 0,
            sent_at: Time::ZERO,
            fenced_at: Time::ZERO,
            next_fence: Time::MAX,
            has_hazard: false,
        }
    }
}

impl Pending {
    pub fn expect(&mut self, answer: MethodId, requester: Requester) {
        self.asked = self.sent;
        self.asking += u32::from(requester != Requester::Lane);
        self.requests.push_back(Request { answer, requester, follows: self.sent });
    }

    /// Matched by kind, because consume-ok and cancel-ok can be overtaken.
    pub fn take_answer(&mut self, answer: MethodId, now: Time) -> Option<Requester> {
        let answer = if answer == MethodId::BASIC_GET_EMPTY { MethodId::BASIC_GET_OK } else { answer };
        let at = self.requests.iter().position(|request| request.answer == answer)?;
        let request = self.requests.remove(at)?;
        self.asking -= u32::from(request.requester != Requester::Lane);
        crate::charge::shrink(&mut self.requests);
        if request.follows.count > self.fenced.count {
            (self.fenced, self.fenced_at) = (request.follows, now);
        }
        self.has_hazard &= self.unfenced() > 0;
        Some(request.requester)
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Anyone but the lane itself awaits an answer.
    pub fn is_asking(&self) -> bool {
        self.asking > 0
    }

    fn requesters(&self) -> impl Iterator<Item = Requester> {
        self.requests.iter().map(|request| request.requester)
    }

    pub fn answers(&self) -> impl Iterator<Item = MethodId> {
        self.requests.iter().map(|request| request.answer)
    }

    pub fn has_client_request(&self) -> bool {
        self.requesters().any(|requester| requester == Requester::Client)
    }

    /// The consumer whose basic.consume of our own awaits its answer.
    pub fn attaching(&self) -> Option<ConsumerId> {
        self.requesters().find_map(|requester| if let Requester::Attach(id) = requester { Some(id) } else { None })
    }

    #[inline]
    pub fn note_publishes(&mut self, count: u64, size: u64, is_hazard: bool, now: Time) {
        self.sent.count += count;
        self.sent.load += size + count * MESSAGE_COST;
        self.sent_at = now;
        self.has_hazard |= is_hazard;
    }

    pub fn note_all_confirmed(&mut self) {
        self.has_hazard = false;
    }

    /// Something of the client's is in flight that could make the broker close the link.
    pub fn may_have_provoked_error(&self) -> bool {
        self.has_hazard || self.has_client_request()
    }

    /// A recovery's request is in flight, and the broker's error is `about` its method. That was granted
    /// before, so nothing less makes it the cause.
    pub fn has_replayed(&self, about: MethodId) -> bool {
        let is_recovering = |requester| matches!(requester, Requester::Replay | Requester::Attach(_));
        self.requests.iter().any(|it| is_recovering(it.requester) && about.answer() == Some(it.answer))
    }

    pub fn published(&self) -> u64 {
        self.sent.count
    }

    #[inline]
    pub fn unfenced(&self) -> u64 {
        self.sent.count - self.fenced.count
    }

    /// No answer is coming that covers the last publish.
    pub fn needs_fence(&self) -> bool {
        self.sent.count > self.asked.count
    }

    /// True once for each `FENCE_EVERY` that no request has followed.
    #[inline]
    pub fn take_volume_check(&mut self) -> bool {
        let is_due = self.sent.load - self.asked.load.max(self.checked_load) >= FENCE_EVERY;
        if is_due {
            self.checked_load = self.sent.load;
        }
        is_due
    }

    /// Each answer wakes the worker, so the further behind the broker is, the fewer fences it is sent.
    pub fn needs_fence_by_volume(&self) -> bool {
        self.sent.load - self.asked.load >= (self.asked.load - self.fenced.load) / FENCES_IN_FLIGHT
    }

    #[inline]
    pub fn is_far_behind(&self) -> bool {
        self.sent.load - self.fenced.load >= FAR_BEHIND
    }

    /// Returns when the timer ends, unless it was running already.
    #[inline]
    pub fn start_fence_timer(&mut self, now: Time) -> Option<Time> {
        (self.next_fence == Time::MAX).then(|| {
            self.next_fence = now + FENCE_AFTER;
            self.next_fence
        })
    }

    /// True if it has just run out.
    pub fn expire_fence_timer(&mut self, now: Time) -> bool {
        let is_due = self.next_fence <= now;
        if is_due {
            self.next_fence = Time::MAX;
        }
        is_due
    }

    pub fn next_fence(&self) -> Time {
        self.next_fence
    }

    /// Several publishes that the broker may not have passed on to their queue yet.
    pub fn has_recent_burst(&self, now: Time) -> bool {
        // A broker that was slow or blocked has only just handled what was sent long ago.
        let flushed_at = (self.sent_at + FLUSH_TIME).max(self.fenced_at + SHORT_FLUSH_TIME);
        self.sent.count > 1 && (self.unfenced() > 0 || now < flushed_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn an_answer_fences_only_what_was_sent_before_its_request() {
        let mut pending = Pending::default();
        pending.note_publishes(1, 0, true, ms(0));
        pending.expect(MethodId::CHANNEL_FLOW_OK, Requester::Lane);
        assert!(!pending.needs_fence());
        pending.note_publishes(1, 0, false, ms(0));
        pending.expect(MethodId::BASIC_GET_OK, Requester::Replay);
        pending.take_answer(MethodId::CHANNEL_FLOW_OK, ms(1));
        assert!(pending.unfenced() == 1 && pending.may_have_provoked_error());
        assert_eq!(pending.take_answer(MethodId::BASIC_GET_EMPTY, ms(2)), Some(Requester::Replay));
        assert!(pending.unfenced() == 0 && !pending.may_have_provoked_error());
    }

    #[test]
    fn an_answer_that_was_overtaken_takes_no_fence_back() {
        let mut pending = Pending::default();
        pending.expect(MethodId::BASIC_CONSUME_OK, Requester::Client);
        pending.note_publishes(1, 0, false, ms(0));
        pending.expect(MethodId::CHANNEL_FLOW_OK, Requester::Lane);
        let answers = [MethodId::CHANNEL_FLOW_OK, MethodId::BASIC_CONSUME_OK, MethodId::BASIC_CONSUME_OK];
        let requesters = answers.map(|answer| pending.take_answer(answer, ms(1)));
        assert_eq!((requesters, pending.unfenced()), ([Some(Requester::Lane), Some(Requester::Client), None], 0));
    }

    #[test]
    fn a_burst_that_the_broker_handled_late_is_still_recent() {
        let mut pending = Pending::default();
        pending.note_publishes(1, 0, false, ms(0));
        assert!(!pending.has_recent_burst(ms(0)));
        pending.note_publishes(1, 0, false, ms(0));
        pending.expect(MethodId::CHANNEL_FLOW_OK, Requester::Lane);
        pending.take_answer(MethodId::CHANNEL_FLOW_OK, ms(9000));
        assert_eq!([9249, 9250].map(|now| pending.has_recent_burst(ms(now))), [true, false]);
    }

    #[test]
    fn a_flood_is_checked_at_a_steady_pace_and_fenced_ever_more_rarely_until_the_broker_answers() {
        let mut pending = Pending::default();
        let flood = |pending: &mut Pending, steps| {
            let step = |_: &_| {
                pending.note_publishes(1, FENCE_EVERY, false, ms(0));
                assert!(pending.take_volume_check() && !pending.take_volume_check());
                pending
                    .needs_fence_by_volume()
                    .then(|| pending.expect(MethodId::CHANNEL_FLOW_OK, Requester::Lane))
                    .is_some()
            };
            (0..steps).filter(step).count()
        };
        assert_eq!([flood(&mut pending, 5), flood(&mut pending, 95)], [5, 12]);
        while pending.take_answer(MethodId::CHANNEL_FLOW_OK, ms(0)).is_some() {}
        assert_eq!(flood(&mut pending, 1), 1);
    }
}
