//! The topology that a client declared, kept so it can be declared again. What a broker would forget is always kept.
//! Names are the client's own; `broker_name` gives a server-named queue's current one.

mod bindings;
mod durable;
mod entry;
mod leases;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bindings::Bindings;
use durable::Durable;
use entry::weight;
pub use entry::{Binding, Entry};
use leases::Leases;
pub use leases::QueueUse;

use crate::charge::StateCharge;
use crate::frame::{Method, Table, flag};
use crate::id::{Name, Time};
use crate::policy::QueueTraits;
use crate::rabbitmq::{expiry, queue_traits};

/// About 20,000 ordinary entries. Past it the client cannot be recovered.
const MOST_BYTES: usize = 8 * 1024 * 1024;

const MOST_FOREIGN: usize = 4096;
/// With the first node of each tree.
const OWN_BYTES: usize = 1536;

#[derive(Default)]
pub struct Journal {
    queues: BTreeMap<Name, Queue>,
    exchanges: BTreeMap<Name, Exchange>,
    bindings: Bindings,
    since: Time,
    /// From the broker's name to the client's.
    renamed: BTreeMap<Name, Name>,
    charge: StateCharge,
    /// The proxy has no memory for more.
    is_closed: bool,
    overflowed: bool,
    durable: Durable,
    leases: Leases,
    own_charge: StateCharge,
}

/// Which ends of a binding any client has declared such that a broker would forget them.
#[derive(Clone, Copy, Default)]
pub struct TransientEnds {
    pub exchange: bool,
    pub queue: bool,
}

struct Queue {
    flags: u8,
    arguments: Name,
    server_named: bool,
    alias: Option<Name>,
    /// It is known to be gone, so there is no point in asking for it.
    lost: bool,
    abandoned: bool,
    consumers: u32,
}

impl Queue {
    fn can_be_carried(&self) -> bool {
        !self.server_named && self.flags & flag::QUEUE_EXCLUSIVE == 0 && self.consumers == 0
    }

    fn is_temporary(&self) -> bool {
        self.server_named || self.flags & (flag::QUEUE_EXCLUSIVE | flag::QUEUE_AUTO_DELETE) != 0
    }
}

struct Exchange {
    kind: Name,
    flags: u8,
    arguments: Name,
    bindings: u32,
}

impl Journal {
    pub fn new(since: Time) -> Box<Self> {
        Box::new(Self { since, own_charge: StateCharge::of(OWN_BYTES), ..Self::default() })
    }

    pub fn weight(&self) -> usize {
        let queues = self.queues.iter().map(|(name, it)| weight(&[name, &it.arguments]));
        let exchanges = self.exchanges.iter().map(|(name, it)| weight(&[name, &it.kind, &it.arguments]));
        let entries = queues.chain(exchanges).chain(self.bindings.iter().map(Binding::weight));
        self.own_charge.bytes() + self.durable.weight() + entries.sum::<usize>()
    }

    /// In ordinary entries.
    pub fn size(&self) -> usize {
        (self.charge.bytes() + self.durable.charged()) / entry::ENTRY_BYTES
    }

    /// While it is closed, it treats anything new as one too many.
    pub fn set_closed(&mut self, is_closed: bool) {
        self.is_closed = is_closed;
        self.durable.set_closed(is_closed);
    }

    /// When its client began to declare.
    pub fn since(&self) -> Time {
        self.since
    }

    /// Something was left out, so its client cannot be recovered.
    pub fn has_overflowed(&self) -> bool {
        self.overflowed
    }

    /// Whether `request` declares something that a broker would forget.
    pub fn is_transient(request: Method) -> bool {
        let transient = |flags: u8, ends_early: u8| {
            flags & flag::PASSIVE == 0 && flags & (flag::DURABLE | ends_early) != flag::DURABLE
        };
        match request {
            Method::QueueDeclare { flags, .. } => transient(flags, flag::QUEUE_EXCLUSIVE | flag::QUEUE_AUTO_DELETE),
            Method::ExchangeDeclare { flags, .. } => transient(flags, flag::EXCHANGE_AUTO_DELETE),
            _ => false,
        }
    }

