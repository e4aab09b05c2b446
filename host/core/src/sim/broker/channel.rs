//! One of the model broker's channels: its publishes, deliveries and end.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::bindings::no_exchange;
use super::exchanges::Exchanges;
use super::queues::Queues;
use super::{STREAM, STREAM_OFFSET, illegal};
use crate::Time;
use crate::frame::{Method, MethodId, Properties, TableBuilder, Value, code, flag};
use crate::sim::faults::Fault;
use crate::sim::incidents::Cause;
use crate::sim::oracle::{Delivery, Oracle, Outcome, SERIAL, Ticket};
use crate::sim::scenario::one_in;
use crate::sim::wire::{Unit, Wire, content};

/// For how long a quorum queue's channel buffers a burst, which a close would drop.
const BUFFERED_FOR: Duration = Duration::from_millis(100);
const UNBUFFERED_SETTLEMENTS: usize = 33;

pub struct Context<'a> {
    pub connection: usize,
    pub number: u16,
    pub wire: &'a mut Wire,
    pub frame_max: u32,
    pub drained: bool,
    pub reserved_for: &'a mut Option<usize>,
    pub queues: &'a mut Queues,
    pub exchanges: &'a mut Exchanges,
    pub oracle: &'a mut Oracle,
}

impl Context<'_> {
    pub fn send(&mut self, method: Method) {
        self.wire.send(self.number, method);
    }

    fn send_message(&mut self, method: Method, message: usize, delivery: Option<usize>, offset: Option<usize>) {
        self.send(method);
        let (id, fields) = (message.to_be_bytes(), [(SERIAL, delivery), (STREAM_OFFSET, offset)]);
        let fields = fields.into_iter().filter_map(|(name, number)| Some((name, Value::Int(number? as i64))));
        let headers = fields.fold(TableBuilder::default(), |all, (name, value)| all.with(name, value));
        let properties = Properties { message_id: Some(&id), headers: Some(headers.table()), ..Properties::default() };
        for frame in content(self.number, properties, self.oracle.body(message), self.frame_max) {
            self.wire.put(&frame);
        }
    }
}

/// A channel error, or from 500 up a connection error.
pub struct Refusal {
    pub code: u16,
    pub text: String,
    pub about: MethodId,
}

impl Refusal {
    pub fn new(code: u16, about: MethodId, detail: impl std::fmt::Display) -> Self {
        Self { code, text: format!("{} - {detail}", code::name(code)), about }
    }
}

pub struct Consumer {
    pub tag: Vec<u8>,
    pub queue: usize,
    pub no_ack: bool,
    pub prefetch: u16,
    pub unacked: u16,
    /// Its place in a stream, which keeps its messages.
    pub offset: Option<usize>,
    /// Its consume-ok has been sent.
    pub started: bool,
}

/// A delivery's serial number, and its queue.
type Held = (usize, usize);

#[derive(Default)]
pub struct Transaction {
    publishes: Vec<Unit>,
    settlements: Vec<(u64, Held, Outcome)>,
}

#[derive(Default)]
pub struct Channel {
    pub inbox: VecDeque<Unit>,
    pub owner: Option<Ticket>,
    pub close_received: bool,
    /// The broker has sent channel.close.
    pub failed: bool,
    pub finished: bool,
    /// Answers that later ones can overtake.
    pub late: VecDeque<Vec<u8>>,
    pub prefetch: u16,
    pub last_queue: Vec<u8>,
    pub consumers: Vec<Consumer>,
    /// The number of the last publish, in confirm mode.
    pub published: Option<u64>,
    pub transaction: Option<Transaction>,
    unconfirmed: Vec<u64>,
    last_message: Option<usize>,
    last_tag: u64,
    unacked: BTreeMap<u64, Held>,
    publish_times: Vec<Time>,
    pub settlement_times: Vec<Time>,
}

impl Channel {
    pub fn consumes(&self) -> bool {
        !self.consumers.is_empty() || !self.unacked.is_empty()
    }

    pub fn consumer_tags(&self) -> impl Iterator<Item = &[u8]> {
        self.consumers.iter().map(|consumer| &consumer.tag[..])
    }

    pub fn claim(&mut self, ticket: Ticket) {
        if ticket != 0 {
            assert_eq!(*self.owner.get_or_insert(ticket), ticket, "one broker-side channel serves two channels");
        }
    }

    fn ready_consumer(&self, queues: &Queues) -> Option<usize> {
        self.consumers.iter().position(|consumer| {
            let (queue, has_room) = (&queues.0[consumer.queue], consumer.unacked < consumer.prefetch);
            let may_take = consumer.no_ack || consumer.prefetch == 0 || has_room;
            consumer.started && (queue.deleted || (may_take && queue.messages.len() > consumer.offset.unwrap_or(0)))
        })
    }

