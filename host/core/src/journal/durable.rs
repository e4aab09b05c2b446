//! The durable topology that a client declared, for a broker that comes back without it.

use std::collections::BTreeMap;

use super::bindings::Bindings;

use super::entry::{Binding, Entry, weight};
use crate::charge::StateCharge;
use crate::frame::Method;
use crate::id::Name;

/// About 20,000 ordinary declares.
const MOST_BYTES: usize = 8 * 1024 * 1024;

#[derive(Default)]
pub struct Durable {
    /// The payload of each declare.
    exchanges: BTreeMap<Name, Name>,
    queues: BTreeMap<Name, Name>,
    bindings: Bindings,
    charge: StateCharge,
    /// The proxy has no memory for more.
    is_closed: bool,
    is_incomplete: bool,
}

impl Durable {
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    pub fn set_closed(&mut self, is_closed: bool) {
        self.is_closed = is_closed;
    }

    pub fn weight(&self) -> usize {
        let declares = self.exchanges.iter().chain(&self.queues).map(|(name, payload)| weight(&[name, payload]));
        declares.chain(self.bindings.iter().map(Binding::weight)).sum()
    }

    pub fn charged(&self) -> usize {
        self.charge.bytes()
    }

    fn admit(&mut self, weight: usize) -> bool {
        let fits = !self.is_closed && self.charge.bytes() + weight <= MOST_BYTES;
        self.charge.add(if fits { weight } else { 0 });
        self.is_incomplete |= !fits;
        fits
    }

    fn declares_mut(&mut self, of_queues: bool) -> &mut BTreeMap<Name, Name> {
        if of_queues { &mut self.queues } else { &mut self.exchanges }
    }

    /// For a queue.declare or exchange.declare that names its queue or exchange.
    pub fn declare(&mut self, name: &[u8], mut request: Method) {
        if let Method::QueueDeclare { ticket, .. } | Method::ExchangeDeclare { ticket, .. } = &mut request {
            *ticket = 0;
        }
        let (of_queue, payload) = (request.queue().is_some(), request.to_vec());
        if self.declares_mut(of_queue).get(name).is_some_and(|known| **known == *payload) {
            return;
        }
        self.remove_declare(of_queue, name);
        if self.admit(weight(&[name, &payload])) {
            self.declares_mut(of_queue).insert(name.into(), payload.into());
        }
    }

    fn remove_declare(&mut self, of_queue: bool, name: &[u8]) {
        if let Some(payload) = self.declares_mut(of_queue).remove(name) {
            self.charge.remove(weight(&[name, &payload]));
        }
    }

    pub fn bind(&mut self, binding: Binding) {
        if !self.bindings.contains(&binding) && self.admit(binding.weight()) {
            self.bindings.insert(binding, false);
        }
    }

    pub fn unbind(&mut self, binding: &Binding) {
        if self.bindings.remove(binding) {
            self.charge.remove(binding.weight());
        }
    }

    pub fn forget_queue(&mut self, name: &[u8]) {
        self.remove_declare(true, name);
        self.bindings.leading_to(true, name).iter().for_each(|binding| self.unbind(binding));
    }

    pub fn forget_exchange(&mut self, name: &[u8]) {
        self.remove_declare(false, name);
        self.bindings.of_exchange(name).iter().for_each(|binding| self.unbind(binding));
    }

    pub fn declares(&self) -> impl Iterator<Item = Entry> {
        self.exchanges.keys().cloned().map(Entry::Exchange).chain(self.queues.keys().cloned().map(Entry::Queue))
    }

    pub fn bindings(&self) -> impl Iterator<Item = Entry> {
        self.bindings.iter().cloned().map(Entry::Binding)
    }

    pub fn declare_of_queue(&self, name: &[u8]) -> Option<Method<'_>> {
        Method::parse(self.queues.get(name)?).ok()
    }

    pub fn request_for(&self, entry: &Entry) -> Option<Method<'_>> {
        match entry {
            Entry::Exchange(name) => Method::parse(self.exchanges.get(name)?).ok(),
            Entry::Queue(name) => self.declare_of_queue(name),
            Entry::Binding(binding) => {
                self.bindings.get(binding).map(|it| it.request(&it.destination, &it.routing_key))
            }
            Entry::ReplyBinding(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::flag;
    use crate::testing::declare;

    fn binding(source: &str, queue: &str) -> Binding {
        Binding {
            to_queue: true,
            source: source.as_bytes().into(),
            destination: queue.as_bytes().into(),
            ..Binding::default()
        }
    }

    #[test]
    fn a_binding_goes_with_either_end() {
        let mut durable = Durable::default();
        durable.declare(b"q", declare("q", flag::DURABLE));
        [("a", "q"), ("a", "r"), ("b", "q"), ("b", "r")]
            .into_iter()
            .for_each(|(from, to)| durable.bind(binding(from, to)));
        durable.forget_exchange(b"a");
        durable.forget_queue(b"q");
        assert!(durable.declares().chain(durable.bindings()).eq([Entry::Binding(binding("b", "r"))]));
        durable.unbind(&binding("b", "r"));
        assert_eq!((durable.charged(), durable.bindings().count()), (0, 0));
    }

    #[test]
    fn only_new_names_take_room_and_what_does_not_fit_is_noted() {
        let mut durable = Durable::default();
        (0..50_000).for_each(|_| durable.declare(b"q", declare("q", flag::DURABLE)));
        assert!(!durable.is_incomplete());
        (0..50_000)
            .map(|n| n.to_string())
            .for_each(|name| durable.declare(name.as_bytes(), declare(&name, flag::DURABLE)));
        assert!(durable.is_incomplete() && durable.charged() <= MOST_BYTES);
    }
}
