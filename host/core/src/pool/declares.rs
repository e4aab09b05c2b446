//! The declares that the broker has accepted from a pool. It will not close a link over one like them.

use foldhash::HashSet;

use crate::charge::{StateCharge, allocation};
use crate::frame::{Method, flag};
use crate::rabbitmq::deprecations;

/// When the set is full it starts again, at the price of one private declare for each signature.
const MOST_SIGNATURES: usize = 1024;
const LONGEST_SIGNATURE: usize = 2048;

/// All of a declare but the name.
#[derive(PartialEq, Eq, Hash)]
pub struct Signature {
    payload: Vec<u8>,
    is_deprecated: bool,
}

impl Signature {
    fn weight(&self) -> usize {
        2 * size_of::<Self>() + allocation(self.payload.capacity())
    }

    /// None for a passive declare, and for any other method.
    pub fn of(mut method: Method) -> Option<Self> {
        match &mut method {
            Method::QueueDeclare { queue: name, flags, .. } | Method::ExchangeDeclare { exchange: name, flags, .. }
                if *flags & flag::PASSIVE == 0 =>
            {
                *name = &[];
                Some(Self { payload: method.to_vec(), is_deprecated: deprecations::are_used_by(method) })
            }
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct AcceptedDeclares {
    signatures: HashSet<Signature>,
    /// The pool has had a link to a broker that can refuse deprecated features.
    doubts_deprecated: bool,
    charge: StateCharge,
}

impl AcceptedDeclares {
    pub fn contains(&self, signature: &Signature) -> bool {
        !(signature.is_deprecated && self.doubts_deprecated) && self.signatures.contains(signature)
    }

    pub fn insert(&mut self, signature: Signature) {
        if self.signatures.len() >= MOST_SIGNATURES {
            self.clear();
        }
        let weight = signature.weight();
        if signature.payload.len() <= LONGEST_SIGNATURE && self.signatures.insert(signature) {
            self.charge.add(weight);
        }
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.signatures.iter().map(Signature::weight).sum()
    }

    pub fn note_broker(&mut self, may_refuse_deprecated: bool) {
        self.doubts_deprecated |= may_refuse_deprecated;
    }

    pub fn clear(&mut self) {
        self.signatures = HashSet::default();
        self.charge.set(0);
    }
}