    pub fn has_work(&self, queues: &Queues, may_deliver: bool) -> bool {
        !(self.inbox.is_empty() && self.late.is_empty() && self.unconfirmed.is_empty())
            || (may_deliver && self.ready_consumer(queues).is_some())
    }

    pub fn work(&mut self, context: &mut Context) -> Result<(), Refusal> {
        // Left to chance, closes would hardly ever cross.
        let may_cross = self.close_received && context.oracle.scenario.faults.contains(&Fault::ChannelClose);
        match context.oracle.rng.u8(..5) {
            3 if may_cross => return self.time_out(context),
            0 if !self.late.is_empty() => self.answer_late(context),
            1 if !self.unconfirmed.is_empty() => self.confirm(context),
            2 if let Some(at) = self.ready_consumer(context.queues) => self.serve(at, context),
            _ if let Some(unit) = self.inbox.pop_front() => return self.handle(unit, context),
            _ if !self.late.is_empty() => self.answer_late(context),
            _ if !self.unconfirmed.is_empty() => self.confirm(context),
            _ => self.ready_consumer(context.queues).into_iter().for_each(|at| self.serve(at, context)),
        }
        Ok(())
    }

    fn answer_late(&mut self, context: &mut Context) {
        let Some(payload) = self.late.pop_front() else { return };
        let answer = Method::parse(&payload).unwrap();
        if let Method::BasicConsumeOk { tag } = answer {
            self.consumers.iter_mut().for_each(|consumer| consumer.started |= consumer.tag == tag);
        }
        context.send(answer);
    }

    fn confirm(&mut self, context: &mut Context) {
        let (at, multiple) = (context.oracle.rng.usize(..self.unconfirmed.len()), context.oracle.rng.bool());
        let delivery_tag = self.unconfirmed[at];
        self.unconfirmed.drain(if multiple { 0 } else { at }..=at);
        context.send(Method::BasicAck { delivery_tag, flags: multiple.into() });
    }

    fn serve(&mut self, at: usize, context: &mut Context) {
        let Consumer { queue, no_ack, .. } = self.consumers[at];
        let tag = self.consumers[at].tag.clone();
        if context.queues.0[queue].deleted {
            self.consumers.remove(at);
            return context.send(Method::BasicCancel { tag: &tag, flags: flag::CANCEL_NO_WAIT });
        }
        self.consumers[at].unacked += u16::from(!no_ack);
        let offset = self.consumers[at].offset;
        self.consumers[at].offset = offset.map(|offset| offset + 1);
        self.deliver(queue, &tag, no_ack, offset, context);
    }

    /// An empty `tag` stands for basic.get.
    pub fn deliver(&mut self, queue: usize, tag: &[u8], no_ack: bool, offset: Option<usize>, context: &mut Context) {
        let messages = &mut context.queues.0[queue].messages;
        let Some(message) = offset.map(|offset| messages[offset]).or_else(|| messages.pop_front()) else {
            return context.send(Method::BasicGetEmpty { reserved: &[] });
        };
        let (serial, to, consumer) = (context.oracle.deliveries.len(), self.owner.unwrap(), tag.to_vec());
        let outcome = no_ack.then_some(Outcome::Acked);
        let requeued = context.queues.0[queue].requeued.get_mut(&message).filter(|count| **count > 0);
        let is_redelivery = requeued.map(|count| *count -= 1).is_some();
        let flags = if is_redelivery { flag::REDELIVERED } else { 0 };
        let delivery = Delivery {
            queue,
            is_redelivery,
            is_settled_as_asked: false,
            at: context.oracle.now.min(context.wire.closed_at),
            message,
            to,
            consumer,
            no_ack,
            received: false,
            asked: Vec::new(),
            outcome,
        };
        context.oracle.deliveries.push(delivery);
        self.last_tag += 1;
        self.unacked.extend((!no_ack).then_some((self.last_tag, (serial, queue))));
        let (delivery_tag, routing_key) = (self.last_tag, &context.queues.0[queue].name.clone());
        let method = match tag {
            [] => Method::BasicGetOk { delivery_tag, flags, exchange: &[], routing_key, messages: 0 },
            _ => Method::BasicDeliver { tag, delivery_tag, flags, exchange: &[], routing_key },
        };
        context.send_message(method, message, Some(serial), offset);
    }

