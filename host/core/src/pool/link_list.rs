//! Links in the order in which they were added. Any can be removed without a search.

use std::collections::{BTreeMap, BTreeSet};

use crate::id::{LinkId, Name};

#[derive(Default)]
pub struct LinkList {
    by_number: BTreeMap<u64, LinkId>,
    by_name: BTreeSet<(Option<Name>, u64)>,
    places: BTreeMap<LinkId, (Option<Name>, u64)>,
}

impl LinkList {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// For one that it does not contain.
    pub fn push(&mut self, id: LinkId, name: Option<&[u8]>) {
        let place = (name.map(Name::from), self.by_number.last_key_value().map_or(0, |(last, _)| last + 1));
        self.by_number.insert(place.1, id);
        self.by_name.insert(place.clone());
        self.places.insert(id, place);
    }

    pub fn remove(&mut self, id: LinkId) -> bool {
        let Some(place) = self.places.remove(&id) else { return false };
        self.by_number.remove(&place.1);
        self.by_name.remove(&place)
    }

    pub fn newest_first(&self) -> impl DoubleEndedIterator<Item = LinkId> {
        self.by_number.values().rev().copied()
    }

    /// The newest first.
    pub fn named(&self, name: Option<&[u8]>) -> impl Iterator<Item = LinkId> + use<'_> {
        let place = |number| (name.map(Name::from), number);
        self.by_name.range(place(0)..=place(u64::MAX)).rev().map(|(_, number)| self.by_number[number])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    #[test]
    fn links_keep_their_order_with_or_without_their_names() {
        let mut list = LinkList::default();
        for (number, name) in [(4, None), (1, Some(&b"a"[..])), (3, None), (2, None)] {
            list.push(id(number), name);
        }
        assert!(list.remove(id(3)) && !list.remove(id(3)));
        assert!(list.newest_first().eq([2, 1, 4].map(id)));
        assert!(list.named(None).eq([2, 4].map(id)) && list.named(Some(b"a")).eq([id(1)]));
    }
}
