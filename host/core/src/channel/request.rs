//! A client's synchronous request.

use crate::charge::{Charge, allocation};
use crate::frame::{Method, MethodId, flag};
use crate::id::Time;
use crate::names::Translator;
use crate::policy::{Deferral, Resumed};
use crate::rabbitmq::FAILOVER_TIME;
use crate::rabbitmq::hazards::REPLY_TO;
use crate::recovery::retry;

/// A request that is in flight at this many losses is taken to be their cause.
const MOST_LOSSES: u8 = 5;

pub struct Request {
    /// In the client's names, and never with no-wait, so that every request has an answer.
    payload: Vec<u8>,
    wants_answer: bool,
    is_answered: bool,
    /// Plugins have seen it.
    is_filtered: bool,
    deferral: Option<Box<Deferral>>,
    /// How often its link was lost before the answer came.
    losses: u8,
    /// When the broker first refused it, after a loss, for a lock.
    locked_since: Option<Time>,
    charge: Charge,
}

impl Request {
    pub fn new(mut method: Method) -> Self {
        let mut wants_answer = !method.take_no_wait();
        if let Method::BasicRecoverAsync { flags } = method {
            (method, wants_answer) = (Method::BasicRecover { flags }, false);
        }
        let payload = method.to_vec();
        Self {
            charge: Charge::of(allocation(payload.capacity())),
            payload,
            wants_answer,
            is_answered: false,
            is_filtered: false,
            deferral: None,
            losses: 0,
            locked_since: None,
        }
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    fn set_payload(&mut self, payload: Vec<u8>) {
        self.charge.set(allocation(payload.capacity()));
        self.payload = payload;
    }

    pub fn weight(&self) -> usize {
        allocation(self.payload.capacity())
    }

    pub fn id(&self) -> MethodId {
        MethodId::of(&self.payload)
    }

    pub fn method(&self) -> Option<Method<'_>> {
        Method::parse(&self.payload).ok()
    }

    pub fn wants_answer(&self) -> bool {
        self.wants_answer
    }

    /// The proxy has answered in the broker's place.
    pub fn mark_answered(&mut self) {
        (self.wants_answer, self.is_answered) = (false, true);
    }

    pub fn is_answered(&self) -> bool {
        self.is_answered
    }

    pub fn is_filtered(&self) -> bool {
        self.is_filtered
    }

    pub fn deferral(&self) -> Option<&Deferral> {
        self.deferral.as_deref()
    }

    pub fn resume(&mut self) -> Resumed {
        Deferral::resume(self.deferral.take())
    }

    /// Whether the client wants an answer is not a plugin's to change. With a `deferral`, they are to see it again.
    pub fn note_verdict(&mut self, replacement: Option<Method>, deferral: Option<Box<Deferral>>) {
        (self.is_filtered, self.deferral) = (deferral.is_none(), deferral);
        if let Some(method) = replacement {
            self.set_payload(Self::new(method).payload);
        }
    }

    /// The empty name means the channel's last declared queue, which the broker would forget in a move.
    pub fn fill_in_queue(&mut self, last: &[u8], names: Option<Translator>) {
        let mapped_key = names.map(|names| names.key_for(last));
        let Some(mut method) = self.method() else { return };
        match &mut method {
            Method::QueueDeclare { .. } => return,
            Method::QueueBind { queue: [], routing_key: key @ [], .. }
            | Method::QueueUnbind { queue: [], routing_key: key @ [], .. } => {
                *key = mapped_key.as_deref().unwrap_or(last)
            }
            _ => {}
        }
        if let Some(queue @ []) = method.queue_mut() {
            *queue = last;
            self.set_payload(method.to_vec());
        }
    }

    /// From a queue, which direct reply-to is not.
    pub fn takes_messages(&self) -> bool {
        matches!(self.id(), MethodId::BASIC_CONSUME | MethodId::BASIC_GET)
            && self.method().and_then(Method::queue) != Some(REPLY_TO)
    }

