//! What a client does of its own accord.

use fastrand::Rng;

use super::{App, Channel, Consumer, Detail, Mode, Queue};
use crate::frame::{Method, MethodId, Properties, Table, TableBuilder, Value, code, flag};
use crate::sim::broker::{STREAM, STREAM_OFFSET, WORK_QUEUES};
use crate::sim::incidents::Cause;
use crate::sim::oracle::{LARGEST_BODY, Oracle, Outcome, Subscription};
use crate::sim::scenario::{Scenario, millis, one_in, pick};
use crate::sim::topology::{Effect, Item};
use crate::sim::wire::content;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Open,
    Publish,
    Burst,
    Confirm,
    Transact,
    Qos,
    Declare,
    Inspect,
    Delete,
    DeclareExchange,
    DeleteExchange,
    Bind,
    Unbind,
    Consume,
    Stream,
    Cancel,
    Get,
    Settle,
    Recover,
    Close,
    CloseTwice,
    UpdateSecret,
    StopReading,
    ChannelError,
    Mistake,
    Leave,
}

impl Operation {
    /// What one client does, each operation as often as it is likely.
    pub fn mix(rng: &mut Rng, &Scenario { topology_heavy, message_heavy, .. }: &Scenario) -> Vec<Self> {
        use Operation::*;
        let groups: [(u32, &[Self]); 21] = [
            (100, &[Open, Close]),
            (80, &[Publish, Publish, Publish, Publish, Publish, Burst]),
            (50, &[Confirm, Confirm, Confirm]),
            (20, &[Transact, Transact, Transact, Transact]),
            (50, &[Qos, Qos]),
            (50, &[Declare, Declare, Inspect, Inspect]),
            (20, &[Delete]),
            (50, &[DeclareExchange, Bind, Bind, Bind]),
            (25, &[Unbind]),
            (15, &[DeleteExchange]),
            (55, &[Consume, Consume, Consume, Settle, Settle, Settle]),
            (15, &[Stream, Settle]),
            (30, &[Cancel]),
            (25, &[Get, Get, Settle]),
            (10, &[Recover]),
            (20, &[CloseTwice]),
            (10, &[UpdateSecret]),
            (15, &[StopReading]),
            (15, &[ChannelError]),
            (15, &[Mistake]),
            (25, &[Leave]),
        ];
        let topology = [Declare, Declare, DeclareExchange, Bind, Bind, Bind, Bind, Bind, Unbind, Publish, Close];
        let working = [
            Qos, Qos, Qos, Consume, Consume, Settle, Settle, Settle, Settle, Settle, Confirm, Confirm, Burst, Burst,
            Declare,
        ];
        let scale = if topology_heavy || message_heavy { 400 } else { 100 };
        let chosen = groups.into_iter().filter(|(percent, _)| rng.u32(..scale) < *percent).flat_map(|(_, it)| it);
        chosen
            .chain(topology.iter().filter(|_| topology_heavy))
            .chain(working.iter().filter(|_| message_heavy))
            .copied()
            .collect()
    }
}

