//! Consumers, and the chores that bring the broker's view of them in line with the client's.

use super::{Command, Mode, Qos, REPLY_TO};
use crate::client::Notice;
use crate::frame::{Method, MethodId, Properties, Table, TableBuilder, Value, code, flag};
use crate::journal::Name;
use crate::link::Awaited;
use crate::policy::{CancelEvent, CloseOrigin, QueueTraits, Reply};
use crate::timers::Timer;
use crate::toll::Harm;
use crate::{ChannelId, ConsumerId, Core, LaneId, Policy, Time, Work};

const STREAM_OFFSET: &str = "x-stream-offset";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConsumerState {
    Live,
    /// The broker does not have it, and should.
    Detached,
    /// The broker cancelled it; the client is told at this time unless it is attached again.
    Held(Time),
    /// To be cancelled and have its deliveries requeued.
    Reaping,
    /// To be cancelled because its client is on the way out.
    Stopping,
}

pub struct Consumer {
    pub serial: u64,
    pub channel: ChannelId,
    pub tag: Name,
    pub queue: Name,
    flags: u8,
    arguments: Name,
    /// As it was when the consumer started.
    pub qos: Qos,
    pub traits: QueueTraits,
    pub state: ConsumerState,
    pub unacked: u64,
    pub settled: u64,
    started_at: Time,
    pub progress_at: Time,
    pub has_delivered: bool,
    pub last_offset: Option<i64>,
    /// Only its deliveries' offsets say that it has a stream, and those may have been copied from one.
    pub guesses_stream: bool,
    /// When the broker first refused to attach it again.
    pub troubled_since: Option<Time>,
}

impl Consumer {
    #[inline]
    pub fn no_ack(&self) -> bool {
        self.flags & flag::CONSUME_NO_ACK != 0
    }

    /// A queue that ends with the link or the consumer loses least by being consumed to the last.
    fn is_worth_suspending(&self) -> bool {
        let ends_too = self.traits.exclusive || self.traits.auto_delete || *self.queue == *REPLY_TO;
        self.no_ack() && self.state == ConsumerState::Live && !ends_too
    }

    /// A message copied from a stream can carry an offset into a queue that takes none.
    pub fn doubt_offset(&mut self) {
        if Table(&self.arguments).get(STREAM_OFFSET).is_none() {
            (self.last_offset, self.traits.stream, self.guesses_stream) = (None, false, false);
        }
    }

    /// A consumer need not say that its queue is a stream, but the first delivery does.
    #[inline]
    pub fn note_delivery(&mut self, properties: &[u8]) {
        let is_first = !std::mem::replace(&mut self.has_delivered, true);
        // A stream takes neither a consumer without acks nor one without a prefetch.
        self.guesses_stream |= is_first && !self.traits.stream && !self.no_ack() && self.qos.per_consumer > 0;
        if self.traits.stream || self.guesses_stream {
            self.last_offset = stream_offset(properties);
        }
        if self.guesses_stream {
            (self.traits.stream, self.guesses_stream) = (self.last_offset.is_some(), self.last_offset.is_some());
        }
    }

    /// A stream's consumer that began at its end, and has had nothing from which to learn an offset.
    fn waits_at_end_of_stream(&self) -> bool {
        let start = Table(&self.arguments).get(STREAM_OFFSET);
        self.traits.stream && !self.has_delivered && matches!(start, None | Some(Value::Text(b"next")))
    }

    fn resuming_arguments(&self, now: Time) -> TableBuilder {
        let from = |start: Value| {
            TableBuilder::filtered(Table(&self.arguments), |name| name != STREAM_OFFSET.as_bytes())
                .with(STREAM_OFFSET, start)
        };
        match self.last_offset {
            Some(offset) => from(Value::Int(offset.saturating_add(1))),
            // The broker takes an age in whole seconds. The end as it is now would skip the outage.
            None if self.waits_at_end_of_stream() => {
                from(Value::Text(format!("{}s", (now - self.started_at).as_secs() + 1).as_bytes()))
            }
            None => TableBuilder::filtered(Table(&self.arguments), |_| true),
        }
    }
}

fn stream_offset(properties: &[u8]) -> Option<i64> {
    match Properties::parse(properties).ok()?.headers?.get(STREAM_OFFSET)? {
        Value::Int(offset) => Some(offset),
        _ => None,
    }
}

