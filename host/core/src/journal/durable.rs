//! The durable topology that a client declared, for a broker that comes back without it.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::{Binding, Entry, weight};
use crate::frame::Method;
use crate::id::Name;

/// About 20,000 ordinary declares.
const MOST_BYTES: usize = 4 * 1024 * 1024;

#[derive(Default)]
pub struct Durable {
    /// The payload of each declare.
    exchanges: BTreeMap<Name, Name>,
    queues: BTreeMap<Name, Name>,
    bindings: BTreeSet<Binding>,
    /// The same, for finding those of an exchange.
    by_source: BTreeSet<(Name, Binding)>,
    bytes: usize,
    is_incomplete: bool,
}

impl Durable {
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    fn admit(&mut self, weight: usize) -> bool {
        let fits = self.bytes + weight <= MOST_BYTES;
        self.bytes += if fits { weight } else { 0 };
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
        self.remove_declare(of_queue, name);
        if self.admit(weight(&[name, &payload])) {
            self.declares_mut(of_queue).insert(name.into(), payload.into());
        }
    }

    fn remove_declare(&mut self, of_queue: bool, name: &[u8]) {
        if let Some(payload) = self.declares_mut(of_queue).remove(name) {
            self.bytes -= weight(&[name, &payload]);
        }
    }

    pub fn bind(&mut self, binding: Binding) {
        if !self.bindings.contains(&binding) && self.admit(2 * binding.weight()) {
            self.by_source.insert((binding.source.clone(), binding.clone()));
            self.bindings.insert(binding);
        }
    }

    pub fn unbind(&mut self, binding: &Binding) {
        if self.bindings.remove(binding) {
            self.by_source.remove(&(binding.source.clone(), binding.clone()));
            self.bytes -= 2 * binding.weight();
        }
    }

    pub fn forget_queue(&mut self, name: &[u8]) {
        self.remove_declare(true, name);
        Binding::leading_to(true, name, &self.bindings).iter().for_each(|binding| self.unbind(binding));
    }

    pub fn forget_exchange(&mut self, name: &[u8]) {
        self.remove_declare(false, name);
        let mut doomed = Binding::leading_to(false, name, &self.bindings);
        let from =
            self.by_source.range((name.into(), Binding::default())..).take_while(|(source, _)| **source == *name);
        doomed.extend(from.map(|(_, binding)| binding.clone()));
        doomed.iter().for_each(|binding| self.unbind(binding));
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
        assert_eq!((durable.bytes, durable.by_source.len()), (0, 0));
    }

    #[test]
    fn only_new_names_take_room_and_what_does_not_fit_is_noted() {
        let mut durable = Durable::default();
        (0..50_000).for_each(|_| durable.declare(b"q", declare("q", flag::DURABLE)));
        assert!(!durable.is_incomplete());
        (0..50_000)
            .map(|n| n.to_string())
            .for_each(|name| durable.declare(name.as_bytes(), declare(&name, flag::DURABLE)));
        assert!(durable.is_incomplete() && durable.bytes <= MOST_BYTES);
    }
}
