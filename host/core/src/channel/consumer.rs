//! One consumer: how it was started, and what it holds.

use super::hold::Hold;
use crate::charge::{StateCharge, allocation};
use crate::frame::{Method, Table, TableBuilder, flag};
use crate::id::{Name, Time};
use crate::policy::QueueTraits;
use crate::rabbitmq::hazards::REPLY_TO;
use crate::rabbitmq::qos::Qos;
use crate::rabbitmq::{consumer_timeout, streams};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConsumerState {
    Live,
    /// The broker does not have it, and should.
    Detached,
    /// It is still on a parked lane, with its prefetch full. Attached now, it would keep more from other consumers.
    Full,
    /// The broker cancelled it; the client is told at this time unless it is attached again.
    Held(Time),
    /// To be cancelled and have its deliveries requeued.
    Reaping,
    /// To be cancelled because its client is on the way out.
    Stopping,
}

/// Whether its queue is a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    No,
    /// Only its deliveries' offsets say so, and those may have been copied from a stream.
    Probably,
    /// A declare said so too, but another queue may have that name by now.
    Declared,
    /// The broker took an offset among the consumer's arguments.
    Yes,
}

pub struct Consumer {
    tag: Name,
    queue: Name,
    flags: u8,
    arguments: Name,
    /// As it was when the consumer started.
    qos: Qos,
    traits: QueueTraits,
    stream: Stream,
    last_offset: Option<i64>,
    state: ConsumerState,
    unacked: u64,
    settled: u64,
    has_delivered: bool,
    started_at: Time,
    progress_at: Time,
    /// When the broker first refused to attach it again.
    failing_since: Option<Time>,
    /// From the broker's cancel until it grants the next consume.
    hold: Option<Hold>,
    charge: StateCharge,
}

impl Consumer {
    /// None unless `request` is a basic.consume. The broker may have chosen the tag.
    pub fn new(request: Method, tag: &[u8], qos: Qos, traits: QueueTraits, now: Time) -> Option<Self> {
        let Method::BasicConsume { queue, flags, arguments, .. } = request else { return None };
        let believed = if traits.stream { Stream::Declared } else { Stream::No };
        let mut consumer = Self {
            tag: tag.into(),
            flags,
            arguments: arguments.0.into(),
            qos,
            traits: QueueTraits { consumer_timeout: consumer_timeout(arguments).or(traits.consumer_timeout), ..traits },
            stream: if streams::names_offset(arguments) { Stream::Yes } else { believed },
            ..Self::for_gets(queue, traits, now)
        };
        consumer.charge.set(consumer.weight());
        Some(consumer)
    }

    pub fn weight(&self) -> usize {
        Self::weight_with(&self.tag, &self.queue, &self.arguments)
    }

    fn weight_with(tag: &[u8], queue: &[u8], arguments: &[u8]) -> usize {
        // Its places in four trees, of which a channel's only consumer has nodes to itself.
        const BYTES_ELSEWHERE: usize = 512;
        size_of::<Self>()
            + BYTES_ELSEWHERE
            + 2 * allocation(tag.len())
            + allocation(queue.len())
            + allocation(arguments.len())
    }

    /// Stands for a channel's basic.gets from one queue.
    pub fn for_gets(queue: &[u8], traits: QueueTraits, now: Time) -> Self {
        Self {
            tag: Name::default(),
            queue: queue.into(),
            flags: 0,
            arguments: Name::default(),
            qos: Qos::default(),
            traits,
            stream: Stream::No,
            last_offset: None,
            state: ConsumerState::Live,
            unacked: 0,
            settled: 0,
            has_delivered: false,
            started_at: now,
            progress_at: now,
            failing_since: None,
            hold: None,
            charge: StateCharge::of(Self::weight_with(&[], queue, &[])),
        }
    }

    pub fn tag(&self) -> &[u8] {
        &self.tag
    }

    pub fn queue(&self) -> &[u8] {
        &self.queue
    }

    pub fn qos(&self) -> Qos {
        self.qos
    }

    pub fn stream(&self) -> Stream {
        self.stream
    }

    pub fn traits(&self) -> QueueTraits {
        QueueTraits { stream: self.stream != Stream::No, ..self.traits }
    }

    #[inline]
    pub fn no_ack(&self) -> bool {
        self.flags & flag::CONSUME_NO_ACK != 0
    }