impl<P: Policy> Core<P> {
    pub(super) fn add_consumer(&mut self, id: ChannelId, tag: &[u8], request: Method) {
        let Method::BasicConsume { queue, flags, arguments, .. } = request else { return };
        if let Some(&twin) = self.census.channels[id].consumers.get(tag) {
            self.remove_consumer(twin);
        }
        let mut traits = self.queue_traits(self.census.channels[id].client, queue);
        let channel = &mut self.census.channels[id];
        let client = &mut self.census.clients[channel.client];
        if let Some(journal) = &mut client.journal {
            journal.consumer_started(queue);
        }
        traits.stream |= arguments.get(STREAM_OFFSET).is_some();
        self.census.last_consumer += 1;
        let serial = self.census.last_consumer;
        let wanted = (client.is_present() && !client.socket.mute) || queue == REPLY_TO;
        let consumer = self.census.consumers.insert(Consumer {
            serial,
            channel: id,
            tag: tag.into(),
            queue: queue.into(),
            flags,
            arguments: arguments.0.into(),
            qos: channel.qos,
            traits,
            state: if wanted { ConsumerState::Live } else { ConsumerState::Stopping },
            unacked: 0,
            settled: 0,
            started_at: self.now,
            progress_at: self.now,
            has_delivered: false,
            last_offset: None,
            guesses_stream: false,
            troubled_since: None,
        });
        channel.has_chores |= !wanted;
        channel.consumers.insert(tag.into(), consumer);
        self.census.consumer_index.insert(serial, consumer);
        self.shared.metrics.consumers.inc();
    }

    pub(crate) fn remove_consumer(&mut self, id: ConsumerId) -> Option<Consumer> {
        let consumer = self.census.consumers.remove(id)?;
        self.census.consumer_index.remove(&consumer.serial);
        let channel = &mut self.census.channels[consumer.channel];
        channel.consumers.remove(&consumer.tag);
        if let Some(journal) = &mut self.census.clients[channel.client].journal {
            journal.consumer_ended(&consumer.queue);
        }
        self.shared.metrics.consumers.dec();
        Some(consumer)
    }

    pub(crate) fn consumers_of(&self, id: ChannelId) -> Vec<ConsumerId> {
        self.census.channels[id].consumers.values().copied().collect()
    }

    pub(crate) fn set_consumer_state(&mut self, id: ConsumerId, state: ConsumerState) {
        let consumer = &mut self.census.consumers[id];
        consumer.state = state;
        self.census.channels[consumer.channel].has_chores = true;
        self.work.push_back(Work::Channel(consumer.channel));
    }

    /// Starts the next chore. True if none is left.
    pub(super) fn do_chores(&mut self, id: ChannelId) -> bool {
        // A failed attach closes the lane, so the doubtful go first, before others hold deliveries.
        let rank = |consumer: &Consumer| match consumer.state {
            ConsumerState::Reaping | ConsumerState::Stopping => Some((0, consumer.serial)),
            ConsumerState::Detached => Some((1 + u8::from(consumer.troubled_since.is_none()), consumer.serial)),
            ConsumerState::Live | ConsumerState::Held(_) => None,
        };
        let channel = &self.census.channels[id];
        let ranked = channel.consumers.values().filter_map(|&id| Some((rank(&self.census.consumers[id])?, id)));
        let Some((_, next)) = ranked.min() else {
            if let Some(lane) = channel.consuming_lane().filter(|_| !channel.consumers.is_empty()) {
                self.sync_qos(lane, channel.qos);
            }
            self.census.channels[id].has_chores = false;
            return true;
        };
        if self.census.consumers[next].state == ConsumerState::Detached && self.is_unwanted(next) {
            self.remove_consumer(next);
            self.work.push_back(Work::Channel(id));
        } else if self.census.consumers[next].state == ConsumerState::Detached {
            self.attach_consumer(id, next);
        } else if let Some(lane) = channel.consuming_lane() {
            let tag = self.census.consumers[next].tag.clone();
            self.send_request(lane, &Method::BasicCancel { tag: &tag, flags: 0 }, Awaited::Cancel(next));
            self.census.channels[id].busy = true;
        } else {
            self.consumer_cancelled(next, true);
            self.work.push_back(Work::Channel(id));
        }
        false
    }

