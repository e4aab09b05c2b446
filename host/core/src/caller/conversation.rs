//! One connection of a caller: calls as frames, and the answers to them as results.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use crate::frame::{ContentHeader, Frame, Kind, Method, MethodId, OVERHEAD, Parsed, code, flag};
use crate::id::{ClientId, Time};
use crate::message::Content;
use crate::policy::{CallRequest, CallResult, Disposition, OwnedMessage, Reply};
use crate::returns::Returns;

const CHANNEL: u16 = 1;

pub enum Heard {
    /// By the numbers of their calls.
    Results(Vec<(u64, CallResult)>),
    /// Of its channel or its connection.
    Close(Reply),
}

pub struct Conversation {
    id: ClientId,
    frame_max: u32,
    output: Vec<u8>,
    sent: usize,
    next_call: u64,
    /// The calls that await an answer, with their deadlines.
    requests: VecDeque<(u64, Time)>,
    /// From a publish's number to its call's.
    publishes: BTreeMap<u64, u64>,
    published: u64,
    returns: Returns,
    /// From the number of a get to its delivery tag and its deadline.
    receipts: BTreeMap<u64, (u64, Time)>,
    receipt_deadlines: BTreeSet<(Time, u64)>,
}

impl Conversation {
    pub fn new(id: ClientId, frame_max: u32) -> Self {
        let (output, requests, publishes, returns, receipts, receipt_deadlines) = Default::default();
        let mut new = Self {
            id,
            frame_max,
            output,
            sent: 0,
            next_call: 0,
            requests,
            publishes,
            published: 0,
            returns,
            receipts,
            receipt_deadlines,
        };
        new.put_method(Method::ChannelOpen { reserved: &[] });
        new.put_method(Method::ConfirmSelect { flags: 0 });
        new
    }

    pub fn id(&self) -> ClientId {
        self.id
    }

    /// Those with lower numbers have been written.
    pub fn next_call(&self) -> u64 {
        self.next_call
    }

    pub fn output(&self) -> &[u8] {
        &self.output[self.sent..]
    }

    pub fn sent(&mut self, count: usize) {
        self.sent += count;
        if self.sent == self.output.len() {
            (self.output, self.sent) = (Vec::new(), 0);
        }
    }

    fn put(&mut self, kind: Kind, payload: &[u8]) {
        Frame { kind, channel: CHANNEL, payload }.encode(&mut self.output);
    }

    fn put_method(&mut self, method: Method) {
        self.put(Kind::Method, &method.to_vec());
    }

    /// Returns the result, if there is nothing to wait for.
    pub fn write(&mut self, number: u64, request: &CallRequest, deadline: Time) -> Option<CallResult> {
        self.next_call = number + 1;
        let refused = |text| Some(CallResult::Refused(Reply::new(code::PRECONDITION_FAILED, text)));
        match request {
            CallRequest::Method(payload) if is_allowed(payload) => {
                self.requests.push_back((number, deadline));
                self.put(Kind::Method, payload);
            }
            CallRequest::Publish { message, mandatory }
                if message.exchange.len().max(message.routing_key.len()) <= 255 =>
            {
                self.publish(number, message, *mandatory);
            }
            CallRequest::Settle { receipt, disposition } if self.settle(*receipt, *disposition) => {
                return Some(CallResult::Done);
            }
            CallRequest::Settle { .. } => {
                return refused("PRECONDITION_FAILED - the broker has taken that message back");
            }
            _ => return refused("PRECONDITION_FAILED - a plugin cannot make that call"),
        }
        None
    }

    fn publish(
        &mut self,
        call: u64,
        OwnedMessage { exchange, routing_key, properties, body }: &OwnedMessage,
        mandatory: bool,
    ) {
        let method = Method::BasicPublish { ticket: 0, exchange, routing_key, flags: mandatory.into() }.to_vec();
        self.published += 1;
        self.publishes.insert(self.published, call);
        if mandatory {
            self.returns.expect(self.published, &Content::new(&method, properties, body));
        }
        let mut header = Vec::new();
        ContentHeader { body_size: body.len() as u64, properties }.encode(&mut header);
        self.put(Kind::Method, &method);
        self.put(Kind::Header, &header);
        body.chunks(self.frame_max as usize - OVERHEAD).for_each(|piece| self.put(Kind::Body, piece));
    }

