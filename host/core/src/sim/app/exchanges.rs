//! What a client does with exchanges and bindings.

use super::{App, Detail};
use crate::Time;
use crate::frame::{Method, Table, flag};
use crate::sim::broker::{BUILT_IN_EXCHANGE, WORK_QUEUES};
use crate::sim::oracle::Oracle;
use crate::sim::scenario::{exchange_shape, is_auto_delete, one_in, pick};
use crate::sim::topology::{Effect, Item};

const KEYS: [&[u8]; 2] = [b"k0", b"k1"];

impl App {
    /// One change at a time, since a race between a client's own channels is nobody's fault.
    pub(super) fn is_changing_topology(&self) -> bool {
        let mut awaited = self.channels.values().flat_map(|channel| &channel.awaited);
        awaited.any(|(_, detail)| matches!(detail, Detail::Change(..)))
    }

    pub(super) fn change(&mut self, number: u16, mut request: Method, item: Item, effect: Effect, oracle: &mut Oracle) {
        oracle.topology.record(&item, Some(self.index), effect, oracle.now..=Time::MAX);
        let detail = Detail::Change(item, oracle.now);
        let sent = request;
        if !request.take_no_wait() {
            return self.ask(number, sent, detail);
        }
        // The next answer shows that it was granted.
        self.send(number, sent);
        let (ticket, arguments) = (self.channel(number).ticket, Table::default());
        let probe = Method::ExchangeDeclare {
            ticket,
            exchange: BUILT_IN_EXCHANGE,
            kind: b"direct",
            flags: flag::PASSIVE,
            arguments,
        };
        self.ask(number, probe, detail);
    }

    /// One of its own, or one that all clients share.
    fn any_exchange(&self, oracle: &mut Oracle) -> Vec<u8> {
        let shape = pick(&mut oracle.rng, &oracle.scenario.exchange_shapes);
        if oracle.rng.bool() { format!("shared-{shape}") } else { format!("x{}-{shape}", self.index) }.into()
    }

    /// Every third client leaves the shared ones to others.
    fn exchange_to_declare(&self, oracle: &mut Oracle) -> Vec<u8> {
        loop {
            let name = self.any_exchange(oracle);
            if self.index % 3 != 1 || !name.starts_with(b"shared") {
                return name;
            }
        }
    }

    /// One that some client has declared, and none has deleted.
    fn existing_exchange(&self, oracle: &mut Oracle) -> Option<Vec<u8>> {
        let name = self.any_exchange(oracle);
        (!is_auto_delete(&name) && !oracle.topology.standing(&Item::Exchange(name.clone())).is_empty()).then_some(name)
    }

    pub(super) fn declare_any_exchange(&mut self, number: u16, oracle: &mut Oracle) {
        let name = self.exchange_to_declare(oracle);
        self.declare_exchange(number, &name, oracle);
    }

    fn declare_exchange(&mut self, number: u16, exchange: &[u8], oracle: &mut Oracle) {
        let ((kind, flags), ticket) = (exchange_shape(exchange), self.channel(number).ticket);
        let flags = flags | if one_in(&mut oracle.rng, 5) { 16 } else { 0 };
        let request = Method::ExchangeDeclare { ticket, exchange, kind, flags, arguments: Table::default() };
        self.change(number, request, Item::Exchange(exchange.to_vec()), Effect::Creates, oracle);
    }

    pub(super) fn delete_exchange(&mut self, number: u16, oracle: &mut Oracle) {
        let (exchange, ticket) = (self.any_exchange(oracle), self.channel(number).ticket);
        let item = Item::Exchange(exchange.clone());
        if !oracle.topology.standing(&item).is_empty() {
            self.change(
                number,
                Method::ExchangeDelete { ticket, exchange: &exchange, flags: 0 },
                item,
                Effect::Removes,
                oracle,
            );
        }
    }