    /// It takes nothing from a queue, and the broker refuses its channel's publishes without it.
    pub fn is_for_direct_reply_to(&self) -> bool {
        *self.queue == *REPLY_TO
    }

    pub fn state(&self) -> ConsumerState {
        self.state
    }

    pub fn set_state(&mut self, state: ConsumerState) {
        self.state = state;
        // A queue of the same name would be a new one, with new offsets.
        if let ConsumerState::Held(_) = state {
            self.last_offset = None;
        }
    }

    pub fn hold(&self) -> Option<Hold> {
        self.hold
    }

    pub fn set_hold(&mut self, hold: Hold) {
        self.hold = Some(hold);
        self.set_state(ConsumerState::Held(hold.until()));
    }

    pub fn unacked(&self) -> u64 {
        self.unacked
    }

    pub fn settled(&self) -> u64 {
        self.settled
    }

    /// When it last settled something, or came to hold something.
    pub fn progress_at(&self) -> Time {
        self.progress_at
    }

    pub fn failing_since(&self) -> Option<Time> {
        self.failing_since
    }

    /// A cancel ahead of its channel's close would let a standby start, before what this one holds is
    /// requeued. Only the queue's declarer knows of a standby, so this holds wherever a prefetch makes it cheap.
    pub fn must_end_with_its_channel(&self) -> bool {
        !self.no_ack() && (self.traits.single_active_consumer || (self.unacked > 0 && self.qos.per_consumer > 0))
    }

    /// No other consumer may start on its queue while it holds anything.
    pub fn is_sole(&self) -> bool {
        self.is_exclusive() && !self.no_ack() && !self.traits.exclusive
    }

    /// While it is away, another may take its place.
    pub fn is_exclusive(&self) -> bool {
        self.traits.single_active_consumer || self.flags & flag::CONSUME_EXCLUSIVE != 0
    }

    /// It has no room, so it can stay on a lane that its channel leaves and keep its queue from expiring.
    pub fn may_stay_behind(&self) -> bool {
        (1..=self.unacked).contains(&self.qos.per_consumer.into()) && !self.ends_with_its_link()
    }

    /// Its queue ends with its link, and may have more than its prefetch lets through.
    pub fn may_have_backlog(&self, global_prefetch: u16) -> bool {
        let is_busy = |most: u16| most > 0 && 2 * self.unacked > most.into();
        self.ends_with_its_link() && (is_busy(self.qos.per_consumer) || is_busy(global_prefetch))
    }

    /// As far as is known of its queue.
    pub fn ends_with_its_link(&self) -> bool {
        self.traits.exclusive || self.traits.auto_delete || self.is_for_direct_reply_to()
    }

    #[inline]
    pub fn note_delivery(&mut self, properties: &[u8], now: Time) {
        self.count_deliveries(1, now);
        self.note_offset(properties);
    }

    #[inline]
    pub fn count_deliveries(&mut self, count: u64, now: Time) {
        if self.unacked == 0 {
            self.progress_at = now;
        }
        self.unacked += if self.no_ack() { 0 } else { count };
    }

    /// Its first delivery has shown that there are no offsets to note.
    #[inline]
    pub fn is_known_to_read_queue(&self) -> bool {
        self.has_delivered && self.stream == Stream::No
    }

    /// A consumer need not say that its queue is a stream, but the first delivery does.
    #[inline]
    pub fn note_offset(&mut self, properties: &[u8]) {
        let is_first = !std::mem::replace(&mut self.has_delivered, true);
        if self.stream != Stream::No || (is_first && streams::takes_consumer(self.no_ack(), self.qos.per_consumer)) {
            self.last_offset = streams::offset_of(properties);
            if self.stream != Stream::Yes {
                self.stream = if self.last_offset.is_some() { self.stream.max(Stream::Probably) } else { Stream::No };
            }
        }
    }

    /// In a transaction they still keep messages from other consumers, until `note_released`.
    #[inline]
    pub fn note_settled(&mut self, count: u64, in_transaction: bool, now: Time) {
        self.settled += count;
        self.note_released(if in_transaction { 0 } else { count }, now);
    }

    #[inline]
    pub fn note_released(&mut self, count: u64, now: Time) {
        (self.unacked, self.progress_at) = (self.unacked.saturating_sub(count), now);
    }

