//! A channel's consumers, and the requests that bring the broker's view of them in line with the client's.

use std::collections::{BTreeMap, BTreeSet};

use crate::id::Time;

use super::consumer::{Consumer, ConsumerState, Stream};
use super::env::Env;
use super::hold::Hold;
use super::holders::Holders;
use crate::close_reason::Checked;
use crate::frame::Method;
use crate::history::{Event, Kind};
use crate::id::{ConsumerId, LaneId, Name};

use crate::link::Requester;
use crate::loss_log::Lost;
use crate::policy::CancelEvent;
use crate::rabbitmq::qos::Qos;
use crate::rabbitmq::{self, errors, hazards};

const MOST_CONSUMERS: usize = 65_536;

/// What the broker has to be asked for next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Attach(ConsumerId),
    Cancel(ConsumerId),
    FreeTags,
}

#[derive(Default)]
pub struct Consumers {
    by_id: BTreeMap<ConsumerId, Box<Consumer>>,
    by_tag: BTreeMap<Name, ConsumerId>,
    holders: Holders,
    /// How many are `Consumer::is_sole`.
    sole: u32,
    /// Of consumers that the broker has cancelled. They wait for a request in flight, which may be a commit.
    tags_to_free: Vec<Name>,
    /// For the consumers that start from now on.
    qos: Qos,
    /// Consumers that had a change due, by its rank. Any may have had it made since.
    due: BTreeSet<(u8, ConsumerId)>,
    /// When held consumers are given up.
    held_until: BTreeSet<(Time, ConsumerId)>,
    /// False only if none reads a stream.
    may_read_stream: bool,
    has_read_stream: bool,
    /// Some consumer may have to be attached or cancelled.
    has_changes: bool,
    /// A consume or cancel of our own awaits its answer.
    awaits_answer: bool,
}

/// With its rank. A failed attach closes the lane, so those that have failed go first, before others hold deliveries.
fn due_change(id: ConsumerId, consumer: &Consumer) -> Option<(u8, Change)> {
    match consumer.state() {
        ConsumerState::Reaping | ConsumerState::Stopping => Some((0, Change::Cancel(id))),
        ConsumerState::Detached => Some((1 + u8::from(consumer.failing_since().is_none()), Change::Attach(id))),
        ConsumerState::Live | ConsumerState::Full | ConsumerState::Held(_) => None,
    }
}

crate::lazy::impl_empty!(Consumers);

impl Consumers {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    #[inline]
    pub fn qos(&self) -> Qos {
        self.qos
    }

    pub fn qos_mut(&mut self) -> &mut Qos {
        &mut self.qos
    }

    /// Deliveries and answers outlive their consumer, so any id may find none.
    #[inline]
    pub fn get(&self, id: ConsumerId) -> Option<&Consumer> {
        crate::steps::count(1);
        self.by_id.get(&id).map(|consumer| &**consumer)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConsumerId) -> Option<&mut Consumer> {
        self.by_id.get_mut(&id).map(|consumer| &mut **consumer)
    }

    pub fn state(&self, id: ConsumerId) -> Option<ConsumerState> {
        self.get(id).map(Consumer::state)
    }

    #[inline]
    pub fn find(&self, tag: &[u8]) -> Option<ConsumerId> {
        self.by_tag.get(tag).copied()
    }

    /// In order of tag.
    pub fn iter(&self) -> impl Iterator<Item = (ConsumerId, &Consumer)> {
        self.by_tag.values().filter_map(|&id| Some((id, self.get(id)?)))
    }

    pub fn ids(&self) -> Vec<ConsumerId> {
        self.by_tag.values().copied().collect()
    }

    /// For a closing lane: the tags to cancel if it lingers, and whether it has other consumers at the broker.
    pub fn to_cancel_before_close(&self) -> (Vec<Name>, bool) {
        let is_attached = |it: &&Consumer| {
            !matches!(it.state(), ConsumerState::Detached | ConsumerState::Full | ConsumerState::Held(_))
        };
        let attached = || self.iter().map(|(_, consumer)| consumer).filter(is_attached);
        let tags = attached().filter(|it| !it.must_end_with_its_channel()).map(|it| it.tag().into()).collect();
        (tags, attached().any(Consumer::must_end_with_its_channel))
    }