    fn handle(&mut self, unit: Unit, context: &mut Context) -> Result<(), Refusal> {
        let committing = self.late.iter().any(|answer| MethodId::of(answer) == MethodId::TX_COMMIT_OK);
        let requeues = |yes: bool| if yes { Outcome::Requeued } else { Outcome::Dropped };
        match unit.method() {
            Method::ChannelClose { .. } => {
                if self.failed {
                    context.oracle.saw("closes crossed at the broker");
                } else {
                    self.check_buffers(context.drained, context.oracle);
                }
                self.release(context.queues, context.oracle);
                self.finished = !self.failed;
                context.send(Method::ChannelCloseOk {});
            }
            _ if self.failed => {}
            _ if committing => illegal(&unit, "while a commit waits"),
            Method::BasicPublish { .. } => return self.publish(unit, context),
            Method::BasicAck { delivery_tag, flags } => {
                self.settle(delivery_tag, flags & flag::MULTIPLE != 0, Outcome::Acked, context);
            }
            Method::BasicNack { delivery_tag, flags } => {
                self.settle(delivery_tag, flags & flag::MULTIPLE != 0, requeues(flags & 2 != 0), context);
            }
            Method::BasicReject { delivery_tag, flags } => {
                self.settle(delivery_tag, false, requeues(flags & flag::REQUEUE != 0), context);
            }
            _ => return self.request(&unit, context),
        }
        Ok(())
    }

    fn publish(&mut self, unit: Unit, context: &mut Context) -> Result<(), Refusal> {
        let Method::BasicPublish { ticket, exchange, routing_key, flags } = unit.method() else { unreachable!() };
        self.claim(ticket);
        if flags & flag::PUBLISH_IMMEDIATE != 0 {
            illegal(&unit, "with immediate");
        } else if routing_key.starts_with(b"amq.rabbitmq.reply-to.") {
            return Err(Refusal::new(code::INTERNAL_ERROR, MethodId::default(), "a made-up reply address"));
        } else if !exchange.is_empty() && !context.exchanges.has(exchange) {
            return Err(no_exchange(exchange, unit.id()));
        }
        if let Some(transaction) = &mut self.transaction {
            transaction.publishes.push(unit);
            return Ok(());
        }
        let message = context.oracle.identify(&unit);
        assert!(self.last_message.replace(message) < Some(message), "message {message} was overtaken on its lane");
        self.published = self.published.map(|number| number + 1);
        match self.published {
            // A full queue that rejects publishes.
            Some(delivery_tag) if one_in(&mut context.oracle.rng, 40) => {
                context.oracle.messages[message].refused = true;
                context.send(Method::BasicNack { delivery_tag, flags: 0 });
            }
            number => {
                self.unconfirmed.extend(number);
                self.publish_times.push(context.oracle.now);
                route(&unit, context);
            }
        }
        Ok(())
    }

    fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome, context: &mut Context) {
        assert!(self.unacked.contains_key(&tag), "the broker was sent unknown delivery tag {tag}");
        self.settlement_times.push(context.oracle.now);
        let settled: Vec<_> = self.unacked.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true).collect();
        for (tag, held) in settled {
            if context.queues.0[held.1].name == STREAM {
                assert_eq!(outcome, Outcome::Acked, "illegal at the broker: a stream takes only acks");
            } else {
                context.oracle.check_settlement(held.0, outcome);
                if self.consumers.is_empty()
                    && context.drained
                    && !context.oracle.deliveries[held.0].consumer.is_empty()
                {
                    context.oracle.saw("settled on a drained link");
                }
            }
            match &mut self.transaction {
                Some(transaction) => transaction.settlements.push((tag, held, outcome)),
                None => self.apply(held, outcome, context.queues, context.oracle),
            }
        }
    }

    fn apply(&mut self, (serial, queue): Held, outcome: Outcome, queues: &mut Queues, oracle: &mut Oracle) {
        let delivery = &mut oracle.deliveries[serial];
        delivery.outcome = Some(outcome);
        for consumer in self.consumers.iter_mut().filter(|consumer| consumer.tag == delivery.consumer) {
            consumer.unacked = consumer.unacked.saturating_sub(1);
        }
        match outcome {
            Outcome::Requeued if queues.0[queue].name == STREAM => {}
            Outcome::Requeued => {
                queues.0[queue].messages.push_front(delivery.message);
                *queues.0[queue].requeued.entry(delivery.message).or_default() += 1;
            }
            Outcome::Acked => oracle.saw("delivery acked"),
            Outcome::Dropped => {}
        }
    }

    pub fn commit(&mut self, context: &mut Context) {
        let Transaction { publishes, settlements } = self.transaction.as_mut().map(std::mem::take).unwrap_or_default();
        let messages: Vec<_> = publishes.iter().map(|unit| context.oracle.identify(unit)).collect();
        let sent_with = |message: usize| {
            context.oracle.messages[message].committed_with.iter().filter(|&&it| !context.oracle.was_absorbed(it))
        };
        let whole = messages.iter().all(|&message| sent_with(message).eq(&messages));
        assert!(whole, "messages {messages:?} were committed, which are not one whole transaction");
        publishes.iter().for_each(|unit| route(unit, context));
        for (_, held, outcome) in settlements {
            self.apply(held, outcome, context.queues, context.oracle);
        }
    }

    pub fn roll_back(&mut self) {
        let undone = self.transaction.as_mut().map(std::mem::take).unwrap_or_default();
        self.unacked.extend(undone.settlements.into_iter().map(|(tag, held, _)| (tag, held)));
    }

    pub fn requeue_all(&mut self, queues: &mut Queues, oracle: &mut Oracle) {
        for held in std::mem::take(&mut self.unacked).into_values().rev() {
            self.apply(held, Outcome::Requeued, queues, oracle);
        }
    }

    pub fn check_buffers(&self, drained: bool, oracle: &Oracle) {
        let recent = |times: &[Time]| times.iter().filter(|&&at| oracle.now < at + BUFFERED_FOR).count();
        if self.failed || self.transaction.is_some() {
            return;
        }
        let confirmed = self.published.is_some() && self.unconfirmed.is_empty();
        assert!(confirmed || recent(&self.publish_times) < 2, "a close drops a burst of publishes");
        // A dropped ack only means a redelivery, as in any drain. And a delay on the way can bring
        // together what the proxy sent apart.
        let lately = oracle.now.saturating_sub(BUFFERED_FOR)..=oracle.now;
        let was_delayed =
            |owner| oracle.incidents.find(oracle.app_of(owner), &[Cause::SlowWire, Cause::Alarm], lately, |_| true);
        let settled =
            recent(&self.settlement_times) <= UNBUFFERED_SETTLEMENTS || drained || self.owner.is_some_and(was_delayed);
        assert!(settled, "a close drops a burst of acks");
    }

    /// Its link is being closed for a drain. Only a client that cannot fall quiet, or is on its way out, loses deliveries by that.
    pub fn check_drained(&self, oracle: &Oracle) {
        let Some(owner) = self.owner.filter(|_| !self.unacked.is_empty() && self.transaction.is_none()) else { return };
        // What comes for a sole consumer in a drain is kept from it.
        if oracle.soles.contains(&owner) && self.unacked.values().all(|&(it, _)| !oracle.deliveries[it].received) {
            return;
        }
        let ends =
            [Cause::OwnError, Cause::Refused, Cause::Reaped, Cause::GivenUp, Cause::NotHeld, Cause::ChannelFailed];
        let may_end = oracle.incidents.find(oracle.app_of(owner), &ends, Time::ZERO..=oracle.now, |_| true);
        let is_prompt = oracle.drained_at.is_some_and(|at| oracle.now < at + Duration::from_secs(5));
        assert!(
            may_end || !is_prompt || !oracle.scenario.message_heavy || oracle.has_left[oracle.app_of(owner)],
            "a drain requeues what a client holds"
        );
    }

    pub fn release(&mut self, queues: &mut Queues, oracle: &mut Oracle) {
        self.roll_back();
        self.requeue_all(queues, oracle);
        self.consumers.drain(..).for_each(|consumer| queues.consumer_left(consumer.queue));
        self.late.clear();
        self.unconfirmed.clear();
    }

    pub fn time_out(&mut self, _: &mut Context) -> Result<(), Refusal> {
        let Some(owner) = self.owner.filter(|_| !self.failed) else { return Ok(()) };
        Err(Refusal::new(code::PRECONDITION_FAILED, MethodId::default(), format_args!("ticket {owner} timed out")))
    }

    pub fn fail(&mut self, refusal: &Refusal, context: &mut Context) {
        self.failed = true;
        self.owner.into_iter().for_each(|owner| context.oracle.record(owner, Cause::ChannelFailed));
        self.release(context.queues, context.oracle);
        let Refusal { code, ref text, about: MethodId(class, method) } = *refusal;
        context.send(Method::ChannelClose { code, text: text.as_bytes(), class, method });
    }
}

fn route(unit: &Unit, context: &mut Context) {
    let Method::BasicPublish { exchange, routing_key, flags, .. } = unit.method() else { unreachable!() };
    let message = context.oracle.identify(unit);
    context.oracle.store(message, context.wire.core_closed);
    let route = (!exchange.is_empty()).then(|| (exchange.to_vec(), routing_key.to_vec()));
    assert!(route == context.oracle.messages[message].route, "the route of message {message} was changed");
    let mut queues = match exchange {
        [] => context.queues.find(routing_key).into_iter().collect(),
        _ => context.exchanges.route(exchange, routing_key),
    };
    queues.retain(|&queue| !context.queues.0[queue].deleted);
    queues.iter().for_each(|&queue| context.queues.0[queue].messages.push_back(message));
    if queues.is_empty() && flags & flag::PUBLISH_MANDATORY != 0 {
        let returned = Method::BasicReturn { code: 312, text: b"NO_ROUTE", exchange, routing_key };
        context.send_message(returned, message, None, None);
    } else if !queues.is_empty() && route.is_some() {
        context.oracle.saw("routed through an exchange");
    }
}
