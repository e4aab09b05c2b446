//! Tells which publish a basic.return is for. A return has no number, and comes just before that publish's confirm.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use crate::frame::Method;
use crate::message::Content;

type Likeness = [u8; 32];

/// Publishes that are alike in route and body cannot be told apart, so a return counts for all that are open.
/// That can cost a duplicate, where a wrong guess would lose a message.
#[derive(Default)]
pub struct Returns {
    /// None once it has been returned.
    by_number: BTreeMap<u64, Option<Likeness>>,
    expected: BTreeSet<(Likeness, u64)>,
}

impl Returns {
    /// For a mandatory publish.
    pub fn expect(&mut self, number: u64, content: &Content) {
        let likeness = likeness(content);
        self.by_number.insert(number, Some(likeness));
        self.expected.insert((likeness, number));
    }

    pub fn note(&mut self, returned: &Content) {
        if self.expected.is_empty() {
            return;
        }
        let likeness = likeness(returned);
        for (_, number) in self.expected.extract_if((likeness, 0)..=(likeness, u64::MAX), |_| true) {
            self.by_number.insert(number, None);
        }
    }

    /// Forgets a publish, and says whether it was returned.
    pub fn take(&mut self, number: u64) -> bool {
        let entry = self.by_number.remove(&number);
        entry.flatten().into_iter().for_each(|likeness| _ = self.expected.remove(&(likeness, number)));
        entry == Some(None)
    }
}

/// Without the properties, which a broker rewrites.
fn likeness(content: &Content) -> Likeness {
    let mut digest = Sha256::new();
    if let Some((exchange, key)) = Method::parse(content.method).ok().as_mut().and_then(Method::route_mut) {
        [&[exchange.len() as u8, key.len() as u8], *exchange, *key].iter().for_each(|part| digest.update(part));
    }
    content.body().pieces().for_each(|piece| digest.update(piece));
    digest.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_counts_for_each_publish_that_is_like_it() {
        let publish = Method::BasicPublish { ticket: 0, exchange: b"e", routing_key: b"k", flags: 1 }.to_vec();
        let returned = Method::BasicReturn { code: 312, text: b"", exchange: b"e", routing_key: b"k" }.to_vec();
        let mut returns = Returns::default();
        [b"a", b"b", b"b"]
            .iter()
            .zip(1..)
            .for_each(|(body, number)| returns.expect(number, &Content::new(&publish, &[], *body)));
        returns.note(&Content::new(&returned, &[], b"b"));
        assert_eq!([1, 2, 3, 4].map(|number| returns.take(number)), [false, true, true, false]);
        assert!(returns.expected.is_empty() && returns.by_number.is_empty());
    }
}
