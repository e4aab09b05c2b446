//! The model broker's exchanges and bindings, and the routing that they make.

use std::collections::{BTreeMap, BTreeSet};

use super::queues::Queues;
use crate::frame::flag;
use crate::sim::oracle::Oracle;
use crate::sim::topology::{Effect, Item};

pub const BUILT_IN_EXCHANGE: &[u8] = b"amq.direct";

#[derive(Clone, Copy)]
struct Exchange {
    is_fanout: bool,
    flags: u8,
    was_bound: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Queue(usize),
    Exchange(Vec<u8>),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Binding {
    pub source: Vec<u8>,
    pub destination: Destination,
    pub key: Vec<u8>,
}

pub struct Exchanges {
    by_name: BTreeMap<Vec<u8>, Exchange>,
    pub bindings: BTreeSet<Binding>,
}

impl Exchanges {
    pub fn new() -> Self {
        let mut exchanges = Self { by_name: BTreeMap::new(), bindings: BTreeSet::new() };
        exchanges.declare(BUILT_IN_EXCHANGE, false, flag::DURABLE);
        exchanges
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn declare(&mut self, name: &[u8], is_fanout: bool, flags: u8) {
        self.by_name.entry(name.to_vec()).or_insert(Exchange { is_fanout, flags, was_bound: false });
    }

    pub fn delete(&mut self, name: &[u8]) {
        self.by_name.remove(name);
    }

    pub fn bind(&mut self, binding: Binding) {
        self.by_name.get_mut(&binding.source).unwrap().was_bound = true;
        self.bindings.insert(binding);
    }

    /// Drops the bindings of what has gone, and the auto-delete exchanges that this leaves with none.
    pub fn sweep(&mut self, queues: &Queues, oracle: &mut Oracle) {
        loop {
            self.bindings.retain(|binding| {
                self.by_name.contains_key(&binding.source)
                    && match &binding.destination {
                        Destination::Queue(at) => !queues.0[*at].deleted,
                        Destination::Exchange(name) => self.by_name.contains_key(name),
                    }
            });
            let is_unused = |(name, exchange): &(&Vec<u8>, &Exchange)| {
                exchange.flags & flag::EXCHANGE_AUTO_DELETE != 0
                    && exchange.was_bound
                    && self.bindings.iter().all(|it| it.source != **name)
            };
            let Some(name) = self.by_name.iter().find(is_unused).map(|(name, _)| name.clone()) else { return };
            self.expire(name, oracle);
            oracle.saw("exchange auto-deleted");
        }
    }

    pub fn restart(&mut self, queues: &Queues, oracle: &mut Oracle) {
        let forgets = |name: &[u8]| oracle.scenario.restarts_empty && name != BUILT_IN_EXCHANGE;
        let transient = self.by_name.iter().filter(|(name, it)| it.flags & flag::DURABLE == 0 || forgets(name));
        transient
            .map(|(name, _)| name.clone())
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|name| self.expire(name, oracle));
        self.sweep(queues, oracle);
    }

    fn expire(&mut self, name: Vec<u8>, oracle: &mut Oracle) {
        self.by_name.remove(&name);
        oracle.topology.record(&Item::Exchange(name), None, Effect::Expires, oracle.now..=oracle.now);
    }

    /// The queues that a message reaches, each once even if the bindings form a cycle.
    pub fn route(&self, exchange: &[u8], key: &[u8]) -> BTreeSet<usize> {
        let (mut queues, mut seen, mut next) = (BTreeSet::new(), BTreeSet::from([exchange]), vec![exchange]);
        while let Some(name) = next.pop() {
            let is_fanout = self.by_name.get(name).is_some_and(|exchange| exchange.is_fanout);
            for binding in self.bindings.iter().filter(|it| it.source == name && (is_fanout || it.key == key)) {
                match &binding.destination {
                    Destination::Queue(at) => drop(queues.insert(*at)),
                    Destination::Exchange(name) => next.extend(seen.insert(name).then_some(&name[..])),
                }
            }
        }
        queues
    }
}