    /// Notes a request that the broker has granted.
    pub fn record(&mut self, request: Method, reply: Method, transient: TransientEnds) {
        if !self.overflowed {
            self.revise(request);
        }
        match (request, reply) {
            (Method::QueueDeclare { queue: asked, flags, arguments, .. }, Method::QueueDeclareOk { queue, .. })
                if Self::is_transient(request) && !self.queues.contains_key(queue) =>
            {
                let (server_named, arguments) = (asked.is_empty(), Name::from(arguments.0));
                let admitted = self.admit(weight(&[queue, &arguments]));
                let entry =
                    Queue { flags, arguments, server_named, alias: None, lost: false, abandoned: false, consumers: 0 };
                self.queues.extend(admitted.then(|| (queue.into(), entry)));
            }
            (Method::ExchangeDeclare { exchange, kind, flags, arguments, .. }, _)
                if Self::is_transient(request) && !self.exchanges.contains_key(exchange) =>
            {
                let admitted = self.admit(weight(&[exchange, kind, arguments.0]));
                let entry = Exchange { kind: kind.into(), flags, arguments: arguments.0.into(), bindings: 0 };
                self.exchanges.extend(admitted.then(|| (exchange.into(), entry)));
            }
            (Method::QueueBind { .. } | Method::ExchangeBind { .. }, _) => {
                Binding::of(request).into_iter().for_each(|binding| self.bind(binding, transient));
            }
            (Method::QueueUnbind { .. } | Method::ExchangeUnbind { .. }, _) => {
                Binding::of(request).iter().for_each(|binding| self.unbind(binding));
            }
            (Method::QueueDelete { queue, .. }, _) => self.forget_queue(queue),
            (Method::ExchangeDelete { exchange, .. }, _) => self.forget_exchange(exchange),
            _ => {}
        }
    }

    /// Follows `record`, for a client whose durable topology is declared again too.
    pub fn record_durable(&mut self, request: Method, reply: Method, now: Time) {
        match (request, reply) {
            (Method::QueueDeclare { flags, arguments, .. }, Method::QueueDeclareOk { queue, .. })
                if flags & flag::PASSIVE == 0 =>
            {
                // A name that the broker chose cannot be declared.
                if !Self::is_transient(request) && request.queue() == Some(queue) {
                    self.durable.declare(queue, request);
                }
                let is_known = self.queues.contains_key(queue) || self.durable.declare_of_queue(queue).is_some();
                self.leases.declare(queue, expiry(arguments).filter(|_| is_known), now);
            }
            (Method::ExchangeDeclare { exchange, flags, .. }, _)
                if flags & flag::PASSIVE == 0 && !Self::is_transient(request) =>
            {
                self.durable.declare(exchange, request);
            }
            (Method::QueueBind { .. } | Method::ExchangeBind { .. }, _) => match Binding::of(request) {
                Some(binding) if !self.bindings.contains(&binding) => self.durable.bind(binding),
                binding => binding.iter().for_each(|binding| self.durable.unbind(binding)),
            },
            _ => {}
        }
    }

    /// There was no room for some of its durable topology.
    pub fn lacks_durable(&self) -> bool {
        self.durable.is_incomplete()
    }

    pub fn is_durable(&self, entry: &Entry) -> bool {
        self.durable.request_for(entry).is_some()
    }

    /// Any use puts off the queue's `x-expires`. `consumers` is how many more of them the client has.
    pub fn renew(&mut self, queue: &[u8], consumers: i32, now: Time) {
        self.leases.renew(queue, consumers, now);
    }

    pub fn is_due_for_sweep(&self) -> bool {
        self.leases.is_due_for_sweep()
    }

    /// Forgets the queues whose `x-expires` had run out by then.
    pub fn forget_expired(&mut self, at: Time, by_anyone: impl Fn(&[u8]) -> QueueUse) {
        self.leases.take_expired(at, by_anyone).iter().for_each(|queue| self.forget_queue(queue));
    }

