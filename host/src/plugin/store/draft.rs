//! What a new version writes to the store before it has been accepted.

use std::collections::HashMap;

use amqplug_core::Time;

use super::{Access, Store, WriteOptions, cost};
use crate::plugin::bindings::store::StoreError;

/// How a key's writes are repeated on the real store, which the running version changes meanwhile.
enum Edit {
    Replace,
    Add(i64),
    /// They began with a compare-and-set that found this.
    ReplaceIf(Option<Vec<u8>>),
}

#[derive(Default)]
pub struct Draft {
    /// The keys that have been edited and not deleted.
    written: Store,
    edits: HashMap<String, Edit>,
    /// What the edited keys took in the real store.
    replaced: u64,
}

impl Draft {
    pub fn over<'a>(&'a mut self, base: &'a Store) -> impl Access + 'a {
        Overlay { draft: self, base }
    }

    pub fn commit(self, store: &mut Store, now: Time) {
        store.expire(now);
        for (key, edit) in self.edits {
            let Some(entry) = self.written.entries.get(&*key) else {
                store.delete(&key);
                continue;
            };
            // There was room when the plugin was told so.
            let options = WriteOptions { expires: entry.expires, cap: u64::MAX };
            match edit {
                Edit::ReplaceIf(expected) if store.get(&key) != expected.as_deref() => {}
                Edit::Add(amount) if store.add(&key, amount, options).is_ok() => {}
                _ => store.insert(&key, entry.value.clone(), entry.expires),
            }
        }
    }
}

struct Overlay<'a> {
    draft: &'a mut Draft,
    base: &'a Store,
}

impl Overlay<'_> {
    fn note(&mut self, key: &str, edit: Edit) {
        if self.draft.edits.insert(key.into(), edit).is_none() {
            self.draft.replaced += self.base.get(key).map_or(0, |value| cost(key, value));
        }
    }

    fn write(&mut self, key: &str, value: Vec<u8>, options: WriteOptions, edit: Edit) -> Result<(), StoreError> {
        let size = (self.base.size + self.draft.written.size).saturating_sub(self.draft.replaced);
        options.check_room(size, self.get(key).map_or(0, |old| cost(key, old)), cost(key, &value))?;
        self.draft.written.insert(key, value.into(), options.expires);
        self.note(key, edit);
        Ok(())
    }
}

impl Access for Overlay<'_> {
    fn get(&self, key: &str) -> Option<&[u8]> {
        if self.draft.edits.contains_key(key) { self.draft.written.get(key) } else { self.base.get(key) }
    }

    fn set(&mut self, key: &str, value: Vec<u8>, options: WriteOptions) -> Result<(), StoreError> {
        self.write(key, value, options, Edit::Replace)
    }

    fn delete(&mut self, key: &str) {
        self.draft.written.delete(key);
        if self.base.get(key).is_some() {
            self.note(key, Edit::Replace);
        } else {
            self.draft.edits.remove(key);
        }
    }

    fn add(&mut self, key: &str, amount: i64, options: WriteOptions) -> Result<i64, StoreError> {
        let sum = self.number(key)?.saturating_add(amount);
        let edit = match self.draft.edits.get(key) {
            None => Edit::Add(amount),
            Some(Edit::Add(earlier)) => Edit::Add(earlier.saturating_add(amount)),
            Some(_) => Edit::Replace,
        };
        self.write(key, sum.to_le_bytes().into(), options, edit).map(|()| sum)
    }

    fn replace(&mut self, key: &str, value: Vec<u8>, options: WriteOptions) -> Result<(), StoreError> {
        let edit = match self.draft.edits.get(key) {
            None => Edit::ReplaceIf(self.base.get(key).map(Vec::from)),
            Some(Edit::ReplaceIf(first)) => Edit::ReplaceIf(first.clone()),
            Some(_) => Edit::Replace,
        };
        self.write(key, value, options, edit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: WriteOptions = WriteOptions { expires: None, cap: 1000 };

    #[test]
    fn writes_show_in_the_draft_alone_until_the_commit() {
        let (mut store, mut draft) = (Store::default(), Draft::default());
        store.set("old", vec![1], ROOMY).unwrap();
        draft.over(&store).set("new", vec![2], ROOMY).unwrap();
        draft.over(&store).delete("old");
        assert_eq!(draft.over(&store).get("new"), Some(&[2][..]));
        assert_eq!(draft.over(&store).get("old"), None);
        assert_eq!((store.get("old"), store.get("new")), (Some(&[1][..]), None));
        draft.commit(&mut store, Time::ZERO);
        assert_eq!((store.get("old"), store.get("new")), (None, Some(&[2][..])));
    }

    #[test]
    fn a_commit_undoes_nothing_that_the_running_version_did_meanwhile() {
        let (mut store, mut draft) = (Store::default(), Draft::default());
        assert_eq!([1, 1].map(|one| draft.over(&store).add("count", one, ROOMY)), [Ok(1), Ok(2)]);
        draft.over(&store).replace("owner", vec![1], ROOMY).unwrap();
        store.add("count", 10, ROOMY).unwrap();
        store.set("owner", vec![2], ROOMY).unwrap();
        draft.commit(&mut store, Time::ZERO);
        assert_eq!((store.number("count"), store.get("owner")), (Ok(12), Some(&[2][..])));
    }

    #[test]
    fn the_cap_covers_both_and_a_draft_cannot_grow_past_it() {
        let (mut store, mut draft) = (Store::default(), Draft::default());
        store.set("a", vec![0; 800], ROOMY).unwrap();
        assert_eq!(draft.over(&store).set("b", vec![0; 800], ROOMY), Err(StoreError::Full));
        draft.over(&store).delete("a");
        for key in (0..100).map(|n| n.to_string()) {
            draft.over(&store).set(&key, vec![0; 800], ROOMY).unwrap();
            draft.over(&store).delete(&key);
        }
        assert_eq!(draft.edits.len(), 1);
    }
}