    #[inline]
    pub fn has_sole(&self) -> bool {
        self.sole > 0
    }

    pub fn any_reads_stream(&mut self) -> bool {
        self.may_read_stream = self.may_read_stream && self.iter().any(|(_, it)| it.stream() != Stream::No);
        self.may_read_stream
    }

    /// After a delivery has shown what one of them reads.
    #[inline]
    pub fn note_stream(&mut self, stream: Stream) {
        self.may_read_stream |= stream != Stream::No;
        self.has_read_stream |= self.may_read_stream;
    }

    /// The client may hold a stream's deliveries for longer than their consumer lasts.
    pub fn has_read_stream(&self) -> bool {
        self.has_read_stream
    }

    pub fn weight(&self) -> usize {
        self.by_id.values().map(|consumer| consumer.weight()).sum::<usize>() + self.holders.weight()
    }

    /// The broker would close the connection over these.
    pub fn check(&self, request: Method) -> Checked {
        match request {
            Method::BasicConsume { tag, .. } if self.by_tag.contains_key(tag) => Err(errors::consumer_tag_in_use(tag)),
            Method::BasicConsume { .. } if self.len() >= MOST_CONSUMERS => {
                Err(errors::too_many_consumers(MOST_CONSUMERS))
            }

            _ => Ok(()),
        }
    }

    /// The broker has granted a basic.consume.
    pub fn add(&mut self, request: Method, tag: &[u8], env: &mut Env) {
        self.find(tag).and_then(|same_tag| self.remove(same_tag, env));
        let traits = env.session.queue_traits(request.queue().unwrap_or_default(), env.cx);
        let Some(mut consumer) = Consumer::new(request, tag, self.qos, traits, env.cx.now) else { return };
        env.session.journal_mut().into_iter().for_each(|journal| journal.consumer_started(consumer.queue()));
        env.session.note_use(consumer.queue(), 1, env.cx);
        self.sole += u32::from(consumer.is_sole());
        let client_takes_messages = env.session.is_open() && env.session.socket().is_writable();
        let id = env.consumer_index.insert(env.id);
        if !client_takes_messages && !consumer.is_for_direct_reply_to() {
            consumer.set_state(ConsumerState::Stopping);
            self.due.extend(due_change(id, &consumer).map(|(rank, _)| (rank, id)));
            self.has_changes = true;
        }
        self.note_stream(consumer.stream());
        self.by_tag.insert(tag.into(), id);
        self.by_id.insert(id, Box::new(consumer));
        env.cx.metrics().consumers.inc();
    }

    pub fn remove(&mut self, id: ConsumerId, env: &mut Env) -> Option<Box<Consumer>> {
        let consumer = self.by_id.remove(&id)?;
        self.by_tag.remove(consumer.tag());
        self.forget_hold(id, consumer.state());
        env.consumer_index.remove(id);
        env.session.journal_mut().into_iter().for_each(|journal| journal.consumer_ended(consumer.queue()));
        env.session.note_use(consumer.queue(), -1, env.cx);
        self.sole -= u32::from(consumer.is_sole());
        env.cx.metrics().consumers.dec();
        Some(consumer)
    }

    pub fn clear(&mut self, env: &mut Env) {
        self.ids().into_iter().for_each(|id| drop(self.remove(id, env)));
        self.recount(std::iter::empty(), env);
    }

    /// The broker is told when the channel next runs.
    pub fn change(&mut self, id: ConsumerId, state: ConsumerState, env: &mut Env) {
        if let Some(before) = self.state(id) {
            self.forget_hold(id, before);
        }
        if let Some(consumer) = self.by_id.get_mut(&id) {
            consumer.set_state(state);
            self.due.extend(due_change(id, consumer).map(|(rank, _)| (rank, id)));
        }
        self.has_changes = true;
        env.wake();
    }

    fn forget_hold(&mut self, id: ConsumerId, state: ConsumerState) {
        if let ConsumerState::Held(until) = state {
            self.held_until.remove(&(until, id));
        }
    }