    /// A declare that differs from what we know is granted if that has gone behind our back, or if the
    /// broker does not compare what differs. In doubt the bindings stay, since one too many loses nothing.
    fn revise(&mut self, request: Method) {
        match request {
            Method::QueueDeclare { queue, flags, arguments, .. } if flags & flag::PASSIVE == 0 => {
                if Self::is_transient(request) && self.durable.declare_of_queue(queue).is_some() {
                    self.durable.forget_queue(queue);
                }
                let Some(known) = self.queues.get_mut(queue) else { return };
                if (known.flags ^ flags) & flag::QUEUE_EXCLUSIVE != 0 || !Self::is_transient(request) {
                    return self.forget_queue(queue);
                }
                self.charge.set(self.charge.bytes() - known.arguments.len() + arguments.0.len());
                (known.flags, known.arguments) = (flags, arguments.0.into());
            }
            Method::ExchangeDeclare { exchange, kind, flags, arguments, .. } if flags & flag::PASSIVE == 0 => {
                if Self::is_transient(request) && self.is_durable(&Entry::Exchange(exchange.into())) {
                    self.durable.forget_exchange(exchange);
                }
                let Some(known) = self.exchanges.get_mut(exchange) else { return };
                if !Self::is_transient(request) {
                    return self.remove_exchange(exchange);
                }
                self.charge
                    .set(self.charge.bytes() - weight(&[&known.kind, &known.arguments]) + weight(&[kind, arguments.0]));
                (known.kind, known.flags, known.arguments) = (kind.into(), flags, arguments.0.into());
            }
            _ => {}
        }
        self.overflowed |= self.charge.bytes() > MOST_BYTES;
    }

    fn admit(&mut self, weight: usize) -> bool {
        let fits = !self.is_closed && self.charge.bytes() + weight <= MOST_BYTES;
        self.charge.add(if fits { weight } else { 0 });
        self.overflowed |= !fits;
        fits
    }

    /// A binding between two lasting things lasts by itself.
    fn bind(&mut self, binding: Binding, transient: TransientEnds) {
        let is_own = transient.exchange
            || self.exchanges.contains_key(&binding.source)
            || if binding.to_queue {
                self.queues.contains_key(&binding.destination)
            } else {
                self.exchanges.contains_key(&binding.destination)
            };
        if !(is_own || transient.queue) || self.bindings.contains(&binding) {
            return;
        }
        while (self.bindings.foreign().len() >= MOST_FOREIGN || self.charge.bytes() > MOST_BYTES / 2)
            && let Some(oldest) = { self.bindings.foreign().next().cloned() }
        {
            self.unbind(&oldest);
        }
        if self.admit(binding.weight()) {
            if let Some(source) = self.exchanges.get_mut(&binding.source) {
                source.bindings += 1;
            }
            self.bindings.insert(binding, !is_own);
        }
    }

    /// Keeps the bindings of only those queues of other clients that pass `is_used`.
    pub fn prune_foreign(&mut self, is_used: impl Fn(&[u8]) -> bool) {
        for binding in self.bindings.foreign().cloned().collect::<Vec<_>>() {
            if !is_used(&binding.destination) && !self.queues.contains_key(&binding.destination) {
                self.unbind(&binding);
            }
        }
    }

    /// Forgets what `is_removed`, and the bindings with such an end.
    pub fn prune_removed(&mut self, is_removed: impl Fn(&Entry) -> bool) {
        let removed = self.entries().filter(|entry| is_removed(entry) || entry.ends().any(|end| is_removed(&end)));
        removed.collect::<Vec<_>>().iter().for_each(|entry| self.forget(entry));
    }

    fn unbind(&mut self, binding: &Binding) {
        self.durable.unbind(binding);
        self.unbind_all(vec![binding.clone()]);
    }

    /// An auto-delete exchange goes with its last binding, and takes the bindings to it along.
    fn unbind_all(&mut self, mut doomed: Vec<Binding>) {
        while let Some(binding) = doomed.pop() {
            if !self.bindings.remove(&binding) {
                continue;
            }
            self.charge.remove(binding.weight());

            let Some(source) = self.exchanges.get_mut(&binding.source) else { continue };
            source.bindings = source.bindings.saturating_sub(1);
            if source.bindings == 0 && source.flags & flag::EXCHANGE_AUTO_DELETE != 0 {
                self.remove_exchange(&binding.source);
                self.durable.forget_exchange(&binding.source);
                doomed.extend(self.bindings.leading_to(false, &binding.source));
            }
        }
    }