    pub(super) fn bind(&mut self, number: u16, oracle: &mut Oracle) {
        let (name, key) = (self.use_queue(number, oracle), pick(&mut oracle.rng, &KEYS).to_vec());
        let own = self.queues.iter().find(|queue| queue.name == name);
        let ends_early = own.is_some_and(|queue| queue.flags & flag::QUEUE_AUTO_DELETE != 0);
        let label = own.map_or(&name, |queue| &queue.label).clone();
        let (destination, key) = match self.existing_exchange(oracle).filter(|_| one_in(&mut oracle.rng, 2)) {
            Some(exchange) => (Item::Exchange(exchange), key),
            None if one_in(&mut oracle.rng, 4) => (Item::Queue(label.clone()), label),
            None => (Item::Queue(label), key),
        };
        let source = match self.existing_exchange(oracle).filter(|_| oracle.rng.bool()) {
            Some(exchange) => exchange,
            None => {
                // A subscriber declares an auto-delete exchange each time, as it may have gone.
                let exchange = self.exchange_to_declare(oracle);
                if one_in(&mut oracle.rng, 5) || (ends_early && is_auto_delete(&exchange)) {
                    BUILT_IN_EXCHANGE.to_vec()
                } else {
                    self.declare_exchange(number, &exchange, oracle);
                    exchange
                }
            }
        };
        self.change_binding(
            number,
            Item::Binding { source, destination: destination.into(), key },
            Effect::Creates,
            oracle,
        );
    }

    /// Also a binding that another client made, unless it is of that client's own queue or exchange.
    pub(super) fn unbind(&mut self, number: u16, oracle: &mut Oracle) {
        let ticket = self.channel(number).ticket;
        let may_name = |item: &Item| match item {
            Item::Exchange(name) => !name.starts_with(b"x") || name.starts_with(format!("x{}-", self.index).as_bytes()),
            Item::Queue(label) => {
                WORK_QUEUES.contains(&&label[..])
                    || self.queues.iter().any(|it| it.label == *label && it.used_by == ticket)
            }
            Item::Binding { .. } => false,
        };
        let bindings = oracle
            .topology
            .items()
            .filter(|item| matches!(item, Item::Binding { .. }) && item.ends().iter().all(may_name));
        let bindings: Vec<_> = bindings.filter(|item| !oracle.topology.standing(item).is_empty()).cloned().collect();
        if let Some(binding) = oracle.rng.choice(bindings) {
            self.change_binding(number, binding, Effect::Removes, oracle);
        }
    }

    fn change_binding(&mut self, number: u16, item: Item, effect: Effect, oracle: &mut Oracle) {
        let Item::Binding { source, destination, key } = item.clone() else { unreachable!() };
        let (Item::Queue(target) | Item::Exchange(target)) = &*destination else { unreachable!() };
        let name_of =
            |label: &Vec<u8>| self.queues.iter().find(|it| it.label == *label).map_or(label, |it| &it.name).clone();
        let (name, routing_key) = (name_of(target), &name_of(&key)[..]);
        let (ticket, queue, arguments) =
            (self.channel(number).ticket, &self.name_or_empty(number, &name)[..], Table::default());
        let (source, flags) = (&source[..], one_in(&mut oracle.rng, 4).into());
        let request = match (&*destination, effect) {
            (Item::Queue(_), Effect::Creates) => {
                Method::QueueBind { ticket, queue, exchange: source, routing_key, flags, arguments }
            }
            (Item::Queue(_), _) => Method::QueueUnbind { ticket, queue, exchange: source, routing_key, arguments },
            (_, Effect::Creates) => {
                Method::ExchangeBind { ticket, destination: target, source, routing_key, flags, arguments }
            }
            _ => Method::ExchangeUnbind { ticket, destination: target, source, routing_key, flags, arguments },
        };
        self.change(number, request, item, effect, oracle);
    }

    /// An exchange and a routing key.
    pub(super) fn any_route(&self, oracle: &mut Oracle) -> (Vec<u8>, Vec<u8>) {
        let exchange = self.existing_exchange(oracle).unwrap_or_default();
        let key = match oracle.rng.u8(..8) {
            0 => b"nowhere".to_vec(),
            1..6 if !exchange.is_empty() => pick(&mut oracle.rng, &KEYS).to_vec(),
            _ => self.any_queue(oracle),
        };
        (exchange, key)
    }
}