    /// The held consumer that is to be given up first, and when.
    pub fn first_held(&self) -> Option<(Time, ConsumerId)> {
        self.held_until.first().copied()
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        self.has_changes
    }

    #[inline]
    pub fn awaits_answer(&self) -> bool {
        self.awaits_answer
    }

    #[inline]
    pub fn is_in_sync(&self) -> bool {
        !self.has_changes && !self.awaits_answer
    }

    pub fn next_change(&mut self) -> Option<Change> {
        if !self.tags_to_free.is_empty() {
            return Some(Change::FreeTags);
        }
        loop {
            let &(rank, id) = self.due.first()?;
            match self.get(id).and_then(|consumer| due_change(id, consumer)) {
                Some((current, change)) if current == rank => return Some(change),
                current => {
                    self.due.pop_first();
                    self.due.extend(current.map(|(rank, _)| (rank, id)));
                }
            }
        }
    }

    /// After the last change. Attaching may have left the lane with another consumer's prefetch.
    pub fn finish_changes(&mut self, lane: Option<LaneId>, env: &mut Env) {
        if let Some(lane) = lane.filter(|_| !self.is_empty()) {
            env.links.sync_qos(lane, self.qos, env.cx);
        }
        (self.has_changes, self.due) = (false, BTreeSet::new());
    }

    pub fn send_attach(&mut self, id: ConsumerId, lane: LaneId, env: &mut Env) {
        let Some(consumer) = self.by_id.get_mut(&id) else { return };
        env.links.sync_qos(lane, consumer.qos().for_reattaching(self.qos), env.cx);
        let renamed = env.session.broker_name(consumer.queue());
        let queue = renamed.as_deref().unwrap_or(consumer.queue());
        consumer.resume(queue, env.cx.now, |it| env.links.send_request(lane, it, Requester::Attach(id), env.cx));
        consumer.set_state(ConsumerState::Live);
        self.awaits_answer = true;
    }

    pub fn send_cancel(&mut self, id: ConsumerId, lane: LaneId, env: &mut Env) {
        let Some(consumer) = self.get(id) else { return };
        env.links.send_cancel(lane, consumer.tag(), Requester::Cancel(id), env.cx);
        self.awaits_answer = true;
    }

    /// With no lane there is nothing to free.
    pub fn free_tags(&mut self, lane: Option<LaneId>, env: &mut Env) {
        let tags = std::mem::take(&mut self.tags_to_free);
        if let Some(lane) = lane {
            tags.iter().for_each(|tag| env.links.send_no_wait(lane, &rabbitmq::free_tag(tag), env.cx));
        }
        env.wake();
    }

    /// Our consume or cancel has been answered, or never will be.
    pub fn note_answer(&mut self) {
        self.awaits_answer = false;
    }

    /// Cancels consumers ahead of a planned move. True while any of them can still be sent deliveries.
    pub fn suspend(&self, lane: LaneId, is_meant: impl Fn(&Consumer) -> bool, env: &mut Env) -> bool {
        let exposed = || self.iter().filter(|(_, it)| it.state() == ConsumerState::Live && is_meant(it));
        if !env.links[lane].pending().answers().any(hazards::races_with_cancel) {
            exposed().for_each(|(id, it)| env.links.send_cancel(lane, it.tag(), Requester::Suspend(id), env.cx));
        }
        exposed().next().is_some()
    }

    /// Their lane is parked. Returns the tags of those that are still attached there.
    pub fn leave_behind(&mut self, env: &mut Env) -> Vec<Name> {
        let live: Vec<_> = self.iter().filter(|(_, it)| it.state() == ConsumerState::Live).map(|(id, _)| id).collect();
        live.iter().for_each(|&id| self.change(id, ConsumerState::Full, env));
        live.iter().map(|id| self.by_id[id].tag().into()).collect()
    }

    /// The consumer is no longer on the lane where it was left.
    pub fn fetch(&mut self, tag: &[u8], env: &mut Env) {
        if let Some(id) = self.find(tag).filter(|&id| self.state(id) == Some(ConsumerState::Full)) {
            self.change(id, ConsumerState::Detached, env);
        }
    }