    pub fn forget_queue(&mut self, name: &[u8]) {
        if let Some(queue) = self.queues.remove(name) {
            self.charge.remove(weight(&[name, &queue.arguments]));
            if let Some(alias) = queue.alias {
                self.renamed.remove(&alias);
            }
        }
        self.durable.forget_queue(name);
        self.leases.remove(name);
        self.unbind_all(self.bindings.leading_to(true, name));
    }

    /// Marks the queues that end with their client, or that nobody else could find, as not to be
    /// declared again. They keep their entries, which say where the client's last commands belong.
    pub fn abandon_own_queues(&mut self) {
        for queue in self.queues.values_mut() {
            let consumed = queue.flags & flag::QUEUE_AUTO_DELETE != 0 && queue.consumers > 0;
            queue.abandoned = consumed || queue.server_named || queue.flags & flag::QUEUE_EXCLUSIVE != 0;
        }
    }

    fn remove_exchange(&mut self, name: &[u8]) {
        if let Some(exchange) = self.exchanges.remove(name) {
            self.charge.remove(weight(&[name, &exchange.kind, &exchange.arguments]));
        }
    }

    fn forget_exchange(&mut self, name: &[u8]) {
        self.remove_exchange(name);
        self.durable.forget_exchange(name);
        self.unbind_all(self.bindings.of_exchange(name));
    }

    pub fn forget(&mut self, entry: &Entry) {
        match entry {
            Entry::Exchange(name) if self.is_durable(entry) => self.durable.forget_exchange(name),
            Entry::Exchange(name) => self.remove_exchange(name),
            Entry::Queue(name) => self.forget_queue(name),
            Entry::Binding(binding) => self.unbind(binding),
            Entry::ReplyBinding(_) => {}
        }
    }

    pub fn consumer_started(&mut self, name: &[u8]) {
        if let Some(queue) = self.queues.get_mut(name) {
            queue.consumers += 1;
        }
    }

