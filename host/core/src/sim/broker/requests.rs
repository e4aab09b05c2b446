//! The model broker's answers to synchronous requests about channels, queues and consumers.

use super::channel::{Channel, Consumer, Context, Refusal, Transaction};
use super::queues::Queue;
use super::{STREAM_OFFSET, illegal};
use crate::Time;
use crate::frame::{Method, MethodId, Table, Value, code, flag};
use crate::sim::incidents::Cause;
use crate::sim::oracle::{Subscription, Ticket};
use crate::sim::topology::Item;
use crate::sim::wire::{Unit, text};

impl Channel {
    pub fn request(&mut self, unit: &Unit, context: &mut Context) -> Result<(), Refusal> {
        let (mut method, about) = (unit.method(), unit.id());
        if method.take_no_wait() {
            match method {
                Method::BasicCancel { tag, .. } if self.consumers.iter().all(|it| it.tag != tag) => return Ok(()),
                _ => illegal(unit, "with no-wait, whose failure nobody could place"),
            }
        }
        let precondition = |detail| Err(Refusal::new(code::PRECONDITION_FAILED, about, detail));
        match method {
            Method::ChannelOpen { .. } => context.send(Method::ChannelOpenOk { reserved: &[] }),
            Method::ChannelFlow { flags: 1 } => context.send(Method::ChannelFlowOk { flags: 1 }),
            Method::BasicQos { prefetch_size: 0, prefetch, flags } => {
                self.prefetch = if flags & flag::QOS_GLOBAL == 0 { prefetch } else { self.prefetch };
                context.send(Method::BasicQosOk {});
            }
            Method::ConfirmSelect { .. } if self.transaction.is_some() => return precondition("tx to confirm mode"),
            Method::ConfirmSelect { .. } => {
                self.published.get_or_insert(0);
                context.send(Method::ConfirmSelectOk {});
            }
            Method::TxSelect {} if self.published.is_some() => return precondition("confirm to tx mode"),
            Method::TxSelect {} => {
                self.transaction.get_or_insert_with(Transaction::default);
                context.send(Method::TxSelectOk {});
            }
            Method::TxCommit {} | Method::TxRollback {} if self.transaction.is_none() => {
                return precondition("channel is not transactional");
            }
            Method::TxCommit {} => {
                self.commit(context);
                self.late.push_back(Method::TxCommitOk {}.to_vec());
            }
            Method::TxRollback {} => {
                self.roll_back();
                context.send(Method::TxRollbackOk {});
            }
            Method::BasicRecover { flags: flag::REQUEUE } => {
                self.requeue_all(context.queues, context.oracle);
                context.send(Method::BasicRecoverOk {});
            }
            Method::QueueDeclare { ticket, queue, flags, arguments } => {
                self.declare(ticket, queue, flags, arguments, context)?;
            }
            Method::QueuePurge { ticket, queue, .. } => {
                let queue = self.look_up(ticket, queue, about, context)?;
                context.queues.0[queue].messages.clear();
                context.queues.0[queue].requeued.clear();
                context.send(Method::QueuePurgeOk { messages: ticket.into() });
            }
            Method::QueueDelete { ticket, queue, .. } => {
                match self.look_up(ticket, queue, about, context) {
                    Ok(queue) => context.queues.0[queue].deleted = true,
                    Err(refusal) if refusal.code == code::NOT_FOUND => {}
                    Err(refusal) => return Err(refusal),
                }
                context.send(Method::QueueDeleteOk { messages: ticket.into() });
            }
            Method::BasicGet { ticket, queue, flags } => {
                let queue = self.look_up(ticket, queue, about, context)?;
                self.deliver(queue, &[], flags & flag::GET_NO_ACK != 0, None, context);
            }
            Method::BasicConsume { tag, .. } if self.consumer_tags().any(|live| live == tag) => {
                illegal(unit, "with a tag that is in use")
            }
            Method::BasicConsume { ticket, queue, tag, flags, arguments } => {
                let queue = self.look_up(ticket, queue, about, context)?;
                if flags & flag::CONSUME_EXCLUSIVE != 0 {
                    context.oracle.check_sole(ticket, tag);
                }
                let offset = match arguments.get(STREAM_OFFSET) {
                    None => None,
                    Some(Value::Int(offset)) => Some(offset as usize),
                    Some(_) => {
                        return Err(Refusal::new(code::INTERNAL_ERROR, MethodId::default(), "an invalid offset"));
                    }
                };
                self.consume(ticket, queue, tag, flags & flag::CONSUME_NO_ACK != 0, offset, context);
            }
            Method::BasicCancel { tag, .. } => {
                if let Some(consumer) = self.consumers.extract_if(.., |consumer| consumer.tag == tag).next() {
                    if !consumer.started {
                        illegal(unit, "before consume-ok");
                    }
                    context.queues.consumer_left(consumer.queue);
                }
                self.settlement_times.clear();
                self.late.push_back(Method::BasicCancelOk { tag }.to_vec());
            }
            _ => return self.exchange_request(unit, context),
        }
        Ok(())
    }