    /// Its client has ended it meanwhile, and would drop what it took from the queue. Some are still
    /// needed: waiting publishes use direct reply-to, and only a consumer's end deletes an auto-delete queue.
    fn is_unwanted(&self, id: ConsumerId) -> bool {
        let consumer = &self.census.consumers[id];
        let channel = &self.census.channels[consumer.channel];
        let journal = &self.census.clients[channel.client].journal;
        let needed = consumer.queue.starts_with(REPLY_TO)
            || journal.as_ref().is_some_and(|journal| journal.traits(&consumer.queue).auto_delete);
        let cancels = |command: &Command| match command {
            Command::Request(request) => {
                matches!(request.method(), Some(Method::BasicCancel { tag, .. }) if *tag == *consumer.tag)
            }
            _ => false,
        };
        !needed && (channel.ending.sealed || channel.backlog.iter().any(cancels))
    }

    fn attach_consumer(&mut self, id: ChannelId, consumer_id: ConsumerId) {
        let Some(lane) = self.lane_for_consumers(id) else { return };
        let consumer = &self.census.consumers[consumer_id];
        let (tag, flags, arguments) = (consumer.tag.clone(), consumer.flags, consumer.resuming_arguments(self.now));
        let queue = self.broker_name(id, &consumer.queue).unwrap_or_else(|| consumer.queue.to_vec());
        // A quorum queue refuses a consumer under a global limit, so only those that began under one get it.
        let global = if consumer.qos.global > 0 { self.census.channels[id].qos.global } else { 0 };
        self.sync_qos(lane, Qos { global, ..consumer.qos });
        let consume = Method::BasicConsume { ticket: 0, queue: &queue, tag: &tag, flags, arguments: arguments.table() };
        self.send_request(lane, &consume, Awaited::Consume(consumer_id));
        self.census.consumers[consumer_id].state = ConsumerState::Live;
        self.census.channels[id].busy = true;
    }

    /// Before a planned close, since the broker would go on sending what it never sends again. True
    /// while such deliveries may be on their way.
    pub(crate) fn suspend_no_ack_consumers(&mut self, id: ChannelId, lane: LaneId) -> bool {
        let channel = &self.census.channels[id];
        if channel.consuming_lane() != Some(lane) || channel.tx_dirty {
            return false;
        }
        let mut exposed = self.consumers_of(id);
        exposed.retain(|&consumer| self.census.consumers[consumer].is_worth_suspending());
        let races = [MethodId::BASIC_CONSUME_OK, MethodId::BASIC_CANCEL_OK, MethodId::TX_COMMIT_OK];
        if !self.lanes[lane].pending.iter().any(|pending| races.contains(&pending.answer)) {
            for &consumer in &exposed {
                let tag = self.census.consumers[consumer].tag.clone();
                self.send_request(lane, &Method::BasicCancel { tag: &tag, flags: 0 }, Awaited::Suspend(consumer));
            }
        }
        !exposed.is_empty()
    }

    pub(crate) fn consumer_suspended(&mut self, id: ConsumerId) {
        if self.census.consumers.get(id).is_some_and(|consumer| consumer.state == ConsumerState::Live) {
            self.set_consumer_state(id, ConsumerState::Detached);
        }
    }

    /// The broker has answered a chore.
    pub(crate) fn chore_done(&mut self, id: ChannelId, awaited: Awaited) {
        self.census.channels[id].busy = false;
        self.work.push_back(Work::Channel(id));
        match awaited {
            Awaited::Cancel(consumer) => self.consumer_cancelled(consumer, true),
            Awaited::Consume(consumer) => {
                if let Some(consumer) = self.census.consumers.get_mut(consumer) {
                    (consumer.troubled_since, consumer.progress_at) = (None, self.now);
                }
            }
            _ => {}
        }
    }

    /// The broker no longer has the consumer. `by_us` is false if the client asked for that.
    pub(crate) fn consumer_cancelled(&mut self, id: ConsumerId, by_us: bool) {
        let Some(consumer) = self.remove_consumer(id) else { return };
        let channel = &mut self.census.channels[consumer.channel];
        if consumer.state != ConsumerState::Reaping || channel.ending.releasing {
            return;
        }
        // An ack would destroy a queue's message, and on 3.10 a reject of a stream's ends the link.
        if channel.mode == Mode::Transaction || consumer.guesses_stream {
            let notice = Notice::general(
                code::PRECONDITION_FAILED,
                "a consumer was cancelled, and only a close returns what it held",
            );
            return self.close_channel(consumer.channel, notice, CloseOrigin::Plugin);
        }
        let held = channel.unacked.take_held_by(id);
        self.requeue(consumer.channel, held, consumer.traits.stream);
        if by_us {
            self.tell_cancelled(&consumer);
        }
    }