    pub fn consumer_ended(&mut self, name: &[u8]) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        queue.consumers = queue.consumers.saturating_sub(1);
        if queue.consumers == 0 && queue.flags & flag::QUEUE_AUTO_DELETE != 0 {
            self.forget_queue(name);
        }
    }

    pub fn traits(&self, name: &[u8]) -> QueueTraits {
        match (self.queues.get(name), self.durable.declare_of_queue(name)) {
            (Some(queue), _) => queue_traits(queue.flags, Table(&queue.arguments)),
            (None, Some(Method::QueueDeclare { flags, arguments, .. })) => queue_traits(flags, arguments),
            (None, _) => QueueTraits::default(),
        }
    }

    /// A broker would forget it.
    pub fn has_transient_queue(&self, name: &[u8]) -> bool {
        self.queues.contains_key(name)
    }

    pub fn exclusive_queues(&self) -> impl Iterator<Item = &[u8]> {
        self.queues.iter().filter(|(_, queue)| queue.flags & flag::QUEUE_EXCLUSIVE != 0).map(|(name, _)| &**name)
    }

    /// Those that end with their client or their consumers, or that have another name on another broker.
    pub fn temporary_queues(&self) -> impl Iterator<Item = &[u8]> {
        self.queues.iter().filter(|(_, queue)| queue.is_temporary()).map(|(name, _)| &**name)
    }

    pub fn has_server_named_queue(&self) -> bool {
        self.queues.values().any(|queue| queue.server_named)
    }

    /// Those whose messages a move to another cluster would lose.
    pub fn perishable_queues(&self) -> impl Iterator<Item = &Name> {
        self.queues.iter().filter(|(_, it)| it.is_temporary() && !it.lost && !it.can_be_carried()).map(|(name, _)| name)
    }

    /// Temporary ones whose messages another connection can take to a queue of the same name.
    pub fn unread_queues(&self) -> impl Iterator<Item = &Name> {
        self.queues.iter().filter(|(_, it)| it.is_temporary() && it.can_be_carried()).map(|(name, _)| name)
    }

    /// What can be declared ahead of its client, which leaves out temporary queues and their bindings.
    pub fn lasting_entries(&self) -> impl Iterator<Item = Entry> {
        let lasts = |name: &[u8]| !self.queues.get(name).is_some_and(Queue::is_temporary);
        self.entries().filter(move |entry| match entry {
            Entry::Exchange(_) => true,
            Entry::Queue(name) => lasts(name),
            Entry::Binding(binding) => binding.queue().is_none_or(lasts),
            Entry::ReplyBinding(_) => false,
        })
    }

    /// The broker deletes it by itself once the client's consumers are cancelled.
    pub fn ends_with_its_consumers(&self, name: &[u8]) -> bool {
        self.queues.get(name).is_some_and(|queue| queue.consumers > 0 && queue.flags & flag::QUEUE_AUTO_DELETE != 0)
    }

    pub fn is_known_gone(&self, name: &[u8]) -> bool {
        self.queues.get(name).is_some_and(|queue| queue.lost)
    }

    #[inline]
    pub fn has_renames(&self) -> bool {
        !self.renamed.is_empty()
    }

    pub fn broker_name(&self, name: &[u8]) -> Option<&[u8]> {
        self.queues.get(name)?.alias.as_deref()
    }

    pub fn client_name(&self, name: &[u8]) -> Option<&[u8]> {
        self.renamed.get(name).map(|name| &**name)
    }

    /// The private link is gone, and the exclusive queues with it.
    pub fn lose_exclusive_queues(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.lost |= queue.flags & flag::QUEUE_EXCLUSIVE != 0);
    }

    /// A server-named queue did not answer to its name. False if that is no news.
    pub fn lose_server_named(&mut self, name: &[u8]) -> bool {
        self.queues.get_mut(name).is_some_and(|queue| queue.server_named && !std::mem::replace(&mut queue.lost, true))
    }

    pub fn redeclared(&mut self, name: &[u8], broker_name: &[u8]) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        if std::mem::take(&mut queue.lost) && queue.server_named {
            if let Some(old) = queue.alias.replace(broker_name.into()) {
                self.renamed.remove(&old);
            }
            self.renamed.insert(broker_name.into(), name.into());
        }
    }

    /// In an order in which they can be declared.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let exchanges = self.exchanges.keys().cloned().map(Entry::Exchange);
        let queues = self.queues.keys().cloned().map(Entry::Queue);
        let replies =
            self.bindings.iter().filter(|binding| binding.to_queue && binding.routing_key == binding.destination);
        let bindings = self.bindings.iter().cloned().map(Entry::Binding);
        let declares = exchanges.chain(self.durable.declares()).chain(queues);
        declares.chain(self.durable.bindings()).chain(bindings).chain(replies.cloned().map(Entry::ReplyBinding))
    }

    /// The request that brings `entry` back, unless it has been forgotten. A name that the broker
    /// chose cannot be declared, so such a queue is looked for first and else declared anew.
    pub fn request_for<'a>(&'a self, entry: &'a Entry) -> Option<Method<'a>> {
        if let Some(request) = self.durable.request_for(entry) {
            return Some(request);
        }
        let ticket = 0;
        Some(match entry {
            Entry::Exchange(exchange) => {
                let Exchange { kind, flags, arguments, .. } = self.exchanges.get(exchange)?;
                Method::ExchangeDeclare { ticket, exchange, kind, flags: *flags, arguments: Table(arguments) }
            }
            Entry::Queue(name) => {
                let known = self.queues.get(name).filter(|queue| !queue.abandoned)?;
                let (queue, flags) = match (known.server_named, known.lost) {
                    (false, _) => (&**name, known.flags),
                    (true, true) => (&[][..], known.flags),
                    (true, false) => (known.alias.as_deref().unwrap_or(name), flag::PASSIVE),
                };
                Method::QueueDeclare { ticket, queue, flags, arguments: Table(&known.arguments) }
            }
            Entry::Binding(binding) | Entry::ReplyBinding(binding) => {
                let binding = self.bindings.get(binding)?;
                if binding.queue().and_then(|name| self.queues.get(name)).is_some_and(|queue| queue.abandoned) {
                    return None;
                }
                let alias = binding.queue().and_then(|name| self.broker_name(name));
                let routing_key = if matches!(entry, Entry::ReplyBinding(_)) { alias? } else { &binding.routing_key };
                binding.request(alias.unwrap_or(&binding.destination), routing_key)
            }
        })
    }
}