    fn settle(&mut self, receipt: u64, disposition: Disposition) -> bool {
        let Some((delivery_tag, deadline)) = self.receipts.remove(&receipt) else { return false };
        self.receipt_deadlines.remove(&(deadline, receipt));
        self.put_method(match disposition {
            Disposition::Ack => Method::BasicAck { delivery_tag, flags: 0 },
            other => Method::BasicReject { delivery_tag, flags: (other == Disposition::Requeue).into() },
        });
        true
    }

    /// Requeues what is overdue, and returns the next deadline.
    pub fn expire_receipts(&mut self, now: Time) -> Option<Time> {
        loop {
            let &(deadline, receipt) = self.receipt_deadlines.first()?;
            if deadline > now {
                return Some(deadline);
            }
            self.settle(receipt, Disposition::Requeue);
        }
    }

    /// Takes the first method or message off `bytes`.
    pub fn read(&mut self, bytes: &mut &[u8]) -> Option<Heard> {
        let Ok(Parsed::Frame(frame, rest)) = Frame::parse(bytes, u32::MAX) else { return None };
        let (content, rest) =
            Content::following(frame, rest, u32::MAX).map_or((None, rest), |(it, rest)| (Some(it), rest));
        *bytes = rest;
        let answer = match (Method::parse(frame.payload).ok()?, content) {
            (Method::ChannelClose { code, text, .. } | Method::ConnectionClose { code, text, .. }, _) => {
                return Some(Heard::Close(Reply::new(code, String::from_utf8_lossy(text))));
            }
            (Method::BasicAck { delivery_tag, flags }, _) => {
                return Some(self.confirmed(delivery_tag, flags, &CallResult::Done));
            }
            (Method::BasicNack { delivery_tag, flags }, _) => {
                return Some(self.confirmed(delivery_tag, flags, &CallResult::Nacked));
            }
            (Method::BasicReturn { .. }, Some(content)) => {
                self.returns.note(&content);
                None
            }
            (Method::QueueDeclareOk { queue, messages, consumers }, _) => {
                Some(CallResult::Declared { queue: String::from_utf8_lossy(queue).into(), messages, consumers })
            }
            (
                Method::ExchangeDeclareOk {}
                | Method::ExchangeDeleteOk {}
                | Method::ExchangeUnbindOk {}
                | Method::QueueDeleteOk { .. }
                | Method::QueueUnbindOk {}
                | Method::ExchangeBindOk {}
                | Method::QueueBindOk {},
                _,
            ) => Some(CallResult::Done),
            (Method::BasicGetEmpty { .. }, _) => Some(CallResult::Empty),
            (Method::BasicGetOk { delivery_tag, flags, exchange, routing_key, .. }, Some(content)) => {
                let &(receipt, deadline) = self.requests.front()?;
                self.receipts.insert(receipt, (delivery_tag, deadline));
                self.receipt_deadlines.insert((deadline, receipt));
                let (properties, body) = (content.properties.into(), Arc::new(content.body().to_vec()));
                let message =
                    OwnedMessage { exchange: exchange.into(), routing_key: routing_key.into(), properties, body };
                Some(CallResult::Got { receipt, redelivered: flags & flag::REDELIVERED != 0, message })
            }
            _ => None,
        };
        Some(Heard::Results(
            answer.and_then(|result| Some((self.requests.pop_front()?.0, result))).into_iter().collect(),
        ))
    }

    fn confirmed(&mut self, last: u64, flags: u8, result: &CallResult) -> Heard {
        let first = if flags & flag::MULTIPLE != 0 { 0 } else { last };
        let settled = self.publishes.extract_if(first..=last, |_, _| true);
        let result =
            |(number, call)| (call, if self.returns.take(number) { CallResult::Returned } else { result.clone() });
        Heard::Results(settled.map(result).collect())
    }
}

/// Only what has an answer, can be made twice, and leaves nothing that belongs to the connection.
fn is_allowed(payload: &[u8]) -> bool {
    let Ok(mut method) = Method::parse(payload) else { return false };
    !method.take_no_wait()
        && match method {
            Method::QueueDeclare { flags, .. } => flags & flag::QUEUE_EXCLUSIVE == 0,
            Method::BasicGet { flags, .. } => flags & flag::GET_NO_ACK == 0,
            other => matches!(
                other.id(),
                MethodId::EXCHANGE_DECLARE
                    | MethodId::EXCHANGE_DELETE
                    | MethodId::EXCHANGE_BIND
                    | MethodId::EXCHANGE_UNBIND
                    | MethodId::QUEUE_BIND
                    | MethodId::QUEUE_UNBIND
                    | MethodId::QUEUE_DELETE
            ),
        }
}