    pub fn set_unacked(&mut self, count: u64) {
        self.unacked = count;
    }

    pub fn note_attached(&mut self, now: Time) {
        (self.failing_since, self.progress_at) = (None, now);
        // The broker's next cancel can overtake its consume-ok.
        self.hold.take_if(|_| !matches!(self.state, ConsumerState::Held(_)));
    }

    /// Returns since when attaching it has failed. `over_arguments` if the broker may have refused those.
    pub fn note_attach_failed(&mut self, over_arguments: bool, now: Time) -> Time {
        // A message copied from a stream can carry an offset into a queue that takes none.
        if over_arguments && !streams::names_offset(Table(&self.arguments)) {
            (self.last_offset, self.stream) = (None, Stream::No);
        }
        *self.failing_since.get_or_insert(now)
    }

    /// The basic.consume that goes on where it stopped.
    pub fn resume<T>(&self, queue: &[u8], now: Time, send: impl FnOnce(&Method) -> T) -> T {
        let first = Table(&self.arguments);
        let arguments = match self.last_offset {
            Some(offset) => streams::starting_after(first, offset),
            // The end as it is now would skip what came during the outage.
            None if self.stream != Stream::No && !self.has_delivered && streams::starts_at_end(first) => {
                streams::starting_ago(first, now - self.started_at)
            }
            None => TableBuilder::filtered(first, |_| true),
        };
        send(&Method::BasicConsume {
            ticket: 0,
            queue,
            tag: &self.tag,
            flags: self.flags,
            arguments: arguments.table(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{Properties, Value};
    use crate::testing::{consume, ms};

    fn started(stream: bool, flags: u8) -> Consumer {
        let traits = QueueTraits { stream, ..QueueTraits::default() };
        Consumer::new(consume("q", "", flags), b"t", Qos { per_consumer: 5, ..Qos::default() }, traits, ms(0)).unwrap()
    }

    fn at_offset(offset: i64) -> Vec<u8> {
        let headers = TableBuilder::default().with("x-stream-offset", Value::Int(offset));
        Properties { headers: Some(headers.table()), ..Properties::default() }.to_vec()
    }

    fn resumes_at(consumer: &Consumer, now: Time) -> String {
        consumer.resume(b"q", now, |request| match request {
            Method::BasicConsume { tag: b"t", arguments, .. } => match arguments.get("x-stream-offset") {
                Some(Value::Int(offset)) => offset.to_string(),
                Some(Value::Text(age)) => String::from_utf8_lossy(age).into(),
                _ => String::new(),
            },
            _ => panic!("not its consume"),
        })
    }

    #[test]
    fn a_stream_is_resumed_where_it_stopped_or_from_when_it_began() {
        let mut consumer = started(true, 0);
        assert_eq!(resumes_at(&consumer, ms(7500)), "8s");
        consumer.note_delivery(&at_offset(41), ms(1));
        assert_eq!(resumes_at(&consumer, ms(7500)), "42");
        assert_eq!(resumes_at(&started(false, 0), ms(7500)), "");
    }

    #[test]
    fn a_guess_that_the_queue_is_a_stream_is_given_up_at_the_first_doubt() {
        let guessing = || {
            let mut consumer = started(false, 0);
            consumer.note_delivery(&at_offset(1), ms(1));
            assert_eq!(consumer.stream(), Stream::Probably);
            consumer
        };
        let (mut refused, mut plain) = (guessing(), guessing());
        refused.note_attach_failed(true, ms(2));
        plain.note_delivery(&[0, 0], ms(2));
        plain.note_delivery(&at_offset(3), ms(3));
        for consumer in [refused, plain] {
            assert_eq!((consumer.stream(), resumes_at(&consumer, ms(9))), (Stream::No, String::new()));
        }
    }

    #[test]
    fn progress_counts_from_the_first_delivery_held_or_the_last_settled() {
        let mut consumer = started(false, 0);
        [10, 20].into_iter().for_each(|at| consumer.note_delivery(&[0, 0], ms(at)));
        assert_eq!((consumer.unacked(), consumer.progress_at()), (2, ms(10)));
        consumer.note_settled(1, true, ms(30));
        assert_eq!((consumer.unacked(), consumer.settled(), consumer.progress_at()), (2, 1, ms(30)));
        consumer.note_released(1, ms(40));
        assert_eq!(consumer.unacked(), 1);
    }
}