    /// Keeps further messages from a client that will not take them.
    pub fn stop(&mut self, env: &mut Env) {
        for id in self.ids() {
            // A standby must not start before what this one holds is requeued.
            let stays =
                |it: &Consumer| it.is_for_direct_reply_to() || (it.traits().single_active_consumer && !it.no_ack());
            match self.get(id).map(|consumer| (consumer.state(), stays(consumer))) {
                Some((ConsumerState::Live, false)) => self.change(id, ConsumerState::Stopping, env),
                Some((ConsumerState::Detached | ConsumerState::Full | ConsumerState::Held(_), _)) => {
                    drop(self.remove(id, env))
                }
                _ => {}
            }
        }
    }

    /// The consumer's lane has ended. False if it was being cancelled anyway.
    pub fn detach(&mut self, id: ConsumerId, env: &mut Env) -> bool {
        let Some(consumer) = self.get(id) else { return true };
        match consumer.state() {
            ConsumerState::Reaping | ConsumerState::Stopping => return false,
            ConsumerState::Detached | ConsumerState::Full | ConsumerState::Held(_) => {}
            ConsumerState::Live => {
                if consumer.no_ack() && consumer.failing_since().is_none() && !env.session.moves_at_rest(env.cx.now) {
                    env.cx.metrics().no_ack_gaps.inc();
                    env.cx.losses.add(Lost::NoAckDeliveries, 1, env.session.info().id, "its broker-side channel ended");
                }
                self.change(id, ConsumerState::Detached, env);
            }
        }
        true
    }

    /// The broker's basic.cancel. Returns the consumer if it is over, which a plugin can put off.
    pub fn cancelled_by_broker(&mut self, tag: &[u8], may_be_timeout: bool, env: &mut Env) -> Option<Box<Consumer>> {
        let id = self.find(tag)?;
        let consumer = self.by_id.get_mut(&id).filter(|consumer| consumer.state() == ConsumerState::Live)?;
        self.tags_to_free.push(tag.into());
        self.has_changes = true;
        env.wake();
        if let Some(journal) = env.session.journal_mut().filter(|_| !may_be_timeout) {
            journal.forget_queue(consumer.queue());
        }
        env.record(Event::new(Kind::Cancel, "the broker cancelled the consumer"), consumer.queue());
        let event = CancelEvent { client: env.session.info(), channel: env.number, tag, queue: consumer.queue() };
        let Some(hold) = env.cx.policy.cancel(&event) else { return self.remove(id, env) };
        self.hold(id, Hold::new(env.cx.after_hold(hold)), env);
        None
    }

    fn hold(&mut self, id: ConsumerId, hold: Hold, env: &mut Env) {
        self.state(id).into_iter().for_each(|before| self.forget_hold(id, before));
        self.get_mut(id).into_iter().for_each(|consumer| consumer.set_hold(hold));
        self.held_until.insert((hold.until(), id));
        env.wake_at(hold.until());
    }

    /// The broker has not granted its consume. True if it has a hold, and is then for `hold_again` to take.
    pub fn detach_held(&mut self, id: ConsumerId, env: &mut Env) -> bool {
        let has_hold = self.get(id).is_some_and(|it| it.hold().is_some() && it.state() == ConsumerState::Live);
        if has_hold {
            self.change(id, ConsumerState::Detached, env);
        }
        has_hold
    }

    /// A queue that was found has refused a consumer with a hold. That counts against every hold, or each
    /// could interrupt the client in its turn. A consume that is in flight on another link may yet be granted.
    pub fn hold_again(&mut self, env: &mut Env) {
        let waits = |it: &Consumer| matches!(it.state(), ConsumerState::Detached | ConsumerState::Held(_));
        let holds = self.iter().filter(|(_, it)| waits(it)).filter_map(|(id, it)| Some((id, it.hold()?)));
        for (id, mut hold) in holds.collect::<Vec<_>>() {
            hold.note_refusal(env.cx.now);
            self.hold(id, hold, env);
        }
    }