    fn tell_cancelled(&mut self, consumer: &Consumer) {
        let channel = &self.census.channels[consumer.channel];
        if self.census.clients[channel.client].understands_cancel && !channel.ending.sealed {
            self.tell(consumer.channel, &Method::BasicCancel { tag: &consumer.tag, flags: flag::CANCEL_NO_WAIT });
        }
    }

    /// Tells the client that a consumer which the broker does not have is gone for good.
    pub(crate) fn lose_consumer(&mut self, id: ConsumerId, reason: &Reply) {
        let Some(consumer) = self.remove_consumer(id) else { return };
        let client = &mut self.census.clients[self.census.channels[consumer.channel].client];
        self.toll.add(Harm::Consumer, 1, client.info.id, &reason.text);
        if let Some(recovery) = &mut client.recovery {
            recovery.consumers_lost += 1;
        }
        if client.understands_cancel {
            self.tell_cancelled(&consumer);
        } else {
            self.close_channel(consumer.channel, Notice::of(reason.clone()), CloseOrigin::Broker);
        }
        self.work.push_back(Work::Channel(consumer.channel));
    }

    pub(crate) fn reap(&mut self, id: ConsumerId, reason: Reply) {
        let consumer = &self.census.consumers[id];
        let channel = &self.census.channels[consumer.channel];
        match consumer.state {
            ConsumerState::Reaping | ConsumerState::Stopping => {}
            _ if channel.mode == Mode::Transaction || !self.census.clients[channel.client].understands_cancel => {
                self.close_channel(consumer.channel, Notice::of(reason), CloseOrigin::Plugin);
            }
            ConsumerState::Live => self.set_consumer_state(id, ConsumerState::Reaping),
            ConsumerState::Detached | ConsumerState::Held(_) => self.lose_consumer(id, &reason),
        }
    }

    /// Keeps further messages from a client that will not take them.
    pub(crate) fn stop_consumers(&mut self, id: ChannelId) {
        for consumer in self.consumers_of(id) {
            match self.census.consumers[consumer].state {
                // It takes nothing from a queue, and the broker refuses the channel's requests without it.
                ConsumerState::Live if *self.census.consumers[consumer].queue == *REPLY_TO => {}
                ConsumerState::Live => self.set_consumer_state(consumer, ConsumerState::Stopping),
                ConsumerState::Detached | ConsumerState::Held(_) => drop(self.remove_consumer(consumer)),
                ConsumerState::Reaping | ConsumerState::Stopping => {}
            }
        }
    }

    pub(crate) fn broker_cancels(&mut self, id: ChannelId, tag: &[u8]) {
        let channel = &self.census.channels[id];
        let live = |&consumer: &ConsumerId| self.census.consumers[consumer].state == ConsumerState::Live;
        let Some(consumer_id) = channel.consumers.get(tag).copied().filter(live) else { return };
        let (client, consumer) = (&mut self.census.clients[channel.client], &mut self.census.consumers[consumer_id]);
        if let Some(journal) = &mut client.journal {
            journal.forget_queue(&consumer.queue);
        }
        let event = CancelEvent { client: &client.info, channel: channel.number, tag, queue: &consumer.queue };
        match self.policy.cancel(&event) {
            Some(hold) => {
                let until = self.now + hold.min(self.settings.limits.max_hold);
                // A queue of the same name would be a new one, with new offsets.
                (consumer.state, consumer.last_offset) = (ConsumerState::Held(until), None);
                self.timers.arm(Timer::Channel(id), until);
            }
            None => self.remove_consumer(consumer_id).iter().for_each(|consumer| self.tell_cancelled(consumer)),
        }
    }

    pub(super) fn expire_held_consumers(&mut self, id: ChannelId) {
        for consumer in self.consumers_of(id) {
            match self.census.consumers.get(consumer).map(|consumer| consumer.state) {
                Some(ConsumerState::Held(until)) if until > self.now => self.timers.arm(Timer::Channel(id), until),
                Some(ConsumerState::Held(_)) => {
                    self.lose_consumer(
                        consumer,
                        &Notice::general(code::NOT_FOUND, "the consumer's queue did not come back").reply,
                    );
                }
                _ => {}
            }
        }
    }
}