impl App {
    pub(super) fn act(&mut self, oracle: &mut Oracle) {
        self.actions_left -= 1;
        for channel in self.channels.values_mut().filter(|channel| channel.awaited.is_empty() && channel.closes == 0) {
            channel.progress_at = oracle.now;
        }
        self.next_action = oracle.now + millis(&mut oracle.rng, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 3, 30, 510, 1100]);
        let usable = self.channels.iter().filter(|(_, channel)| channel.closes == 0).map(|(&number, _)| number);
        let (usable, operation) = (usable.collect::<Vec<_>>(), pick(&mut oracle.rng, &self.operations));
        let Some(number) = oracle.rng.choice(usable).filter(|_| operation != Operation::Open) else {
            if let Some(number) = (1..=3).find(|number| !self.channels.contains_key(number)) {
                self.open(number, oracle);
            }
            return;
        };
        match operation {
            Operation::Open => {}
            Operation::Publish | Operation::Burst => {
                for _ in 0..if operation == Operation::Burst { oracle.rng.u8(2..12) } else { 1 } {
                    let (exchange, key) = self.any_route(oracle);
                    self.publish(number, &exchange, &key, oracle);
                }
            }
            Operation::Confirm if self.channel(number).mode != Mode::Transaction => {
                self.ask(number, Method::ConfirmSelect { flags: one_in(&mut oracle.rng, 4).into() }, Detail::Nothing);
                self.channel(number).mode = Mode::Confirm;
            }
            Operation::Confirm => {}
            Operation::Transact => self.transact(number, oracle),
            Operation::Qos => {
                let (limits, chances) =
                    if oracle.scenario.message_heavy { ([1, 2, 3, 5], 30) } else { ([0, 1, 3, 100], 6) };
                let (prefetch, global) = (pick(&mut oracle.rng, &limits), one_in(&mut oracle.rng, chances));
                self.ask(
                    number,
                    Method::BasicQos { prefetch_size: 0, prefetch, flags: global.into() },
                    Detail::Nothing,
                );
                self.channel(number).had_global_prefetch |= global;
                if !global {
                    self.channel(number).prefetch = prefetch;
                }
            }
            Operation::Declare => self.declare(number, oracle),
            Operation::Inspect => self.inspect(number, oracle),
            Operation::Delete
            | Operation::DeclareExchange
            | Operation::DeleteExchange
            | Operation::Bind
            | Operation::Unbind
                if self.is_changing_topology() => {}
            Operation::Delete => self.delete(number, oracle),
            Operation::DeclareExchange => self.declare_any_exchange(number, oracle),
            Operation::DeleteExchange => self.delete_exchange(number, oracle),
            Operation::Bind => self.bind(number, oracle),
            Operation::Unbind => self.unbind(number, oracle),
            Operation::Consume => self.consume(number, oracle),
            Operation::Stream => {
                self.move_consumers(number, oracle);
                self.consume_stream(number);
            }
            Operation::Cancel => {
                if let Some(consumer) = self.channel(number).consumers.iter_mut().find(|consumer| !consumer.ending) {
                    consumer.ending = true;
                    let (tag, flags) = (consumer.tag.clone(), one_in(&mut oracle.rng, 4).into());
                    self.channel(number).has_cancelled = true;
                    self.ask(number, Method::BasicCancel { tag: &tag, flags }, Detail::Named(tag.clone()));
                }
            }
            Operation::Get => {
                self.move_consumers(number, oracle);
                let (queue, no_ack) = (self.use_queue(number, oracle), one_in(&mut oracle.rng, 3));
                let (ticket, flags) = (self.channel(number).ticket, no_ack.into());
                self.ask(number, Method::BasicGet { ticket, queue: &queue, flags }, Detail::Get { no_ack });
            }
            Operation::Settle => self.settle(number, oracle),
            Operation::Recover if self.channel(number).streams => {}
            Operation::Recover => {
                self.move_consumers(number, oracle);
                self.channel(number).recovered = true;
                self.ask(number, Method::BasicRecover { flags: flag::REQUEUE }, Detail::Nothing);
            }
            Operation::Close => self.close(number),
            Operation::CloseTwice => self.close_twice(number, oracle),
            Operation::UpdateSecret => {
                self.channels.keys().for_each(|&number| self.move_consumers(number, oracle));
                self.secrets_awaited += 1;
                self.has_own_secret = true;
                self.send(0, Method::UpdateSecret { secret: b"token", reason: &[self.index as u8] });
            }
            Operation::StopReading => self.reads_from = oracle.now + millis(&mut oracle.rng, &[20, 900, 4000]),
            Operation::ChannelError => self.make_channel_error(number, oracle),
            Operation::Mistake if one_in(&mut oracle.rng, 2) => self.make_mistake(oracle),
            Operation::Leave if one_in(&mut oracle.rng, 2) => self.leave(oracle),
            Operation::Mistake | Operation::Leave => {}
        }
    }

    pub(super) fn channel(&mut self, number: u16) -> &mut Channel {
        self.channels.get_mut(&number).unwrap()
    }

    pub(super) fn open(&mut self, number: u16, oracle: &mut Oracle) {
        let awaited = [(MethodId::CHANNEL_OPEN_OK, Detail::Nothing)].into();
        self.channels.insert(
            number,
            Channel {
                ticket: oracle.new_ticket(self.index, number),
                awaited,
                progress_at: oracle.now,
                ..Channel::default()
            },
        );
        self.most_channels = self.most_channels.max(self.channels.len()).max(number.into());
        self.send(number, Method::ChannelOpen { reserved: &[] });
    }

    pub(super) fn close(&mut self, number: u16) {
        self.send(number, Method::ChannelClose { code: code::SUCCESS, text: b"done", class: 0, method: 0 });
        self.channel(number).closes += 1;
    }

    pub(super) fn ask(&mut self, number: u16, mut request: Method, detail: Detail) {
        self.send(number, request);
        if !request.take_no_wait() {
            self.channel(number).awaited.push_back((request.id().answer().unwrap(), detail));
        } else {
            self.channel(number).has_asked_without_waiting = true;
        }
    }

    /// It is about to do what needs the channel's consumers on the client's own link.
    fn move_consumers(&self, number: u16, oracle: &Oracle) {
        let ticket = self.channels[&number].ticket;
        if oracle.scenario.shares_consumers && ticket != 0 {
            oracle.record(ticket, Cause::ConsumersMoved);
        }
    }

    fn new_name(&mut self, kind: &str) -> Vec<u8> {
        self.names_used += 1;
        format!("{kind}{}.{}", self.index, self.names_used - 1).into()
    }

    pub(super) fn any_queue(&self, oracle: &mut Oracle) -> Vec<u8> {
        match oracle.rng.choice(&self.queues).filter(|_| !one_in(&mut oracle.rng, 3)) {
            Some(queue) => queue.name.clone(),
            None => pick(&mut oracle.rng, &WORK_QUEUES).to_vec(),
        }
    }

    /// An auto-delete queue is left to its first channel, since a race with its deletion is nobody's fault.
    pub(super) fn use_queue(&mut self, number: u16, oracle: &mut Oracle) -> Vec<u8> {
        let (name, ticket) = (self.any_queue(oracle), self.channel(number).ticket);
        if let Some(queue) = self.queues.iter_mut().find(|queue| queue.name == name && queue.used_by != ticket) {
            if queue.flags & flag::QUEUE_AUTO_DELETE != 0 {
                return WORK_QUEUES[0].to_vec();
            }
            queue.used_by = 0;
        }
        name
    }

    /// The empty name, where that would mean the same.
    pub(super) fn name_or_empty(&mut self, number: u16, name: &[u8]) -> Vec<u8> {
        if self.channel(number).last_queue.as_deref() == Some(name) { Vec::new() } else { name.to_vec() }
    }

    pub(super) fn publish(&mut self, number: u16, exchange: &[u8], routing_key: &[u8], oracle: &mut Oracle) {
        let size = match oracle.rng.u8(..30) {
            0..8 if oracle.scenario.large_messages => pick(&mut oracle.rng, &[20_000, 131_064, 140_000, LARGEST_BODY]),
            0 => 9000,
            1 => 0,
            _ => oracle.rng.usize(..40),
        };
        self.published_at = Some(oracle.now);
        let ticket = self.channel(number).ticket;
        let (message, flags) = (oracle.new_message(ticket, size), oracle.rng.bool().into());
        oracle.messages[message].route = (!exchange.is_empty()).then(|| (exchange.to_vec(), routing_key.to_vec()));
        trace!("    message {message}, of {size} bytes:");
        self.send(number, Method::BasicPublish { ticket, exchange, routing_key, flags });
        let (id, frame_max) = (message.to_be_bytes(), self.frame_max);
        let reply_to = self.queues.first().map(|queue| &queue.name[..]);
        let properties = Properties { message_id: Some(&id), reply_to, ..Properties::default() };
        let frames = content(number, properties, oracle.body(message), frame_max);
        let channel = self.channel(number);
        channel.unsent = frames;
        if size as u64 > oracle.limits.message_size.min(oracle.limits.buffer_total as u64) {
            oracle.record(ticket, Cause::OwnError);
        }
        channel.published.push(message);
        match channel.mode {
            Mode::Plain => {}
            Mode::Confirm => {
                channel.last_publish += 1;
                channel.unconfirmed.insert(channel.last_publish, message);
            }
            Mode::Transaction => channel.uncommitted.push(message),
        }
        let unfinished = self.channels.values().flat_map(|channel| &channel.unsent).map(Vec::len).sum::<usize>();
        self.most_unfinished = self.most_unfinished.max(unfinished as u64);
        if !one_in(&mut oracle.rng, 6) {
            self.flush(number);
        }
    }

    fn transact(&mut self, number: u16, oracle: &mut Oracle) {
        self.flush(number);
        let channel = self.channel(number);
        let (messages, settled) = (channel.uncommitted.split_off(0), channel.settled_in_transaction.split_off(0));
        match channel.mode {
            Mode::Confirm => {}
            Mode::Plain => {
                channel.mode = Mode::Transaction;
                self.move_consumers(number, oracle);
                self.ask(number, Method::TxSelect {}, Detail::Nothing);
            }
            Mode::Transaction if one_in(&mut oracle.rng, 3) => {
                channel.unacked.extend(settled);
                self.ask(number, Method::TxRollback {}, Detail::Nothing);
            }
            Mode::Transaction => {
                messages.iter().for_each(|&message| oracle.messages[message].committed_with.clone_from(&messages));
                self.ask(number, Method::TxCommit {}, Detail::Committed(messages));
            }
        }
    }

    fn declare(&mut self, number: u16, oracle: &mut Oracle) {
        let (exclusive, auto_delete) = (flag::QUEUE_EXCLUSIVE, flag::QUEUE_AUTO_DELETE);
        let kinds = [("plain", 0), ("durable", flag::DURABLE), ("own", exclusive), ("auto", auto_delete)];
        let (kind, flags) = pick(&mut oracle.rng, &kinds);
        let (label, ticket) = (self.new_name(kind), self.channel(number).ticket);
        let (name, arguments) = match flags != flag::DURABLE && one_in(&mut oracle.rng, 3) {
            true => (Vec::new(), TableBuilder::default().with("label", Value::Text(&label))),
            false => (label.clone(), TableBuilder::default()),
        };
        let queue = Queue { name: name.clone(), label, flags, used_by: ticket, since: oracle.now };
        let request = Method::QueueDeclare { ticket, queue: &name, flags, arguments: arguments.table() };
        self.ask(number, request, Detail::Declared(queue));
        self.channel(number).last_queue = Some(name);
    }

    fn inspect(&mut self, number: u16, oracle: &mut Oracle) {
        let (name, ticket, arguments) = (self.use_queue(number, oracle), self.channel(number).ticket, Table::default());
        if one_in(&mut oracle.rng, 3) {
            let queue = &self.name_or_empty(number, &name);
            return self.ask(number, Method::QueuePurge { ticket, queue, flags: 0 }, Detail::Nothing);
        }
        let request = Method::QueueDeclare { ticket, queue: &name, flags: flag::PASSIVE, arguments };
        self.ask(number, request, Detail::Named(name.clone()));
        self.channel(number).last_queue = Some(name);
    }

    fn delete(&mut self, number: u16, oracle: &mut Oracle) {
        let ticket = self.channel(number).ticket;
        let Some(queue) = self.queues.extract_if(.., |queue| queue.used_by == ticket).next() else { return };
        let channel = self.channel(number);
        let starting = channel.awaited.iter_mut().filter_map(|(_, detail)| match detail {
            Detail::Consumer(consumer) => Some(consumer),
            _ => None,
        });
        starting.chain(&mut channel.consumers).for_each(|consumer| consumer.ending |= consumer.queue == queue.name);
        self.change(
            number,
            Method::QueueDelete { ticket, queue: &queue.name, flags: 0 },
            Item::Queue(queue.label),
            Effect::Removes,
            oracle,
        );
    }

    fn consume(&mut self, number: u16, oracle: &mut Oracle) {
        let (name, ticket) = (self.use_queue(number, oracle), self.channel(number).ticket);
        let own_queue =
            self.queues.extract_if(.., |it| it.name == name && it.flags & flag::QUEUE_AUTO_DELETE != 0).next();
        let tag = if one_in(&mut oracle.rng, 4) { Vec::new() } else { self.new_name("c") };
        let no_wait = !tag.is_empty() && one_in(&mut oracle.rng, 5);
        let flags = if one_in(&mut oracle.rng, 4) { flag::CONSUME_NO_ACK } else { 0 } | if no_wait { 8 } else { 0 };
        // The broker gives it no rival. It is there for what the proxy owes such a consumer in a move.
        let is_sole = oracle.scenario.message_heavy && WORK_QUEUES.contains(&&name[..]) && one_in(&mut oracle.rng, 8);
        let flags = flags | if is_sole { flag::CONSUME_EXCLUSIVE } else { 0 };
        if !tag.is_empty() {
            let prefetch = self.channel(number).prefetch;
            oracle.consumers.insert(tag.clone(), Subscription { channel: ticket, prefetch, since: oracle.now });
        }
        let is_bounded = self.channel(number).prefetch > 0 && !self.channel(number).had_global_prefetch;
        if flags & flag::CONSUME_NO_ACK != 0 || is_sole || !is_bounded || !WORK_QUEUES.contains(&&name[..]) {
            self.move_consumers(number, oracle);
        }
        let queue = &self.name_or_empty(number, &name);
        let consumer = Consumer { tag: tag.clone(), queue: name, own_queue, since: oracle.now, ..Consumer::default() };
        self.channel(number).consumers.extend(no_wait.then(|| consumer.clone()));
        let request = Method::BasicConsume { ticket, queue, tag: &tag, flags, arguments: Table::default() };
        self.ask(number, request, Detail::Consumer(consumer));
    }

    fn consume_stream(&mut self, number: u16) {
        let (tag, from_start) = (self.new_name("c"), TableBuilder::default().with(STREAM_OFFSET, Value::Int(0)));
        self.channel(number).streams = true;
        let (ticket, arguments) = (self.channel(number).ticket, from_start.table());
        let consumer = Consumer { tag: tag.clone(), queue: STREAM.to_vec(), ..Consumer::default() };
        self.ask(
            number,
            Method::BasicConsume { ticket, queue: STREAM, tag: &tag, flags: 0, arguments },
            Detail::Consumer(consumer),
        );
    }

    fn settle(&mut self, number: u16, oracle: &mut Oracle) {
        for _ in 0..pick(&mut oracle.rng, &[1, 1, 3, 50]) {
            let channel = self.channel(number);
            let Some(&delivery_tag) = oracle.rng.choice(channel.unacked.keys()) else { return };
            let multiple = one_in(&mut oracle.rng, if channel.unacked.len() < 20 { 3 } else { 60 });
            let outcome = match oracle.rng.u8(..8) {
                _ if channel.streams => Outcome::Acked,
                0 => Outcome::Requeued,
                1 => Outcome::Dropped,
                _ => Outcome::Acked,
            };
            let first = if multiple { 0 } else { delivery_tag };
            for (tag, serial) in channel.unacked.extract_if(first..=delivery_tag, |_, _| true) {
                oracle.deliveries[serial].asked.push(outcome);
                channel.settled_in_transaction.extend((channel.mode == Mode::Transaction).then_some((tag, serial)));
            }
            let requeue = u8::from(outcome == Outcome::Requeued);
            let method = match outcome {
                Outcome::Acked => Method::BasicAck { delivery_tag, flags: multiple.into() },
                _ if multiple => Method::BasicNack { delivery_tag, flags: flag::MULTIPLE | requeue << 1 },
                _ => Method::BasicReject { delivery_tag, flags: requeue },
            };
            self.send(number, method);
        }
    }
}