    /// Made twice, or late, it destroys what its client did not mean.
    pub fn is_destructive(&self) -> bool {
        match self.method() {
            Some(Method::BasicGet { flags, .. }) => flags & flag::GET_NO_ACK != 0,
            Some(Method::QueuePurge { .. } | Method::QueueDelete { .. } | Method::ExchangeDelete { .. }) => true,
            _ => false,
        }
    }

    pub fn may_be_repeated(&self) -> bool {
        !self.is_destructive() && self.losses < MOST_LOSSES
    }

    /// Its lane has ended before the answer. False if it must not be sent again.
    pub fn note_unanswered(&mut self, link_was_lost: bool) -> bool {
        let may_retry = self.may_be_repeated();
        self.losses += u8::from(link_was_lost);
        may_retry
    }

    /// It may be what makes the broker close links.
    pub fn is_suspect(&self) -> bool {
        self.losses > 1
    }

    /// A request that is sent again after a loss can be locked out by its own first copy, until the
    /// broker notices that the old link is dead. Returns when to try once more, if at all.
    pub fn note_locked_out(&mut self, now: Time) -> Option<Time> {
        let takes_lock = match self.method()? {
            Method::QueueDeclare { flags, .. } => {
                flags & (flag::PASSIVE | flag::QUEUE_EXCLUSIVE) == flag::QUEUE_EXCLUSIVE
            }
            Method::BasicConsume { flags, .. } => flags & flag::CONSUME_EXCLUSIVE != 0,
            _ => false,
        };
        if !takes_lock || self.losses == 0 {
            return None;
        }
        let since = *self.locked_since.get_or_insert(now);
        (now < since + FAILOVER_TIME).then(|| retry::next_try(since, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Table;
    use crate::testing::{consume, declare, ms};

    #[test]
    fn a_request_without_an_answer_is_sent_as_one_with() {
        let request = Request::new(declare("q", 16));
        assert_eq!((request.method(), request.wants_answer()), (Some(declare("q", 0)), false));
        let request = Request::new(Method::BasicRecoverAsync { flags: 1 });
        assert_eq!((request.id(), request.wants_answer()), (MethodId::BASIC_RECOVER, false));
    }

    #[test]
    fn the_empty_name_is_the_last_queue_except_in_a_declare() {
        let bind = |queue, routing_key| {
            let arguments = Table::default();
            Method::QueueBind { ticket: 0, queue, exchange: b"x", routing_key, flags: 0, arguments }
        };
        for (sent, meant) in [
            (bind(b"", b""), bind(b"last", b"last")),
            (bind(b"", b"key"), bind(b"last", b"key")),
            (bind(b"other", b""), bind(b"other", b"")),
            (declare("", 0), declare("", 0)),
        ] {
            let mut request = Request::new(sent);
            request.fill_in_queue(b"last", None);
            assert_eq!(request.method(), Some(meant));
        }
    }

    #[test]
    fn only_what_can_be_done_twice_is_sent_again_and_not_for_ever() {
        assert!(!Request::new(Method::QueuePurge { ticket: 0, queue: b"q", flags: 0 }).note_unanswered(true));
        assert!(
            !Request::new(Method::BasicGet { ticket: 0, queue: b"q", flags: flag::GET_NO_ACK }).note_unanswered(true)
        );
        let mut request = Request::new(declare("q", 0));
        assert!((0..100).all(|_| request.note_unanswered(false)) && !request.is_suspect());
        assert_eq!((0..100).take_while(|_| request.note_unanswered(true)).count(), usize::from(MOST_LOSSES));
        assert!(request.is_suspect());
    }

    #[test]
    fn a_lock_is_waited_out_only_after_a_loss() {
        let mut request = Request::new(consume("q", "t", flag::CONSUME_EXCLUSIVE));
        assert_eq!(request.note_locked_out(ms(0)), None);
        request.note_unanswered(true);
        assert_eq!(request.note_locked_out(ms(1000)), Some(ms(1025)));
        assert_eq!(request.note_locked_out(ms(1000) + FAILOVER_TIME), None);
    }
}
