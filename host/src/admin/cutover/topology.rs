//! The exchanges, queues and bindings that the new group is to have, and to lose.

use std::collections::BTreeSet;

use amqplug_core::cutover::subject;
use amqplug_core::frame::Method;

use super::calls::LoginId;

const MOST: usize = 100_000;

/// With the login to send it under.
pub type Request = (Vec<u8>, LoginId);

#[derive(Default)]
pub struct Topology {
    declared: BTreeSet<Vec<u8>>,
    /// Declares and binds that the new group has yet to be sent.
    pending: Vec<Request>,
    removals: Vec<Request>,
    /// The subjects of what was removed and made again, perhaps with other arguments.
    remade: BTreeSet<Vec<u8>>,
}

impl Topology {
    /// False if it was known.
    pub fn add(&mut self, request: &[u8], login: LoginId) -> bool {
        let is_new = self.declared.len() < MOST && self.declared.insert(request.into());
        self.pending.extend(is_new.then(|| (request.into(), login)));
        is_new
    }

    /// Each is a `subject`. Bindings go with what they join.
    pub fn remove(&mut self, removals: Vec<Request>) {
        let gone: BTreeSet<_> = removals.iter().map(|(subject, _)| subject).collect();
        let stays = |request: &Vec<u8>| gone.is_empty() || !subjects_of(request).iter().any(|it| gone.contains(it));
        self.declared.retain(stays);
        self.pending.retain(|(request, _)| stays(request));
        self.removals.extend(removals);
    }

    pub fn note_remade(&mut self, subject: Vec<u8>) {
        self.remade.extend((self.remade.len() < MOST).then_some(subject));
    }

    /// True once for each time.
    pub fn take_remade(&mut self, request: Method) -> bool {
        subject(request).is_some_and(|subject| self.remade.remove(&subject))
    }

    pub fn clear(&mut self) {
        self.declared.clear();
        self.pending.clear();
    }

    pub fn take_removals(&mut self) -> Vec<Request> {
        std::mem::take(&mut self.removals)
    }

    /// In an order in which they can be made: exchanges and queues, and then bindings.
    pub fn take_pending(&mut self) -> Vec<Request> {
        self.pending.sort_by_cached_key(|(request, _)| subjects_of(request).len());
        std::mem::take(&mut self.pending)
    }

    pub fn put_back(&mut self, requests: impl Iterator<Item = Request>) {
        self.pending.extend(requests);
    }

    pub fn declared(&self) -> impl Iterator<Item = Method<'_>> {
        self.declared.iter().filter_map(|request| Method::parse(request).ok())
    }
}

/// Its own, and for a binding those of its ends.
pub fn subjects_of(request: &[u8]) -> Vec<Vec<u8>> {
    let Ok(method) = Method::parse(request) else { return Vec::new() };
    let exchange = |exchange| Method::ExchangeDelete { ticket: 0, exchange, flags: 0 };
    let ends = match method {
        Method::QueueBind { queue, exchange: source, .. } => {
            vec![exchange(source), Method::QueueDelete { ticket: 0, queue, flags: 0 }]
        }
        Method::ExchangeBind { source, destination, .. } => vec![exchange(source), exchange(destination)],
        _ => Vec::new(),
    };
    ends.into_iter().chain([method]).filter_map(subject).collect()
}

#[cfg(test)]
mod tests {
    use amqplug_core::frame::Table;

    use super::*;

    #[test]
    fn a_binding_comes_after_its_queue_and_goes_with_it() {
        let (ticket, queue, flags, arguments) = (0, &b"q"[..], 0, Table::default());
        let declare = Method::QueueDeclare { ticket, queue, flags, arguments };
        let bind = Method::QueueBind { ticket, queue, exchange: b"x", routing_key: b"", flags, arguments }.to_vec();
        let (mut topology, login) = (Topology::default(), LoginId::default());
        assert!(topology.add(&bind, login) && topology.add(&declare.to_vec(), login) && !topology.add(&bind, login));
        assert_eq!(topology.take_pending(), [(declare.to_vec(), login), (bind.clone(), login)]);
        topology.remove(vec![(subject(declare).unwrap(), login)]);
        assert!(topology.declared().next().is_none() && topology.add(&bind, login));
    }
}