    /// A consumer, or whatever else holds deliveries under that id.
    pub fn holder(&self, id: ConsumerId) -> Option<&Consumer> {
        self.get(id).or_else(|| self.holders.get(id))
    }

    #[inline]
    pub fn holder_mut(&mut self, id: Option<ConsumerId>) -> Option<&mut Consumer> {
        let id = id?;
        self.by_id.get_mut(&id).map(|consumer| &mut **consumer).or_else(|| self.holders.get_mut(id))
    }

    pub fn holder_of_gets(&mut self, queue: &[u8], env: &mut Env) -> ConsumerId {
        self.holders.for_gets(queue, env)
    }

    /// For a consumer that has been removed. Its client may still settle what it has.
    pub fn keep_as_holder(&mut self, id: ConsumerId, mut consumer: Box<Consumer>, env: &mut Env) {
        if consumer.unacked() > 0 {
            consumer.set_state(ConsumerState::Live);
            env.consumer_index.insert_again(id, env.id);
            self.holders.add_ended(id, consumer);
        }
    }

    /// After it has come to hold less.
    #[inline]
    pub fn review_holder(&mut self, id: Option<ConsumerId>, env: &mut Env) {
        let Some(id) = id else { return };
        if self.state(id).is_none() {
            self.holders.remove_if_idle(id, env);
        }
    }

    /// After the broker has taken deliveries back. `held` is all that is left.
    pub fn recount(&mut self, held: impl Iterator<Item = (Option<ConsumerId>, u64)>, env: &mut Env) {
        let mut counts = BTreeMap::new();
        held.for_each(|(id, count)| *counts.entry(id).or_insert(0) += count);
        for id in self.ids().into_iter().chain(self.holders.ids()).map(Some) {
            self.holder_mut(id).into_iter().for_each(|it| it.set_unacked(counts.get(&id).copied().unwrap_or(0)));
            self.review_holder(id, env);
        }
    }

