//! What a vhost's clients do between two surveys.

use std::collections::BTreeMap;

use super::account::Account;
use crate::frame::{Method, Publish, flag};
use crate::id::Time;
use crate::policy::ClientInfo;
use crate::rabbitmq::hazards::REPLY_TO;

const MOST_WATCHED: usize = 4096;

/// What a client has done, which may be over before a survey sees it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Exchange(Vec<u8>),
    /// Published to through the default exchange.
    Queue(Vec<u8>),
    /// With basic.get.
    PolledQueue(Vec<u8>),
    /// Empty if the broker names it.
    TemporaryQueue(Vec<u8>),
}

pub(crate) fn declares_temporary_queue(method: Method) -> bool {
    matches!(method, Method::QueueDeclare { queue, flags, .. } if flags & flag::PASSIVE == 0
        && (queue.is_empty() || flags & (flag::QUEUE_EXCLUSIVE | flag::QUEUE_AUTO_DELETE) != 0))
}

/// The latest declare, bind, delete or unbind of one thing.
pub struct Change {
    pub at: Time,
    pub request: Vec<u8>,
    pub account: Account,
    /// By this request or by one before it.
    pub was_removed: bool,
}

#[derive(Default)]
pub struct Notes {
    pub uses: BTreeMap<Use, Account>,
    /// By their `subject`.
    pub changes: BTreeMap<Vec<u8>, Change>,
}

pub fn is_removal(request: Method) -> bool {
    use Method::{ExchangeDelete, ExchangeUnbind, QueueDelete, QueueUnbind};
    matches!(request, QueueDelete { .. } | ExchangeDelete { .. } | QueueUnbind { .. } | ExchangeUnbind { .. })
}

/// The same for a request that makes something and for one that removes it.
pub fn subject(request: Method) -> Option<Vec<u8>> {
    let (ticket, flags) = (0, 0);
    let removal = match request {
        Method::QueueDeclare { queue, .. } | Method::QueueDelete { queue, .. } => {
            Method::QueueDelete { ticket, queue, flags }
        }
        Method::ExchangeDeclare { exchange, .. } | Method::ExchangeDelete { exchange, .. } => {
            Method::ExchangeDelete { ticket, exchange, flags }
        }
        Method::QueueBind { queue, exchange, routing_key, arguments, .. }
        | Method::QueueUnbind { queue, exchange, routing_key, arguments, .. } => {
            Method::QueueUnbind { ticket, queue, exchange, routing_key, arguments }
        }
        Method::ExchangeBind { destination, source, routing_key, arguments, .. }
        | Method::ExchangeUnbind { destination, source, routing_key, arguments, .. } => {
            Method::ExchangeUnbind { ticket, destination, source, routing_key, flags, arguments }
        }
        _ => return None,
    };
    Some(removal.to_vec())
}

/// Notes what one vhost's clients use and change.
pub(crate) struct Watch {
    vhost: String,
    /// The group that its cutover leaves. A plan to undo one has a watch of its own.
    from: String,
    notes: Notes,
}

impl Watch {
    pub fn new(vhost: &str, from: &str) -> Self {
        Self { vhost: vhost.into(), from: from.into(), notes: Notes::default() }
    }

    pub fn is_for(&self, vhost: &str, from: &str) -> bool {
        self.vhost == vhost && self.from == from
    }

    #[cold]
    pub fn note_publish(&mut self, client: &ClientInfo, Publish { exchange, routing_key, .. }: Publish) {
        if client.broker_vhost() != self.vhost {
        } else if !exchange.is_empty() {
            self.note(client, Use::Exchange(exchange.into()));
        } else if !routing_key.is_empty() && !routing_key.starts_with(REPLY_TO) && !routing_key.starts_with(b"amq.gen-")
        {
            self.note(client, Use::Queue(routing_key.into()));
        }
    }

    #[cold]
    pub fn note_request(&mut self, client: &ClientInfo, method: Method) {
        match method {
            Method::BasicConsume { queue, .. } if queue == REPLY_TO => {
                self.note(client, Use::TemporaryQueue(queue.into()))
            }
            Method::BasicGet { queue, .. } => self.note(client, Use::PolledQueue(queue.into())),
            Method::QueueDeclare { queue, .. } if declares_temporary_queue(method) => {
                self.note(client, Use::TemporaryQueue(queue.into()));
            }
            _ => {}
        }
    }

    /// For a request that the broker has granted.
    #[cold]
    pub fn note_change(&mut self, client: &ClientInfo, request: Method, at: Time) {
        let is_watched = client.broker_vhost() == self.vhost && !client.is_caller;
        let Some((account, subject)) = Account::of(client).filter(|_| is_watched).zip(subject(request)) else { return };
        let changes = &mut self.notes.changes;
        if changes.len() < MOST_WATCHED || changes.contains_key(&subject) {
            let was_removed = changes.get(&subject).is_some_and(|it| it.was_removed) || is_removal(request);
            changes.insert(subject, Change { at, request: request.to_vec(), account, was_removed });
        }
    }

    fn note(&mut self, client: &ClientInfo, what: Use) {
        if client.broker_vhost() == self.vhost
            && !client.is_caller
            && (self.notes.uses.len() < MOST_WATCHED
                || matches!(&what, Use::TemporaryQueue(_) if self.notes.uses.len() == MOST_WATCHED))
            && let Some(account) = Account::of(client)
        {
            self.notes.uses.entry(what).or_insert(account);
        }
    }

    pub fn finish(self) -> Notes {
        self.notes
    }
}
