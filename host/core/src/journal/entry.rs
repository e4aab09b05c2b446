//! One exchange, queue or binding.

use crate::frame::{Method, Table};
use crate::id::Name;
use crate::policy::Item;

pub(super) const ENTRY_BYTES: usize = 320;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Binding {
    pub(super) to_queue: bool,
    pub(super) destination: Name,
    pub(super) source: Name,
    pub(super) routing_key: Name,
    pub(super) arguments: Name,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    Exchange(Name),
    Queue(Name),
    Binding(Binding),
    /// A server-named queue is bound under its own name, and replies will come to its new one.
    ReplyBinding(Binding),
}

impl Entry {
    /// A binding goes by the name of its destination.
    pub fn describe(&self) -> (Item, &[u8]) {
        match self {
            Self::Exchange(name) => (Item::Exchange, name),
            Self::Queue(name) => (Item::Queue, name),
            Self::Binding(binding) | Self::ReplyBinding(binding) => (Item::Binding, &binding.destination),
        }
    }

    pub fn weight(&self) -> usize {
        match self {
            Self::Exchange(name) | Self::Queue(name) => weight(&[name]),
            Self::Binding(binding) | Self::ReplyBinding(binding) => binding.weight(),
        }
    }

    /// What a binding joins.
    pub fn ends(&self) -> impl Iterator<Item = Self> {
        let binding = if let Self::Binding(binding) = self { Some(binding) } else { None };
        binding.into_iter().flat_map(|binding| {
            let destination = if binding.to_queue { Self::Queue } else { Self::Exchange };
            [Self::Exchange(binding.source.clone()), destination(binding.destination.clone())]
        })
    }
}

impl Binding {
    pub fn of(method: Method) -> Option<Self> {
        let (to_queue, destination, source, routing_key, arguments) = match method {
            Method::QueueBind { queue, exchange, routing_key, arguments, .. }
            | Method::QueueUnbind { queue, exchange, routing_key, arguments, .. } => {
                (true, queue, exchange, routing_key, arguments)
            }
            Method::ExchangeBind { destination, source, routing_key, arguments, .. }
            | Method::ExchangeUnbind { destination, source, routing_key, arguments, .. } => {
                (false, destination, source, routing_key, arguments)
            }
            _ => return None,
        };
        let [destination, source, routing_key, arguments] =
            [destination, source, routing_key, arguments.0].map(Name::from);
        Some(Self { to_queue, destination, source, routing_key, arguments })
    }

    pub fn queue(&self) -> Option<&[u8]> {
        self.to_queue.then_some(&self.destination)
    }

    /// Under the names that the broker now has for its destination and its key.
    pub(super) fn request<'a>(&'a self, destination: &'a [u8], routing_key: &'a [u8]) -> Method<'a> {
        let (ticket, flags, source, arguments) = (0, 0, &*self.source, Table(&self.arguments));
        match self.to_queue {
            true => Method::QueueBind { ticket, queue: destination, exchange: source, routing_key, flags, arguments },
            false => Method::ExchangeBind { ticket, destination, source, routing_key, flags, arguments },
        }
    }

    pub(super) fn weight(&self) -> usize {
        weight(&[&self.destination, &self.source, &self.routing_key, &self.arguments])
    }
}

pub(super) fn weight(parts: &[&[u8]]) -> usize {
    ENTRY_BYTES + parts.iter().map(|part| part.len()).sum::<usize>()
}
