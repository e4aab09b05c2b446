//! The declares that the broker has accepted from a pool. It will not close a link over one like them.

use foldhash::HashSet;

use crate::frame::{Method, flag};

/// When the set is full it starts again, at the price of one private declare for each signature.
const MOST_SIGNATURES: usize = 1024;
const LONGEST_SIGNATURE: usize = 2048;

/// All of a declare but the name.
#[derive(PartialEq, Eq, Hash)]
pub struct Signature(Vec<u8>);

impl Signature {
    /// None for a passive declare, and for any other method.
    pub fn of(mut method: Method) -> Option<Self> {
        match &mut method {
            Method::QueueDeclare { queue: name, flags, .. } | Method::ExchangeDeclare { exchange: name, flags, .. }
                if *flags & flag::PASSIVE == 0 =>
            {
                *name = &[];
                Some(Self(method.to_vec()))
            }
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct AcceptedDeclares(HashSet<Signature>);

impl AcceptedDeclares {
    pub fn contains(&self, signature: &Signature) -> bool {
        self.0.contains(signature)
    }

    pub fn insert(&mut self, signature: Signature) {
        if self.0.len() >= MOST_SIGNATURES {
            self.clear();
        }
        if signature.0.len() <= LONGEST_SIGNATURE {
            self.0.insert(signature);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