    pub fn look_up(
        &mut self,
        ticket: Ticket,
        name: &[u8],
        about: MethodId,
        context: &Context,
    ) -> Result<usize, Refusal> {
        self.claim(ticket);
        let name = if name.is_empty() { &self.last_queue } else { name };
        let missing = || Refusal::new(code::NOT_FOUND, about, format_args!("no queue '{}'", text(name)));
        let at = context.queues.find(name).ok_or_else(missing)?;
        if context.queues.0[at].owner.is_some_and(|owner| owner != context.connection) {
            return Err(Refusal::new(code::RESOURCE_LOCKED, about, format_args!("locked queue '{}'", text(name))));
        }
        Ok(at)
    }

    fn declare(
        &mut self,
        ticket: Ticket,
        name: &[u8],
        flags: u8,
        arguments: Table,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let (about, passive) = (MethodId::QUEUE_DECLARE, flags & flag::PASSIVE != 0);
        if !passive && name.starts_with(b"amq.") {
            return Err(Refusal::new(code::ACCESS_REFUSED, about, "reserved prefix 'amq.'"));
        }
        let generated = format!("amq.gen-{}", context.queues.0.len());
        let name = if name.is_empty() { generated.as_bytes() } else { name };
        if !passive && context.queues.find(name).is_none() {
            let exclusive = flags & flag::QUEUE_EXCLUSIVE != 0;
            if exclusive && ticket != 0 {
                context.reserved_for.get_or_insert(context.oracle.app_of(ticket));
            }
            let label = arguments.text("label").unwrap_or(name).to_vec();
            context.check_replay(ticket, &Item::Queue(label.clone()));
            context.queues.0.push(Queue {
                name: name.to_vec(),
                label,
                owner: exclusive.then_some(context.connection),
                durable: flags & flag::DURABLE != 0,
                auto_delete: flags & flag::QUEUE_AUTO_DELETE != 0,
                ..Queue::default()
            });
        }
        self.look_up(ticket, name, about, context)?;
        self.last_queue = name.to_vec();
        context.send(Method::QueueDeclareOk { queue: name, messages: ticket.into(), consumers: 0 });
        Ok(())
    }

    fn consume(
        &mut self,
        ticket: Ticket,
        queue: usize,
        tag: &[u8],
        no_ack: bool,
        offset: Option<usize>,
        context: &mut Context,
    ) {
        let oracle = &mut *context.oracle;
        let tag = if tag.is_empty() { format!("amq.ctag-{}", oracle.consumers.len()).into() } else { tag.to_vec() };
        let first = Subscription { channel: ticket, prefetch: self.prefetch, since: oracle.now };
        let Subscription { channel, prefetch, .. } = *oracle.consumers.entry(tag.clone()).or_insert(first);
        self.claim(channel);
        let by_policy = oracle.channel_had(channel, &[Cause::PrefetchSet], Time::ZERO..=oracle.now);
        assert!(prefetch == self.prefetch || by_policy, "consumer {} lost its prefetch", text(&tag));
        if ticket == 0 {
            oracle.saw("consumer attached again");
        }
        context.queues.0[queue].consumers += 1;
        self.late.push_back(Method::BasicConsumeOk { tag: &tag }.to_vec());
        self.consumers.push(Consumer {
            tag,
            queue,
            no_ack,
            prefetch: self.prefetch,
            unacked: 0,
            offset,
            started: false,
        });
    }
}
