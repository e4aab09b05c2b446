//! The declares that the broker has accepted from a pool. It will not close a link over one like them.

use foldhash::HashSet;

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
}

impl AcceptedDeclares {
    pub fn contains(&self, signature: &Signature) -> bool {
        !(signature.is_deprecated && self.doubts_deprecated) && self.signatures.contains(signature)
    }

    pub fn insert(&mut self, signature: Signature) {
        if self.signatures.len() >= MOST_SIGNATURES {
            self.clear();
        }
        if signature.payload.len() <= LONGEST_SIGNATURE {
            self.signatures.insert(signature);
        }
    }

    pub fn note_broker(&mut self, may_refuse_deprecated: bool) {
        self.doubts_deprecated |= may_refuse_deprecated;
    }

    pub fn clear(&mut self) {
        self.signatures.clear();
    }
}