    #[cfg(test)]
    pub fn count_holders(&self) -> usize {
        self.holders.ids().len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{MethodId, flag};
    use crate::link::Owner;
    use crate::testing::{Fixture, consume, ms, names, settings};

    /// Live consumers with these tags and flags, on one lane.
    fn started<const N: usize>(each: [(&str, u8); N]) -> (Consumers, Fixture, LaneId, [ConsumerId; N]) {
        let (mut consumers, mut fixture) = (Consumers::default(), Fixture::with_links(0, settings()));
        let link = fixture.open_link();
        let env = &mut fixture.env();
        let lane = env.links.open_lane(link, Owner::Channel(env.id), env.cx);
        let ids = each.map(|(tag, flags)| {
            consumers.qos_mut().per_consumer += 1;
            consumers.add(consume("q", tag, flags), tag.as_bytes(), env);
            consumers.find(tag.as_bytes()).unwrap()
        });
        fixture.sent_on(lane);
        (consumers, fixture, lane, ids)
    }

    #[test]
    fn a_tag_cannot_be_used_twice_at_once() {
        let (mut consumers, mut fixture, _, [id]) = started([("a", 0)]);
        assert_eq!(consumers.check(consume("other", "a", 0)).unwrap_err().reply.code, 530);
        consumers.remove(id, &mut fixture.env());
        assert_eq!(consumers.check(consume("other", "a", 0)), Ok(()));
        assert_eq!((fixture.env().consumer_index.after(0).count(), fixture.cx.metrics().consumers.get()), (0, 0));
    }

    #[test]
    fn cancels_come_first_then_those_that_failed_then_the_oldest() {
        let (mut consumers, mut fixture, _, [old, new, failed, reaped]) =
            started([("z", 0), ("y", 0), ("x", 0), ("w", 0)]);
        let env = &mut fixture.env();
        consumers.get_mut(failed).unwrap().note_attach_failed(false, ms(0));
        assert!(consumers.is_in_sync() && [old, new, failed].into_iter().all(|id| consumers.detach(id, env)));
        consumers.change(reaped, ConsumerState::Reaping, env);
        for change in [Change::Cancel(reaped), Change::Attach(failed), Change::Attach(old), Change::Attach(new)] {
            assert_eq!(consumers.next_change(), Some(change));
            let (Change::Cancel(id) | Change::Attach(id)) = change else { panic!("{change:?}") };
            consumers.remove(id, env);
        }
    }

    #[test]
    fn a_consumer_is_attached_under_the_prefetch_that_it_began_with() {
        let (mut consumers, mut fixture, lane, [first, _]) = started([("a", 0), ("b", 0)]);
        consumers.detach(first, &mut fixture.env());
        consumers.send_attach(first, lane, &mut fixture.env());
        assert!(consumers.awaits_answer() && consumers.next_change().is_none());
        consumers.note_answer();
        consumers.finish_changes(Some(lane), &mut fixture.env());
        let qos = |prefetch| Method::BasicQos { prefetch_size: 0, prefetch, flags: 0 };
        assert_eq!(fixture.sent_on(lane), [qos(1), consume("q", "a", 0), qos(2)].map(Method::to_vec));
        assert!(consumers.is_in_sync());
    }

    #[test]
    fn freeing_a_tag_holds_up_nothing_and_takes_no_answer() {
        let (mut consumers, mut fixture, lane, _) = started([("a", 0)]);
        consumers.cancelled_by_broker(b"a", false, &mut fixture.env());
        assert_eq!(consumers.next_change(), Some(Change::FreeTags));
        consumers.free_tags(Some(lane), &mut fixture.env());
        assert_eq!(fixture.sent_on(lane), [Method::BasicCancel { tag: b"a", flags: flag::CANCEL_NO_WAIT }.to_vec()]);
        assert!(!consumers.awaits_answer() && consumers.next_change().is_none());
        assert_eq!(fixture.pools.links_mut()[lane].pending_mut().take_answer(MethodId::BASIC_CANCEL_OK, ms(1)), None);
    }

    #[test]
    fn a_refusal_counts_against_all_holds_but_one_whose_consume_is_in_flight() {
        let (mut consumers, mut fixture, _, ids) = started([("a", 0), ("b", 0), ("c", 0), ("d", 0)]);
        let ([refused, waiting, in_flight, never_held], env) = (ids, &mut fixture.env());
        [refused, waiting, in_flight].into_iter().for_each(|id| consumers.hold(id, Hold::new(ms(9000)), env));
        [refused, in_flight].into_iter().for_each(|id| consumers.change(id, ConsumerState::Live, env));
        assert!(consumers.detach_held(refused, env) && !consumers.detach_held(never_held, env));
        for until in [ms(9000), env.cx.now] {
            consumers.hold_again(env);
            let (held, states) = (ConsumerState::Held(until), ids.map(|id| consumers.state(id).unwrap()));
            assert_eq!(states, [held, held, ConsumerState::Live, ConsumerState::Live]);
            assert_eq!(consumers.held_until, [(until, refused), (until, waiting)].into());
        }
    }

    #[test]
    fn stopping_cancels_what_the_broker_has_and_forgets_the_rest() {
        let (mut consumers, mut fixture, _, [live, detached]) = started([("a", 0), ("b", 0)]);
        let env = &mut fixture.env();
        consumers.add(consume("amq.rabbitmq.reply-to", "c", flag::CONSUME_NO_ACK), b"c", env);
        consumers.detach(detached, env);
        consumers.stop(env);
        let states = [live, detached, consumers.find(b"c").unwrap()].map(|id| consumers.state(id));
        assert_eq!(states, [Some(ConsumerState::Stopping), None, Some(ConsumerState::Live)]);
    }

    #[test]
    fn only_the_consumers_that_are_meant_are_suspended_and_never_twice_at_once() {
        let (consumers, mut fixture, lane, [_, no_ack]) = started([("a", 0), ("b", flag::CONSUME_NO_ACK)]);
        assert!((0..2).all(|_| consumers.suspend(lane, Consumer::no_ack, &mut fixture.env())));
        assert_eq!(names(&fixture.sent_on(lane)), ["basic.cancel"]);
        let pending = fixture.pools.links_mut()[lane].pending_mut();
        assert_eq!(pending.take_answer(MethodId::BASIC_CANCEL_OK, ms(1)), Some(Requester::Suspend(no_ack)));
    }
}
