//! The model broker's answers to requests about exchanges and bindings.

use super::channel::{Channel, Context, Refusal};
use super::exchanges::{Binding, Destination};
use super::{WORK_QUEUES, illegal};
use crate::frame::{Method, MethodId, code, flag};
use crate::sim::incidents::{Cause, Scope};
use crate::sim::oracle::Ticket;
use crate::sim::scenario::exchange_shape;
use crate::sim::topology::{Effect, Item};
use crate::sim::wire::{Unit, text};

pub fn no_exchange(name: &[u8], about: MethodId) -> Refusal {
    Refusal::new(code::NOT_FOUND, about, format_args!("no exchange '{}'", text(name)))
}

impl Context<'_> {
    /// Before something is made that does not exist. Only the proxy's own requests have no ticket.
    pub fn check_replay(&mut self, ticket: Ticket, item: &Item) {
        if ticket == 0 && !self.wire.core_closed {
            assert!(
                !self.oracle.topology.is_removed(item, &self.oracle.incidents),
                "what was removed came back: {item}"
            );
            self.oracle.saw(match item {
                Item::Exchange(_) => "exchange declared again",
                Item::Queue(_) => "queue declared again",
                Item::Binding { destination, .. } if matches!(**destination, Item::Queue(_)) => "queue bound again",
                Item::Binding { .. } => "exchange bound again",
            });
        }
    }

    /// The tail of a link that the proxy has given up can undo what was asked for since.
    fn note_removal(&mut self, item: &Item) {
        if self.wire.core_closed {
            self.oracle.topology.record(item, None, Effect::Removes, self.oracle.now..=self.oracle.now);
        }
    }

    /// A binding cannot be replayed. That is an excuse for those whose own journal need not have `end`.
    fn note_missing_end(&mut self, binding: &Item, end: &Item) {
        let topology = &self.oracle.topology;
        for client in topology.requests(binding, Effect::Creates).filter_map(|request| request.client) {
            if topology.promised_since(end, client).is_none() {
                self.oracle.incidents.record(client, Scope::Connection, Cause::BindingEndMissing);
            }
        }
    }

    fn item(&self, binding: &Binding) -> Item {
        let (destination, key) = match &binding.destination {
            Destination::Exchange(name) => (Item::Exchange(name.clone()), &binding.key),
            Destination::Queue(at) => {
                let label = &self.queues.0[*at].label;
                (Item::Queue(label.clone()), if binding.key.starts_with(b"amq.gen") { label } else { &binding.key })
            }
        };
        Item::Binding { source: binding.source.clone(), destination: destination.into(), key: key.clone() }
    }
}

impl Channel {
    pub fn exchange_request(&mut self, unit: &Unit, context: &mut Context) -> Result<(), Refusal> {
        let about = unit.id();
        context.exchanges.sweep(context.queues, context.oracle);
        match unit.method() {
            Method::ExchangeDeclare { ticket, exchange, kind, flags, .. } => {
                self.claim(ticket);
                if !matches!(kind, b"direct" | b"fanout") {
                    return Err(Refusal::new(code::COMMAND_INVALID, about, "unknown exchange type"));
                } else if !context.exchanges.has(exchange) {
                    if flags & flag::PASSIVE != 0 {
                        return Err(no_exchange(exchange, about));
                    }
                    context.check_replay(ticket, &Item::Exchange(exchange.to_vec()));
                }
                let is_asked = flags & flag::PASSIVE != 0 || (kind, flags) == exchange_shape(exchange);
                assert!(is_asked, "exchange {} was declared in another shape than its client gave", text(exchange));
                context.exchanges.declare(exchange, kind == b"fanout", flags);
                context.send(Method::ExchangeDeclareOk {});
            }
            Method::ExchangeDelete { ticket, exchange, .. } => {
                self.claim(ticket);
                context.exchanges.delete(exchange);
                context.note_removal(&Item::Exchange(exchange.to_vec()));
                context.send(Method::ExchangeDeleteOk {});
            }
            Method::QueueBind { ticket, queue, exchange, routing_key, .. }
            | Method::QueueUnbind { ticket, queue, exchange, routing_key, .. } => {
                let found = self.look_up(ticket, queue, about, context);
                if found.is_err() && ticket == 0 && WORK_QUEUES.contains(&queue) {
                    let end = Item::Queue(queue.to_vec());
                    let binding = Item::Binding {
                        source: exchange.to_vec(),
                        destination: end.clone().into(),
                        key: routing_key.to_vec(),
                    };
                    context.note_missing_end(&binding, &end);
                }
                let binding = Binding {
                    source: exchange.to_vec(),
                    destination: Destination::Queue(found?),
                    key: routing_key.to_vec(),
                };
                change_binding(ticket, binding, about, context)?;
            }
            Method::ExchangeBind { ticket, destination, source, routing_key, .. }
            | Method::ExchangeUnbind { ticket, destination, source, routing_key, .. } => {
                self.claim(ticket);
                let destination = Destination::Exchange(destination.to_vec());
                change_binding(
                    ticket,
                    Binding { source: source.to_vec(), destination, key: routing_key.to_vec() },
                    about,
                    context,
                )?;
            }
            _ => illegal(unit, "is not implemented"),
        }
        context.exchanges.sweep(context.queues, context.oracle);
        Ok(())
    }
}

fn change_binding(ticket: Ticket, binding: Binding, about: MethodId, context: &mut Context) -> Result<(), Refusal> {
    let item = context.item(&binding);
    if matches!(about, MethodId::QUEUE_UNBIND | MethodId::EXCHANGE_UNBIND) {
        context.exchanges.bindings.remove(&binding);
        context.note_removal(&item);
        context.send(if about == MethodId::QUEUE_UNBIND {
            Method::QueueUnbindOk {}
        } else {
            Method::ExchangeUnbindOk {}
        });
        return Ok(());
    }
    for end in item.ends() {
        if let Item::Exchange(name) = &end
            && !context.exchanges.has(name)
        {
            if ticket == 0 {
                context.note_missing_end(&item, &end);
            }
            return Err(no_exchange(name, about));
        }
    }
    if !context.exchanges.bindings.contains(&binding) {
        context.check_replay(ticket, &item);
        let is_own_name =
            matches!(binding.destination, Destination::Queue(at) if context.queues.0[at].name == binding.key);
        if ticket == 0 && is_own_name && binding.key.starts_with(b"amq.gen") {
            context.oracle.saw("bound under a new queue name");
        }
    }
    context.exchanges.bind(binding);
    context.send(if about == MethodId::QUEUE_BIND { Method::QueueBindOk {} } else { Method::ExchangeBindOk {} });
    Ok(())
}
